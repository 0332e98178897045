"""Blocks of a matrix that stay in vector registers while they are multiplied or transposed.

Rows past a block's edge stand for its last real row, and columns past it are masked, so no block needs a branch.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from reverie.compiler.tape.kernels.lanes import WIDTH, broadcast, call_llvm, indices, intrinsic, leading_mask, pointer

_FLOAT, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_LANES = ir.VectorType(_FLOAT, WIDTH)
_TILE = types.UniTuple(types.int64, 4)  # as `instruction.operand` gives it
_FMA = f"llvm.fmuladd.v{WIDTH}f32"
_LANE_BYTES = 4 * WIDTH


def _load(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value) -> ir.Value:
    arguments = (pointer(builder, address, _LANES), _I32(4), mask, _LANES(None))
    return call_llvm(builder, f"llvm.masked.load.v{WIDTH}f32.p0", _LANES, *arguments)


def _store(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value, lanes: ir.Value) -> None:
    arguments = (lanes, pointer(builder, address, _LANES), _I32(4), mask)
    call_llvm(builder, f"llvm.masked.store.v{WIDTH}f32.p0", ir.VoidType(), *arguments)


def _row_addresses(builder: ir.IRBuilder, tile: ir.Value, rows: ir.Value, height: int) -> list[ir.Value]:
    address, stride, *_ = cgutils.unpack_tuple(builder, tile)
    last = builder.sub(rows, _I64(1))
    places = [builder.select(builder.icmp_signed("<", _I64(n), last), _I64(n), last) for n in range(height)]
    return [builder.add(address, builder.mul(place, stride)) for place in places]


def block_product(height: int, vectors: int) -> Any:
    """The intrinsic out = left × right + start, for up to `height` rows and `vectors` sets of lanes.

    All but `left` have dense rows. `columns` must reach into the last set.
    """

    @intrinsic
    def multiply(typing: Any, out: Any, left: Any, right: Any, start: Any, rows: Any, columns: Any, depth: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            out, left, right, start, rows, columns, depth = values
            masks = [leading_mask(builder, _I64(WIDTH))] * (vectors - 1)
            masks.append(leading_mask(builder, builder.sub(columns, _I64(WIDTH * (vectors - 1)))))

            def along(address: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
                return [(builder.add(address, _I64(_LANE_BYTES * n)), mask) for n, mask in enumerate(masks)]

            sums = [
                [cgutils.alloca_once_value(builder, _load(builder, *part)) for part in along(address)]
                for address in _row_addresses(builder, start, rows, height)
            ]
            left_rows, left_step = _row_addresses(builder, left, rows, height), builder.extract_value(left, 2)
            right_start, right_step, *_ = cgutils.unpack_tuple(builder, right)
            with cgutils.for_range(builder, depth) as loop:
                right_row = builder.add(right_start, builder.mul(loop.index, right_step))
                lanes = [_load(builder, *part) for part in along(right_row)]
                for address, row_sums in zip(left_rows, sums, strict=True):
                    address = builder.add(address, builder.mul(loop.index, left_step))
                    factor = broadcast(builder, builder.load(pointer(builder, address, _FLOAT)))
                    for each, total in zip(lanes, row_sums, strict=True):
                        more = call_llvm(
                            builder, f"llvm.fmuladd.v{WIDTH}f32", _LANES, factor, each, builder.load(total)
                        )
                        builder.store(more, total)
            for address, row_sums in zip(_row_addresses(builder, out, rows, height), sums, strict=True):
                for part, total in zip(along(address), row_sums, strict=True):
                    _store(builder, *part, builder.load(total))

        return types.void(*[_TILE] * 4, *[types.int64] * 3), generate

    return multiply


@intrinsic
def transpose_block(typing: Any, out: Any, source: Any, rows: Any, columns: Any) -> Any:
    """Up to `WIDTH` dense rows of `source`, of so many columns, become the columns of `out`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        out, source, rows, columns = values
        mask, half = leading_mask(builder, columns), WIDTH // 2
        lanes = [_load(builder, address, mask) for address in _row_addresses(builder, source, rows, WIDTH)]
        zips = [indices(first + n // 2 + n % 2 * WIDTH for n in range(WIDTH)) for first in (0, half)]
        for _ in range(WIDTH.bit_length() - 1):  # each perfect shuffle rotates the bits of an element's place by one
            lanes = [builder.shuffle_vector(lanes[n], lanes[n + half], order) for n in range(half) for order in zips]
        mask = leading_mask(builder, rows)
        for address, column in reversed(list(zip(_row_addresses(builder, out, columns, WIDTH), lanes, strict=True))):
            _store(builder, address, mask, column)

    return types.void(_TILE, _TILE, types.int64, types.int64), generate

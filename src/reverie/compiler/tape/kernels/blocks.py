"""Blocks of a matrix that stay in vector registers while they are multiplied or transposed.

Rows past a block's edge stand for its last real row, and columns past it are masked, so no block needs a branch.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from reverie.compiler.tape.kernels.lanes import (
    HAS_WIDE_REGISTERS,
    WIDTH,
    Lanes,
    broadcast,
    call_llvm,
    indices,
    intrinsic,
    leading_mask,
    pointer,
    store_leading,
)

DOTS_AT_ONCE = 8
_FLOAT, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_LANES = ir.VectorType(_FLOAT, WIDTH)
_TILE = types.UniTuple(types.int64, 4)  # as `instruction.operand` gives it
_LANE_BYTES = 4 * WIDTH
_REGISTER = ir.VectorType(_FLOAT, 16 if HAS_WIDE_REGISTERS else 8)


def _load(builder: ir.IRBuilder, address: ir.Value, count: ir.Value | None, kind: ir.VectorType = _LANES) -> ir.Value:
    """The first `count` lanes and then zeros, or with None all of them."""
    if count is None:
        return builder.load(pointer(builder, address, kind), align=4)
    arguments = (pointer(builder, address, kind), _I32(4), leading_mask(builder, count, kind.count), kind(None))
    return call_llvm(builder, f"llvm.masked.load.v{kind.count}f32.p0", kind, *arguments)


def _store(builder: ir.IRBuilder, address: ir.Value, count: ir.Value | None, lanes: ir.Value) -> None:
    if count is None:
        builder.store(lanes, pointer(builder, address, lanes.type), align=4)
    else:
        store_leading(builder, address, count, lanes, "f32")


def _add_product(builder: ir.IRBuilder, total: ir.Value, first: ir.Value, second: ir.Value) -> None:
    name = f"llvm.fmuladd.v{first.type.count}f32"
    builder.store(call_llvm(builder, name, first.type, first, second, builder.load(total)), total)


def _addresses(builder: ir.IRBuilder, first: ir.Value, stride: ir.Value, rows: ir.Value, height: int) -> list[ir.Value]:
    last = builder.sub(rows, _I64(1))
    places = [builder.select(builder.icmp_signed("<", _I64(n), last), _I64(n), last) for n in range(1, height)]
    return [first, *(builder.add(first, builder.mul(place, stride)) for place in places)]


def _row_addresses(builder: ir.IRBuilder, tile: ir.Value, rows: ir.Value, height: int) -> list[ir.Value]:
    address, stride, *_ = cgutils.unpack_tuple(builder, tile)
    return _addresses(builder, address, stride, rows, height)


@contextlib.contextmanager
def _tight_loop(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """Runs at least once, and gives its index. Unrolled, it would run out of registers for its addresses."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(_I64)
    index.add_incoming(_I64(0), before)
    yield index
    following = builder.add(index, _I64(1))
    index.add_incoming(following, builder.block)
    hint = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(builder.module, [hint], name=str(len(builder.module.metadata)))
    loop.operands = (loop, hint)  # LLVM tells loops apart by a node that names itself
    builder.cbranch(builder.icmp_signed("<", following, count), body, after).set_metadata("llvm.loop", loop)
    builder.position_at_end(after)


def block_product(height: int, vectors: int, *, is_whole: bool = False) -> Any:
    """The intrinsic out = left × right + start, for up to `height` rows and `vectors` sets of lanes.

    It takes those tiles and a gate, and then the rows, columns, depth and `products.Gate`. All tiles but `left` have
    dense rows. The columns must reach into the last set. If it `is_whole`, it goes on for as many whole blocks as the
    columns hold, which must be one or more.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        out, left, right, start, gate = cgutils.unpack_tuple(builder, values[0])
        rows, columns, depth, gating = cgutils.unpack_tuple(builder, values[1])
        counts = [None] * (vectors - 1) + [None if is_whole else builder.sub(columns, _I64(WIDTH * (vectors - 1)))]
        left_rows, left_step = _row_addresses(builder, left, rows, height), builder.extract_value(left, 2)
        right_start, right_step, *_ = cgutils.unpack_tuple(builder, right)

        def along(address: ir.Value) -> list[tuple[ir.Value, ir.Value | None]]:
            first = builder.add(address, builder.mul(block, _I64(_LANE_BYTES * vectors)))
            return [(builder.add(first, _I64(_LANE_BYTES * n)), count) for n, count in enumerate(counts)]

        def parts_of(tile: ir.Value) -> list[tuple[ir.Value, ir.Value | None]]:
            return [part for address in _row_addresses(builder, tile, rows, height) for part in along(address)]

        def close(total: ir.Value, values: ir.Value) -> None:
            is_closed = builder.fcmp_ordered("<=", values, _LANES(None))
            builder.store(builder.select(is_closed, _LANES(None), builder.load(total)), total)

        with _tight_loop(builder, builder.udiv(columns, _I64(WIDTH * vectors)) if is_whole else _I64(1)) as block:
            sums = [cgutils.alloca_once_value(builder, _load(builder, *part)) for part in parts_of(start)]
            with _tight_loop(builder, depth) as k:
                lanes = [_load(builder, *part) for part in along(builder.add(right_start, builder.mul(k, right_step)))]
                for row, address in enumerate(left_rows):
                    address = builder.add(address, builder.mul(k, left_step))
                    factor = broadcast(builder, builder.load(pointer(builder, address, _FLOAT)))
                    for each, total in zip(lanes, sums[row * vectors :], strict=False):
                        _add_product(builder, total, factor, each)
            with builder.if_then(builder.icmp_signed("==", gating, _I64(1))):
                for total in sums:
                    close(total, builder.load(total))
            with builder.if_then(builder.icmp_signed("==", gating, _I64(2))):
                for total, part in zip(sums, parts_of(gate), strict=True):
                    close(total, _load(builder, *part))
            for total, part in zip(sums, parts_of(out), strict=True):
                _store(builder, *part, builder.load(total))

    return intrinsic(lambda typing, tiles, sizes: (types.void(types.UniTuple(_TILE, 5), _TILE), generate))


def _pairwise_sums(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Within each four lanes: the sums of the first's two pairs, then those of the second's."""
    size = first.type.count
    evens = [start + offset for start in range(0, size, 4) for offset in (0, 2, size, size + 2)]
    halves = (builder.shuffle_vector(first, second, indices(n + shift for n in evens)) for shift in (0, 1))
    return builder.fadd(*halves)


@intrinsic
def dot_products(typing: Any, row: Any, others: Any, stride: Any, count: Any, depth: Any) -> Any:
    """Of a dense row with up to `DOTS_AT_ONCE` others, which lie `stride` apart. The lanes hold them twice over."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        row, others, stride, count, depth = values
        addresses, size = _addresses(builder, others, stride, count, DOTS_AT_ONCE), _REGISTER.count
        totals = [cgutils.alloca_once_value(builder, _REGISTER(None)) for _ in addresses]

        def add(step: ir.Value, rest: ir.Value | None) -> None:
            offset = builder.mul(step, _I64(4 * size))
            lanes = _load(builder, builder.add(row, offset), rest, _REGISTER)
            for address, total in zip(addresses, totals, strict=True):
                _add_product(builder, total, lanes, _load(builder, builder.add(address, offset), rest, _REGISTER))

        steps, rest = builder.udiv(depth, _I64(size)), builder.urem(depth, _I64(size))
        with cgutils.for_range(builder, steps) as loop:
            add(loop.index, None)
        with builder.if_then(builder.icmp_signed(">", rest, _I64(0))):
            add(steps, rest)
        sums = [builder.load(total) for total in totals]
        for _ in range(2):
            sums = [_pairwise_sums(builder, *pair) for pair in zip(sums[::2], sums[1::2], strict=True)]
        # Each four lanes of the two vectors now hold a part of four totals.
        orders = [[*range(n, n + 4), *range(size + n, size + n + 4)] for n in range(0, size, 4)]
        total, *parts = (builder.shuffle_vector(*sums, indices(order)) for order in orders)
        for part in parts:
            total = builder.fadd(total, part)
        return builder.shuffle_vector(total, total, indices(n % DOTS_AT_ONCE for n in range(WIDTH)))

    return Lanes(types.float32)(*[types.int64] * 5), generate


def _transposed(builder: ir.IRBuilder, lanes: list[ir.Value]) -> list[ir.Value]:
    """Each perfect shuffle rotates the bits of an element's place by one."""
    size = len(lanes)
    zips = [indices(first + n // 2 + n % 2 * size for n in range(size)) for first in (0, size // 2)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(lanes[: size // 2], lanes[size // 2 :], strict=True)
        lanes = [builder.shuffle_vector(*pair, order) for pair in pairs for order in zips]
    return lanes


def _transposed_by_fours(builder: ir.IRBuilder, lanes: list[ir.Value]) -> list[ir.Value]:
    """Eight rows of eight, mostly by shuffles that stay within a half of a register, which AVX2 does quickly."""

    def mixed(pairs: list[tuple[int, int]], *orders: list[int]) -> list[ir.Value]:
        return [builder.shuffle_vector(lanes[a], lanes[b], indices(order)) for a, b in pairs for order in orders]

    lanes = mixed([(0, 1), (2, 3), (4, 5), (6, 7)], [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])
    lanes = mixed([(0, 2), (1, 3), (4, 6), (5, 7)], [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15])
    lanes = mixed([(0, 4), (1, 5), (2, 6), (3, 7)], [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
    return lanes[::2] + lanes[1::2]


TRANSPOSED_AT_ONCE = _REGISTER.count


@intrinsic
def transpose_block(typing: Any, out: Any, source: Any, rows: Any, columns: Any) -> Any:
    """Up to `TRANSPOSED_AT_ONCE` dense rows of `source`, and as many columns, become the columns of `out`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        out, source, rows, columns = values
        size = TRANSPOSED_AT_ONCE

        def move(height: ir.Value | None, width: ir.Value | None) -> None:
            sources = _row_addresses(builder, source, height or _I64(size), size)
            lanes = [_load(builder, address, width, _REGISTER) for address in sources]
            lanes = (_transposed if HAS_WIDE_REGISTERS else _transposed_by_fours)(builder, lanes)
            targets = _row_addresses(builder, out, width or _I64(size), size)
            for address, column in reversed(list(zip(targets, lanes, strict=True))):
                _store(builder, address, height, column)

        is_whole = builder.and_(*(builder.icmp_signed(">=", each, _I64(size)) for each in (rows, columns)))
        with builder.if_else(is_whole) as (whole, part):
            with whole:
                move(None, None)
            with part:
                move(rows, columns)

    return types.void(_TILE, _TILE, types.int64, types.int64), generate

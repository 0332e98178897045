"""Rules for matrix products."""

import struct
from typing import NamedTuple

import numpy as np
import torch

from reverie.compiler.tape.kernels.instruction import Kernel
from reverie.compiler.tape.kernels.lanes import HAS_WIDE_REGISTERS
from reverie.compiler.tape.kernels.pointwise import Map
from reverie.compiler.tape.kernels.products import Gate
from reverie.compiler.tape.rules.registry import in_float32, rule
from reverie.compiler.tape.table import Axis, LeftToPyTorch, Table, axes_of
from reverie.compiler.tracing.trace import View
from reverie.maths import blas

# In multiplications. BLAS has threads of its own, which would contend with PyTorch's.
_WORTH_THREADS = 2**20
_FEWEST_COLUMNS = 12  # with fewer, most lanes would be idle
_LEAST_DEPTH = 8  # likewise, for dot products
_ROWS_WORTH_TRANSPOSING = 16


class Blocks(NamedTuple):
    """How one kind of processor multiplies by blocks."""

    kernel: Kernel
    largest: int  # elements of the right factor, which must stay in the cache
    depth_at_once: int  # of a weight's gradient over a large batch, so that both factors' rows stay in the cache
    widest_gradient: int  # beyond it, BLAS does better


LARGE_BLOCKS = Blocks(Kernel.LARGE_BLOCKS, largest=2**18, depth_at_once=256, widest_gradient=2**18)
SMALL_BLOCKS = Blocks(Kernel.SMALL_BLOCKS, largest=2**16, depth_at_once=128, widest_gradient=128)
BLOCKS = LARGE_BLOCKS if HAS_WIDE_REGISTERS else SMALL_BLOCKS


def transposed(view: View) -> View:
    """With its last two axes swapped."""
    return view.axis_last(-2)


def _leading_dimension(view: View) -> int:
    """As BLAS needs it for dense rows, or 0 if BLAS cannot read the view so."""
    (rows, columns), (by_row, by_column) = view.shape[-2:], view.strides[-2:]
    if by_column != 1 and columns > 1:
        return 0
    return columns if rows == 1 else by_row * (by_row >= columns)


def sgemm_arguments(table: Table, out: View, left: View, right: View, *, adds: bool, changes: bool = False) -> View:
    """What `kernels.products.sgemm` takes. Either factor may be transposed, but `out` has dense rows.

    Constants are shared, so a kernel that `changes` the sizes gets a copy.
    """
    flags = [ord("N" if _leading_dimension(view) else "T") for view in (right, left)]
    leads = [_leading_dimension(view) or _leading_dimension(transposed(view)) for view in (right, left, out)]
    sizes = (out.shape[-1], out.shape[-2], left.shape[-1])
    packed = struct.pack("=q8i2f", blas.address_of("sgemm"), *flags, *sizes, *leads, 1, adds)
    block = table.constant(np.frombuffer(packed, np.int64), torch.int64)
    return (table.compute(block, Map.COPY, block) if changes else block).permute()


def _readable(table: Table, view: View) -> View:
    return view if _leading_dimension(view) or _leading_dimension(transposed(view)) else table.dense(view)


def _with_dense_rows(table: Table, matrix: View) -> View:
    """A weight that several products read is transposed only once."""

    def transpose() -> View:
        out, source = View.new(matrix.shape, matrix.dtype), transposed(matrix)
        tile = [Axis(source.shape[axis], (out.strides[axis], source.strides[axis])) for axis in (-2, -1)]
        table.add(Kernel.TRANSPOSE, 0, (out, source), *tile, loops=axes_of((out, source), -2))
        return out

    if matrix.strides[-1] == 1 or matrix.strides[-2] != 1:
        return table.dense_rows(matrix)
    return table.remembered("transposed", matrix, transpose)


def _suits_blocks(rows: int, left: View, right: View) -> bool:
    """`rows` are all that have been multiplied by it, as a weight is transposed only once."""
    depth, columns = right.shape[-2:]
    fits = columns >= _FEWEST_COLUMNS and depth * columns <= BLOCKS.largest
    fits = fits and (left.strides[-1] == 1 or columns <= BLOCKS.widest_gradient or depth < _LEAST_DEPTH)
    return fits and (right.strides[-1] == 1 or rows >= _ROWS_WORTH_TRANSPOSING or depth < _LEAST_DEPTH)


def _flipped(table: Table, out: View, left: View, right: View, start: View | None) -> View:
    start = start and transposed(start.expand(out.shape))
    return transposed(multiply(table, transposed(out), transposed(right), transposed(left), start))


def multiply(table: Table, out: View, left: View, right: View, start: View | None = None) -> View:
    """out = left × right + start, over any leading axes that all share."""
    (rows, columns), depth = out.shape[-2:], left.shape[-1]
    if depth == 0:
        return table.copy(out, start or 0)
    if depth == 1 and not (
        rows >= _ROWS_WORTH_TRANSPOSING and out.strides[-1] == 1 and _suits_blocks(rows, left, right)
    ):
        return table.write(out, Map.MULTIPLY_ADD, left, right, start or 0)
    if rows * columns * depth > _WORTH_THREADS and torch.get_num_threads() > 1:
        raise LeftToPyTorch
    if rows > 1 and (columns == 1 or (not _leading_dimension(out) and _leading_dimension(transposed(out)))):
        return _flipped(table, out, left, right, start)
    if columns < _FEWEST_COLUMNS and rows > columns and left.strides[-1] == 1 and depth >= _LEAST_DEPTH:  # a head
        start = start and transposed(start.expand(out.shape))
        _by_dots(table, transposed(out), transposed(right), transposed(left), start)
        return out
    if columns < _FEWEST_COLUMNS <= rows and left.strides[-2] == 1:  # the gradient of a layer with few inputs
        lying = View.new((*out.shape[:-2], columns, rows), out.dtype)
        return table.copy(out, _flipped(table, transposed(lying), left, right, start))
    if not _leading_dimension(out):
        return table.copy(out, multiply(table, View.new(out.shape, out.dtype), left, right, start))
    at_once = BLOCKS.depth_at_once
    if (
        rows > 1
        and depth >= 4 * at_once
        and left.strides[-1] != 1
        and _suits_blocks(rows, left, right.narrow(-2, 0, at_once))
    ):
        for first in range(0, depth, at_once):
            length = min(at_once, depth - first)
            start = multiply(table, out, left.narrow(-1, first, length), right.narrow(-2, first, length), start)
        return out
    is_forward = left.strides[-1] == right.strides[-2] == 1
    if rows == 1 and columns > 1 and (right.strides[-1] == 1 or (depth < _LEAST_DEPTH <= columns)):
        _by_blocks(Kernel.ROWS, table, out, left, right, start)
    elif rows > 1 and _suits_blocks(table.count_rows(right, rows), left, right):
        _by_blocks(BLOCKS.kernel, table, out, left, right, start)
    elif rows == 1 or (is_forward and rows < _ROWS_WORTH_TRANSPOSING):
        _by_dots(table, out, left, right, start)
    elif is_forward and rows < columns and _suits_blocks(columns, transposed(right), transposed(left)):
        lying = View.new((*out.shape[:-2], columns, rows), out.dtype)  # so that a large weight is read once, as it lies
        _by_blocks(BLOCKS.kernel, table, lying, transposed(right), transposed(left), None)
        table.write(out, Map.ADD, _with_dense_rows(table, transposed(lying)), start or 0)
    else:
        left, right = _readable(table, left), _readable(table, right)
        if start and start != out:
            table.copy(out, start)
        _add(Kernel.BLAS, table, out, left, right, sgemm_arguments(table, out, left, right, adds=start is not None))
    return out


def _by_blocks(kernel: Kernel, table: Table, out: View, left: View, right: View, start: View | None) -> None:
    right = _with_dense_rows(table, right)
    first = (start or table.constant(np.zeros(out.shape[-1]), out.dtype)).expand(out.shape)
    _add(kernel, table, out, left, right, first if first.strides[-1] == 1 else table.copy(out, first))


def _by_dots(table: Table, out: View, left: View, right: View, start: View | None) -> None:
    left, right = table.dense_rows(left), transposed(table.dense_rows(transposed(right)))
    _add(Kernel.DOTS, table, out, left, right, start or table.view(0, out.dtype))


def _add(kernel: Kernel, table: Table, out: View, left: View, right: View, start: View) -> None:
    """`out` stands in for the gate."""
    views = (out, left, right, start.expand(out.shape), out)
    tile = [Axis(out.shape[axis], tuple(view.strides[axis] for view in views)) for axis in (-2, -1)]
    table.add(kernel, Gate.NOWHERE, views, *tile, loops=axes_of(views, -2)).extra = left.shape[-1]


def _is_plain(*views: View, beta: float = 1, alpha: float = 1) -> bool:
    return beta == alpha == 1 and in_float32(*views) and all(view.dtype.is_floating_point for view in views)


@rule("mm.default", "bmm.default", when=_is_plain)
def _product(table: Table, out: View, left: View, right: View) -> None:
    multiply(table, out, left, right)


@rule("addmm.default", "baddbmm.default", when=_is_plain)
def _added_product(table: Table, out: View, start: View, left: View, right: View, **_: float) -> None:
    multiply(table, out, left, right, start)


@rule("mv", when=_is_plain)
def _matrix_vector(table: Table, out: View, matrix: View, vector: View) -> None:
    multiply(table, out.unsqueeze(1), matrix, vector.unsqueeze(1))


@rule("dot", when=_is_plain)
def _dot(table: Table, out: View, first: View, second: View) -> None:
    multiply(table, out.expand((1, 1)), first.unsqueeze(0), second.unsqueeze(1))

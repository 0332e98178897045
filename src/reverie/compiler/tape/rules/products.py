"""Rules for matrix products."""

import functools
import struct

import llvmlite.binding
import numpy as np
import scipy.linalg.cython_blas  # noqa: F401  Loaded now, so that a run's thread limit reaches it.
import torch
from numba.extending import get_cython_function_address

from reverie.compiler.tape.kernels.instruction import Kernel
from reverie.compiler.tape.kernels.pointwise import Map
from reverie.compiler.tape.kernels.products import Product
from reverie.compiler.tape.rules.registry import in_float32, rule
from reverie.compiler.tape.table import Axis, LeftToPyTorch, Table, axes_of
from reverie.compiler.tracing.trace import View

# In multiplications. BLAS has threads of its own, which would contend with PyTorch's.
_WORTH_THREADS = 2**20
_LARGEST_BY_BLOCKS = 2**18  # elements of the right factor, which must stay in the cache
_FEWEST_COLUMNS = 12  # with fewer, most lanes would be idle
_ROWS_WORTH_TRANSPOSING = 16
_DEPTH_AT_ONCE = 256  # of a weight's gradient over a large batch, so that both factors' rows stay in the cache


@functools.cache
def has_wide_registers() -> bool:
    """A block of a product needs 21 registers of 16 floats, as AVX-512 has. Elsewhere, BLAS does better."""
    return bool(llvmlite.binding.get_host_cpu_features().get("avx512f"))


@functools.cache
def _sgemm_address() -> int:
    address: int = get_cython_function_address("scipy.linalg.cython_blas", "sgemm")
    return address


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
    packed = struct.pack("=q8i2f", _sgemm_address(), *flags, *sizes, *leads, 1, adds)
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


def _suits_blocks(rows: int, right: View) -> bool:
    """`rows` are all that have been multiplied by it, as a weight is transposed only once."""
    depth, columns = right.shape[-2:]
    fits = columns >= _FEWEST_COLUMNS and depth * columns <= _LARGEST_BY_BLOCKS
    return has_wide_registers() and fits and (right.strides[-1] == 1 or rows >= _ROWS_WORTH_TRANSPOSING)


def multiply(table: Table, out: View, left: View, right: View, start: View | None = None) -> View:
    """out = left × right + start, over any leading axes that all share."""
    (rows, columns), depth = out.shape[-2:], left.shape[-1]
    if depth == 0:
        return table.copy(out, start or 0)
    if depth == 1:
        return table.write(out, Map.MULTIPLY_ADD, left, right, start or 0)
    if rows * columns * depth > _WORTH_THREADS and torch.get_num_threads() > 1:
        raise LeftToPyTorch
    if rows > 1 and (columns == 1 or (not _leading_dimension(out) and _leading_dimension(transposed(out)))):
        flipped = start and transposed(start.expand(out.shape))
        return multiply(table, transposed(out), transposed(right), transposed(left), flipped)
    if not _leading_dimension(out):
        return table.copy(out, multiply(table, View.new(out.shape, out.dtype), left, right, start))
    if (
        depth >= 4 * _DEPTH_AT_ONCE
        and left.strides[-1] != 1
        and _suits_blocks(rows, right.narrow(-2, 0, _DEPTH_AT_ONCE))
    ):
        for first in range(0, depth, _DEPTH_AT_ONCE):
            length = min(_DEPTH_AT_ONCE, depth - first)
            start = multiply(table, out, left.narrow(-1, first, length), right.narrow(-2, first, length), start)
        return out
    if rows == 1:
        method = Product.ROWS if right.strides[-1] == 1 and columns > 1 else Product.DOTS
        if method == Product.DOTS:
            left, right = table.dense_rows(left), transposed(table.dense_rows(transposed(right)))
        last = (start or table.view(0, out.dtype)).expand(out.shape)
    elif _suits_blocks(table.count_rows(right, rows), right):
        method, right = Product.BLOCKS, _with_dense_rows(table, right)
        last = (start or table.constant(np.zeros(columns), out.dtype)).expand(out.shape)
        last = last if last.strides[-1] == 1 else table.copy(out, last)
    else:
        method, left, right = Product.BLAS, _readable(table, left), _readable(table, right)
        if start and start != out:
            table.copy(out, start)
        last = sgemm_arguments(table, out, left, right, adds=start is not None).expand(out.shape)
    views = (out, left, right, last)
    tile = [Axis(out.shape[axis], tuple(view.strides[axis] for view in views)) for axis in (-2, -1)]
    table.add(Kernel.PRODUCT, method, views, *tile, loops=axes_of(views, -2)).extra = depth
    return out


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

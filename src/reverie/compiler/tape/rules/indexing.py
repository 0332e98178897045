"""Rules for gather, scatter, embeddings and indexing with tensors.

Each lays a view over the indexed tensor that stands still along the indexed axes, and adds offsets to its addresses.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from reverie.compiler.tape.kernels.indexing import Move
from reverie.compiler.tape.kernels.instruction import Kernel
from reverie.compiler.tape.kernels.pointwise import Map
from reverie.compiler.tape.rules.registry import rule
from reverie.compiler.tape.table import NoKernel, Operand, Table
from reverie.compiler.tracing.trace import View

Located = tuple[View, View]  # the view that stands still, and the offsets, in one shape


def _offsets(table: Table, source: View, indices: dict[int, View], shape: Sequence[int], *, wraps: bool) -> View:
    """`indices` are by axis of `source`. One that is only broadcast along an axis is read once for it."""
    views = {axis: index.expand(shape) for axis, index in indices.items()}
    own = [size if any(view.strides[n] for view in views.values()) else 1 for n, size in enumerate(shape)]
    offsets, before = View.new(own, torch.int64), table.view(0, torch.int64)
    for axis, index in views.items():
        if index.dtype != torch.int64:
            raise NoKernel
        stride = table.view(source.strides[axis] * source.dtype.itemsize, torch.int64)
        step = table.over_elements(Kernel.LOCATE, wraps, offsets, index.strided(own, index.strides), before, stride)
        step.extra, before = source.shape[axis], offsets
    return offsets.expand(shape)


def _along(table: Table, source: View, dim: int, index: View) -> Located:
    """As `gather` indexes."""
    if not source.shape or not index.shape:
        raise NoKernel
    dim %= len(source.shape)
    still = source.strided(index.shape, [stride * (axis != dim) for axis, stride in enumerate(source.strides)])
    return still, _offsets(table, source, {dim: index}, index.shape, wraps=False)


def _indexed(table: Table, source: View, indices: Sequence[View | None], *, wraps: bool = True) -> Located:
    """As `source[indices]` does. The indices' axes replace the indexed ones, or if those lie apart, come first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    shape = np.broadcast_shapes(*(index.shape for index in given.values()))
    offsets = _offsets(table, source, given, shape, wraps=wraps)
    still = source.permute(*(axis for axis in range(len(source.shape)) if axis not in given))
    start = min(given) if max(given) - min(given) < len(given) else 0
    for _ in still.shape[start:]:
        offsets = offsets.unsqueeze(-1)
    for size in reversed(shape):
        still = still.unsqueeze(start, size)
    return still, offsets.expand(still.shape)


def _selected(table: Table, source: View, dim: int, index: View) -> Located:
    """As `index_select` indexes."""
    if not source.shape:
        raise NoKernel
    return _indexed(table, source, [*[None] * (dim % len(source.shape)), index.expand((index.size,))], wraps=False)


def _move(table: Table, function: Move, target: View, source: View, offsets: View) -> None:
    if not target.size:
        return
    step = table.over_elements(Kernel.MOVE, function, target, source, offsets, in_order=True)
    step.extra = step.columns.strides == (1, 1, 0) and (function != Move.ADD or target.dtype == torch.float32)


def _write(table: Table, function: Move, located: Located, values: Operand) -> None:
    still, offsets = located
    source = table.view(values, still.dtype)
    _move(table, function, still, source if source.dtype == still.dtype else table.dense(source, still.dtype), offsets)


def _starting_from(table: Table, out: View, source: View) -> View:
    return out if out == source else table.copy(out, source)


@rule("gather")
def _gather(table: Table, out: View, source: View, dim: int, index: View, **_: Any) -> None:
    _move(table, Move.TAKE, out, *_along(table, source, dim, index))


@rule("index.Tensor", "_unsafe_index.Tensor")
def _index(table: Table, out: View, source: View, indices: Sequence[View | None]) -> None:
    _move(table, Move.TAKE, out, *_indexed(table, source, indices))


@rule("index_select")
def _index_select(table: Table, out: View, source: View, dim: int, index: View) -> None:
    _move(table, Move.TAKE, out, *_selected(table, source, dim, index))


@rule("embedding")
def _embedding(table: Table, out: View, rows: View, index: View, *_: Any) -> None:
    _move(table, Move.TAKE, out, *_indexed(table, rows, [index], wraps=False))


def _scatter(function: Move, table: Table, out: View, start: View, dim: int, index: View, values: Operand) -> None:
    if isinstance(values, View):
        values = values.strided(index.shape, values.strides)
    _write(table, function, _along(table, _starting_from(table, out, start), dim, index), values)


rule("scatter.src", "scatter.value")(functools.partial(_scatter, Move.PUT))
rule("scatter_add")(functools.partial(_scatter, Move.ADD))


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(table: Table, out: View, start: View, indices: Any, values: View, adds: bool = False, *_: Any) -> None:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == torch.bool and values.size == 1 and not adds:  # start[mask] = number
        while len(mask.shape) < len(start.shape):
            mask = mask.unsqueeze(-1)
        table.write(out, Map.WHERE, mask, values.permute(), start)
        return
    if any(index and index.dtype != torch.int64 for index in indices):
        raise NoKernel
    located = _indexed(table, _starting_from(table, out, start), indices)
    extra = len(values.shape) - len(located[0].shape)
    _write(table, Move.ADD if adds else Move.PUT, located, values.permute(*range(max(extra, 0), len(values.shape))))


@rule("index_add", when=lambda *_, alpha=1: alpha == 1)
def _index_add(table: Table, out: View, start: View, dim: int, index: View, values: View, **_: Any) -> None:
    _write(table, Move.ADD, _selected(table, _starting_from(table, out, start), dim, index), values)


@rule("embedding_dense_backward", when=lambda gradient, index, rows, padding, by_count: padding < 0 and not by_count)
def _embedding_backward(table: Table, out: View, gradient: View, index: View, *_: Any) -> None:
    _write(table, Move.ADD, _indexed(table, table.copy(out, 0), [index], wraps=False), gradient)

"""Rules for operations along axes: sums, extremes, variances and running totals."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from reverie.compiler.tape.kernels.instruction import Kernel
from reverie.compiler.tape.kernels.pointwise import Map
from reverie.compiler.tape.kernels.reductions import Reduce, Scan
from reverie.compiler.tape.rules.registry import in_float32, rule
from reverie.compiler.tape.table import LeftToPyTorch, Table, axes_of
from reverie.compiler.tracing.trace import View

_KERNELS = {torch.float32: Kernel.REDUCE, torch.float64: Kernel.REDUCE_FLOAT64, torch.int64: Kernel.REDUCE_INT64}
_SHORT_ROW = 4
_LONGEST_SEARCHED = 256  # up to this, comparing with every element beats a binary search

Dims = int | Sequence[int] | None


def _axes(source: View, dims: Dims) -> list[int]:
    """No dims at all means every one."""
    rank = len(source.shape)
    given = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in given) if rank else []


def reduce(function: Reduce, table: Table, out: View, source: View, dim: Dims = None, *_: Any, **__: Any) -> View:
    """`out` may keep the reduced axes or not."""
    if not source.size:
        return table.copy(out, 0)
    if out.dtype not in _KERNELS:
        return table.copy(out, reduce(function, table, View.new(out.shape, torch.float32), source, dim))
    axes = _axes(source, dim)
    if all(source.shape[axis] == 1 for axis in axes):
        return table.copy(_without(out, source, axes), _without(source, source, axes))
    if source.dtype != out.dtype:
        source = table.dense(source, out.dtype)
    kept, target = _without(source, source, axes), _without(out, source, axes)
    # Axes that cannot be merged into one are taken in turn: the outermost first, as that leaves the lanes dense.
    *inner, outermost = axes_of([source.permute(*axes)])
    shape = (*kept.shape, *(axis.size for axis in reversed(inner)))
    strides = (*kept.strides, *(axis.strides[0] for axis in reversed(inner)))
    partial = View.new(shape, out.dtype) if inner else target
    rows = source.strided((*shape, outermost.size), (*strides, outermost.strides[0]))
    step = table.over_rows(_KERNELS[out.dtype], function, partial.unsqueeze(-1), rows, by=1)
    step.extra = step.rows.size >= _SHORT_ROW and (outermost.strides[0] != 1 or outermost.size <= _SHORT_ROW)
    if inner:
        reduce(function, table, target, partial, range(len(kept.shape), len(shape)))
    return out


def _without(view: View, source: View, axes: list[int]) -> View:
    if len(view.shape) < len(source.shape):
        return view
    return view.permute(*(axis for axis in range(len(view.shape)) if axis not in axes))


rule("sum")(functools.partial(reduce, Reduce.SUM))
rule("amax", "max.default")(functools.partial(reduce, Reduce.MAXIMUM))
rule("amin", "min.default")(functools.partial(reduce, Reduce.MINIMUM))


def _is_some_flags(source: Any, *_: Any, **__: Any) -> bool:
    return source.dtype == torch.bool and 0 not in source.shape


rule("any", when=_is_some_flags)(functools.partial(reduce, Reduce.MAXIMUM))
rule("all", when=_is_some_flags)(functools.partial(reduce, Reduce.MINIMUM))


@rule("_is_all_true")
def _require(table: Table, out: View, flags: View) -> None:
    truth = reduce(Reduce.MINIMUM, table, out, flags) if flags.size else table.copy(out, 1)
    table.over_elements(Kernel.REQUIRE, 0, truth)


@rule("mean")
def _mean(table: Table, out: View, source: View, dim: Dims = None, *_: Any, **__: Any) -> View:
    reduce(Reduce.SUM, table, out, source, dim)
    return table.write(out, Map.DIVIDE, out, source.size // out.size)


@rule("var")
def _variance(
    table: Table, out: View, source: View, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> View:
    axes = _axes(source, dim)
    shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    centred = table.compute(source, Map.SUBTRACT, source, _mean(table, View.new(shape, out.dtype), source, dim))
    reduce(Reduce.SUM, table, out, table.write(centred, Map.MULTIPLY, centred, centred), dim)
    count = math.prod(source.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return table.write(out, Map.DIVIDE, out, max(count, 0))


@rule("std")
def _deviation(table: Table, out: View, *arguments: Any, **options: Any) -> None:
    table.write(out, Map.SQRT, _variance(table, out, *arguments, **options))


@rule("var_mean")
def _variance_and_mean(table: Table, outs: tuple[View, View], source: View, dim: Dims = None, **options: Any) -> None:
    _variance(table, outs[0], source, dim, **options)
    _mean(table, outs[1], source, dim)


@rule("searchsorted.Tensor", when=lambda *views, right=False, **others: in_float32(*views) and right and not others)
def _search(table: Table, out: View, ordered: View, values: View, **_: Any) -> None:
    if ordered.dtype != torch.float32 or ordered.shape[-1] > _LONGEST_SEARCHED:
        raise LeftToPyTorch
    is_above = View.new((*out.shape, ordered.shape[-1]), torch.float32)
    table.write(is_above, Map.LESS, values.unsqueeze(-1), ordered.unsqueeze(-2) if values.shape else ordered)
    above = reduce(Reduce.SUM, table, View.new(out.shape, torch.float32), is_above, -1)
    table.write(out, Map.SUBTRACT, ordered.shape[-1], above, dtype=torch.float32)


def _running(function: Scan, table: Table, out: View, source: View, dim: int, **_: Any) -> None:
    if out.dtype != source.dtype:
        source = table.dense(source, out.dtype)
    table.over_rows(Kernel.SCAN, function, out.axis_last(dim), source.axis_last(dim))


def _index_of(function: Scan, table: Table, out: View, source: View, dim: int | None = None, *_: Any) -> None:
    if dim is None or not source.shape:
        out, source, dim = out.permute(), table.dense(source).reshape(source.size), 0
    target = _without(out, source, _axes(source, dim))
    table.over_rows(Kernel.SCAN, function, target.unsqueeze(-1), source.axis_last(dim), by=1)


def _value_and_index(name: str, table: Table, outs: tuple[View, View], source: View, dim: int, *_: Any) -> None:
    reduce(Reduce[f"{name}IMUM"], table, outs[0], source, dim)
    _index_of(Scan[f"ARG{name}"], table, outs[1], source, dim)


rule("cumsum")(functools.partial(_running, Scan.SUM))
rule("cumprod")(functools.partial(_running, Scan.PRODUCT))
rule("argmax")(functools.partial(_index_of, Scan.ARGMAX))
rule("argmin")(functools.partial(_index_of, Scan.ARGMIN))
rule("max.dim")(functools.partial(_value_and_index, "MAX"))
rule("min.dim")(functools.partial(_value_and_index, "MIN"))

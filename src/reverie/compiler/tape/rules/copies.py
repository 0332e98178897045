"""Rules for operations that only make, fill or rearrange tensors."""

from typing import Any

from reverie.compiler.tape.rules.registry import rule
from reverie.compiler.tape.table import Operand, Table
from reverie.compiler.tracing.trace import View


@rule("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
@rule("zeros", "zeros_like", "new_zeros", "zero")
def _zeros(table: Table, out: View, *_: Any, **__: Any) -> None:
    table.copy(out, 0)


@rule("ones", "ones_like", "new_ones")
def _ones(table: Table, out: View, *_: Any, **__: Any) -> None:
    table.copy(out, 1)


@rule("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(table: Table, out: View, *arguments: Any, **_: Any) -> None:
    table.copy(out, arguments[-1])


@rule("clone", "_to_copy")
def _clone(table: Table, out: View, source: View, **_: Any) -> None:
    table.copy(out, source)


@rule("copy")
def _copy(table: Table, out: View, _: View, source: Operand, non_blocking: bool = False) -> None:
    table.copy(out, source)


@rule("cat")
def _cat(table: Table, out: View, parts: tuple[View, ...], dim: int = 0) -> None:
    start = 0
    for part in parts:
        if part.size:
            table.copy(out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]


@rule("stack")
def _stack(table: Table, out: View, parts: tuple[View, ...], dim: int = 0) -> None:
    _cat(table, out, tuple(part.unsqueeze(dim) for part in parts), dim)


@rule("slice_backward")
def _slice_backward(table: Table, out: View, gradient: View, _: Any, dim: int, start: int, end: int, step: int) -> None:
    if gradient.size < out.size:
        table.copy(out, 0)
    first = slice(start, end, step).indices(out.shape[dim])[0]
    table.copy(out.narrow(dim, first, gradient.shape[dim], step), gradient)


@rule("select_backward")
def _select_backward(table: Table, out: View, gradient: View, sizes: Any, dim: int, index: int) -> None:
    index %= out.shape[dim]
    _slice_backward(table, out, gradient.unsqueeze(dim), sizes, dim, index, index + 1, 1)


@rule("flip")
def _flip(table: Table, out: View, source: View, dims: tuple[int, ...]) -> None:
    for dim in dims if source.shape else ():
        source = source.narrow(dim, source.shape[dim] - 1, source.shape[dim], -1)
    table.copy(out, source)


@rule("roll", when=lambda source, shifts, dims=(): len(dims) == 1)
def _roll(table: Table, out: View, source: View, shifts: tuple[int], dims: tuple[int]) -> None:
    (dim,), size = dims, source.shape[dims[0]]
    shift = shifts[0] % size
    _cat(table, out, (source.narrow(dim, size - shift, shift), source.narrow(dim, 0, size - shift)), dim)


@rule("repeat")
def _repeat(table: Table, out: View, source: View, counts: tuple[int, ...]) -> None:
    source = source.expand((1,) * (len(counts) - len(source.shape)) + source.shape)
    for axis in reversed(range(len(counts))):
        source = source.unsqueeze(axis, counts[axis])
    table.copy(out.reshape(*source.shape), source)


@rule("constant_pad_nd", when=lambda source, pads, *_: min(pads, default=0) >= 0)
def _pad(table: Table, out: View, source: View, pads: tuple[int, ...], value: float = 0) -> None:
    inner = table.copy(out, value)
    for axis, before in enumerate(pads[::2], 1):
        inner = inner.narrow(-axis, before, source.shape[-axis])
    table.copy(inner, source)

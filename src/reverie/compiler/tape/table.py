"""Builds a table of instructions, on views whose buffers have no address yet."""

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from reverie.compiler.tape.kernels import instruction
from reverie.compiler.tape.kernels.instruction import Kernel
from reverie.compiler.tape.kernels.lanes import WIDTH
from reverie.compiler.tape.kernels.player import KERNELS
from reverie.compiler.tape.kernels.pointwise import Map
from reverie.compiler.tracing.trace import Buffer, View
from reverie.maths.jit import address_of

DTYPES = {
    torch.float32: (instruction.FLOAT32, np.float32),
    torch.float64: (instruction.FLOAT64, np.float64),
    torch.int64: (instruction.INT64, np.int64),
    torch.uint8: (instruction.UINT8, np.uint8),
    torch.bool: (instruction.BOOL, np.bool_),
}
_MAP_KERNELS = {torch.float64: Kernel.MAP_FLOAT64, torch.int64: Kernel.MAP_INT64, torch.uint8: Kernel.MAP_INT64}

Operand = View | float


class NoKernel(Exception):
    """A rule does not cover these arguments."""


class LeftToPyTorch(NoKernel):
    """PyTorch does this better, or must do it, so there is nothing to warn of."""


class Axis(NamedTuple):
    """One axis of an instruction's work, with each operand's stride along it."""

    size: int
    strides: tuple[int, ...]


@dataclass(slots=True)
class Instruction:
    """See `kernels.instruction` for what the fields mean."""

    kernel: Kernel
    variant: int
    views: Sequence[View]
    rows: Axis
    columns: Axis
    loops: list[Axis]  # innermost first
    extra: int = 0

    def words(self, place_of: Callable[[View], int]) -> list[int]:
        """As it lies in the table."""
        views, sizes = self.views, [view.dtype.itemsize for view in self.views]
        words = [
            address_of(KERNELS[self.kernel]),
            self.variant,
            0,
            self.rows.size,
            self.columns.size,
            self.extra,
            len(views),
        ]
        words.append(len(self.loops))
        for view, size, by_row, by_column in zip(views, sizes, self.rows.strides, self.columns.strides, strict=True):
            words += [place_of(view), size * by_row, size * by_column, DTYPES[view.dtype][0]]
        for loop in self.loops:
            words += [loop.size, 0, *(size * stride for size, stride in zip(sizes, loop.strides, strict=True))]
        words[instruction.LENGTH] = 8 * len(words)
        return words


def axes_of(views: Sequence[View], count: int | None = None, *, by: int | None = 0) -> list[Axis]:
    """The first `count` axes of views of one shape, innermost first, and merged wherever every view allows.

    They are ordered by the strides of view number `by`. With None, they keep their order.
    """
    every = zip(views[0].shape[:count], zip(*[view.strides for view in views], strict=False), strict=False)
    axes = [Axis(*axis) for axis in every if axis[0] != 1][::-1]
    if by is not None:
        axes.sort(key=lambda axis: axis.strides[by])
    merged = axes[:1]
    for axis in axes[1:]:
        inner = merged[-1]
        if all(outer == inner.size * stride for outer, stride in zip(axis.strides, inner.strides, strict=True)):
            merged[-1] = Axis(inner.size * axis.size, inner.strides)
        else:
            merged.append(axis)
    return merged


def take_axis(axes: list[Axis], operands: int, least: int = 1) -> Axis:
    """Removes the innermost axis of at least that size, or else the longest."""
    if not axes:
        return Axis(1, (0,) * operands)
    chosen = next((axis for axis in axes if axis.size >= least), None) or max(axes)
    axes.remove(chosen)
    return chosen


class Table:
    """Rules add their instructions here."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.constants: dict[bytes, Buffer] = {}
        self.versions: collections.Counter[Buffer] = collections.Counter()  # how often each has been written
        self._remembered: dict[Hashable, View] = {}
        self._rows: collections.Counter[Hashable] = collections.Counter()

    def constant(self, values: np.ndarray, dtype: torch.dtype) -> View:
        """Written once, when the program is made."""
        with np.errstate(over="ignore"):
            data = values.astype(DTYPES[dtype][1]).tobytes()
        buffer = self.constants.get(data) or self.constants.setdefault(data, Buffer(len(data)))
        return View.new(values.shape, dtype)._replace(buffer=buffer)

    def view(self, operand: Operand, dtype: torch.dtype) -> View:
        """A view as it is, or a number as a constant of that dtype."""
        return operand if isinstance(operand, View) else self.constant(np.asarray(operand), dtype)

    def remembered(self, purpose: Hashable, source: View, make: Callable[[], View]) -> View:
        """What `make` gave before, if `source` has not been written since."""
        key = (purpose, source, self.versions[source.buffer])
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def count_rows(self, factor: View, rows: int) -> int:
        """Notes that so many rows are multiplied by it, and returns their total since it was last written."""
        key = (factor, self.versions[factor.buffer])
        self._rows[key] += rows
        return self._rows[key]

    def forget(self) -> None:
        """For a rule that gave up part-way, whose instructions will never run."""
        self._remembered.clear()

    def add(self, kernel: Kernel, variant: int, views: Sequence[View], *tile: Axis, loops: list[Axis]) -> Instruction:
        """`tile` is the axis of the rows, then that of the columns."""
        self.instructions.append(Instruction(kernel, int(variant), views, tile[0], tile[1], loops))
        return self.instructions[-1]

    def over_elements(self, kernel: Kernel, variant: int, *views: View, in_order: bool = False) -> Instruction:
        """The views broadcast to the first one's shape, and are walked in whichever order suits their strides."""
        views = tuple(view.expand(views[0].shape) for view in views)
        axes = axes_of(views, by=None if in_order else 0)
        # Lanes would be mostly empty along a very short axis, and so does better across it, even with gaps.
        is_short = axes and not in_order and axes[0].size <= (4 if max(axes[0].strides) > 1 else 2)
        columns = take_axis(axes, len(views), WIDTH if is_short and max(axes).size >= WIDTH else 1)
        rows = take_axis(axes, len(views), 1 if in_order else WIDTH // 2)
        return self.add(kernel, variant, views, rows, columns, loops=axes)

    def over_rows(self, kernel: Kernel, variant: int, *views: View, by: int = 0) -> Instruction:
        """The same, but the last axis stays whole, as the kernel's columns. View number `by` gives the shape."""
        views = tuple(view.expand(views[by].shape) for view in views)
        axes = axes_of(views, -1, by=by)
        columns = Axis(views[by].shape[-1], tuple(view.strides[-1] for view in views))
        return self.add(kernel, variant, views, take_axis(axes, len(views)), columns, loops=axes)

    def write(self, out: View, function: Map, *operands: Operand, dtype: torch.dtype | None = None) -> View:
        """out = function(operands), computed in `dtype`, which is by default `out`'s."""
        dtype = dtype or out.dtype
        kernel = _MAP_KERNELS.get(dtype, Kernel.MAP)
        native = (
            dtype if dtype in (torch.float64, torch.int64) else torch.int64 if dtype == torch.uint8 else torch.float32
        )
        if out.size:
            step = self.over_elements(kernel, function, out, *(self.view(operand, native) for operand in operands))
            is_dense = step.columns.strides[0] == 1 and set(step.columns.strides) <= {0, 1}
            if kernel == Kernel.MAP and is_dense and all(view.dtype == torch.float32 for view in step.views):
                step.kernel = Kernel.MAP_DENSE
        return out

    def compute(self, like: View, function: Map, *operands: Operand) -> View:
        """`write` into a new view with the shape and dtype of `like`."""
        return self.write(View.new(like.shape, like.dtype), function, *operands)

    def copy(self, out: View, source: Operand) -> View:
        """With a cast, if their dtypes differ."""
        both = (out.dtype, source.dtype if isinstance(source, View) else out.dtype)
        widest = next((dtype for dtype in (torch.float64, torch.float32, torch.int64) if dtype in both), torch.float32)
        return self.write(out, Map.COPY, source, dtype=widest)

    def dense(self, view: View, dtype: torch.dtype | None = None) -> View:
        """The view itself, or if it has gaps or another dtype, a copy that has not."""
        dtype = dtype or view.dtype
        return view if view.is_dense and view.dtype == dtype else self.copy(View.new(view.shape, dtype), view)

    def dense_rows(self, view: View) -> View:
        """Likewise, where only the last axis matters."""
        return view if view.strides[-1] == 1 or view.shape[-1] == 1 else self.dense(view)

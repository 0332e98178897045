"""Joins instructions, so that a result is used while it is still in registers."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from reverie.compiler.tape.kernels.instruction import LENGTH, Kernel
from reverie.compiler.tape.kernels.lanes import WIDTH
from reverie.compiler.tape.kernels.products import Gate
from reverie.compiler.tape.table import Axis, Instruction
from reverie.compiler.tracing.trace import Buffer, Node, View, views_in

_PRODUCTS = (Kernel.LARGE_BLOCKS, Kernel.SMALL_BLOCKS, Kernel.ROWS, Kernel.DOTS)


@dataclass(slots=True)
class Step:
    """One node of the trace, as instructions or, without any, as a call to PyTorch."""

    node: Node
    instructions: list[Instruction] | None
    start: int = 0  # addresses in the table
    stop: int = 0

    @property
    def buffers(self) -> list[Buffer]:
        """All that it reads or writes."""
        given = views_in((self.node.arguments, self.node.keywords, self.node.results))
        return [view.buffer for view in (*given, *(view for each in self.instructions or () for view in each.views))]


class _Ending(NamedTuple):
    """What a node does to `source`, as a product could do it to its own result."""

    source: View
    other: View  # the gate, or without gating what is added
    gating: Gate = Gate.NOWHERE


def _endings_of(node: Node) -> list[_Ending]:
    if node.name == "relu.default":
        return [_Ending(node.arguments[0], node.results, Gate.UP_TO_ZERO)]
    if node.name == "threshold_backward.default" and node.arguments[2] == 0:
        return [_Ending(node.arguments[0], node.arguments[1], Gate.GATE_UP_TO_ZERO)]
    if node.name == "add.Tensor" and [*map(type, node.arguments)] == [View, View] and not node.keywords:
        return [_Ending(*node.arguments), _Ending(*node.arguments[::-1])]
    return []


def with_endings_in_products(steps: list[Step], outputs: Sequence[View]) -> list[Step]:
    """A sum, a ReLU or its gradient joins the product before it, if nothing else reads that product."""
    users = collections.Counter(buffer for step in steps for buffer in set(step.buffers))
    users.update(view.buffer for view in outputs)
    written_at: dict[Buffer, int] = {}
    kept: list[Step] = []
    for step in steps:
        for ending in _endings_of(step.node) if step.instructions else ():
            buffer = ending.source.buffer
            place = written_at.get(buffer, -1)
            is_private = buffer.storage is None and users[buffer] == 2
            if is_private and place > written_at.get(ending.other.buffer, -1) and _join(kept[place], step.node, ending):
                break
        else:
            place = len(kept)
            kept.append(step)
        written_at |= {view.buffer: place for view in step.node.writes}
    return kept


def _join(product: Step, node: Node, ending: _Ending) -> bool:
    """The product then stands for that node, and writes its result."""
    source, other, gating = ending
    if not product.instructions or product.node.writes != (source,):
        return False
    *earlier, last = product.instructions
    if last.kernel not in _PRODUCTS or last.variant != Gate.NOWHERE:
        return False
    out, left, right, start, _ = last.views
    read = [left, right, start, other, *(view for each in earlier for view in each.views)]
    is_alike = source == out and all(view[2:] == source[2:] for view in (node.results, other))
    if not is_alike or any(view.buffer is source.buffer for view in read):
        return False
    if gating == Gate.NOWHERE:
        if product.node.name != "mm.default":  # which alone starts from zeros
            return False
        start = other
        last.rows, last.columns = (Axis(size, (*by[:3], by[0], by[0])) for size, by in (last.rows, last.columns))
    last.variant, last.views = gating, (node.results, left, right, start, other)
    arguments = (*product.node.arguments, other)
    product.node = Node(node.operation, arguments, (), node.results, node.writes, expected=node.expected)
    return True


def _is_short(each: Instruction) -> bool:
    is_map = each.kernel in (Kernel.MAP, Kernel.MAP_DENSE) and all(view.dtype == torch.float32 for view in each.views)
    size, strides = each.columns
    is_dense = size == 1 or (strides[0] == 1 and set(strides) <= {0, 1})
    return is_map and is_dense and size <= WIDTH and each.rows.size == 1 and not each.loops


def mark_short(instructions: Sequence[Instruction]) -> None:
    """Gives those that `pointwise.map_short` can play its form."""
    for each in filter(_is_short, instructions):
        places = [min(index, len(each.views) - 1) for index in range(4)]
        each.kernel, each.views = Kernel.MAP_SHORT, [each.views[place] for place in places]
        each.rows = Axis(1, (0,) * 4)
        each.columns = Axis(each.columns.size, tuple(each.columns.strides[place] for place in places))


def words_of(instructions: Sequence[Instruction], place_of: Callable[[View], int]) -> list[int]:
    """As they lie in the table, with each run of short ones joined. That leaves every instruction's place as it is."""
    words: list[int] = []
    before: Instruction | None = None
    first = 0
    for each in instructions:
        if before and before.kernel == each.kernel == Kernel.MAP_SHORT:
            size, strides = each.columns
            result = place_of(before.views[0]) if before.columns.size == size else None
            is_result = [
                place_of(view) == result and (size == 1 or step == 1)
                for view, step in zip(each.views, strides, strict=True)
            ]
            each.rows = Axis(1, (0, *is_result[1:]))
        else:
            first = len(words)
        words += each.words(place_of)
        words[first + LENGTH] = 8 * (len(words) - first)
        before = each
    return words

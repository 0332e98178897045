"""The Python values that a function returned or kept, as recipes from which each replay makes its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reverie.compiler.tracing import purity
from reverie.compiler.tracing.arrays import Array
from reverie.compiler.tracing.numbers import Number
from reverie.compiler.tracing.places import MISSING
from reverie.compiler.tracing.stand_ins import StandIns
from reverie.compiler.trees import flatten, unflatten

# Takes the values that were worked out before the replay, and copies of the trace's outputs.
Template = Callable[[Sequence[Any], Sequence[Tensor]], Any]
_NO_GRAPH = (
    "This tensor comes from a compiled function, which keeps no graph. Call backward inside that function, or take "
    "reverie.compile off it."
)


class Unrepeatable(Exception):
    """The value holds an object that the call made, and that no replay could make again."""


def _without_a_graph(tensor: Tensor) -> Tensor:
    """It requires a gradient, as the function's own result did, and says so if it is asked for one."""
    with torch.enable_grad():
        result: Tensor = torch._C._functions.DelayedError(_NO_GRAPH, 1)(tensor.requires_grad_())  # type: ignore[attr-defined]
    return result


class Templates:
    """`outputs` are the tensors that they need of the trace, and `early` gives the rest, before each replay."""

    def __init__(self, stand_ins: StandIns, inputs: dict[int, Callable[[], Any] | None]) -> None:
        self.outputs: list[Tensor] = []
        self.early: list[Callable[[], Any]] = []
        self._seen = stand_ins.watcher.seen
        self._feeds = {id(feed.slot): feed.get for feed in stand_ins.feeds} | inputs
        lasting = (self._seen[key] for key in stand_ins.tensors)
        self._lasting = {tensor.untyped_storage() for tensor in lasting if tensor.layout == torch.strided}
        self._places: dict[int, int] = {}

    def of(self, value: Any) -> Template:
        """What existed before the call is kept as it is."""
        leaves: list[Any] = []
        shape = flatten(value, leaves, lambda each: id(each) in self._seen)
        parts = [self._of_leaf(leaf) for leaf in leaves]
        if shape is None:
            return parts[0]
        return lambda early, made: unflatten(shape, iter([part(early, made) for part in parts]))

    def _of_leaf(self, leaf: Any) -> Template:
        kind = type(leaf)
        tensor = leaf.tensor if kind in (Number, Array) else leaf
        if get := leaf.compute if kind is Number else self._feeds.get(id(tensor)):
            self.early.append(get)
            index = len(self.early) - 1
            return lambda early, _: early[index]
        if id(leaf) in self._seen or leaf is MISSING or purity.is_immutable(leaf):
            return lambda *_: leaf
        if type(tensor) is not Tensor or (tensor.is_leaf and tensor.requires_grad):
            raise Unrepeatable("leaf that requires a gradient" if kind is Tensor else kind.__name__)
        place = self._places.setdefault(id(tensor), len(self.outputs))
        if place == len(self.outputs):
            self.outputs.append(tensor)
        if (
            kind is Tensor and tensor.untyped_storage() in self._lasting and not tensor.requires_grad
        ):  # a view of it, which stays one
            return lambda *_: tensor.detach()
        if kind is Number:
            cast = type(leaf.value)
            return lambda _, made: cast(made[place].item())
        if kind is Array:
            return lambda _, made: made[place].numpy()
        if tensor.requires_grad:
            return lambda _, made: _without_a_graph(made[place].detach())
        return lambda _, made: made[place]

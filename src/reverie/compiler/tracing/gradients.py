"""What a function does to `.grad`, which autograd keeps where no operation shows it."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from reverie.compiler.tracing.places import Probe
from reverie.compiler.tracing.trace import Untraceable

WHICH_ARE_NONE = "which .grad is None"  # a probe's label
GRAD = operator.attrgetter("grad")
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_HOOKS = operator.attrgetter(*_HOOK_TABLES)


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node of their autograd graph, once."""
    waiting = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    known = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        new = {earlier for earlier, _ in node.next_functions if earlier} - known
        known |= new
        waiting += new


class Gradients:
    """`labels` has the tensors that outlive the call, by their ids."""

    def __init__(self, labels: dict[int, str], stand_in: Callable[[Tensor], None], follow: Callable[..., None]) -> None:
        self.before: dict[Tensor, Tensor | None] = {}  # of each tensor whose `.grad` the function uses
        self.read: dict[Tensor, None] = {}  # those of them whose `.grad` from before the call may matter
        self.trained: dict[Tensor, None] = {}  # those that a backward pass reached
        self.switched: dict[Tensor, bool] = {}  # with the `requires_grad` that they had
        self.arguments: set[int] = set()  # the ids of the call's own
        self.has_run_backward = False
        self.may_need_a_graph = False  # if a lasting tensor came to require a gradient
        self._labels = labels
        self._stand_in = stand_in
        self._follow = follow
        self._first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]

    def touch(self, tensor: Tensor, *, is_read: bool) -> None:
        """Before the function reads or sets its `.grad`."""
        if id(tensor) in self._labels and tensor.is_leaf and tensor not in self.before:
            self.before[tensor] = tensor.grad
            if is_read:
                self.read[tensor] = None
                self._stand_in(tensor)

    def require_unchanged(self, tensor: Tensor, method: str) -> None:
        """Before the function calls a method that would leave its mark on the tensor."""
        if id(tensor) in self._labels and method.startswith("requires_grad"):
            self.switched.setdefault(tensor, tensor.requires_grad)
        elif id(tensor) in self._labels:
            raise Untraceable(f"calls {method} on {self._labels[id(tensor)]}", "do that once, outside the function")

    def before_recording(self, name: str, tensors: list[Tensor]) -> None:
        """Before an operation that autograd may record."""
        lasting = [tensor for tensor in tensors if id(tensor) in self._labels or id(tensor._base) in self._labels]
        self.may_need_a_graph |= bool(lasting)
        is_in_place = name == "__setitem__" or name.startswith("__i") or name.endswith("_") != name.endswith("__")
        if is_in_place and any(each.requires_grad for each in tensors[1:]):
            target = {id(tensors[0]), id(tensors[0]._base)}
            if target & self._labels.keys() or target & self.arguments:
                raise Untraceable("writes a tensor that has a graph into one that outlives the call", "detach it")

    def before_backward(self, roots: Iterable[Tensor], inputs: Iterable[Any], *, accumulates: bool) -> None:
        """`inputs`, if there are any, are the only tensors that get a gradient."""
        self.has_run_backward = True
        wanted = set(map(id, inputs))
        leaves = [root for root in roots if root.is_leaf]
        for node in nodes_behind(roots):
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            elif node._sequence_nr() < self._first_node:
                raise Untraceable("differentiates what was computed before its call", "compute that inside it")
        for leaf in sorted(leaves, key=lambda leaf: self._labels.get(id(leaf), "")):
            if id(leaf) in self._labels and (not wanted or id(leaf) in wanted):
                if accumulates:
                    self.touch(leaf, is_read=True)
                self.trained[leaf] = None
                for table in _HOOKS(leaf):
                    self._follow(table, f"the hooks of {self._labels[id(leaf)]}")

    def undo(self) -> dict[Tensor, Tensor | None]:
        """Puts each `.grad` back. Returns those that the function left."""
        left = {tensor: tensor.grad for tensor in self.before}
        for tensor, gradient in self.before.items():
            tensor.grad = gradient
        return left

    def probes(self) -> list[Probe]:
        """Of the hooks, and of which gradients were there."""
        read, trained, nothing = list(self.read), list(self.trained), itertools.repeat(None)

        def are_none() -> list[bool]:
            return [*map(operator.is_, map(GRAD, read), nothing)]

        def assign(gradients: list[Tensor | None]) -> None:
            for tensor, gradient in zip(read, gradients, strict=True):
                tensor.grad = gradient

        def put(were_none: list[bool]) -> Callable[[], None]:
            undo = functools.partial(assign, [*map(GRAD, read)])
            assign([None if was else torch.zeros_like(each) for each, was in zip(read, were_none, strict=True)])
            return undo

        probes = [Probe(are_none, are_none(), WHICH_ARE_NONE, put)] * bool(read)
        return probes + [Probe.of(lambda: [*map(_HOOKS, trained)], "a tensor's hooks")] * bool(trained)


@functools.cache
def _references_of_a_grad() -> int:
    """How many more a tensor's Python object has while it is some tensor's `.grad`. PyTorch's versions differ."""
    owner, gradient = torch.zeros(1), torch.zeros(1)
    before = sys.getrefcount(gradient)
    owner.grad = gradient
    return sys.getrefcount(gradient) - before


class KeptGradients:
    """The gradients that each replay writes, always into the same memory."""

    def __init__(self, owners: list[Tensor], gradients: list[Tensor | None]) -> None:
        self._owners = owners
        self._gradients = gradients
        self._kept = [gradient for gradient in gradients if gradient is not None]
        self._keepers = [owner for owner, gradient in zip(owners, gradients, strict=True) if gradient is not None]
        self._storages = [gradient.untyped_storage()._cdata for gradient in self._kept]
        self._usual: tuple[list[int], list[int]] = ([], [])

    def assign(self) -> None:
        """Leaves each `.grad` as the function did."""
        if not all(map(operator.is_, map(GRAD, self._owners), self._gradients)):
            self._give_back()
        if not self._usual[0]:
            self._usual = self._holders()

    def _give_back(self) -> None:
        """Apart from `assign`, where its variables would be counted among the holders."""
        for owner, gradient in zip(self._owners, self._gradients, strict=True):
            owner.grad = gradient

    def _holders(self) -> tuple[list[int], list[int]]:
        return [*map(sys.getrefcount, self._kept)], [*map(torch._C._storage_Use_Count, self._storages)]

    def are_unshared(self) -> bool:
        """Whether nobody else holds one. PyTorch would leave such a gradient alone, and make a new one."""
        now = self._holders()
        if now == self._usual or not self._usual[0]:
            return True
        extra = _references_of_a_grad()
        absent = [extra * (owner.grad is not kept) for owner, kept in zip(self._keepers, self._kept, strict=True)]
        references = map(operator.add, now[0], absent)
        return all(map(operator.le, references, self._usual[0])) and all(map(operator.le, now[1], self._usual[1]))

"""What a rehearsed function gets in place of the values that keep changing, and of calls that a trace cannot hold."""

import builtins
import contextlib
import functools
import importlib
import threading
import types
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from reverie.compiler.tracing import adam
from reverie.compiler.tracing.arrays import Array
from reverie.compiler.tracing.calls import Calls
from reverie.compiler.tracing.gradients import Gradients
from reverie.compiler.tracing.numbers import MATHS, Numbers, is_number, pinned, replaced, taking_numbers
from reverie.compiler.tracing.places import MISSING, Items, Place, Probe, is_same
from reverie.compiler.tracing.recorder import Recorder, unobserved
from reverie.compiler.tracing.trace import CannotWait, Untraceable
from reverie.compiler.tracing.watcher import LARGEST_ARRAY, OUTSIDE, Watcher
from reverie.compiler.trees import flatten, unflatten

_CACHED = type(functools.cache(len))
_MATHS = {id(function): function for function in MATHS}
_ADAM = importlib.import_module("torch.optim.adam").adam
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward
_FROM_NUMPY = torch.from_numpy


@dataclass
class Feed:
    """A tensor or array from outside that is not always the same one, so each replay works on a copy in `slot`."""

    slot: Tensor
    get: Callable[[], Any]
    label: str
    has_graph: bool = False


def _layout(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return type(value), value.shape, value.dtype, value.device, value.requires_grad
    return type(value), value.shape, value.dtype


def _is_numeric(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf"


def can_vary(value: Any) -> bool:
    """Whether it could become an input: a number, a tensor that is not trained, an array, or a tree of them."""
    leaves: list[Any] = []
    flatten(value, leaves)
    return all(
        is_number(leaf) or _is_numeric(leaf) or (type(leaf) is Tensor and not (leaf.is_leaf and leaf.requires_grad))
        for leaf in leaves
    )


class StandIns:
    """The places whose labels are in `varying` become inputs. With `waits`, schedulers step after the replay."""

    intercepted: tuple[type, ...] = (LRScheduler, torch.optim.Optimizer)

    def __init__(self, recorder: Recorder, varying: Container[str], *, waits: bool) -> None:
        self.recorder = recorder
        self.varying = varying
        self.waits = waits
        self.watcher = Watcher(self)
        self.numbers = Numbers(self._make_slot)
        self.tensors: dict[int, str] = {}  # the label of each that outlives the call, by its id
        self.gradients = Gradients(self.tensors, self._on_gradient, self._follow)
        self.calls = Calls(recorder, self.numbers, self.gradients, self.watcher.busy)
        self.feeds: list[Feed] = []
        self.moved: list[tuple[Tensor, Tensor]] = []  # each with its own memory, while it uses a slot's
        self.facts: dict[str, list[str]] = {}  # the numbers that it found, by label
        self.later: list[tuple[Callable[..., Any], Any]] = []  # calls to make after the replay, with their arguments
        self._trees: list[tuple[Any, Any, list[Any]]] = []
        self._waiting: set[int] = set()
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def aside(self) -> Any:
        """Within the block, operations on tensors are no part of the function."""
        with self.recorder.paused(), unobserved():
            yield

    def _follow(self, value: Any, label: str) -> None:
        with self.watcher.busy():
            self.watcher.follow(value, label)

    def _make_slot(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        with self.aside():
            slot = torch.full((), value, dtype=dtype, device=device)
            self.recorder.host_values.readers[self.recorder.view(slot).buffer] = None
        return slot

    def feed(self, get: Callable[[], Any], label: str) -> Tensor:
        """A slot for the tensor or array that `get` gives before each replay."""
        value = get()
        with self.aside():
            slot = value.detach().clone() if isinstance(value, Tensor) else torch.tensor(np.array(value))
            self.recorder.host_values.readers[self.recorder.view(slot).buffer] = None
            self.feeds.append(Feed(slot, get, label, getattr(value, "grad_fn", None) is not None))
            self.numbers.conditions.append(Probe.of(lambda: _layout(get()), label))
        return slot

    # Places

    def for_place(self, place: Place, value: Any) -> tuple[Any, bool]:
        """What to put there, or `MISSING`; and whether the place may then hold any value."""
        if callable(value) or value is MISSING:
            return self._for_function(place, value), False
        if isinstance(place.scope.owner, types.FunctionType):  # its defaults have been read by now
            return MISSING, False
        label = place.label
        if is_number(value) or (type(value) is tuple and value and all(map(is_number, value))):
            self.facts.setdefault(label, []).append(repr(value))
        is_large = _is_numeric(value) and value.nbytes > LARGEST_ARRAY
        with self.aside():
            if label in self.varying and can_vary(value):
                return self._for_tree(place.get, value, label), True
            if is_large and value.flags.writeable and min(value.strides) >= 0:  # the trace reads it where it lies
                self._follow(shared := _FROM_NUMPY(value), label)
                return Array(shared, label), False
        return MISSING, False

    def _for_tree(self, get: Callable[[], Any], value: Any, label: str) -> Any:
        leaves: list[Any] = []
        shape = flatten(value, leaves)
        if shape is None:
            return self._for_leaf(get, label)

        def leaf_at(index: int) -> Any:
            now: list[Any] = []
            flatten(get(), now)
            return now[index]

        self.numbers.conditions.append(Probe(lambda: flatten(get(), []), shape, label))
        stand_ins = [self._for_leaf(functools.partial(leaf_at, index), label) for index in range(len(leaves))]
        self._trees.append((tree := unflatten(shape, iter(stand_ins)), shape, stand_ins))
        return tree

    def _for_leaf(self, get: Callable[[], Any], label: str) -> Any:
        if is_number(value := get()):
            return self.numbers.from_python(get, label)
        slot = self.feed(get, label)
        return slot if isinstance(value, Tensor) else Array(slot, label)

    def require_unnoticed(self) -> None:
        """Raises an error if the function may have told a stand-in from the real thing, or has changed one."""
        if self.watcher.asks_for_types and any(scope.free for scope in self.watcher.scopes.values()):
            raise TypeError("it asks for the type of a value")
        for tree, shape, before in self._trees:
            now: list[Any] = []
            if flatten(tree, now) != shape or any(a is not b for a, b in zip(now, before, strict=True)):
                raise TypeError("it changes a container that keeps being replaced")

    # Tensors

    def on_tensor(self, tensor: Tensor, label: str) -> None:
        """One whose `.data` keeps being replaced works in a slot."""
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise Untraceable(f"uses {label}, a {type(tensor).__name__}", "use a plain tensor")
        self.tensors[id(tensor)] = label
        if f"{label}.data" in self.varying:
            slot = self.feed(tensor.detach, label)
            with self.aside():
                self.moved.append((tensor, tensor.data))
                tensor.data = slot

    def _on_gradient(self, tensor: Tensor) -> None:
        label = f"{self.tensors[id(tensor)]}.grad"
        if tensor.grad is not None and label in self.varying:
            slot = self.feed(lambda: tensor.grad, label)
            tensor.grad = slot

    # Calls

    def _for_function(self, place: Place, value: Any) -> Any:
        if value is MISSING:
            is_global = isinstance(place.scope, Items) and "__builtins__" in place.scope.owner
            return taking_numbers(getattr(builtins, place.key)) if is_global and place.key in ("min", "max") else value
        if id(value) in _MATHS and place.scope.owner is not vars(builtins):
            return taking_numbers(value)
        if value is _ADAM and self.recorder.limit:
            return self._on_this_thread(adam.lowered(value), value)
        if value is _RUN_BACKWARD:
            return self._on_this_thread(self._run_backward, value)
        if value is _FROM_NUMPY:
            return lambda array: array.tensor if type(array) is Array else _FROM_NUMPY(array)
        if type(value) is _CACHED:
            return self._on_this_thread(functools.partial(self._call_cached, value, place.label), value)
        return MISSING

    def _on_this_thread(self, stand_in: Callable[..., Any], original: Any) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            is_ours = threading.get_ident() == self._thread and not self.recorder.is_paused
            return (stand_in if is_ours else original)(*arguments, **options)

        return call

    def _run_backward(self, roots: Any, *arguments: Any, **options: Any) -> Any:
        with unobserved():
            inputs = arguments[3] if arguments[3:] else options.get("inputs", ())
            self.gradients.before_backward(roots, inputs, accumulates=options["accumulate_grad"])
        with self.calls:  # PyTorch has left it by now, and hooks must be seen too
            return _RUN_BACKWARD(roots, *arguments, **options)

    def _call_cached(self, cached: Any, label: str, *arguments: Any, **options: Any) -> Any:
        """A cache is guarded by asking it again."""
        if any(isinstance(each, Tensor) for each in (*arguments, *options.values())):
            raise Untraceable(f"gives a tensor to the cache of {label}", OUTSIDE)
        call = functools.partial(cached, *replaced(pinned, arguments), **replaced(pinned, options))
        with self.watcher.busy():
            with self.aside():
                found = call()
            self.watcher.probes.append(Probe(lambda: is_same(call(), found), True, label))
            self.watcher.follow(found, label)
        return found

    def for_attribute(self, instance: Any, name: str) -> Any:
        """A scheduler's step is plain Python, which each replay can run as it is."""
        if not self.waits or name == "__class__":
            return MISSING
        if name == "step" and issubclass(type(instance), LRScheduler):
            return types.MethodType(self._put_off, instance)
        if id(instance) in self._waiting:
            raise CannotWait
        return MISSING

    def _put_off(self, scheduler: Any, *arguments: Any, **options: Any) -> None:
        if self.watcher.line_needs_order:
            raise CannotWait
        with self.watcher.busy():
            self.watcher.is_waiting = True
            self._waiting |= {id(scheduler), id(scheduler.optimizer)}

        def step(given: Any) -> None:
            scheduler.step(*given[0], **given[1])

        self.later.append((step, (arguments, options)))

"""`reverie.compile`."""

import functools
import inspect
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from reverie.compiler.backend import RUNNING, Backend
from reverie.compiler.function import EAGER, TAPE, TOO_LARGE, Function
from reverie.compiler.inputs import Inputs, Slots
from reverie.compiler.program import Program
from reverie.compiler.tracing.arrays import Array, TakenForATensor
from reverie.compiler.tracing.numbers import is_number
from reverie.compiler.tracing.places import Probe
from reverie.compiler.tracing.rehearsal import Recording
from reverie.compiler.tracing.trace import Untraceable
from reverie.compiler.trees import Shape, flatten, map_leaves, unflatten
from reverie.core.console import Console
from reverie.core.errors import InputError
from reverie.core.state import Cache

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_BY_VALUE = (bool, np.bool_, str, bytes, type(None), torch.device, torch.dtype, range)
_NUMBER, _ARRAY, _TENSOR, _OTHER = range(4)


class _Identity:
    """An argument that counts as the same only where it is the same object, such as a network."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and repr(other) == repr(self)

    def __repr__(self) -> str:
        return repr(self.value) if type(self.value) is slice else f"{type(self.value).__name__}@{id(self.value)}"


def _kind_of(leaf: Any) -> Hashable:
    """What must be the same of an argument for the same trace to serve."""
    kind: Any = type(leaf)
    if kind is Tensor and not leaf.requires_grad:
        return _TENSOR, leaf.shape, leaf.dtype, leaf.device, leaf.stride()
    if kind is np.ndarray and leaf.dtype.kind in "biuf" and leaf.dtype.isnative:
        return _ARRAY, leaf.shape, leaf.dtype, leaf.strides
    if is_number(leaf):
        return _NUMBER, kind
    return _OTHER, leaf if kind in _BY_VALUE else _Identity(leaf)


class _Signature:
    """One way of calling a function: the shape of its arguments, and each leaf's kind and name."""

    def __init__(self, function: Callable[..., Any], shape: Any, kinds: tuple[Any, ...]) -> None:
        self.shape = shape
        self.kinds = kinds
        self.names = _names_of(function, shape)
        self.numbers = types.SimpleNamespace()  # watched like any other Python value
        self.inputs = [(name, n) for n, name in enumerate(self.names) if kinds[n][0] in (_TENSOR, _ARRAY)]
        self.scalars = [(name, n) for n, name in enumerate(self.names) if kinds[n][0] == _NUMBER]
        others = {name: kind[1] for name, kind in zip(self.names, kinds, strict=True) if kind[0] == _OTHER}
        self.others = {name: each.value if isinstance(each, _Identity) else each for name, each in others.items()}

    def __repr__(self) -> str:
        return repr((self.shape, self.kinds))


def _names_of(function: Callable[..., Any], shape: Any) -> list[str]:
    (_, _, positional), (_, keywords, named) = shape[2]
    try:
        known = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        known = []
    tops = [known[n] if n < len(known) else str(n) for n in range(len(positional))] + list(keywords)
    names = []
    for top, part in zip(tops, (*positional, *named), strict=True):
        count = _count_leaves(part)
        names += [f"its argument {top}" + f"[{n}]" * (part is not None) for n in range(count)]
    return names


def _types_in(shape: Any) -> tuple[Any, ...]:
    return () if shape is None else (shape[0], *map(_types_in, shape[2]))


def _nothing() -> None:
    return None


def _count_leaves(shape: Any) -> int:
    return 1 if shape is None else sum(map(_count_leaves, shape[2]))


class Compiled(Function, Generic[Parameters, Result]):
    """What `reverie.compile` makes of a function. `backend` says what runs it, and `__wrapped__` is the original."""

    __wrapped__: Callable[..., Result]

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        owner = getattr(function, "__self__", None)
        super().__init__(f"{type(owner).__name__}.{name}()" if owner is not None else f"{name}()", TAPE, Console().warn)
        functools.update_wrapper(self, function, updated=())
        self._signatures: dict[tuple[Shape, tuple[Any, ...]], _Signature] = {}
        self._takes_tensors = False  # it treats its arrays as tensors, so they are converted
        self._is_in_a_run = False
        self._latest: Callable[[], Compiled[..., Result] | None] = _nothing  # its twin in the run that called last
        self._lock = threading.Lock()

    def __get__(self, instance: Any, owner: type | None = None) -> "Compiled[..., Result]":
        """As a method, it is compiled for each object."""
        if instance is None:
            return self
        methods = vars(instance).get("_compiled_methods") or vars(instance).setdefault("_compiled_methods", Cache())
        bound: Compiled[..., Result] | None = methods.get(self)
        if bound is None or bound.__wrapped__.__self__ is not instance:  # type: ignore[attr-defined]
            bound = methods[self] = Compiled(types.MethodType(self.__wrapped__, instance))
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh."""
        return Compiled, (self.__wrapped__,)

    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        """Does what the plain function would."""
        if RUNNING.backend and not self._is_in_a_run:
            return self._twin_in(RUNNING.backend)(*arguments, **keywords)
        self._latest = _nothing
        # Inside another trace it is part of that one. A second thread does not wait for the first.
        is_nested = torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling()
        if is_nested or not self._lock.acquire(blocking=False):
            return self._eagerly(arguments, keywords)
        try:
            if self.backend == EAGER:
                return self._eagerly(arguments, keywords)
            return self._call(arguments, keywords)
        finally:
            self._lock.release()

    @property
    def backend(self) -> str:
        """The back end that runs it: "tape", "cuda-graphs" or "eager"."""
        twin = self._latest()
        return twin.backend if twin else super().backend

    def _twin_in(self, run: Backend) -> "Compiled[..., Result]":
        """Each run has its own, which follows its settings, and is verified and checkpointed with it."""
        twin = run.twins.get(self)
        if twin is None:
            twin = run.twins[self] = Compiled(self.__wrapped__)
            twin._is_in_a_run = True
            twin.wanted = EAGER if run.wanted == EAGER else TAPE
            run.add(twin)
        self._latest = weakref.ref(twin)
        return twin

    def _call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        leaves: list[Any] = []
        key = (flatten((arguments, keywords), leaves), tuple(map(_kind_of, leaves)))
        signature = self._signatures.get(key) or self._signatures.setdefault(key, _Signature(self.__wrapped__, *key))
        numbers = vars(signature.numbers)
        for name, index in signature.scalars:
            numbers[name] = leaves[index]
        inputs = {name: leaves[index] for name, index in signature.inputs}
        program = self._program_for(signature, inputs, (signature,))
        if program is None or _is_written_by_another_name(program, inputs):
            results = self._eagerly(arguments, keywords)
            self._ran_eagerly()
            return results
        program.slots.latest = inputs
        try:
            results = program.play(inputs)
        except RuntimeError:
            if program.player.has_begun_to_write:
                raise
            return self._eagerly(arguments, keywords)  # which raises PyTorch's own error, or handles it
        finally:
            program.slots.latest = None
        self._write_back(program, inputs)
        return results

    def _eagerly(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._takes_tensors:
            arguments, keywords = map_leaves(_as_tensor, (arguments, keywords))
        return self.__wrapped__(*arguments, **keywords)

    @staticmethod
    def _write_back(program: Program, inputs: Inputs) -> None:
        for name in program.changed_inputs:
            torch.as_tensor(inputs[name]).copy_(program.slots.tensors[name])

    def _make_slots(self, inputs: Inputs) -> Slots:
        return Slots(inputs, keeps_strides=True)

    def _own_input(self, slots: Slots, name: str) -> Callable[[], Any]:
        return lambda: _as_tensor(slots.latest[name]) if self._takes_tensors else slots.latest[name]

    def _inspect(self, recording: Recording, inputs: Inputs) -> None:
        if recording.asks_for_types and not all(isinstance(each, Tensor) for each in inputs.values()):
            raise Untraceable("asks for the type() of something, and is given an array", "use isinstance")
        # Another view may begin where a tensor did. An agent's hot loop leaves that to the backstop.
        tensors = [tensor for tensor, label in recording.lasting.items() if ".state[" not in label]
        layouts = Probe.of(lambda: [(tensor.shape, tensor.stride()) for tensor in tensors], "a tensor's .data")
        recording.guards.require(layouts)

    def _roots(self, options: tuple[Any, ...]) -> Mapping[str, Any]:
        return {
            "the function": self.__wrapped__,
            "": options[0].numbers,
            "its arguments": _types_in(options[0].shape),
            **options[0].others,
        }

    def _invoke(self, tensors: dict[str, Tensor], *options: Any) -> Any:
        signature: _Signature = options[0]
        given = {**vars(signature.numbers), **signature.others, **tensors}
        for name, index in signature.inputs:
            if signature.kinds[index][0] == _ARRAY and not self._takes_tensors:
                given[name] = Array(tensors[name], name)
        leaves = [given[name] for name in signature.names]
        arguments, keywords = tree = unflatten(signature.shape, iter(leaves))
        results = self.__wrapped__(*arguments, **keywords)
        after: list[Any] = []
        if flatten(tree, after) != signature.shape or any(a is not b for a, b in zip(after, leaves, strict=True)):
            raise Untraceable("changes a dict or list that it is given", "return the new values")
        return results

    def _add_program(self, key: Hashable, inputs: Inputs, options: tuple[Any, ...]) -> Program:
        try:
            return super()._add_program(key, inputs, options)
        except TakenForATensor:
            if self._takes_tensors or not any(isinstance(each, np.ndarray) for each in inputs.values()):
                raise
        self._forget_programs()
        self._takes_tensors = True
        return super()._add_program(key, inputs, options)

    def _fall_back(self, obstacle: str) -> None:
        self._signatures.clear()
        super()._fall_back(obstacle)
        if obstacle == TOO_LARGE:
            self._say("makes over 256 MB of tensors, so it runs in plain PyTorch, which is as fast at that size.")


def _as_tensor(leaf: Any) -> Any:
    if type(leaf) is Array:
        return leaf.tensor
    return torch.from_numpy(np.array(leaf)) if _kind_of(leaf)[0] == _ARRAY else leaf  # type: ignore[index]


def _is_written_by_another_name(program: Program, inputs: Inputs) -> bool:
    """An input is copied, so it would not show that."""
    if not program.recording.written:
        return False
    storages = [each.untyped_storage() for each in inputs.values() if isinstance(each, Tensor)]
    if program.changed_inputs:
        arrays = itertools.combinations([each for each in inputs.values() if isinstance(each, np.ndarray)], 2)
        if len(set(storages)) < len(storages) or any(np.may_share_memory(*pair) for pair in arrays):
            return True
    return not program.recording.written.isdisjoint(storages)


def compile(function: Callable[Parameters, Result]) -> Compiled[Parameters, Result]:
    """Makes an update or an acting function fast: on the tape on a CPU, and as a CUDA graph on a GPU.

    It may take tensors, arrays, numbers and switches, or dicts and tuples of them, and may call `backward` and any
    `torch.optim` optimiser. Up to rounding, a call does what the plain function would. What cannot be traced runs
    eagerly, with one line that says why. The result's `backend` is "tape", "cuda-graphs" or "eager".
    """
    if isinstance(function, torch.nn.Module | type) or not callable(function):
        raise InputError(
            f"reverie.compile takes a function, not a {type(function).__name__}. Put it on the update or acting "
            "function that calls your networks."
        )
    return Compiled(function)

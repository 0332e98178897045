"""Runs a function in PyTorch, notes each operation that it makes, and takes back what it wrote.

It listens below autograd, so the backward pass is noted like the forward one. A view costs no operation: each tensor is
noted as a place in a buffer.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from reverie.compiler.tracing.decompositions import decomposition_of
from reverie.compiler.tracing.host_values import HostValues
from reverie.compiler.tracing.trace import Buffer, Node, OnAnotherDevice, TooLarge, Trace, Untraceable, View, views_in
from reverie.core.operations import LISTENER, Operation

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MOVES_STORAGE = (aten.resize_, aten.resize_as_, aten.set_)
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
_FIXED_SHAPES = "multiply by a mask instead"


class _Facts(NamedTuple):
    """What an overload's schema and tags say."""

    written: tuple[tuple[int, str], ...]
    is_view: bool
    is_composite: bool
    draws: bool
    problem: tuple[str, ...]  # the cause and the remedy, if no replay could repeat it


@functools.cache
def _facts_of(operation: Any) -> _Facts:
    arguments, tags = list(enumerate(operation._schema.arguments)), operation.tags
    written = tuple((index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write)
    if operation.overloadpacket in _BATCH_NORMS:  # their schemas leave that out
        written = ((3, "running_mean"), (4, "running_var"))
    name = operation.overloadpacket.__name__
    problem: tuple[str, ...] = ()
    if operation is aten._local_scalar_dense.default:
        problem = "gives a tensor to an operation that reads its value in Python", "give it a plain number"
    elif torch.Tag.data_dependent_output in tags:
        problem = f"reads a tensor's value in Python, with {name}", "use torch.where in place of an if"
    elif operation.namespace not in ("aten", "prims"):  # it may do anything, and a rehearsal would do that twice
        problem = f"calls {operation.namespace}.{name}", "do that outside the function"
    elif torch.Tag.dynamic_output_shape in tags or operation.overloadpacket in _MOVES_STORAGE:
        problem = f"uses {name}, whose result has no fixed shape", _FIXED_SHAPES
    is_view = operation.is_view or torch.Tag.inplace_view in tags
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOSITE)
    return _Facts(written, is_view, is_composite, torch.Tag.nondeterministic_seeded in tags, problem)


def _tensors_in(nested: Any) -> list[Tensor]:
    if isinstance(nested, Tensor):
        return [nested]
    return [tensor for item in nested for tensor in _tensors_in(item)] if isinstance(nested, list | tuple) else []


def _draws(operation: Any, arguments: Any, keywords: dict[str, Any]) -> bool:
    """Attention is tagged as random even without dropout."""
    for index, each in enumerate(operation._schema.arguments):
        if each.name == "dropout_p":
            return bool(arguments[index] if index < len(arguments) else keywords.get(each.name))
    return True


def _is_elementwise_into(operation: Any, keywords: dict[str, Any]) -> bool:
    """With `out=`, as optimisers and spectral norm call some."""
    return torch.Tag.pointwise in operation.tags and isinstance(out := keywords.get("out"), Tensor) and out.numel() > 0


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.default_generator


class unobserved:
    """The recorder's own work is none of the function's, and Python runs at half speed under a watcher's tracer."""

    def __enter__(self) -> None:
        self.tracer = sys.gettrace()
        sys.settrace(None)
        self.plain_calls = torch._C.DisableTorchFunction()
        self.plain_calls.__enter__()

    def __exit__(self, *details: Any) -> None:
        self.plain_calls.__exit__(*details)
        sys.settrace(self.tracer)


class _NoRule(Exception):
    """A decomposition led to an operation that the back end lacks too."""


class Recorder(TorchDispatchMode):
    """`can_run` says which operations the back end has; decompositions break others down into those.

    With a `limit`, in bytes, it gives up on a function that makes more, or that leaves the CPU. With `keeps_results`,
    each node has what PyTorch computed, for a later check.
    """

    def __init__(
        self, can_run: Callable[[Any, Any, Any], bool] | None, limit: int = 0, *, keeps_results: bool = False
    ) -> None:
        super().__init__()
        self.can_run = can_run
        self.limit = limit
        self.keeps_results = keeps_results
        self.is_paused = False
        self.host_values = HostValues()
        self.is_known: Callable[[torch.UntypedStorage], bool] = lambda _: True  # of memory from outside the call
        self.outlives_the_call: Callable[[Tensor], bool] = lambda _: False
        self._states: dict[torch.Generator, Tensor] = {}  # of those that it has drawn from, as they would be by now
        self._nodes: list[Node] = []
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer] = weakref.WeakKeyDictionary()
        self._before: dict[Any, Any] = {}  # by storage, what it held before the first write
        self._constants: dict[Buffer, bytes] = {}
        self._made = 0
        self._decomposing: list[Any] = []
        self.requirement: Tensor | None = None  # the latest check of a distribution's arguments, which replays make too

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which saves the seconds of importing it

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Inside, operations are noted. Afterwards, every tensor from outside holds what it held before."""
        LISTENER.hear = self._hear
        try:
            with self, torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            LISTENER.hear = None
            for storage, before in self._before.items():
                storage.copy_(before)

    @property
    def has_written(self) -> bool:
        """Whether the function changed a tensor from outside, as an update does."""
        return bool(self._before)

    def trace(self, outputs: list[Tensor]) -> Trace:
        """All that was noted, with these as its results."""
        return Trace(self._nodes, [self.view(tensor) for tensor in outputs], list(self._states), self._constants)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, nothing is noted."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def view(self, tensor: Tensor, *, is_new: bool = False) -> View:
        """Where a tensor lies."""
        if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_neg():
            raise Untraceable("uses a sparse or complex tensor", "use dense, real ones")
        if self.limit and not tensor.is_cpu:
            raise OnAnotherDevice(str(tensor.device))
        storage = tensor.untyped_storage()
        buffer = self._buffers.get(storage)
        if buffer is None:
            buffer = self._buffers[storage] = Buffer(storage.nbytes(), None if is_new else storage)
            buffer.device = tensor.device
            self._made += buffer.nbytes * is_new
            if 0 < self.limit < self._made:
                raise TooLarge
        return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _noted(self, nested: Any, *, is_new: bool = False) -> Any:
        if isinstance(nested, Tensor):
            return self.view(nested, is_new=is_new)
        if isinstance(nested, list | tuple):
            return tuple([self._noted(item, is_new=is_new) for item in nested])
        return nested

    def _run(self, operation: Any, call: Any, arguments: Any, keywords: dict[str, Any], changed: list[Tensor]) -> Any:
        """Runs one operation, and notes it unless it only made views or empty tensors."""
        noted = self._noted(arguments), self._noted(tuple(keywords.items()))
        for tensor in changed:
            storage = self.view(tensor).buffer.storage
            if storage is not None and storage not in self._before:
                self._before[storage] = storage.clone()
        results = call(*arguments, **keywords)
        made = [tensor for tensor in _tensors_in(results) if tensor.untyped_storage() not in self._buffers]
        node = Node(operation, *noted, self._noted(results, is_new=True), ())
        if node.name.startswith(("empty", "new_empty")):  # so that no result depends on what memory held before
            results.zero_()
        written = [tensor for tensor in (*made, *changed) if tensor.numel()]
        node.writes = self._noted(written)
        if self.keeps_results:
            node.expected = [values_of(tensor) for tensor in written]
        node.must_run = results is None and not changed  # it only checks its arguments
        if written or node.must_run:
            self._nodes.append(node)
            self.host_values.note(node)
        return results

    def _hear(self, operation: Operation, arguments: tuple[Any, ...]) -> Any:
        if self.is_paused:
            return operation.definition(*arguments)
        changed = _tensors_in([arguments[index] for index in operation.writes])
        call = (lambda *_: None) if operation.is_collective else operation.definition
        count = len(self._nodes)
        with self.paused(), unobserved():
            results = self._run(operation, call, arguments, {}, changed)
        for node in self._nodes[count:]:
            node.must_run = operation.is_collective
        return results

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with unobserved():
            return self._dispatch(operation, arguments, keywords or {})

    def _dispatch(self, operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if self.is_paused or operation.namespace == "profiler":
            return operation(*arguments, **keywords)
        if operation is aten.lift_fresh.default:
            return self._literal(arguments[0])
        if operation is aten._local_scalar_dense.default and arguments[0] is self.requirement:
            return operation(*arguments)
        facts = _facts_of(operation)
        if facts.is_composite:  # autograd would have broken it up, but it is off inside a decomposition
            with self:
                return operation._op_dk(_COMPOSITE, *arguments, **keywords)
        if facts.problem and not (operation is aten.index.Tensor and _has_no_mask(arguments[1])):
            raise Untraceable(*facts.problem)
        if facts.is_view:
            if facts.written and self.outlives_the_call(arguments[0]) and "detach" not in operation.__name__:
                raise Untraceable(
                    f"reshapes an argument or a lasting tensor with {operation.__name__}", "assign the reshaped one"
                )
            return operation(*arguments, **keywords)
        if self.can_run and _is_elementwise_into(operation, keywords):
            options = {name: each for name, each in keywords.items() if name != "out"}
            with self:
                return keywords["out"].copy_(operation.overloadpacket(*arguments, **options))
        if self.can_run and not self.can_run(operation, arguments, keywords):
            with contextlib.suppress(_NoRule):
                return self._decomposed(operation, arguments, keywords)
            if self._decomposing:
                raise _NoRule
        given = [arguments[index] if index < len(arguments) else keywords.get(name) for index, name in facts.written]
        count = len(self._nodes)
        draws = facts.draws and _draws(operation, arguments, keywords)
        call = functools.partial(self._draw, operation) if draws else operation
        results = self._run(operation, call, arguments, keywords, _tensors_in(given))
        if operation is aten._is_all_true.default:  # how torch.distributions checks its arguments
            self.requirement = results
        for node in self._nodes[count:]:
            node.must_run |= draws or operation is aten._is_all_true.default
        return results

    def _draw(self, operation: Any, *arguments: Any, **keywords: Any) -> Any:
        """The generator is put back at once, as another thread may draw from it too."""
        device = keywords.get("device") or next((each.device for each in _tensors_in(arguments)), "cpu")
        given = [each for each in (*arguments, *keywords.values()) if isinstance(each, torch.Generator)]
        generator = given[0] if given else _default_generator(torch.device(device))
        outer = generator.get_state()
        generator.set_state(self._states.get(generator, outer))
        try:
            return operation(*arguments, **keywords)
        finally:
            self._states[generator] = generator.get_state()
            generator.set_state(outer)

    def _literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor` makes a new tensor at each call, which may then be changed. `torch.from_numpy` shares one."""
        if self.is_known(tensor.untyped_storage()):
            return tensor
        self._constants[self.view(tensor).buffer] = values_of(tensor).tobytes()
        return self._dispatch(aten.clone.default, (tensor,), {})

    def _decomposed(self, operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Its result by way of simpler operations. If the back end lacks one of those, they are all forgotten."""
        facts, count = _facts_of(operation), len(self._nodes)
        is_in_place = facts.written == ((0, "self"),)
        decomposition = decomposition_of(operation)
        if decomposition is None or operation in self._decomposing or facts.draws:
            raise _NoRule
        if facts.written and not is_in_place:
            raise _NoRule
        self._decomposing.append(operation)
        try:
            with self:
                results = decomposition(*arguments, **keywords)
        except (_NoRule, Untraceable, RuntimeError) as error:
            if isinstance(error, TooLarge):
                raise
            del self._nodes[count:]
            raise _NoRule from error
        finally:
            self._decomposing.pop()
        if results is NotImplemented:
            raise _NoRule
        if is_in_place:
            return arguments[0]
        # A decomposition may answer with a view of its input, where the operation itself promises a copy.
        given = {view.buffer for view in views_in(self._noted(arguments))}
        return self._own_copies(results, given)

    def _own_copies(self, nested: Any, given: set[Buffer]) -> Any:
        if isinstance(nested, list | tuple):
            return tuple(self._own_copies(item, given) for item in nested)
        if isinstance(nested, Tensor) and self.view(nested).buffer in given:
            return self._dispatch(aten.clone.default, (nested,), {})
        return nested


def _has_no_mask(indices: Any) -> bool:
    return all(index is None or index.dtype not in (torch.bool, torch.uint8) for index in indices)


def values_of(tensor: Tensor) -> Any:
    """A copy, as an array."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()

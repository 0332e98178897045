"""One call of a function that leaves no mark, from which a back end learns what the function does and what it reads."""

import contextlib
import gc
import hashlib
import operator
import threading
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reverie.compiler.tracing.frames import Frames
from reverie.compiler.tracing.guards import Guards
from reverie.compiler.tracing.places import SIZE, Elements, Items, Place, Probe
from reverie.compiler.tracing.recorder import Recorder
from reverie.compiler.tracing.stand_ins import Feed, StandIns
from reverie.compiler.tracing.templates import Template, Templates, Unrepeatable
from reverie.compiler.tracing.trace import Buffer, CannotWait, PerhapsOnce, Trace, Untraceable, View, views_in, work_of
from reverie.compiler.tracing.words import Addresses

TRACING = threading.RLock()  # a rehearsal borrows classes and settings that all threads share
MODES = "the mode of autograd"  # a probe's label
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
Given = Mapping[int, tuple[Tensor, Callable[[], Any] | None]]  # by id, each input, and what gives the caller's own
_DEVICES = ("cpu", "cuda")
_AFTERWARDS = "return the values, and do that outside the function"


@dataclass
class Recording:
    """All that a replay needs: the trace, what it depends on, and what the function did in Python."""

    trace: Trace
    work: list[tuple[str, str]]
    memory: list[int]  # the address of each lasting tensor that the trace uses
    guards: Guards
    facts: dict[str, list[str]]  # the numbers that it found, by label
    numbers: list[tuple[Tensor, Callable[[], Any]]]  # the slots of those that are inputs
    feeds: list[Feed]
    written: set[Any]  # the storages from outside that it changes
    early: list[Callable[[], Any]]
    results: Template
    names: list[str]  # of the first outputs, where the results are a dict of them
    effects: list[tuple[Callable[[Any], object], Template]]
    gradients: dict[Tensor, View | Tensor | None]  # each `.grad` that it leaves
    lasting: dict[Tensor, str]  # the tensors from outside, with their labels
    is_steady: bool  # one replay can follow another with no Python between them
    asks_for_types: bool
    has_branches: bool  # on numbers that are inputs
    outline: "_Outline | None"  # for a function that changes nothing in Python

    @property
    def digest(self) -> str:
        """The same for the same work, in any process."""
        return hashlib.sha256(repr(self.work).encode()).hexdigest()[:12]

    def moved_tensors(self) -> list[str]:
        """The labels of those whose memory, or whose gradient's, is no longer that which the trace uses."""
        used = set(self.memory)
        labels = []
        for tensor, label in self.lasting.items():
            labels += [f"{label}.data"] * (tensor.untyped_storage().data_ptr() not in used)
            if tensor.is_leaf and tensor.grad is not None and tensor not in self.gradients:
                labels += [f"{label}.grad"] * (tensor.grad.untyped_storage().data_ptr() not in used)
        return labels


class _Outline(NamedTuple):
    """Enough of what the watcher found for a second rehearsal to do without it."""

    objects: tuple[dict[int, Any], list[Place]]
    tensors: dict[int, str]
    arrays: list[Any]


def _modes() -> tuple[Any, ...]:
    is_mixed = torch._C._is_any_autocast_enabled()  # type: ignore[attr-defined]
    autocast = is_mixed and [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in _DEVICES]
    autograd = torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()
    return torch.is_grad_enabled(), autograd, autocast, torch.get_default_dtype()


def _give_gradient(pair: tuple[Any, Tensor | None]) -> None:
    if isinstance(pair[0], Tensor):
        pair[0].requires_grad_().grad = pair[1]


def rehearse(
    call: Callable[[], Any],
    roots: Mapping[str, Any],
    inputs: Given,
    varying: Container[str],
    new_recorder: Callable[[], Recorder],
    like: Recording | None = None,
) -> Recording:
    """`call` reaches Python's state through `roots`, and takes `inputs`. The `varying` places become inputs too.

    One that is only to be compared with `like` may leave Python unwatched, which is much quicker.
    Raises `Untraceable` where a replay could not do what the call does.
    """
    with TRACING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute")  # which the tracer's own reads would set off
        for waits in (True, False):
            rehearsal = _Rehearsal(new_recorder(), varying, inputs, waits=waits)
            try:
                return rehearsal.repeat(call, like.outline) if like and like.outline else rehearsal.run(call, roots)
            except CannotWait:
                continue
            finally:  # or they would count as held until the next collection of garbage
                rehearsal.gradients.clear()
                rehearsal.stand_ins.gradients.before.clear()
    raise AssertionError


class _Rehearsal:
    def __init__(self, recorder: Recorder, varying: Container[str], inputs: Given, *, waits: bool) -> None:
        self.recorder = recorder
        self.given = inputs
        self.inputs = [tensor for tensor, _ in inputs.values()]
        self.stand_ins = StandIns(recorder, varying, waits=waits)
        self.watcher = self.stand_ins.watcher
        self.changes: dict[Place, Any] = {}  # what the call left in each place that it set
        self.refusals: list[str] = []  # the changes that no replay could repeat
        self.gradients: dict[Tensor, Tensor | None] = {}
        self.stand_ins.gradients.arguments.update(inputs)
        recorder.is_known = self._is_in_an_array
        recorder.outlives_the_call = lambda tensor: id(tensor) in self.stand_ins.tensors or id(tensor) in inputs
        for tensor in self.inputs:
            recorder.host_values.readers[recorder.view(tensor).buffer] = None

    def _is_in_an_array(self, storage: torch.UntypedStorage) -> bool:
        starts = [(array.__array_interface__["data"][0], array.nbytes) for array in self.watcher.arrays]
        return any(start <= storage.data_ptr() < start + size for start, size in starts)

    def run(self, call: Callable[[], Any], roots: Mapping[str, Any]) -> Recording:
        modes = Probe.of(_modes, MODES, lambda modes: torch.set_grad_enabled(modes[0]))
        frames = Frames(self.watcher)
        with self._leaving_no_mark():
            for label, root in roots.items():
                self.watcher.follow(root, label)
            with self.recorder.recording(), self.stand_ins.calls, frames.following():
                results = call()
        self.stand_ins.require_unnoticed()
        if modes.has_changed:
            torch.set_grad_enabled(modes.value[0])
            raise Untraceable("leaves autograd switched", "use it in a with block")
        if self.refusals:
            raise PerhapsOnce(self.refusals[0], _AFTERWARDS)
        return self._recording(results, modes)

    def repeat(self, call: Callable[[], Any], outline: _Outline) -> Recording:
        modes = Probe.of(_modes, MODES)
        with self._leaving_no_mark():
            self.stand_ins.tensors.update(outline.tensors)
            self.watcher.arrays += outline.arrays
            self.watcher.take_over(*outline.objects)
            with self.recorder.recording(), self.stand_ins.calls:
                results = call()
        return self._recording(results, modes)

    @contextlib.contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        was_collecting = gc.isenabled()
        gc.disable()  # its callbacks and finalisers would pass for the function's own code
        Guards.borrowings += 1
        try:
            yield
        finally:
            try:
                self._undo()
            finally:
                Guards.borrowings += 1
                if was_collecting:
                    gc.enable()

    def _undo(self) -> None:
        places, gradients = self.watcher.release(), self.stand_ins.gradients
        for place in places:
            if place.key is not SIZE:
                self.changes[place] = place.get()
            elif isinstance(place.scope, Items):
                added = [key for key in place.scope.owner if key not in place.scope.found]
                self.changes |= {Place(place.scope, key): place.scope.get(key) for key in added}
                self.refusals += [f"reorders {place.label}"] * (not added and len(place.scope.changed()) == 1)
            else:
                self.refusals.append(f"changes the length of {place.label}")
        for place in places:
            if place.key is SIZE:
                place.scope.rewind(with_free=True)
            else:
                place.set(place.scope.found[place.key])
        for probe in self.watcher.probes:
            if probe.put and probe.has_changed:
                self.refusals.append(f"changes {probe.label}")
                probe.put(probe.value)
        self.gradients = gradients.undo()
        for tensor, was_trained in gradients.switched.items():
            self.refusals += ["leaves a tensor's requires_grad switched"] * (tensor.requires_grad != was_trained)
            tensor.requires_grad_(was_trained)
        for tensor, own in self.stand_ins.moved:
            tensor.data = own

    def _recording(self, results: Any, modes: Probe) -> Recording:
        stand_ins, recorder = self.stand_ins, self.recorder
        templates = Templates(stand_ins, {key: get for key, (_, get) in self.given.items()})
        try:
            results_template = templates.of(results)
        except Unrepeatable as kind:
            raise Untraceable(f"returns a new {kind}", "return detached tensors, or dicts or tuples of them") from None
        effects = self._effects(templates)
        if not stand_ins.gradients.has_run_backward and any(tensor.requires_grad for tensor in templates.outputs):
            raise Untraceable("returns or keeps a tensor that needs a gradient", "use torch.no_grad(), or detach it")
        trace = recorder.trace(templates.outputs)
        operands = (tuple((node.arguments, node.keywords) for node in trace.nodes), tuple(trace.outputs))
        used = {view.buffer.storage: None for view in views_in(operands) if view.buffer.storage is not None}
        written = {view.buffer.storage for node in trace.nodes for view in node.writes} - {None}
        feeds = [feed for feed in stand_ins.feeds if feed.slot.untyped_storage() in used]
        if graphed := [feed.label for feed in feeds if feed.has_graph]:
            raise Untraceable(f"uses {graphed[0]}, which has a graph", "detach it")
        slots = [*self.inputs, *(feed.slot for feed in feeds), *(slot for slot, _ in stand_ins.numbers.slots)]
        lasting, requirements = self._lasting_tensors(used, {slot.untyped_storage() for slot in slots}, trace)
        own = {tensor.untyped_storage() for tensor in lasting}
        gradients = self._gradients_left()
        entered = stand_ins.gradients.before
        repeats_itself = all(
            (entered[each] is None) == (self.gradients[each] is None) for each in stand_ins.gradients.read
        )
        probes = [*self.watcher.probes, *stand_ins.gradients.probes(), *stand_ins.numbers.conditions, modes]
        guards = Guards(list(self.watcher.scopes.values()), probes)
        for requirement in requirements:
            guards.require(requirement)
        is_simple = not (effects or stand_ins.moved)
        return Recording(
            trace=trace,
            work=work_of(trace),
            memory=[storage.data_ptr() for storage in used if storage in own],
            guards=guards,
            facts=stand_ins.facts,
            numbers=stand_ins.numbers.slots,
            feeds=feeds,
            written=written,
            early=templates.early,
            results=results_template,
            names=list(results) if type(results) is dict else [],
            effects=effects,
            gradients=gradients,
            lasting=lasting,
            is_steady=repeats_itself and not (effects or stand_ins.calls.reads_tensors or feeds),
            asks_for_types=self.watcher.asks_for_types,
            has_branches=stand_ins.numbers.has_pinned,
            outline=_Outline(self.watcher.outline(), stand_ins.tensors, self.watcher.arrays) if is_simple else None,
        )

    def _effects(self, templates: Templates) -> list[tuple[Callable[[Any], object], Template]]:
        effects: list[tuple[Callable[[Any], object], Template]] = []
        for place, value in self.changes.items():
            try:
                templates.of(None if isinstance(place.scope, Elements) else place.key)
                if isinstance(place.key, Tensor) and id(place.key) not in self.stand_ins.tensors:
                    raise Unrepeatable("key")
                effects.append((place.set, templates.of(value)))
            except Unrepeatable as kind:
                raise PerhapsOnce(f"sets {place.label} to a new {kind}", _AFTERWARDS) from None
        for tensor, own in self.given.values():
            if own and tensor.requires_grad and tensor.is_leaf:  # as a gradient penalty leaves its argument
                effects.append((_give_gradient, templates.of((tensor, tensor.grad))))
        return effects + [(call, templates.of(arguments)) for call, arguments in self.stand_ins.later]

    def _gradients_left(self) -> dict[Tensor, View | Tensor | None]:
        left: dict[Tensor, View | Tensor | None] = {}
        gradients, slots = self.stand_ins.gradients, {id(feed.slot) for feed in self.stand_ins.feeds}
        for tensor, gradient in self.gradients.items():
            if (gradient is gradients.before[tensor] and tensor in gradients.read) or id(gradient) in slots:
                continue
            if gradient is None or id(gradient) in self.stand_ins.tensors:
                left[tensor] = gradient
            elif (view := self.recorder.view(gradient)).buffer.storage is None and not gradient.requires_grad:
                left[tensor] = view
            else:
                raise Untraceable(
                    "leaves a .grad that has a graph, or that another tensor shares", "clone and detach it"
                )
        return left

    def _lasting_tensors(
        self, used: dict[Any, None], slots: set[Any], trace: Trace
    ) -> tuple[dict[Tensor, str], list[Probe]]:
        """Those that the trace addresses where they lie, and the tests that they are still there."""
        gradients = self.stand_ins.gradients
        followed = {self.watcher.seen[key]: label for key, label in self.stand_ins.tensors.items()}
        dense = {tensor: label for tensor, label in followed.items() if tensor.layout == torch.strided}
        lasting = {tensor: label for tensor, label in dense.items() if tensor.untyped_storage() in used}
        summed: list[Any] = [
            each for each in gradients.read if each.grad is not None and each.grad.untyped_storage() in used
        ]
        known = slots | {each.untyped_storage() for each in (*lasting, *(each.grad for each in summed))}
        constants: dict[Buffer, bytes] = trace.constants
        known |= {buffer.storage for buffer in constants}
        if not all(storage in known or self._is_in_an_array(storage) for storage in used):
            raise Untraceable("reaches a tensor in a way that cannot be watched", "pass it as an argument")
        everything = list(followed)
        requirements = [Probe.of(Addresses(list(lasting)).now, "a tensor's .data")]
        if summed:
            requirements.append(Probe.of(lambda: [each.grad.data_ptr() for each in summed], "a tensor's .grad"))
        if gradients.has_run_backward or gradients.may_need_a_graph:

            def switch(flags: list[bool]) -> None:
                for tensor, flag in zip(everything, flags, strict=True):
                    if tensor.is_leaf:
                        tensor.requires_grad_(flag)

            self.watcher.probes.append(Probe.of(lambda: [*map(_REQUIRES_GRAD, everything)], "requires_grad", switch))
        return lasting | {each: followed[each] for each in summed}, requirements

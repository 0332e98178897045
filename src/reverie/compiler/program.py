"""One recording of a function, ready to be replayed: a back end plays its operations, and this does the rest."""

import collections
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.compiler.inputs import Inputs, Outputs, Slots, row_of, stacked
from reverie.compiler.tracing.gradients import KeptGradients
from reverie.compiler.tracing.places import Probe
from reverie.compiler.tracing.rehearsal import Recording
from reverie.compiler.tracing.trace import Buffer, Trace, View


class Player(ABC):
    """A back end's fast form of one trace. Making one checks it against PyTorch, and leaves no mark."""

    outputs: list[Tensor]  # each replay writes them again
    lacking: set[str]  # the operations that it leaves to PyTorch for want of its own
    has_begun_to_write = True  # when a replay failed; if not, the plain function can make that call instead

    @abstractmethod
    def play(self) -> None:
        """Makes the trace's operations once."""

    def play_rows(self, rows: list[tuple[np.ndarray, np.ndarray]], count: int) -> list[np.ndarray] | None:
        """Plays once for each row, which it first copies to its slot. Gives each output's rows, or None if it can't."""
        return None


def _setter(slot: Tensor) -> Callable[[Any], object]:
    if not slot.is_cpu or slot.dtype not in (torch.float32, torch.float64, torch.int64):
        return slot.fill_
    return slot.numpy().fill


class Program:
    """Use it only while `holds()`."""

    def __init__(self, recording: Recording, slots: Slots, make_player: Callable[[Trace], Player]) -> None:
        self.recording = recording
        self.slots = slots
        self.guards = recording.guards
        self.uses = 0
        self.verified_uses = 1  # its first call is the one that was rehearsed
        self.has_failed = False  # at the inputs that its slots hold
        self.verified_at = 0  # how many updates had been made then
        views = [view for view in recording.gradients.values() if type(view) is View]
        for view in views:
            if view.buffer.storage is None:
                memory = torch.zeros(view.buffer.nbytes, dtype=torch.uint8, device=view.buffer.device)
                view.buffer.storage = memory.untyped_storage()
                del memory  # which would count as someone who holds the gradient
        self.player = make_player(recording.trace)
        left = [each.tensor() if isinstance(each, View) else each for each in recording.gradients.values()]
        self._gradients = KeptGradients(list(recording.gradients), left) if left else None
        if views and self._gradients:
            self.guards.require(Probe(self._gradients.are_unshared, True, "a .grad that is held from an earlier call"))
        self._numbers = [(_setter(slot), compute) for slot, compute in recording.numbers]
        self._written = [feed for feed in recording.feeds if feed.slot.untyped_storage() in recording.written]
        self.changed_inputs = [
            name for name, slot in slots.tensors.items() if slot.untyped_storage() in recording.written
        ]
        self._changed = [tensor for tensor in recording.lasting if tensor.untyped_storage() in recording.written]
        buffers = collections.Counter(view.buffer for view in recording.trace.outputs)
        self._shared = [buffer for buffer, count in buffers.items() if count > 1 and buffer.storage is not None]
        self._free = [(scope, key) for scope in self.guards.scopes for key in scope.free if recording.has_branches]
        self._is_plain = not (self._numbers or self._free or recording.feeds or recording.early)
        self._only_plays = self._is_plain and not (self._gradients or recording.effects)
        self._arrays = [tensor.numpy() for tensor in self.player.outputs] if slots.gives_arrays else []

    @property
    def needs_no_python(self) -> bool:
        """Whether one call can follow another by filling its slots and playing it. Then `leave_gradients`."""
        return self._is_plain and self.slots.gives_arrays and self.recording.is_steady

    @property
    def is_pure(self) -> bool:
        """Whether a call changes nothing but the program's own memory."""
        own = {slot.untyped_storage() for slot in self.slots.tensors.values()}
        return self._only_plays and self.recording.written <= own

    def leave_gradients(self) -> None:
        """Leaves each `.grad` as a call does."""
        if self._gradients:
            self._gradients.assign()

    @property
    def results(self) -> Outputs:
        """The arrays that each call writes, by name, where the slots ask for arrays."""
        return dict(zip(self.recording.names, self._arrays, strict=False))

    def _prepare(self) -> list[Any]:
        for scope, key in self._free:  # so that the branch which it took can be rehearsed again
            scope.found[key] = scope.get(key)
        for put, compute in self._numbers:
            put(compute())
        for feed in self.recording.feeds:
            value = feed.get()
            feed.slot.copy_(value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value)))
        return [compute() for compute in self.recording.early]

    def _copied_outputs(self) -> list[Tensor]:
        """Those that share memory in the function do so in their copies too."""
        if not self._shared:
            return [tensor.clone() for tensor in self.player.outputs]
        whole = {
            buffer: View(buffer, 0, (buffer.nbytes,), (1,), torch.uint8).tensor().clone() for buffer in self._shared
        }
        return [
            view._replace(buffer=Buffer(0)).tensor(whole[view.buffer].untyped_storage())
            if view.buffer in whole
            else each.clone()
            for view, each in zip(self.recording.trace.outputs, self.player.outputs, strict=True)
        ]

    def _finish(self, early: list[Any], made: list[Tensor]) -> None:
        for feed in self._written:
            torch.as_tensor(feed.get()).detach().copy_(feed.slot)
        for apply, template in self.recording.effects:
            apply(template(early, made))

    def _replay(self, inputs: Inputs) -> list[Any]:
        self.slots.fill(inputs)
        early = [] if self._is_plain else self._prepare()
        self.has_failed = True
        self.player.play()
        self.has_failed = False
        self.leave_gradients()
        return early

    def play(self, inputs: Inputs) -> Any:
        """One call. The caller owns its results."""
        early = self._replay(inputs)
        made = self._copied_outputs()
        torch._C._increment_version(self._changed)  # so that autograd notices, in a graph that saved one of them
        self._finish(early, made)
        return self.recording.results(early, made)

    def play_in_place(self, inputs: Inputs) -> list[Any]:
        """One call. Gives the trace's outputs, as arrays if the slots say so, which the next call reuses."""
        if self._only_plays:  # as acting does, at every step
            self.slots.fill(inputs)
            self.has_failed = True
            self.player.play()
            self.has_failed = False
            return self._arrays or self.player.outputs
        early = self._replay(inputs)
        if self._written or self.recording.effects:
            self._finish(early, self._copied_outputs())
        return self._arrays or self.player.outputs

    def play_rows(self, inputs: Inputs, count: int) -> Outputs:
        """One call for each row of the inputs, for a recording that is steady. The host waits only at the end."""
        self._prepare()
        names = self.recording.names
        rows = [(array, np.ascontiguousarray(inputs[name], array.dtype)) for name, array in self.slots.arrays.items()]
        found = self.player.play_rows(rows, count) if len(rows) == len(inputs) else None
        if found is not None:
            self.leave_gradients()
            return dict(zip(names, found, strict=False))
        calls = [[*map(_copy, self.play_in_place(row_of(inputs, index)))] for index in range(count)]
        return stacked([dict(zip(names, call, strict=False)) for call in calls])

    def first_difference(self, again: Recording) -> str:
        """The first operation at which a new recording parts from this one, or nothing if they do the same work."""
        for before, now in itertools.zip_longest(self.recording.work, again.work):
            if before != now:
                return str((now or before)[0])
        if self.recording.memory != again.memory and not self.guards.changed():
            return "a tensor"
        return ""


def _copy(values: Any) -> Any:
    return values.clone() if isinstance(values, Tensor) else values.copy()

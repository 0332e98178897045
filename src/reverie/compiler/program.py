"""One recording of a function, ready to be replayed: a back end plays its operations, and this does the rest."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.compiler.inputs import Inputs, Outputs, Slots, row_of, stacked
from reverie.compiler.tracing.gradients import KeptGradients
from reverie.compiler.tracing.rehearsal import Recording
from reverie.compiler.tracing.trace import Trace, View


class Player(ABC):
    """A back end's fast form of one trace. Making one checks it against PyTorch, and leaves no mark."""

    outputs: list[Tensor]  # each replay writes them again
    lacking: set[str]  # the operations that it leaves to PyTorch for want of its own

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
            self.guards.require(self._gradients.are_unshared, "a .grad that is still held from an earlier call")
        self._numbers = [(_setter(slot), compute) for slot, compute in recording.numbers]
        self._written = [feed for feed in recording.feeds if feed.slot.untyped_storage() in recording.written]
        self.changed_inputs = [
            name for name, slot in slots.tensors.items() if slot.untyped_storage() in recording.written
        ]
        self._free = [(scope, key) for scope in self.guards.scopes for key in scope.free if recording.has_branches]
        self._is_plain = not (self._numbers or self._free or recording.feeds or recording.early)
        self._arrays = [tensor.numpy() for tensor in self.player.outputs] if slots.gives_arrays else []

    def _prepare(self) -> list[Any]:
        for scope, key in self._free:  # so that the branch which it took can be rehearsed again
            scope.found[key] = scope.get(key)
        for put, compute in self._numbers:
            put(compute())
        for feed in self.recording.feeds:
            value = feed.get()
            feed.slot.copy_(value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value)))
        return [compute() for compute in self.recording.early]

    def _finish(self, early: list[Any], made: list[Tensor]) -> None:
        for feed in self._written:
            torch.as_tensor(feed.get()).detach().copy_(feed.slot)
        for apply, template in self.recording.effects:
            apply(template(early, made))

    def play(self, inputs: Inputs) -> Any:
        """One call. The caller owns its results."""
        self.slots.fill(inputs)
        early = [] if self._is_plain else self._prepare()
        self.player.play()
        if self._gradients:
            self._gradients.assign()
        made = [tensor.clone() for tensor in self.player.outputs]
        self._finish(early, made)
        return self.recording.results(early, made)

    def play_in_place(self, inputs: Inputs) -> list[Any]:
        """One call. Gives the trace's outputs, as arrays if the slots say so, which the next call reuses."""
        self.slots.fill(inputs)
        early = [] if self._is_plain else self._prepare()
        self.player.play()
        if self._gradients:
            self._gradients.assign()
        if self._written or self.recording.effects:
            self._finish(early, [tensor.clone() for tensor in self.player.outputs])
        return self._arrays or self.player.outputs

    def play_rows(self, inputs: Inputs, count: int) -> Outputs:
        """One call for each row of the inputs, for a recording that is steady. The host waits only at the end."""
        self._prepare()
        names = self.recording.names
        rows = [(array, np.ascontiguousarray(inputs[name], array.dtype)) for name, array in self.slots.arrays.items()]
        found = self.player.play_rows(rows, count) if len(rows) == len(inputs) else None
        if found is not None:
            if self._gradients:
                self._gradients.assign()
            return dict(zip(names, found, strict=False))
        calls = [[*map(_copy, self.play_in_place(row_of(inputs, index)))] for index in range(count)]
        return stacked([dict(zip(names, call, strict=False)) for call in calls])

    def first_difference(self, again: Recording) -> str:
        """The first operation at which a new recording parts from this one, or nothing if they do the same work."""
        for before, now in itertools.zip_longest(self.recording.work, again.work):
            if before != now:
                return str((now or before)[0])
        if self.recording.facts.keys() == again.facts.keys() and self.recording.memory != again.memory:
            return "a tensor"
        return ""


def _copy(values: Any) -> Any:
    return values.clone() if isinstance(values, Tensor) else values.copy()

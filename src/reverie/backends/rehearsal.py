"""One call of a function that leaves no mark, from which a back end learns what the function does and what it reads."""

import contextlib
import functools
import operator
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from reverie.backends.places import Place, Probe, one_test
from reverie.backends.recorder import Recorder
from reverie.backends.trace import Trace, Untraceable
from reverie.backends.varying import Numbers, Varying
from reverie.backends.watcher import Watcher

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def is_number(value: Any) -> bool:
    """Whether it could become an input. A switch cannot, as `is True` would not see through its stand-in."""
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


@dataclass
class Guards:
    """The Python values that a trace depends on."""

    places: list[Place]
    sized: list[Any]  # containers, to which nothing may be added
    probes: list[Probe]
    slots: list[tuple[Tensor, Callable[[], Any]]]  # for the numbers that became inputs
    learns: bool  # the function changes weights or statistics
    met_user: bool  # a class or code of the user's took part

    def test(self) -> Callable[[], bool]:
        """A quick test that all are as they are now."""
        return one_test(self.places, self.sized, self.probes)

    def changed(self) -> list[Place | Probe]:
        """Those that are no longer as the trace found them."""
        found: list[Place | Probe] = [place for place in self.places if place.has_changed]
        for probe in self.probes:
            try:
                found += [probe] * probe.has_changed
            except (ArithmeticError, TypeError, ValueError):  # an earlier condition would have kept it from this
                found.append(probe)
        return found


class Rehearsal:
    """The numbers at the `varying` places become inputs. Other values are constants, which the guards watch."""

    def __init__(
        self, function: Callable[..., Any], varying: Container[Hashable], device: torch.device, *, watches: bool = True
    ) -> None:
        self.function = function
        self.varying = varying
        self.device = device
        self.watches = watches  # off for a function that reads nothing of the user's

    def run(self, recorder: Recorder, *arguments: Any) -> tuple[Trace, Guards]:
        """Raises `Untraceable` where a replay could not do what the function does."""

        def make_slot(value: Any, dtype: torch.dtype) -> Tensor:
            with recorder.paused():
                return torch.tensor(value, dtype=dtype, device=self.device)

        numbers = Numbers(make_slot)
        watcher = Watcher(functools.partial(self._stand_in, numbers))
        with recorder.recording(), watcher.watching(self.function) if self.watches else contextlib.nullcontext():
            outputs = {name: tensor.detach().contiguous() for name, tensor in self.function(*arguments).items()}
        if watcher.effects:
            raise Untraceable(watcher.effects[0])
        return recorder.trace(outputs), self._guards(watcher, numbers, learns=recorder.has_written)

    def run_with_slots(self, slots: list[Tensor], *arguments: Any) -> dict[str, Tensor]:
        """Calls the function for real, with the slots of an earlier `run` standing in for its varying numbers."""
        remaining = iter(slots)
        numbers = Numbers(lambda *_: next(remaining))
        with Watcher(functools.partial(self._stand_in, numbers)).watching(self.function):
            return {name: tensor.detach() for name, tensor in self.function(*arguments).items()}

    def _stand_in(self, numbers: Numbers, place: Place) -> Varying | None:
        return numbers.stand_in(place) if self._varies(place) else None

    def _varies(self, place: Place) -> bool:
        return is_number(place.value) and place.identity in self.varying

    def _guards(self, watcher: Watcher, numbers: Numbers, *, learns: bool) -> Guards:
        places = [place for place in watcher.places.values() if not self._varies(place)]
        probes = [*watcher.probes, *numbers.conditions]
        tensors = watcher.tensors
        facts: dict[str, Callable[[], Any]] = {"a tensor's memory": lambda: [*map(Tensor.data_ptr, tensors)]}
        if learns:
            facts["requires_grad"] = lambda: [*map(_REQUIRES_GRAD, tensors)]
        # Half of all containers are layers' empty tables of hooks. PyTorch counts hooks, which saves looking in each.
        unhooked = {id(table): table for table in watcher.hook_tables if not table}
        hook_count = RemovableHandle.next_id
        facts["a layer's hooks"] = lambda: RemovableHandle.next_id != hook_count and any(unhooked.values())
        sized = [container for container in watcher.sized if id(container) not in unhooked]
        probes += [Probe(measure, measure(), label) for label, measure in facts.items()]
        return Guards(places, sized, probes, numbers.slots, learns, watcher.met_user)

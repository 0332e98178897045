"""A function from one dict of tensors to another, in the form that costs an agent's hot loop the least."""

import operator
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from reverie.compiler.function import Function
from reverie.compiler.inputs import DeviceSlots, Inputs, Outputs, Slots, as_tensors, row_of, stacked
from reverie.compiler.program import Program

_SHAPE = operator.attrgetter("shape")


class ArrayFunction(Function):
    """Calls `function(inputs, *options)`, with the inputs as tensors on `device`. Its results come back as arrays."""

    def __init__(
        self,
        function: Callable[..., dict[str, Tensor]],
        label: str,
        backend: str,
        warn: Callable[[str], None],
        device: torch.device,
        *,
        keeps_tensors: bool = False,
    ) -> None:
        super().__init__(label, backend, warn)
        self.__wrapped__ = function
        self.device = device
        self.keeps_tensors = keeps_tensors  # its results stay on the device
        self.has_fixed_shapes = False  # its inputs' names settle their shapes, which saves reading them at each call
        self._latest_key: Hashable = None

    def _make_slots(self, inputs: Inputs) -> Slots:
        if self.device.type == "cpu":
            return Slots(inputs, gives_arrays=not self.keeps_tensors)
        return DeviceSlots(inputs, self.device)

    def _invoke(self, tensors: dict[str, Tensor], *options: Any) -> dict[str, Tensor]:
        return {name: tensor.detach().contiguous() for name, tensor in self.__wrapped__(tensors, *options).items()}

    def _roots(self, options: tuple[Any, ...]) -> Mapping[str, Any]:
        return {"the function": self.__wrapped__}

    def _key(self, inputs: Inputs, options: tuple[Hashable, ...]) -> Hashable:
        return (options, *inputs) if self.has_fixed_shapes else (options, *inputs, *map(_SHAPE, inputs.values()))

    def _find(self, inputs: Inputs, options: tuple[Hashable, ...]) -> Program | None:
        self._latest_key = key = self._key(inputs, options)
        return self._program_for(key, inputs, options)

    def __call__(self, inputs: Inputs, *options: Hashable) -> Outputs:
        """One call. The next call may reuse the arrays."""
        program = self._find(inputs, options)
        return self._played(program, inputs) if program else self._eagerly(inputs, options)

    def _played(self, program: Program, inputs: Inputs) -> Outputs:
        outputs = program.play_in_place(inputs)
        if not (program.slots.gives_arrays or self.keeps_tensors):
            outputs = [tensor.cpu().numpy() for tensor in outputs]
        return dict(zip(program.recording.names, outputs))  # noqa: B905

    def _eagerly(self, inputs: Inputs, options: tuple[Hashable, ...]) -> Outputs:
        outputs = self.__wrapped__(as_tensors(inputs, self.device), *options)
        self._ran_eagerly()
        if self.keeps_tensors:
            return {name: tensor.detach() for name, tensor in outputs.items()}  # type: ignore[misc]
        return {name: tensor.detach().cpu().numpy() for name, tensor in outputs.items()}

    def steady_program(self, inputs: Inputs | None = None, *options: Hashable) -> Program | None:
        """The one that this call would only have to play, or with no inputs, a call like the latest.

        Tell `count_calls` of the calls that are made so.
        """
        if self.history.repeats or time.monotonic() > self._next_check:  # a real call must come first
            return None
        key = self._latest_key if inputs is None else self._key(inputs, options)
        return next((program for program in self._programs.get(key, ()) if program.guards.holds()), None)

    def count_calls(self, program: Program, calls: int) -> None:
        """For those that were made by playing that program."""
        self.history.calls += calls
        self.history.age += calls
        program.uses += calls

    def repeat(self, inputs: Inputs, *options: Hashable) -> list[Outputs]:
        """One call for each row of the inputs, with no Python between them where the back end allows.

        The results come in stretches, each with an axis for its calls.
        """
        count = len(next(iter(inputs.values())))  # type: ignore[arg-type]
        stretches: list[Any] = []
        for index in range(count):
            row = row_of(inputs, index)
            program = self._find(row, options)
            if program and program.recording.is_steady:
                rest = count - index
                self.count_calls(program, rest - 1)
                rows = {name: array[index:] for name, array in inputs.items()}  # type: ignore[index]
                return [*stretches, program.play_rows(rows, rest)]
            stretches.append(stacked([self._played(program, row) if program else self._eagerly(row, options)]))
        return stretches

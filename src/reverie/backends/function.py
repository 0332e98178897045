"""A function of tensors, run by whichever back end can be trusted with it.

The first call with each set of shapes is rehearsed, turned into a program and checked against PyTorch. Later calls
replay that program for as long as the Python values that it read stay the same.
"""

import contextlib
import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from reverie.backends.inputs import Inputs, Outputs, as_tensors, row_of, stacked
from reverie.backends.places import Place
from reverie.backends.rehearsal import Guards, Rehearsal, is_number
from reverie.backends.trace import TooLarge, Untraceable
from reverie.core.errors import describe
from reverie.core.seeds import derive_seed
from reverie.core.state import State, Stateful, keys
from reverie.nn.layers import seeded_torch

TOO_LARGE = "is large"
_SHAPE = operator.attrgetter("shape")
_KEPT_PROGRAMS = 4  # for one set of shapes, as a branch may go back and forth
_SHORT_LIFE = 32  # in steps; tracing takes about as long as so many calls of PyTorch
_MOST_SHORT_LIVES = 8
_TRACING = threading.RLock()  # a rehearsal borrows classes and settings that all threads share


class Program(ABC):
    """A back end's fast form of one function, for one set of shapes. Making one checks it against PyTorch."""

    guards: Guards
    holds: Callable[[], bool] | None  # the guards' test, unless nothing could change them
    draws: bool  # from PyTorch's generator
    uses = 0  # calls
    steps = 0  # counting each repeat
    next_check = 1
    keeps_tensors = False  # whether `play` leaves its results on a GPU

    @abstractmethod
    def check(self, rehearsal: Rehearsal, inputs: Inputs) -> None:
        """Compares it with PyTorch again, and leaves no mark. Raises `Untraceable` if they differ."""

    @abstractmethod
    def play(self, inputs: Inputs) -> Outputs:
        """One call. The next call may reuse the arrays."""

    @abstractmethod
    def repeat(self, inputs: Inputs, count: int) -> Outputs:
        """One call for each row of the inputs."""


# Takes the rehearsal, the inputs, the options, and where to say which operations are left to PyTorch.
ProgramMaker = Callable[[Rehearsal, Inputs, tuple[Hashable, ...], Callable[[str], None]], Program]


class Function(Stateful):
    """`function(inputs, *options)` maps a dict of tensors to another, and may change weights in place.

    Each set of shapes and options gets a program of its own. Draws from PyTorch's generator follow `seed` and the
    number of the call.
    """

    stored_keys = keys("calls", "obstacle", "backend")

    def __init__(
        self,
        function: Callable[..., dict[str, Tensor]],
        *,
        label: str,
        seed: int,
        device: torch.device,
        backend: str,
        make_program: ProgramMaker | None,
        warn: Callable[[str], None],
        keeps_tensors: bool = False,
    ) -> None:
        self.function = function
        self.label = label
        self.seed = seed
        self.device = device
        self.backend = backend
        self.make_program = make_program
        self.warn = warn
        self.keeps_tensors = keeps_tensors
        # No code of the user's can reach what it belongs to. Testing the guards would take longer than acting does.
        self.is_sealed = False
        self.has_fixed_shapes = False  # its inputs' names settle their shapes, which saves reading them at each call
        self.is_checked_again = True  # against PyTorch, now and then; a control loop has no time for that
        self.calls = 0
        # Why it runs eagerly. A resumed run must too, or it would round differently.
        self.obstacle = ""
        self._programs: dict[Hashable, list[Program]] = {}
        self._varying: dict[Hashable, Place] = {}  # a place keeps its owner, and so its identity, alive
        self._constant: dict[Hashable, Place] = {}  # numbers that cannot be inputs
        self._short_lives = 0
        self._trace_error = ""

    def set_state(self, state: State) -> None:
        """A run that had fallen back is warned again. On another back end, it gets a fresh try."""
        has_moved = state.get("backend") != self.backend
        super().set_state(state | {"backend": self.backend, "obstacle": ""} if has_moved else state)
        if self.obstacle:
            self._fall_back(self.obstacle)

    def unseal(self) -> None:
        """Tests its guards before each call from now on. Call it before anything changes."""
        self.is_sealed = False
        for program in (program for programs in self._programs.values() for program in programs):
            program.holds = program.holds or program.guards.test()

    def __call__(self, inputs: Inputs, *options: Hashable) -> Outputs:
        """One call. The next call may reuse the arrays."""
        self.calls += 1
        program = self._program_for(inputs, options)
        if program and not program.draws:
            program.steps += 1
            return program.play(inputs)
        with self._seeded():
            if program:
                program.steps += 1
                return program.play(inputs)
            return self._eagerly(inputs, options)

    def repeat(self, inputs: Inputs, *options: Hashable) -> Outputs:
        """One call for each row of the inputs, with no Python between them where the back end allows."""
        self.calls += 1
        count = len(next(iter(inputs.values())))  # type: ignore[arg-type]
        program = self._program_for(row_of(inputs, 0), options)
        with contextlib.nullcontext() if program and not program.draws else self._seeded():
            if program:
                program.steps += count
                return program.repeat(inputs, count)
            return stacked([self._eagerly(row_of(inputs, index), options) for index in range(count)])

    def _seeded(self) -> contextlib.AbstractContextManager[None]:
        return seeded_torch(derive_seed(self.seed, "call", self.calls), self.device)

    def _eagerly(self, inputs: Inputs, options: tuple[Hashable, ...]) -> Outputs:
        outputs = self.function(as_tensors(inputs, self.device), *options)
        if self._trace_error and not self.obstacle:
            self._fall_back(f"could not be traced ({self._trace_error})")
        if self.keeps_tensors:
            return {name: tensor.detach() for name, tensor in outputs.items()}  # type: ignore[misc]
        return {name: tensor.detach().cpu().numpy() for name, tensor in outputs.items()}

    def _program_for(self, inputs: Inputs, options: tuple[Hashable, ...]) -> Program | None:
        if self.obstacle or not self.make_program:
            return None
        key = (options, *inputs) if self.has_fixed_shapes else (options, *inputs, *map(_SHAPE, inputs.values()))
        for program in self._programs.get(key, ()):
            if program.holds is None or program.holds():
                break
        else:
            return self._attempt(self._add_program, self._programs.setdefault(key, []), inputs, options)
        program.uses += 1
        # Now and then, in case it reads something that no guard can see, such as a clock.
        if program.uses == program.next_check and self.is_checked_again:
            return self._attempt(self._check, program, inputs)
        return program

    def _attempt(self, step: Callable[..., Program], *arguments: Any) -> Program | None:
        try:
            with _TRACING, self._seeded():
                return step(*arguments)
        except TooLarge:
            self._fall_back(TOO_LARGE)
        except Untraceable as problem:
            self._fall_back(str(problem))
        except Exception as error:
            # If the function itself is at fault, the eager call that follows raises this again.
            self._trace_error = describe(error).splitlines()[0]
        return None

    def _rehearsal(self) -> Rehearsal:
        return Rehearsal(self.function, self._varying, self.device)

    def _check(self, program: Program, inputs: Inputs) -> Program:
        # A user's update is the likeliest to read something unseen. Acting is called far more often.
        is_users_update = program.guards.learns and program.holds is not None
        program.next_check = 4 * program.uses if is_users_update else max(8 * program.uses, 512)
        program.check(Rehearsal(self.function, self._varying, self.device, watches=program.holds is not None), inputs)
        return program

    def _add_program(self, programs: list[Program], inputs: Inputs, options: tuple[Hashable, ...]) -> Program:
        assert self.make_program
        if programs:
            self._learn_from_change(programs[0])
        try:
            program = self.make_program(self._rehearsal(), inputs, options, self._say)
        except Exception:
            if not self._varying:
                raise
            # Something may insist on a real number, as torch.tensor does. Each change then needs a new trace.
            self._constant.update(self._varying)
            self._varying.clear()
            for each in self._programs.values():  # they were traced with those inputs
                each.clear()
            program = self.make_program(self._rehearsal(), inputs, options, self._say)
        program.keeps_tensors = self.keeps_tensors
        program.holds = None if self.is_sealed and not program.guards.met_user else program.guards.test()
        programs[:] = [program, *programs[: _KEPT_PROGRAMS - 1]]
        return program

    def _learn_from_change(self, outdated: Program) -> None:
        """A number that has changed once is an input from now on. Anything else must not keep changing."""
        changes = outdated.guards.changed()
        for place in (change for change in changes if isinstance(change, Place)):
            if is_number(place.value) and is_number(place.get()) and place.identity not in self._constant:
                self._varying[place.identity] = place
        self._short_lives = self._short_lives + 1 if outdated.steps < _SHORT_LIFE else 0
        if self._short_lives > _MOST_SHORT_LIVES:
            raise Untraceable(f"depends on {changes[0].label if changes else 'a container'}, which keeps changing")

    def _say(self, message: str) -> None:
        self.warn(f"{self.label} {message}")

    def _fall_back(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self._programs.clear()
        if obstacle != TOO_LARGE:
            self._say(f"{obstacle}, so it runs in plain PyTorch, which is slower.")

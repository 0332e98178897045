"""A function of tensors, run by whichever back end can be trusted with it.

The first call with each set of shapes is rehearsed, turned into a program and checked against PyTorch. Later calls
replay that program for as long as the Python values that it read stay the same.
"""

import contextlib
import functools
import time
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from reverie.compiler.cuda_graphs import CudaGraphs
from reverie.compiler.history import KEPT_PROGRAMS, REMEDY, History
from reverie.compiler.inputs import Inputs, Slots
from reverie.compiler.program import Player, Program
from reverie.compiler.tape import rules
from reverie.compiler.tape.program import Tape
from reverie.compiler.tracing.purity import Origin, origin_of_frame
from reverie.compiler.tracing.recorder import Recorder
from reverie.compiler.tracing.rehearsal import TRACING, Recording, rehearse
from reverie.compiler.tracing.trace import OnAnotherDevice, PerhapsOnce, TooLarge, Trace, Untraceable
from reverie.core.errors import RunError, describe

TAPE, CUDA_GRAPHS, EAGER = "tape", "cuda-graphs", "eager"
BACKENDS = {"cpu": TAPE, "cuda": CUDA_GRAPHS}
PLAYERS: dict[str, Callable[[Trace], Player]] = {TAPE: Tape, CUDA_GRAPHS: CudaGraphs}
LARGEST_TRACE = 256 * 2**20  # bytes, of all the tensors that one call makes on the tape
TOO_LARGE = "is large"
CHECKED_SHARE = 0.02  # of the wall time
_CHANGES_WORTH_A_WORD = 12
_LIVE: "weakref.WeakSet[Function]" = weakref.WeakSet()  # they share that time


class StaleTrace(RunError):
    """Some calls replayed a trace that no longer did what the function does."""

    obstacles: dict[str, str]  # the function's label, and why it must run eagerly


class Function(ABC):
    """Each set of shapes and options gets programs of its own. `label` begins the sentences that are said of it."""

    def __init__(self, label: str, backend: str, warn: Callable[[str], None]) -> None:
        self.label = label
        self.wanted = backend
        self.warn = warn
        self.history = History()
        self.may_trace = True  # a control loop has no time for that, and would rather make an eager call
        self.clock: Callable[[], int] = lambda: self.history.calls  # what a message counts in
        self.unit = "Calls"
        self._programs: dict[Hashable, list[Program]] = {}
        self._options: dict[Hashable, tuple[Any, ...]] = {}
        self._suspects: set[str] = set()  # the tensors and containers that the last change replaced
        self._lacking: set[str] = set()
        self._cause = "an object"  # of the latest trace
        self._next_check = 0.0
        self._trace_error = ""

    @property
    def backend(self) -> str:
        """The back end that runs it: "tape", "cuda-graphs" or "eager"."""
        return EAGER if self.history.obstacle else self.wanted

    @abstractmethod
    def _make_slots(self, inputs: Inputs) -> Slots:
        """The places in which a trace finds these inputs."""

    @abstractmethod
    def _invoke(self, tensors: dict[str, Tensor], *options: Any) -> Any:
        """Calls the plain function on the slots' tensors."""

    @abstractmethod
    def _roots(self, options: tuple[Any, ...]) -> Mapping[str, Any]:
        """The objects through which that call reaches all others, by label."""

    def _own_input(self, slots: Slots, name: str) -> Callable[[], Any] | None:
        """What gives the caller's own object, for a function that returns or keeps that input."""
        return None

    def _inspect(self, recording: Recording, inputs: Inputs) -> None:
        """May refuse a new recording, or add to its guards."""
        return

    def start_from(self, history: History) -> None:
        """Forgets its programs. One that had fallen back says so again."""
        self.history = history
        self._programs.clear()
        if history.obstacle:
            self._fall_back(history.obstacle)

    # Each call

    def _program_for(self, key: Hashable, inputs: Inputs, options: tuple[Any, ...]) -> Program | None:
        """None if this call is to be made eagerly. Call `_ran_eagerly` once it has been."""
        history = self.history
        history.age += 1
        history.calls += 1
        if history.repeats and history.is_churning():
            self._give_up(Untraceable(f"depends on {self._cause}, which keeps being replaced", REMEDY))
        for program in self._programs.get(key, ()):
            if program.guards.holds():
                break
        else:
            return self._attempt(key, inputs, options) if self.backend != EAGER and self.may_trace else None
        if time.monotonic() > self._next_check and self.may_trace:
            self._check(key, program)
            if self.history.obstacle:
                return None
        program.uses += 1
        return program

    def _ran_eagerly(self) -> None:
        """The function itself is sound, so an error in its rehearsal was the tracer's."""
        if self._trace_error:
            problem = PerhapsOnce(f"could not be traced ({self._trace_error})", "write that part another way")
            if "not a storage" in self._trace_error:
                problem = PerhapsOnce("gives an array to torch.Tensor() or the like", "use torch.as_tensor")
            self._trace_error = ""
            self._note_failure(problem)

    def _note_failure(self, problem: Untraceable) -> None:
        self.history.failures += 1
        if self.history.failures > 1 or not isinstance(problem, PerhapsOnce):
            self._give_up(problem)

    # Tracing

    def _attempt(self, key: Hashable, inputs: Inputs, options: tuple[Any, ...]) -> Program | None:
        self._trace_error = ""
        self.verify(key)
        try:
            with TRACING:
                program = self._add_program(key, inputs, options)
        except OnAnotherDevice as device:
            return self._attempt(key, inputs, options) if self._move_to(torch.device(device.cause)) else None
        except Untraceable as problem:
            self._note_failure(problem)
        except Exception as error:
            # If the function itself is at fault, the eager call that follows raises this again.
            self._trace_error = describe(error).splitlines()[0]
        else:
            self.history.failures = 0
            program.uses = 1
            program.verified_at = self.clock()
            return program
        return None

    def _move_to(self, device: torch.device) -> bool:
        if device.type not in BACKENDS:
            self._give_up(Untraceable(f"runs on {device.type}", "use the CPU or CUDA"))
            return False
        self.wanted = BACKENDS[device.type]
        self._programs.clear()
        return True

    def _rehearse(
        self, slots: Slots, options: tuple[Any, ...], varying: list[str], like: Recording | None = None
    ) -> Recording:
        """Unless it is only to be compared with `like`, it keeps what PyTorch computed, to hold a player against."""
        tensors = {name: slot.detach() for name, slot in slots.tensors.items()}
        call = lambda: self._invoke(dict(tensors), *options)  # noqa: E731
        recorder = functools.partial(Recorder, None)
        with contextlib.ExitStack() as stack:
            if self.wanted == TAPE:
                recorder = functools.partial(Recorder, rules.can_run, LARGEST_TRACE, keeps_results=not like)
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # attention then comes as products and a softmax
            given = {id(tensor): (tensor, self._own_input(slots, name)) for name, tensor in tensors.items()}
            return rehearse(call, self._roots(options), given, set(varying), recorder, like)

    def _add_program(self, key: Hashable, inputs: Inputs, options: tuple[Any, ...]) -> Program:
        history, name, started = self.history, repr(key), time.monotonic()
        programs = self._programs.get(key, [])
        changes = programs[0].guards.changed() + programs[0].recording.moved_tensors() if programs else []
        slots = self._make_slots(inputs)
        recording = self._rehearse_as_far_as_possible(slots, options)
        # A number that has changed once is an input from now on, and so is whatever has been replaced twice.
        numbers = history.changed_numbers(name, recording)
        replaced = self._suspects.intersection(changes) - recording.facts.keys()
        self._suspects = set(changes)
        if promoted := history.not_yet_tried([*numbers, *replaced]):
            recording = self._promote(promoted, slots, options) or recording
        programs = self._programs.setdefault(key, [])
        cause = next((each for each in (*numbers, *changes) if each in history.constant), None)
        cause = cause or next(iter((*changes, *numbers)), "a Python value")
        self._cause = cause
        is_repeat = any(each.recording.work == recording.work for each in programs)
        history.add(name, recording, is_repeat=is_repeat, cause=cause)
        if history.changes == _CHANGES_WORTH_A_WORD:
            self._say(f"is traced again whenever {cause} changes, which is slow. To stay fast, {REMEDY}.")
            history.changes += 1
        self._inspect(recording, inputs)
        program = Program(recording, slots, PLAYERS[self.wanted])
        if lacking := program.player.lacking - self._lacking:
            self._lacking |= lacking
            self._say(f"uses {', '.join(sorted(lacking))}, which the tape lacks, so that part falls back to PyTorch.")
        programs[:] = [program, *programs[: KEPT_PROGRAMS - 1]]
        self._options[key] = options
        _LIVE.add(self)
        self._next_check = max(self._next_check, self._time_after(started))
        return program

    def _rehearse_as_far_as_possible(self, slots: Slots, options: tuple[Any, ...]) -> Recording:
        """Something may insist on a real number or array. Each change then needs a new trace."""
        history = self.history
        try:
            return self._rehearse(slots, options, history.varying)
        except (TooLarge, OnAnotherDevice):
            raise
        except (Exception, Untraceable):
            if not history.varying:
                raise
        recording = self._rehearse(slots, options, [])
        self._forget_programs()
        history.constant += history.varying
        history.varying = []
        return recording

    def _promote(self, labels: list[str], slots: Slots, options: tuple[Any, ...]) -> Recording | None:
        """Makes these places inputs, if they can be."""
        history = self.history
        try:
            recording = self._rehearse(slots, options, history.varying + labels)
        except (Exception, Untraceable):
            history.constant += labels
            return None
        self._forget_programs()
        history.varying += labels
        history.digests = {name: [] for name in history.digests}
        return recording

    def _forget_programs(self) -> None:
        self.verify()
        self._programs.clear()

    def _say(self, message: str) -> None:
        self.warn(f"{self.label} {message}")

    def _give_up(self, problem: Untraceable) -> None:
        self.verify()
        frames = [each for each in traceback.walk_tb(problem.__traceback__) if origin_of_frame(each[0]) is Origin.OTHER]
        if frames:
            problem.cause += f" ({Path(frames[-1][0].f_code.co_filename).name}, line {frames[-1][1]})"
        advice = f" To stay fast, {problem.remedy}." if problem.remedy else ""
        is_large = isinstance(problem, TooLarge)
        self._fall_back(
            TOO_LARGE if is_large else f"{problem.cause}, so it runs in plain PyTorch, which is slower.{advice}"
        )

    def _fall_back(self, obstacle: str) -> None:
        self.history.obstacle = obstacle
        self._programs.clear()
        if obstacle != TOO_LARGE:
            self._say(obstacle)

    # The backstop

    def _time_after(self, started: float) -> float:
        now = time.monotonic()
        return now + (now - started) * len(_LIVE) / CHECKED_SHARE

    def _check(self, key: Hashable, program: Program) -> None:
        started = time.monotonic()
        self._compare(key, program)
        program.verified_uses += program.verified_uses == program.uses  # the call that follows
        self._next_check = self._time_after(started)

    def verify(self, only: Hashable = None) -> None:
        """Traces it again, as it was at its last calls, and compares. Raises `StaleTrace` if those were wrong."""
        for key, programs in list(self._programs.items()):
            for program in list(programs) if only in (None, key) else ():
                is_safe = self.may_trace or not (program.recording.effects or program.recording.written)
                if program.uses > program.verified_uses and is_safe and not self.history.obstacle:
                    # A control loop may be acting on it, and must not meet an old value.
                    rewound = program.guards.rewound(with_free=program.recording.has_branches)
                    with TRACING, rewound if self.may_trace else contextlib.nullcontext():
                        self._compare(key, program)

    def _compare(self, key: Hashable, program: Program) -> None:
        if program.has_failed or program.guards.changed(with_requirements=False):  # neither can be taken back
            self._next_check = 0.0
            return
        try:
            again = self._rehearse(program.slots.copy(), self._options[key], self.history.varying, program.recording)
            difference = program.first_difference(again)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except (Exception, Untraceable) as error:
            difference = getattr(error, "cause", None) or describe(error).splitlines()[0]
        if not difference:
            program.verified_uses, program.verified_at = program.uses, self.clock()
            return
        if program.guards.changed():  # which explains it: a tensor has another layout, or another thread was at work
            return
        cause = f"depends on something that changes unseen (it shows first in: {difference})"
        if program.uses <= program.verified_uses:
            self._give_up(Untraceable(cause, "keep what changes in an attribute, or pass it as an argument"))
            return
        self.history.obstacle = f"{cause}, so it runs in plain PyTorch, which is slower."
        self._programs.clear()
        stale = StaleTrace(
            f"{self.label} {cause}, and went on with its old trace. {self.unit} {program.verified_at + 1:,} to "
            f"{max(self.clock(), program.verified_at + 1):,} may be wrong. From here on it runs in plain PyTorch."
        )
        stale.obstacles = {self.label: self.history.obstacle}
        raise stale

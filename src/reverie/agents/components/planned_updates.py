"""An off-policy agent's updates, as lines of a script that come between its steps."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from reverie.agents.components.planning import Drawing, Planner, Traced
from reverie.agents.components.plans import CannotPlan, PlannedBatch, Reaction
from reverie.agents.components.steadiness import reads_what_comes_late
from reverie.agents.components.traces import SUM
from reverie.compiler.array_function import ArrayFunction
from reverie.compiler.inputs import Outputs
from reverie.compiler.program import Program
from reverie.compiler.script import Tasks, draws_of
from reverie.compiler.tracing.gradients import WHICH_ARE_NONE
from reverie.core.errors import RunError, diverged

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

_ROOM = 256  # events in a stretch
_RATE = "rate_factor"


class _Drawing:
    """The line that draws a batch."""

    def __init__(self, batch: PlannedBatch, generator: np.random.Generator) -> None:
        self.tasks = Tasks()
        self._generator = generator
        self._uniform = np.zeros((_ROOM, len(batch.uniform)))
        self.numbers = np.zeros((_ROOM, 1))  # β
        self.tasks.take_row(batch.uniform, self._uniform)
        self.tasks.take_row(batch.beta, self.numbers)
        for call in batch.calls:
            self.tasks.call(call)

    def draw(self, row: int) -> None:
        self._generator.random(out=self._uniform[row])


class _Playing:
    """The line that plays a traced method."""

    def __init__(self, function: ArrayFunction, program: Program, call: Traced) -> None:
        self.function = function
        self.program = program
        self.tasks = tasks = Tasks()
        self.numbers = np.zeros(_ROOM, np.float32)  # the factor of the rate
        self.scalars = {name: np.zeros(_ROOM, each.dtype) for name, each in program.results.items() if not each.ndim}
        self._draws = [(*each, np.zeros((_ROOM, *each[1].shape), each[1].dtype)) for each in draws_of(program) or ()]
        tasks.take_row(program.slots.arrays[_RATE], self.numbers)
        for name, column in call.batch.columns.items():
            tasks.copy(program.slots.arrays[name], column)
        tasks.play(program, [rows for *_, rows in self._draws])
        if self.scalars.pop(SUM, None) is not None:
            tasks.require_finite(program.results[SUM])
        for name, rows in self.scalars.items():
            tasks.put_row(rows, program.results[name])
        self._later: list[tuple[Callable[[Outputs], None], Outputs]] = []
        for twin, given in call.reacting:
            if given not in (None, *program.results):
                raise CannotPlan
            self._add(twin(program.results[given] if given else program.results, call.batch))

    def _add(self, reaction: Reaction) -> None:
        for call in reaction.calls:
            self.tasks.call(call)
        for number in reaction.alarms:
            self.tasks.end_unless_zero(number)
        if reaction.later:
            kept = {name: np.stack([self.program.results[name]] * _ROOM) for name in reaction.kept}
            for name, rows in kept.items():
                self.tasks.put_row(rows, self.program.results[name])
            self._later.append((reaction.later, kept))

    def react(self, row: int) -> None:
        for later, kept in self._later:
            later({name: rows[row] for name, rows in kept.items()})

    def draw(self, row: int) -> None:
        for call, place, rows in self._draws:
            call()
            rows[row] = place


class PlannedUpdates:
    """Call `plan`, play the script, and call `settle`."""

    def __init__(self, agent: "Algorithm") -> None:
        self.agent = agent
        self.settings = dict(vars(agent.config))  # that it has planned by
        self._planner = Planner(agent)
        self._kept: dict[Any, Any] = {}
        self._steady: dict[Any, _Drawing | _Playing] = {}  # in this stretch
        self._lines: list[_Drawing | _Playing] = []  # each has the row of its own place here
        self._ends: list[int] = []  # how many lines there are once each update is made
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []
        self._numpy_state: Any = None

    def plan(self, most: int) -> list[list[tuple[Tasks, int]]]:
        """For each of up to so many steps, the lines that follow it. Their random numbers are drawn now."""
        agent = self.agent
        planned: list[list[tuple[Tasks, int]]] = []
        steps, updates = agent.steps, agent.updates
        self._planner.forget()
        self._steady, self._lines, self._ends = {}, [], []
        try:
            while len(planned) < most:
                lines, ends = len(self._lines), len(self._ends)
                try:
                    self._plan_a_step()
                except CannotPlan:
                    del self._lines[lines:], self._ends[ends:]
                    break
                planned.append([(line.tasks, row) for row, line in enumerate(self._lines[lines:], lines)])
        finally:
            agent.steps, agent.updates = steps, updates
        traces = [line.program.recording.trace for line in self._steady.values() if isinstance(line, _Playing)]
        generators = {torch.default_generator, *(each for trace in traces for each in trace.generators)}
        self._generators = [(each, each.get_state()) for each in generators]
        self._numpy_state = agent.generator.bit_generator.state
        self._draw()
        return planned

    def _plan_a_step(self) -> None:
        agent, lines = self.agent, self._lines
        agent.steps += agent.setup.num_envs
        for _ in range(agent.owed_updates):
            rate = agent.rate_factor()
            for event in self._planner.events():
                key, number = (event.batch, event.beta) if isinstance(event, Drawing) else (event, rate)
                line = self._steady.get(key) or self._steady.setdefault(key, self._line_for(key))
                if len(lines) == _ROOM:
                    raise CannotPlan
                line.numbers[len(lines)] = number
                lines.append(line)
            agent.updates += 1
            self._ends.append(len(lines))

    def _line_for(self, event: PlannedBatch | Traced) -> _Drawing | _Playing:
        if not isinstance(event, Traced):
            return self._kept.get(event) or self._kept.setdefault(event, _Drawing(event, self.agent.generator))  # type: ignore[no-any-return]
        function = self.agent._traces.function_of(event.method)
        program = function and function.steady_program({_RATE: np.float32(0), **event.batch.columns}, *event.switches)
        if not (function and program):
            raise CannotPlan
        if event not in self._kept or self._kept[event].program is not program:
            # Gradients are handed over only at the end, so no program may go by those that another has left.
            reads_gradients = any(probe.label == WHICH_ARE_NONE for probe in program.guards.probes)
            if reads_gradients or draws_of(program) is None or reads_what_comes_late(self.agent, program):
                raise CannotPlan
            self._kept[event] = _Playing(function, program, event)
        return self._kept[event]  # type: ignore[no-any-return]

    def _draw(self) -> None:
        for row, line in enumerate(self._lines):
            line.draw(row)

    def settle(self, played: int) -> None:
        """So many of its lines were played. The agent is left as those updates would have left it."""
        agent, is_cut_short = self.agent, played < len(self._lines)
        del self._lines[played:]
        if is_cut_short:
            for generator, state in self._generators:
                generator.set_state(state)
            agent.generator.bit_generator.state = self._numpy_state
            self._draw()
        agent.updates += sum(end <= played for end in self._ends)
        rows: dict[_Playing, list[int]] = {}
        for row, line in enumerate(self._lines):
            if isinstance(line, _Playing):
                rows.setdefault(line, []).append(row)
                line.react(row)
        for line in sorted(rows, key=lambda line: rows[line][-1]):
            line.function.count_calls(line.program, len(rows[line]))
            line.program.leave_gradients()
        for name in dict.fromkeys(name for line in rows for name in line.scalars):
            values, is_given = np.zeros(_ROOM), np.zeros(_ROOM, bool)
            for line in (line for line in rows if name in line.scalars):
                values[rows[line]], is_given[rows[line]] = line.scalars[name][rows[line]], True
            agent.metrics.add_each(name, values[is_given])
        self._lines, self._ends = [], []

    def failure(self, row: int) -> RunError | None:
        """The error of the line at which the script ended, which failed. One that draws a batch cannot."""
        line = self._lines[row]
        if not isinstance(line, _Playing):
            return None
        line.program.has_failed = True
        return line.tasks.failure_in(line.program) or diverged("the loss or its gradient")

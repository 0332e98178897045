"""Takes a stretch of steps with no Python of the agent's between them, and stores them together."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from reverie.agents.components.acting import ACTION, COMMAND, NOISE, SUM
from reverie.agents.components.component import Step
from reverie.compiler.inputs import prefixed, row_of
from reverie.compiler.program import Program
from reverie.compiler.script import Script, Tasks
from reverie.compiler.tracing.sentinel import Sentinel
from reverie.core.observations import Observations
from reverie.core.transition import Transition
from reverie.maths.bound import Call

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

_MOST_BYTES = 2**22  # of observations
_LEAST_ROOM = 128  # in steps


class Native(Protocol):
    """Environments that a kernel can step: `function(context)` reads `actions`, and writes the other arrays."""

    function: int
    context: int
    actions: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_observations: Observations
    observations: Observations  # after any resets
    info: dict[str, np.ndarray]


class Stretch:
    """Room for an agent's steps, as arrays of [steps, envs, ...], and the scripts that fill it.

    With `native` environments, the `script` does it all. With others, each step is `choose`, the environments' own
    step, and `note`.
    """

    def __init__(
        self, agent: "Algorithm", programs: list[Program], native: Native | None, sentinel: Sentinel | None
    ) -> None:
        """`programs` are those of `Acting.functions`. With a `sentinel`, none is played once a word of it has moved."""
        self.sentinel = sentinel
        self.agent = agent
        self.programs = programs
        setup, self._carried = agent.setup, agent.acting.carried
        chooser, *carrying = programs
        observed = sum(array.nbytes for array in chooser.slots.arrays.values())
        self.room = max(min(max(len(agent.acting.noise.rows), _LEAST_ROOM), _MOST_BYTES // observed), 1)
        chosen = {name: array for name, array in chooser.results.items() if name != SUM}
        self.commands = chosen[COMMAND]  # of the latest choice
        self.now = native.observations if native else setup.observations.zeros(setup.num_envs)
        self.answer = np.zeros((), np.int64)  # the latest of native environments
        self._noise = np.zeros((self.room, agent.acting.noise.rows.shape[1]), np.float32)
        self._inputs = self._rows_like({key: each for key, each in chooser.slots.arrays.items() if key != NOISE})
        self._observations, self._reached = self._rows_like(self.now), self._rows_like(self.now)
        self._chosen = self._rows_like(chosen)
        self._memory = self._rows_like(self._carried.arrays)
        self._reward = np.zeros((self.room, setup.num_envs))
        self._terminated, self._truncated = np.zeros((2, self.room, setup.num_envs), bool)
        self._info = {key: np.zeros_like(self._reward, np.float32) for key in agent.info_keys}

        tasks = self._new_tasks()
        inputs = self._add_recalling(tasks, carrying[0]) if carrying else self.now
        self._add_choosing(tasks, chooser, inputs)
        if native:
            self._add_stepping(tasks, native)
        else:
            self._choosing = Script([(tasks, row) for row in range(self.room)])
            self.choose, tasks = self._choosing.play, self._new_tasks()
        if carrying:
            self._add_remembering(tasks, carrying[1], inputs)
        for array in self._carried.arrays.values():
            for flags in (native.terminated, native.truncated) if native else ():
                tasks.clear_rows(array, flags)
        self.tasks = tasks  # with native environments, a whole step's
        self.script = Script([(tasks, row) for row in range(self.room)])

    def _new_tasks(self) -> Tasks:
        tasks = Tasks()
        if self.sentinel:
            tasks.require_unmoved(self.sentinel.table)
        return tasks

    def _rows_like(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: np.zeros((self.room, *array.shape), array.dtype) for name, array in arrays.items()}

    def _add_recalling(self, tasks: Tasks, program: Program) -> Observations:
        for name, array in (prefixed("now", self.now) | prefixed("memory", self._carried.arrays)).items():
            tasks.copy(program.slots.arrays[name], array)
        tasks.play(program)
        return program.results

    def _add_choosing(self, tasks: Tasks, program: Program, inputs: Observations) -> None:
        for key, rows in self._observations.items():
            tasks.put_row(rows, self.now[key])
        for key, rows in self._inputs.items():
            tasks.put_row(rows, inputs[key])
            tasks.copy(program.slots.arrays[key], inputs[key])
        tasks.take_row(program.slots.arrays[NOISE], self._noise)
        tasks.play(program)
        tasks.require_finite(program.results[SUM])
        for name, rows in self._chosen.items():
            tasks.put_row(rows, program.results[name])

    def _add_stepping(self, tasks: Tasks, native: Native) -> None:
        before = {key: np.zeros_like(array) for key, array in self.now.items()}
        flags = native.terminated, native.truncated
        transition = Transition(before, native.actions, native.reward, native.next_observations, *flags)
        step = Step({}, native.actions, self.programs[0].results.get(ACTION, self.commands), {}, False, transition)
        step.reward = native.reward
        storing = [call for component in self.agent._storing for call in component._calls_to_store(step)]
        for key, array in before.items() if storing else ():
            tasks.copy(array, self.now[key])
        tasks.copy(native.actions, self.commands)
        self.answer = tasks.call(Call(native.function, native.context))
        for call in storing:
            tasks.call(call)
        tasks.put_row(self._reward, native.reward)
        tasks.put_row(self._terminated, native.terminated)
        tasks.put_row(self._truncated, native.truncated)
        for kept, given in ((self._reached, native.next_observations), (self._info, native.info)):
            for key, rows in kept.items():
                tasks.put_row(rows, given[key])

    def _add_remembering(self, tasks: Tasks, program: Program, inputs: Observations) -> None:
        for name, array in (prefixed("inputs", inputs) | {"actions": self.commands}).items():
            tasks.copy(program.slots.arrays[name], array)
        tasks.play(program)
        for name, array in program.results.items():
            tasks.copy(self._carried.arrays[name], array)
            tasks.put_row(self._memory[name], array)

    # Its steps

    def begin(self, most: int) -> int:
        """Returns how many steps it has room and noise for, and the components can wait for."""
        most = min(
            most,
            self.agent._steps_until_update_must_run(),
            *(component.begin_stretch() for component in self.agent._storing),
        )
        if most < 1:
            return 0
        acting, setup = self.agent.acting, self.agent.setup
        # A rollout values its last observations with noise from the latest draw.
        has_rollouts = any(component.has_rollouts for component in self.agent.components)
        noise = acting.noise.upcoming(min(most, self.room), across_draws=not has_rollouts)
        self._noise[: len(noise)] = noise
        steps = acting.steps + setup.num_envs * np.arange(len(noise))
        self._noise[: len(noise), 0] = steps / max(setup.total_steps, 1)
        self._terminated.fill(False)
        self._truncated.fill(False)
        self.answer.fill(0)
        return len(noise)

    def note(self, index: int, transition: Transition) -> bool:
        """Completes a step that `choose` began. Returns False, having changed nothing, if only `observe` could."""
        # A truncation is valued at once, as the environments may go on to change what that depends on.
        is_usual = not (transition.corrected or (transition.any_ended and transition.truncated.any()))
        is_usual = is_usual and transition.goes_on is None
        if not is_usual or (self._memory and self.script.play(index, index + 1) == index):
            return False
        self._reward[index] = transition.reward
        for key, rows in self._reached.items():
            rows[index] = transition.next_observation[key]
        for key, rows in self._info.items():
            rows[index] = transition.info[key]
        if transition.any_ended:
            self._terminated[index] = transition.terminated
            self._carried.restart(transition.restarts)
        return True

    def end(self, count: int, *, has_begun_another: bool = False) -> None:
        """Stores so many steps. With one more begun, the agent is left as `act` would have left it."""
        agent, acting = self.agent, self.agent.acting
        choices = count + has_begun_another
        if not choices:
            return
        acting.noise.use(self._noise[:choices, 0])
        for function, program, calls in zip(acting.functions(), self.programs, (choices, choices, count), strict=False):
            function.count_calls(program, calls)
        agent.latest_step = latest = self._step_at(choices - 1)
        self._carried.inputs = latest.inputs
        if count:
            acting.steps += count * agent.setup.num_envs
            agent._store_stretch(self._step_at(slice(count)))

    def _step_at(self, place: Any) -> Step:
        row = functools.partial(row_of, index=place)
        notes, endings = row(self._chosen), (self._terminated[place], self._truncated[place])
        command = notes.pop(COMMAND)
        transition = Transition(row(self._observations), command, self._reward[place], row(self._reached), *endings)
        transition.any_ended = bool(np.any(endings))
        transition.info = row(self._info)
        step = Step(row(self._inputs), command, notes.pop(ACTION, command), notes, False, transition, row(self._memory))
        step.reward = step.task_reward = transition.reward
        return step

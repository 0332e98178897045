"""Acting, apart from learning: the carried state, the warm-up, the agent's `choose`, and the policy's commands."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.components.carried import CarriedState
from reverie.agents.components.command_limits import bounds_of
from reverie.agents.components.component import Step
from reverie.agents.components.noise import Noise, NoiseSupply
from reverie.compiler.array_function import ArrayFunction
from reverie.compiler.inputs import Outputs, as_tensors
from reverie.core.arrays import copy_of, to_host
from reverie.core.errors import InputError, diverged
from reverie.core.masks import MASK
from reverie.core.observations import Observations
from reverie.core.state import State, Stateful, keys
from reverie.core.transition import Transition
from reverie.nn.encoders import Tensors
from reverie.nn.modes import evaluating

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

# With a space, so that no note has these names.
NOISE = "the noise"
COMMAND = "the command"
ACTION = "the action"
SUM = "the sum"


class Acting(Stateful):
    """Call `act`, then `observe`. It reads the policy's weights, and touches nothing else that learning has."""

    stored_keys = keys("carried", "generator", "noise", "steps", "is_warming_up")

    def __init__(self, agent: "Algorithm") -> None:
        self.agent = agent
        self.setup = setup = agent.setup
        self.generator = setup.generator("acting")
        self.noise = NoiseSupply(self.generator)
        self.steps = 0
        self.is_warming_up = False  # it then moves at random
        self.carried = CarriedState(agent.policy, setup.num_envs, setup.backend, keeps_tensors=setup.keeps_tensors)
        self.function = setup.backend.function(self._choose, "Acting", keeps_tensors=setup.keeps_tensors)
        self.function.has_fixed_shapes = True  # a row for each environment
        bounds = bounds_of(setup.actions).tolist()
        self._bounds = torch.tensor(bounds, device=setup.device) if setup.actions.bounded.any() else None
        self._total_steps = max(setup.total_steps, 1)

    def functions(self) -> list[ArrayFunction]:
        """All that it runs on the back end."""
        return [self.function, *self.carried.functions]

    def set_state(self, state: State) -> None:
        """The policy's commands must be restored first, as they may add to the carried state."""
        if state["carried"]["tensors"].keys() != self.carried.arrays.keys():
            self.carried.follow_policy()
        super().set_state(state)

    def act(self, observations: Observations) -> Step:
        """For every environment."""
        inputs = self.carried.push(observations) if self.carried.arrays else observations
        if self.is_warming_up:
            return self._at_random(inputs)
        progress = self.steps / self._total_steps
        if len(self.noise.rows):
            found = self.function({**inputs, NOISE: self.noise.next_row(progress)})
        else:
            found = self._first_choice(inputs, progress)
        total = found.pop(SUM)
        # On a device this would be one more wait. There, the next observation's check or the update's notices.
        if not (self.setup.keeps_tensors or math.isfinite(total)):
            raise diverged("the policy's output")
        self.carried.take_plan(found)
        command = found.pop(COMMAND)
        return Step(inputs, command, found.pop(ACTION, command), found)

    def _at_random(self, inputs: Observations) -> Step:
        drawn = self.setup.actions.random(self.generator, self.setup.num_envs, inputs.get(MASK))
        action = self.agent.choose_at_random(drawn)
        commands = self.agent.policy.commands
        if commands.changes_nothing:
            return Step(inputs, action, action, {}, is_random=True)
        tensors = as_tensors({**inputs, ACTION: action}, self.setup.device)
        command = to_host(commands.of(tensors[ACTION], tensors))
        return Step(inputs, command, self.own_actions(command, inputs), {}, is_random=True)

    def _first_choice(self, inputs: Observations, progress: float) -> Outputs:
        """It is made eagerly, and shows how much noise a step takes."""
        noise = self._noise_in(torch.tensor([progress], device=self.setup.device))
        found = self._choose_with(as_tensors(inputs, self.setup.device), noise)
        self.noise.size_for(*noise.used)
        return {name: each if self.setup.keeps_tensors else to_host(each) for name, each in found.items()}  # type: ignore[misc]

    def _noise_in(self, row: Tensor) -> Noise:
        return Noise(row, self.noise.uniforms, self.setup.actions, self.setup.num_envs)

    def _choose(self, inputs: Tensors) -> Tensors:
        return self._choose_with(inputs, self._noise_in(inputs.pop(NOISE)))

    @torch.no_grad()
    def _choose_with(self, inputs: Tensors, noise: Noise) -> Tensors:
        agent = self.agent
        with evaluating(*agent.acting_networks):
            action, notes = self._checked(agent.choose(dict(inputs), noise))
        numbers = [note for note in notes.values() if note.ndim == 1 and note.is_floating_point()]
        found = {SUM: sum((each.sum() for each in numbers), action.sum())}
        commands = agent.policy.commands
        if commands.changes_nothing and self._bounds is not None:  # as the environment will get it
            action = action.clamp(-self._bounds, self._bounds)
        found[COMMAND] = commands.of(action, inputs)
        if not commands.changes_nothing:
            found[ACTION] = commands.own(found[COMMAND], inputs) if commands.is_limited else action
        return notes | found

    def _checked(self, chosen: Any) -> tuple[Tensor, Tensors]:
        action, notes = chosen if isinstance(chosen, tuple) and len(chosen) == 2 else (chosen, {})
        name = f"{type(self.agent).__name__}.choose"
        shape = (self.setup.num_envs, self.setup.actions.size)
        if not (isinstance(action, Tensor) and action.shape == shape):
            given = f"shape {tuple(action.shape)}" if isinstance(action, Tensor) else f"a {type(action).__name__}"
            raise InputError(f"{name} must give a tensor of [environments, action size], here {shape}, not {given}.")
        if not (
            isinstance(notes, dict) and all(isinstance(n, Tensor) and n.shape[:1] == shape[:1] for n in notes.values())
        ):
            raise InputError(f"The notes of {name} must be a dict of tensors, each with a row for each environment.")
        return action.float(), notes

    def notes_at(self, inputs: Observations, step: Step | None = None) -> Outputs:
        """What `choose` would note of these inputs. The arrays of `step`, which that call reuses, stay as they are."""
        if not len(self.noise.rows):
            return self._first_choice(inputs, self.steps / self._total_steps)
        held = [step.command, step.action, *step.notes.values()] if step else []
        before = [copy_of(array) for array in held]
        found = self.function({**inputs, NOISE: self.noise.rows[0]})
        notes = {name: copy_of(array) for name, array in found.items()}
        for array, values in zip(held, before, strict=True):
            array[...] = values
        return notes

    def rehearse(self) -> None:
        """Traces every way of acting now, on blank observations, so that no step of a machine waits for that."""
        self.carried.is_paced = True
        blank = self.setup.observations.zeros(self.setup.num_envs)
        inputs = self.carried.peek({key: np.full_like(array, key == MASK) for key, array in blank.items()})
        for _ in range(2):
            command = self.notes_at(inputs)[COMMAND]
        self.carried.after(inputs, command)

    def own_actions(self, commands: np.ndarray, inputs: Observations) -> np.ndarray:
        """The policy's own actions that stand for these commands."""
        if self.agent.policy.commands.changes_nothing:
            return commands
        tensors = as_tensors({**inputs, COMMAND: commands}, self.setup.device)
        return to_host(self.agent.policy.commands.own(tensors[COMMAND], tensors))

    def replace(self, step: Step, envs: list[int], actions: np.ndarray) -> None:
        """Amends a step that is yet to be taken: those rows get these actions, within the limits on commands."""
        commands, shaping = step.command.copy(), self.agent.policy.commands
        commands[envs] = actions
        if not shaping.changes_nothing:
            tensors = as_tensors({**step.inputs, ACTION: commands}, self.setup.device)
            commands[envs] = to_host(shaping.of(tensors[ACTION], tensors))[envs]
        self.override(step, commands)

    @torch.no_grad()
    def override(self, step: Step, commands: np.ndarray) -> None:
        """Amends a step, as these commands were executed instead. A row that is as it was chosen keeps its notes."""
        is_kept = (step.command == commands).all(1)
        step.command = commands
        step.action = self.own_actions(commands, step.inputs)
        observation = as_tensors({**step.inputs, ACTION: step.action}, self.setup.device)
        # A joint that the demonstrations never moved has a range so narrow that a correction lies millions beyond it.
        action = self.agent.policy.commands.within_own_range(observation.pop(ACTION))
        with evaluating(*self.agent.acting_networks):
            amended = self.agent.notes_for(observation, action)
        for name in amended.keys() & step.notes.keys():
            note = to_host(amended[name])
            step.notes[name] = np.where(is_kept.reshape(-1, *[1] * (note.ndim - 1)), step.notes[name], note)

    def observe(self, step: Step, transition: Transition) -> None:
        """Completes the step, and moves the carried state on."""
        self.steps += self.setup.num_envs - transition.uncounted
        step.transition = transition
        step.memory = self.carried.record(transition.action) if self.carried.arrays else {}
        if step.memory:
            if transition.idle is not None:
                self.carried.restart(transition.idle)
            if transition.any_ended:
                self.carried.restart(transition.restarts)

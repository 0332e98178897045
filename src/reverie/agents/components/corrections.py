"""Each stretch of steps that an operator gave joins the demonstrations when it ends (Luo et al., arXiv:2410.21845)."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from reverie.agents.components.command_limits import OWN_ROUNDING, describe_commands, widen_limits, widen_own_range
from reverie.agents.components.component import Step
from reverie.compiler.inputs import as_tensors
from reverie.core.arrays import to_host
from reverie.core.demonstration import Demonstration
from reverie.core.state import Stateful, keys

if TYPE_CHECKING:
    from reverie.agents.components.replay import Replay


class Corrections(Stateful):
    """One that lies beyond the policy's range or its limits widens them."""

    stored_keys = keys("steps")
    transient = ("_has_told",)

    def __init__(self, replay: "Replay") -> None:
        self.replay = replay
        self.agent = replay.agent
        self.steps = [0] * self.agent.setup.num_envs  # in each environment's open stretch
        self._has_told = False

    @property
    def is_open(self) -> bool:
        """Whether any stretch is."""
        return any(self.steps)

    def end_those_not_in(self, corrected: Collection[int]) -> bool:
        """Call it before a step is stored. Returns whether the range has widened."""
        return any([self.end(env) for env in range(len(self.steps)) if env not in corrected])  # noqa: C419

    def add(self, step: Step) -> None:
        """Call it once the step is stored."""
        transition = step.transition
        for env in transition.corrected:
            self.steps[env] += 1
            if transition.terminated[env] or transition.truncated[env]:
                self.end(env)

    def end(self, env: int) -> bool:
        """Ends that environment's stretch, if it has one. Returns whether the range has widened."""
        if not (steps := self.steps[env]):
            return False
        self.steps[env] = 0
        stretch, context = self.replay.memory.latest_with_context(env, steps)
        self.replay.memory_of_demos().add_episode(stretch, context=context)
        return bool(self.agent.setup.actions.continuous_size) and self._reach(stretch, context)

    def _reach(self, stretch: Demonstration, context: int) -> bool:
        setup, commands = self.agent.setup, self.agent.policy.commands
        actions = stretch.actions[context:, : setup.actions.size]
        is_outside = (np.abs(actions[:, len(setup.actions.choices) :]) > 1 + OWN_ROUNDING).any()
        if setup.ranks.size > 1:
            if is_outside:
                setup.warn("A correction lies outside the policy's range of actions, which only one rank could widen.")
            return False
        if commands.is_limited:
            frames = {key: each[context:-1] for key, each in stretch.observations.items()}
            inputs = as_tensors(frames | {"actions": actions}, setup.device)
            corrected = to_host(commands.unlimited(inputs["actions"], inputs))
            before = np.concatenate([corrected[:1], corrected[:-1]])
            if commands.uses_pose:
                before = np.where(to_host(commands.has_pose), to_host(commands.pose(inputs)), before)
            if widen_limits(commands, corrected, before) and not self._has_told:
                self._has_told = True
                lines = describe_commands(commands, setup.observations, setup.actions)
                limits = ", and ".join(line for line in lines if line.startswith("commands stay"))
                setup.warn(f"A correction has widened the limits: {limits}. Later ones may widen them further.")
        if is_outside:
            gain, offset = widen_own_range(commands, setup.actions, actions)
            for memory in (self.replay.memory, self.replay.memory_of_demos()):
                memory.rescale_actions(gain, offset)
            self.agent.policy.follow_range(gain, offset)
            stretch.actions[:, : len(gain)] = stretch.actions[:, : len(gain)] * gain + offset
        has_rescaled = [each.make_room_for(stretch) for each in self.agent.components]
        if is_outside or any(has_rescaled):
            self.replay.clock.catch_up()
        return bool(is_outside)

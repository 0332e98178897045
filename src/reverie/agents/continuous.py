"""What CQN and SAC share: a memory of demonstrations and corrections, and a range of actions that can widen."""

import dataclasses
from abc import abstractmethod
from typing import Any

import numpy as np
import torch

from reverie.agents.actor import Actor, Decision
from reverie.agents.off_policy_config import ContinuousConfig
from reverie.agents.policy import PolicyModule
from reverie.agents.setup import Setup
from reverie.agents.transitions import TransitionAgent
from reverie.core.arrays import to_host
from reverie.core.conversion import Conversion
from reverie.core.errors import InputError
from reverie.core.observations import Observations
from reverie.core.state import State, keys
from reverie.core.transition import Transition
from reverie.memory.replay import Replay

RANGE_WIDENING = 0.2
CATCH_UP_UPDATES = 200
_ROUNDING = 1e-3


class ContinuousActor(Actor):
    """Its policy's own actions lie in [-1, 1], which stands for the rows from `action_low` to `action_high`."""

    def __init__(self, policy: PolicyModule, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.is_warming_up = True

    @abstractmethod
    def stored(self, rows: np.ndarray, *, demonstrated: bool) -> np.ndarray:
        """Action rows as the memory holds them. The first columns are the policy's own action."""

    def override(self, decision: Decision, actions: np.ndarray) -> None:
        """See `Actor`."""
        decision.action = actions
        decision.notes = {"stored": self.stored(actions, demonstrated=False)}


class ContinuousAgent(TransitionAgent):
    """Each stretch of corrected steps joins the demonstrations when it ends (Luo et al., arXiv:2410.21845)."""

    stored_keys = keys("demos", "corrected_steps", "is_inherited")
    config: ContinuousConfig
    actor: ContinuousActor

    def __init__(self, config: Any, setup: Setup, stream: str) -> None:
        super().__init__(config, setup, stream)
        if config.pretrain_updates and not setup.has_demos:
            raise InputError("pretrain_updates needs demonstrations. Give them with --demos PATH.")
        self.demos: Replay | None = None  # in a run without demonstrations, the first correction makes it
        self.corrected_steps = [0] * setup.num_envs  # in each environment's open stretch
        self.is_inherited = False  # it began with another run's policy

    def make_memories(self, action_width: int) -> None:
        """Makes `replay`, and `demos` if the run has any."""
        self.replay = self.new_replay(action_width, self.config.buffer_size, self.setup.num_envs)
        if self.setup.has_demos:
            self.demos = self.new_replay(action_width, self.config.demo_buffer_size, 1)

    def _memory_of_demos(self) -> Replay:
        if self.demos is None:
            capacity = min(self.config.demo_buffer_size, self.config.buffer_size)
            self.demos = self.new_replay(self.replay.arrays["actions"].shape[1], capacity, 1)
        return self.demos

    def set_state(self, state: State) -> None:
        """See `Stateful`."""
        if state.get("demos"):
            self._memory_of_demos()
        super().set_state(state)

    @property
    def pretrain_updates(self) -> int:
        """See `ReplayAgent`."""
        return self.config.pretrain_updates

    def start_from(self, policy: PolicyModule) -> None:
        """All its networks. They act from the first step, also while `learning_starts` holds the updates back."""
        self.policy.load_state_dict(policy.state_dict())
        conversion = Conversion.between(policy.action_layout, self.setup.actions)
        self.set_action_range(*conversion.apply(np.stack(self.action_range())))
        self.is_inherited = True
        self.actor.is_warming_up = False

    def action_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest row that the policy can give."""
        return to_host(self.policy.action_low).copy(), to_host(self.policy.action_high).copy()

    def set_action_range(self, low: np.ndarray, high: np.ndarray) -> None:
        """Changes what the policy's own actions stand for."""
        self.policy.get_buffer("action_low").copy_(torch.from_numpy(low))
        self.policy.get_buffer("action_high").copy_(torch.from_numpy(high))

    # Corrections

    def add_step(self, transition: Transition, decision: Decision, rewards: np.ndarray) -> None:
        """See `TransitionAgent`."""
        is_real_time = self.most_updates is not None  # the actor may have chosen within an older range
        if not (transition.corrected or any(self.corrected_steps) or is_real_time):
            super().add_step(transition, decision, rewards)
            return
        for env in range(self.setup.num_envs):
            if env not in transition.corrected:
                self._end_correction(env)
        corrected = list(transition.corrected)
        stored = self.actor.stored(transition.action, demonstrated=False)
        stored[corrected] = self.actor.stored(transition.action[corrected], demonstrated=True)
        super().add_step(transition, dataclasses.replace(decision, notes={"stored": stored}), rewards)
        for env in corrected:
            self.corrected_steps[env] += 1
            if transition.terminated[env] or transition.truncated[env]:
                self._end_correction(env)

    def abandon(self, env: int, observations: Observations) -> None:
        """See `Agent`."""
        self._end_correction(env)
        super().abandon(env, observations)

    def _end_correction(self, env: int) -> None:
        if not (steps := self.corrected_steps[env]):
            return
        self.corrected_steps[env] = 0
        stretch, context = self.replay.latest_with_context(env, steps)
        self._memory_of_demos().add_episode(stretch, context=context)
        self._reach(stretch.actions[context:, : self.setup.actions.size])

    def _reach(self, actions: np.ndarray) -> None:
        """Widens the range if these actions of the policy's own lie outside it."""
        below = actions.min(0) < -1 - _ROUNDING
        above = actions.max(0) > 1 + _ROUNDING
        if not (below.any() or above.any()):
            return
        if self.setup.ranks.size > 1:
            self.setup.warn("A correction lies outside the policy's range of actions, which only one rank could widen.")
            return
        low, high = self.action_range()
        centre = (high + low) / 2
        half = (high - low) / 2
        limit = np.where(self.setup.actions.bounded, 1, np.inf)
        low = np.where(below, np.maximum(centre + half * (1 + RANGE_WIDENING) * actions.min(0), -limit), low)
        high = np.where(above, np.minimum(centre + half * (1 + RANGE_WIDENING) * actions.max(0), limit), high)
        self.set_action_range(low, high)
        for memory in (self.replay, self._memory_of_demos()):
            memory.rescale_actions(2 * half / (high - low), (2 * centre - high - low) / (high - low))
        if not self.actor.is_warming_up:
            self._catch_up()

    def _catch_up(self) -> None:
        """The networks' actions now stand for other rows, so they learn the new scale before they act again."""
        if not self.replay.can_sample:
            return
        if self.learning_since is None:
            self.start_learning()
        for _ in range(CATCH_UP_UPDATES):
            self.learn()

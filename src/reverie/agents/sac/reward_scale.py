"""The divisor that brings returns to the size of the critics' support."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from reverie.agents.components.batch import Batch
from reverie.agents.components.component import Component, Step
from reverie.agents.components.support_range import LONGEST_HORIZON
from reverie.agents.sac.networks import SUPPORT_END
from reverie.core.demonstration import Demonstration
from reverie.core.state import keys

if TYPE_CHECKING:
    from reverie.agents.sac.algorithm import SAC


class RewardScale(Component):
    """Follows G ← γ G + r in each environment: its variance, and its largest size."""

    stored_keys = keys("returns", "count", "mean", "squares", "peak")

    def __init__(self, agent: "SAC") -> None:
        super().__init__(agent)
        config, setup = agent.config, agent.setup
        self.kind = config.reward_scaling
        self.gamma = config.gamma
        self.returns = np.zeros(setup.num_envs)
        self.count = 0
        self.mean = 0.0
        self.squares = 0.0  # the summed squared distances from the mean
        self.peak = 0.0
        if setup.parent and setup.keeps_critic:  # new critics find a scale of their own
            self.expect(SUPPORT_END * float(agent.policy.reward_scale))

    @property
    def divisor(self) -> float:
        """It is 1 while every return has been the same, as then there is nothing to go by."""
        spread = math.sqrt(self.squares / max(self.count, 1))
        return {"none": 0.0, "std": spread, "peak": max(spread, self.peak / SUPPORT_END)}[self.kind] or 1.0

    def store(self, step: Step) -> None:
        """Rewards are stored as they are, and scaled when they are drawn."""
        transition, rewards = step.transition, step.reward
        is_step = slice(None) if transition.idle is None else ~transition.idle
        self.returns[is_step] = self.gamma * self.returns[is_step] + rewards[is_step]
        self._count(self.returns[is_step])
        if transition.any_ended:
            self.returns[transition.terminated] = 0
            # Values bootstrap through a time limit, so the peak that is to bound them must build up through it too.
            if self.kind == "std":
                self.returns[transition.truncated] = 0

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """A sparse task has no other reward to go by."""
        for episode in episodes:
            returns = np.zeros(len(episode.rewards) + 1)
            for t, reward in enumerate(episode.rewards):
                returns[t + 1] = self.gamma * returns[t] + reward
            self._count(returns[1:])

    def start_learning(self) -> None:
        """With hindsight, the scale must leave room for staying at a goal."""
        if hindsight := self.agent.replay.hindsight:
            reward, terminates = hindsight.at_a_goal()
            self.expect(reward if terminates else reward / max(1 - self.gamma, 1 / LONGEST_HORIZON))

    def add_to(self, rows: Batch) -> Batch:
        """With the column that `returns_of` reads."""
        rows.reward_scale = np.float32(self.divisor)
        return rows

    def returns_of(self, rows: Batch) -> Tensor:
        """The rows' scaled returns. The policy keeps the divisor, to give its values in units of return."""
        divisor = self.agent.policy.reward_scale.copy_(rows.reward_scale)
        self.agent.setup.average(divisor)
        return rows.returns / divisor

    def take_metrics(self) -> dict[str, float]:
        """The divisor, once learning has started."""
        return {"reward_scale": self.divisor} if self.agent.replay.clock.has_started else {}

    def expect(self, value: float) -> None:
        """Makes room for a return that has not been seen."""
        self.peak = max(self.peak, abs(value))

    def _count(self, returns: np.ndarray) -> None:
        """Merges their moments into those so far (Chan et al., 1979)."""
        if not len(returns):
            return
        own_mean = float(returns.mean())
        gap = own_mean - self.mean
        share = len(returns) / (self.count + len(returns))
        self.squares += float(np.square(returns - own_mean).sum()) + gap * gap * self.count * share
        self.mean += gap * share
        self.count += len(returns)
        self.peak = max(self.peak, float(np.abs(returns).max()))

"""The divisor that brings returns to the size of the critics' support."""

import math

import numpy as np

from reverie.agents.sac.config import SACConfig
from reverie.agents.sac.networks import SUPPORT_END
from reverie.core.demonstration import Demonstration
from reverie.core.state import Stateful, keys
from reverie.core.transition import Transition


class RewardScale(Stateful):
    """Follows G ← γ G + r in each environment: its variance, and its largest size."""

    stored_keys = keys("returns", "count", "mean", "squares", "peak")

    def __init__(self, config: SACConfig, envs: int) -> None:
        self.kind = config.reward_scaling
        self.gamma = config.gamma
        self.returns = np.zeros(envs)
        self.count = 0
        self.mean = 0.0
        self.squares = 0.0  # the summed squared distances from the mean
        self.peak = 0.0

    @property
    def divisor(self) -> float:
        """It is 1 while every return has been the same, as then there is nothing to go by."""
        spread = math.sqrt(self.squares / max(self.count, 1))
        return {"none": 0.0, "std": spread, "peak": max(spread, self.peak / SUPPORT_END)}[self.kind] or 1.0

    def add_step(self, transition: Transition, rewards: np.ndarray) -> None:
        """One step of every environment."""
        is_step = slice(None) if transition.idle is None else ~transition.idle
        self.returns[is_step] = self.gamma * self.returns[is_step] + rewards[is_step]
        self._count(self.returns[is_step])
        if transition.any_ended:
            self.returns[transition.terminated] = 0
            # Values bootstrap through a time limit, so the peak that is to bound them must build up through it too.
            if self.kind == "std":
                self.returns[transition.truncated] = 0

    def add_episode(self, episode: Demonstration) -> None:
        """A whole episode, such as a demonstration."""
        returns = np.zeros(len(episode.rewards) + 1)
        for t, reward in enumerate(episode.rewards):
            returns[t + 1] = self.gamma * returns[t] + reward
        self._count(returns[1:])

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

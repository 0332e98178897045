"""The units that the flow and its critics work in."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from reverie.agents.components.component import Component, Step
from reverie.core.demonstration import Demonstration
from reverie.core.observations import VECTOR
from reverie.core.state import keys

if TYPE_CHECKING:
    from reverie.agents.flow.algorithm import Flow

_LEAST_ACTION_SPREAD = 1e-3  # in own actions
_LEAST_VARIANCE = 1e-3  # of standardised vectors. A direction with less is mostly jitter


class Scales(Component):
    """Fits a new policy to the demonstrations' chunks and vectors, and follows the largest return.

    It must come after the agent's `replay`, which fits the normaliser.
    """

    stored_keys = keys("returns", "peak", "demos_have_rewards", "is_corrected")

    def __init__(self, agent: "Flow") -> None:
        super().__init__(agent)
        self.returns = np.zeros(agent.setup.num_envs)  # G ← γ G + r
        self.peak = float(agent.policy.return_unit) if agent.setup.parent else 0.0
        self.demos_have_rewards = False
        self.is_corrected = False  # an operator has taken over at least once

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """Rewards that are all zero count as missing."""
        gamma = self.agent.config.gamma
        for rewards in (episode.rewards for episode in episodes if episode.rewards.any()):
            self.demos_have_rewards = True
            returns = itertools.accumulate(rewards.tolist(), lambda total, reward: gamma * total + reward)
            self.peak = max(self.peak, *map(abs, returns))
        if not self.agent.setup.inherits:
            self._fit_chunks(episodes)
            self._fit_whitening(episodes)

    def _fit_chunks(self, episodes: Sequence[Demonstration]) -> None:
        policy, replay = self.agent.policy, self.agent.replay
        moments = []
        for episode in episodes:  # one at a time, as chunks take many times the actions' memory
            chunks = replay.chunks_of(episode).astype(np.float64)
            moments.append([chunks.mean((0, 1)), np.square(chunks).mean((0, 1))])
        mean, square = np.average(moments, 0, [len(episode.actions) for episode in episodes])
        policy.centre.copy_(torch.from_numpy(mean))
        policy.spread.copy_(torch.from_numpy(np.sqrt((square - mean**2).clip(min=_LEAST_ACTION_SPREAD**2))))

    def _fit_whitening(self, episodes: Sequence[Demonstration]) -> None:
        """Each direction gets a spread of 1, but one that the data hardly uses is left as it is."""
        policy = self.agent.policy
        if not len(policy.whitening):
            return
        products, count = np.zeros(policy.whitening.shape), 0
        for frames in (episode.observations[VECTOR] for episode in episodes):
            stacks = (np.arange(len(frames))[:, None] - np.arange(policy.frame_stack)[::-1]).clip(min=0)
            rows = policy.normalizer(torch.as_tensor(frames[stacks], device=policy.device).flatten(1)).cpu().double()
            products, count = products + (rows.T @ rows).numpy(), count + len(rows)
        variances, directions = np.linalg.eigh(products / count)
        gains = (np.sqrt(variances.clip(min=0)) + _LEAST_VARIANCE) / (variances + _LEAST_VARIANCE)
        policy.whitening.copy_(torch.from_numpy((directions * gains) @ directions.T))

    def store(self, step: Step) -> None:
        """Values bootstrap through a time limit, so the return builds up through it too."""
        transition = step.transition
        self.is_corrected |= bool(transition.corrected) and self.agent.setup.ranks.size == 1
        rewards = step.reward if transition.idle is None else step.reward * ~transition.idle
        self.returns = self.agent.config.gamma * self.returns + rewards
        self.peak = max(self.peak, float(np.abs(self.returns).max()))
        if transition.any_ended:
            self.returns[transition.terminated] = 0

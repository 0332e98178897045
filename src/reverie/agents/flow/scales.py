"""The units that the flow and its critics work in."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from reverie.agents.components.batch import Batch
from reverie.agents.components.command_limits import needs_cloning
from reverie.agents.components.component import Component, Step
from reverie.core.arrays import to_host
from reverie.core.demonstration import Demonstration
from reverie.core.observations import VECTOR
from reverie.core.state import keys

if TYPE_CHECKING:
    from reverie.agents.flow.algorithm import Flow

OUT_OF_REACH = 100  # a standardised action that the flow could never learn, as for a joint that has not moved so far
_WITHIN_REACH = 5
_LEAST_ACTION_SPREAD = 1e-3  # in own actions
_ERROR_FOR_FULL_JITTER = 0.2  # people's chunks leave more than this unexplained, and a script's far less
_ERROR_RATE = 0.01
_LEAST_VARIANCE = 1e-3  # of standardised vectors. A direction with less is mostly jitter


class Scales(Component):
    """Fits a new policy to the demonstrations' chunks and vectors, and follows the largest return and the loss.

    It must come after the agent's `replay`, which fits the normaliser.
    """

    stored_keys = keys("returns", "peak", "demos_have_rewards", "is_corrected", "error")

    def __init__(self, agent: "Flow") -> None:
        super().__init__(agent)
        self.returns = np.zeros(agent.setup.num_envs)  # G ← γ G + r
        self.peak = float(agent.policy.return_unit) if agent.setup.parent else 0.0
        self.demos_have_rewards = False
        self.is_corrected = False  # an operator has taken over at least once
        # The flow's recent loss. An inherited flow's is unknown until its first step.
        self.error: float | None = None if agent.setup.inherits else 1.0

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """Rewards that are all zero count as missing."""
        gamma = self.agent.config.gamma
        for rewards in (episode.rewards for episode in episodes if episode.rewards.any()):
            self.demos_have_rewards = True
            returns = itertools.accumulate(rewards.tolist(), lambda total, reward: gamma * total + reward)
            self.peak = max(self.peak, *map(abs, returns))
        mean, square = self._moments(episodes)
        if self.agent.setup.inherits:
            self._fit_chunks(mean, square, self._outgrown(mean, square))
        else:
            self._fit_chunks(mean, square, np.ones(len(mean), bool))
            self._fit_whitening(episodes)

    def _moments(self, episodes: Sequence[Demonstration]) -> np.ndarray:
        """Each action's mean over the chunks, and that of its square."""
        moments = []
        for episode in episodes:  # one at a time, as chunks take many times the actions' memory
            chunks = self.agent.replay.chunks_of(episode).astype(np.float64)
            moments.append([chunks.mean((0, 1)), np.square(chunks).mean((0, 1))])
        return np.average(moments, 0, [len(episode.actions) for episode in episodes])

    def _outgrown(self, mean: np.ndarray, square: np.ndarray) -> np.ndarray:
        """The actions whose inherited scale is to be replaced. That changes its plans, so it must then clone again."""
        centre, spread = (to_host(each) for each in (self.agent.policy.centre, self.agent.policy.spread))
        distance = np.sqrt((square - mean**2).clip(min=0) + (mean - centre) ** 2) / spread
        if self.agent.config.pretrain_updates:
            return distance > _WITHIN_REACH
        if distance.max() > OUT_OF_REACH:
            raise needs_cloning("pretrain_updates")
        return np.zeros(len(mean), bool)

    def _fit_chunks(self, mean: np.ndarray, square: np.ndarray, is_fitted: np.ndarray) -> None:
        policy, spread = self.agent.policy, np.sqrt((square - mean**2).clip(min=_LEAST_ACTION_SPREAD**2))
        for buffer, fitted in ((policy.centre, mean), (policy.spread, spread)):
            buffer.copy_(torch.from_numpy(np.where(is_fitted, fitted, to_host(buffer))))

    def make_room_for(self, correction: Demonstration) -> bool:
        """Only an action whose plans are next to still, beside the correction, gets a wider spread."""
        policy = self.agent.policy
        chunks = torch.as_tensor(self.agent.replay.chunks_of(correction)).to(policy.centre)
        distance = policy.standardised(chunks).abs().amax((0, 1))
        is_far = distance > OUT_OF_REACH
        policy.spread.mul_(torch.where(is_far, distance / _WITHIN_REACH, 1))
        return bool(is_far.any())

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

    def follow_batch(self, rows: Batch) -> None:
        """Before an update. The ranks come to agree on corrections, as they must take the same steps."""
        self.is_corrected = self.agent.setup.mean_of(self.is_corrected) > 0
        if self.agent.config.hindsight:  # its goals may pay what no real step has
            self.peak = max(self.peak, float(rows.returns.abs().max()))

    def follow_error(self, loss: float) -> None:
        """After a step of the flow on demonstrations."""
        loss = min(loss, 1.0)
        self.error = loss if self.error is None else self.error + _ERROR_RATE * (loss - self.error)

    @property
    def jitter(self) -> float:
        """It fades where the observation settles the chunk, as noise would blur how precisely it does."""
        return self.agent.config.jitter * min((self.error or 0.0) / _ERROR_FOR_FULL_JITTER, 1.0)

    def store(self, step: Step) -> None:
        """Values bootstrap through a time limit, so the return builds up through it too."""
        transition = step.transition
        self.is_corrected |= bool(transition.corrected)
        rewards = step.reward if transition.idle is None else step.reward * ~transition.idle
        self.returns = self.agent.config.gamma * self.returns + rewards
        self.peak = max(self.peak, float(np.abs(self.returns).max()))
        if transition.any_ended:
            self.returns[transition.terminated] = 0

"""From a full rollout to advantages and the critic's targets, with every kind of scaling."""

from typing import NamedTuple

import numpy as np
import torch

from reverie.agents.ppo.config import PPOConfig
from reverie.core.arrays import to_host
from reverie.core.state import Stateful, keys
from reverie.distributed.ranks import ALONE, Ranks
from reverie.maths.returns import explained_variance, gae, linear_scan
from reverie.memory.rollout import Rollout
from reverie.nn.normalizers import RunningMoments, ValueScale

REWARD_CLIP = 10.0
INHERITED_ROLLOUTS = 10


class Targets(NamedTuple):
    """Flat float32 arrays in the units of the critic's output, and diagnostics in units of return."""

    advantages: np.ndarray
    values: np.ndarray
    targets: np.ndarray
    diagnostics: dict[str, float]


class TargetMaker(Stateful):
    """Sums are taken in float64 and in units of return, so any size of reward is safe."""

    stored_keys = keys("discounted_return", "return_moments", "target_moments")

    def __init__(self, config: PPOConfig, num_envs: int, ranks: Ranks = ALONE) -> None:
        self.config = config
        self.ranks = ranks
        self.discounted_return = np.zeros(num_envs)
        self.return_moments = RunningMoments()
        self.target_moments = RunningMoments()

    def start_at(self, scale: ValueScale, rollout_size: int) -> None:
        """Keeps to an inherited critic's units at first, as if some rollouts had already shown them."""
        for moments in (self.return_moments, self.target_moments) if float(scale.unit) else ():
            moments.count.fill_(INHERITED_ROLLOUTS * rollout_size)
            moments.mean.copy_(scale.offset)
            moments.variance.copy_(scale.unit.square())

    def make(self, rollout: Rollout, scale: ValueScale, counted: np.ndarray | slice = slice(None)) -> Targets:
        """Also moves `scale` to the units in which the critic is about to be trained.

        `counted` are the rows that make the statistics, with stand-ins for those that are idle.
        """
        config, offset, unit = self.config, float(scale.offset), float(scale.unit)
        values = offset + unit * to_host(rollout.values).astype(np.float64)
        next_values = offset + unit * rollout.next_values().astype(np.float64)
        rewards = rollout.rewards
        if config.normalize_rewards:
            # Dividing the rewards by a number is the same as measuring values in units of it.
            unit = self._return_std(rewards, rollout.terminated | rollout.truncated, counted)
            rewards = rewards.clip(-REWARD_CLIP * unit, REWARD_CLIP * unit)
        advantages = gae(
            rewards,
            values,
            next_values,
            rollout.terminated,
            rollout.truncated,
            gamma=config.gamma,
            gae_lambda=config.gae_lambda,
        ).reshape(-1)
        advantages = np.where(rollout.idle.reshape(-1), 0, advantages)
        values = values.reshape(-1)
        targets = values + advantages
        if config.normalize_values:
            self.target_moments.update(torch.from_numpy(targets[counted]), self.ranks.stack)
            offset, unit = float(self.target_moments.mean), self.target_moments.floored_std()
        scale.offset.fill_(offset)
        scale.unit.fill_(unit)

        scaled = advantages / unit
        if config.normalize_advantage and config.advantage_scope == "rollout" and len(scaled) > 1:
            everyone = torch.cat(self.ranks.stack(torch.from_numpy(scaled[counted]))).numpy()
            scaled = (scaled - everyone.mean()) / (everyone.std(ddof=1) + 1e-8)
        return Targets(
            advantages=scaled.astype(np.float32),
            values=((values - offset) / unit).astype(np.float32),
            targets=((targets - offset) / unit).astype(np.float32),
            diagnostics={
                "value_error": float(advantages[counted].mean()),  # E(G - V)
                "explained_variance": explained_variance(values[counted], targets[counted]),
                "predicted_value": float(values[counted].mean()),
                "target_value": float(targets[counted].mean()),
            },
        )

    def _return_std(self, rewards: np.ndarray, ended: np.ndarray, counted: np.ndarray | slice) -> float:
        decay = np.full(rewards.shape, self.config.gamma)
        decay[1:][ended[:-1]] = 0
        returns = linear_scan(rewards, decay, self.discounted_return)
        self.discounted_return[:] = np.where(ended[-1], 0, returns[-1])
        self.return_moments.update(torch.from_numpy(returns.reshape(-1)[counted]), self.ranks.stack)
        return self.return_moments.floored_std()

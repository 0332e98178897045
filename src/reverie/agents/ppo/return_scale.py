"""The units in which PPO's critic learns, with every kind of scaling."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from reverie.agents.components.component import Component
from reverie.agents.components.rollout import Steps
from reverie.core.observations import Observations
from reverie.core.state import keys
from reverie.maths.returns import explained_variance, linear_scan
from reverie.nn.normalizers import RunningMoments

if TYPE_CHECKING:
    from reverie.agents.ppo.algorithm import PPO

REWARD_CLIP = 10.0
INHERITED_ROLLOUTS = 10


class ReturnScale(Component):
    """Moves the policy's `value_scale`. Sums are in float64 and in units of return, so any size of reward is safe."""

    stored_keys = keys("discounted_return", "return_moments", "target_moments")

    def __init__(self, agent: "PPO") -> None:
        super().__init__(agent)
        self.discounted_return = np.zeros(agent.setup.num_envs)
        self.return_moments = RunningMoments()
        self.target_moments = RunningMoments()
        scale = agent.policy.value_scale
        if agent.setup.parent and agent.setup.keeps_critic and float(scale.unit):
            # It keeps to the inherited units at first, as if some rollouts had already shown them.
            for moments in (self.return_moments, self.target_moments):
                moments.count.fill_(INHERITED_ROLLOUTS * agent.rollout.size)
                moments.mean.copy_(scale.offset)
                moments.variance.copy_(scale.unit.square())

    def abandon(self, env: int, observations: Observations) -> None:
        """Within a rollout, its truncation says the same."""
        if not self.agent.rollout.filled:
            self.discounted_return[env] = 0

    def as_returns(self, outputs: np.ndarray) -> np.ndarray:
        """The critic's outputs, in units of return."""
        scale = self.agent.policy.value_scale
        return float(scale.offset) + float(scale.unit) * outputs.astype(np.float64)

    def fit_to_rewards(self, steps: Steps) -> np.ndarray:
        """The rewards to learn from. Dividing them by a number is the same as measuring values in units of it."""
        agent = self.agent
        if not agent.config.normalize_rewards:
            return steps.reward
        ended = steps.terminated | steps.truncated
        decay = np.full(ended.shape, agent.config.gamma)
        decay[1:][ended[:-1]] = 0
        returns = linear_scan(steps.reward, decay, self.discounted_return)
        self.discounted_return[:] = np.where(ended[-1], 0, returns[-1])
        self.return_moments.update(torch.from_numpy(agent.rollout.real(returns)), agent.setup.ranks.stack)
        unit = self.return_moments.floored_std()
        agent.policy.value_scale.unit.fill_(unit)
        return steps.reward.clip(-REWARD_CLIP * unit, REWARD_CLIP * unit)

    def in_critics_units(self, advantage: np.ndarray, value: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The advantage, the target and the old value, in the units in which the critic is about to be trained."""
        agent, config = self.agent, self.agent.config
        scale, real, share = agent.policy.value_scale, agent.rollout.real, agent.setup.ranks.stack
        target = value + advantage
        if config.normalize_values:
            self.target_moments.update(torch.from_numpy(real(target)), share)
            scale.offset.copy_(self.target_moments.mean)
            scale.unit.fill_(self.target_moments.floored_std())
        offset, unit = float(scale.offset), float(scale.unit)
        scaled = advantage / unit
        if config.normalize_advantage and config.advantage_scope == "rollout" and scaled.size > 1:
            everyone = torch.cat(share(torch.from_numpy(real(scaled)))).numpy()
            scaled = (scaled - everyone.mean()) / (everyone.std(ddof=1) + 1e-8)
        agent.metrics.add(
            {
                "value_error": real(advantage).mean(),  # E(G - V)
                "explained_variance": explained_variance(real(value), real(target)),
                "predicted_value": real(value).mean(),
                "target_value": real(target).mean(),
            }
        )
        return scaled, (target - offset) / unit, (value - offset) / unit

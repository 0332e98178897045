"""PPO-Lagrangian: Ray et al. (2019), "Benchmarking Safe Exploration in Deep Reinforcement Learning".

It maximises the return while an episode's summed `info["cost"]` stays under `cost_limit`. The multiplier has a
proportional part too, which damps its swings (Stooke et al., 2020, arXiv:2007.03964).

reverie train examples/ppo_lagrangian.py:Lagrangian ENV --cost-limit 25 --log-info cost
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from reverie.extend import (
    MLP,
    PPO,
    ActionLayout,
    Noise,
    ObservationLayout,
    PPOBatch,
    Setup,
    Steps,
    gae,
    make_encoder,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class LagrangianConfig(PPO.config_class):
    """PPO with a limit on each episode's cost."""

    cost_limit: float = setting(25.0, "The mean cost that an episode may have.", low=0, can_change=True)
    multiplier_rate: float = setting(0.2, "How far an update moves the multiplier, for a cost twice the limit.", low=0)
    multiplier_gain: float = setting(0.5, "What such a cost adds to the multiplier while it lasts.", low=0)


class WithCostCritic(PPO.policy_class):
    critic_parts = (*PPO.policy_class.critic_parts, "cost_critic")

    def __init__(self, config: LagrangianConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        encoder = make_encoder(config, observations, crop=config.crop_size, features=config.image_features)
        hidden = MLP(encoder.size, config.hidden_sizes, config.activation)
        self.cost_critic = nn.Sequential(encoder, hidden, nn.Linear(hidden.size, 1), nn.Flatten(0))


class Lagrangian(PPO):
    config_class = LagrangianConfig
    policy_class = WithCostCritic
    info_keys = ("cost",)

    def __init__(self, config: LagrangianConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.rollout.values.append("cost_value")
        self.open_costs = np.zeros(setup.num_envs)
        self.episode_cost = 0.0
        self.integral = 0.0

    def choose(self, observation: dict[str, Tensor], noise: Noise) -> tuple[Tensor, dict[str, Tensor]]:
        action, notes = super().choose(observation, noise)
        return action, notes | {"cost_value": self.policy.cost_critic(self.policy.prepare(observation))}

    def estimate(self, steps: Steps) -> None:
        """The actor follows the reward's advantage, less the multiplier times the cost's."""
        super().estimate(steps)
        config, endings = self.config, (steps.terminated, steps.truncated)
        values = (steps.cost_value, steps.next_cost_value)
        cost_advantage = gae(steps.cost, *values, *endings, gamma=config.gamma, gae_lambda=config.gae_lambda)
        steps.cost_target = steps.cost_value + cost_advantage
        multiplier = self.move_multiplier(steps)
        gain, cost = (each / (self.rollout.real(each).std() + 1e-8) for each in (steps.advantage, cost_advantage))
        steps.advantage = (gain - multiplier * cost) / (1 + multiplier)

    def move_multiplier(self, steps: Steps) -> float:
        config, finished = self.config, []
        for cost, ended in zip(steps.cost, steps.terminated | steps.truncated, strict=True):
            self.open_costs += cost
            finished += self.open_costs[ended].tolist()
            self.open_costs[ended] = 0
        self.episode_cost = self.setup.mean_of(np.mean(finished) if finished else self.episode_cost)
        excess = min((self.episode_cost - config.cost_limit) / max(config.cost_limit, 1), 5)
        self.integral = max(self.integral + config.multiplier_rate * excess, 0)
        multiplier = max(self.integral + config.multiplier_gain * excess, 0)
        self.metrics.add({"episode_cost": self.episode_cost, "multiplier": multiplier})
        return multiplier

    def loss(self, batch: PPOBatch) -> dict[str, Tensor]:
        error = nn.functional.huber_loss(self.policy.cost_critic(batch.observation), batch.cost_target)
        return super().loss(batch) | {"cost": self.config.vf_coef * error}

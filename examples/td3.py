"""Twin delayed DDPG: Fujimoto et al. (2018), arXiv:1802.09477, Algorithm 1.

reverie train examples/td3.py:TD3 Pendulum-v1
reverie offline examples/td3.py:TD3 --demos PATH     # as TD3+BC: Fujimoto and Gu (2021), arXiv:2106.06860
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from reverie import extend
from reverie.extend import MLP, ActionLayout, Batch, Noise, ObservationLayout, Setup, polyak_update, setting


@dataclass(frozen=True, kw_only=True)
class TD3Config(extend.TransitionConfig):
    """TD3: off-policy, for continuous actions."""

    network_fields = ("hidden_sizes",)
    hidden_sizes: tuple[int, ...] = setting((128, 128), "Of the actor and of each critic.", low=1)
    tau: float = setting(0.005, "How far the targets move at each step of the actor.", above=0, high=1)
    noise_std: float = setting(0.1, "Of exploration; 1 is half an action's range.", low=0, can_change=True)
    target_noise: float = setting(0.2, "Smooths the target's action. It is clipped to ±0.5.", low=0)
    policy_delay: int = setting(2, "Steps of the critics for each of the actor.", low=1)


class TD3Policy(extend.NormalisingPolicy):
    critic_parts = ("critics",)

    def __init__(self, config: TD3Config, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        actions.require_continuous("TD3")
        self.encoder = extend.make_encoder(config, observations, features=64)
        inputs, sizes = self.encoder.size, config.hidden_sizes
        self.actor = nn.Sequential(MLP(inputs, sizes, "relu"), nn.Linear(sizes[-1], actions.size), nn.Tanh())
        critics = [nn.Sequential(MLP(inputs + actions.size, sizes, "relu"), nn.Linear(sizes[-1], 1)) for _ in range(2)]
        self.critics = nn.ModuleList(critics)

    def features(self, observation: dict[str, Tensor]) -> Tensor:
        return self.encoder(self.prepare(observation))

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        return self.actor(self.features(observation))


class TD3(extend.Algorithm):
    config_class = TD3Config
    policy_class = TD3Policy
    policy: TD3Policy
    defaults: ClassVar = {"num_envs": 1, "n_steps": 1, "train_freq": 1, "batch_size": 256, "learning_rate": 1e-3}

    def __init__(self, config: TD3Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.replay = extend.Replay(self)
        self.target_actor = self.frozen_copy(self.policy.actor)
        self.target_critics = self.frozen_copy(self.policy.critics)
        self.optimiser = torch.optim.Adam(self.policy.parameters(), config.learning_rate)

    def choose(self, observation: dict[str, Tensor], noise: Noise) -> Tensor:
        spread = self.config.noise_std * self.policy.commands.noise_scale()
        return (self.policy(observation) + spread * noise.for_actions()).clamp(-1, 1)

    def learn(self) -> None:
        with_actor = (self.updates + 1) % self.config.policy_delay == 0
        self.traced(self.gradient_step, self.replay.sample(), with_actor, not self.steps)

    def gradient_step(self, batch: Batch, with_actor: bool, is_offline: bool) -> None:
        policy, config = self.policy, self.config
        with torch.no_grad():
            ahead = policy.features(batch.next_observation)
            smoothing = (config.target_noise * torch.randn_like(batch.action)).clamp(-0.5, 0.5)
            ahead = torch.cat([ahead, (self.target_actor(ahead) + smoothing).clamp(-1, 1)], 1)
            target = batch.returns + batch.discounts * torch.minimum(*(q(ahead)[:, 0] for q in self.target_critics))
        features = policy.features(batch.observation)
        first, second = (q(torch.cat([features, batch.action], 1))[:, 0] - target for q in policy.critics)
        self.minimise({"critics": first.square().mean() + second.square().mean()}, batch)
        if with_actor:
            action = policy.actor(features.detach())
            value = policy.critics[0](torch.cat([features.detach(), action], 1))
            terms = {"actor": -value.mean()}
            if is_offline:  # no step can check its values, so it keeps near the demonstrations
                terms["cloning"] = value.detach().abs().mean() / 2.5 * (action - batch.action).square().mean()
            self.minimise(terms, batch, without=list(policy.critics.parameters()))
            polyak_update(self.target_actor, policy.actor, config.tau)
            polyak_update(self.target_critics, policy.critics, config.tau)

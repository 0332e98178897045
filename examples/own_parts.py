"""An encoder and an agent of one's own.

reverie train ppo CartPole-v1 --plugin examples/own_parts.py --encoder waves
reverie train reinforce CartPole-v1 --plugin examples/own_parts.py
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from reverie.extend import Agent, Config, PolicyModule, Setup, Transition, register_agent, register_encoder, setting


class Waves(nn.Module):
    """The vector, and learned Fourier features of it."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.phases = nn.Linear(shapes["vector"][0], 16)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return torch.cat([inputs["vector"], self.phases(inputs["vector"]).sin()], 1)


@dataclass(frozen=True, kw_only=True)
class ReinforceConfig(Config):
    """REINFORCE with an eligibility trace, for a vector and one discrete choice."""

    learning_rate: float = setting(0.01, "Step size.", above=0)


class LinearPolicy(PolicyModule):
    def __init__(self, *facts: object) -> None:
        super().__init__(*facts)
        self.weights = nn.Parameter(
            torch.zeros(self.observation_layout.vector_size, self.action_layout.choices[0]), requires_grad=False
        )

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return (observations["vector"] @ self.weights).argmax(1, keepdim=True).float()


class Reinforce(Agent):
    """Every attribute is checkpointed, so a killed run resumes exactly."""

    def __init__(self, config: ReinforceConfig, setup: Setup) -> None:
        self.config, self.setup = config, setup
        self.policy = LinearPolicy(config, setup.observations, setup.actions)
        self.generator = setup.generator("reinforce")
        self.traces = np.zeros((setup.num_envs, *self.policy.weights.shape))
        self.gradient = np.zeros(self.policy.weights.shape)

    def act(self, observations: dict[str, np.ndarray]) -> np.ndarray:
        logits = torch.from_numpy(observations["vector"]) @ self.policy.weights
        chosen = (logits.numpy() + self.generator.gumbel(size=logits.shape)).argmax(1)
        surprise = np.eye(logits.shape[1])[chosen] - logits.softmax(1).numpy()
        self.traces = 0.98 * self.traces + observations["vector"][:, :, None] * surprise[:, None]
        return chosen[:, None].astype(np.float32)

    def observe(self, transition: Transition) -> None:
        self.gradient = np.tensordot(transition.reward, self.traces, 1) / len(self.traces)
        self.traces[transition.terminated | transition.truncated] = 0

    def update(self) -> None:
        self.policy.weights += self.config.learning_rate * torch.from_numpy(self.gradient)
        self.updates += 1

    def abandon(self, env: int, observations: dict[str, np.ndarray]) -> None:
        self.traces[env] = 0


register_encoder("waves", Waves)
register_agent("reinforce", ReinforceConfig, Reinforce, LinearPolicy, {"steps": 50_000})

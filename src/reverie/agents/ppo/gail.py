"""Generative adversarial imitation (Ho and Ermon, 2016, arXiv:1606.03476), as a model of the reward."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from reverie.agents.ppo.config import PPOConfig
from reverie.agents.protocol import MetricMeans, Setup
from reverie.core.errors import diverged
from reverie.core.observations import VECTOR, Observations
from reverie.core.seeds import derive_seed
from reverie.core.state import Stateful
from reverie.memory.demonstrations import DemonstratedSteps
from reverie.nn.encoders import Encoder, Tensors, scale_image, to_tensors
from reverie.nn.flat import FlatAdam
from reverie.nn.layers import MLP, ActionFeatures, initialise_orthogonally, seeded_torch
from reverie.nn.normalizers import ObservationNormalizer

_ROWS_AT_ONCE = 1024
REWARDS: dict[str, Callable[[Tensor], Tensor]] = {
    "vanilla": softplus,
    "logit": lambda logit: logit,
    "negative": lambda logit: -softplus(-logit),
}


class DiscriminatorLosses(NamedTuple):
    gail_policy_loss: Tensor
    gail_expert_loss: Tensor
    gail_entropy: Tensor
    gail_penalty: Tensor
    gail_policy_score: Tensor
    gail_expert_score: Tensor


GAIL_METRICS = (*DiscriminatorLosses._fields, "gail_reward")


def discriminator_losses(
    logit_of: Callable[[Tensors], Tensor], own: Tensors, expert: Tensors, mix: Tensor
) -> DiscriminatorLosses:
    """D = sigmoid(d), and the expert's label is 1. The penalty is E (‖∇d‖ - 1)² over all inputs together,
    at rows that are `mix` of the way from the policy's to the expert's (Gulrajani et al., arXiv:1704.00028).
    """
    logits = logit_of({key: torch.cat([own[key], expert[key]]) for key in own})
    own_logit, expert_logit = logits.chunk(2)
    between = {
        key: own[key].lerp(expert[key], mix.reshape(-1, *[1] * (own[key].ndim - 1))).requires_grad_() for key in own
    }
    slopes = torch.autograd.grad(logit_of(between).sum(), list(between.values()), create_graph=True)
    steepness = torch.linalg.vector_norm(torch.cat([slope.flatten(1) for slope in slopes], 1), dim=1)
    return DiscriminatorLosses(
        softplus(own_logit).mean(),
        softplus(-expert_logit).mean(),
        (softplus(logits) - logits.sigmoid() * logits).mean(),
        (steepness - 1).square().mean(),
        own_logit.sigmoid().mean(),
        expert_logit.sigmoid().mean(),
    )


class Discriminator(nn.Module):
    """Its normaliser is fitted once, to the demonstrations, so that its inputs do not drift as the policy does."""

    def __init__(self, config: PPOConfig, setup: Setup) -> None:
        super().__init__()
        self.layout, self.sees_actions = setup.observations, config.gail_actions
        self.normalizer = ObservationNormalizer(self.layout.vector_size * config.frame_stack, enabled=True)
        self.encoder = Encoder(
            self.layout, "auto", stack=config.frame_stack, features=config.image_features, scaled=False
        )
        self.action_features = ActionFeatures(setup.actions)
        self.mlp = MLP(
            self.encoder.size + self.action_features.size * self.sees_actions, config.gail_hidden_sizes, "tanh"
        )
        self.head = nn.Linear(self.mlp.size, 1)
        initialise_orthogonally(self, 1.0)

    def prepare(self, observations: Observations, actions: np.ndarray) -> Tensors:
        raw = to_tensors(observations | {"actions": actions}, self.head.weight.device)
        inputs = {image.key: scale_image(image, raw[image.key]) for image in self.layout.images}
        if VECTOR in raw:
            inputs[VECTOR] = self.normalizer(raw[VECTOR])
        return inputs | ({"actions": self.action_features(raw["actions"])} if self.sees_actions else {})

    def forward(self, inputs: Tensors) -> Tensor:
        features = [*self.encoder.parts(inputs), *([inputs["actions"]] if self.sees_actions else [])]
        return self.head(self.mlp(torch.cat(features, 1)))[:, 0]


class GAIL(Stateful):
    transient = ("demos",)

    def __init__(self, config: PPOConfig, setup: Setup, demos: DemonstratedSteps) -> None:
        self.config, self.demos = config, demos
        with seeded_torch(derive_seed(setup.seed, "gail")):
            self.discriminator = Discriminator(config, setup).to(setup.device)
        self.optimiser = FlatAdam([self.discriminator.parameters()], eps=1e-8, ranks=setup.ranks)
        self.generator = setup.generator("gail")
        self.metrics = MetricMeans(GAIL_METRICS)

    def fit_normaliser(self) -> None:
        if VECTOR in self.demos.arrays:
            vectors = torch.from_numpy(self.demos.arrays[VECTOR][self.demos.rows])
            self.discriminator.normalizer.update(vectors.repeat(1, self.config.frame_stack))

    def _inputs(self, observations: Observations, actions: np.ndarray, rows: np.ndarray | slice) -> Tensors:
        return self.discriminator.prepare({key: array[rows] for key, array in observations.items()}, actions[rows])

    def score_and_learn(self, observations: Observations, actions: np.ndarray, rate_factor: float) -> np.ndarray:
        """A rollout's rewards, from the discriminator as it was before it learned from these rows."""
        config, network, generator = self.config, self.discriminator, self.generator
        with torch.no_grad():
            spans = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(actions), _ROWS_AT_ONCE))
            logits = torch.cat([network(self._inputs(observations, actions, span)) for span in spans])
        rewards, size, stats = REWARDS[config.gail_reward](logits).cpu().numpy(), config.gail_batch_size, []
        for _ in range(config.gail_updates or math.ceil(len(actions) / size / 4)):
            own = self._inputs(observations, actions, generator.integers(len(actions), size=size))
            expert = network.prepare(*self.demos.take(generator.choice(self.demos.rows, size)))
            losses = discriminator_losses(
                network, own, expert, torch.from_numpy(generator.random(size, np.float32)).to(logits)
            )
            loss = losses.gail_policy_loss + losses.gail_expert_loss - config.gail_entropy * losses.gail_entropy
            self.optimiser.descend(
                loss + config.gail_penalty * losses.gail_penalty, 0, config.gail_learning_rate * rate_factor
            )
            stats.append(torch.stack(losses).detach())
        means = np.append(torch.stack(stats).mean(0).cpu().numpy(), rewards.mean())
        if not np.isfinite(means).all():
            raise diverged("the discriminator's loss")
        self.metrics.add(means)
        return rewards

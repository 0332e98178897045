"""Generative adversarial imitation (Ho and Ermon, 2016, arXiv:1606.03476), as a model of the reward."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from reverie.agents.components.descent import Descent
from reverie.agents.components.kept_optimiser import KeptOptimiser
from reverie.agents.components.metrics import MetricMeans
from reverie.agents.components.rewards import RewardModel, RolloutSteps
from reverie.agents.ppo.config import PPOConfig
from reverie.agents.setup import Setup
from reverie.compiler.inputs import prefixed, scalars, under
from reverie.core.errors import diverged
from reverie.core.generators import seeded_globals
from reverie.core.observations import VECTOR
from reverie.core.seeds import derive_seed
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.maths.schedules import schedule_factor
from reverie.memory.demonstrations import DemonstratedSteps
from reverie.nn.encoders import Encoder, Tensors
from reverie.nn.layers import MLP, ActionFeatures, initialise_orthogonally
from reverie.nn.normalizers import ObservationNormalizer
from reverie.nn.optimisers import AdamW
from reverie.nn.pixels import scale_image

_ROWS_AT_ONCE = 1024
REWARDS: dict[str, Callable[[Tensor], Tensor]] = {
    "vanilla": softplus,
    "logit": lambda logit: logit,
    "negative": lambda logit: -softplus(-logit),
}


class DiscriminatorLosses(NamedTuple):
    """The terms of the discriminator's loss, and its mean verdict on each side."""

    gail_policy_loss: Tensor
    gail_expert_loss: Tensor
    gail_entropy: Tensor
    gail_penalty: Tensor
    gail_policy_score: Tensor
    gail_expert_score: Tensor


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
        self.layout = setup.observations
        self.sees_actions = config.gail_actions
        self.normalizer = ObservationNormalizer(
            self.layout.vector_size * config.frame_stack, enabled=True, least_spread=config.least_spread
        )
        self.encoder = Encoder(
            self.layout, "auto", stack=config.frame_stack, features=config.image_features, scaled=False
        )
        self.action_features = ActionFeatures(setup.actions)
        self.mlp = MLP(
            self.encoder.size + self.action_features.size * self.sees_actions, config.gail_hidden_sizes, "tanh"
        )
        self.head = nn.Linear(self.mlp.size, 1)
        initialise_orthogonally(self, 1.0)

    def prepare(self, raw: Tensors) -> Tensors:
        """Scales the observations, and turns the `actions` among them into features."""
        inputs = {image.key: scale_image(image, raw[image.key]) for image in self.layout.images}
        if VECTOR in raw:
            inputs[VECTOR] = self.normalizer(raw[VECTOR])
        return inputs | ({"actions": self.action_features(raw["actions"])} if self.sees_actions else {})

    def forward(self, inputs: Tensors) -> Tensor:
        """The logit that a prepared row is the expert's."""
        features = [*self.encoder.parts(inputs), *([inputs["actions"]] if self.sees_actions else [])]
        return self.head(self.mlp(torch.cat(features, 1)))[:, 0]


class GAIL(RewardModel):
    """Mixes the environment's reward with a discriminator's, for looking like the demonstrations."""

    stored_keys = keys("discriminator", "generator", "metrics", optimiser="kept_optimiser")
    metric_names = (*DiscriminatorLosses._fields, "gail_reward")

    def __init__(self, config: PPOConfig, setup: Setup, demos: DemonstratedSteps) -> None:
        self.config = config
        self.demos = demos
        with seeded_globals(derive_seed(setup.seed, "gail")):
            self.discriminator = Discriminator(config, setup).to(setup.device)
        named = dict(self.discriminator.named_parameters())
        self.optimiser = AdamW(named.values(), config.gail_learning_rate)
        self.kept_optimiser = KeptOptimiser(self, "optimiser", named.copy)
        self.descend = Descent(self.optimiser, setup.ranks)
        self.generator = setup.generator("gail")
        self.metrics = MetricMeans()
        self.score = setup.function(self._score, "GAIL's reward")
        self.minimise = setup.function(self._step, "GAIL's update")

    def begin(self) -> None:
        """Fits the discriminator's normaliser."""
        if VECTOR in self.demos.arrays:
            vectors = torch.from_numpy(self.demos.arrays[VECTOR][self.demos.rows])
            self.discriminator.normalizer.update(vectors.repeat(1, self.config.frame_stack))

    @torch.no_grad()
    def _score(self, inputs: Tensors) -> Tensors:
        return {"rewards": REWARDS[self.config.gail_reward](self.discriminator(self.discriminator.prepare(inputs)))}

    def _step(self, inputs: Tensors) -> Tensors:
        config, network = self.config, self.discriminator
        own, expert = (network.prepare(under(side, inputs)) for side in ("own", "expert"))
        losses = discriminator_losses(network, own, expert, inputs["mix"])
        loss = losses.gail_policy_loss + losses.gail_expert_loss - config.gail_entropy * losses.gail_entropy
        self.descend(loss + config.gail_penalty * losses.gail_penalty, inputs["factor"])
        return losses._asdict()

    def rewards(self, transition: Transition, rewards: np.ndarray) -> np.ndarray:
        """The environment's share of the mix."""
        return self.config.gail_env_weight * rewards

    def rollout_rewards(self, steps: RolloutSteps, rewards: np.ndarray) -> np.ndarray:
        """Adds the share of the discriminator, as it was before it learned from these rows."""
        own = steps.observation | {"actions": steps.action}
        scores = np.empty(len(rewards), np.float32)
        for start in range(0, len(rewards), _ROWS_AT_ONCE):
            span = slice(start, start + _ROWS_AT_ONCE)
            scores[span] = self.score({key: array[span] for key, array in own.items()})["rewards"]
        self._learn(own, schedule_factor(self.config.lr_schedule, steps.progress))
        self.metrics.add({"gail_reward": scores.mean()})
        return rewards + (1 - self.config.gail_env_weight) * scores

    def _learn(self, own: dict[str, np.ndarray], rate_factor: float) -> None:
        config, generator = self.config, self.generator
        count, size = len(own["actions"]), config.gail_batch_size
        for _ in range(config.gail_updates or math.ceil(count / size / 4)):
            rows = generator.integers(count, size=size)
            observations, actions = self.demos.take(generator.choice(self.demos.rows, size))
            inputs = prefixed("own", {key: array[rows] for key, array in own.items()})
            inputs |= prefixed("expert", observations | {"actions": actions})
            inputs["mix"] = generator.random(size, np.float32)
            losses = self.minimise(inputs | scalars(factor=rate_factor))
            if not math.isfinite(sum(map(float, losses.values()))):
                raise diverged("the discriminator's loss")
            self.metrics.add(losses)

    def take_metrics(self) -> dict[str, float]:
        """The means since the last call."""
        return self.metrics.take()

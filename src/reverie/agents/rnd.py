"""Random network distillation (Burda et al., 2019, arXiv:1810.12894), as a reward model for any agent."""

import math

import numpy as np
import torch
from torch import nn

from reverie.agents.protocol import MetricMeans, Setup
from reverie.agents.rnd_config import RNDConfig
from reverie.core.errors import diverged
from reverie.core.observations import Observations
from reverie.core.seeds import derive_seed
from reverie.core.state import Stateful
from reverie.nn.encoders import Encoder, Tensors, to_tensors
from reverie.nn.flat import FlatAdam
from reverie.nn.layers import initialise_orthogonally, seeded_torch
from reverie.nn.normalizers import RunningMoments

INPUT_CLIP = 5.0
RND_METRICS = ("rnd_error", "rnd_bonus")


class RND(Stateful):
    """A predictor chases a frozen random network. Its error is large where it has not been trained."""

    transient = ("device", "ranks")

    def __init__(self, config: RNDConfig, setup: Setup) -> None:
        self.config, self.device, self.ranks = config, setup.device, setup.ranks
        with seeded_torch(derive_seed(setup.seed, "rnd")):
            self.target, self.predictor = self._network(setup).requires_grad_(False), self._network(setup)
        self.optimiser = FlatAdam([self.predictor.parameters()], eps=1e-8, ranks=setup.ranks)
        self.input_moments = {
            key: RunningMoments(*shape).to(setup.device) for key, (shape, _) in setup.observations.arrays.items()
        }
        self.error_moments = RunningMoments()
        self.metrics = MetricMeans(RND_METRICS)

    def _network(self, setup: Setup) -> nn.Module:
        encoder, width = Encoder(setup.observations, "auto", stack=1, scaled=False), self.config.rnd_features
        network = nn.Sequential(encoder, nn.Linear(encoder.size, width), nn.ReLU(), nn.Linear(width, width))
        initialise_orthogonally(network, math.sqrt(2))
        return network.to(setup.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def errors(self, observations: Tensors) -> torch.Tensor:
        inputs = {}
        for key, moments in self.input_moments.items():
            standardised = (observations[key] - moments.mean) * (moments.variance + 1e-8).rsqrt()
            inputs[key] = standardised.clamp(-INPUT_CLIP, INPUT_CLIP).float()
        return (self.predictor(inputs) - self.target(inputs)).square().mean(1)

    def bonus(self, next_observations: Observations) -> np.ndarray:
        """Scores one step's newest frames, then takes one training step on them."""
        observations = to_tensors(next_observations, self.device)
        for key, moments in self.input_moments.items():
            moments.update(observations[key], self.ranks)
        errors = self.errors(observations)
        self.optimiser.descend(errors.mean(), 0, self.config.rnd_learning_rate)
        errors = errors.detach().cpu().double()
        if not errors.isfinite().all():
            raise diverged("RND's error")
        # The very first observation standardises to zeros, whose error of 0 would say nothing of the scale.
        if self.error_moments.count or any(part.any() for part in self.ranks.stack(errors)):
            self.error_moments.update(errors, self.ranks)
        bonus = self.config.rnd_coef * errors.numpy() / self.error_moments.floored_std()
        self.metrics.add(np.array([errors.numpy().mean(), bonus.mean()]))
        return bonus

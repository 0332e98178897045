"""Random network distillation (Burda et al., 2019, arXiv:1810.12894), as a reward model for any agent."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.components.descent import Descent
from reverie.agents.components.kept_optimiser import KeptOptimiser
from reverie.agents.components.metrics import MetricMeans
from reverie.agents.components.rewards import RewardModel
from reverie.agents.components.rnd_config import RNDConfig
from reverie.agents.setup import Setup
from reverie.compiler.inputs import prefixed, under
from reverie.core.errors import diverged
from reverie.core.generators import seeded_globals
from reverie.core.seeds import derive_seed
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.nn.encoders import Encoder, Tensors
from reverie.nn.layers import initialise_orthogonally
from reverie.nn.normalizers import RunningMoments
from reverie.nn.optimisers import AdamW

INPUT_CLIP = 5.0


class RND(RewardModel):
    """A predictor chases a frozen random network. Its error is large where it has not been trained."""

    stored_keys = keys("target", "predictor", "input_moments", "error_moments", "metrics", optimiser="kept_optimiser")
    metric_names = ("rnd_error", "rnd_bonus")

    def __init__(self, config: RNDConfig, setup: Setup) -> None:
        self.config = config
        self.ranks = setup.ranks
        with seeded_globals(derive_seed(setup.seed, "rnd")):
            self.target = self._network(setup).requires_grad_(False)
            self.predictor = self._network(setup)
        named = dict(self.predictor.named_parameters())
        self.optimiser = AdamW(named.values(), config.rnd_learning_rate)
        self.kept_optimiser = KeptOptimiser(self, "optimiser", named.copy)
        self.descend = Descent(self.optimiser, setup.ranks)
        self.input_moments = {
            key: RunningMoments(*shape).to(setup.device) for key, (shape, _) in setup.observations.seen.items()
        }
        self.error_moments = RunningMoments()
        self.metrics = MetricMeans()
        self.minimise = setup.function(self._step, "RND's update")

    def _network(self, setup: Setup) -> nn.Module:
        encoder = Encoder(setup.observations, "auto", stack=1, scaled=False)
        width = self.config.rnd_features
        network = nn.Sequential(encoder, nn.Linear(encoder.size, width), nn.ReLU(), nn.Linear(width, width))
        initialise_orthogonally(network, math.sqrt(2))
        return network.to(setup.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def errors(self, observations: Tensors) -> Tensor:
        """The predictor's mean squared error on each row."""
        inputs = {}
        for key, moments in self.input_moments.items():
            standardised = (observations[key] - moments.mean) * (moments.variance + 1e-8).rsqrt()
            inputs[key] = standardised.clamp(-INPUT_CLIP, INPUT_CLIP).float()
        return (self.predictor(inputs) - self.target(inputs)).square().mean(1)

    def _step(self, inputs: Tensors) -> Tensors:
        observations = under("next", inputs)
        for key, moments in self.input_moments.items():
            moments.update(observations[key], self.ranks.stack)
        errors = self.errors(observations)
        self.descend(errors.mean())
        return {"errors": errors}

    def rewards(self, transition: Transition, rewards: np.ndarray) -> np.ndarray:
        """Adds a bonus for the step's newest frames, and takes one training step on them."""
        inputs = prefixed("next", transition.next_observation)
        errors = torch.from_numpy(self.minimise(inputs)["errors"].astype(np.float64))
        if not errors.isfinite().all():
            raise diverged("RND's error")
        # The very first observation standardises to zeros, whose error of 0 would say nothing of the scale.
        if self.error_moments.count or any(part.any() for part in self.ranks.stack(errors)):
            self.error_moments.update(errors, self.ranks.stack)
        bonus = self.config.rnd_coef * errors.numpy() / self.error_moments.floored_std()
        self.metrics.add({"rnd_error": errors.numpy().mean(), "rnd_bonus": bonus.mean()})
        return rewards + bonus

    def take_metrics(self) -> dict[str, float]:
        """The means since the last call."""
        return self.metrics.take()

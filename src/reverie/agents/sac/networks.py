"""SAC's actor and critics."""

import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.policy import NormalisingPolicy
from reverie.agents.sac.config import SACConfig
from reverie.core.actions import ActionLayout
from reverie.core.observations import ObservationLayout
from reverie.nn.batch_norm import BatchNorm, Statistics
from reverie.nn.custom import make_encoder
from reverie.nn.distributions import HALF_LOG_2PI, LOG_STD_RANGE, tanh_log_slope
from reverie.nn.encoders import Tensors
from reverie.nn.projection import make_projection, projected

SUPPORT_END = 5.0  # in scaled rewards


class Network(nn.Module):
    """Hidden layers of Linear, the config's norm and ReLU, then a linear `head`. Batch norm also takes the input."""

    def __init__(self, config: SACConfig, inputs: int, sizes: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        norm = {"batch": BatchNorm, "layer": nn.LayerNorm, "none": nn.Identity}[config.norm]
        self.input_norm = BatchNorm(inputs) if config.norm == "batch" else nn.Identity()
        shapes = itertools.pairwise((inputs, *sizes))
        # Batch norm would take a bias off again.
        self.layers = nn.ModuleList(nn.Linear(*shape, bias=config.norm != "batch") for shape in shapes)
        self.norms = nn.ModuleList(norm(size) for size in sizes)
        self.head = nn.Linear(sizes[-1], outputs)

    def hidden(self, rows: Tensor, statistics: Statistics = Statistics.RUNNING) -> Tensor:
        """The last hidden layer's activations."""
        rows = _normalised(self.input_norm, rows, statistics)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            rows = _normalised(norm, layer(rows), statistics).relu()
        return rows

    def forward(self, rows: Tensor, statistics: Statistics = Statistics.RUNNING, wanted: slice = slice(None)) -> Tensor:
        """The outputs of the `wanted` rows. The others only count towards the batch's statistics."""
        return self.head(self.hidden(rows, statistics)[wanted])


def _normalised(norm: nn.Module, rows: Tensor, statistics: Statistics) -> Tensor:
    return norm(rows, statistics) if isinstance(norm, BatchNorm) else norm(rows)


@torch.no_grad()
def rescale_to_unit_weights(network: nn.Module) -> None:
    """Gives each unit's incoming weights length 1, unless they are frozen."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear) and layer.weight.requires_grad:
            layer.weight.mul_((layer.weight.square().sum(1, keepdim=True) + 1e-12).rsqrt())


def squashed_sample(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """From the actor's outputs (μ, ln σ) and normal noise ε: a = tanh(μ + σ ε), and ln π(a)."""
    mean, log_std = outputs.chunk(2, dim=1)
    log_std = log_std.clamp(*LOG_STD_RANGE)
    raw = mean + log_std.exp() * noise
    log_density = -0.5 * noise.square() - log_std - HALF_LOG_2PI
    return raw.tanh(), (log_density - tanh_log_slope(raw)).sum(1)


class SACPolicy(NormalisingPolicy):
    """One encoder, which the critics train, feeds the `actor` and all `critics`."""

    critic_parts = ("critics", "reward_scale")
    config: SACConfig
    support: Tensor
    reward_scale: Tensor  # the return that a critic's 1 stands for

    def __init__(self, config: SACConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        actions.require_continuous("sac")
        self.keeps_normaliser = config.steady_clone
        self.encoder = make_encoder(config, observations, config.image_encoder, centred=True)
        self.projection, size = make_projection(config, observations, self.encoder, nn.Tanh())
        self.feature_size = size
        outputs = config.n_atoms if config.distributional else 1
        self.actor = Network(config, size, config.actor_sizes, 2 * actions.size)
        self.critics = nn.ModuleList(
            Network(config, size + actions.size, config.hidden_sizes, outputs) for _ in range(config.n_critics)
        )
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.initial_temperature)))
        self.register_buffer("support", torch.linspace(-SUPPORT_END, SUPPORT_END, config.n_atoms), persistent=False)
        self.register_buffer("reward_scale", torch.ones(()))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def finish_building(self) -> None:
        """Unit weights hold from the start, in a subclass's layers too."""
        if self.config.unit_weights:
            rescale_to_unit_weights(self.actor)
            rescale_to_unit_weights(self.critics)

    def features(self, observations: Tensors) -> Tensor:
        """The encoder's, from raw observations."""
        return projected(self.encoder, self.projection, self.prepare(observations))

    def q_value(self, outputs: Tensor) -> Tensor:
        """[batch], in scaled rewards, from one critic's outputs."""
        return outputs.softmax(-1) @ self.support if self.config.distributional else outputs[:, 0]

    def value_of(self, features: Tensor, actions: Tensor) -> Tensor:
        """The lower of two critics' values, or the mean of more (REDQ, arXiv:2101.05982), by running statistics."""
        rows = torch.cat([features, actions], 1)
        values = [self.q_value(critic(rows)) for critic in self.critics]
        return functools.reduce(torch.minimum, values) if len(values) <= 2 else torch.stack(values).mean(0)

    def random_pair(self, outputs: list[Tensor]) -> list[Tensor]:
        """Two of the critics' outputs. The lowest of many would be far too low."""
        if len(outputs) <= 2:
            return outputs
        return list(torch.stack(outputs)[torch.rand(len(outputs), device=self.device).argsort()[:2]])

    def parameters_of(self, *parts: str) -> list[Tensor]:
        """Those of these attributes."""
        return [each for name, each in self.named_parameters() if name.partition(".")[0] in parts]

    def greedy(self, outputs: Tensor) -> Tensor:
        """The most likely action, from the actor's outputs."""
        return outputs[:, : self.action_layout.size].tanh()

    def forward(self, observations: Tensors) -> Tensor:
        """The squashed mean."""
        return self.greedy(self.actor(self.features(observations)))

    def sample(self, observations: Tensors, generator: np.random.Generator) -> Tensor:
        """A draw from the squashed Gaussian."""
        outputs = self.actor(self.features(observations))
        noise = generator.standard_normal((len(outputs), self.action_layout.size), np.float32)
        return squashed_sample(outputs, torch.from_numpy(noise).to(self.device))[0]

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        """The value is the greedy action's, as the actor sees it. It includes the entropy's bonus."""
        features = self.features(observations)
        actions = self.greedy(self.actor(features))
        found = {
            "value": self.value_of(features, actions) * self.reward_scale,
            "hidden": self.actor.hidden(features),
        }
        if self.config.distributional:
            rows = torch.cat([features, actions], 1)
            outputs = [critic(rows) for critic in self.critics]
            counted = [self.lower_outputs(*outputs)] if len(outputs) <= 2 else outputs
            found["return_probabilities"] = torch.stack(counted).softmax(-1).mean(0)
            found["support"] = self.support * self.reward_scale
        return found

    def lower_outputs(self, lowest: Tensor, *others: Tensor) -> Tensor:
        """Row by row, all the outputs of whichever critic has the lowest value."""
        for other in others:
            lowest = torch.where((self.q_value(lowest) <= self.q_value(other))[:, None], lowest, other)
        return lowest

    def describe(self) -> list[str]:
        """The encoder that each key of the observation has."""
        return self.encoder.describe()

"""The flow's velocity field, its critics, and the policy that draws chunks and picks among them."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.chunk_policy import PLANS, ChunkPolicy
from reverie.agents.flow.config import FlowConfig
from reverie.core.actions import ActionLayout
from reverie.core.observations import VECTOR, ObservationLayout
from reverie.nn.custom import make_encoder
from reverie.nn.encoders import Tensors
from reverie.nn.layers import MLP
from reverie.nn.normalizers import OBSERVATION_CLIP
from reverie.nn.projection import make_projection, projected

_FREQUENCIES = 8
_NARROWEST_LENS = 0.05
_MOST_WHITENED = 1024


class Velocity(nn.Module):
    """v(s, x, t): residual blocks, over the sum of the state's share and those of the noisy chunk and the time."""

    frequencies: Tensor

    def __init__(self, config: FlowConfig, features: int, size: int) -> None:
        super().__init__()
        width = config.width
        self.state = nn.Linear(features, width)
        self.entry = nn.Linear(size + 2 * _FREQUENCIES, width)
        self.blocks = nn.ModuleList(_block(width, width) for _ in range(config.depth))
        self.head = _block(width, size)
        self.register_buffer("frequencies", torch.arange(1, _FREQUENCIES + 1) * math.pi / 2, persistent=False)

    def hidden(self, state: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        """`state` is what the layer of that name gives, which all of a chunk's steps share. `time` is [batch, 1]."""
        angles = time * self.frequencies
        hidden = state + self.entry(torch.cat([noisy.flatten(1), angles.sin(), angles.cos()], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden

    def forward(self, state: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        """Like `noisy`: [batch, chunk, action size]."""
        return self.head(self.hidden(state, noisy, time)).view_as(noisy)


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(inputs), nn.SiLU(), nn.Linear(inputs, outputs))


def _critic(config: FlowConfig, inputs: int) -> nn.Module:
    """It starts at 0 everywhere, and stays there until there is a reward."""
    body = MLP(inputs, config.hidden_sizes, "relu", layer_norm=True)
    head = nn.Linear(body.size, 1)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return nn.Sequential(body, head, nn.Flatten(0))


def _squashed(values: Tensor) -> Tensor:
    """Steep near 0, and logarithmic beyond."""
    return values.sign() * (3 * values.abs()).log1p()


class Lens(nn.Module):
    """Magnifies each number near its median, where the agent spends its time and where small differences decide."""

    centre: Tensor
    spread: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def follow(self, vectors: Tensor, rate: Tensor) -> None:
        """One step towards these rows' medians, and their median distances from those."""
        gaps = vectors - self.centre
        self.centre.add_(rate * self.spread * gaps.sign().mean(0))
        self.spread.mul_((rate * (gaps.abs() - self.spread).sign().mean(0)).exp()).clamp_(min=_NARROWEST_LENS)

    def forward(self, vectors: Tensor) -> Tensor:
        """Of standardised vectors."""
        return _squashed((vectors - self.centre) / self.spread)


class FlowPolicy(ChunkPolicy):
    """One encoder, which the flow trains, feeds the `velocity`, the `critics` of chunks and the `value` of states.

    The networks deal in standardised chunks.
    """

    critic_parts = ("critics", "value", "lens", "return_unit", "critic_updates")
    keeps_normaliser = True  # a clone is precise only where its inputs stay as they were
    config: FlowConfig
    centre: Tensor
    spread: Tensor
    whitening: Tensor  # of the standardised vector, with its earlier frames; empty where there is none
    return_unit: Tensor  # the return that a critic's 1 stands for
    critic_updates: Tensor

    def __init__(self, config: FlowConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        actions.require_continuous("flow")
        self.encoder = make_encoder(config, observations, config.image_encoder, centred=True)
        self.projection, size = make_projection(config, observations, self.encoder)
        self.feature_size = size
        self.velocity = Velocity(config, size, config.chunk * actions.size)
        self.lens = Lens(observations.vector_size * config.frame_stack)
        size += len(self.lens.centre)
        self.critics = nn.ModuleList(_critic(config, size + config.play * actions.size) for _ in range(2))
        self.value = _critic(config, size)
        self.register_buffer("centre", torch.zeros(actions.size))
        self.register_buffer("spread", torch.full((actions.size,), 0.5))
        numbers = observations.vector_size * config.frame_stack if config.normalize_observations else 0
        self.register_buffer("whitening", torch.eye(numbers if numbers <= _MOST_WHITENED else 0))
        self.register_buffer("return_unit", torch.zeros(()))
        self.register_buffer("critic_updates", torch.zeros(()))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def prepare(self, observations: Tensors) -> Tensors:
        """Whitens the vector too. What matters is often a small difference: between two places, or two frames."""
        prepared = super().prepare(observations)
        if not len(self.whitening):
            return prepared
        return prepared | {VECTOR: (prepared[VECTOR] @ self.whitening).clamp(-OBSERVATION_CLIP, OBSERVATION_CLIP)}

    def features(self, observations: Tensors, jitter: Tensor | None = None) -> Tensor:
        """The encoder's, from raw observations. Any `jitter` is added to the prepared vector."""
        prepared = self.prepare(observations)
        if jitter is not None:
            prepared = prepared | {VECTOR: prepared[VECTOR] + jitter}
        return projected(self.encoder, self.projection, prepared)

    def standardised(self, chunks: Tensor) -> Tensor:
        """From its own actions."""
        return (chunks - self.centre) / self.spread

    def integrate(self, state: Tensor, noise: Tensor) -> Tensor:
        """A chunk for each row of the noise: Euler steps along the velocity, from t = 0 to 1."""
        chunks, steps = noise, self.config.flow_steps
        for step in range(steps):
            chunks = chunks + self.velocity(state, chunks, torch.full_like(state[:, :1], step / steps)) / steps
        return chunks

    def completed(self, features: Tensor, chunks: Tensor, known: Tensor, noise: Tensor, steps: int = 4) -> Tensor:
        """With actions of its own wherever these are not `known`. The known ones keep to their straight path."""
        state, found = self.velocity.state(features), noise
        for step in range(steps):
            velocity = self.velocity(state, found, torch.full_like(state[:, :1], step / steps))
            found = found + torch.where(known[..., None] > 0, chunks - noise, velocity) / steps
        return found

    def situations(self, observations: Tensors, features: Tensor) -> Tensor:
        """What the critics and the value see: the features, and the vector through the `lens`."""
        if VECTOR not in observations:
            return features
        return torch.cat([features, self.lens(self.normalizer(observations[VECTOR]))], 1)

    def q_values(self, situations: Tensor, chunks: Tensor) -> Tensor:
        """[critics, batch], of the part of each chunk that is played."""
        rows = torch.cat([situations, _squashed(chunks[:, : self.config.play].flatten(1))], 1)
        return torch.stack([critic(rows) for critic in self.critics])

    @property
    def trusts_critics(self) -> Tensor:
        """Whether their warm-up is over."""
        return self.critic_updates > self.config.critic_warmup

    def best_chunks(self, observations: Tensors, noise: Tensor) -> Tensor:
        """Of each row's draws. Another takes the first one's place only if every critic prefers it by the margin."""
        features, draws = self.features(observations), noise.shape[1]
        if draws == 1:
            return self.integrate(self.velocity.state(features), noise[:, 0])
        chunks = self.integrate(_repeated(self.velocity.state(features), draws), noise.flatten(0, 1))
        values = self.q_values(_repeated(self.situations(observations, features), draws), chunks)
        values = values.unflatten(1, (-1, draws))
        gains = (values[..., 1:] - values[..., :1]).amin(0) * self.trusts_critics
        best = torch.where(gains.amax(1) > self.config.margin, gains.argmax(1) + 1, 0)
        return chunks.view_as(noise).gather(1, best[:, None, None, None].expand(-1, 1, *noise.shape[2:]))[:, 0]

    def plan(self, observations: Tensors, noise: Tensor) -> Tensor:
        """The best of the chunks that flow from this noise."""
        return self.best_chunks(observations, noise) * self.spread + self.centre

    @torch.no_grad()
    def follow_range(self, gain: np.ndarray, offset: np.ndarray) -> None:
        """Its chunks go on meaning the same commands."""
        gains, offsets = (torch.as_tensor(each).to(self.centre) for each in (gain, offset))
        self.centre.mul_(gains).add_(offsets)
        self.spread.mul_(gains)

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        """The state's value, which is 0 for a clone that has had no rewards."""
        features = self.features(observations)
        noise = self.noise_for({PLANS: torch.zeros_like(features[:, 0], dtype=torch.int64)})[:, 0]
        hidden = self.velocity.hidden(self.velocity.state(features), noise, torch.zeros_like(features[:, :1]))
        return {"value": self.value(self.situations(observations, features)) * self.return_unit, "hidden": hidden}

    def describe(self) -> list[str]:
        """The encoder that each key of the observation has, and its chunks."""
        return [*self.encoder.describe(), self._chunks_in_words()]


def _repeated(rows: Tensor, times: int) -> Tensor:
    return rows[:, None].expand(-1, times, -1).flatten(0, 1)

"""STORM's world model, over learned latents or over the observations themselves."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from reverie.agents.storm.codec import Codec
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.layers import LatentLinear, Latents, blocks, zeroed_linear
from reverie.agents.storm.observed import GridEvents, NextGrid, NextVector, ObservedEntry, PlainCodec
from reverie.agents.storm.transformer import Transformer
from reverie.core.actions import ActionLayout
from reverie.core.observations import VECTOR, ObservationLayout
from reverie.maths import two_hot
from reverie.nn.encoders import Tensors
from reverie.nn.layers import ActionFeatures

Fit = Callable[[nn.Module, Tensor], None]  # takes rows into a normaliser's statistics


class WorldModel(nn.Module, ABC):
    """A summary is the transformer's output for step t: it predicts that step's outcome, and the next latent."""

    codec: Codec | PlainCodec
    draws: int  # uniform numbers that it takes to draw one latent
    has_events = False  # a step's outcome is predicted only once the next latent is known

    def __init__(self, config: STORMConfig) -> None:
        super().__init__()
        self.config = config

    def _add_transformer(self, actions: ActionLayout) -> None:
        width = self.config.width
        self.action_features = ActionFeatures(actions)
        self.token_entry = self.entry(self.action_features.size, width)
        self.token_rest = nn.Sequential(
            nn.LayerNorm(width), nn.ReLU(inplace=True), nn.Linear(width, width, bias=False), nn.LayerNorm(width)
        )
        self.transformer = Transformer(self.config)
        self.start = nn.Parameter(torch.randn(width))  # the summary of no steps at all

    def _add_outcomes(self) -> None:
        width, sizes = self.config.width, self.config.hidden_sizes
        self.reward = nn.Sequential(*blocks(width, sizes), zeroed_linear(sizes[-1], self.config.n_bins))
        self.termination = nn.Sequential(*blocks(width, sizes), nn.Linear(sizes[-1], 1))

    @abstractmethod
    def entry(self, others: int, outputs: int) -> nn.Module:
        """A new first layer over a latent and one more input."""

    @abstractmethod
    def see(self, frames: Tensors, uniform: Tensor | None, *, frozen: bool = False) -> Tensor:
        """The latent of each row that `uniform` draws, or the most likely one. `frozen` is faster, with no gradient."""

    @abstractmethod
    def follow(self, latent: Tensor, summary: Tensor, uniform: Tensor | None) -> Tensor:
        """Likewise the next latent, from a step's latent and its summary."""

    def infer(self, encoded: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor | None]:
        """For training: the latents of encoded windows, as rows, and any posterior that they were drawn from."""
        return encoded, None

    def priors(self, summary: Tensor, is_first: Tensor) -> Tensor | None:
        """For training: any distribution that each latent of a window was expected to have."""
        return None

    def fit_statistics(self, windows: Tensors, fit: Fit) -> None:
        """To real steps: the vector's mean and spread."""
        if VECTOR in windows:
            fit(self.codec.normalizer, windows[VECTOR].flatten(0, 1))

    def batch_statistics(self) -> list[Tensor]:
        """The buffers that training moves, on which ranks must agree."""
        return []

    def as_row(self, latent: Tensor) -> Tensor:
        """A latent from `see` or `follow`, as the flat floats that the codec decodes."""
        return latent

    def tokens(self, latent: Tensor, actions: Tensor) -> Tensor:
        """The transformer's input for each latent, with the action that was taken there."""
        return self.token_rest(self.token_entry(latent, self.config.action_gain * self.action_features(actions)))

    def with_events(self, summary: Tensor, latent: Tensor, following: Tensor) -> Tensor:
        """What a step's outcome is predicted from: its summary, and anything that the latents around it add."""
        return summary

    def outcomes(self, summary: Tensor) -> tuple[Tensor, Tensor]:
        """The reward, and the chance that the episode goes on, from a summary `with_events`."""
        ending = self.termination(summary).squeeze(-1).float()
        going_on = (-ending).sigmoid() if self.config.soft_termination else (ending <= 0).float()
        return two_hot.decode(self.reward(summary)), going_on


class LatentWorld(WorldModel):
    """The paper's: a latent is a learned code of categorical variables."""

    codec: Codec

    def __init__(self, config: STORMConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config)
        self.latents = Latents(config)
        self.draws = config.latent_variables
        self.codec = Codec(config, observations)
        self._add_transformer(actions)
        self.prior = nn.Linear(config.width, self.latents.size)
        self._add_outcomes()
        self.recall = nn.Linear(config.width, self.latents.size) if config.recall_weight else None

    def entry(self, others: int, outputs: int) -> nn.Module:
        """It takes codes or rows."""
        return LatentLinear(self.latents, others, outputs)

    def see(self, frames: Tensors, uniform: Tensor | None, *, frozen: bool = False) -> Tensor:
        """Codes, from the posterior."""
        logits = self.codec.encode_frozen(frames) if frozen else self.codec.encode(self.codec.prepare(frames))
        return self.latents.pick(logits, uniform)

    def follow(self, latent: Tensor, summary: Tensor, uniform: Tensor | None) -> Tensor:
        """Codes, from the prior."""
        return self.latents.pick(self.prior(summary), uniform)

    def infer(self, encoded: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """A sample, with the posterior's gradient."""
        posterior = self.latents.probabilities(encoded)
        return self.latents.straight_through(posterior, uniform), posterior

    def priors(self, summary: Tensor, is_first: Tensor) -> Tensor:
        """From the summary before it, or at an episode's start from `start`."""
        before = torch.where(is_first[..., None], self.start, summary.roll(1, 1))
        return self.latents.probabilities(self.prior(before))

    def batch_statistics(self) -> list[Tensor]:
        """Those of the pictures' norms."""
        parts = [part for picture in self.codec.pictures.values() for part in (picture.norms, picture.decoder)]
        return [buffer for part in parts for buffer in part.buffers() if buffer.is_floating_point()]

    def as_row(self, latent: Tensor) -> Tensor:
        """One-hot."""
        return self.latents.one_hot(latent)


class ObservedWorld(WorldModel):
    """A latent is the observation itself, so it is exact, and its meaning holds still while the agent learns."""

    codec: PlainCodec

    def __init__(self, config: STORMConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config)
        self.codec = PlainCodec(config, observations)
        self._add_transformer(actions)
        self.vector = NextVector(config, observations.vector_size) if observations.vectors else None
        grids = {image.key: NextGrid(config, image) for image in observations.images}
        self.grids = nn.ModuleDict(grids)
        self.events = nn.ModuleDict({image.key: GridEvents(config, image) for image in observations.images})
        self.has_events = bool(grids)
        self.parts = ({VECTOR: self.vector} if self.vector else {}) | grids
        self.draws = sum(part.draws for part in self.parts.values())
        self._add_outcomes()

    def entry(self, others: int, outputs: int) -> nn.Module:
        """It takes rows."""
        return ObservedEntry(self.codec.layout, others, outputs)

    def see(self, frames: Tensors, uniform: Tensor | None, *, frozen: bool = False) -> Tensor:
        """There is nothing to draw."""
        return self.codec.encode(self.codec.prepare(frames))

    def follow(self, latent: Tensor, summary: Tensor, uniform: Tensor | None) -> Tensor:
        """Each part of the observation, changed."""
        frames, sizes = self.codec.expected(latent), [part.draws for part in self.parts.values()]
        shares = [None] * len(sizes) if uniform is None else uniform.split(sizes, 1)
        parts = zip(self.parts.items(), shares, strict=True)
        return self.codec.encode({key: part(frames[key], summary, share) for (key, part), share in parts})

    def with_events(self, summary: Tensor, latent: Tensor, following: Tensor) -> Tensor:
        """Each grid's. From the summary alone, a few hundred rewards would be learned by heart."""
        for key, events in self.events.items():
            before, after = (self.codec.expected(each.flatten(0, -2))[key] for each in (latent, following))
            summary = summary + events(before, after).view_as(summary)
        return summary

    def fit_statistics(self, windows: Tensors, fit: Fit) -> None:
        """Also how much it changes in a step, and how many cells each grid has set."""
        super().fit_statistics(windows, fit)
        if self.vector:
            standardised = self.codec.normalizer(windows[VECTOR])
            changes = (standardised[:, 1:] - standardised[:, :-1]) * windows["has_step"][:, :-1, None]
            fit(self.vector.changes, changes.flatten(0, 1))
        for key, grid in self.grids.items():
            cast(NextGrid, grid).count(windows[key].flatten(0, 1))

    def batch_statistics(self) -> list[Tensor]:
        """The grids' counts."""
        return list(self.grids.buffers())

    def prediction_loss(self, latent: Tensor, summary: Tensor) -> Tensor:
        """[windows, length - 1]: of each row's observation, as predicted from the row before."""
        now, following = (self.codec.expected(each.flatten(0, 1)) for each in (latent[:, :-1], latent[:, 1:]))
        summaries = summary[:, :-1].flatten(0, 1)
        losses = [part.loss(now[key], summaries, following[key]) for key, part in self.parts.items()]
        return torch.stack(losses).sum(0).view(len(latent), -1)


def make_world(
    config: STORMConfig, observations: ObservationLayout, actions: ActionLayout
) -> LatentWorld | ObservedWorld:
    """The kind that `predicts` names."""
    return (LatentWorld if config.predicts == "latents" else ObservedWorld)(config, observations, actions)

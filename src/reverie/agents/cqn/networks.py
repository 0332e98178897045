import copy
import math

import torch
from torch import Tensor, nn

from reverie.agents.cqn.config import CQNConfig
from reverie.agents.off_policy import SupportedPolicy
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout
from reverie.maths.zoom import centres_along, zoom_in
from reverie.nn.custom import CustomEncoder
from reverie.nn.encoders import Encoder, Tensors
from reverie.nn.layers import initialise_orthogonally

Features = list[Tensor]  # the state's, the cameras', or both
Pair = tuple[Tensor, Tensor]  # of the value stream and the advantage stream


class Stream(nn.Module):
    """Features, the interval's centres and the level, to `outputs` logits. It serves every level."""

    def __init__(self, config: CQNConfig, feature_sizes: list[int], dimensions: int, outputs: int) -> None:
        super().__init__()
        size = config.feature_size
        self.projections = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs, size, bias=False), nn.LayerNorm(size), nn.Tanh())
            for inputs in feature_sizes
        )
        self.body, size = nn.Sequential(), len(feature_sizes) * size + dimensions + config.levels
        for width in config.hidden_sizes:
            self.body.extend(nn.Sequential(nn.Linear(size, width, bias=False), nn.LayerNorm(width), nn.SiLU()))
            size = width
        initialise_orthogonally(self, 1.0)
        self.head = nn.Linear(size, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def project(self, features: Features) -> Tensor:
        return torch.cat([project(part) for project, part in zip(self.projections, features, strict=True)], dim=-1)

    def hidden(self, projected: Tensor, centres: Tensor, level_codes: Tensor) -> Tensor:
        """`centres` is [..., batch, dimensions]; the others broadcast to its leading axes."""
        parts = [part.expand(*centres.shape[:-1], -1) for part in (projected, centres, level_codes)]
        return self.body(torch.cat(parts, dim=-1))


class Critic(nn.Module):
    """Projects features once, and scores all levels of a known action in one pass. See `reference.py`."""

    level_codes: Tensor

    def __init__(self, config: CQNConfig, feature_sizes: list[int], dimensions: int) -> None:
        super().__init__()
        self.levels, self.dimensions, self.bins, self.atoms = config.levels, dimensions, config.bins, config.n_atoms
        self.value = Stream(config, feature_sizes, dimensions, dimensions * self.atoms)
        self.advantage = Stream(config, feature_sizes, dimensions, dimensions * self.bins * self.atoms)
        self.register_buffer("level_codes", torch.eye(self.levels)[:, None], persistent=False)

    def project(self, features: Features) -> Pair:
        return self.value.project(features), self.advantage.project(features)

    def _centred_head(self) -> Pair:
        """The advantages' mean over bins is linear, so it comes off the weights instead of every row."""
        head, shape = self.advantage.head, (self.dimensions, self.bins, self.atoms, -1)
        weight, bias = (part.reshape(shape) - part.reshape(shape).mean(1, keepdim=True) for part in head.parameters())
        return weight.flatten(0, 2), bias.flatten()

    def _streams(self, projected: Pair, centres: Tensor, level_codes: Tensor, head: Pair) -> Pair:
        value = self.value.head(self.value.hidden(projected[0], centres, level_codes))
        advantage = nn.functional.linear(self.advantage.hidden(projected[1], centres, level_codes), *head)
        return value.unflatten(-1, (self.dimensions, 1, -1)), advantage.unflatten(-1, (self.dimensions, self.bins, -1))

    def along(self, projected: Pair, code: Tensor) -> Pair:
        """On the path of `code`: [levels, batch, dimensions, 1 and bins, atoms], which add up to the logits."""
        return self._streams(projected, centres_along(code, self.bins)[:-1], self.level_codes, self._centred_head())

    def taken(self, projected: Pair, code: Tensor) -> Tensor:
        """The logits of `code`'s own bins, [levels, batch, dimensions, atoms]: one bin's share of `along`'s work.

        Rows are grouped by the bin that they took. The groups' sizes vary, so this is for the CPU alone.
        """
        centres, groups = centres_along(code, self.bins)[:-1], self.dimensions * self.bins
        value = self.value.head(self.value.hidden(projected[0], centres, self.level_codes))
        hidden = self.advantage.hidden(projected[1], centres, self.level_codes).flatten(0, 1)
        group, order = (code + self.bins * torch.arange(self.dimensions)).flatten().sort(stable=True)
        members = hidden.index_select(0, order // self.dimensions).split(group.bincount(minlength=groups).tolist())
        weights, biases = (part.chunk(groups) for part in self._centred_head())
        advantage = torch.cat(list(map(nn.functional.linear, members, weights, biases)))
        return value.view(-1, self.atoms).index_add(0, order, advantage).view(*code.shape, self.atoms)

    @torch.no_grad()
    def search(self, projected: Pair, support: Tensor, tie_bins: Tensor | None = None) -> Pair:
        """The greedy bins, [levels, batch, dimensions], and the Q-values of all bins on their path.

        Where the bins are worth the same, `tie_bins` picks one, or else the middle one is taken.
        """
        centres, head = projected[0].new_zeros(projected[0].shape[0], self.dimensions), self._centred_head()
        code, q_values = [], []
        for level in range(self.levels):
            value, advantage = self._streams(projected, centres, self.level_codes[level], head)
            q_values.append(advantage.add_(value).softmax(-1) @ support)
            code.append(best_bins(q_values[-1], support, None if tie_bins is None else tie_bins[level]))
            centres = zoom_in(centres, code[-1], level, self.bins)
        return torch.stack(code), torch.stack(q_values)


def best_bins(q_values: Tensor, support: Tensor, tie_bins: Tensor | None) -> Tensor:
    """Bins tie within the paper's 1e-4, or proportionally less on a support narrower than its ±2."""
    highest, best = q_values.max(-1)
    ties = highest - q_values.amin(-1) < (2.5e-5 * (support[-1] - support[0])).clamp(max=1e-4)
    return torch.where(ties, q_values.shape[-1] // 2 if tie_bins is None else tie_bins, best)


class CQNPolicy(SupportedPolicy):
    """The critic subdivides [-1, 1], which stands for the part of each range from `action_low` to `action_high`."""

    config: CQNConfig
    action_low: Tensor
    action_high: Tensor

    def __init__(self, config: CQNConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        if actions.choices:
            raise InputError(
                f"cqn needs continuous actions, but this environment has discrete ones ({actions}). "
                "Use rainbow, or ppo for a mix."
            )
        self.encoder = (
            CustomEncoder(config.encoder, observations, stack=config.frame_stack)
            if config.encoder
            else Encoder(observations, f"cqn_{config.image_encoder}", stack=config.frame_stack, centred=True)
        )
        initialise_orthogonally(self.encoder, math.sqrt(2))
        self.critic = Critic(config, self.encoder.part_sizes, actions.size)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("action_low", -torch.ones(actions.size))
        self.register_buffer("action_high", torch.ones(actions.size))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def features(self, observations: Tensors) -> Features:
        return self.encoder.parts(self.prepare(observations))

    @property
    def actor(self) -> Critic:
        return self.target if self.config.act_with_target else self.critic

    def greedy(self, observations: Tensors, tie_bins: Tensor | None = None) -> Pair:
        """The actions in [-1, 1], and the Q-values on their path."""
        code, q_values = self.actor.search(self.actor.project(self.features(observations)), self.support, tie_bins)
        return centres_along(code, self.config.bins)[-1], q_values

    def to_rows(self, actions: Tensor) -> Tensor:
        return self.action_low + (actions + 1) / 2 * (self.action_high - self.action_low)

    def from_rows(self, rows: Tensor) -> Tensor:
        return 2 * (rows - self.action_low) / (self.action_high - self.action_low) - 1

    def forward(self, observations: Tensors) -> Tensor:
        return self.to_rows(self.greedy(observations)[0])

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        actor = self.actor
        projected = actor.project(self.features(observations))
        code, q_values = actor.search(projected, self.support)
        hidden = actor.advantage.hidden(projected[1], centres_along(code, actor.bins)[-2], actor.level_codes[-1])
        value, advantage = actor.along(projected, code)
        return {
            "value": q_values[-1].amax(-1).mean(-1),
            "q_values": q_values.transpose(0, 1),
            "hidden": hidden,
            "return_probabilities": (value + advantage).softmax(-1).transpose(0, 1),
            "support": self.support,
        }

    def describe(self) -> list[str]:
        return self.encoder.describe()

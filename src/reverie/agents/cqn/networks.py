"""CQN's critic, and the policy that searches it."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.cqn.config import CQNConfig
from reverie.agents.cqn.prediction import Predictor
from reverie.agents.policy import NormalisingPolicy
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout
from reverie.maths.zoom import centres_along, snap, zoom_in
from reverie.nn.chosen import chosen_linear
from reverie.nn.custom import make_encoder
from reverie.nn.encoders import Encoder, Tensors
from reverie.nn.layers import initialise_orthogonally

Features = list[Tensor]  # the state's, the cameras', or both
Pair = tuple[Tensor, Tensor]  # of the value stream and the advantage stream
# Multiplications that scoring one bin takes. With fewer, grouping rows by their bins costs more than it saves.
WORTH_GROUPING = 300_000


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
        """The features' share of the first hidden layer's sums, which every level has in common."""
        parts = [project(part) for project, part in zip(self.projections, features, strict=True)]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
        return nn.functional.linear(joined, self.body[0].weight[:, : joined.shape[-1]])  # type: ignore[index]

    def hidden(self, projected: Tensor, places: Tensor) -> Tensor:
        """`places` is [..., batch, dimensions + levels]: the interval's centres, then the level as one-hot."""
        entry, *layers = self.body
        hidden = projected + nn.functional.linear(places, entry.weight[:, -places.shape[-1] :])  # type: ignore[index]
        for layer in layers:
            hidden = layer(hidden)
        return hidden


def pick(per_bin: Tensor, code: Tensor) -> Tensor:
    """[..., bins, n] at the bins of `code`, as [..., 1, n]."""
    return per_bin.gather(-2, code[..., None, None].expand(*code.shape, 1, per_bin.shape[-1]))


class Critic(nn.Module):
    """A dueling network: the logits of a bin are the value's, plus its advantage less the mean over bins."""

    level_codes: Tensor

    def __init__(self, config: CQNConfig, feature_sizes: list[int], dimensions: int) -> None:
        super().__init__()
        self.levels = config.levels
        self.dimensions = dimensions
        self.bins = config.bins
        self.atoms = config.n_atoms
        self.value = Stream(config, feature_sizes, dimensions, dimensions * self.atoms)
        self.advantage = Stream(config, feature_sizes, dimensions, dimensions * self.bins * self.atoms)
        self.register_buffer("level_codes", torch.eye(self.levels)[:, None], persistent=False)

    def logit_layers(self) -> list[nn.Module | None]:
        """The last layer of each stream."""
        return [getattr(stream, "head", None) for stream in (self.advantage, self.value)]

    def project(self, features: Features) -> Pair:
        """What the methods below take."""
        return self.value.project(features), self.advantage.project(features)

    def hidden(self, projected: Pair, centres: Tensor, level: int | slice = slice(None)) -> Pair:
        """The streams' last hidden layers, for intervals with these centres: [batch, dimensions] at one level, or
        [levels, batch, dimensions].
        """
        places = torch.cat([centres, self.level_codes[level].expand(*centres.shape[:-1], -1)], dim=-1)
        return self.value.hidden(projected[0], places), self.advantage.hidden(projected[1], places)

    def _centred_head(self) -> Pair:
        """The advantages' mean over bins is linear, so it can come off the weights instead of every row."""
        shape = (self.dimensions, self.bins, self.atoms)
        weight, bias = self.advantage.head.weight.view(*shape, -1), self.advantage.head.bias.view(shape)
        return weight - weight.mean(1, keepdim=True), bias - bias.mean(1, keepdim=True)

    def _logits(self, hidden: Pair) -> Tensor:
        value = self.value.head(hidden[0]).unflatten(-1, (self.dimensions, 1, -1))
        advantage = self.advantage.head(hidden[1]).unflatten(-1, (self.dimensions, self.bins, -1))
        return advantage + (value - advantage.mean(-2, keepdim=True))

    def along(self, projected: Pair, code: Tensor) -> Tensor:
        """The logits of every bin on the path of `code`: [levels, batch, dimensions, bins, atoms]."""
        return self._logits(self.hidden(projected, centres_along(code, self.bins)[:-1]))

    def taken(self, projected: Pair, code: Tensor) -> Tensor:
        """The logits of `code`'s own bins, [levels, batch, dimensions, atoms]. A CPU skips the other bins' work."""
        work = code[..., 0].numel() * self.advantage.head.in_features * self.atoms
        if not code.is_cpu or torch.compiler.is_compiling() or work < WORTH_GROUPING:
            return pick(self.along(projected, code), code).squeeze(-2)
        value_hidden, hidden = (
            each.flatten(0, 1) for each in self.hidden(projected, centres_along(code, self.bins)[:-1])
        )
        weight, bias = self._centred_head()
        chosen = code.flatten(0, 1)
        start = self.value.head(value_hidden).view(*chosen.shape, -1) + bias[torch.arange(self.dimensions), chosen]
        return chosen_linear(start, hidden, weight, chosen).view(*code.shape, -1)

    @torch.no_grad()
    def search(self, projected: Pair, support: Tensor, tie_bins: Tensor | None = None) -> Pair:
        """The greedy bins, [levels, batch, dimensions], and the Q-values of all bins on their path.

        Where the bins are worth the same, `tie_bins` picks one, or else the middle one is taken.
        """
        centres = projected[0].new_zeros(projected[0].shape[0], self.dimensions)
        code, q_values = [], []
        for level in range(self.levels):
            q_values.append(self._logits(self.hidden(projected, centres, level)).softmax(-1) @ support)
            code.append(best_bins(q_values[-1], support, None if tie_bins is None else tie_bins[level]))
            centres = zoom_in(centres, code[-1], level, self.bins)
        return torch.stack(code), torch.stack(q_values)


def best_bins(q_values: Tensor, support: Tensor, tie_bins: Tensor | None) -> Tensor:
    """Bins tie within the paper's 1e-4, or proportionally less on a support narrower than its ±2."""
    highest, best = q_values.max(-1)
    ties = highest - q_values.amin(-1) < (2.5e-5 * (support[-1] - support[0])).clamp(max=1e-4)
    return torch.where(ties, q_values.shape[-1] // 2 if tie_bins is None else tie_bins, best)


class CQNPolicy(NormalisingPolicy):
    """The critic subdivides the range of its own actions, level by level."""

    config: CQNConfig
    support: Tensor

    def __init__(self, config: CQNConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        actions.require_continuous("cqn")
        name = f"cqn_{config.image_encoder}"
        features = config.feature_size if name == "cqn_motion" else 0  # few and bounded, so that they can be a target
        self.encoder = make_encoder(config, observations, name, centred=True, features=features)
        initialise_orthogonally(self.encoder, math.sqrt(2))
        self.critic = Critic(config, self.encoder.part_sizes, config.chunk * actions.size)
        self.register_buffer("support", torch.linspace(-1, 1, config.n_atoms))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @classmethod
    def _class_for(cls, config: CQNConfig) -> type["CQNPolicy"]:
        """One that plays single actions carries no plan, so its files and its export have none."""
        from reverie.agents.cqn.sequences import with_sequences

        return cls if config.chunk == 1 else with_sequences(cls)

    def finish_building(self) -> None:
        """The target is a copy of the critic, as a subclass has left it. One with features of its own predicts none."""
        encoder, dimensions = self.encoder, self.config.chunk * self.action_layout.size
        names = {each.name for each in encoder.encoders.values()} if isinstance(encoder, Encoder) else set()
        predicts = names == {"cqn_motion"} and type(self).features is CQNPolicy.features
        self.step_predictor = Predictor(self.config, encoder.part_sizes, dimensions) if predicts else None
        self._require_a_use_for_prediction_weight()
        self.target = copy.deepcopy(self.critic).requires_grad_(False).eval()

    def _require_a_use_for_prediction_weight(self) -> None:
        config = self.config
        is_changed = config.prediction_weight not in (0, CQNConfig.prediction_weight)
        if is_changed and config.image_encoder == "motion" and self.step_predictor is None:
            raise InputError(
                "prediction_weight would have no effect: it trains only CQN's own encoder for motion, and this policy "
                "has other features. Leave it out."
            )

    def features(self, observations: Tensors) -> Features:
        """The encoder's, from raw observations."""
        return self.encoder.parts(self.prepare(observations))

    @property
    def actor(self) -> Critic:
        """The critic that picks actions."""
        return self.target if self.config.act_with_target else self.critic

    def greedy(self, observations: Tensors, tie_bins: Tensor | None = None) -> Pair:
        """The actions in [-1, 1], and the Q-values on their path."""
        code, q_values = self.actor.search(self.actor.project(self.features(observations)), self.support, tie_bins)
        return centres_along(code, self.config.bins)[-1], q_values

    def forward(self, observations: Tensors) -> Tensor:
        """The centre of the best cell. Where bins tie, the middle one is taken."""
        return self.greedy(observations)[0]

    def sample(self, observations: Tensors, generator: np.random.Generator) -> Tensor:
        """The greedy action, with the exploration noise that training ends on."""
        config, (actions, _) = self.config, self.greedy(observations)
        noise = torch.from_numpy(generator.normal(0, config.noise_std_end, actions.shape)).to(self.device)
        return snap(actions + noise * self.commands.noise_scale(), config.levels, config.bins)

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        """The Q-values are of every bin on the greedy path. The value is the finest level's best, over dimensions."""
        actor = self.actor
        projected = actor.project(self.features(observations))
        code, q_values = actor.search(projected, self.support)
        hidden = actor.hidden(projected, centres_along(code, actor.bins)[-2], -1)[1]
        return {
            "value": q_values[-1].amax(-1).mean(-1),
            "q_values": q_values.transpose(0, 1),
            "hidden": hidden,
            "return_probabilities": actor.along(projected, code).softmax(-1).transpose(0, 1),
            "support": self.support,
        }

    def describe(self) -> list[str]:
        """The encoder that each key of the observation has."""
        return self.encoder.describe()

"""The policy's distribution over action rows: independent categoricals, then Gaussians."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from reverie.core.actions import ActionLayout

LOG_STD_RANGE = (-10.0, 2.0)
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_IMPOSSIBLE = -1e30  # finite, so that 0 × log-probability stays 0


def draw_noise(generator: np.random.Generator, layout: ActionLayout, *leading: int) -> np.ndarray:
    """What `sample` needs: a uniform number for each choice, then a normal one for each continuous value."""
    uniform = generator.random((*leading, len(layout.choices)), np.float32)
    normal = generator.standard_normal((*leading, layout.continuous_size), np.float32)
    return np.concatenate([uniform, normal], axis=-1)


def tanh_log_slope(raw: Tensor) -> Tensor:
    """ln(1 - tanh² u), in a form that stays finite for large |u|."""
    return 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))


def _unsquashed(log_std: float) -> float:
    low, high = LOG_STD_RANGE
    return math.atanh(min(max(2 * (log_std - low) / (high - low) - 1, -0.999), 0.999))


class ActionHead(nn.Module):
    """One linear layer that gives every choice's logits, the means, and optionally the log-stds."""

    columns: Tensor
    padding: Tensor
    squashed: Tensor

    def __init__(
        self,
        inputs: int,
        layout: ActionLayout,
        *,
        squash: bool,
        state_dependent_std: bool,
        log_std_init: float,
    ) -> None:
        super().__init__()
        self.choices, self.continuous_size = layout.choices, layout.continuous_size
        self.state_dependent_std = state_dependent_std
        self.widths = [sum(self.choices), self.continuous_size, self.continuous_size * state_dependent_std]
        self.linear = nn.Linear(inputs, sum(self.widths))
        # Added before the squashing of a state-dependent log-std, so that it too starts at `log_std_init`.
        self.log_std_offset = _unsquashed(log_std_init)
        self.log_std = nn.Parameter(torch.full((self.continuous_size * (not state_dependent_std),), log_std_init))
        # Choices of different sizes are padded into one [choices, widest] table.
        counts = torch.tensor(self.choices, dtype=torch.long)[:, None]
        places = torch.arange(max(self.choices, default=1))
        columns = counts.cumsum(0) - counts + torch.minimum(places, counts - 1)
        self.register_buffer("columns", columns, persistent=False)
        self.register_buffer("padding", places >= counts, persistent=False)
        self.register_buffer("squashed", torch.from_numpy(layout.bounded & squash), persistent=False)

    @torch.no_grad()
    def set_log_std(self, log_std: float) -> None:
        """For every state."""
        self.log_std.fill_(log_std)
        self.linear.weight[sum(self.widths[:2]) :] = 0
        self.linear.bias[sum(self.widths[:2]) :] = _unsquashed(log_std) - self.log_std_offset

    def forward(self, features: Tensor) -> "ActionDistribution":
        logits, mean, raw_log_std = self.linear(features).split(self.widths, dim=1)
        log_std: Tensor = self.log_std
        if self.state_dependent_std:
            low, high = LOG_STD_RANGE
            log_std = low + (high - low) / 2 * (torch.tanh(raw_log_std + self.log_std_offset) + 1)
        return ActionDistribution(self, self.choice_log_probs(logits), mean, log_std.expand_as(mean))

    def choice_log_probs(self, logits: Tensor) -> Tensor:
        """[batch, choices, widest]."""
        if len(self.choices) == 1:
            return logits[:, None].log_softmax(-1)
        return logits[:, self.columns].masked_fill(self.padding, _IMPOSSIBLE).log_softmax(-1)


class ActionDistribution:
    """Works on raw rows, before any tanh: the inverse of a saturated tanh is lost to rounding."""

    def __init__(self, head: ActionHead, log_probs: Tensor, mean: Tensor, log_std: Tensor) -> None:
        self.head = head
        self.log_probs = log_probs  # [batch, choices, widest]
        self.mean, self.log_std = mean, log_std  # [batch, continuous size]
        self.split = [len(head.choices), head.continuous_size]

    def sample(self, noise: Tensor) -> Tensor:
        uniform, normal = noise.split(self.split, dim=1)
        passed = (self.log_probs.exp().cumsum(-1) <= uniform[..., None]).sum(-1)
        choice = torch.minimum(passed, (~self.head.padding).sum(-1) - 1)
        return torch.cat([choice.float(), self.mean + self.log_std.exp() * normal], dim=1)

    def mode(self) -> Tensor:
        return torch.cat([self.log_probs.argmax(-1).float(), self.mean], dim=1)

    def squash(self, raw: Tensor) -> Tensor:
        choice, value = raw.split(self.split, dim=1)
        return torch.cat([choice, torch.where(self.head.squashed, value.tanh(), value)], dim=1)

    def unsquash(self, rows: Tensor) -> Tensor:
        """The bounds themselves, which no raw value reaches, count as 0.1% within."""
        choice, value = rows.split(self.split, dim=1)
        return torch.cat([choice, torch.where(self.head.squashed, value.clamp(-0.999, 0.999).atanh(), value)], dim=1)

    def log_prob(self, raw: Tensor) -> Tensor:
        """The log-probability of the raw row. Ratios use this: the tanh's slope would cancel."""
        choice, value = raw.split(self.split, dim=1)
        discrete = self.log_probs.gather(-1, choice.long()[..., None]).sum((1, 2))
        standardised = (value - self.mean) * (-self.log_std).exp()
        return discrete - (0.5 * standardised.square() + self.log_std + HALF_LOG_2PI).sum(1)

    def squashed_log_prob(self, raw: Tensor) -> Tensor:
        """The log-density of `squash(raw)`."""
        return self.log_prob(raw) - (tanh_log_slope(raw[:, self.split[0] :]) * self.head.squashed).sum(1)

    def entropy(self) -> Tensor:
        """Of the raw distribution, before any tanh."""
        discrete = -(self.log_probs.exp() * self.log_probs).sum((1, 2))
        return discrete + (self.log_std + HALF_LOG_2PI + 0.5).sum(1)

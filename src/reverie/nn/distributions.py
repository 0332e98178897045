"""The policy's distribution over action rows: independent categoricals, then Gaussians."""

import math
from collections.abc import Callable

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


def _columns(rows: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    """`split`, whose gradient needs no copy where one part is the whole."""
    if max(widths) < rows.shape[1]:
        return rows.split(widths, dim=1)
    return tuple(rows if width else rows.detach()[:, :0] for width in widths)


class ActionHead(nn.Module):
    """One linear layer that gives every choice's logits, the means, and optionally the log-stds."""

    columns: Tensor
    padding: Tensor
    squashed: Tensor
    bounded: Tensor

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
        self.choices = layout.choices
        self.continuous_size = layout.continuous_size
        self.state_dependent_std = state_dependent_std
        self.widths = [sum(self.choices), self.continuous_size, self.continuous_size * state_dependent_std]
        self.linear = nn.Linear(inputs, sum(self.widths))
        # Added before the squashing of a state-dependent log-std, so that it too starts at `log_std_init`.
        self.log_std_offset = _unsquashed(log_std_init)
        self.log_std: nn.Parameter | None = None
        if self.continuous_size and not state_dependent_std:
            self.log_std = nn.Parameter(torch.full((self.continuous_size,), log_std_init))
        # Choices of different sizes are padded into one [choices, widest] table.
        counts = torch.tensor(self.choices, dtype=torch.long)[:, None]
        places = torch.arange(max(self.choices, default=1))
        columns = counts.cumsum(0) - counts + torch.minimum(places, counts - 1)
        self.register_buffer("columns", columns, persistent=False)
        self.register_buffer("padding", places >= counts, persistent=False)
        self.squashes = bool(squash and layout.bounded.any())
        self.register_buffer("squashed", torch.from_numpy(layout.bounded & squash), persistent=False)
        self.register_buffer("bounded", torch.tensor(layout.bounded, dtype=torch.float32), persistent=False)

    @torch.no_grad()
    def set_log_std(self, log_std: float) -> None:
        """For every state."""
        if self.log_std is not None:
            self.log_std.fill_(log_std)
        self.linear.weight[sum(self.widths[:2]) :] = 0
        self.linear.bias[sum(self.widths[:2]) :] = _unsquashed(log_std) - self.log_std_offset

    @torch.no_grad()
    def limit_log_std(self, log_std: float, shares: Tensor) -> None:
        """Like `set_log_std`, but no std is over the share of the range that `shares` gives its column of a row."""
        if self.continuous_size:
            self.set_log_std(min(log_std, math.log(float(shares[len(self.choices) :].min()))))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> "ActionDistribution":
        """The distribution for each row of features, over the options that its `mask` allows."""
        logits, mean, raw_log_std = _columns(self.linear(features), self.widths)
        log_std = raw_log_std if self.log_std is None else self.log_std
        if self.state_dependent_std:
            low, high = LOG_STD_RANGE
            log_std = low + (high - low) / 2 * (torch.tanh(raw_log_std + self.log_std_offset) + 1)
        return ActionDistribution(
            self, self.choice_log_probs(logits, mask), mean, log_std.expand_as(mean), mask is not None
        )

    def choice_log_probs(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, choices, widest]."""
        if mask is not None:
            logits = torch.where(mask, logits, _IMPOSSIBLE)
        if not self.choices:
            return logits[..., None]
        if len(self.choices) == 1:
            return logits[:, None].log_softmax(-1)
        return logits[:, self.columns].masked_fill(self.padding, _IMPOSSIBLE).log_softmax(-1)


class ActionDistribution:
    """Works on raw rows, before any tanh: the inverse of a saturated tanh is lost to rounding."""

    def __init__(
        self, head: ActionHead, log_probs: Tensor, mean: Tensor, log_std: Tensor, is_masked: bool = False
    ) -> None:
        self.head = head
        self.is_masked = is_masked
        self.log_probs = log_probs  # [batch, choices, widest]
        self.mean = mean  # [batch, continuous size]
        self.log_std = log_std  # likewise
        self.choices = len(head.choices)
        self.split = [self.choices, head.continuous_size]

    def _parts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return _columns(rows, self.split)  # type: ignore[return-value]

    def _row(self, choice: Tensor, value: Tensor) -> Tensor:
        return torch.cat([choice, value], dim=1) if all(self.split) else choice if self.choices else value

    def _sum(self, discrete: Callable[[], Tensor], continuous: Callable[[], Tensor]) -> Tensor:
        """Over the kinds of action that there are."""
        return discrete() + continuous() if all(self.split) else discrete() if self.choices else continuous()

    def sample(self, noise: Tensor) -> Tensor:
        """The raw rows that `draw_noise`'s numbers pick."""
        uniform, normal = self._parts(noise)
        passed = (self.log_probs[..., :-1].exp().cumsum(-1) <= uniform[..., None]).sum(-1, dtype=torch.float32)
        if self.is_masked:  # rounding must not lead to a forbidden option
            is_allowed = self.log_probs.gather(-1, passed.long()[..., None])[..., 0] > _IMPOSSIBLE / 2
            passed = torch.where(is_allowed, passed, self.log_probs.argmax(-1).float())
        elif self.choices > 1:  # nor into the padding
            passed = torch.minimum(passed, (~self.head.padding).sum(-1) - 1)
        return self._row(passed, torch.addcmul(self.mean, self.log_std.exp(), normal))

    def mode(self) -> Tensor:
        """The most likely raw rows."""
        return self._row(self.log_probs.argmax(-1).float(), self.mean)

    def squash(self, raw: Tensor) -> Tensor:
        """Raw rows as actions."""
        if not self.head.squashes:
            return raw
        choice, value = self._parts(raw)
        return self._row(choice, torch.where(self.head.squashed, value.tanh(), value))

    def unsquash(self, rows: Tensor) -> Tensor:
        """Actions as raw rows. The bounds themselves, which no raw value reaches, count as 0.1% within."""
        choice, value = self._parts(rows)
        return self._row(choice, torch.where(self.head.squashed, value.clamp(-0.999, 0.999).atanh(), value))

    def log_prob(self, raw: Tensor) -> Tensor:
        """The log-probability of the raw row. Ratios use this: the tanh's slope would cancel."""
        choice, value = self._parts(raw)

        def gaussian() -> Tensor:
            standardised = (value - self.mean) * (-self.log_std).exp()
            return (-0.5 * standardised * standardised - self.log_std).sum(1) - self.split[1] * HALF_LOG_2PI

        return self._sum(lambda: self.log_probs.gather(-1, choice.long()[..., None]).sum((1, 2)), gaussian)

    def parameters(self) -> Tensor:
        """One row for each of its own, from which `kl_from` can tell how far it has moved since."""
        return torch.cat([self.log_probs.flatten(1), self.mean, self.log_std], 1)

    def kl_from(self, earlier: Tensor) -> Tensor:
        """The exact KL(earlier ‖ this) of each row, given the earlier one's `parameters`."""
        size = self.split[1]
        log_probs, mean, log_std = earlier.split([earlier.shape[1] - 2 * size, size, size], 1)

        def gaussian() -> Tensor:
            spread = (2 * log_std).exp() + (mean - self.mean).square()
            return (self.log_std - log_std + 0.5 * spread * (-2 * self.log_std).exp() - 0.5).sum(1)

        return self._sum(lambda: (log_probs.exp() * (log_probs - self.log_probs.flatten(1))).sum(1), gaussian)

    def overshoot(self) -> Tensor:
        """The squared distance by which each row's means lie beyond their bounds."""
        return ((self.mean.abs() - 1).relu().square() * self.head.bounded).sum(1)

    def entropy(self) -> Tensor:
        """Of the raw distribution, before any tanh."""
        return self._sum(
            lambda: -(self.log_probs.exp() * self.log_probs).sum((1, 2)),
            lambda: self.log_std.sum(1) + self.split[1] * (HALF_LOG_2PI + 0.5),
        )

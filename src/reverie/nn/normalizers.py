"""Running statistics that belong to a policy, and so are saved and loaded with its weights."""

import torch
from torch import Tensor, nn

from reverie.backends.ranks import ALONE, Ranks

OBSERVATION_CLIP = 10.0


class RunningMoments(nn.Module):
    """The exact mean and variance of every row seen, in float64 (Chan et al., 1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(shape, dtype=torch.float64))

    def update(self, rows: Tensor, ranks: Ranks = ALONE) -> None:
        """Each rank brings as many rows, and all end with the same statistics."""
        rows = rows.to(self.mean)
        own_mean = rows.mean(0)
        for mean, variance in ranks.stack(torch.stack([own_mean, (rows - own_mean).square().mean(0)])):
            self.count += len(rows)
            share, gap = len(rows) / self.count, mean - self.mean
            self.mean += share * gap
            self.variance.copy_((1 - share) * (self.variance + share * gap.square()) + share * variance)

    def floored_std(self) -> float:
        """Of scalars. The floor is relative to the mean, so that it too is free of their scale."""
        return max(float(self.variance.sqrt()), 0.1 * abs(float(self.mean)), 1e-8)


class ObservationNormalizer(nn.Module):
    """Standardises and clips each feature. Until the first `update`, it only clips."""

    shift: Tensor
    scale: Tensor

    def __init__(self, size: int, *, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.clip = OBSERVATION_CLIP if enabled else float("inf")
        self.moments = RunningMoments(size)
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def update(self, rows: Tensor, ranks: Ranks = ALONE) -> None:
        if self.enabled:
            self.moments.update(rows, ranks)
            self.shift.copy_(self.moments.mean)
            self.scale.copy_((self.moments.variance + 1e-8).rsqrt())

    def forward(self, vector: Tensor) -> Tensor:
        return ((vector - self.shift) * self.scale).clamp(-self.clip, self.clip) if self.enabled else vector


class ValueScale(nn.Module):
    """Converts between a critic's output and units of return: value = offset + unit × output."""

    offset: Tensor
    unit: Tensor

    def __init__(self, *, unit: float) -> None:
        super().__init__()
        self.register_buffer("offset", torch.zeros((), dtype=torch.float64))
        self.register_buffer("unit", torch.full((), unit, dtype=torch.float64))

    def forward(self, output: Tensor) -> Tensor:
        return self.offset + self.unit * output.double()

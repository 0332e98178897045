"""Running statistics that belong to a policy, and so are saved and loaded with its weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

OBSERVATION_CLIP = 10.0
Share = Callable[[Tensor], list[Tensor]]  # gives every rank's value of a tensor


def _unshared(tensor: Tensor) -> list[Tensor]:
    return [tensor]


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

    def update(self, rows: Tensor, share: Share = _unshared) -> None:
        """Each rank brings as many rows, and all end with the same statistics."""
        rows = rows.to(self.mean)
        own_mean = rows.mean(0)
        for mean, variance in share(torch.stack([own_mean, (rows - own_mean).square().mean(0)])):
            self.count.add_(len(rows))
            weight = len(rows) / self.count
            gap = mean - self.mean
            self.mean.add_(weight * gap)
            self.variance.copy_((1 - weight) * (self.variance + weight * gap.square()) + weight * variance)

    def floored_std(self) -> float:
        """Of scalars. The floor is relative to the mean, so that it too is free of their scale."""
        return max(float(self.variance.sqrt()), 0.1 * abs(float(self.mean)), 1e-8)


class ObservationNormalizer(nn.Module):
    """Standardises and clips each feature. Until the first `update`, it only clips.

    With `keep_sparse_small`, a variance is divided by the share of rows in which its feature is not 0. A contact force
    or a flag then peaks near 1 however rare it is, where it would have peaked at the clip.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, size: int, *, enabled: bool, least_spread: float = 0.0, keep_sparse_small: bool = False) -> None:
        super().__init__()
        self.least_spread = least_spread
        self.enabled = enabled
        self.clip = OBSERVATION_CLIP if enabled else float("inf")
        self.moments = RunningMoments(size)
        self.nonzero = RunningMoments(size) if keep_sparse_small else None
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def update(self, rows: Tensor, share: Share = _unshared) -> None:
        """Takes these rows into the statistics."""
        if not self.enabled:
            return
        self.moments.update(rows, share)
        variance = self.moments.variance + 1e-8
        if self.nonzero:
            self.nonzero.update(rows != 0, share)
            variance = variance / self.nonzero.mean.clamp(min=1 / self.nonzero.count)
        self.shift.copy_(self.moments.mean)
        self.scale.copy_(variance.clamp(min=self.least_spread**2).rsqrt())

    def forward(self, vector: Tensor) -> Tensor:
        """[..., size], standardised."""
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
        """In units of return, as float64."""
        return self.offset + self.unit * output.double()

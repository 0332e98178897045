"""Scalars of any size as a choice among evenly spaced bins of their symlog (Hafner et al., arXiv:2301.04104)."""

import torch
from torch import Tensor

REACH = 20.0  # the bins span ±REACH, which is about ±4.9e8 before the symlog


def symlog(values: Tensor) -> Tensor:
    """sign(x) ln(1 + |x|)."""
    return values.sign() * values.abs().log1p()


def symexp(values: Tensor) -> Tensor:
    """The inverse of `symlog`."""
    return values.sign() * (values.abs().exp() - 1)


def bin_centres(bins: int, device: torch.device) -> Tensor:
    """As symlogs."""
    return (torch.arange(bins, device=device) - (bins - 1) / 2) * (2 * REACH / (bins - 1))


def encode(values: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """The two bins around each value's symlog, and their weights: both [..., 2]. Beyond an edge is at it."""
    place = (symlog(values.float()) * ((bins - 1) / (2 * REACH)) + (bins - 1) / 2).nan_to_num().clamp(0, bins - 1)
    lower = place.floor().clamp(max=bins - 2)
    upper_share = place - lower
    return torch.stack([lower, lower + 1], -1).long(), torch.stack([1 - upper_share, upper_share], -1)


def decode(logits: Tensor) -> Tensor:
    """symexp(Σ softmax(logits) b), in float32 whatever the logits are."""
    return symexp((logits.float().softmax(-1) * bin_centres(logits.shape[-1], logits.device)).sum(-1))


def cross_entropy(logits: Tensor, values: Tensor) -> Tensor:
    """[..., bins] against each of [..., targets] values, as [..., targets]."""
    places, weights = encode(values, logits.shape[-1])
    picked = logits.float().log_softmax(-1).gather(-1, places.flatten(-2)).view_as(weights)
    return -(picked * weights).sum(-1)

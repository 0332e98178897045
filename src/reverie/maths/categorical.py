"""Distributions of returns over a fixed row of atoms (Bellemare et al., 2017, arXiv:1707.06887)."""

import torch
from torch import Tensor

from reverie.core.operations import operation

_SLACK = 0.001  # of the support's width


def project(
    probabilities: Tensor,  # [..., atoms]
    returns: Tensor,  # [...], or what broadcasts to that
    discounts: Tensor,  # like `returns`
    support: Tensor,  # [atoms], evenly spaced
) -> Tensor:  # [..., atoms]
    """The distribution of R + Γ z on the same atoms.

    b[j] = (clip(R + Γ z[j]) - z[0]) / Δ
    m[i] = Σ_j p[j] max(0, 1 - |b[j] - i|)
    """
    last = len(support) - 1
    moved = returns[..., None] + discounts[..., None] * support
    place = ((moved - support[0]) / (support[-1] - support[0]) * last).nan_to_num().clamp(0, last)
    if not place.is_cpu or probabilities.requires_grad or place.requires_grad:
        return spread_densely(probabilities, place)  # a GPU would scatter in no fixed order, and so round differently
    return spread(probabilities.contiguous(), place.contiguous())


@operation()
def spread(probabilities: Tensor, place: Tensor) -> Tensor:
    """Shares each probability between the two atoms around its `place`."""
    lower = place.floor().clamp(max=place.shape[-1] - 2)
    upper_share = place - lower
    projected = torch.zeros_like(probabilities)
    for index, share in ((lower, 1 - upper_share), (lower + 1, upper_share)):
        projected.scatter_add_(-1, index.long().expand_as(probabilities), probabilities * share)
    return projected


def spread_densely(probabilities: Tensor, place: Tensor) -> Tensor:
    """`project`'s second formula as it stands, with b as `place`."""
    shares = (1 - (place[..., None] - torch.arange(place.shape[-1], device=place.device)).abs()).relu()
    return torch.einsum("...j,...ji->...i", probabilities, shares)


def beyond_support(values: Tensor, support: Tensor) -> Tensor:
    """Where `values` lie outside the support by more than rounding would explain."""
    slack = _SLACK * (support[-1] - support[0])
    return (values < support[0] - slack) | (values > support[-1] + slack)


def overshoot(values: Tensor, support: Tensor) -> Tensor:
    """How far the lowest value lies below the support, and the highest above it; 0 where `beyond_support` is false."""
    distances = torch.stack([support[0] - values.min(), values.max() - support[-1]])
    return torch.where(distances > _SLACK * (support[-1] - support[0]), distances, 0)

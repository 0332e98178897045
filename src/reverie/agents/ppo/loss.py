"""PPO's objective: Schulman et al. (2017), eq. 9."""

from typing import NamedTuple

import torch
from torch import Tensor


class Losses(NamedTuple):
    policy: Tensor
    value: Tensor
    entropy: Tensor
    approx_kl: Tensor
    clip_fraction: Tensor


def standardise(advantage: Tensor) -> Tensor:
    """A single row has no spread to divide by, and stays as it is."""
    return (advantage - advantage.mean()) / (advantage.std() + 1e-8) if len(advantage) > 1 else advantage


def ppo_losses(
    *,
    log_prob: Tensor,  # all [batch]
    old_log_prob: Tensor,
    entropy: Tensor,
    advantage: Tensor,
    value: Tensor,
    old_value: Tensor,
    target: Tensor,
    clip_range: float | Tensor,
    clip_range_vf: float,
) -> Losses:
    """With ρ = π / π_old and ε = clip_range:

    policy = -E min(ρ A, clip(ρ, 1 ± ε) A)
    value  = E (V - G)², or with `clip_range_vf` the larger of that and the same for a clipped V
    KL     ≈ E (ρ - 1 - ln ρ)
    """
    log_ratio = log_prob - old_log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - clip_range, 1 + clip_range)  # type: ignore[arg-type]
    surrogate = torch.minimum(ratio * advantage, clipped_ratio * advantage)
    squared_error = (value - target).square()
    if clip_range_vf:
        clipped = value.clamp(old_value - clip_range_vf, old_value + clip_range_vf)
        squared_error = torch.maximum(squared_error, (clipped - target).square())
    return Losses(
        policy=-surrogate.mean(),
        value=squared_error.mean(),
        entropy=entropy.mean(),
        approx_kl=(ratio - 1 - log_ratio).mean(),
        clip_fraction=((ratio - 1).abs() > clip_range).float().mean(),
    )

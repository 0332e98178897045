"""A learning rate that follows the KL, as in rsl_rl (Rudin et al., 2021, arXiv:2109.11978)."""

import torch
from torch import Tensor

LOWEST_RATE = 1e-5
HIGHEST_RATE = 1e-2
FACTOR = 1.5


def adapted_rate(rate: Tensor, kl: Tensor, desired_kl: float) -> Tensor:
    """Lower where the KL is over twice the desired one, and higher where it is under half of it."""
    lowered = (rate / FACTOR).clamp(min=LOWEST_RATE).minimum(rate)
    raised = (rate * FACTOR).clamp(max=HIGHEST_RATE).maximum(rate)
    return torch.where(kl > 2 * desired_kl, lowered, torch.where((kl > 0) & (kl < desired_kl / 2), raised, rate))

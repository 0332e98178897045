"""Rainbow's losses, for each row of a batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from reverie.agents.rainbow.networks import expected_values
from reverie.maths.categorical import beyond_support, project


class RowLosses(NamedTuple):
    losses: Tensor
    priorities: Tensor
    q_values: Tensor  # of the actions taken
    beyond_support: Tensor  # bool: the target's mean lies outside


def next_policy(q_values: Tensor, prior: Tensor, beta: float | Tensor) -> tuple[Tensor, Tensor]:
    """The policy that targets follow, and what it costs. With `beta` 0 it is greedy, and free.

    MIRL's is π ∝ prior exp(β Q), at the cost KL(π ‖ prior) / β. Its mean Q less that cost is the
    soft value ln(Σ prior exp(β Q)) / β (Grau-Moya et al., 2019). Split so, it also serves double Q,
    where another network values π, and distributions, which π mixes and the cost shifts.
    """
    if not isinstance(beta, Tensor) and not beta:
        greedy = torch.zeros_like(q_values).scatter_(1, q_values.argmax(1, keepdim=True), 1)
        return greedy, q_values.new_zeros(len(q_values))
    # In float64: at a small β, the cost is a tiny difference times a huge factor.
    gaps = (q_values - q_values.amax(1, keepdim=True)).double()
    logits = prior.log() + beta * gaps
    policy = logits.softmax(1)
    return policy.float(), ((policy * gaps).sum(1) - logits.logsumexp(1) / beta).float()


def q_losses(
    *,
    outputs: Tensor,  # [batch, options, atoms], of the online network at s
    actions: Tensor,  # [batch] long
    returns: Tensor,  # [batch]
    discounts: Tensor,  # [batch]
    target_outputs: Tensor,  # [batch, options, atoms], of the target network at s'
    policy: Tensor,  # [batch, options], at s'
    support: Tensor,
    kl: bool,
) -> RowLosses:
    """Huber loss to R + Γ Q'; or with several atoms, the cross-entropy or KL to the projected R + Γ Z'."""
    taken = outputs[torch.arange(len(actions), device=actions.device), actions]
    q_values = expected_values(taken.detach(), support)
    mean_target = returns + discounts * (policy * expected_values(target_outputs, support)).sum(1)
    if outputs.shape[-1] == 1:
        losses = torch.nn.functional.huber_loss(taken[:, 0], mean_target, reduction="none")
        return RowLosses(losses, (q_values - mean_target).abs(), q_values, torch.zeros_like(actions, dtype=torch.bool))
    target = project((policy[..., None] * target_outputs.softmax(-1)).sum(1), returns, discounts, support)
    losses = -(target * taken.log_softmax(-1)).sum(1)
    if kl:
        losses = losses + torch.xlogy(target, target).sum(1)
    return RowLosses(losses, losses.detach(), q_values, beyond_support(mean_target, support))

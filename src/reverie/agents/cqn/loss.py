"""CQN's losses, with all levels in one pass. `reference.py` defines the result, level by level."""

from typing import NamedTuple

import torch
from torch import Tensor

from reverie.agents.cqn.networks import CQNPolicy, Critic, Features, Pair
from reverie.maths.categorical import beyond_support, project

# Multiplications that scoring one bin takes. With fewer, grouping rows by their bins costs more than it saves.
WORTH_GROUPING = 1_200_000


class Rows(NamedTuple):
    features: Features
    code: Tensor  # [levels, batch, dimensions]: the bins of the action taken
    returns: Tensor
    discounts: Tensor
    next_features: Features
    tie_bins: Tensor  # like `code`
    demonstrated: Tensor | None  # [batch], 1 or 0; None in a run without demonstrations


class Losses(NamedTuple):
    td: Tensor
    dominance: Tensor
    margin: Tensor
    edge_share: Tensor
    q_values: Tensor  # [levels], of the bins taken


def pick(per_bin: Tensor, code: Tensor) -> Tensor:
    """[..., bins, n] at the bins of `code`, as [..., 1, n]."""
    return per_bin.gather(-2, code[..., None, None].expand(*code.shape, 1, per_bin.shape[-1]))


def _logits_of(streams: Pair, code: Tensor) -> Tensor:
    return (streams[0] + pick(streams[1], code)).squeeze(-2)


def _taken_logits(critic: Critic, features: Features, code: Tensor) -> Tensor:
    projected = critic.project(features)
    can_vary = code.is_cpu and not torch.compiler.is_compiling()  # each new size of a group would be compiled anew
    if can_vary and code[..., 0].numel() * critic.advantage.head.in_features * critic.atoms >= WORTH_GROUPING:
        return critic.taken(projected, code)
    return _logits_of(critic.along(projected, code), code)


def imitation_losses(probabilities: Tensor, code: Tensor, support: Tensor, margin: float) -> Pair:
    """For [..., bins, atoms] with cumulative sums F, and the demonstrated bin k*, the means over bins k of

    dominance = Σ_atoms max(0, F[k*] - F[k])
    margin    = max(0, margin - (Q[k*] - Q[k])), and 0 for k* itself
    """
    cumulative, q_values = probabilities.cumsum(-1), probabilities @ support[:, None]
    dominance = (pick(cumulative, code) - cumulative).relu().sum(-1).mean(-1)
    shortfall = (margin - pick(q_values, code) + q_values).relu().squeeze(-1)
    return dominance, shortfall.mean(-1) - margin / shortfall.shape[-1]


def batched_losses(policy: CQNPolicy, rows: Rows) -> Losses:
    critic, target, support = policy.critic, policy.target, policy.support
    with torch.no_grad():
        next_code, _ = critic.search(critic.project(rows.next_features), support, rows.tie_bins)
        ahead = _taken_logits(target, rows.next_features, next_code).softmax(-1)
        wanted = project(ahead, rows.returns[:, None], rows.discounts[:, None], support)
        beyond = beyond_support(rows.returns[:, None] + rows.discounts[:, None] * (ahead @ support), support)
    if rows.demonstrated is None:
        logits = _taken_logits(critic, rows.features, rows.code)
        dominance = margin = logits.new_zeros(())
    else:
        streams = critic.along(critic.project(rows.features), rows.code)
        logits, shares = _logits_of(streams, rows.code), rows.demonstrated / rows.demonstrated.sum().clamp(min=1)
        both = imitation_losses((streams[0] + streams[1]).softmax(-1), rows.code, support, policy.config.margin)
        dominance, margin = (loss.mean((0, 2)) @ shares for loss in both)
    log_probabilities = logits.log_softmax(-1)
    td = -(wanted * log_probabilities).sum() / rows.code.numel()
    q_values = (log_probabilities.detach().exp() @ support).mean((1, 2))
    return Losses(td, dominance, margin, beyond.float().mean(), q_values)

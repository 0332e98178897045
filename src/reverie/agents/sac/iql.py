"""Implicit Q-learning: Kostrikov et al. (2021), arXiv:2110.06169. It never values an action outside the data."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from reverie.agents.sac.networks import SACPolicy
from reverie.agents.stock import Batch
from reverie.maths.categorical import project
from reverie.nn.batch_norm import Statistics
from reverie.nn.encoders import Tensors

LARGEST_WEIGHT = 100.0
LOG_STD_AFTERWARDS = -2.5  # with which SAC then begins to explore


@dataclass(kw_only=True)
class IQLBatch(Batch):
    """Rows from the demonstrations. Tensors are [batch] unless they say otherwise, and values are in scaled rewards."""

    observation: Tensors  # as stored, with pictures shifted at random
    action: Tensor  # [batch, dimensions], in [-1, 1]
    q_target: Tensor  # R + Γ V(s')
    delayed_q_value: Tensor  # the lower target critic's, for `action`
    # With gradients.
    value: Tensor  # V(s)
    outputs: list[Tensor]  # each critic's [batch, atoms or 1]
    greedy_action: Tensor  # like `action`
    log_std: Tensor  # likewise


def iql_batch(
    policy: SACPolicy, target: nn.ModuleList, value: nn.Module, now: Tensors, ahead: Tensors, inputs: Tensors
) -> IQLBatch:
    """From the observations at both ends of the drawn steps, and the rest of an update's `inputs`."""
    features = policy.features(now)
    rows = torch.cat([features, inputs["actions"]], 1)
    with torch.no_grad():
        next_value = value(policy.features(ahead), Statistics.BATCH)[:, 0]
        first, second = (policy.q_value(critic(rows, Statistics.BATCH)) for critic in target)
    mean, log_std = policy.actor(features, Statistics.TRACKED).chunk(2, dim=1)
    return IQLBatch(
        observation=now,
        action=inputs["actions"],
        q_target=inputs["returns"] / policy.reward_scale + inputs["discounts"] * next_value,
        delayed_q_value=torch.minimum(first, second),
        value=value(features, Statistics.BATCH)[:, 0],
        outputs=[critic(rows, Statistics.TRACKED) for critic in policy.critics],
        greedy_action=mean.tanh(),
        log_std=log_std,
    )


def iql_terms(batch: IQLBatch, policy: SACPolicy) -> dict[str, Tensor]:
    """With the advantage u = Q'(s, a) - V(s), κ = `expectile` and β = `advantage_weight`:

    value  = E |κ - 1(u < 0)| u²
    td     = Σ_critics ½ E (Q - y)², or with `distributional` the cross-entropy to y, shared between two atoms
    policy = E w |greedy action - a|², where w ∝ min(exp(β u), 100) is held constant and has a mean of 1
    spread = E (ln σ + 2.5)²
    """
    config = policy.config
    advantage = batch.delayed_q_value - batch.value
    side = torch.where(advantage < 0, 1 - config.expectile, config.expectile)
    if config.distributional:
        any_distribution = torch.full_like(batch.outputs[0], 1 / config.n_atoms)
        target = project(any_distribution, batch.q_target, torch.zeros_like(batch.q_target), policy.support)
        errors = [-(target * outputs.log_softmax(-1)).sum(-1) for outputs in batch.outputs]
    else:
        errors = [0.5 * (policy.q_value(outputs) - batch.q_target).square() for outputs in batch.outputs]
    weights = (config.advantage_weight * advantage.detach()).exp().clamp(1e-20, LARGEST_WEIGHT)
    distance = (batch.greedy_action - batch.action).square().sum(1)
    batch.metrics |= {"q_value": batch.delayed_q_value.mean(), "action_error": distance.detach().mean()}
    return {
        "value": (side * advantage.square()).mean(),
        "td": (errors[0] + errors[1]).mean(),
        "policy": (weights * distance).mean() / weights.mean(),
        "spread": (batch.log_std - LOG_STD_AFTERWARDS).square().mean(),
    }

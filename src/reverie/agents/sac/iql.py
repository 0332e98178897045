"""Implicit Q-learning: Kostrikov et al. (2021), arXiv:2110.06169. It never values an action outside the data."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from reverie.agents.components.batch import Batch, LossBatch
from reverie.agents.sac.cloning import bend, spread_error
from reverie.agents.sac.networks import Network, SACPolicy
from reverie.maths.categorical import project
from reverie.nn.batch_norm import Statistics
from reverie.nn.encoders import Tensors

LARGEST_WEIGHT = 100.0


@dataclass(kw_only=True)
class IQLBatch(LossBatch):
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
    bend: Tensor | None = None  # with `straightness`, a scalar: how far the actor is from linear, weighted


def value_network(agent: Any, stock: type) -> Network:
    """V. Warns a subclass that has changed only the losses which come after the first step."""
    kind, config = type(agent), agent.config
    changed = [
        name for name in ("loss", "actor_loss", "offline_loss") if getattr(kind, name) is not getattr(stock, name)
    ]
    if changed and "offline_loss" not in changed:
        agent.setup.warn(
            f"Before its first step, {kind.__name__} learns by offline_loss, and not by its own {changed[0]}. "
            "Override offline_loss too."
        )
    return Network(config, agent.policy.feature_size, config.hidden_sizes, 1).to(agent.setup.device)


def iql_batch(
    policy: SACPolicy,
    target: nn.ModuleList,
    value: nn.Module,
    rows: Batch,
    now: Tensors,
    ahead: Tensors,
    returns: Tensor,
) -> IQLBatch:
    """From drawn rows, with the observations at both of their ends, and their scaled returns."""
    features = policy.features(now)
    taken = torch.cat([features, rows.action], 1)
    with torch.no_grad():
        next_value = value(policy.features(ahead), Statistics.BATCH)[:, 0]
        delayed = policy.lower_outputs(*policy.random_pair([critic(taken, Statistics.BATCH) for critic in target]))
    mean, log_std = policy.actor(features, Statistics.TRACKED).chunk(2, dim=1)
    return IQLBatch(
        rows=rows,
        observation=now,
        action=rows.action,
        q_target=returns + rows.discounts * next_value,
        delayed_q_value=policy.q_value(delayed),
        value=value(features, Statistics.BATCH)[:, 0],
        outputs=[critic(taken, Statistics.TRACKED) for critic in policy.critics],
        greedy_action=mean.tanh(),
        log_std=log_std,
        bend=bend(policy, features, rows),
    )


def iql_terms(batch: IQLBatch, policy: SACPolicy) -> dict[str, Tensor]:
    """With the advantage u = Q'(s, a) - V(s), κ = `expectile` and β = `advantage_weight`:

    value  = E |κ - 1(u < 0)| u²
    td     = Σ_critics ½ E (Q - y)², or with `distributional` the cross-entropy to y, shared between two atoms
    policy = E w |greedy action - a|², where w ∝ min(exp(β u), 100) is held constant and has a mean of 1
    spread = E (ln σ + 2.5)²
    bend   = the batch's, if it has one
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
    terms = {
        "value": (side * advantage.square()).mean(),
        "td": sum(errors[1:], errors[0]).mean(),
        "policy": (weights * distance).mean() / weights.mean(),
        "spread": spread_error(policy, batch.log_std),
    }
    return terms if batch.bend is None else terms | {"bend": batch.bend}

"""STORM's actor-critic, which learns from rollouts of latent states wherever they come from."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from reverie.agents.components.batch import Batch, LossBatch
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.imagination import Rollouts
from reverie.maths import two_hot
from reverie.maths.returns import lambda_returns
from reverie.nn.distributions import ActionDistribution

PERCENTILE_DECAY = 0.99


@dataclass(kw_only=True)
class ImaginedBatch(LossBatch):
    """Rollouts inside the world model. Tensors are [horizon, rollouts] unless they say otherwise."""

    latent: Tensor  # [horizon, rollouts, size]: codes, or observations
    summary: Tensor  # [horizon, rollouts, width]: of the steps before each latent
    action: Tensor  # [horizon, rollouts, action size]
    reward: Tensor
    weights: Tensor  # the chance that the episode has lasted until this step
    returns: Tensor  # the critic's λ-returns
    slow_returns: Tensor  # the slow critic's
    advantage: Tensor  # (returns - value) / max(least_return_scale, the running spread of the returns)
    # The actor's and the critic's, with gradients.
    distribution: ActionDistribution  # over horizon × rollouts rows
    value_logits: Tensor  # [horizon, rollouts, bins]
    action_value: Tensor | None = None  # for a pathwise gradient: what each action is worth, scaled like `advantage`


def actor_critic_loss(batch: ImaginedBatch, ent_coef: float) -> dict[str, Tensor]:
    """-ln π(a) A - η H(π) for the actor, and for the critic its cross-entropy to both λ-returns.

    Any `action_value` takes the place of ln π(a) A.
    """
    weights = batch.weights.flatten()
    if batch.action_value is None:
        log_prob = batch.distribution.log_prob(batch.action.flatten(0, 1))
        policy = -(log_prob * (weights * batch.advantage.flatten())).mean()
    else:
        policy = -(batch.action_value * batch.weights).mean()
    entropy = (batch.distribution.entropy() * weights).mean()
    cross_entropy = two_hot.cross_entropy(batch.value_logits, torch.stack([batch.returns, batch.slow_returns], -1))
    value, slow_value = (cross_entropy * batch.weights[..., None]).mean((0, 1)).unbind()
    batch.metrics |= {"policy_loss": policy, "value_loss": value, "slow_value_loss": slow_value}
    batch.metrics["entropy"] = entropy / weights.mean()
    return {"policy": policy, "entropy": -ent_coef * entropy, "value": value, "slow_value": slow_value}


def value_rollouts(
    rows: Batch,
    rollouts: Rollouts,
    config: STORMConfig,
    *,
    actor: nn.Module,
    critic: nn.Module,
    slow_critic: nn.Module,
    percentiles: Tensor,
    average: Callable[..., None],
) -> ImaginedBatch:
    """Works out returns and advantages, and moves the running `percentiles`, which `average` shares between ranks."""
    latents, summaries, going_on = rollouts.latents, rollouts.summaries, rollouts.going_on
    value_logits = critic(latents[:-1], summaries[:-1])
    with torch.no_grad():
        values = torch.cat([two_hot.decode(value_logits), two_hot.decode(critic(latents[-1:], summaries[-1:]))])
        slow = torch.cat([values[:1], two_hot.decode(slow_critic(latents[1:], summaries[1:]))])  # V[0] is never read
        discounts = config.gamma * going_on[..., None]
        both = lambda_returns(
            rollouts.rewards[..., None], discounts, torch.stack([values, slow], -1), config.gae_lambda
        )
        returns, slow_returns = both.unbind(-1)
        scale = _return_scale(returns, percentiles, average)
        ratio = scale.clamp(min=config.least_return_scale)
    rows.metrics |= {"imagined_return": returns[0].mean(), "return_scale": scale, "normalising_ratio": ratio}
    return ImaginedBatch(
        rows=rows,
        latent=latents[:-1],
        summary=summaries[:-1],
        action=rollouts.actions,
        reward=rollouts.rewards,
        weights=torch.cat([torch.ones_like(going_on[:1]), going_on[:-1].cumprod(0)]),
        returns=returns,
        slow_returns=slow_returns,
        advantage=(returns - values[:-1]) / ratio,
        distribution=actor(latents[:-1].flatten(0, 1), summaries[:-1].flatten(0, 1)),
        value_logits=value_logits,
    )


def _return_scale(returns: Tensor, running: Tensor, average: Callable[..., None]) -> Tensor:
    """Moves the running 5th and 95th percentiles towards this batch's, and returns their distance."""
    ordered = returns.flatten().sort().values
    tail = round(0.05 * (len(ordered) - 1))
    percentiles = torch.stack([ordered[tail], ordered[-1 - tail]])
    average(percentiles)
    running.lerp_(percentiles, 1 - PERCENTILE_DECAY)
    return running[1] - running[0]

"""The actor's and the critic's losses on imagined rollouts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from reverie.agents.storm.imagination import Rollouts
from reverie.agents.storm.networks import Critic, STORMPolicy
from reverie.maths import two_hot
from reverie.maths.returns import lambda_returns


class AgentLosses(NamedTuple):
    agent_loss: Tensor
    policy_loss: Tensor
    value_loss: Tensor
    slow_value_loss: Tensor
    entropy: Tensor
    imagined_return: Tensor
    return_scale: Tensor
    normalising_ratio: Tensor


def agent_losses(
    policy: STORMPolicy, slow_critic: Critic, rollouts: Rollouts, scale_of: Callable[[Tensor], Tensor]
) -> AgentLosses:
    """With G and Ḡ the λ-returns of the critic and of the slow critic, and S = scale_of(G):

        -ln π(a) sg((G - V) / max(1, S)) - η H(π) + CE(V, sg G) + CE(V, sg Ḡ)

    Each step is weighted by the chance that the episode has lasted until then.
    """
    config, latents, summaries = policy.config, rollouts.latents, rollouts.summaries
    logits = policy.critic(latents[:-1], summaries[:-1])
    with torch.no_grad():
        own = torch.cat([two_hot.decode(logits), two_hot.decode(policy.critic(latents[-1:], summaries[-1:]))])
        slow = torch.cat([own[:1], two_hot.decode(slow_critic(latents[1:], summaries[1:]))])  # V[0] is never read
        rewards, going_on = rollouts.rewards[..., None], rollouts.going_on
        returns = lambda_returns(
            rewards, config.gamma * going_on[..., None], torch.stack([own, slow], -1), config.gae_lambda
        )
        weights = torch.cat([torch.ones_like(going_on[:1]), going_on[:-1].cumprod(0)])
        scale = scale_of(returns[..., 0])
        ratio = scale.clamp(min=1)
        advantages = (returns[..., 0] - own[:-1]) / ratio
    distribution = policy.actor(latents[:-1].flatten(0, 1), summaries[:-1].flatten(0, 1))
    policy_loss = -(distribution.log_prob(rollouts.actions.flatten(0, 1)) * (weights * advantages).flatten()).mean()
    entropy = (distribution.entropy() * weights.flatten()).mean()
    value_loss, slow_loss = (two_hot.cross_entropy(logits, returns) * weights[..., None]).mean((0, 1)).unbind()
    total = policy_loss - config.ent_coef * entropy + value_loss + slow_loss
    return AgentLosses(
        total, policy_loss, value_loss, slow_loss, entropy / weights.mean(), returns[0, :, 0].mean(), scale, ratio
    )

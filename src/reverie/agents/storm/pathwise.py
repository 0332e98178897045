"""The actor's gradient through one step of the world model, as in SVG(1) (Heess et al., arXiv:1510.09142)."""

import torch
from torch import Tensor, nn

from reverie.agents.storm.actor_critic import ImaginedBatch
from reverie.agents.storm.networks import STORMPolicy
from reverie.maths import two_hot
from reverie.nn.modes import evaluating


def action_values(policy: STORMPolicy, critic: nn.Module, batch: ImaginedBatch, following: Tensor) -> Tensor:
    """[horizon, rollouts]: r + γ c V(s') for each imagined action, with its gradient for the actor.

    `following` are the latents that those actions led to. The model reads the rollouts again, all steps at once.
    """
    world, distribution, (horizon, count) = policy.world, batch.distribution, batch.weights.shape
    mean, std = distribution.mean, distribution.log_std.exp()
    noise = ((batch.action.flatten(0, 1) - mean) / std).detach()
    actions = policy.actor.clip(mean + std * noise).view_as(batch.action)
    positions = torch.arange(horizon, device=actions.device).expand(count, horizon)
    with evaluating(world):
        tokens = world.tokens(batch.latent, actions).transpose(0, 1)
        summary = world.transformer(tokens, positions).transpose(0, 1).flatten(0, 1)
        expected = world.follow(batch.latent.flatten(0, 1), summary, None)
        reward, going_on = world.outcomes(summary)
    reached = following.flatten(0, 1) + (expected - expected.detach())
    value = two_hot.decode(critic(reached, summary))
    return (reward + policy.config.gamma * going_on * value).view(horizon, count)

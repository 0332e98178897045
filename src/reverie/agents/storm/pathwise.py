"""The actor's gradient through one step of the world model, as in SVG(1) (Heess et al., arXiv:1510.09142)."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from reverie.agents.storm.actor_critic import ImaginedBatch
from reverie.agents.storm.networks import STORMPolicy
from reverie.agents.storm.transformer import context_positions
from reverie.core.errors import InputError
from reverie.core.user_code import overrides
from reverie.maths import two_hot
from reverie.nn.encoders import Tensors
from reverie.nn.modes import evaluating

if TYPE_CHECKING:
    from reverie.agents.storm.algorithm import STORM

_MOST_JOINTS_FOR_THE_SCORE = 2
_SEE_THE_ADVANTAGE = ("loss", "imagined_batch", "update_agent")


def is_pathwise(agent: "STORM", stock: "type[STORM]") -> bool:
    """As `actor_gradient` says. The score's noise grows with the joints, but it relies less on the critic.

    With auto, a subclass that may change the rewards or the advantages keeps the score, which alone reads them.
    """
    config, actions = agent.config, agent.setup.actions
    is_possible = config.predicts == "observations" and not (actions.choices or agent.setup.observations.images)
    if config.actor_gradient == "auto":
        is_stock = not overrides(agent, stock, *_SEE_THE_ADVANTAGE)
        return is_possible and is_stock and actions.size > _MOST_JOINTS_FOR_THE_SCORE
    if config.actor_gradient == "pathwise" and not is_possible:
        raise InputError(
            "actor_gradient pathwise needs predicts to be observations, and those and the actions to be all real "
            "numbers. Set it to score."
        )
    return config.actor_gradient == "pathwise"


def action_values(policy: STORMPolicy, critic: nn.Module, batch: ImaginedBatch, following: Tensor) -> Tensor:
    """[horizon, rollouts]: r + γ c V(s') for each imagined action, with its gradient for the actor.

    `following` are the latents that those actions led to. The model reads the steps again, and no gradient
    comes back to one from those after it.
    """
    world, latent = policy.world, batch.latent.flatten(0, 1)
    mean, std = batch.distribution.mean, batch.distribution.log_std.exp()
    noise = ((batch.action.flatten(0, 1) - mean) / std).detach()
    with evaluating(world):
        tokens = world.tokens(latent, policy.actor.clip(mean + std * noise))
        summary = _summaries(policy, batch.rows.contexts, tokens.unflatten(0, batch.weights.shape)).flatten(0, 1)
        expected = world.follow(latent, summary, None)
        reward, going_on = world.outcomes(summary)
    reached = following.flatten(0, 1) + (expected - expected.detach())
    value = two_hot.decode(critic(reached, summary))
    return (reward + policy.config.gamma * going_on * value).view_as(batch.weights)


def _summaries(policy: STORMPolicy, contexts: Tensors, tokens: Tensor) -> Tensor:
    """Those of imagined steps, [horizon, rollouts, width], each after its context and its rollout so far."""
    world, slots, horizon = policy.world, contexts["actions"].shape[1], len(tokens)
    with torch.no_grad():
        real = world.tokens(policy.seen_in(contexts, None)[:, :slots], contexts["actions"])
    positions = context_positions(contexts["length"] + horizon, slots + horizon)
    summaries = world.transformer.with_fixed_past(torch.cat([real, tokens.transpose(0, 1)], 1), positions)
    return summaries[:, slots:].transpose(0, 1)

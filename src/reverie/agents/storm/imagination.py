"""Rollouts of the actor inside the world model. Nothing is decoded, and no gradient flows."""

from typing import NamedTuple

import torch
from torch import Tensor

from reverie.agents.storm.networks import STORMPolicy
from reverie.agents.storm.transformer import CachedPass
from reverie.nn.encoders import Tensors


class Draws(NamedTuple):
    """Every random number that imagination needs."""

    context: Tensor  # [batch, context + 1, variables], uniform
    latents: Tensor  # [horizon, batch, variables], uniform
    actions: Tensor  # [horizon, batch, action size], as `ActionDistribution.sample` takes it

    @classmethod
    def for_rollouts(cls, policy: STORMPolicy, count: int) -> "Draws":
        """From PyTorch's generator, for `count` rollouts."""
        config, layout, device = policy.config, policy.action_layout, policy.device
        choices = torch.rand(config.horizon, count, len(layout.choices), device=device)
        values = torch.randn(config.horizon, count, layout.continuous_size, device=device)
        return cls(
            torch.rand(count, config.imagination_context + 1, policy.world.draws, device=device),
            torch.rand(config.horizon, count, policy.world.draws, device=device),
            torch.cat([choices, values], -1),
        )


class Rollouts(NamedTuple):
    """What was imagined."""

    latents: Tensor  # [horizon + 1, batch, size]: codes, or observations
    summaries: Tensor  # [horizon + 1, batch, width]: of the steps before each latent
    actions: Tensor  # [horizon, batch, action size], before they were clipped
    rewards: Tensor  # [horizon, batch]
    going_on: Tensor  # [horizon, batch]: the chance that the episode outlasts that step


@torch.no_grad()
def imagine(policy: STORMPolicy, contexts: Tensors, noise: Draws) -> Rollouts:
    """Goes on from each context for `horizon` steps. The transformer's keys and values are cached."""
    world, lengths = policy.world, contexts["length"]
    slots = contexts["actions"].shape[1]
    seen = policy.seen_in(contexts, noise.context, frozen=True)
    cached = CachedPass(world.transformer, lengths, slots, len(noise.actions))
    summary = cached.extend(world.tokens(seen[:, :slots], contexts["actions"]))
    summaries, actions = [torch.where(lengths[:, None] > 0, summary, world.start)], []
    on_prior = policy.config.act_on == "prior"
    codes = [world.follow(seen[:, -1], summaries[0], noise.context[:, -1]) if on_prior else seen[:, -1]]
    for latent_noise, action_noise in zip(noise.latents, noise.actions, strict=True):
        actions.append(policy.actor(codes[-1], summaries[-1]).sample(action_noise))
        summaries.append(cached.extend(world.tokens(codes[-1], policy.actor.clip(actions[-1]))[:, None]))
        codes.append(world.follow(codes[-1], summaries[-1], latent_noise))
    latents, stacked = torch.stack(codes), torch.stack(summaries)
    outcomes = world.outcomes(world.with_events(stacked[1:], latents[:-1], latents[1:]))
    return Rollouts(latents, stacked, torch.stack(actions), *outcomes)

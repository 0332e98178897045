"""Rollouts of the actor inside the world model. Nothing is decoded, and no gradient flows."""

from typing import NamedTuple

import torch
from torch import Tensor

from reverie.agents.storm.networks import STORMPolicy
from reverie.agents.storm.transformer import CachedPass, context_positions
from reverie.nn.encoders import Tensors


class Noise(NamedTuple):
    context: Tensor  # [batch, context + 1, variables], uniform
    latents: Tensor  # [horizon, batch, variables], uniform
    actions: Tensor  # [horizon, batch, action size], as `ActionDistribution.sample` takes it

    @classmethod
    def draw(cls, policy: STORMPolicy, count: int) -> "Noise":
        config, layout, device = policy.config, policy.action_layout, policy.device
        choices = torch.rand(config.horizon, count, len(layout.choices), device=device)
        values = torch.randn(config.horizon, count, layout.continuous_size, device=device)
        return cls(
            torch.rand(count, config.imagination_context + 1, config.latent_variables, device=device),
            torch.rand(config.horizon, count, config.latent_variables, device=device),
            torch.cat([choices, values], -1),
        )


class Rollouts(NamedTuple):
    latents: Tensor  # [horizon + 1, batch, ...]: codes, or one-hot rows
    summaries: Tensor  # [horizon + 1, batch, width]: of the steps before each latent
    actions: Tensor  # [horizon, batch, action size], before they were clipped
    rewards: Tensor  # [horizon, batch]
    going_on: Tensor  # [horizon, batch]: the chance that the episode outlasts that step


def _rollouts(policy: STORMPolicy, latents: Tensor, summaries: list[Tensor], actions: list[Tensor]) -> Rollouts:
    stacked = torch.stack(summaries)
    return Rollouts(latents, stacked, torch.stack(actions), *policy.world.outcomes(stacked[1:]))


@torch.no_grad()
def imagine_plainly(policy: STORMPolicy, contexts: Tensors, noise: Noise) -> Rollouts:
    """Defines the result: every step runs the transformer over the whole sequence so far."""
    world, taken = policy.world, contexts["actions"]
    latents, summary = policy.read(contexts, noise.context)
    summaries, actions = [summary], []
    for step, (latent_noise, action_noise) in enumerate(zip(noise.latents, noise.actions, strict=True), 1):
        actions.append(policy.actor(latents[:, -1], summaries[-1]).sample(action_noise))
        taken = torch.cat([taken, policy.actor.clip(actions[-1])[:, None]], 1)
        positions = context_positions(contexts["length"] + step, taken.shape[1])
        summaries.append(world.transformer(world.tokens(latents, taken), positions)[:, -1])
        following = world.latents.one_hot(world.latents.pick(world.prior(summaries[-1]), latent_noise))
        latents = torch.cat([latents, following[:, None]], 1)
    return _rollouts(policy, latents[:, -len(summaries) :].transpose(0, 1), summaries, actions)


@torch.no_grad()
def imagine(policy: STORMPolicy, contexts: Tensors, noise: Noise) -> Rollouts:
    """The same, with cached keys and values, frozen encoders, and latents kept as codes."""
    world, latents, lengths = policy.world, policy.world.latents, contexts["length"]
    slots = contexts["actions"].shape[1]
    logits = world.codec.encode_frozen(policy.frames_of(contexts)).unflatten(0, (len(lengths), -1))
    seen = latents.pick(logits, noise.context[:, : logits.shape[1]])
    cached = CachedPass(world.transformer, lengths, slots, len(noise.actions))
    summary = cached.extend(world.tokens(seen[:, :slots], contexts["actions"]))
    summaries, actions = [torch.where(lengths[:, None] > 0, summary, world.start)], []
    on_prior = policy.config.act_on == "prior"
    codes = [latents.pick(world.prior(summaries[0]), noise.context[:, -1]) if on_prior else seen[:, -1]]
    for latent_noise, action_noise in zip(noise.latents, noise.actions, strict=True):
        actions.append(policy.actor(codes[-1], summaries[-1]).sample(action_noise))
        summaries.append(cached.extend(world.tokens(codes[-1], policy.actor.clip(actions[-1]))[:, None]))
        codes.append(latents.pick(world.prior(summaries[-1]), latent_noise))
    return _rollouts(policy, torch.stack(codes), summaries, actions)

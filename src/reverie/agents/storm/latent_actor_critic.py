"""STORM's actor-critic without its world model, for latent states that come from a model of the user's own."""

import copy
import types
from typing import Any

import torch
from torch import Tensor, nn

from reverie.agents.components.batch import Batch
from reverie.agents.components.descent import Descent
from reverie.agents.storm.actor_critic import actor_critic_loss, value_rollouts
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.imagination import Rollouts
from reverie.agents.storm.layers import blocks
from reverie.agents.storm.networks import Actor, Critic
from reverie.config.fields import Field, Rule, coerce
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError, diverged, suggest
from reverie.distributed.ranks import ALONE
from reverie.envs.spaces import describe_env
from reverie.maths import two_hot
from reverie.nn.optimisers import AdamW, polyak_update

_SETTINGS = (
    *("hidden_sizes", "n_bins", "gamma", "gae_lambda", "ent_coef"),
    *("actor_learning_rate", "actor_max_grad_norm", "tau"),
)
_MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class _Body(nn.Module):
    """Takes the place of STORM's hidden layers, whose state is a latent and a summary. Here the summary is empty."""

    def __init__(self, latent_size: int, config: STORMConfig) -> None:
        super().__init__()
        self.layers = blocks(latent_size, config.hidden_sizes)

    def forward(self, latent: Tensor, summary: Tensor) -> Tensor:
        return self.layers(latent)


class LatentActorCritic(nn.Module):
    """STORM's actor and critic, which learn from rollouts that you imagine with a model of your own.

    `settings` are STORM's `hidden_sizes`, `n_bins`, `gamma`, `gae_lambda`, `ent_coef`, `actor_learning_rate`,
    `actor_max_grad_norm` and `tau`. It draws from PyTorch's generator, and `state_dict` includes its optimiser.
    """

    percentiles: Tensor

    def __init__(self, latent_size: int, action_space: Any, *, device: Any = "cpu", **settings: Any) -> None:
        super().__init__()
        for name in settings.keys() - set(_SETTINGS):
            raise InputError(f"The actor-critic has no setting '{name}'.{suggest(name, _SETTINGS)}")
        self.config = STORMConfig(**settings)
        self.latent_size = coerce(Field("latent_size", int, 1, Rule("", low=1)), latent_size)
        spaces = types.SimpleNamespace(observation_space=action_space, action_space=action_space)
        self.layout = ActionLayout(describe_env(spaces).action_space)
        self.actor = Actor(self.config, self.layout, _Body(self.latent_size, self.config))
        self.critic = Critic(self.config, _Body(self.latent_size, self.config))
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("percentiles", torch.zeros(2))
        self.to(device)
        trained = [each for each in self.parameters() if each.requires_grad]
        self.optimiser = AdamW(trained, self.config.actor_learning_rate, eps=1e-5)

    @torch.no_grad()
    def act(self, latents: Tensor, *, greedy: bool = False) -> Tensor:
        """[batch, action size] for [batch, latent size]: each choice's index, then each continuous value.

        Continuous values are in units where the bounds are ±1, and a sampled one may lie beyond them. Give `update`
        these rows as they are, and your model what `clip` makes of them.
        """
        _require_shape("latents", latents, (len(latents), self.latent_size))
        distribution = self.actor(latents, latents[:, :0])
        if greedy:
            return distribution.mode()
        choices = torch.rand(len(latents), len(self.layout.choices), device=latents.device)
        values = torch.randn(len(latents), self.layout.continuous_size, device=latents.device)
        return distribution.sample(torch.cat([choices, values], 1))

    def clip(self, actions: Tensor) -> Tensor:
        """Rows from `act`, within their bounds."""
        return self.actor.clip(actions)

    def decode(self, action: Tensor) -> Any:
        """One row from `act`, as an action that the environment takes."""
        return self.layout.decode(self.clip(action).cpu().numpy())

    @torch.no_grad()
    def value(self, latents: Tensor) -> Tensor:
        """The critic's estimate for each latent, in units of return."""
        return two_hot.decode(self.critic(latents, latents[..., :0]))

    def update(self, latents: Tensor, actions: Tensor, rewards: Tensor, terminated: Tensor) -> dict[str, float]:
        """Takes one step on rollouts of the present policy, and returns diagnostics. No gradient reaches your model.

        `latents` are [horizon + 1, batch, latent size], and `actions` [horizon, batch, action size]. `rewards` and
        `terminated` are [horizon, batch], and say what each action led to; `terminated` may be a probability.
        """
        if rewards.ndim != 2:
            raise InputError(f"rewards must be [horizon, batch], but has shape {tuple(rewards.shape)}.")
        horizon, batch = rewards.shape
        _require_shape("latents", latents, (horizon + 1, batch, self.latent_size))
        _require_shape("actions", actions, (horizon, batch, self.layout.size))
        _require_shape("terminated", terminated, (horizon, batch))
        latents, actions, rewards, ends = (each.detach().float() for each in (latents, actions, rewards, terminated))
        if not all(each.isfinite().all() for each in (latents, actions, rewards, ends)):
            raise InputError("The rollouts hold NaN or infinity, so nothing was learned from them. Check your model.")
        config = self.config
        valued = value_rollouts(
            Batch({}, latents.device),
            Rollouts(latents, latents[..., :0], actions, rewards, 1 - ends),
            config,
            actor=self.actor,
            critic=self.critic,
            slow_critic=self.slow_critic,
            percentiles=self.percentiles,
            average=ALONE.average,
        )
        loss = torch.stack(list(actor_critic_loss(valued, config.ent_coef).values())).sum()
        norm = Descent(self.optimiser)(loss, max_norm=config.actor_max_grad_norm)
        if not norm.isfinite():
            raise diverged("the loss or its gradient")
        polyak_update(self.slow_critic, self.critic, config.tau)
        results = valued.metrics | {"agent_loss": loss, "agent_gradient_norm": norm}
        return {name: value.item() for name, value in results.items()}

    def get_extra_state(self) -> dict[str, list[Tensor]]:
        """The optimiser's moments, for `state_dict`."""
        moments = {name: self.optimiser.state.get(each) for name, each in self.named_parameters()}
        return {name: [own[key] for key in _MOMENTS] for name, own in moments.items() if own}

    def set_extra_state(self, state: dict[str, list[Tensor]]) -> None:
        """The reverse of `get_extra_state`."""
        self.optimiser.state.clear()
        for name, moments in state.items():
            parameter = self.get_parameter(name)
            copies = [each.to(parameter.device, copy=True) for each in moments]
            self.optimiser.state[parameter] = dict(zip(_MOMENTS, copies, strict=True))


def _require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise InputError(f"{name} must have shape {shape}, but has {tuple(tensor.shape)}.")

"""STORM's policy: the world model, which turns a context into a state, and the actor and critic that read it."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.policy import PolicyModule
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.layers import StateMLP, zeroed_linear
from reverie.agents.storm.transformer import context_positions
from reverie.agents.storm.world_model import make_world
from reverie.core.actions import ActionLayout
from reverie.core.masks import MASK
from reverie.core.observations import ObservationLayout
from reverie.maths import two_hot
from reverie.nn.distributions import ActionDistribution, ActionHead, draw_noise
from reverie.nn.encoders import Tensors, to_tensors
from reverie.nn.layers import initialise_orthogonally

SMALLEST_STD = 0.1  # of half an action's range; a narrower policy gives the score function too much variance


class Actor(nn.Module):
    """From a state to a distribution over actions."""

    limits: Tensor

    def __init__(self, config: STORMConfig, layout: ActionLayout, body: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.head = ActionHead(config.hidden_sizes[-1], layout, squash=True, state_dependent_std=True, log_std_init=0.0)
        initialise_orthogonally(self.head, 0.01)
        limits = [*layout.choices, *(1 if is_bounded else math.inf for is_bounded in layout.bounded)]
        self.register_buffer("limits", torch.tensor(limits, dtype=torch.float32), persistent=False)

    def forward(self, latent: Tensor, summary: Tensor, mask: Tensor | None = None) -> ActionDistribution:
        """Continuous values are Gaussian, with a mean within their bounds and a std from 0.1 to 1."""
        head = self.head
        logits, mean, spread = head.linear(self.body(latent, summary)).float().split(head.widths, dim=1)
        if head.continuous_size:
            # Like tanh, but a mean that an early, wrong model drove to a bound keeps a gradient to come back by.
            mean = torch.where(head.squashed, mean * (1 + mean.square()).rsqrt(), mean)
            spread = (SMALLEST_STD + (1 - SMALLEST_STD) * (spread + 2).sigmoid()).log()
        return ActionDistribution(head, head.choice_log_probs(logits, mask), mean, spread, mask is not None)

    def clip(self, raw: Tensor) -> Tensor:
        """Raw rows as actions, within their bounds."""
        return raw.clamp(-self.limits, self.limits) if self.head.continuous_size else raw


class Critic(nn.Module):
    """From a state to the logits of its value's bins."""

    def __init__(self, config: STORMConfig, body: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.head = zeroed_linear(config.hidden_sizes[-1], config.n_bins)

    def forward(self, latent: Tensor, summary: Tensor) -> Tensor:
        """[..., bins]."""
        return self.head(self.body(latent, summary))


class STORMPolicy(PolicyModule):
    """Its inputs are contexts, as `memory.sequences.draw_contexts` gives them. They are encoded afresh each time."""

    critic_parts = ("critic",)
    config: STORMConfig

    def __init__(self, config: STORMConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        self.world = make_world(config, observations, actions)
        self.actor = Actor(config, actions, StateMLP(config, self.world.entry))
        self.critic = Critic(config, StateMLP(config, self.world.entry))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def parameters_outside(self, *parts: str) -> list[Tensor]:
        """All but those of these attributes."""
        return [each for name, each in self.named_parameters() if name.partition(".")[0] not in parts]

    def blank_memory(self, count: int) -> Tensors:
        """The carried state is the episode's latest observations and actions."""
        slots = self.config.acting_context
        actions, length = np.zeros((count, slots, self.action_layout.size), np.float32), np.zeros(count, np.int64)
        frames = self.observation_layout.zeros(count, slots)
        frames.pop(MASK, None)
        return to_tensors(frames | {"actions": actions, "length": length}, self.device)

    def recall(self, observations: Tensors, memory: Tensors) -> Tensors:
        """Each context, with the new observation at its end."""
        seen = self.observation_layout.seen
        return memory | observations | {key: torch.cat([memory[key], observations[key][:, None]], 1) for key in seen}

    def remember(self, inputs: Tensors, actions: Tensor) -> Tensors:
        """Each context moves on by a step."""
        return {key: inputs[key][:, 1:] for key in self.observation_layout.seen} | {
            "actions": torch.cat([inputs["actions"][:, 1:], actions[:, None]], 1),
            "length": (inputs["length"] + 1).clamp(max=self.config.acting_context),
        }

    def seen_in(self, contexts: Tensors, uniform: Tensor | None, *, frozen: bool = False) -> Tensor:
        """The latents of each context's observations: on the prior, of all but the newest."""
        count = contexts["actions"].shape[1] + (self.config.act_on == "posterior")
        frames = {key: contexts[key][:, :count].flatten(0, 1) for key in self.observation_layout.seen}
        draws = None if uniform is None else uniform[:, :count].flatten(0, 1)
        return self.world.see(frames, draws, frozen=frozen).unflatten(0, (-1, count))

    def read(self, contexts: Tensors, uniform: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Latents, as rows, for all of a context's observations, and the summary of the steps before the newest.

        `uniform`, [batch, observations, variables], samples the latents; without it they are the most likely.
        """
        world, slots = self.world, contexts["actions"].shape[1]
        latent = world.as_row(self.seen_in(contexts, uniform))
        tokens = world.tokens(latent[:, :slots], contexts["actions"])
        summary = world.transformer(tokens, context_positions(contexts["length"], slots))[:, -1]
        summary = torch.where(contexts["length"][:, None] > 0, summary, world.start)
        if self.config.act_on == "prior":
            code = world.follow(latent[:, -1], summary, None if uniform is None else uniform[:, -1])
            latent = torch.cat([latent, world.as_row(code)[:, None]], 1)
        return latent, summary

    def _distribution(self, latent: Tensor, summary: Tensor, contexts: Tensors) -> ActionDistribution:
        """Only acting is masked: the model does not predict masks, so imagination has none."""
        return self.actor(latent[:, -1], summary, *([contexts[MASK]] if MASK in contexts else []))

    def forward(self, observations: Tensors) -> Tensor:
        """The actor's most likely action, at the most likely latents."""
        latent, summary = self.read(observations)
        return self._distribution(latent, summary, observations).mode()

    def draws(self, generator: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        """The random numbers that `sample_with` takes."""
        uniform = generator.random((count, self.config.acting_context + 1, self.world.draws), np.float32)
        return {"uniform": uniform, "noise": draw_noise(generator, self.action_layout, count)}

    def sample_with(self, contexts: Tensors, uniform: Tensor, noise: Tensor) -> Tensor:
        """`sample`, with the numbers of `draws`."""
        latent, summary = self.read(contexts, uniform)
        if self.commands.is_limited:
            noise = noise * self.commands.noise_scale()
        return self.actor.clip(self._distribution(latent, summary, contexts).sample(noise))

    def sample(self, observations: Tensors, generator: np.random.Generator) -> Tensor:
        """Both the latents and the action are drawn."""
        draws = self.draws(generator, len(observations["length"]))
        return self.sample_with(observations, **to_tensors(draws, self.device))

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        """The critic's value and distribution, and the actor's hidden layer, at the most likely latents."""
        latent, summary = self.read(observations)
        logits = self.critic(latent[:, -1], summary)
        found = {
            "value": two_hot.decode(logits),
            "hidden": self.actor.body(latent[:, -1], summary),
            "return_probabilities": logits.softmax(-1),
            "support": two_hot.symexp(two_hot.bin_centres(self.config.n_bins, self.device)),
        }
        if self.action_layout.choices:
            found["probabilities"] = self._distribution(latent, summary, observations).log_probs.exp().squeeze(1)
        return found

    def describe(self) -> list[str]:
        """The encoder that each key of the observation has."""
        return self.world.codec.describe()

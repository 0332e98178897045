"""A policy: from observations and a carried state to actions. It is saved, loaded and exported apart from its agent."""

import collections
from abc import ABC, abstractmethod
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError
from reverie.core.generators import seeded_globals
from reverie.core.masks import MASK
from reverie.core.observations import ObservationLayout
from reverie.core.spaces import Path
from reverie.nn.encoders import Tensors, to_tensors
from reverie.nn.modes import set_to_act


class PolicyModule(nn.Module, ABC):
    """Everything that acting needs, preprocessing included. It is saved and loaded alone."""

    critic_paths: frozenset[Path] = frozenset()  # the parts of an observation on which no action depends
    critic_parts: tuple[str, ...] = ()  # the attributes that a run leaves behind with --no-init-critic
    critic_memory: tuple[str, ...] = ()  # likewise, of the carried state; `recall` does without them

    def __init__(self, config: Any, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__()
        self.config = config
        self.observation_layout = observations
        self.action_layout = actions
        self.frame_stack: int = getattr(config, "frame_stack", 1)

    def finish_building(self) -> None:
        """Called after `__init__`, once a subclass has replaced whichever networks it wants."""

    @property
    def device(self) -> torch.device:
        """Where its weights are."""
        return next(self.parameters()).device

    def blank_memory(self, count: int) -> Tensors:
        """The carried state of so many environments. By default it is the frames of the stack.

        Where a row's `length` is 0, the rest of that row is ignored.
        """
        if self.frame_stack == 1:
            return {}
        frames = self.observation_layout.zeros(count, stack=self.frame_stack - 1)
        frames.pop(MASK, None)
        return to_tensors(frames | {"length": np.zeros(count, np.int64)}, self.device)

    def recall(self, observations: Tensors, memory: Tensors) -> Tensors:
        """The policy's inputs: here a stack, in which an episode's first frame stands in for those before it."""
        if not memory or self.frame_stack == 1:
            return observations
        stacks = dict(observations)
        for key in self.observation_layout.seen:
            frame = observations[key]
            has_begun = (memory["length"] > 0).reshape(-1, *[1] * (frame.ndim - 1))
            earlier = torch.where(has_begun, memory[key], torch.cat([frame] * (self.frame_stack - 1), 1))
            stacks[key] = torch.cat([earlier, frame], 1)
        return stacks

    def remember(self, inputs: Tensors, actions: Tensor) -> Tensors:
        """The carried state after taking `actions`."""
        stacked = self.observation_layout.seen if self.frame_stack > 1 else {}
        frames = {key: inputs[key][:, shape[0] :] for key, (shape, _) in stacked.items()}
        return frames | {"length": torch.ones_like(actions[:, 0], dtype=torch.int64)}

    @abstractmethod
    def forward(self, observations: Tensors) -> Tensor:
        """The greedy action row for each row of what `recall` gave."""

    def sample(self, observations: Tensors, generator: np.random.Generator) -> Tensor:
        """Like `forward`, but drawn from the policy's distribution."""
        raise InputError("This agent's policy is always greedy. Leave out greedy=False.")

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        """Batched values for the fields of `Inspection` that this agent has."""
        raise InputError("This agent's policy has nothing to inspect.")

    def parameter_counts(self) -> dict[str, int]:
        """How many trained numbers each of its parts has."""
        counts: collections.Counter[str] = collections.Counter()
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                counts[name.partition(".")[0]] += parameter.numel()
        return dict(+counts)

    def describe(self) -> list[str]:
        """Which encoder each key of the observation has."""
        return []


Policy = TypeVar("Policy", bound=PolicyModule)


def make_policy(
    policy_class: type[Policy], config: Any, observations: ObservationLayout, actions: ActionLayout, seed: int
) -> Policy:
    """On the CPU, in `eval()` mode, with weights that follow `seed`."""
    with seeded_globals(seed):
        policy = policy_class(config, observations, actions)
        policy.finish_building()
    set_to_act(policy)
    return policy

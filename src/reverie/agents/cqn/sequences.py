"""CQN on action sequences (Seo and Abbeel, 2024, arXiv:2411.12155): all of a chunk's numbers zoom together."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reverie.agents.chunk_policy import PLANS, ChunkPolicy
from reverie.agents.components.command_limits import OWN_ROUNDING
from reverie.agents.components.component import Component
from reverie.agents.cqn.config import CQNConfig
from reverie.agents.cqn.networks import CQNPolicy
from reverie.core.actions import ActionLayout
from reverie.core.demonstration import Demonstration
from reverie.core.observations import ObservationLayout
from reverie.maths.zoom import snap
from reverie.nn.encoders import Tensors


class SequencePolicy(ChunkPolicy, CQNPolicy):
    """A `CQNPolicy` whose `chunk` is over 1. The critic's ±1 stands for `reach`."""

    config: CQNConfig
    reach: Tensor  # [chunk, action size], in own actions. Later targets lie further from the pose than one step goes

    def __init__(self, config: CQNConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        self.register_buffer("reach", torch.ones(config.chunk, actions.size))

    def plan(self, observations: Tensors, noise: Tensor) -> Tensor:
        """The best cells' centres, moved by the noise, which already has its spread."""
        greedy = self.greedy(observations)[0]
        moved = greedy + self.flattened(noise[:, 0] * self.commands.noise_scale())
        return snap(moved, self.config.levels, self.config.bins).view(-1, *self.reach.shape) * self.reach

    def flattened(self, chunks: Tensor) -> Tensor:
        """From own actions to the critic's [batch, dimensions]."""
        return (chunks / self.reach).flatten(1)

    def noise_for(self, inputs: Tensors, generator: np.random.Generator | None = None) -> Tensor:
        """The exploration noise that training ends on, or none for the greedy policy."""
        if generator is None:
            return self.reach.new_zeros(self.noise_shape(inputs[PLANS].shape[0]))
        return self.config.noise_std_end * super().noise_for(inputs, generator)

    def describe(self) -> list[str]:
        """With its chunks."""
        return [*super().describe(), f"it plans {self.config.chunk} actions, and plays {self.config.play}"]


@functools.cache
def with_sequences(policy_class: type[CQNPolicy]) -> type[CQNPolicy]:
    """That class with `SequencePolicy` beneath it, so that a user's subclass keeps what it overrides."""
    if issubclass(policy_class, SequencePolicy):
        return policy_class
    if policy_class is CQNPolicy:
        return SequencePolicy
    return type(policy_class.__name__, (policy_class, SequencePolicy), {"__module__": policy_class.__module__})


class Reach(Component):
    """Widens the policy's `reach` to hold every chunk that is demonstrated."""

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """An inherited critic keeps the cells that it has learned on."""
        for episode in () if self.agent.setup.inherits else episodes:
            self.make_room_for(episode)

    def make_room_for(self, correction: Demonstration) -> bool:
        """True if it had to."""
        reach = self.agent.policy.reach
        needed = torch.as_tensor(np.abs(self.agent.replay.chunks_of(correction)).max(0)).to(reach)
        is_beyond = needed > reach + OWN_ROUNDING
        reach.copy_(torch.where(is_beyond, needed, reach))
        return bool(is_beyond.any())

"""CQN on action sequences (Seo and Abbeel, 2024, arXiv:2411.12155): all of a chunk's numbers zoom together."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.chunk_policy import PLANS, ChunkPolicy
from reverie.agents.components.chunk_replay import ChunkReplay
from reverie.agents.components.command_limits import FAR_OUTSIDE, OWN_ROUNDING, needs_cloning
from reverie.agents.components.component import Component, Step
from reverie.agents.components.replay import DEMONSTRATED
from reverie.agents.cqn.config import CQNConfig
from reverie.agents.cqn.networks import CQNPolicy
from reverie.core.actions import ActionLayout
from reverie.core.demonstration import Demonstration
from reverie.core.observations import ObservationLayout
from reverie.maths.zoom import snap
from reverie.memory.replay import Drawn, ReplayMemory
from reverie.memory.sequences import rows_ahead
from reverie.nn.encoders import Tensors

if TYPE_CHECKING:
    from reverie.agents.cqn.algorithm import CQN

_PLAYED = "played"  # a stored step is 1 if it was taken in this run, and 0 if it was among the given demonstrations


class SequencePolicy(ChunkPolicy, CQNPolicy):
    """A `CQNPolicy` whose `chunk` is over 1. The critic's ±1 stands for `reach`."""

    config: CQNConfig
    reach: Tensor  # [chunk, action size], in own actions. Later targets lie further from the pose than one step goes

    def __init__(self, config: CQNConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        self.register_buffer("reach", torch.ones(config.chunk, actions.size))

    def plan(self, observations: Tensors, noise: Tensor) -> Tensor:
        """The best cells' centres, moved by the noise, which already has its spread."""
        greedy, q_values = self.greedy(observations)
        moved = greedy + self.flattened(noise[:, 0] * self.commands.noise_scale())
        cells = snap(moved, self.config.levels, self.config.bins)
        # Q-values that are NaN still have a best bin, the lowest. A plan that is NaN too is never played.
        cells = cells + 0 * q_values.sum((0, 3))
        return cells.view(-1, *self.reach.shape) * self.reach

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
        return [*super().describe(), self._chunks_in_words()]


@functools.cache
def with_sequences(policy_class: type[CQNPolicy]) -> type[CQNPolicy]:
    """That class with `SequencePolicy` beneath it, so that a user's subclass keeps what it overrides."""
    if issubclass(policy_class, SequencePolicy):
        return policy_class
    if policy_class is CQNPolicy:
        return SequencePolicy
    return type(policy_class.__name__, (policy_class, SequencePolicy), {"__module__": policy_class.__module__})


class SequenceRows(ChunkReplay):
    """A batch also has `imitated`, [batch, chunk]: 1 for the actions of a chunk that count as demonstrated.

    A given demonstration holds its last action. But a correction ends in mid-task, so neither that padding nor what
    the agent did next is an example to follow.
    """

    def __init__(self, agent: "CQN") -> None:
        super().__init__(agent, notes=[_PLAYED], demonstrations="both")

    def _columns_of(self, step: Step) -> dict[str, Any]:
        notes = step.notes | {_PLAYED: np.ones(len(step.reward))}
        return super()._columns_of(dataclasses.replace(step, notes=notes))

    def more_columns(self, memory: ReplayMemory, drawn: Drawn) -> dict[str, Any]:
        """With `imitated`."""
        rows, known = rows_ahead(memory, drawn.rows, self.agent.config.chunk)
        played, demonstrated = (memory.arrays["actions"][rows, self.columns[name]] for name in (_PLAYED, DEMONSTRATED))
        return super().more_columns(memory, drawn) | {"imitated": demonstrated * (known | (played == 0))}


class Reach(Component):
    """Widens the policy's `reach` to hold every chunk that is demonstrated."""

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """Wider bins change what an inherited critic's plans mean, so it must learn again before it acts."""
        for episode in episodes:
            if not self.agent.setup.inherits or self.agent.config.pretrain_updates:
                self.make_room_for(episode)
            elif (self._needed_by(episode) > FAR_OUTSIDE * self.agent.policy.reach).any():
                raise needs_cloning("pretrain_updates")

    def make_room_for(self, correction: Demonstration) -> bool:
        """True if it had to."""
        reach, needed = self.agent.policy.reach, self._needed_by(correction)
        is_beyond = needed > reach + OWN_ROUNDING
        reach.copy_(torch.where(is_beyond, needed, reach))
        return bool(is_beyond.any())

    def _needed_by(self, episode: Demonstration) -> Tensor:
        return torch.as_tensor(np.abs(self.agent.replay.chunks_of(episode)).max(0)).to(self.agent.policy.reach)

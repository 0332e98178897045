"""A policy that plans several actions at once, and carries those that it has yet to play."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.components.command_limits import bounds_of
from reverie.agents.policy import NormalisingPolicy
from reverie.core.actions import ActionLayout
from reverie.core.observations import ObservationLayout
from reverie.nn.encoders import Tensors

# In the carried state, and among the inputs. The first are commands, so they stay put when the pose or a range moves.
PENDING = "pending"  # [batch, play, action size], the next one first
LEFT = "left"  # how many of them are still to be played
PLANS = "plans"  # how many the episode has made, which picks the greedy policy's noise
PLANNED = (PENDING, LEFT, PLANS)
MID_CHUNK = "mid_chunk"  # among the inputs only where no row needs a plan, so that none has to be made
_NOISE_ROWS = 127  # a prime, so that any number of draws goes through them all
_SAME_COMMAND = 1e-4


class ChunkPolicy(NormalisingPolicy):
    """For a `ChunkConfig`. It plays the first `play` actions of each plan, open loop, and then plans again.

    A reset drops the pending actions, and so does a step at which another command was executed.
    """

    fixed_noise: Tensor
    bounds: Tensor

    def __init__(self, config: Any, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        self.draws = 1  # how many chunks of noise a plan takes
        self.register_buffer("fixed_noise", torch.randn(_NOISE_ROWS, config.chunk, actions.size))
        self.register_buffer("bounds", torch.tensor(bounds_of(actions), dtype=torch.float32), persistent=False)

    @abstractmethod
    def plan(self, observations: Tensors, noise: Tensor) -> Tensor:
        """[batch, at least `play`, action size], from normal noise of [batch, 1 or `draws`, chunk, action size].

        These are its own actions. Where those are relative, all are differences from the pose that it sees now.
        """

    def noise_shape(self, rows: int) -> tuple[int, ...]:
        """Of the noise that `plan` and `follow` take."""
        return rows, self.draws, *self.fixed_noise.shape[1:]

    def follow(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        """The next action, from a new plan where none is pending. An agent's `choose` must return these notes too."""
        commands, play = self.commands, self.config.play
        pending, left, plans = (inputs[name] for name in PLANNED)
        if MID_CHUNK not in inputs:
            fresh = commands.unlimited(self.plan(inputs, noise)[:, :play].transpose(0, 1), inputs).transpose(0, 1)
            is_due = left == 0
            pending = torch.where(is_due[:, None, None], fresh.clamp(-self.bounds, self.bounds), pending)
            left, plans = torch.where(is_due, play, left), plans + is_due.long()
        return commands.own(pending[:, 0], inputs), {PENDING: pending, LEFT: left, PLANS: plans}

    def noise_for(self, inputs: Tensors, generator: np.random.Generator | None = None) -> Tensor:
        """Drawn from the generator. Or else it is the same for each episode's n-th plan, and times `temperature`."""
        if generator is not None:
            shape = self.noise_shape(len(inputs[PLANS]))
            return torch.from_numpy(generator.standard_normal(shape, np.float32)).to(self.device)
        rows = inputs[PLANS][:, None] * self.draws + torch.arange(self.draws, device=self.device)
        return self.config.temperature * self.fixed_noise[rows % _NOISE_ROWS]

    def _next_action(self, inputs: Tensors, generator: np.random.Generator | None) -> tuple[Tensor, Tensors]:
        if PENDING not in inputs:  # observations alone count as an episode's first
            inputs = inputs | self._nothing_planned(len(next(iter(inputs.values()))))
        return self.follow(inputs, self.noise_for(inputs, generator))

    def forward(self, observations: Tensors) -> Tensor:
        """The next action, with the fixed noise."""
        return self._next_action(observations, None)[0]

    def sample(self, observations: Tensors, generator: np.random.Generator) -> Tensor:
        """The next action, with fresh noise."""
        return self._next_action(observations, generator)[0]

    def first_action(self, observations: Tensors) -> Tensor:
        """Of a plan from one draw alone, which is quicker than `forward`."""
        noise = self.noise_for(self._nothing_planned(len(next(iter(observations.values())))))
        return self.plan(observations, noise[:, :1])[:, 0]

    def decide(self, inputs: Tensors, generator: np.random.Generator | None = None) -> tuple[Tensor, Tensors]:
        """The next pending command, within the limits."""
        planned = self._next_action(inputs, generator)[1]
        return self.commands.limited(planned[PENDING][:, 0], inputs), planned

    def _chunks_in_words(self) -> str:
        return f"it plans {self.config.chunk} actions, and plays {self.config.play}"

    def _nothing_planned(self, count: int) -> Tensors:
        pending = torch.zeros(count, self.config.play, self.action_layout.size, device=self.device)
        return {PENDING: pending} | {name: pending[:, 0, 0].long() for name in (LEFT, PLANS)}

    def whole_memory(self, count: int) -> Tensors:
        """With the pending commands."""
        planned = self._nothing_planned(count)
        return {"length": planned[LEFT].clone()} | super().whole_memory(count) | planned

    def inputs_at(self, observations: Tensors, memory: Tensors) -> Tensors:
        """With the pending commands."""
        rest = {name: each for name, each in memory.items() if name not in PLANNED}
        return super().inputs_at(observations, rest) | {name: memory[name] for name in PLANNED}

    def memory_after(self, inputs: Tensors, commands: Tensor) -> Tensors:
        """The plan moves on by one, if it was followed."""
        pending, left = inputs[PENDING], inputs[LEFT]
        gap = (commands - self.commands.limited(pending[:, 0], inputs)).abs().amax(1)
        left = torch.where((gap <= _SAME_COMMAND) & (left > 0), left - 1, 0)
        later = torch.cat([pending[:, 1:], pending[:, -1:]], 1)
        return super().memory_after(inputs, commands) | {PENDING: later, LEFT: left, PLANS: inputs[PLANS].clone()}

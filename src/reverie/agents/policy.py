"""A policy: from observations and a carried state to actions. It is saved, loaded and exported apart from its agent."""

import collections
import dataclasses
from abc import ABC, abstractmethod
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.components.commands import COMMAND, HAS_COMMAND, Commands
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError
from reverie.core.generators import seeded_globals
from reverie.core.machine import Machine
from reverie.core.masks import MASK
from reverie.core.observations import VECTOR, ObservationLayout
from reverie.core.spaces import Path
from reverie.nn.attributes import note_as_built
from reverie.nn.encoders import Tensors, to_tensors
from reverie.nn.normalizers import ObservationNormalizer


class PolicyModule(nn.Module, ABC):
    """Everything that acting needs, preprocessing included. It is saved and loaded alone.

    Its methods deal in its own actions, whose continuous values lie in [-1, 1]. `commands` turns those into what an
    environment gets, which differs only where the policy has a range, limits or relative actions.
    """

    machine = Machine()  # what it was made for
    critic_paths: frozenset[Path] = frozenset()  # the parts of an observation on which no action depends
    critic_parts: tuple[str, ...] = ()  # the attributes that a run leaves behind with --no-init-critic
    critic_memory: tuple[str, ...] = ()  # likewise, of the carried state; `recall` does without them

    def __init__(self, config: Any, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__()
        self.config = config
        self.observation_layout = observations
        self.action_layout = actions
        self.frame_stack: int = getattr(config, "frame_stack", 1)
        self.commands = Commands(actions)

    @classmethod
    def _class_for(cls, config: Any) -> Any:
        """The one that is built for these settings."""
        return cls

    def finish_building(self) -> None:
        """Called after `__init__`, once a subclass has replaced whichever networks it wants."""

    @property
    def device(self) -> torch.device:
        """Where its weights are."""
        return self.commands.low.device

    @abstractmethod
    def forward(self, observations: Tensors) -> Tensor:
        """The greedy action for each row of what `recall` gave."""

    def sample(self, observations: Tensors, generator: np.random.Generator) -> Tensor:
        """Like `forward`, but drawn from the policy's distribution."""
        raise InputError("This agent's policy is always greedy. Leave out greedy=False.")

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        """Batched values for the fields of `Inspection` that this agent has."""
        raise InputError("This agent's policy has nothing to inspect.")

    # The carried state

    def blank_memory(self, count: int) -> Tensors:
        """The carried state of so many environments. By default it is the frames of the stack.

        It must have a `length`. An episode begins with every row at 0, and `remember` makes the length positive.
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

    def stored_inputs(self) -> dict[str, np.ndarray]:
        """One blank row of what a rollout keeps of each step's inputs."""
        return self.observation_layout.zeros(stack=self.frame_stack)

    # The same with the commands, for whatever plays the policy

    def whole_memory(self, count: int) -> Tensors:
        """`blank_memory`, and the command before if a limit needs that."""
        if not self.commands.remembers:
            return self.blank_memory(count)
        command = torch.zeros(count, self.action_layout.size, device=self.device)
        return {"length": command[:, 0].long()} | self.blank_memory(count) | {COMMAND: command}

    def inputs_at(self, observations: Tensors, memory: Tensors) -> Tensors:
        """`recall`, from the whole memory."""
        if COMMAND not in memory:
            return self.recall(observations, memory)
        inputs = self.recall(observations, {name: each for name, each in memory.items() if name != COMMAND})
        return inputs | {COMMAND: memory[COMMAND], HAS_COMMAND: memory["length"] > 0}

    def command(self, inputs: Tensors, generator: np.random.Generator | None = None) -> Tensor:
        """The greedy command, or with a generator a sampled one."""
        return self.commands.of(self(inputs) if generator is None else self.sample(inputs, generator), inputs)

    def decide(self, inputs: Tensors, generator: np.random.Generator | None = None) -> tuple[Tensor, Tensors]:
        """`command`, and any plan that it came from, which must join the inputs before `memory_after`."""
        return self.command(inputs, generator), {}

    def memory_after(self, inputs: Tensors, commands: Tensor) -> Tensors:
        """`remember`, for the commands that were executed."""
        memory = self.remember(inputs, self.commands.own(commands, inputs))
        return memory | {COMMAND: commands} if COMMAND in inputs else memory

    def follow_range(self, gain: np.ndarray, offset: np.ndarray) -> None:
        """Its range has widened, so what was an own action is now `gain` times that, plus `offset`."""

    def describe_machine(self, **facts: Any) -> None:
        """Sets these fields of its `machine`."""
        facts |= {name: tuple(value) for name, value in facts.items() if isinstance(value, list)}  # from JSON
        self.machine = dataclasses.replace(self.machine, **facts)

    def parameter_counts(self) -> dict[str, int]:
        """How many trained numbers each of its parts has."""
        counts: collections.Counter[str] = collections.Counter()
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                counts[name.partition(".")[0]] += parameter.numel()
        return dict(+counts)

    def describe(self) -> list[str]:
        """Lines for a run's first message, such as which encoder each key of the observation has."""
        return []


class NormalisingPolicy(PolicyModule):
    """A policy with a `normalizer` of the vector, which `Rollout` and `Replay` fit as the run goes."""

    keeps_normaliser = False  # as demonstrations or the policy that it starts from have left it

    def __init__(self, config: Any, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        self.normalizer = ObservationNormalizer(
            observations.vector_size * self.frame_stack,
            enabled=getattr(config, "normalize_observations", True),
            least_spread=getattr(config, "least_spread", 0.0),
            keep_sparse_small=getattr(config, "keep_sparse_small", False),
        )

    def prepare(self, observations: Tensors) -> Tensors:
        """Normalises the vector."""
        if VECTOR not in observations:
            return observations
        return observations | {VECTOR: self.normalizer(observations[VECTOR])}


Policy = TypeVar("Policy", bound=PolicyModule)


def make_policy(
    policy_class: type[Policy], config: Any, observations: ObservationLayout, actions: ActionLayout, seed: int
) -> Policy:
    """On the CPU, with weights that follow `seed`."""
    with seeded_globals(seed):
        policy: Policy = policy_class._class_for(config)(config, observations, actions)
        policy.finish_building()
    note_as_built(policy)
    _require_sound_memory(policy)
    return policy


def _require_sound_memory(policy: PolicyModule) -> None:
    name, memory = type(policy).__name__, policy.blank_memory(1)
    if memory and "length" not in memory:
        raise InputError(f"{name}.blank_memory must have a 'length': an int64 zero for each environment.")
    if policy.frame_stack > 1 and not policy.observation_layout.seen.keys() <= memory.keys():
        raise InputError(
            f"frame_stack is {policy.frame_stack}, but the memory of {name} has no frames. Leave it out, or have "
            "blank_memory, recall and remember add to what super() gives."
        )

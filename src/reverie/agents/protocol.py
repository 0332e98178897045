"""What the training loop, evaluation and loaded policies need from an agent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from reverie.backends.compile import Fused
from reverie.backends.ranks import ALONE, Ranks
from reverie.core.actions import ActionLayout
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout, Observations
from reverie.core.seeds import derive_generator
from reverie.core.state import Stateful
from reverie.core.transition import Transition
from reverie.nn.encoders import Tensors, convolve_in_bfloat16, to_tensors
from reverie.nn.graphs import Graphed
from reverie.nn.precision import has_bfloat16

COMPILED_PATH = "compiled path"
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The facts of a run that an agent is built for."""

    observations: ObservationLayout
    actions: ActionLayout
    num_envs: int
    total_steps: int
    seed: int
    device: torch.device
    allow_compiled: bool = True
    precision: str = "float32"
    torch_compile: bool = False
    has_demos: bool = False  # `learn_from` is called at the run's start, but not when it resumes
    warn: Callable[[str], None] = print
    ranks: Ranks = ALONE  # `num_envs` and `total_steps` are this rank's own

    @property
    def team(self) -> Ranks:
        """Another name for `ranks`."""
        return self.ranks

    def uses_bfloat16(self, *, pays: bool) -> bool:
        return pays and has_bfloat16(self.device) if self.precision == "auto" else self.precision == "bfloat16"

    def mix_precision(self, *modules: nn.Module) -> None:
        if self.uses_bfloat16(pays=self.device.type == "cuda"):
            convolve_in_bfloat16(*modules)

    def graphed(self, function: Callable[..., Tensor], *, is_update: bool = True) -> Graphed:
        """Ranks talk to each other in the middle of an update, so they do not record it."""
        record = self.allow_compiled and not (is_update and self.ranks.size > 1)
        return Graphed(function, self.device, record=record, warn=self.warn)

    def fused(self, function: Function) -> Function:
        return cast(Function, Fused(function, self.warn)) if self.torch_compile and self.allow_compiled else function

    def generator(self, name: str) -> np.random.Generator:
        """A stream of this rank's own."""
        return derive_generator(self.seed, f"{name}/{self.ranks.rank}" if self.ranks.rank else name)


class PolicyModule(nn.Module, ABC):
    """Everything that acting needs, preprocessing included. It is saved and loaded alone."""

    def __init__(self, config: Any, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__()
        self.config, self.observation_layout, self.action_layout = config, observations, actions
        self.frame_stack: int = getattr(config, "frame_stack", 1)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def blank_memory(self, count: int) -> Tensors:
        """By default, the frames of the stack. Where a row's `length` is 0, the rest of that row is ignored."""
        if self.frame_stack == 1:
            return {}
        frames = self.observation_layout.zeros(count, stack=self.frame_stack - 1)
        return to_tensors(frames | {"length": np.zeros(count, np.int64)}, self.device)

    def recall(self, observations: Tensors, memory: Tensors) -> Tensors:
        """The policy's inputs: here a stack, in which an episode's first frame stands in for those before it."""
        if not memory:
            return observations
        stacks = {}
        for key, frame in observations.items():
            has_begun = (memory["length"] > 0).reshape(-1, *[1] * (frame.ndim - 1))
            earlier = torch.where(has_begun, memory[key], torch.cat([frame] * (self.frame_stack - 1), 1))
            stacks[key] = torch.cat([earlier, frame], 1)
        return stacks

    def remember(self, inputs: Tensors, actions: Tensor) -> Tensors:
        """The memory after taking `actions`."""
        frames = {key: inputs[key][:, shape[0] :] for key, (shape, _) in self.observation_layout.arrays.items()}
        return frames | {"length": torch.ones_like(actions[:, 0], dtype=torch.int64)}

    @abstractmethod
    def forward(self, observations: Tensors) -> Tensor:
        """The greedy action row for each row of what `recall` gave."""

    def sample(self, observations: Tensors, generator: np.random.Generator) -> Tensor:
        raise InputError("This agent's policy is always greedy. Leave out greedy=False.")

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        """Batched values for the fields of `Inspection` that this agent has."""
        raise InputError("This agent's policy has nothing to inspect.")

    def describe(self) -> list[str]:
        """Which encoder each key of the observation has."""
        return []


class Agent(Stateful, ABC):
    """Driven by `act`, `observe`, `update`, in that order, once for each step of all environments."""

    transient: ClassVar[tuple[str, ...]] = ("setup", "metric_names", "log_every", "path")

    setup: Setup
    policy: PolicyModule
    metric_names: tuple[str, ...] = ()
    log_every: int = 1000  # a fitting number of steps between rows of metrics
    path: str = "plain path"  # COMPILED_PATH, or the reason for the reference path
    updates: int = 0  # how many `update` has made

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """Takes in demonstrations, before the first step. What it keeps of them is part of its state."""
        raise InputError("This agent cannot learn from demonstrations. Leave out demos.")

    def start_from(self, policy: PolicyModule) -> None:
        """Takes over what it can of a policy with the same spaces and `network_fields`."""
        raise InputError("Only ppo can start from another run's policy. Leave out init_from.")

    @property
    def needs_pretraining(self) -> bool:
        return False

    def pretrain(self) -> dict[str, float]:
        """One epoch of the phase that comes before the first step. Returns its diagnostics."""
        raise NotImplementedError

    def warm_up(self) -> None:
        """Compiles or loads kernels now, so that no step waits for them. Changes no state."""

    @abstractmethod
    def act(self, observations: Observations) -> np.ndarray:
        """One action row for each environment. The array may be reused."""

    def override(self, actions: np.ndarray) -> None:
        """Between `act` and `observe`: these rows were executed instead. The transition holds them too."""

    @abstractmethod
    def observe(self, transition: Transition) -> None: ...

    @abstractmethod
    def update(self) -> None:
        """Learns, if it is time to."""

    def take_metrics(self) -> dict[str, float]:
        """Diagnostics of the updates since the last call; empty if there were none."""
        return {}

    @abstractmethod
    def abandon(self, env: int, observations: Observations) -> None:
        """That environment's episode is cut short at its row of `observations`, as by a truncation."""


def warn_if_too_short(setup: Setup, learning_starts: int) -> None:
    if setup.total_steps <= learning_starts:
        setup.warn(
            f"steps is {setup.total_steps:,}, but learning_starts is {learning_starts:,}, so nothing will be learned."
        )


class UpdateSchedule(Protocol):
    @property
    def train_freq(self) -> int: ...
    @property
    def gradient_steps(self) -> int: ...


def updates_in(steps: int, schedule: UpdateSchedule) -> int:
    """How many updates an off-policy agent makes in so many steps after its warm-up."""
    return steps * schedule.gradient_steps // schedule.train_freq


def pick_path(setup: Setup, obstacle: str) -> tuple[bool, str]:
    """Whether to use the kernels, and the words that say so; `obstacle` is what they do not cover."""
    if not setup.allow_compiled:
        obstacle = "compiled is off"
    elif setup.device.type != "cpu":
        return False, "CUDA graphs" if setup.ranks.size == 1 else "reference path (the kernels run on the CPU)"
    elif setup.precision == "bfloat16" and setup.observations.images:
        obstacle = "the kernels run in float32"
    return not obstacle, f"reference path ({obstacle})" if obstacle else COMPILED_PATH


class MetricMeans(Stateful):
    """Averages a fixed list of diagnostics between two rows of the log."""

    transient = ("names",)

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.sums = np.zeros(len(names))
        self.count = 0

    def add(self, values: np.ndarray) -> None:
        self.sums += values
        self.count += 1

    def take(self) -> dict[str, float]:
        means = dict(zip(self.names, (self.sums / self.count).tolist(), strict=True)) if self.count else {}
        self.sums[:], self.count = 0, 0
        return means

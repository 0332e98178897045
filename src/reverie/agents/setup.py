"""The facts of a run that an agent is built for."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.components.command_limits import CommandSettings
from reverie.agents.policy import PolicyModule
from reverie.agents.surroundings import Surroundings
from reverie.compiler.array_function import ArrayFunction
from reverie.compiler.backend import Backend
from reverie.compiler.inductor import Inductor
from reverie.core.actions import ActionLayout
from reverie.core.goals import Goals
from reverie.core.observations import ObservationLayout
from reverie.core.seeds import derive_generator, derive_seed
from reverie.distributed.ranks import ALONE, Ranks
from reverie.nn.encoders import convolve_in_bfloat16
from reverie.nn.precision import has_bfloat16

Plain = TypeVar("Plain", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The spaces, sizes and machinery of a run."""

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
    is_new: bool = True  # it is not about to be restored from a checkpoint
    inherits: bool = False  # the run started from another's policy
    parent: PolicyModule | None = None  # that policy, for a new agent
    parent_steps: int = 0  # and the steps that its run had taken
    keeps_critic: bool = False  # it takes that policy's critic too
    commands: CommandSettings = CommandSettings()
    drives_a_machine: bool = False  # or stands in for one, in a control loop
    goals: Goals | None = None  # for a config with `hindsight`
    keeps_tensors: bool = False  # observations come as tensors on `device`, and actions are to stay there
    warn: Callable[[str], None] = print
    ranks: Ranks = ALONE  # `num_envs` and `total_steps` are this rank's own

    @functools.cached_property
    def backend(self) -> Backend:
        """The one that runs this run's functions."""
        # The tape computes in float32.
        is_mixed = self.device.type == "cpu" and self.precision == "bfloat16" and bool(self.observations.images)
        return Backend(self.device, compiled=self.allow_compiled and not is_mixed, warn=self.warn)

    @functools.cached_property
    def surroundings(self) -> Surroundings:
        """A runner enters them for each call of the agent."""
        return Surroundings(derive_seed(self.seed, "globals", self.ranks.rank), self.backend)

    def share_of_run(self, steps: int) -> float:
        """It passes 1 only in a learner that is taken past its end, and not where a run's last steps overshoot."""
        total = max(self.total_steps, 1)
        return 1.0 if total < steps < total + self.num_envs else steps / total

    def function(self, function: Callable[..., dict[str, Tensor]], label: str, *, eager: bool = False) -> ArrayFunction:
        """An update, on the run's back end. A CUDA graph holds neither an all-reduce nor `torch.compile`."""
        needs_python = self.device.type == "cuda" and (self.ranks.size > 1 or self.torch_compile)
        return self.backend.function(function, label, eager=eager or needs_python)

    def compiled(self, function: Plain) -> Plain:
        """With `torch_compile`, that is used wherever the tape does not run the function."""
        return cast(Plain, Inductor(function, self.warn)) if self.torch_compile and self.allow_compiled else function

    def uses_bfloat16(self, *, pays: bool) -> bool:
        """As `precision` says, or for auto, where the hardware has it and it `pays`."""
        return pays and has_bfloat16(self.device) if self.precision == "auto" else self.precision == "bfloat16"

    def mix_precision(self, *modules: nn.Module) -> None:
        """Switches their convolutions to bfloat16, if the run uses that."""
        if self.uses_bfloat16(pays=self.device.type == "cuda"):
            convolve_in_bfloat16(*modules)

    def average(self, *tensors: Tensor) -> None:
        """In place, over the processes that train together. `minimise` does it for gradients."""
        self.ranks.average(*tensors)

    def fit_normaliser(self, normaliser: Any, vectors: Tensor) -> None:
        """Updates its statistics with these rows, and with those of the processes that train together."""
        normaliser.update(vectors, self.ranks.stack)

    def mean_of(self, number: float) -> float:
        """Likewise, for a number on which those processes must agree."""
        return statistics.fmean(self.ranks.gather(float(number)))

    def generator(self, name: str) -> np.random.Generator:
        """A stream of this rank's own."""
        return derive_generator(self.seed, f"{name}/{self.ranks.rank}" if self.ranks.rank else name)

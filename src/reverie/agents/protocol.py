"""What a runner needs from an agent."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from reverie.agents.policy import PolicyModule
from reverie.agents.setup import Setup
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.observations import Observations
from reverie.core.state import State, Stateful
from reverie.core.transition import Transition


class Agent(Stateful, ABC):
    """Driven by `act`, `observe`, `update`, in that order, once for each step of all environments."""

    transient: ClassVar[tuple[str, ...]] = ("setup", "metric_names", "log_every", "most_updates")
    takes_masks: ClassVar[bool] = False  # it keeps to the `action_mask` among its observations
    takes_idle_rows: ClassVar[bool] = False  # it leaves out the rows of a transition that are `idle`
    takes_lost_lives: ClassVar[bool] = False  # its memory follows `Transition.restarts`
    info_keys: ClassVar[tuple[str, ...]] = ()  # the numbers in each step's info that `Transition.info` is to hold
    takes_tensors: ClassVar[bool] = False  # it follows `Setup.keeps_tensors`
    needs_demo_rewards: ClassVar[bool] = True  # else demonstrations without rewards reach it with zeros
    reads_next_masks: ClassVar[bool] = False  # it learns from the mask of a transition's next observation

    setup: Setup
    policy: PolicyModule
    metric_names: tuple[str, ...] = ()
    log_every: int = 1000  # a fitting number of steps between rows of metrics
    updates: int = 0  # how many `update` has made
    most_updates: int | None = None  # in real time, how many one `update` may make of those that can wait

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """Takes in demonstrations, before the first step. What it keeps of them is part of its state."""
        raise InputError("This agent cannot learn from demonstrations. Leave out demos.")

    @property
    def needs_pretraining(self) -> bool:
        """Whether `pretrain` should be called before the first step."""
        return False

    @property
    def pretraining_epochs(self) -> int:
        """How many calls of `pretrain` it needs in all."""
        return 0

    def settings_for_updates(self, updates: int) -> dict[str, Any]:
        """The settings with which its pretraining comes to about so many updates."""
        raise NotImplementedError

    def take_moments(self, optimisers: State, names: Collection[str]) -> None:
        """Takes the state of the parameters of these names from another run's optimisers."""
        raise NotImplementedError

    def pretrain(self) -> dict[str, float]:
        """One epoch of the phase that comes before the first step. Returns its diagnostics."""
        raise NotImplementedError

    def change_setting(self, name: str, value: Any) -> None:
        """Sets a field of its config that `can_change`. The config is this agent's own copy."""
        object.__setattr__(self.policy.config, name, value)

    def warm_up(self) -> None:
        """Compiles or loads kernels now, so that no step waits for them. Changes no state."""

    def rehearse_acting(self) -> None:
        """Traces its acting now, so that no command to a machine waits for that."""

    @abstractmethod
    def act(self, observations: Observations) -> np.ndarray:
        """One action row for each environment. The array may be reused."""

    def override(self, actions: np.ndarray) -> None:
        """Between `act` and `observe`: these rows were executed instead. The transition holds them too."""

    def take_aid(self, env: int) -> bool:
        """Asked once for each episode: whether something else than the policy played the one that has ended there."""
        return False

    def step_in_flight(self) -> State | None:
        """What it holds between `act` and `observe`, for a checkpoint after a hang. None if that is not known."""
        return None

    def resume_step(self, saved: State) -> np.ndarray:
        """Puts it between `act` and `observe` again, and returns the actions that it had chosen."""
        raise NotImplementedError

    @abstractmethod
    def observe(self, transition: Transition) -> None:
        """Takes in what the latest actions led to."""

    @abstractmethod
    def update(self) -> None:
        """Learns, if it is time to."""

    @property
    def owed_updates(self) -> int:
        """Those that `update` has put off, because of `most_updates`."""
        return 0

    def take_metrics(self) -> dict[str, float]:
        """Diagnostics of the updates since the last call; empty if there were none."""
        return {}

    @abstractmethod
    def abandon(self, env: int, observations: Observations) -> None:
        """That environment's episode is cut short at its row of `observations`, as by a truncation."""

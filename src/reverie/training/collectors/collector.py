"""What the trainer asks of whatever takes a run's steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reverie.core.errors import InputError
from reverie.core.state import State
from reverie.envs.calls import MethodCall
from reverie.training.tally import Tally

TICK_SECONDS = 0.25


class Collector:
    """Only a collector calls the training environments. This one has none, as in an offline run."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.tick_steps = 1  # how many steps of each rank fit into a tick
        self.actions_in_flight: np.ndarray | None = None  # those that a resumed agent had already chosen

    @property
    def has_ended(self) -> bool:
        """Whether no more steps will come."""
        return False

    def begin(self) -> None:
        """Called once, before the first checkpoint."""

    def drive(self, run_ticks: Callable[[], None]) -> None:
        """Runs the trainer's loop, which calls `collect` for each tick."""
        run_ticks()

    def collect(self, until: float, tick_steps: int) -> None:
        """Steps up to `until`, or until the display should refresh, and has the agent learn."""
        raise NotImplementedError

    def halt(self) -> None:
        """The run is ending. Steps that were taken are in the agent when this returns."""

    def settle(self) -> None:
        """Returns once no other thread changes the agent."""

    def call(self, call: MethodCall) -> list[Any]:
        """Makes a curriculum's call to the environments."""
        raise InputError(f"An offline run has no environment whose {call.name}() could be called.")

    def env_state(self, failed: int | None) -> State:
        """For a checkpoint. If an environment has `failed` in mid-call, it is that of the last whole step."""
        return {}

    def take_metrics(self) -> dict[str, float]:
        """Its own columns of a row of metrics."""
        return {}

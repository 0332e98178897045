"""The control loop of one machine. Nothing moves once a stop has been asked for."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from reverie.core.observations import Observations
from reverie.core.transition import Transition
from reverie.envs.calls import MethodCall
from reverie.envs.episode import Episode
from reverie.envs.vector import VectorEnv

_NAP_SECONDS = 0.05


class Step(NamedTuple):
    """One step of the machine."""

    transition: Transition
    ended: Episode | None  # the episode, if this was its last step
    period: float | None  # seconds since the command before it; None at an episode's start


class ControlLoop:
    """A reset may be a homing move, so it comes only just before the step that needs it."""

    def __init__(self, pool: VectorEnv, period: float | None, must_stop: Callable[[], bool]) -> None:
        """With a `period`, commands are held back until it has passed."""
        self.is_closed = False
        self._pool = pool
        self._period = period or 0.0
        self._must_stop = must_stop
        self._has_begun = False
        self._needs_reset = True
        self._commanded_at: float | None = None

    def step(self, act: Callable[[Observations], np.ndarray]) -> Step | None:
        """Takes one, or closes the environment and returns None if the loop must stop."""
        pool = self._pool
        if self._stops():
            return None
        if self._needs_reset:
            self._reset()
            if self._stops():
                return None
        actions = act(pool.observations)
        self._wait_for_the_period()
        if self._stops():
            return None
        before = self._commanded_at
        self._commanded_at = time.monotonic()
        transition = pool.step(actions)
        self._needs_reset = bool(pool.finished)
        ended = pool.episode(0) if pool.finished else None
        return Step(transition, ended, None if before is None else self._commanded_at - before)

    def _stops(self) -> bool:
        if self._must_stop():
            self.close()
        return self.is_closed

    def _reset(self) -> None:
        if self._has_begun:
            self._pool.reset_finished()
        else:
            self._pool.reset_lost()
        self._has_begun = True
        self._needs_reset = False
        self._commanded_at = None

    def _wait_for_the_period(self) -> None:
        due = 0.0 if self._commanded_at is None else self._commanded_at + self._period
        while (left := due - time.monotonic()) > 0 and not self._must_stop():
            time.sleep(min(left, _NAP_SECONDS))

    def call(self, call: MethodCall) -> list[Any]:
        """Makes a curriculum's call, unless the loop has stopped. A resumed run then makes it."""
        if self._stops():
            self._pool.calls.append(call)
            return []
        return self._pool.call(call)

    def close(self) -> None:
        """Closes the environment, once."""
        if not self.is_closed:
            self.is_closed = True
            self._pool.close()

"""The control loop of one machine. Nothing moves once a stop has been asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from reverie.agents.policy import PolicyModule
from reverie.core.errors import Halted
from reverie.core.observations import Observations
from reverie.distributed.process import collect_garbage
from reverie.envs.calls import MethodCall
from reverie.envs.episode import Episode
from reverie.envs.vector import VectorEnv
from reverie.robot.jumps import Jumped
from reverie.robot.pace import Command, Pace, Paused


class Move(NamedTuple):
    """One command, and the episode if that was its last."""

    command: Command
    ended: Episode | None


class ControlLoop:
    """A reset may be a homing move, so it comes only just before the step that needs it."""

    def __init__(
        self,
        pool: VectorEnv,
        policy: PolicyModule,
        period: float | None,
        must_stop: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> None:
        """With a `period`, commands are held back until it has passed."""
        self.is_closed = False
        self._pool = pool
        self._pace = Pace(pool, period, must_stop, policy)
        self._must_stop = must_stop
        self._warn = warn
        self._has_begun = False
        self._needs_reset = True
        self._has_paused = False

    def step(self, act: Callable[[Observations], np.ndarray], abandon: Callable[[Observations], None]) -> Move | None:
        """Takes one, or closes the environment and returns None if the loop must stop.

        A command that jumps is a fault. So is a pause after which it cannot sense again, unless the run spent it on its
        own computing. To go on after either, it calls `abandon`, and begins a new episode.
        """
        pool = self._pool
        while not self._stops():
            if self._needs_reset:
                self._reset()
                continue
            try:
                command = self._pace.step(act)
            except (Paused, Jumped) as problem:
                if isinstance(problem, Jumped) or not problem.is_own:
                    pool.count_fault(str(problem).rstrip("."))
                elif not self._has_paused:
                    self._has_paused = True
                    self._warn(f"{problem} Until then, each pause for the run's own computing ends the episode.")
                abandon(pool.observations)
                self._needs_reset = True
                continue
            if command:
                self._needs_reset = bool(pool.finished)
                return Move(command, pool.episode(0) if pool.finished else None)
        return None

    def _stops(self) -> bool:
        if self._must_stop():
            self.close()
        return self.is_closed

    def _reset(self) -> None:
        if self._has_begun:
            self._pool.reset_all()
        else:
            self._pool.reset_lost()
        self._has_begun = True
        self._needs_reset = False
        self._pace.begin_episode()
        collect_garbage()  # the machine is at rest

    def call(self, call: MethodCall) -> list[Any]:
        """Makes a curriculum's call, unless the loop has stopped. A resumed run then makes it."""
        if self._stops():
            self._pool.calls.append(call)
            return []
        try:
            return self._pool.call(call)
        except Halted:  # the callback that made the call might catch it
            self.close()
            raise

    def close(self) -> None:
        """Closes the environment, once."""
        if not self.is_closed:
            self.is_closed = True
            self._pool.close()

"""Sends one machine its commands a period apart, each from an observation that is fresh."""

import collections
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from reverie.agents.policy import PolicyModule
from reverie.core.errors import RunError
from reverie.core.observations import VECTOR, Observations
from reverie.core.sensed import SensedTransition
from reverie.core.transition import Transition
from reverie.envs.vector import VectorEnv
from reverie.robot.jumps import JumpGuard

LONGEST_PAUSE = 1.0  # in seconds, beyond the period and the policy's own time
_OWN_SHARE = 0.25  # of a pause, in CPU time. Computing also waits for a disk, or for a core that others use
_NAP_SECONDS = 0.05
_REMEMBERED_STEPS = 15
_SPARE_SECONDS = 0.001
_LONGEST_HOLD = 0.005  # in seconds, beyond the policy's usual time
_HOLD_SHARE = 0.125  # of the usual time in step(), which is the most that the loop can have to spare
_MOST_TRIES = 2  # to sense again, for one command


class Paused(RunError):
    """The observation is seconds old, and the environment cannot give a fresh one."""

    is_own = False  # the process has spent that time on computing


def _cpu_seconds() -> float:
    """With those of the children that have ended, such as a compiler."""
    return sum(os.times()[:4])


class Command(NamedTuple):
    """One step of the machine."""

    transition: Transition
    period: float | None  # seconds since the command before it; None at an episode's start
    delay: float  # seconds since the observation that it followed from


class Pace:
    """Where the environment has `sense()`, each step's observation is taken as late as the next command allows."""

    def __init__(
        self, pool: VectorEnv, period: float | None, must_stop: Callable[[], bool], policy: PolicyModule | None
    ) -> None:
        """Without a `period`, the environment sets the pace. The `policy` says how far a command may jump."""
        self._guard = None if policy is None else JumpGuard(policy, pool.observation_layout, pool.action_layout)
        self._pool = pool
        self._period = period or 0.0
        self._must_stop = must_stop
        self._can_sense = pool.can_sense()
        self._commanded_at: float | None = None
        self._observed_at = 0.0
        self._cpu_at_observation = 0.0
        self._acting: collections.deque[float] = collections.deque([0.0], maxlen=2)  # the policy's latest times
        self._work: collections.deque[float] = collections.deque([0.0], maxlen=_REMEMBERED_STEPS)  # until it was ready
        self._sensing: collections.deque[float] = collections.deque(maxlen=_REMEMBERED_STEPS)  # how long sense() took
        self._stepping: collections.deque[float] = collections.deque(maxlen=_REMEMBERED_STEPS)  # and step()
        self._arrived_at = 0.0  # when the call that gave the observation returned

    def begin_episode(self) -> None:
        """Call it right after a reset."""
        self._commanded_at = None
        if self._guard:
            self._guard.restart()
        self._note_observation()

    def step(self, act: Callable[[Observations], np.ndarray]) -> Command | None:
        """None if it must stop before the command. Raises `Paused` or `Jumped` rather than send a bad one."""
        tries = 0
        while True:
            longest = self._period + LONGEST_PAUSE + min(self._acting)
            while self._age() > longest:
                if self._must_stop():
                    return None
                self._sense_again(tries)
                tries += 1
            started = time.monotonic()
            actions = act(self._pool.observations)
            self._acting.append(time.monotonic() - started)
            self._work.append(time.monotonic() - self._arrived_at)
            self._wait_until(self._next_command() if self._period else self._arrived_at + self._steady_work())
            if self._must_stop():
                return None
            if self._age() <= longest:
                break
        if self._guard:
            self._guard.check(actions, self._pool.observations)
        before, delay = self._commanded_at, self._age()
        self._commanded_at = time.monotonic()
        transition = self._pool.step(actions)
        self._note_observation()
        self._stepping.append(self._arrived_at - self._commanded_at)
        if self._guard:
            self._guard.record(actions, transition.action)
        senses_at = self._next_command() - statistics.median(self._work) - _SPARE_SECONDS
        if self._can_sense and not self._pool.finished and senses_at > self._observed_at:
            self._wait_until(senses_at - statistics.median(self._sensing or [0.0]))
            paid_for = {key: array.copy() for key, array in transition.next_observation.items() if key == VECTOR}
            self._sense(is_between_steps=False)
            transition = SensedTransition.of(transition, paid_for)
        return Command(transition, None if before is None else self._commanded_at - before, delay)

    def _note_observation(self) -> None:
        self._observed_at, self._cpu_at_observation = time.monotonic(), _cpu_seconds()
        self._arrived_at = self._observed_at

    def _sense(self, *, is_between_steps: bool) -> None:
        """The age counts from the call, as sense() may stall after it has read the sensors."""
        self._note_observation()
        self._pool.sense(is_between_steps=is_between_steps)
        self._arrived_at = time.monotonic()
        self._sensing.append(self._arrived_at - self._observed_at)

    def _age(self) -> float:
        return time.monotonic() - self._observed_at

    def _next_command(self) -> float:
        return 0.0 if self._commanded_at is None else self._commanded_at + self._period

    def _steady_work(self) -> float:
        """Where the environment sets the pace, a command that went out once it was ready would shift with the load."""
        hold = min(_HOLD_SHARE * statistics.median(self._stepping or [0.0]), _LONGEST_HOLD)
        return min(max(self._work), statistics.median(self._work) + hold)

    def _sense_again(self, tries: int) -> None:
        if not self._can_sense:
            pause = Paused(
                f"The control loop was held up for {self._age():.1f} s, and no command may follow from so old an "
                "observation. Give the environment a method sense() that returns a fresh one."
            )
            pause.is_own = _cpu_seconds() - self._cpu_at_observation >= _OWN_SHARE * (self._age() - self._period)
            raise pause
        if tries >= _MOST_TRIES:
            raise Paused(
                f"The observation is {self._age():.1f} s old even after sensing again, and no command may follow from "
                "so old a one. Make sense() return sooner."
            )
        self._sense(is_between_steps=True)

    def _wait_until(self, due: float) -> None:
        while (left := due - time.monotonic()) > 0 and not self._must_stop():
            time.sleep(min(left, _NAP_SECONDS))

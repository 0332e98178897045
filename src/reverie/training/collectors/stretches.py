"""Collects whole stretches of steps at once, wherever that stores what a loop over single steps would."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from reverie.agents.base import Algorithm
from reverie.agents.components.planned_updates import PlannedUpdates
from reverie.agents.components.steadiness import can_take_stretches, steady_acting
from reverie.agents.components.stretch import Stretch
from reverie.agents.components.update_clock import UpdateClock
from reverie.compiler.function import TAPE
from reverie.compiler.program import Program
from reverie.compiler.script import Script
from reverie.compiler.tracing.sentinel import Sentinel
from reverie.core.signals import StopRequest
from reverie.core.transition import Transition
from reverie.envs.pool import EnvPool
from reverie.envs.vector import EnvFault, VectorEnv
from reverie.memory.replay import ReplayMemory
from reverie.training.tally import Tally

_SECONDS_IN_A_KERNEL = 0.05  # a signal waits for it to return
_FIRST_NATIVE_STEPS = 4
_MOST_MISSES = 8
_MOST_ALARMS = 8  # more show that the environments keep changing something else in a dict that acting reads


def _addressed_by_a_kernel(agent: Algorithm) -> list[object]:
    """A script would go on using one of these after the agent had replaced it."""
    values = [value for component in agent._storing for value in vars(component).values()]
    held = [value for value in values if isinstance(value, np.ndarray | ReplayMemory)]
    return [agent.generator, *agent._storing, *held, *agent.acting.carried.arrays.values()]


def _are_same(first: list[object], second: list[object]) -> bool:
    return [*map(id, first)] == [*map(id, second)]


class Stretches:
    """While they `are_possible`, try `take` before each single step. It takes none unless acting is steady."""

    def __init__(
        self,
        agent: Algorithm,
        pool: VectorEnv,
        tally: Tally,
        request: StopRequest,
        finish_step: Callable[[Transition], None],
    ) -> None:
        """`finish_step` is the rest of a single step, for one that a stretch cannot hold."""
        self.agent = agent
        self.pool = pool
        self.tally = tally
        self._request = request
        self._finish_step = finish_step
        self._stride = pool.count * agent.setup.ranks.size
        self._native = pool.native
        self._native_steps = _FIRST_NATIVE_STEPS
        self.are_possible = False
        self._misses = 0  # tries in a row that took no step
        self._updates: PlannedUpdates | None = None
        self._alarms = 0  # stretches in a row that a sentinel has cut short
        self._addressed: list[object] = []
        self._stretch: Stretch | None = None
        self._unstored: tuple[int, bool] = (0, False)  # its whole steps, and whether another has begun

    def look_again(self, *, survives_faults: bool) -> None:
        """Sets `are_possible`, once other code has run. A batch's rows may be idle, and a fault ends a kernel."""
        agent = self.agent
        suits_the_pool = not survives_faults if self._native else isinstance(self.pool, EnvPool)
        is_on_the_tape = agent.acting.function.backend == TAPE
        self.are_possible = (
            suits_the_pool and is_on_the_tape and can_take_stretches(agent, is_native=bool(self._native))
        )
        self._misses = 0
        if not _are_same(self._addressed, addressed := _addressed_by_a_kernel(agent)):
            self._addressed, self._stretch, self._updates = addressed, None, None
        is_current = self._updates and self._updates.settings == vars(agent.config)
        if self.are_possible and isinstance(agent._clock, UpdateClock) and not is_current:
            self._updates = PlannedUpdates(agent)

    def take(self, most: int, deadline: float) -> bool:
        """Up to so many steps of each environment, and the update that follows. Returns whether it took any."""
        before = self.tally.step
        most = min(most, self._native_steps) if self._native else most
        if (stretch := self._steady_stretch()) and (count := stretch.begin(most)):
            try:
                if self._native:
                    self._take_in_the_kernel(stretch, self.pool, count)
                elif self._steady_stretch() is stretch:  # beginning has moved words that its sentinel watches
                    self._take_singly(stretch, count, deadline)
            finally:
                self.settle()
        is_a_miss = self.tally.step == before and not self.agent.acting.is_warming_up  # which ends by itself
        self._misses = self._misses + 1 if is_a_miss else 0
        self.are_possible = self._misses < _MOST_MISSES
        return self.tally.step > before

    def _steady_stretch(self) -> Stretch | None:
        stretch = self._stretch
        programs = steady_acting(self.agent, stretch.programs if stretch else [])
        if programs and not (stretch and stretch.programs == programs and self._follows(stretch.sentinel)):
            self._stretch = Stretch(self.agent, programs, self._native, self._sentinel_for(programs))
        return self._stretch if programs else None

    def _sentinel_for(self, programs: list[Program]) -> Sentinel | None:
        """Environments in Python could change what acting depends on. Without a sentinel, each step asks the guards."""
        if self._native or self._alarms > _MOST_ALARMS:
            return None
        sentinel = Sentinel([program.guards for program in programs])
        return sentinel if sentinel.is_whole else None

    def _follows(self, sentinel: Sentinel | None) -> bool:
        return not sentinel or (self._alarms <= _MOST_ALARMS and sentinel.follow())

    def settle(self) -> None:
        """Hands the agent the steps that it has yet to see."""
        (count, has_begun_another), self._unstored = self._unstored, (0, False)
        if self._stretch:
            self._stretch.end(count, has_begun_another=has_begun_another)

    def _take_in_the_kernel(self, stretch: Stretch, pool: Any, count: int) -> None:
        started, updates, script = time.monotonic(), self._updates, stretch.script
        if updates:
            following = updates.plan(count)
            script = Script([line for row, lines in enumerate(following) for line in ((stretch.tasks, row), *lines)])
            count = len(script.lines)
        with pool.running_natively():
            taken = played = script.play(0, count)
        failure = None
        if updates:
            taken = sum(tasks is stretch.tasks for tasks, _ in script.lines[:played])
            if played < count and not stretch.answer and script.lines[played][0] is not stretch.tasks:
                failure = updates.failure(played - taken)
            updates.settle(played - taken)
        fitting = int(taken * _SECONDS_IN_A_KERNEL / max(time.monotonic() - started, 1e-9))
        self._native_steps = max(min(fitting, 4 * self._native_steps), 1) if taken else self._native_steps
        self._unstored = taken, bool(stretch.answer < 0)
        self.tally.step += taken * self._stride
        try:
            ended = pool.after_native(int(stretch.answer))
        except EnvFault as fault:
            ended = fault.ended
            raise
        finally:
            for episode in ended:
                self.tally.add(episode)
        self.settle()
        if failure:
            raise failure
        if taken:
            self.agent.update()

    def _take_singly(self, stretch: Stretch, count: int, deadline: float) -> None:
        pool, tally, stride, request, now = self.pool, self.tally, self._stride, self._request, time.monotonic
        choose, note, commands, given = stretch.choose, stretch.note, stretch.commands, stretch.now.items()
        holds = None if stretch.sentinel else lambda: all(program.guards.holds() for program in stretch.programs)
        is_carried = len(stretch.programs) > 1
        is_alone = self.agent.setup.ranks.size == 1
        for index in range(count):
            for key, array in given:
                array[...] = pool.observations[key]
            if (holds and index and not holds()) or choose(index, index + 1) == index:
                self._alarms += 1
                return
            self._unstored = index, True
            transition = pool.step(commands)
            if (holds and is_carried and not holds()) or not note(index, transition):
                self._alarms += is_carried and not (transition.any_ended or transition.corrected)
                transition.action = transition.action.copy()  # storing may act again
                self.settle()
                return self._finish_step(transition)
            self._unstored = index + 1, False
            if index == _MOST_ALARMS and not holds:
                self._alarms = 0
            tally.step += stride
            if index + 1 == count:
                self.settle()
                self.agent.update()
            if pool.finished:
                for each in pool.finished:
                    tally.add(pool.episode(each))
                pool.reset_finished()
            if is_alone and (request.signal or now() >= deadline):
                return

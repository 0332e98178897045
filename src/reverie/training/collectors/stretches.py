"""Collects whole stretches of steps at once, wherever that stores what a loop over single steps would."""

import time
from collections.abc import Callable
from typing import Any

from reverie.agents.base import Algorithm
from reverie.agents.components.steadiness import hooks_each_step, steady_acting
from reverie.agents.components.stretch import Stretch
from reverie.compiler.function import TAPE
from reverie.compiler.program import Program
from reverie.compiler.tracing.sentinel import Sentinel
from reverie.core.signals import StopRequest
from reverie.core.transition import Transition
from reverie.envs.pool import EnvPool
from reverie.envs.vector import EnvFault, VectorEnv
from reverie.training.tally import Tally

_SECONDS_IN_A_KERNEL = 0.05  # a signal waits for it to return
_FIRST_NATIVE_STEPS = 4
_MOST_ALARMS = 8  # more show that the environments keep changing something else in a dict that acting reads


class Stretches:
    """`take` is tried before each single step. It takes none while the agent's acting is not steady."""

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
        self._native = getattr(pool, "native", None)
        self._native_steps = _FIRST_NATIVE_STEPS
        self._alarms = 0  # stretches in a row that a sentinel has cut short
        self._stretch: Stretch | None = None
        self._unstored: tuple[int, bool] = (0, False)  # its whole steps, and whether another has begun

    def are_possible(self, *, survives_faults: bool) -> bool:
        """A batch's rows may be idle, and a kernel cannot go on after a fault."""
        suits_the_pool = not survives_faults if self._native else isinstance(self.pool, EnvPool)
        is_on_the_tape = self.agent.acting.function.backend == TAPE
        return suits_the_pool and is_on_the_tape and not hooks_each_step(self.agent)

    def take(self, most: int, deadline: float) -> bool:
        """Up to so many steps of each environment, and the update that follows. Returns whether it took any."""
        programs = steady_acting(self.agent)
        if not programs:
            return False
        stretch = self._stretch
        if not (stretch and stretch.programs == programs and self._follows(stretch.sentinel)):
            self._stretch = stretch = Stretch(self.agent, programs, self._native, self._sentinel_for(programs))
        count = stretch.begin(min(most, self.agent.steps_until_an_update()))
        before = self.tally.step
        try:
            if self._native:
                self._take_in_the_kernel(stretch, self.pool, count)
            else:
                self._take_singly(stretch, count, deadline)
        finally:
            self.settle()
        return self.tally.step > before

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
        started = time.monotonic()
        with pool.running_natively():
            taken = stretch.take_steps(min(count, self._native_steps))
        fitting = int(taken * _SECONDS_IN_A_KERNEL / max(time.monotonic() - started, 1e-9))
        self._native_steps = max(min(fitting, 4 * self._native_steps), 1)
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
                self._alarms += is_carried
                transition.action = transition.action.copy()  # storing may act again
                self.settle()
                return self._finish_step(transition)
            self._unstored = index + 1, False
            tally.step += stride
            if index + 1 == count:
                if stretch.sentinel and index:
                    self._alarms = 0
                self.settle()
                self.agent.update()
            if pool.finished:
                for each in pool.finished:
                    tally.add(pool.episode(each))
                pool.reset_finished()
            if is_alone and (request.signal or now() >= deadline):
                return

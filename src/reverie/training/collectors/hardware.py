"""Steps of one machine, in turn with the learning."""

import copy
import functools
import time
from collections.abc import Callable
from typing import Any

from reverie.agents.protocol import Agent
from reverie.core.state import State
from reverie.envs.calls import MethodCall
from reverie.envs.vector import VectorEnv
from reverie.robot.control import ControlLoop, Move
from reverie.robot.period import PeriodLog
from reverie.storage.config import RunConfig
from reverie.training.collectors.collector import TICK_SECONDS, Collector
from reverie.training.stopping import Stopper
from reverie.training.tally import Tally


class HardwareCollector(Collector):
    """The environment is closed before anything else on every way out, and no checkpoint asks it for its state."""

    def __init__(self, agent: Agent, pool: VectorEnv, tally: Tally, stopper: Stopper, run: RunConfig) -> None:
        super().__init__(tally)
        self.agent = agent
        self.pool = pool
        self.stopper = stopper
        self.control = ControlLoop(pool, agent.policy, run.control_period, self.must_stop, agent.setup.warn)
        self.periods = PeriodLog(run.control_period, agent, is_real_time=run.real_time)
        self._has_rehearsed = False
        self.total_steps = run.steps
        self._latest = pool.observations  # what the agent's last step reached

    @property
    def has_ended(self) -> bool:
        """Once the loop has closed, and the agent has every step."""
        return self.control.is_closed

    def must_stop(self) -> bool:
        """Whether anything has asked the run to end."""
        return self.stopper.is_asked()

    def begin(self) -> None:
        """The first reset waits for the first step, which may come after a long pretraining."""
        self._latest = copy.deepcopy(self.pool.observations)

    def drive(self, run_ticks: Callable[[], None]) -> None:
        """The environment is closed on every way out."""
        try:
            run_ticks()
        finally:
            self.control.close()

    def halt(self) -> None:
        """Closes the environment."""
        self.control.close()

    def call(self, call: MethodCall) -> list[Any]:
        """Between two steps."""
        return self.control.call(call)

    def env_state(self, failed: int | None) -> State:
        """Without asking the machine."""
        return self.pool.state_at(self._latest)

    def take_metrics(self) -> dict[str, float]:
        """Those of the period."""
        return self.periods.take()

    def collect(self, until: float, tick_steps: int) -> None:
        """A fault ends the tick, so that a checkpoint comes before the next move."""
        agent = self.agent
        if not self._has_rehearsed:
            self._has_rehearsed = True
            agent.rehearse_acting()
        deadline = time.monotonic() + TICK_SECONDS
        while self.tally.step < until and (move := self.control.step(agent.act, functools.partial(agent.abandon, 0))):
            transition = move.command.transition
            if self.must_stop() or self.tally.step + 1 >= self.total_steps:
                self.control.close()  # the update may take long
            if transition.corrected:
                agent.override(transition.action)
            agent.observe(transition)
            self.count(copy.deepcopy(move))
            agent.update()
            if transition.lost is not None or time.monotonic() >= deadline:
                break

    def count(self, move: Move) -> None:
        """Takes note of a step that the agent has stored. Its arrays must not be reused."""
        self._latest = move.command.transition.next_observation
        self.tally.step += 1
        self.periods.add(move.command.period, move.command.delay)
        if move.ended:
            self.tally.add(move.ended)

"""Steps of one machine, in turn with the learning."""

import copy
import time
from collections.abc import Callable
from typing import Any

from reverie.agents.protocol import Agent
from reverie.core.state import State
from reverie.envs.calls import MethodCall
from reverie.envs.vector import VectorEnv
from reverie.robot.control import ControlLoop, Step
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
        self.control = ControlLoop(pool, run.control_period, self.must_stop)
        self.periods = PeriodLog(run.control_period, agent, is_real_time=run.real_time)
        self.total_steps = run.steps
        self._latest = pool.observations  # what the agent's last step reached

    @property
    def has_ended(self) -> bool:
        """See `Collector`."""
        return self.control.is_closed

    def must_stop(self) -> bool:
        """Whether anything has asked the run to end."""
        return self.stopper.is_asked()

    def begin(self) -> None:
        """The first reset waits for the first step, which may come after a long pretraining."""
        self._latest = copy.deepcopy(self.pool.observations)

    def drive(self, run_ticks: Callable[[], None]) -> None:
        """See `Collector`."""
        try:
            run_ticks()
        finally:
            self.control.close()

    def halt(self) -> None:
        """See `Collector`."""
        self.control.close()

    def call(self, call: MethodCall) -> list[Any]:
        """See `Collector`."""
        return self.control.call(call)

    def env_state(self, failed: int | None) -> State:
        """See `Collector`."""
        return self.pool.state_at(self._latest)

    def take_metrics(self) -> dict[str, float]:
        """See `Collector`."""
        return self.periods.take()

    def collect(self, until: float, tick_steps: int) -> None:
        """See `Collector`. A fault ends the tick, so that a checkpoint comes before the next move."""
        agent = self.agent
        deadline = time.monotonic() + TICK_SECONDS
        while self.tally.step < until and (step := self.control.step(agent.act)):
            if self.must_stop() or self.tally.step + 1 >= self.total_steps:
                self.control.close()  # the update may take long
            if step.transition.corrected:
                agent.override(step.transition.action)
            agent.observe(step.transition)
            self.count(step._replace(transition=copy.deepcopy(step.transition)))
            agent.update()
            if step.transition.lost is not None or time.monotonic() >= deadline:
                break

    def count(self, step: Step) -> None:
        """Takes note of a step that the agent has stored. Its arrays must not be reused."""
        self._latest = step.transition.next_observation
        self.tally.step += 1
        self.periods.add(step.period)
        if step.ended:
            self.tally.add(step.ended)

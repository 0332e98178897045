"""Steps of simulators, in which acting and learning take turns."""

import math
import time
from typing import Any

from reverie.agents.base import Algorithm
from reverie.agents.protocol import Agent
from reverie.core.state import State
from reverie.core.transition import Transition
from reverie.envs.calls import MethodCall
from reverie.envs.vector import VectorEnv
from reverie.training.collectors.collector import TICK_SECONDS, Collector
from reverie.training.collectors.stretches import Stretches
from reverie.training.stopping import Stopper
from reverie.training.tally import Tally

_MOST_TICK_STEPS = 1024


class SimulatorCollector(Collector):
    """Takes a run's steps as fast as it can, and has the agent learn from each."""

    def __init__(self, agent: Agent, pool: VectorEnv, tally: Tally, stopper: Stopper, *, survives_faults: bool) -> None:
        super().__init__(tally)
        self.agent = agent
        self.pool = pool
        self.stopper = stopper
        self._survives_faults = survives_faults
        self._stride = pool.count * agent.setup.ranks.size
        self._stretches: Stretches | None = None
        if isinstance(agent, Algorithm):
            self._stretches = Stretches(agent, pool, tally, stopper.request, self._finish_step)

    def begin(self) -> None:
        """Starts the episodes that are not under way."""
        self.pool.reset_lost()

    def call(self, call: MethodCall) -> list[Any]:
        """Makes a curriculum's call to the environments."""
        return self.pool.call(call)

    def env_state(self, failed: int | None) -> State:
        """For a checkpoint. If an environment has `failed` in mid-call, it is that of the last whole step."""
        return self.pool.get_state() if failed is None else self.pool.state_before_hang(failed)

    def settle(self) -> None:
        """A step that hangs may have left a stretch open."""
        if self._stretches:
            self._stretches.settle()

    def collect(self, until: float, tick_steps: int) -> None:
        """Steps up to `until`, or until the display should refresh."""
        agent = self.agent
        pool = self.pool
        tally = self.tally
        request = self.stopper.request
        now = time.monotonic
        stride = self._stride
        is_alone = agent.setup.ranks.size == 1
        deadline = now() + TICK_SECONDS
        if not is_alone:  # ranks must leave at the same step, which no clock could promise
            until = min(until, tally.step + tick_steps * stride)
        if self.actions_in_flight is not None and tally.step < until:
            self._finish_step(pool.step(self.actions_in_flight))
        self.actions_in_flight = None
        stretches = self._stretches
        if stretches:
            stretches.look_again(survives_faults=self._survives_faults)
        while tally.step < until:
            most = stretches and stretches.are_possible and math.ceil((until - tally.step) / stride)
            if not (stretches and most and stretches.take(most, deadline)):
                self._finish_step(pool.step(agent.act(pool.observations)))
            if is_alone and (request.signal or now() >= deadline):
                break
        if now() < deadline + TICK_SECONDS:
            self.tick_steps = min(2 * tick_steps, _MOST_TICK_STEPS)
        else:
            self.tick_steps = max(tick_steps // 2, 1)

    def _finish_step(self, transition: Transition) -> None:
        agent, pool = self.agent, self.pool
        if transition.corrected:
            agent.override(transition.action)
        agent.observe(transition)
        self.tally.step += self._stride - transition.uncounted
        agent.update()  # before the resets, so that the step is whole if one of them hangs
        if pool.finished:
            for index in pool.finished:
                self.tally.add(pool.episode(index), is_aided=agent.take_aid(index))
            pool.reset_finished()

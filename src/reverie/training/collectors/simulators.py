"""Steps of simulators, in which acting and learning take turns."""

import time
from typing import Any

from reverie.agents.protocol import Agent
from reverie.core.state import State
from reverie.envs.calls import MethodCall
from reverie.envs.vector import VectorEnv
from reverie.training.collectors.collector import TICK_SECONDS, Collector
from reverie.training.stopping import Stopper
from reverie.training.tally import Tally

_MOST_TICK_STEPS = 1024


class SimulatorCollector(Collector):
    """Takes a run's steps as fast as it can, and has the agent learn from each."""

    def __init__(self, agent: Agent, pool: VectorEnv, tally: Tally, stopper: Stopper) -> None:
        super().__init__(tally)
        self.agent = agent
        self.pool = pool
        self.stopper = stopper

    def begin(self) -> None:
        """Starts the episodes that are not under way."""
        self.pool.reset_lost()

    def call(self, call: MethodCall) -> list[Any]:
        """Makes a curriculum's call to the environments."""
        return self.pool.call(call)

    def env_state(self, failed: int | None) -> State:
        """For a checkpoint. If an environment has `failed` in mid-call, it is that of the last whole step."""
        return self.pool.get_state() if failed is None else self.pool.state_before_hang(failed)

    def collect(self, until: float, tick_steps: int) -> None:
        """Steps up to `until`, or until the display should refresh. This is the hot loop, so it reads only locals."""
        agent = self.agent
        pool = self.pool
        tally = self.tally
        request = self.stopper.request
        now = time.monotonic
        ranks = agent.setup.ranks.size
        stride = pool.count * ranks
        is_alone = ranks == 1
        deadline = now() + TICK_SECONDS
        if not is_alone:  # ranks must leave at the same step, which no clock could promise
            until = min(until, tally.step + tick_steps * stride)
        actions = self.actions_in_flight
        self.actions_in_flight = None
        while tally.step < until:
            transition = pool.step(agent.act(pool.observations) if actions is None else actions)
            if transition.corrected:
                agent.override(transition.action)
            agent.observe(transition)
            actions = None
            tally.step += stride - transition.uncounted
            agent.update()  # before the resets, so that the step is whole if one of them hangs
            if pool.finished:
                for index in pool.finished:
                    tally.add(pool.episode(index))
                pool.reset_finished()
            if is_alone and (request.signal or now() >= deadline):
                break
        if now() < deadline + TICK_SECONDS:
            self.tick_steps = min(2 * tick_steps, _MOST_TICK_STEPS)
        else:
            self.tick_steps = max(tick_steps // 2, 1)

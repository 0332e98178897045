"""Steps of simulators, in which acting and learning take turns."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from reverie.agents.protocol import Agent
from reverie.core.state import State
from reverie.envs.calls import MethodCall
from reverie.envs.vector import VectorEnv
from reverie.training.stopping import Stopper
from reverie.training.tally import Tally

TICK_SECONDS = 0.25
_MOST_TICK_STEPS = 1024


class Collector:
    """Takes a run's steps and has the agent learn from them. Only a collector calls the environments."""

    has_pool_at_hand = True  # the trainer's thread may ask the environments things between ticks

    def __init__(self, agent: Agent, pool: VectorEnv, tally: Tally, stopper: Stopper) -> None:
        self.agent = agent
        self.pool = pool
        self.tally = tally
        self.stopper = stopper
        self.tick_steps = 1  # how many steps of each rank fit into a tick
        self.actions_in_flight: np.ndarray | None = None  # those that a resumed agent had already chosen

    @property
    def has_ended(self) -> bool:
        """Whether no more steps will come."""
        return False

    def begin(self) -> None:
        """Called once, before the first checkpoint."""
        self.pool.reset_lost()

    def drive(self, run_ticks: Callable[[], None]) -> None:
        """Runs the trainer's loop, which calls `collect` for each tick."""
        run_ticks()

    def halt(self) -> None:
        """The run is ending. Steps that were taken are in the agent when this returns."""

    def settle(self) -> None:
        """Returns once no other thread changes the agent."""

    def call(self, call: MethodCall) -> list[Any]:
        """Makes a curriculum's call to the environments."""
        return self.pool.call(call)

    def env_state(self, failed: int | None) -> State:
        """For a checkpoint. If an environment has `failed` in mid-call, it is that of the last whole step."""
        return self.pool.get_state() if failed is None else self.pool.state_before_hang(failed)

    def take_metrics(self) -> dict[str, float]:
        """Its own columns of a row of metrics."""
        return {}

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

"""Agents outside a run, for the benchmarks that time single updates."""

import functools
import time
from collections.abc import Callable
from typing import Any

from reverie.core.console import Console
from reverie.envs.opening import open_envs
from reverie.envs.vector import VectorEnv
from reverie.storage.plan import plan_new_run
from reverie.training.session import Session

WARM_UP = 500


def new_agent(name: str, env: str, settings: dict[str, Any], device: str = "cpu") -> tuple[Any, VectorEnv]:
    plan, source, _ = plan_new_run(name, env, None, settings | {"device": device})
    pool = open_envs(source, plan.run.num_envs)
    pool.reset_all()
    return Session(plan, pool.observation_layout, pool.action_layout, Console(), is_new=True).agent, pool


def step(agent: Any, pool: VectorEnv, times: int) -> None:
    with agent.setup.surroundings.entered():
        for _ in range(times):
            agent.observe(pool.step(agent.act(pool.observations)))
            pool.reset_finished()
            agent.update()


def ready_update(
    name: str, env: str, settings: dict[str, Any], device: str = "cpu"
) -> tuple[Any, Callable[[], None], float]:
    """An agent with enough experience, its whole update, and the seconds that gathering the experience took."""
    warm_up = {} if name == "ppo" else {"num_envs": 1, "buffer_size": 1000, "learning_starts": WARM_UP}
    agent, pool = new_agent(name, env, settings | warm_up, device)
    started = time.time()
    with pool:
        step(agent, pool, agent.config.n_steps - 1 if name == "ppo" else WARM_UP)
        agent.observe(pool.step(agent.act(pool.observations)))

    def update_on_the_same_rollout() -> None:
        agent.rollout.filled, agent.updates = agent.config.n_steps, 0
        agent.update()

    update = update_on_the_same_rollout if name == "ppo" else functools.partial(agent.make_update, agent.learn)
    return agent, update, time.time() - started

"""The most steps per second that this machine could reach on a row: its bare environment, plus its matrix products."""

import time

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.speed_rows import Row
from benchmarks.speed.updates import new_agent, step
from reverie.storage.plan import plan_new_run


def peak_flops(device: str) -> float:
    """In float32 on the CPU, and in bfloat16 on a GPU."""
    square = np.ones((768, 768), np.float32) if device == "cpu" else torch.randn(8192, 8192, device=device).bfloat16()
    seconds = []
    for _ in range(20):
        started = time.perf_counter()
        float((square @ square)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * len(square) ** 3 / min(seconds)


def limit(row: Row) -> float:
    settings = {"preset": row.preset, "compiled": False, **row.settings}
    env = plan_new_run(row.agent, row.env, None, settings)[1].make()
    actions = [env.action_space.sample() for _ in range(3000)]
    is_batch = hasattr(env, "num_envs")
    env.reset(seed=0)
    started = time.perf_counter()
    for action in actions:
        ends = env.step(action)[2:4]
        if not is_batch and any(ends):
            env.reset()
    env_seconds = (time.perf_counter() - started) / len(actions) / (env.num_envs if is_batch else 1)

    is_ppo = row.agent == "ppo"
    agent, pool = new_agent(row.agent, row.env, settings | ({} if is_ppo else {"learning_starts": 100}))
    step(agent, pool, 0 if is_ppo else 100)
    counted = row.settings["n_steps"] if is_ppo else 8
    with FlopCounterMode(display=False) as counter:
        step(agent, pool, counted)
    return 1 / (env_seconds + counter.get_total_flops() / (counted * pool.count) / peak_flops(row.device))

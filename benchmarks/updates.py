"""Timing single updates, for the rows that are too slow to time as whole runs."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from reverie.envs.pool import EnvPool
from reverie.run.building import build_agent
from reverie.run.console import Console
from reverie.run.plan import plan_new_run

ROUNDS = 3


@functools.cache
def peak_flops() -> float:
    square, seconds = np.ones((768, 768), np.float32), []
    for _ in range(20):
        started = time.perf_counter()
        square @ square
        seconds.append(time.perf_counter() - started)
    return 2 * len(square) ** 3 / min(seconds)


def new_agent(name: str, env: str, settings: dict[str, Any], device: str = "cpu") -> tuple[Any, EnvPool]:
    plan, source, _ = plan_new_run(name, env, None, settings | {"device": device})
    pool = EnvPool(source, plan.run.num_envs)
    for index in range(pool.count):
        pool.reset(index)
    return build_agent(plan, pool.observation_layout, pool.action_layout, Console())[1], pool


def step(agent: Any, pool: EnvPool, times: int) -> None:
    for _ in range(times):
        agent.observe(pool.step(agent.act(pool.observations)))
        pool.reset_finished()
        agent.update()


def warmed_agent(name: str, env: str, settings: dict[str, Any], device: str = "cpu") -> Any:
    """An agent that has just ended its warm-up, so that `_learn` is one update."""
    agent, pool = new_agent(name, env, settings | {"num_envs": 1, "buffer_size": 1000, "learning_starts": 500}, device)
    with pool:
        step(agent, pool, 500)
    return agent


def print_header() -> None:
    print("| Row | reverie, ms | Baseline, ms | Lead (target) | Of the limit |\n|---|---|---|---|---|", flush=True)


def compare(
    label: str, ours: Callable[[], None], baseline: Callable[[], None], repeats: int, target: int, on_cpu: bool = True
) -> None:
    def seconds(update: Callable[[], None]) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            update()
        return (time.perf_counter() - started) / repeats

    _, *rounds = [(seconds(ours), seconds(baseline)) for _ in range(1 + ROUNDS)]
    mine, theirs = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
    with FlopCounterMode(display=False) as counter:
        ours()
    share = f"{1000 * counter.get_total_flops() / peak_flops() / mine:.0%}" if on_cpu else ""
    verdict = f"{theirs / mine:.1f}x ({target}x{', MISSED' * (theirs / mine < target)})"
    print(f"| {label} | {mine:,.1f} | {theirs:,.1f} | {verdict} | {share} |", flush=True)


def print_profile(update: Callable[[], None], repeats: int) -> None:
    with torch.profiler.profile(with_flops=True) as profile:
        for _ in range(repeats):
            update()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_cpu_time_total)
    total = sum(event.self_cpu_time_total for event in events)
    print("Profile: " + ", ".join(f"{event.key} {event.self_cpu_time_total / total:.0%}" for event in events[:10]))

"""Timing single updates, for the rows that are too slow to time as whole runs."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from reverie.agents.base import Setup
from reverie.envs.pool import EnvPool
from reverie.run.plan import plan_new_run

ROUNDS = 3


def warmed_agent(name: str, env: str, settings: dict[str, Any], device: str = "cpu") -> Any:
    """An agent that has just ended its warm-up, so that `_learn` is one update."""
    steps = 1000
    plan, source, _ = plan_new_run(name, env, None, settings | {"buffer_size": 2 * steps, "learning_starts": steps})
    with EnvPool(source, 1) as pool:
        setup = Setup(
            observations=pool.observation_layout,
            actions=pool.action_layout,
            num_envs=1,
            total_steps=10**6,
            seed=1,
            device=torch.device(device),
            allow_compiled=plan.run.compiled,
        )
        agent = plan.kind.agent_class()(plan.agent, setup)
        pool.reset(0)
        for _ in range(steps):
            agent.observe(pool.step(agent.act(pool.observations)))
            pool.reset_finished()
            agent.update()
    return agent


def print_header() -> None:
    print("| Row | reverie, ms | Baseline, ms | Lead | Target |\n|---|---|---|---|---|")


def compare(label: str, ours: Callable[[], None], baseline: Callable[[], None], repeats: int, target: int) -> None:
    def seconds(update: Callable[[], None]) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            update()
        return (time.perf_counter() - started) / repeats

    _, *rounds = [(seconds(ours), seconds(baseline)) for _ in range(1 + ROUNDS)]
    mine, theirs = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
    verdict = "met" if theirs / mine >= target else "MISSED"
    print(f"| {label} | {mine:,.1f} | {theirs:,.1f} | {theirs / mine:.1f}x | {target}x, {verdict} |", flush=True)


def print_profile(update: Callable[[], None], repeats: int) -> None:
    with torch.profiler.profile(with_flops=True) as profile:
        for _ in range(repeats):
            update()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_cpu_time_total)
    total = sum(event.self_cpu_time_total for event in events)
    print("Profile: " + ", ".join(f"{event.key} {event.self_cpu_time_total / total:.0%}" for event in events[:10]))

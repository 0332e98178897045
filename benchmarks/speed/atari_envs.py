"""Steps per second of 8 Atari games with random actions, resets included, in each way of running them.

The ways take turns, and each figure is the median of the rounds. EnvPool is measured if it is installed.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np

from reverie.distributed.process import usable_cores
from reverie.envs.pool import EnvPool
from reverie.envs.source import EnvLike, find_env

COUNT, STEPS, ROUNDS = 8, 400, 3
GAMES = ("Pong", "Breakout")  # a long episode, and a short one
NOT_STICKY = {"repeat_action_probability": 0.0}
Step = Callable[[np.ndarray], object]


def in_our_pool(env: EnvLike, args: dict[str, object], workers: int = 0) -> Step:
    pool = EnvPool(find_env(env, args), COUNT, workers=workers)
    for index in range(COUNT):
        pool.reset(index)
    return lambda actions: (pool.step(actions[:, None].astype(np.float32)), pool.reset_finished())


def ways_to_run(game: str, cores: int) -> dict[str, Step]:
    name = f"ALE/{game}-v5"
    ways = {
        "reverie": in_our_pool(name, NOT_STICKY),
        "Gymnasium's wrappers": in_our_pool(
            lambda: gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1, obs_type="grayscale", **NOT_STICKY)), {}
        ),
        f"`--workers {cores}`": in_our_pool(name, NOT_STICKY, cores),
        "`native=true`": in_our_pool(name, NOT_STICKY | {"native": True}),
    }
    if importlib.util.find_spec("envpool"):
        import envpool

        pool = envpool.make_gymnasium(f"{game}-v5", num_envs=COUNT, num_threads=cores, stack_num=1)
        pool.reset()
        ways["EnvPool"] = pool.step
    return ways


def speed(step: Step) -> float:
    started = time.perf_counter()
    for actions in np.random.default_rng(0).integers(4, size=(STEPS, COUNT)):
        step(actions)
    return STEPS * COUNT / (time.perf_counter() - started)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    for game in GAMES:
        ways = ways_to_run(game, min(usable_cores(), COUNT))
        rounds = [{name: speed(step) for name, step in ways.items()} for _ in range(ROUNDS)]
        print(
            f"{game}: " + ", ".join(f"{name} {statistics.median(r[name] for r in rounds):,.0f}" for name in ways),
            flush=True,
        )


if __name__ == "__main__":
    main()

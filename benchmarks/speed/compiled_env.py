"""Seconds until PPO's defaults fly the example quadrotor, as a plain and as a compiled environment.

    python3 run.py benchmark compiled_env [--seeds 2 3 4]

Flying means that 10 greedy episodes return 180; the curve levels off near 205. Only the environment differs: both
learn on the tape. A short run of each comes first, so that no time is spent on compiling.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import reverie
from reverie.core.user_code import find_function

QUADROTOR = f"{Path(__file__).resolve().parents[2] / 'examples' / 'compiled_quadrotor.py'}:Quadrotor"
SCORE = 180
STEPS = 500_000
EVALUATE_EVERY = 20_000


def plain_quadrotor() -> Any:
    """`--no-compiled` would make the learner eager too. A class with a `step` of its own runs in plain Python."""
    base: Any = find_function(QUADROTOR)
    return type("PlainQuadrotor", (base,), {"step": lambda self, action: base.step(self, action)})()


def race(env: Any, seed: int, steps: int) -> tuple[float, float, int, float]:
    """Wall and CPU seconds, steps, and the last evaluation's return."""
    returns = [float("nan")]
    with tempfile.TemporaryDirectory() as folder:
        wall, cpu = time.perf_counter(), time.process_time()
        run = reverie.train(
            "ppo",
            env,
            steps=steps,
            seed=seed,
            eval_every=EVALUATE_EVERY,
            eval_episodes=10,
            stop_at_return=SCORE,
            on_evaluation=lambda row: returns.append(row["mean_return"]),
            out=Path(folder, "run"),
            quiet=True,
        )
        return time.perf_counter() - wall, time.process_time() - cpu, run.steps, returns[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4])
    seeds = parser.parse_args().seeds
    for name, env in (("compiled", QUADROTOR), ("plain", plain_quadrotor)):
        race(env, 0, 2048)
        times = []
        for seed in seeds:
            wall, cpu, steps, reached = race(env, seed, STEPS)
            times.append(wall if reached >= SCORE else float("inf"))
            print(
                f"{name}, seed {seed}: {wall:.1f} s ({cpu:.1f} of CPU), {steps:,} steps, return {reached:.1f}",
                flush=True,
            )
        print(f"{name}: median {statistics.median(times):.1f} s to a return of {SCORE}")


if __name__ == "__main__":
    main()

"""How time and memory grow with ten times the environments, the replay capacity, the run, and a report's rows."""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import reverie

STEPS = {"ppo": 40_960, "rainbow": 6000, "cqn": 3000, "sac": 3000, "storm": 3000}
# Few updates, so that whatever grows with the memory or the run stands out.
SETTINGS = {"ppo": {}, "rainbow": {"train_freq": 8}} | {name: {"train_freq": 64} for name in ("cqn", "sac", "storm")}


def measure(agent: str, changes: dict[str, Any]) -> str:
    """CPU time for each step of the run's second half, and the resident memory at its middle and its end."""
    settings = {"steps": STEPS[agent], "num_envs": 4, "eval_every": 0, "quiet": True} | SETTINGS[agent]
    settings |= ({} if agent == "ppo" else {"buffer_size": 10_000}) | changes
    marks = []
    with tempfile.TemporaryDirectory() as out:
        reverie.train(
            agent,
            "Pendulum-v1" if agent in ("cqn", "sac") else "CartPole-v1",
            out=out,
            log_every=settings["steps"] // 4,
            on_metrics=lambda row: marks.append(
                (row["step"], time.process_time(), psutil.Process().memory_info().rss / 1e6)
            ),
            **settings,
        )
    (first, started, middle), (last, ended, end) = marks[1], marks[-1]
    return f"{1e6 * (ended - started) / (last - first):,.0f} µs; {middle:.0f}, {end:.0f} MB"


def report_seconds(rows: int) -> float:
    generator, names = (
        np.random.default_rng(0),
        ["step", "episode_return", "wall_time", *(f"loss_{n}" for n in range(14))],
    )
    with tempfile.TemporaryDirectory() as root:
        for run in range(200):
            (folder := Path(root, str(run))).mkdir()
            (folder / "config.toml").write_text(f'agent = "ppo"\nenv = "Toy"\nseed = {run}\ngamma = 0.{run % 10}')
            table = generator.random((rows, len(names)), np.float32).cumsum(0)
            np.savetxt(folder / "metrics.csv", table, "%.8g", ",", header=",".join(names), comments="")
        started = time.process_time()
        reverie.report(root, out=Path(root, "report.html"), quiet=True)
        return time.process_time() - started


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Agent | Base | 10x environments | 10x capacity | 10x steps |\n|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for agent, steps in STEPS.items():
            cases = [{}, {"num_envs": 40}, None if agent == "ppo" else {"buffer_size": 100_000}, {"steps": 10 * steps}]
            cells = ["" if changes is None else fresh.apply(measure, (agent, changes)) for changes in cases]
            print(f"| {agent} | {' | '.join(cells)} |", flush=True)
        for rows in (300, 3000):
            print(f"A report of 200 runs of {rows:,} rows: {fresh.apply(report_seconds, (rows,)):.1f} s")


if __name__ == "__main__":
    main()

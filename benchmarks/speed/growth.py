"""How time and memory grow with ten times the environments, the replay capacity, the run, and a report's rows."""

import argparse
import multiprocessing
import resource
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


def write_runs(root: Path, runs: int, rows: int) -> None:
    generator = np.random.default_rng(0)
    names = ["step", "episode_return", "wall_time", *(f"loss_{n}" for n in range(14))]
    for run in range(runs):
        (folder := root / str(run)).mkdir()
        (folder / "config.toml").write_text(f'agent = "ppo"\nenv = "Toy"\nseed = {run}\ngamma = 0.{run % 10}')
        table = generator.random((rows, len(names)), np.float32).cumsum(0)
        table[:, 0] = 1 + np.arange(rows)
        np.savetxt(folder / "metrics.csv", table, "%.8g", ",", header=",".join(names), comments="")


def measure_report(root: Path) -> str:
    started = time.process_time()
    reverie.report(root, out=root / "report.html", quiet=True)
    return f"{time.process_time() - started:.1f} | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-reports", action="store_true")
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        print("| Runs | Rows in each | Seconds | Peak, MB |\n|---|---|---|---|")
        for runs, rows in ((1, 1000), (1, 1_000_000), (200, 5000)):
            with tempfile.TemporaryDirectory() as root:
                fresh.apply(write_runs, (Path(root), runs, rows))
                print(f"| {runs} | {rows:,} | {fresh.apply(measure_report, (Path(root),))} |", flush=True)
        if options.only_reports:
            return
        print("\n| Agent | Base | 10x environments | 10x capacity | 10x steps |\n|---|---|---|---|---|")
        for agent, steps in STEPS.items():
            cases = [{}, {"num_envs": 40}, None if agent == "ppo" else {"buffer_size": 100_000}, {"steps": 10 * steps}]
            cells = ["" if changes is None else fresh.apply(measure, (agent, changes)) for changes in cases]
            print(f"| {agent} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Steps per second of two ranks against one, with PPO's robot preset, on loopback. It needs two idle cores."""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.shared import ONE_THREAD, free_port

ROLLOUT, WARM_ROLLOUTS, TIMED_ROLLOUTS, ROUNDS = 2000, 1, 6, 3


def speed(env: str, ranks: int) -> float:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), "--master-port", str(free_port())]
    launcher += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    steps = ranks * ROLLOUT * (WARM_ROLLOUTS + TIMED_ROLLOUTS)
    with tempfile.TemporaryDirectory() as out:
        words = [
            "train",
            "ppo",
            env,
            "--preset",
            "robot",
            "--steps",
            str(steps),
            "--eval-every",
            "0",
            "--quiet",
            "--out",
            out,
        ]
        subprocess.run(
            [sys.executable, *launcher * (ranks > 1), "-m", "reverie", *words],
            check=True,
            env=os.environ | ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        with Path(out, "metrics.csv").open() as file:
            times = [float(row["wall_time"]) for row in csv.DictReader(file)]
    return ranks * ROLLOUT * TIMED_ROLLOUTS / (times[-1] - times[WARM_ROLLOUTS - 1])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Environment | One rank | Two ranks | Gain |\n|---|---|---|---|")
    for env in ("Humanoid-v5", "HalfCheetah-v5"):
        one, two = map(statistics.median, zip(*((speed(env, 1), speed(env, 2)) for _ in range(ROUNDS)), strict=True))
        print(f"| {env} | {one:,.0f} | {two:,.0f} | {two / one:.2f}x |", flush=True)


if __name__ == "__main__":
    main()

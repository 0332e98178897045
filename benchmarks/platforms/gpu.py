"""All that needs a GPU, within ten minutes: the CUDA tests, row 9 of the speed benchmark, and short learning runs.

    python3 run.py benchmark gpu --cleanrl PATH --cqn PATH --storm PATH    # further flags go to speed.py

A stage that runs out of time is stopped. Run again, the learning runs go on from their checkpoints.

With --papers it instead gives the ten minutes to STORM on Boxing and CQN on cartpole swing-up, side by side. Each
call goes on from the one before.
"""

import argparse
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.shared import ROOT, has_gpu

GRACE_SECONDS = 10  # for runs to checkpoint
PAPERS = {"storm-atari-100k": "Boxing", "cqn-control": "cartpole-swingup"}


def run_stage(words: list[str], seconds: int, grace: int = GRACE_SECONDS) -> str:
    """How it ended."""
    with subprocess.Popen([sys.executable, *words], cwd=ROOT, start_new_session=True) as process:
        try:
            return "failed" if process.wait(seconds - grace) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                try:
                    process.wait(grace)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)


def run_stretch(paper: str) -> str:
    return run_stage(["-m", "reverie", "reproduce", paper, "--env", PAPERS[paper], "--seeds", "1"], 560, grace=60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--papers", action="store_true", help="one stretch of the papers' own runs")
    options, speed_flags = parser.parse_known_args()
    if not has_gpu():
        parser.error("PyTorch finds no GPU")
    if options.papers:
        with ThreadPoolExecutor() as pool:
            sys.exit("failed" in list(pool.map(run_stretch, PAPERS)))
    jobs = str(min(len(os.sched_getaffinity(0)), 12))
    stages: dict[str, tuple[list[str], int]] = {
        "The CUDA tests": (["-m", "pytest", "-q", "-m", "gpu", "-n", jobs], 180),
        "Row 9": (["-m", "benchmarks.speed.speed", "9", "--rounds", "1", *speed_flags], 270),
        "The learning runs": (["-m", "benchmarks.learning.learning", "gpu-", "--jobs", jobs], 140),
    }
    endings = {name: run_stage(*stage) for name, stage in stages.items()}
    for name, ending in endings.items():
        print(f"{name}: {ending}.")
    sys.exit(set(endings.values()) != {"passed"})


if __name__ == "__main__":
    main()

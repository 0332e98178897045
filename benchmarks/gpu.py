"""All that needs a GPU, within ten minutes: the CUDA tests, row 9 of the speed benchmark, and short learning runs.

    python benchmarks/gpu.py --cleanrl PATH --cqn PATH --storm PATH    # further flags go to speed.py

A stage that runs out of time is stopped. Run again, the learning runs go on from their checkpoints.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from speed import HERE, has_gpu

GRACE_SECONDS = 10  # for runs to checkpoint


def run_stage(words: list[str | Path], seconds: int) -> str:
    """How it ended."""
    with subprocess.Popen([sys.executable, *words], cwd=HERE.parent, start_new_session=True) as process:
        try:
            return "failed" if process.wait(seconds - GRACE_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                try:
                    process.wait(GRACE_SECONDS)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    _, speed_flags = parser.parse_known_args()
    if not has_gpu():
        parser.error("PyTorch finds no GPU")
    jobs = str(min(len(os.sched_getaffinity(0)), 12))
    stages: dict[str, tuple[list[str | Path], int]] = {
        "The CUDA tests": (["-m", "pytest", "-q", "-m", "gpu", "-n", jobs], 180),
        "Row 9": ([HERE / "speed.py", "9", "--rounds", "1", *speed_flags], 270),
        "The learning runs": ([HERE / "learning.py", "gpu-", "--jobs", jobs], 140),
    }
    endings = {name: run_stage(*stage) for name, stage in stages.items()}
    for name, ending in endings.items():
        print(f"{name}: {ending}.")
    sys.exit(set(endings.values()) != {"passed"})


if __name__ == "__main__":
    main()

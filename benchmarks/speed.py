"""Steps per second beside other libraries, on the same work.

    python benchmarks/speed.py --cleanrl PATH --cqn PATH --storm PATH    # every row; each PATH is a peer's checkout
    python benchmarks/speed.py 1 3 --peer-python OTHER_VENV/bin/python

Each measurement is a fresh process on one pinned core. The libraries take turns, and each figure
is the median of the rounds. The peers are installed apart, into .venv-peers, on first use.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from importlib import metadata
from pathlib import Path

from speed_rows import ROWS

HERE = Path(__file__).resolve().parent
# CleanRL assigns one-element arrays to scalars, which NumPy refuses from 2.4 on.
PEER_PACKAGES = ("stable-baselines3", "sbx-rl", "tianshou", "tyro", "opencv-python-headless", "numpy<2.4")
SHARED_PACKAGES = ("gymnasium", "mujoco", "ale-py", "minatar")
UPDATE_ROWS = {7: ("cqn_update.py", "cqn"), 8: ("storm_step.py", "storm"), 9: ("gpu_update.py", "")}
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}


def install_peers() -> Path:
    """With the same torch and simulators as this environment has."""
    sys.path.insert(0, str(HERE.parent))
    from run import install_torch

    folder = HERE.parent / ".venv-peers"
    python, done = folder / "bin" / "python", folder / "installed"
    if not done.exists() or done.read_text() != str(PEER_PACKAGES):
        venv.create(folder, with_pip=True)
        install_torch(python)
        pins = [f"{name}=={metadata.version(name)}" for name in SHARED_PACKAGES]
        subprocess.run([python, "-m", "pip", "install", "gymnasium[mujoco]", *pins, *PEER_PACKAGES], check=True)
        done.write_text(str(PEER_PACKAGES))
    return python


def measure(python: Path, library: str, row: int, core: int, cleanrl: Path | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        launched = time.time()
        process = subprocess.run(
            [python.absolute(), HERE / "speed_runners.py", library, str(row), str(cleanrl and cleanrl.resolve())],
            cwd=folder,
            env=os.environ | ONE_THREAD,
            preexec_fn=lambda: os.sched_setaffinity(0, {core}),
            capture_output=True,
            text=True,
        )
    if process.returncode:
        sys.exit(f"{library} failed on row {row}:\n{process.stderr}")
    result = json.loads(process.stdout.splitlines()[-1])
    return result | {name: value - launched for name, value in result.items() if name.endswith("_at")}


def compare_runs(number: int, peer_python: Path, options: argparse.Namespace) -> None:
    targets = {peer: lead for peer, lead in ROWS[number].targets.items() if peer != "cleanrl" or options.cleanrl}
    pythons = {"reverie": Path(sys.executable)} | dict.fromkeys(targets, peer_python)
    rounds = [
        {
            library: measure(python, library, number, options.core, options.cleanrl)
            for library, python in pythons.items()
        }
        for _ in range(options.rounds)
    ]
    limit = measure(Path(sys.executable), "limit", number, options.core, None)["speed"]

    def median(library: str, name: str) -> float:
        return statistics.median(results[library][name] for results in rounds)

    for library in pythons:
        speeds, speed = [results[library]["speed"] for results in rounds], median(library, "speed")
        lead = median("reverie", "speed") / speed
        verdict = (
            f"{lead:.1f}x ({targets[library]}x{', MISSED' * (lead < targets[library])})" if library in targets else ""
        )
        print(
            f"| {number} | {library} {rounds[0][library]['version']} "
            f"| {speed:,.0f} ({min(speeds):,.0f}-{max(speeds):,.0f}) | {verdict} | {speed / limit:.0%} "
            f"| {median(library, 'first_step_at'):.1f} | {median(library, 'peak_mb'):,.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[*ROWS, *UPDATE_ROWS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--core", type=int, default=min(os.sched_getaffinity(0)))
    parser.add_argument("--peer-python", type=Path, help="an interpreter that already has the peers")
    parser.add_argument(
        "--cleanrl", type=Path, help="a checkout of vwxyzjn/cleanrl; without one, that peer is left out"
    )
    parser.add_argument("--cqn", type=Path, help="a checkout of younggyoseo/CQN; likewise")
    parser.add_argument("--storm", type=Path, help="a checkout of weipu-zhang/STORM; likewise")
    options = parser.parse_args()
    if unknown := set(options.rows) - {*ROWS, *UPDATE_ROWS}:
        parser.error(f"no row {unknown.pop()}; choose from {[*ROWS, *UPDATE_ROWS]}")
    if whole_runs := [number for number in options.rows if number in ROWS]:
        peer_python = options.peer_python or install_peers()
        print("| Row | Library | Steps/s (range) | reverie's lead (target) | Of the limit | First step, s | Peak, MB |")
        print("|---|---|---|---|---|---|---|", flush=True)
        for number in whole_runs:
            compare_runs(number, peer_python, options)
    for script, peer in (UPDATE_ROWS[number] for number in options.rows if number in UPDATE_ROWS):
        words = [
            sys.executable,
            HERE / script,
            *([f"--{peer}", checkout] if (checkout := vars(options).get(peer)) else []),
        ]
        subprocess.run(
            words, env=os.environ | ONE_THREAD, preexec_fn=lambda: os.sched_setaffinity(0, {options.core}), check=True
        )


if __name__ == "__main__":
    main()

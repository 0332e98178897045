"""CPU seconds from the launch of `reverie train` to its first step, less those of importing torch and numba.

    python3 run.py benchmark start
    python3 run.py benchmark start ppo --source OTHER_CHECKOUT/src

A first run has an empty cache of kernels, and a later one has what the first left. Each figure is of a new process,
and the later run's is the median of several. With `--source`, that version and this one take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.shared import ONE_THREAD, ROOT

TASKS = {"ppo": "CartPole-v1", "rainbow": "CartPole-v1", "sac": "Pendulum-v1", "cqn": "Pendulum-v1"}
TASKS["storm"] = "CartPole-v1"
# torch and numba come first, as a script would import them, so nothing that makes those two quicker counts.
PROGRAM = """
import os, sys, time
import numba, torch
imported = time.process_time()
import gymnasium

def step(*_):
    print(imported, time.process_time() - imported, flush=True)
    os._exit(0)

gymnasium.wrappers.TimeLimit.step = step
from reverie.cli.main import main
sys.exit(main())
"""


def seconds(source: Path, agent: str, cache: Path) -> tuple[float, float]:
    """For the two imports, and from there to the environment's first step."""
    variables = os.environ | ONE_THREAD | {"PYTHONPATH": str(source), "NUMBA_CACHE_DIR": str(cache)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-c", PROGRAM, "train", agent, TASKS[agent], "--quiet"]
        done = subprocess.run(words, cwd=folder, env=variables, check=True, stdout=subprocess.PIPE, text=True)
    imports, rest = map(float, done.stdout.split()[-2:])
    return imports, rest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", nargs="*", default=list(TASKS), help=f"some of: {', '.join(TASKS)}")
    parser.add_argument("--source", type=Path, help="the src folder of another version, to compare with")
    parser.add_argument("--repeats", type=int, default=5, help="of the later run")
    parser.add_argument("--cache", type=Path, help="keep the kernels here, and time no first run")
    options = parser.parse_args()
    sources = {"this": ROOT / "src"} | ({"other": options.source.resolve()} if options.source else {})
    print("| Agent | Version | torch and numba | Then, in a first run | In a later run |\n|---|---|---|---|---|")
    for agent in options.agents:
        with tempfile.TemporaryDirectory() as empty:
            caches = {name: Path(options.cache or empty).resolve() / name for name in sources}
            first = {name: seconds(source, agent, caches[name])[1] for name, source in sources.items()}
            rounds = [
                {name: seconds(source, agent, caches[name]) for name, source in sources.items()}
                for _ in range(options.repeats)
            ]
        for name in sources:
            imports, later = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
            compiling = "-" if options.cache else f"{first[name]:.1f}"
            print(f"| {agent} | {name} | {imports:.2f} | {compiling} | {later:.2f} |", flush=True)


if __name__ == "__main__":
    main()

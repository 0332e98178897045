"""CPU seconds from the launch of `reverie train` to its first step, less those of importing torch and numba.

    python3 run.py benchmark start
    python3 run.py benchmark start ppo --source OTHER_CHECKOUT/src

A first run has an empty cache of kernels, and a later one has what the first left. Each figure is of a new process,
and the later run's is the median of several. With `--source`, that version and this one take turns.

Tracing and kernels wait until they are needed, so it also gives the time to a step just after the first updates.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.shared import ONE_THREAD, ROOT

EARLY = ("--learning-starts", "200")
# Each agent's environment and flags, and a step by which it has made an update.
TASKS = {
    "ppo": ("CartPole-v1", (), 520),
    "rainbow": ("CartPole-v1", EARLY, 300),
    "sac": ("Pendulum-v1", EARLY, 210),
    "cqn": ("Pendulum-v1", EARLY, 210),
    "storm": ("CartPole-v1", EARLY, 220),
}
# torch and numba come first, as a script would import them, so nothing that makes those two quicker counts.
PROGRAM = """
import os, sys, time
import numba, torch
imported, last, times = time.process_time(), int(sys.argv.pop()), []
from gymnasium.wrappers import TimeLimit

def step(env, action, usual=TimeLimit.step):
    times.append(time.process_time() - imported)
    if len(times) == last:
        print(imported, times[0], times[-1], flush=True)
        os._exit(0)
    return usual(env, action)

TimeLimit.step = step
from reverie.cli.main import main
sys.exit(main())
"""


def seconds(source: Path, agent: str, cache: Path) -> list[float]:
    """For the two imports, and from there to the environment's first step and to one after the first updates."""
    variables = os.environ | ONE_THREAD | {"PYTHONPATH": str(source), "NUMBA_CACHE_DIR": str(cache)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryDirectory() as folder:
        env, flags, last = TASKS[agent]
        words = [sys.executable, "-c", PROGRAM, "train", agent, env, *flags, "--quiet", str(last)]
        done = subprocess.run(words, cwd=folder, env=variables, check=True, stdout=subprocess.PIPE, text=True)
    return [float(word) for word in done.stdout.split()[-3:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", nargs="*", default=list(TASKS), help=f"some of: {', '.join(TASKS)}")
    parser.add_argument("--source", type=Path, help="the src folder of another version, to compare with")
    parser.add_argument("--repeats", type=int, default=5, help="of the later run")
    parser.add_argument("--cache", type=Path, help="keep the kernels here, and time no first run")
    options = parser.parse_args()
    sources = {"this": ROOT / "src"} | ({"other": options.source.resolve()} if options.source else {})
    print("| Agent | Version | torch, numba | First run: to a step | to updates | Later run: to a step | to updates |")
    print("|---|---|---|---|---|---|---|")
    for agent in options.agents:
        with tempfile.TemporaryDirectory() as empty:
            caches = {name: Path(options.cache or empty).resolve() / name for name in sources}
            first = {name: seconds(source, agent, caches[name])[1:] for name, source in sources.items()}
            rounds = [
                {name: seconds(source, agent, caches[name]) for name, source in sources.items()}
                for _ in range(options.repeats)
            ]
        for name in sources:
            imports, *later = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
            cells = [agent, name, f"{imports:.2f}", *("-" if options.cache else f"{each:.1f}" for each in first[name])]
            print(f"| {' | '.join(cells)} | {later[0]:.2f} | {later[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()

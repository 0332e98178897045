"""Does an arm that takes position targets do its task within its command limits?

    python3 run.py benchmark command_limits [--agents NAME...] [--seeds N...]

Each agent has its default settings and 20 scripted demonstrations, and trains on the tests' mock arm as on hardware.
"""

import argparse
import sys
import tempfile

import numpy as np

import reverie
from benchmarks.shared import ROOT

sys.path.insert(0, str(ROOT / "tests"))

from position_arm import STRIDE, PositionArm, scripted, take_moves

STEPS, EPISODES = 3000, 100


def trial(agent: str, seed: int, steps: int) -> tuple[float, float]:
    """The success rate after so many steps, and the furthest that any command has been from the pose."""
    with tempfile.TemporaryDirectory() as out:
        reverie.train(agent, PositionArm, demos=scripted(), steps=steps, seed=seed, out=out, quiet=True)
        result = reverie.evaluate(out, env=PositionArm, episodes=EPISODES, seed=1000)
    commands, poses, _ = take_moves()
    return result.success_rate or 0.0, float(np.abs(commands - poses).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agents", nargs="+", default=["ppo", "sac", "cqn"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    print(f"| Agent | Success at first | After {STEPS:,} steps | Largest jump (limit {1.5 * STRIDE:g}) |")
    print("|---|---|---|---|")
    for agent in options.agents:
        first, later = ([trial(agent, seed, steps) for seed in options.seeds] for steps in (1, STEPS))
        rates = " | ".join(", ".join(f"{rate:.2f}" for rate, _ in each) for each in (first, later))
        print(f"| {agent} | {rates} | {max(jump for _, jump in first + later):.4f} |", flush=True)


if __name__ == "__main__":
    main()

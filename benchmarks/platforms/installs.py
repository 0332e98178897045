"""The ways to install: the README's two commands in a fresh clone, a wheel, and a git URL."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.platforms.fresh import clone, gigabytes, new_python, run
from run import install_torch

SUBCLASS = """
from reverie.extend import PPO

class Decayed(PPO):
    def loss(self, batch):
        return super().loss(batch) | {"decay": 1e-4 * sum(p.square().sum() for p in self.policy.parameters())}
"""
AGENTS = {"ppo": "CartPole-v1", "rainbow": "CartPole-v1", "storm": "CartPole-v1", "mine.py:Decayed": "CartPole-v1"}
AGENTS |= {"sac": "Pendulum-v1", "cqn": "Pendulum-v1", "flow": "Pendulum-v1"}


def time_commands(checkout: Path, commands: list[str]) -> None:
    print("| In a fresh clone, in this order | Seconds | Size after it, GB |\n|---|---|---|")
    for command in commands:
        started = time.monotonic()
        run(Path(sys.base_prefix, "bin/python3"), "run.py", *command.split(), cwd=checkout)
        print(f"| {command} | {time.monotonic() - started:.0f} | {gigabytes(checkout):.2f} |", flush=True)


def train_every_agent(way: str, requirement: str, torch: Path, folder: Path) -> None:
    python = new_python(folder / "venv", beneath=torch)
    run(python, "-m", "pip", "install", requirement)
    (folder / "mine.py").write_text(SUBCLASS)
    for agent, env in AGENTS.items():
        run(python.with_name("reverie"), "train", agent, env, "--steps", 1200, "--eval-episodes", 1, cwd=folder)
    logs = [path.read_text() for path in folder.glob("runs/*/metrics.csv")]
    if len(logs) != len(AGENTS) or sum("loss_decay" in log for log in logs) != 1:
        sys.exit(f"From {way}, a run or the subclass's term is missing.")
    print(f"From {way}, outside the checkout: {', '.join(AGENTS)} each trained.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="leave out the second command")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkout = clone(folder)
        commands = ["train ppo CartPole-v1", "train ppo Hopper-v5 --steps 2048", *["test"] * (not options.no_tests)]
        time_commands(checkout, commands)
        torch = new_python(folder / "torch")
        install_torch(torch)
        run(torch, "-m", "pip", "wheel", "--no-deps", checkout, cwd=folder)
        train_every_agent("a wheel", str(*folder.glob("*.whl")), torch, folder / "wheel")
        train_every_agent("a git URL", f"git+{checkout.as_uri()}", torch, folder / "git")


if __name__ == "__main__":
    main()

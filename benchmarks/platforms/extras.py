"""Installs each extra alone, on top of the core, and uses it."""

import argparse
import shlex
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from benchmarks.platforms.fresh import attempt, clone, new_python, run
from run import install_torch

SWEEP = 'agent = "ppo"\nenv = "CartPole-v1"\nsteps = 512\n'
FILES = {
    "search.toml": SWEEP + "[search]\ntrials = 1\ngamma = [0.9]",
    "slurm.toml": SWEEP + '[grid]\nseed = [1]\n[slurm]\ncluster = "local"',
}
USES = {
    "atari": ["check ALE/Pong-v5 --steps 20"],
    "box2d": ["check LunarLander-v3 --steps 20"],
    "dm-control": ["check dm_control/quadruped-walk-v0 --steps 20"],
    "metaworld": ["check metaworld/reach-v3 --steps 20"],
    "minatar": ["check MinAtar/Breakout-v1 --steps 20"],
    "minigrid": ["check MiniGrid-Empty-5x5-v0 --steps 20"],
    "mujoco": ["check Hopper-v5 --steps 20"],
    "demos": ["record ../run --episodes 2 --out demos", "offline ppo --demos demos --updates 2"],
    "export": ["export ../run --out policy.onnx"],
    "report": ["report ../run --out a.html --out a.pdf"],
    "search": ["sweep ../search.toml"],
    "slurm": ["sweep ../slurm.toml --engine slurm"],
    "video": ["evaluate ../run --episodes 1 --video a.mp4"],
    "wandb": ["train ppo CartPole-v1 --steps 512 --wandb project"],
}


def problem_with(extra: str, wheel: Path, core: Path, folder: Path) -> str:
    python = new_python(folder / "venv", beneath=core)
    commands = [["pip", "install", "--quiet", f"{wheel}[{extra}]"]]
    for words in commands + [["reverie", *shlex.split(use)] for use in USES[extra]]:
        done = attempt("env", "WANDB_MODE=offline", "WANDB_ERROR_REPORTING=false", python, "-m", *words, cwd=folder)
        if done.returncode:
            return f"**{' '.join(words[:2])} failed:** {done.stderr.strip()[-300:]}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extras", nargs="+", choices=USES, default=list(USES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkout = clone(folder)
        declared = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        if unused := declared.keys() - USES.keys() - {"all", "dev"}:
            sys.exit(f"Add a use of the extra {unused.pop()} to this benchmark.")
        core = new_python(folder / "core")
        install_torch(core)
        run(core, "-m", "pip", "wheel", "--no-deps", checkout, cwd=folder)
        (wheel,) = folder.glob("*.whl")
        run(core, "-m", "pip", "install", wheel)
        run(core, "-m", "reverie", "train", "ppo", "CartPole-v1", "--steps", 1024, "--out", folder / "run")
        for file, text in FILES.items():
            (folder / file).write_text(text)
        print("| Extra | Alone |\n|---|---|")
        problems = []
        for extra in options.extras:
            problems.append(problem_with(extra, wheel, core, folder / extra))
            shutil.rmtree(folder / extra)
            print(f"| {extra} | {problems[-1] or 'works'} |", flush=True)
    sys.exit(any(problems))


if __name__ == "__main__":
    main()

"""The README's picture: PPO's return against wall time on HalfCheetah, beside Stable-Baselines3 and SBX.

All three have row 3's settings, one pinned core and the same seconds, counted from the launch of the process. One
wrapper notes each episode for all of them, and `reverie.report` draws the result.
"""

import argparse
import csv
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym

from benchmarks.shared import ONE_THREAD, ROOT, install_peers
from benchmarks.speed.speed_rows import ROWS

ROW = ROWS["3"]
SECONDS = 60
SEEDS = (1, 2, 3)
ENDLESS = 10**9
LIBRARIES = {"reverie": "reverie", "Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}


class Timed(gym.Wrapper):
    """Logs each episode to the current folder as a run would, and ends the process when the time is up."""

    def __init__(self, env: gym.Env, launched: float) -> None:
        super().__init__(env)
        self.launched = launched
        self.steps = 0
        self.total = 0.0

    def step(self, action: Any) -> Any:
        result = _, reward, terminated, truncated, _ = self.env.step(action)
        self.steps += 1
        self.total += float(reward)
        if terminated or truncated:
            if (seconds := time.time() - self.launched) > SECONDS:
                os._exit(0)
            with Path("metrics.csv").open("a") as file:
                csv.writer(file).writerow([self.steps, self.total, seconds])
            self.total = 0.0
        return result


def train(module: str, seed: int, launched: float) -> None:
    library = importlib.import_module(module)
    if module == "reverie":
        with tempfile.TemporaryDirectory(dir=".", prefix=".") as out:
            fixed = {"preset": ROW.preset, "steps": ENDLESS, "seed": seed, "eval_every": 0, "quiet": True, "out": out}
            library.train("ppo", ROW.env, wrappers=[lambda env: Timed(env, launched)], **fixed, **ROW.settings)
        return
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env(ROW.env, 1, seed, wrapper_class=Timed, wrapper_kwargs={"launched": launched}))
    shared = {name: ROW.settings[name] for name in ("n_steps", "batch_size", "n_epochs")}
    library.PPO("MlpPolicy", env, seed=seed, device="cpu", policy_kwargs={"net_arch": [64, 64]}, **shared).learn(
        ENDLESS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "docs/images/race.png")
    parser.add_argument("--runs", type=Path, default=Path("runs/race"), help="where the curves are kept")
    parser.add_argument("--core", type=int, default=min(os.sched_getaffinity(0)))
    parser.add_argument("--peer-python", type=Path, help="an interpreter that already has the peers")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        train(options.one[0], int(options.one[1]), float(options.one[2]))
        return
    import reverie

    peers = (options.peer_python or install_peers()).absolute()
    with tempfile.TemporaryDirectory() as out:  # so that the kernels are compiled, as they are from a second run on
        reverie.train("ppo", ROW.env, preset=ROW.preset, steps=2048, eval_every=0, out=out, quiet=True, **ROW.settings)
    os.sched_setaffinity(0, {options.core})
    for seed in SEEDS:
        for name, module in LIBRARIES.items():
            folder = options.runs / f"{name}-{seed}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "config.toml").write_text(f'agent = "{name}"\nenv = "{ROW.env}"\nseed = {seed}\n')
            (folder / "metrics.csv").write_text("step,episode_return,wall_time\n")
            python = sys.executable if module == "reverie" else peers
            words = [python, "-m", __spec__.name, "--one", module, str(seed), str(time.time())]
            subprocess.run(words, cwd=folder, env=os.environ | ONE_THREAD, check=True)
    reverie.report(options.runs, out=options.out, panels=("time", "steps"), baseline="reverie")


if __name__ == "__main__":
    main()

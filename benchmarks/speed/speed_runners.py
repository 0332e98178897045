"""One measurement for `speed.py`: trains one library on one row, and prints the result as JSON."""

import csv
import importlib
import json
import math
import resource
import statistics
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.speed.speed_rows import ROWS, Row

SEED = 1
STABLE_BASELINES_SETTINGS = (
    "n_steps",
    "batch_size",
    "n_epochs",
    "train_freq",
    "buffer_size",
    "learning_starts",
    "learning_rate",
    "target_update_interval",
)


def run_reverie(row: Row, agent: Any = None, **changes: Any) -> dict[str, Any]:
    """The user's real path: checks, logs and checkpoints are on, and the times are the run's own."""
    import reverie

    total = row.warm_steps + row.timed_steps
    # A row of metrics must fall where the timing starts.
    log_every = None if row.agent == "ppo" else math.gcd(row.warm_steps, 1000)
    fixed = {"preset": row.preset, "steps": total, "seed": SEED, "eval_every": 0, "log_every": log_every}
    run = reverie.train(agent or row.agent, row.env, **fixed, **row.settings, device=row.device, **changes)
    with (run.path / "metrics.csv").open() as file:
        times = {int(line["step"]): float(line["wall_time"]) for line in csv.DictReader(file)}
    # A batch's steps come in uneven strides, as its resets are not counted.
    first, last = min(step for step in times if step >= row.warm_steps), max(times)
    return {
        "speed": (last - first) / (times[last] - times[first]),
        "return": run.episode_return,
        "version": reverie.__version__,
    }


def run_stable_baselines(row: Row, module: str, package: str) -> dict[str, Any]:
    """SB3, or SBX, which has the same interface. Their logging is left off."""
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    library, settings = importlib.import_module(module), row.settings
    env = make_vec_env(row.env, settings["num_envs"], seed=SEED)
    if settings.get("normalize_observations"):
        env = VecNormalize(env)
    shared = {name: value for name, value in settings.items() if name in STABLE_BASELINES_SETTINGS}
    network = {"net_arch": settings.get("hidden_sizes", [64, 64])}
    algorithm = library.PPO if row.agent == "ppo" else library.DQN
    model = algorithm("MlpPolicy", env, seed=SEED, device="cpu", policy_kwargs=network, **shared)
    model.learn(row.warm_steps)
    warm_at = time.time()
    model.learn(row.timed_steps, reset_num_timesteps=False)
    return {
        "speed": (model.num_timesteps - row.warm_steps) / (time.time() - warm_at),
        "return": statistics.fmean(float(episode["r"]) for episode in list(model.ep_info_buffer)[-5:]),
        "version": metadata.version(package),
    }


def run(library: str, row: Row, cleanrl: str) -> dict[str, Any]:
    if library in ("reverie", "release") and "stock" in row.targets:
        from benchmarks.speed.speed_changed import Decayed

        return run_reverie(row, Decayed, encoder="mine", hidden_sizes=[64])
    if library in ("reverie", "release", "stock"):
        return run_reverie(row)
    if library == "eager":
        return run_reverie(row, compiled=False, precision="float32")
    if library in ("contrib", "rsl_rl") or row.preset == "batched":
        from benchmarks.speed.speed_ppo_peers import run_contrib, run_rsl_rl, run_sb3_on_a_batch

        return {"contrib": run_contrib, "rsl_rl": run_rsl_rl, "sb3": run_sb3_on_a_batch}[library](row, SEED)
    if library in ("sb3", "sbx"):
        module, package = ("sbx", "sbx-rl") if library == "sbx" else ("stable_baselines3", "stable-baselines3")
        return run_stable_baselines(row, module, package)
    from benchmarks.speed.speed_rainbow_peers import run_cleanrl, run_tianshou

    return run_tianshou(row, SEED) if library == "tianshou" else run_cleanrl(row, SEED, Path(cleanrl))


def note_first_step(facts: dict[str, float], row: Row) -> None:
    """Every library's environments have this class of Gymnasium's. After one call, the original is back in place."""
    from gymnasium import wrappers
    from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

    wrapper = wrappers.AtariPreprocessing if row.env.startswith("ALE/") else wrappers.OrderEnforcing
    wrapper = CartPoleVectorEnv if row.preset == "batched" else wrapper
    original = wrapper.step

    def step(self: Any, action: Any) -> Any:
        facts["first_step_at"], wrapper.step = time.time(), original
        return original(self, action)

    wrapper.step = step


def peak_memory(device: str) -> dict[str, float]:
    import torch

    on_gpu = {"gpu_mb": torch.cuda.max_memory_reserved() / 1e6} if device == "cuda" else {}
    return {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000} | on_gpu


if __name__ == "__main__":
    library, row, facts = sys.argv[1], ROWS[sys.argv[2]], {}
    if library == "limit":
        from benchmarks.speed.speed_limit import limit

        facts["speed"] = limit(row)
    else:
        note_first_step(facts, row)
        result = run(library, row, sys.argv[3])
        facts |= result | peak_memory(row.device)
    print(json.dumps(facts))

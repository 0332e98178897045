"""Wall time from launch until a task is solved, on one pinned core.

reverie has the presets that it picks. On CartPole the peers have RL Baselines3 Zoo's settings, and on HalfCheetah
their own defaults. Solved means that 10 greedy episodes reach the task's return.
"""

import argparse
import importlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.shared import ONE_THREAD, install_peers

EPISODES = 10


class Race(NamedTuple):
    env: str
    solved: float
    steps: int
    every: int = 5000  # steps between evaluations


RACES = {
    "ppo": Race("CartPole-v1", 475, 100_000),
    "rainbow": Race("CartPole-v1", 475, 50_000),
    "sac": Race("HalfCheetah-v5", 5000, 100_000),
}


def solves_with_reverie(agent: str, seed: int) -> bool:
    import reverie

    race, returns = RACES[agent], []
    checks = {"eval_every": race.every, "eval_episodes": EPISODES, "stop_at_return": race.solved}
    reverie.train(
        agent,
        race.env,
        steps=race.steps,
        seed=seed,
        on_evaluation=lambda row: returns.append(row["mean_return"]),
        **checks,
    )
    return returns[-1] >= race.solved


def solves_with_peer(module: str, agent: str, seed: int) -> bool:
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    race = RACES[agent]
    library, envs = importlib.import_module(module), 8 if agent == "ppo" else 1
    shared = {"policy": "MlpPolicy", "env": make_vec_env(race.env, envs, seed), "seed": seed, "device": "cpu"}
    if agent == "ppo":
        falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
        model = library.PPO(**shared, **falling, n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8)
    elif agent == "sac":
        model = library.SAC(**shared)
    else:
        timing = {"learning_starts": 1000, "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
        exploring = {"exploration_fraction": 0.16, "exploration_final_eps": 0.04}
        sizes = {"batch_size": 64, "buffer_size": 100_000, "policy_kwargs": {"net_arch": [256, 256]}}
        model = library.DQN(**shared, **timing, **exploring, **sizes, learning_rate=2.3e-3)
    check = EvalCallback(
        make_vec_env(race.env, 8, seed),
        StopTrainingOnRewardThreshold(race.solved),
        n_eval_episodes=EPISODES,
        eval_freq=race.every // envs,
    )
    model.learn(race.steps, check)
    return check.best_mean_reward >= race.solved


def seconds_to_solve(python: Path, library: str, agent: str, seed: int, limit: float | None) -> tuple[float, str]:
    """The time, or infinity; and the same in words."""
    words = [python, Path(__file__).resolve(), "--one", library, agent, str(seed)]
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        try:
            output = subprocess.check_output(words, cwd=folder, env=os.environ | ONE_THREAD, text=True, timeout=limit)
        except subprocess.TimeoutExpired:
            return math.inf, f"over {limit:.0f}"
        seconds = time.monotonic() - started
    return (seconds, f"{seconds:.0f}") if output.endswith("True\n") else (math.inf, "not solved")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=RACES, default=RACES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--patience", type=float, help="stop a peer at this multiple of reverie's median time")
    parser.add_argument("--core", type=int, default=min(os.sched_getaffinity(0)))
    parser.add_argument("--peer-python", type=Path, help="an interpreter that already has the peers")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        library, agent, seed = options.one
        print(
            solves_with_reverie(agent, int(seed))
            if library == "reverie"
            else solves_with_peer(library, agent, int(seed))
        )
        return
    peers = (options.peer_python or install_peers()).absolute()
    os.sched_setaffinity(0, {options.core})
    print("| Agent | Library | Median, s | Each seed |\n|---|---|---|---|")
    for agent in options.agents:
        limit = None
        for library, python in (("reverie", Path(sys.executable)), ("stable_baselines3", peers), ("sbx", peers)):
            results = [seconds_to_solve(python, library, agent, seed, limit) for seed in options.seeds]
            median = statistics.median(seconds for seconds, _ in results)
            if library == "reverie" and options.patience and median < math.inf:
                limit = options.patience * median
            name = "dqn" if agent == "rainbow" and library != "reverie" else agent
            print(f"| {name} | {library} | {median:.0f} | {', '.join(text for _, text in results)} |", flush=True)


if __name__ == "__main__":
    main()

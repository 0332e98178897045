"""Wall time from launch until CartPole is solved, with each library's own tuned settings, on one pinned core.

Solved means a mean return of 475 over 10 greedy episodes, checked every 5,000 steps. The peers' settings are
RL Baselines3 Zoo's; reverie's are the presets that it picks.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed import ONE_THREAD, install_peers

ENV, SOLVED, EVERY, EPISODES, SEEDS = "CartPole-v1", 475, 5000, 10, (1, 2, 3)
STEPS = {"ppo": 100_000, "rainbow": 50_000}


def solves_with_reverie(agent: str, seed: int) -> bool:
    import reverie

    returns = []
    checks = {"eval_every": EVERY, "eval_episodes": EPISODES, "stop_at_return": SOLVED}
    reverie.train(
        agent,
        ENV,
        steps=STEPS[agent],
        seed=seed,
        on_evaluation=lambda row: returns.append(row["mean_return"]),
        **checks,
    )
    return returns[-1] >= SOLVED


def solves_with_peer(module: str, agent: str, seed: int) -> bool:
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    library, envs = importlib.import_module(module), 8 if agent == "ppo" else 1
    shared = {"policy": "MlpPolicy", "env": make_vec_env(ENV, envs, seed), "seed": seed, "device": "cpu"}
    if agent == "ppo":
        falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
        model = library.PPO(**shared, **falling, n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8)
    else:
        timing = {"learning_starts": 1000, "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
        exploring = {"exploration_fraction": 0.16, "exploration_final_eps": 0.04}
        sizes = {"batch_size": 64, "buffer_size": 100_000, "policy_kwargs": {"net_arch": [256, 256]}}
        model = library.DQN(**shared, **timing, **exploring, **sizes, learning_rate=2.3e-3)
    check = EvalCallback(
        make_vec_env(ENV, 8, seed),
        StopTrainingOnRewardThreshold(SOLVED),
        n_eval_episodes=EPISODES,
        eval_freq=EVERY // envs,
    )
    model.learn(STEPS[agent], check)
    return check.best_mean_reward >= SOLVED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print("| Agent | Library | Median, s | Each seed |\n|---|---|---|---|")
    for agent in STEPS:
        for library, python in (("reverie", sys.executable), ("stable_baselines3", peers), ("sbx", peers)):
            seconds = []
            for seed in SEEDS:
                with tempfile.TemporaryDirectory() as folder:
                    started, words = (
                        time.monotonic(),
                        [python, Path(__file__).resolve(), "--one", library, agent, str(seed)],
                    )
                    output = subprocess.check_output(words, cwd=folder, env=os.environ | ONE_THREAD, text=True)
                    seconds.append(time.monotonic() - started if output.endswith("True\n") else float("inf"))
            each = ", ".join(f"{value:.0f}" for value in seconds).replace("inf", "not solved")
            name = "dqn" if agent == "rainbow" and library != "reverie" else agent
            print(f"| {name} | {library} | {statistics.median(seconds):.0f} | {each} |", flush=True)


if __name__ == "__main__":
    main()

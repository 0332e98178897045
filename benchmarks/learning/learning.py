"""Does it learn? Trains every seed of the chosen tasks, then prints a table.

    python3 run.py benchmark learning ppo                # every task whose name starts so
    python3 run.py benchmark learning ppo-hopper --jobs 3

Run again, it resumes broken runs and only re-evaluates finished ones.
"""

import argparse
import csv
import math
import multiprocessing
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import reverie
from benchmarks.shared import ROOT, TASKS_FILE
from benchmarks.speed.speed_rows import ROWS

EVALUATION_SEED = 1000
TRAINING_EPISODES = 100
DQN = dict.fromkeys(("double", "dueling", "prioritized", "distributional", "noisy"), False) | {"n_steps": 1}
CAMERAS = {"cameras": ["topview", "gripperPOV"], "image_size": 64}


@dataclass(frozen=True)
class Task:
    agent: str
    env: str
    steps: int
    settings: dict[str, Any] = field(default_factory=dict)
    seeds: tuple[int, ...] = (1, 2, 3)
    episodes: int = 20
    demos: int = 0  # successful episodes of the environment's scripted expert
    expert: str = ""  # or else of this task's first seed, which is trained first
    score: str = "mean_return"  # or success_rate


TASKS = {
    "ppo-cartpole": Task("ppo", "CartPole-v1", 50_000),
    "ppo-pendulum": Task("ppo", "Pendulum-v1", 100_000),
    "ppo-halfcheetah": Task("ppo", "HalfCheetah-v5", 1_000_000),
    "ppo-hopper": Task("ppo", "Hopper-v5", 1_000_000),
    "ppo-walker2d": Task("ppo", "Walker2d-v5", 1_000_000),
    "imitation-gail": Task("ppo", "Hopper-v5", 500_000, {"gail": True}, demos=10, expert="ppo-hopper"),
    "imitation-cloning": Task("ppo", "Hopper-v5", 100_000, demos=10, expert="ppo-hopper"),
    "imitation-clone": Task("ppo", "Hopper-v5", 0, demos=10, expert="ppo-hopper"),
    "imitation-scratch": Task("ppo", "Hopper-v5", 100_000),
    "rainbow-cartpole": Task("rainbow", "CartPole-v1", 50_000),
    "rainbow-breakout": Task("rainbow", "ALE/Breakout-v5", 100_000, episodes=5),
    "dqn-minatar": Task("rainbow", "MinAtar/Breakout-v1", 1_000_000, {"preset": "minatar", **DQN}, (1,), 100),
    "novelty-rnd": Task("rainbow", "MountainCar-v0", 100_000, {"rnd": True}),
    "novelty-none": Task("rainbow", "MountainCar-v0", 100_000, {"scout": "off"}),
    "cqn-pendulum": Task("cqn", "Pendulum-v1", 20_000),
    "cqn-pendulum-demos": Task("cqn", "Pendulum-v1", 3000, demos=20, expert="ppo-pendulum"),
    "cqn-pendulum-alone": Task("cqn", "Pendulum-v1", 3000),
    "cqn-swingup": Task("cqn", "dm_control/cartpole-swingup-v0", 25_000, episodes=10),
    "cqn-button-demos": Task("cqn", "metaworld/button-press-v3", 5000, episodes=50, demos=20),
    "cqn-button-alone": Task("cqn", "metaworld/button-press-v3", 5000, episodes=50),
    "cqn-button-cameras": Task("cqn", "metaworld/button-press-v3", 5000, {"env_args": CAMERAS}, demos=20),
    "sac-pendulum": Task("sac", "Pendulum-v1", 10_000),
    "sac-halfcheetah": Task("sac", "HalfCheetah-v5", 100_000),
    "sac-hopper": Task("sac", "Hopper-v5", 100_000),
    "sac-walker2d": Task("sac", "Walker2d-v5", 100_000),
    "sac-ant": Task("sac", "Ant-v5", 100_000),
    "sac-fetch": Task(
        "sac", f"{TASKS_FILE}:fetch_reach", 20_000, {"hindsight": True}, episodes=100, score="success_rate"
    ),
    "example-td3": Task(f"{ROOT}/examples/td3.py:TD3", "Pendulum-v1", 15_000),
    "example-qr-dqn": Task(f"{ROOT}/examples/qr_dqn.py:QRDQN", "CartPole-v1", 50_000),
    "storm-cue": Task("storm", f"{TASKS_FILE}:Cue", 10_000, {"env_args": {"delay": 12}}, episodes=500),
    "storm-cartpole": Task("storm", "CartPole-v1", 20_000),
    "storm-pendulum": Task("storm", "Pendulum-v1", 20_000),
}
_GAMES = ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
TASKS |= {
    f"minatar-{agent}-{game}": Task(agent, f"MinAtar/{game}-v1", 50_000, episodes=10 if game == "Freeway" else 100)
    for agent in ("storm", "rainbow")
    for game in _GAMES
}
# PlaNet's six, with the hard reacher. Both agents get 100,000 frames, at their own action repeats.
_CONTROL = ("cartpole-swingup", "cheetah-run", "ball_in_cup-catch", "finger-spin", "reacher-hard", "walker-walk")
TASKS |= {
    f"control-{agent}-{task}": Task(agent, f"dm_control/{task}-v0", steps)
    for agent, steps in {"storm": 25_000, "sac": 50_000}.items()
    for task in _CONTROL
}
TASKS |= {
    f"pixels-{agent}": Task(agent, "dm_control/cartpole-swingup-v0", 25_000, {"env_args": {"cameras": [0]}})
    for agent in ("cqn", "sac")
}
# MIRL's prior should pay where one action of many is the useful one: here, up.
TASKS |= {
    f"prior-{kind}": Task("rainbow", "MinAtar/Freeway-v0", 50_000, {"exploration": kind, "scout": "off"}, episodes=10)
    for kind in ("mirl", "softmax", "epsilon")
}
TASKS |= {
    "masked-taxi-ppo": Task("ppo", "Taxi-v4", 300_000, {"action_mask": True}, episodes=500),
    "masked-taxi-rainbow": Task("rainbow", "Taxi-v4", 100_000, {"action_mask": True}, episodes=500),
}
_MEMORIES = {"lstm": {"recurrent": "lstm"}, "gru": {"recurrent": "gru"}, "stack": {"frame_stack": 2}, "plain": {}}
TASKS |= {
    f"memory-{task}-{kind}": Task("ppo", f"{TASKS_FILE}:{name}", 100_000, settings, episodes=episodes)
    for task, name, episodes in (("cartpole", "cartpole", 20), ("pendulum", "pendulum", 50), ("cue", "Cue", 500))
    for kind, settings in _MEMORIES.items()
    if (task, kind) != ("cue", "stack")
}
# Some of seeds 1 to 3 have been used to tune these.
_TUNED = (
    *("masked-taxi-ppo", "memory-cartpole", "rainbow-cartpole", "cqn-pendulum-", "pixels-", "sac-ant"),
    *("minatar-storm-Freeway", "minatar-rainbow-Freeway", "control-"),
)
TASKS |= {name: replace(task, seeds=(4, 5, 6)) for name, task in TASKS.items() if name.startswith(_TUNED)}
# The speed rows' settings must learn too. Those of rows 5 and 6 are the presets above.
TASKS |= {
    f"row-{number}": Task(
        ROWS[number].agent, ROWS[number].env, steps, {"preset": ROWS[number].preset, **ROWS[number].settings}, (1,)
    )
    for number, steps in {
        "1": 100_000,
        "2": 300_000,
        "3": 300_000,
        "4": 50_000,
        "11": 100_000,
        "12": 300_000,
        "13": 5_000_000,
    }.items()
}
# On a GPU: five of the CPU's tasks again, then pixels in bfloat16.
GPU_TASKS = {
    f"state-{name}": TASKS[name]
    for name in ("ppo-cartpole", "rainbow-cartpole", "cqn-pendulum", "sac-pendulum", "storm-cartpole")
} | {
    "pixels-ppo-breakout": Task("ppo", "ALE/Breakout-v5", 500_000, {"env_args": {"native": True}}, episodes=5),
    "pixels-rainbow-qbert": Task("rainbow", "ALE/Qbert-v5", 100_000, episodes=10),
    "pixels-cqn-balance": Task(
        "cqn", "dm_control/cartpole-balance-v0", 20_000, {"preset": "control", "buffer_size": 25_000}, episodes=5
    ),
}
TASKS |= {
    f"gpu-{name}": replace(task, settings=task.settings | {"device": "cuda"}, seeds=(1,))
    for name, task in GPU_TASKS.items()
}


def final_training_return(rows: list[dict[str, str]]) -> float:
    """The mean over the last rows that hold 100 episodes, or over the last tenth of the run if that is less."""
    total, episodes = 0.0, 0
    for row, before in zip(rows[:0:-1], rows[-2::-1], strict=True):
        if count := int(row["episodes"]) - int(before["episodes"]):
            total, episodes = total + count * float(row["episode_return"]), episodes + count
        if episodes >= TRAINING_EPISODES or (episodes and int(before["step"]) <= 0.9 * int(rows[-1]["step"])):
            break
    return total / episodes if episodes else math.nan


def run_seed(name: str, seed: int, root: Path) -> tuple[float, float, float]:
    """The greedy return, the final training return, and the seconds of training."""
    task, out = TASKS[name], root / f"{name}-{seed}"
    if (out / "config.toml").exists():
        reverie.resume(out, quiet=True)
    else:
        fixed = {"steps": task.steps, "seed": seed, "threads": 1, "eval_every": 0}
        if task.demos:
            fixed["demos"] = demos = root / f"{name}-{seed}-demos"
            shutil.rmtree(demos, ignore_errors=True)  # from a start that was cut short
            env = {"env": task.env, "env_args": task.settings.get("env_args")}
            source = root / f"{task.expert}-1" if task.expert else "expert"
            reverie.record(
                source, **env, episodes=task.demos, successes_only=not task.expert, seed=seed, out=demos, quiet=True
            )
        reverie.train(task.agent, task.env, out=out, quiet=True, **fixed, **task.settings)
    with (out / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    greedy = getattr(reverie.evaluate(out, episodes=task.episodes, seed=EVALUATION_SEED), task.score)
    return greedy, final_training_return(rows), float(rows[-1]["wall_time"]) if rows else 0.0


def summarise(values: tuple[float, ...]) -> str:
    if len(values) == 1 or math.isnan(values[0]):
        return f"{values[0]:.4g}"
    each = ", ".join(f"{value:.4g}" for value in values)
    return f"{statistics.fmean(values):.4g} ± {statistics.stdev(values):.3g} ({each})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prefixes", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, one thread each")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    options = parser.parse_args()
    names = [name for prefix in options.prefixes for name in TASKS if name.startswith(prefix)]
    if not options.prefixes:
        names = [name for name in TASKS if not name.startswith("gpu-")]
    if not names:
        parser.error(f"no such task; choose from {', '.join(TASKS)}")
    for expert in {TASKS[name].expert for name in names} - {""}:
        print(f"The expert, {expert} with seed 1, has a greedy return of {run_seed(expert, 1, options.out)[0]:.4g}.")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {name: [pool.submit(run_seed, name, seed, options.out) for seed in TASKS[name].seeds] for name in names}
        print("| Task | Steps | Greedy return | Training return | Seconds |\n|---|---|---|---|---|", flush=True)
        for name, futures in jobs.items():
            greedy, training, seconds = zip(*(future.result() for future in futures), strict=True)
            cells = [name, f"{TASKS[name].steps:,}", summarise(greedy), summarise(training)]
            print(f"| {' | '.join(cells)} | {statistics.median(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    main()

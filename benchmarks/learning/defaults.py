"""Do the defaults hold on tasks that no preset knows? Each task is disguised, and nothing but the budget is set.

    python3 run.py benchmark defaults                        # both halves, beside Stable-Baselines3's defaults
    python3 run.py benchmark defaults held-out --libraries reverie --agents ppo

Run again, it only does the runs that have no result yet.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.learning.defaults_tasks import HELD_OUT, TASKS, TUNING, Hidden, in_own_units
from benchmarks.shared import ONE_THREAD, install_peers

HALVES = {"tuning": TUNING, "held-out": HELD_OUT}
LIBRARIES = ("reverie", "sb3")
PEER_AGENTS = {"ppo": "PPO", "rainbow": "DQN", "sac": "SAC"}
EVALUATIONS = 10
EVALUATION_SEED = 1000


class Job(NamedTuple):
    library: str
    task: str
    agent: str
    seed: int


def reverie_curve(job: Job) -> list[float]:
    """The greedy return at each evaluation."""
    import reverie

    task, rows = TASKS[job.task], []
    steps = task.steps[job.agent]
    with tempfile.TemporaryDirectory() as folder:
        reverie.train(
            job.agent,
            Hidden,
            env_args={"task": job.task},
            steps=steps,
            seed=job.seed,
            threads=1,
            eval_every=steps // EVALUATIONS,
            eval_episodes=task.episodes,
            on_evaluation=rows.append,
            out=Path(folder) / "run",
            quiet=True,
        )
    return [in_own_units(task, row["mean_return"], row["mean_length"]) for row in rows]


def peer_curve(job: Job) -> list[float]:
    """Likewise. As in reverie, every evaluation has the same starts."""
    import stable_baselines3
    from stable_baselines3.common.callbacks import BaseCallback

    task, env, curve = TASKS[job.task], Hidden(job.task), []
    steps = task.steps[job.agent]
    model = getattr(stable_baselines3, PEER_AGENTS[job.agent])("MlpPolicy", Hidden(job.task), seed=job.seed)

    def evaluate() -> None:
        total, length = 0.0, 0
        for episode in range(task.episodes):
            observation, is_over = env.reset(seed=EVALUATION_SEED + episode)[0], False
            while not is_over:
                action = model.predict(observation, deterministic=True)[0]
                observation, reward, *ends, _ = env.step(action if action.ndim else action.item())
                total, length, is_over = total + reward, length + 1, any(ends)
        curve.append(in_own_units(task, total / task.episodes, length / task.episodes))

    class OnTheWay(BaseCallback):
        def _on_step(self) -> bool:
            if self.num_timesteps < steps and self.num_timesteps % (steps // EVALUATIONS) == 0:
                evaluate()
            return True

    model.learn(steps, OnTheWay())
    evaluate()
    return curve


def curve_of(job: Job, python: Path, out: Path) -> list[float]:
    file = out / f"{'-'.join(map(str, job))}.json"
    if not file.exists():
        words = [python, Path(__file__).resolve(), "--one", json.dumps(job)]
        output = subprocess.check_output(words, env=os.environ | ONE_THREAD, text=True)
        file.write_text(output.splitlines()[-1])
    return json.loads(file.read_text())


def is_steady(curve: list[float]) -> bool:
    """Whether it ends within a tenth of its best."""
    return curve[-1] >= max(curve) - 0.1 * abs(max(curve))


def print_half(half: str, curves: dict[Job, list[float]], libraries: list[str]) -> None:
    own = {job: curve for job, curve in curves.items() if job.task in HALVES[half]}
    print(f"\n| {half} | Agent | Steps | Solved at | {' | '.join(libraries)} |\n|{'---|' * (4 + len(libraries))}")
    for name, agent in dict.fromkeys((job.task, job.agent) for job in own):
        cells = [name, agent, f"{TASKS[name].steps[agent]:,}", f"{TASKS[name].solved:g}"]
        for library in libraries:
            found = [curve for job, curve in own.items() if job[:3] == (library, name, agent)]
            cells.append(", ".join(f"{curve[-1]:.4g}{'' if is_steady(curve) else '↓'}" for curve in found))
        print(f"| {' | '.join(cells)} |")
    for library in libraries:
        runs = {job: curve for job, curve in own.items() if job.library == library}
        solved = sum(curve[-1] >= TASKS[job.task].solved for job, curve in runs.items())
        steady = sum(map(is_steady, runs.values()))
        print(f"Of {library}'s {len(runs)} runs, {solved} end solved, and {steady} within a tenth of their best.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("half", nargs="?", choices=HALVES)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--agents", nargs="+", choices=PEER_AGENTS, default=PEER_AGENTS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--peer-seeds", nargs="+", type=int, default=[1], help="fewer, as those runs are slow")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, one thread each")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    parser.add_argument("--peer-python", type=Path, help="an interpreter that already has the peers")
    parser.add_argument("--one", type=lambda text: Job(*json.loads(text)), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps((reverie_curve if options.one.library == "reverie" else peer_curve)(options.one)))
        return
    pythons = {"reverie": Path(sys.executable)}
    if "sb3" in options.libraries:
        pythons["sb3"] = options.peer_python or install_peers()
    halves = [options.half] if options.half else list(HALVES)
    jobs = [
        Job(library, name, agent, seed)
        for half, library in itertools.product(halves, options.libraries)
        for name, task in HALVES[half].items()
        for agent in task.steps
        for seed in (options.seeds if library == "reverie" else options.peer_seeds)
        if agent in options.agents and name in options.tasks
    ]
    options.out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        found = pool.map(lambda job: curve_of(job, pythons[job.library], options.out), jobs)
        curves = dict(zip(jobs, found, strict=True))
    for half in halves:
        print_half(half, curves, options.libraries)


if __name__ == "__main__":
    main()

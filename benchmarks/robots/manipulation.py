"""Does learning add to cloning? Meta-World from state, with a sparse reward and 20 scripted demonstrations.

    python3 run.py benchmark manipulation
    python3 run.py benchmark manipulation reach --seeds 1 --agents sac

Each agent learns offline, and then goes on from that policy for 5,000 steps. The two that clone, PPO and flow, have
their default numbers of updates. Run again, it only does what is left.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path

import reverie

TASKS = ("reach", "drawer-open", "pick-place", "window-open", "push")  # nothing was tuned on the last two
UPDATES = {"cqn": 3000, "sac": 3000, "flow": None}
DEMONSTRATIONS = 20
STEPS = 5000
EPISODES = 50
EVALUATION_SEED = 1000


def success_rate(run: Path, env: str, make: Callable[..., object]) -> float:
    """Of the run that `make` writes, on the same episodes as every other."""
    result = run.with_suffix(".json")
    if not result.exists():
        reverie.resume(run, quiet=True) if run.exists() else make(out=run, quiet=True, threads=1)
        evaluation = reverie.evaluate(run, env=env, episodes=EPISODES, seed=EVALUATION_SEED)
        result.write_text(json.dumps(evaluation.success_rate))
    return json.loads(result.read_text())


def stages(task: str, seed: int, agents: list[str], out: Path, *, offline_only: bool) -> dict[str, float]:
    """The success rate after each stage. Every seed has demonstrations of its own."""
    env = f"metaworld/{task}-v3"
    folder = out / f"{task}-{seed}"
    demos = folder / "demos"
    if not demos.exists():
        reverie.record(
            "expert", env=env, out=demos, episodes=DEMONSTRATIONS, seed=seed, successes_only=True, quiet=True
        )

    def offline(agent: str, updates: int | None) -> Callable[..., object]:
        return lambda **usual: reverie.offline(agent, demos, updates=updates, seed=seed, **usual)

    def online(agent: str) -> Callable[..., object]:
        settings = {"init_from": folder / f"{agent}-offline", "demos": demos, "steps": STEPS, "eval_every": 0}
        return lambda **usual: reverie.train(agent, env, seed=seed, **settings, **usual)

    makers = {"clone": offline("ppo", None)}
    for agent in agents:
        makers[f"{agent}-offline"] = offline(agent, UPDATES[agent])
        if not offline_only:
            makers[f"{agent}-online"] = online(agent)
    return {name: success_rate(folder / name, env, make) for name, make in makers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=TASKS, help=f"by default: {', '.join(TASKS)}")
    parser.add_argument("--agents", nargs="+", choices=UPDATES, default=list(UPDATES))
    parser.add_argument("--offline-only", action="store_true")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--out", type=Path, default=Path("runs/manipulation"))
    options = parser.parse_args()
    for task in options.tasks:
        found = [
            stages(task, seed, options.agents, options.out, offline_only=options.offline_only) for seed in options.seeds
        ]
        rates = {name: [each[name] for each in found] for name in found[0]}
        if task == options.tasks[0]:
            print(f"| Task | {' | '.join(rates)} |\n|{'---|' * (1 + len(rates))}")
        cells = (f"{statistics.fmean(each):.2f} ({', '.join(f'{rate:g}' for rate in each)})" for each in rates.values())
        print(f"| {task} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

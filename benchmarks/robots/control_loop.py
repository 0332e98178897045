"""Does the control loop keep its period while an agent learns, and does a fault lose a step? It needs two idle cores.

The periods are those that the mock arm measures itself, between the commands that it gets.
"""

import argparse
import contextlib
import csv
import io
import statistics
import tempfile
from pathlib import Path

import numpy as np

import reverie
from benchmarks.robots.mock_arm import SPEED, MockArm, PositionMockArm
from reverie.storage.checkpoints import CheckpointStore

AGENTS = {"cqn": {}, "sac": {}, "ppo": {"n_steps": 256}}
UPDATES = {"cqn": 1000, "sac": 1000, "ppo": None}  # offline, as `train` would make them before its first step
FLOW_UPDATES = 1000
FAULTS = 20


def success_rate(run: reverie.Run) -> float | None:
    return reverie.evaluate(run, env=MockArm(period=0), episodes=50, seed=1000).success_rate


def periods_of(arm: MockArm) -> list[str]:
    median, late, longest = 1000 * np.percentile(arm.periods, [50, 99, 100])
    return [f"{median:.1f}", f"{late:.1f}", f"{longest:.0f}"]


def only_act(steps: int) -> str:
    """The machine's own noise: a camera policy acts, and nothing learns."""
    arm = MockArm()
    learner = reverie.online("ppo", arm.observation_space, arm.action_space)
    learner.freeze()
    while arm.finished_steps < steps:
        observation, is_over = arm.reset(seed=learner.episode_seed())[0], False
        while not is_over:
            observation, reward, terminated, truncated, _ = arm.step(learner.act(observation))
            learner.observe(reward, observation, terminated, truncated)
            is_over = terminated or truncated
    return f"| ppo | none | {' | '.join(periods_of(arm))} | 0 | | |"


def learn(agent: str, demos: Path, steps: int, seed: int, *, real_time: bool) -> str:
    arm = MockArm()
    with tempfile.TemporaryDirectory() as folder:
        usual = {"demos": demos, "seed": seed, "quiet": True}
        start = reverie.offline(agent, updates=UPDATES[agent], held_out=0, out=Path(folder) / "start", **usual)
        settings = {"init_from": start, "steps": steps, "real_time": real_time, **AGENTS[agent]}
        run = reverie.train(agent, arm, out=Path(folder) / "run", **settings, **usual)
        with (run.path / "metrics.csv").open() as table:
            updates = statistics.fmean(float(row["updates_per_step"]) for row in csv.DictReader(table))
        cells = [agent, "beside" if real_time else "inside", *periods_of(arm)]
        return f"| {' | '.join(cells)} | {updates:.2g} | {success_rate(start):g} | {success_rate(run):g} |"


def play_chunks(steps: int, seed: int) -> str:
    """Flow, in real time, on an arm that takes position targets."""
    arm = PositionMockArm()
    with tempfile.TemporaryDirectory() as folder:
        demos, start, out = (Path(folder) / name for name in ("demos", "start", "run"))
        reverie.record("expert", env=PositionMockArm(period=0), out=demos, episodes=20, seed=seed, quiet=True)
        usual = {"demos": demos, "seed": seed, "quiet": True}
        reverie.offline("flow", updates=FLOW_UPDATES, held_out=0, out=start, **usual)
        reverie.train("flow", arm, init_from=start, steps=steps, real_time=True, out=out, **usual)
        success = reverie.evaluate(out, env=PositionMockArm(period=0), episodes=50, seed=1000).success_rate
    median, late, longest = periods_of(arm)
    return (
        f"Flow with position targets: a median of {median} ms, a 99th percentile of {late}, at most {longest}. The "
        f"largest jump was {max(arm.jumps):.4f}, of {1.5 * SPEED:.2f} allowed. Success afterwards: {success:g}"
    )


def survive_faults(*, real_time: bool) -> str:
    """The run goes on until one fault too many ends it, and is then read from its checkpoint."""
    arm = MockArm(period=0.005, fault_every=17)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "run"
        with contextlib.suppress(reverie.RunError), contextlib.redirect_stderr(io.StringIO()):
            reverie.train("sac", arm, out=out, max_faults=FAULTS, real_time=real_time, n_steps=1, quiet=True)
        state = CheckpointStore(out / "checkpoints").load_latest(print)
        assert state
        stored = np.count_nonzero(state["agent"]["replay"]["memory"]["priorities"])
    return f"{arm.faults} faults, {arm.finished_steps} finished steps, {stored} of them in the checkpoint's memory"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="*", choices=AGENTS, default=AGENTS)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--inside", action="store_true", help="also learn inside the loop, without --real-time")
    options = parser.parse_args()
    print("| Agent | Learning | Median, ms | 99th percentile | Longest | Updates per step | Success before | After |")
    print("|---" * 8 + "|")
    print(only_act(options.steps), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        demos = Path(folder) / "demos"
        reverie.record("expert", env=MockArm(period=0), out=demos, episodes=20, seed=options.seed, quiet=True)
        for agent in options.agents:
            for real_time in (True, False) if options.inside else (True,):
                print(learn(agent, demos, options.steps, options.seed, real_time=real_time), flush=True)
    print(play_chunks(options.steps, options.seed), flush=True)
    for real_time in (True, False):
        print(f"Learning {'beside' if real_time else 'inside'} the loop: {survive_faults(real_time=real_time)}")


if __name__ == "__main__":
    main()

"""Does it learn from people? PushT's 206 human episodes, in which they pause and take different routes.

    python3 run.py benchmark pusht pusht.zarr
    python3 run.py benchmark pusht pusht.zarr --stages online export --seeds 1
    python3 run.py benchmark pusht pusht.zarr --stages pictures --updates 90000 --out runs/pusht-hour

The data is that of Chi et al. (2023), Diffusion Policy, arXiv:2303.04137 (Columbia University; MIT licence). Give its
Zarr folder, or an .npz file with `state`, `action` and `episode_ends`. The simulator is `gym-pusht` 0.1.8, which needs
`pymunk<7`. The score is the mean of each episode's best reward. Run again, it only does what is left.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import reverie

VIEWS = {"keypoints": "environment_state_agent_pos", "state": "state", "pictures": "pixels_agent_pos"}
STAGES = (*VIEWS, "online", "export")
STARTS = 100
FIRST_START = 100_000  # tuning used starts from 5,000, and seed 0
ONLINE_STEPS = 200_000
ONLINE_CHECKS = 5
EPISODE_STEPS = 300


def make(view: str = "keypoints") -> gym.Env:
    """The simulator."""
    return gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type=VIEWS[view], disable_env_checker=True)


def success_only() -> gym.Env:
    """Its own reward pays more for hovering near the goal than for reaching it."""
    return gym.wrappers.TransformReward(make(), lambda reward: float(reward >= 1))


def demonstrations(path: Path, view: str) -> dict[str, Any]:
    """With no rewards. Keypoints and pictures are drawn from the recorded states."""
    if path.suffix == ".npz":
        data = dict(np.load(path))
    else:
        import zarr

        root: Any = zarr.open(str(path), mode="r")
        data = {name: root[f"data/{name}"][:] for name in ("state", "action")}
        data["episode_ends"] = root["meta/episode_ends"][:]
    env: Any = make(view).unwrapped
    env.reset(seed=0)
    seen = []
    for state in data["state"].tolist():
        env.agent.position = state[:2]
        env.block.angle = state[4]  # first, as it turns the block about its centre of mass
        env.block.position = state[2:4]
        for body in (env.agent, env.block):
            env.space.reindex_shapes_for_body(body)
        seen.append(env.get_obs())
    return {"observations": stacked(seen), "actions": data["action"], "episode_ends": data["episode_ends"]}


def stacked(observations: list[Any]) -> Any:
    """As a batch."""
    if isinstance(observations[0], dict):
        return {key: np.stack([each[key] for each in observations]) for key in observations[0]}
    return np.stack(observations)


def play(
    act: Callable[[Any], np.ndarray], view: str, first: int = FIRST_START, starts: int = STARTS
) -> dict[str, float]:
    """All starts side by side."""
    envs = [make(view) for _ in range(starts)]
    seen = [env.reset(seed=first + index)[0] for index, env in enumerate(envs)]
    best, succeeded = np.zeros(starts), np.zeros(starts, bool)
    for _ in range(EPISODE_STEPS):
        actions = act(stacked(seen))
        for index in np.flatnonzero(~succeeded):
            seen[index], reward, succeeded[index], _, _ = envs[index].step(actions[index])
            best[index] = max(best[index], float(reward))
    return {"score": float(best.mean()), "success": float(succeeded.mean())}


def exported(run: Path) -> Callable[[Any], np.ndarray]:
    """The run's policy, through onnxruntime alone."""
    model = reverie.export(run, out=run.with_suffix(".onnx"), quiet=True)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    memory = {
        each.name: np.zeros((STARTS, *each.shape[1:]), np.float32 if "float" in each.type else np.int64)
        for each in session.get_inputs()
        if each.name.startswith("memory.")
    }

    def act(observations: dict[str, np.ndarray]) -> np.ndarray:
        given = {f"observation.{key}": each.astype(np.float32) for key, each in observations.items()}
        actions, *remembered = session.run(["action", *(f"next_{name}" for name in memory)], given | memory)
        memory.update(zip(list(memory), remembered, strict=True))
        return actions

    return act


def measure(stage: str, seed: int, data: Path, out: Path, updates: int | None = None) -> dict[str, Any]:
    """One stage's figures. `online` and `export` start from the clone of the keypoints."""
    run, clone = out / f"{stage}-{seed}", out / f"keypoints-{seed}"
    if (result := run.with_suffix(".json")).exists():
        return json.loads(result.read_text())
    if stage not in VIEWS:
        measure("keypoints", seed, data, out, updates)
    view = stage if stage in VIEWS else "keypoints"
    if stage == "export":
        found: dict[str, Any] = play(exported(clone), view)
    else:
        usual = {"demos": demonstrations(data, view), "seed": seed, "out": run, "threads": 1, "quiet": True}
        learn = functools.partial(reverie.offline, "flow", **usual, **({"updates": updates} if updates else {}))
        if stage == "online":
            checks = {"eval_every": ONLINE_STEPS // ONLINE_CHECKS, "eval_episodes": STARTS}
            learn = functools.partial(
                reverie.train, "flow", success_only, init_from=clone, steps=ONLINE_STEPS, **checks, **usual
            )
        started = time.process_time()
        reverie.resume(run, quiet=True) if run.exists() else learn()
        seconds = round(time.process_time() - started)
        found = play(reverie.load(run).batch, view) | {"cpu_seconds": seconds}
    if stage == "online":
        found["success_on_the_way"] = np.genfromtxt(run / "evaluations.csv", delimiter=",", names=True)[
            "success_rate"
        ].tolist()
    result.write_text(json.dumps(found))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--updates", type=int, help="of cloning, in place of the default")
    parser.add_argument("--out", type=Path, default=Path("runs/pusht"))
    options = parser.parse_args()
    for stage in options.stages:
        found = []
        for seed in options.seeds:
            found.append(measure(stage, seed, options.data, options.out, options.updates))
            print(f"{stage}, seed {seed}: {found[-1]}", flush=True)
        score, success = (statistics.fmean(each[name] for each in found) for name in ("score", "success"))
        print(f"{stage}: a score of {score:.3f}, and {success:.0%} success", flush=True)


if __name__ == "__main__":
    main()

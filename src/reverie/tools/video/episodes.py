"""Videos of a policy's episodes, and of what a world model predicts of one."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from reverie.agents.policy import PolicyModule
from reverie.agents.storm.dreaming import predict
from reverie.agents.storm.networks import STORMPolicy
from reverie.core.console import Console
from reverie.core.errors import Halted, InputError, describe, halt_within
from reverie.core.observations import VECTOR, Observations
from reverie.envs.checked import CheckedEnv
from reverie.envs.families.rendering import draw_without_a_display
from reverie.envs.pool import EnvPool
from reverie.envs.source import EnvSource
from reverie.inference.episodes import Period, paired
from reverie.inference.evaluation import Evaluation, play_episodes
from reverie.nn.encoders import Tensors, to_tensors
from reverie.tools.video.drawing import captioned, draw_observation
from reverie.tools.video.writer import video_writer

MAX_DREAM_STEPS = 5000
DREAM_FPS = 8
DEFAULT_FPS = 30


def write_episodes_video(
    policy: Callable[..., Any], source: EnvSource, out: Path, console: Console, **options: Any
) -> Evaluation:
    """Evaluates a policy, and writes a video of what the environment renders, or else of its observations."""
    draw_without_a_display()
    try:
        pool = EnvPool(dataclasses.replace(source, args={"render_mode": "rgb_array"} | source.args), 1)
    except InputError:
        pool = EnvPool(source, 1)
    env = pool.envs[0]
    assert isinstance(env, CheckedEnv)
    with pool, video_writer(out, env.frames_per_second or DEFAULT_FPS, console.warn) as add:
        renders = True

        def add_frame(_: object) -> None:
            nonlocal renders
            if renders:
                try:
                    return add(env.render())
                except Exception as error:
                    if halt_within(error):
                        raise Halted(f"render() raised {describe(error)}") from error
                    renders = False
                    console.warn(
                        f"{source.name} gives no picture ({describe(error)}), so the video shows its observations."
                    )
            add(draw_observation(_scaled_for_drawing(pool)))

        return play_episodes(policy, pool, on_frame=add_frame, **options)


def _scaled_for_drawing(pool: EnvPool) -> Observations:
    row = {key: array[0].astype(np.float32) for key, array in pool.observations.items()}
    for image in pool.observation_layout.images:
        low, high = image.bounds if np.isfinite(image.bounds).all() else (row[image.key].min(), row[image.key].max())
        row[image.key] = (row[image.key] - low) / (high - low or 1)
    return row


def write_dream_video(
    policy: PolicyModule, source: EnvSource, out: Path, console: Console, *, seed: int, steps: int, horizon: int | None
) -> None:
    """Writes a video of one episode beside the world model's prediction of it."""
    if not isinstance(policy, STORMPolicy):
        raise InputError("Only storm has a world model to dream with. For other agents, use evaluate --video.")
    frames: list[Observations] = []
    totals: list[float] = []
    with video_writer(out, DREAM_FPS, console.warn) as add, EnvPool(paired(source, policy), 1) as pool:

        def keep_frame(_: object) -> None:
            frames.append({key: array.copy() for key, array in pool.observations.items()})
            totals.append(pool.episodes[0].total_reward)

        play_episodes(
            policy,
            pool,
            episodes=1,
            seed=seed,
            max_steps=steps,
            period=Period(None, policy.machine.control_period),
            on_frame=keep_frame,
        )
        episode = {key: np.concatenate([frame[key] for frame in frames]) for key in frames[0]}
        tensors = to_tensors(
            episode | {"actions": pool.episodes[0].actions(policy.action_layout.size).copy()}, policy.device
        )
        commands = tensors.pop("actions")
        actions = policy.commands.own(commands, {key: frames[:-1] for key, frames in tensors.items()})
        dream = predict(policy, tensors, actions, horizon or policy.config.horizon)
        for t, reward in enumerate(np.diff(totals)):
            real = captioned(_drawn(dream.real, t), [f"Real, step {t + 1}", f"reward {reward:.2f}"])
            lines = [f"Dream, {dream.steps_ahead[t]} ahead", f"reward {float(dream.rewards[t]):.2f}"]
            add(np.concatenate([real, captioned(_drawn(dream.predicted, t), lines)], axis=1))
    console.say(f"Wrote {len(actions):,} steps to {out}")


def _drawn(frames: Tensors, t: int) -> np.ndarray:
    return draw_observation({key: frames[key][t].cpu().numpy() for key in sorted(frames, key=VECTOR.__eq__)})

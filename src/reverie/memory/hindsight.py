"""Hindsight experience replay: Andrychowicz et al. (2017), arXiv:1707.01495, with its `future` goals."""

from typing import Any

import numpy as np
import torch

from reverie.core.goals import Goals
from reverie.core.observations import VECTOR
from reverie.maths.jit import kernel
from reverie.memory.replay import Batch, Replay
from reverie.memory.replay_kernels import GOES_ON, TERMINATED

FURTHEST_GOAL = 1000  # in steps; it bounds the cost of an episode that never ends


@kernel
def count_steps_left(endings: np.ndarray, heads: np.ndarray, rows: np.ndarray, most: int, out: np.ndarray) -> None:
    """From each row on, the steps of its episode that are stored, its own included."""
    envs = len(heads)
    for n in range(len(rows)):
        row = rows[n]
        steps = 1
        while steps < most and endings[row] == GOES_ON and (row + envs) % len(endings) != heads[row % envs]:
            row = (row + envs) % len(endings)
            steps += 1
        out[n] = steps


def relabel(batch: Batch, replay: Replay, goals: Goals, chosen: np.ndarray, uniform: np.ndarray) -> None:
    """In place, gives each `chosen` row a goal that its episode achieved later, picked by its `uniform` number.

    The window's rewards are computed anew, and so is its end if the environment can judge that.
    """
    if not len(chosen):
        return
    endings = replay.arrays["endings"]
    achieved = replay.frames[VECTOR][:, goals.achieved]
    rows = batch.rows[chosen]
    steps_left = np.zeros(len(rows), np.int64)
    count_steps_left(endings, replay.heads, rows, FURTHEST_GOAL, steps_left)

    def ahead(steps: np.ndarray) -> np.ndarray:
        return (rows[:, None] + replay.envs * steps) % len(endings)

    desired = achieved[ahead(1 + (uniform * steps_left).astype(np.int64)[:, None])[:, 0]]
    offsets = np.arange(replay.n_steps)
    in_window = offsets < steps_left[:, None]  # [rows, n]
    pairs = (achieved[ahead(offsets + 1)[in_window]], desired.repeat(in_window.sum(1), axis=0))
    rewards = np.zeros(in_window.shape)
    rewards[in_window] = goals.rewards(*pairs)
    terminated = in_window & (endings[ahead(offsets)] == TERMINATED)
    if goals.can_terminate:
        terminated[in_window] = goals.terminations(*pairs)
    counts = terminated.cumsum(1) == terminated  # up to the first termination, and with it
    batch.returns[chosen] = (rewards * counts) @ replay.gamma**offsets
    batch.discounts[chosen] = np.where(terminated.any(1), 0, replay.gamma ** in_window.sum(1))
    for observations in (batch.observations, batch.next_observations):
        _set_goal(observations[VECTOR], replay.stack, chosen, goals.desired, desired)


def _set_goal(vectors: Any, stack: int, chosen: np.ndarray, span: slice, desired: np.ndarray) -> None:
    """In every frame of the stack. `vectors` are a tensor where the frames are on a GPU."""
    frames = vectors.reshape(len(vectors), stack, -1)
    goal = desired[:, None]
    frames[chosen, :, span] = torch.from_numpy(goal).to(frames.device) if isinstance(frames, torch.Tensor) else goal

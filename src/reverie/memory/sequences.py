"""Runs of consecutive steps, from a replay memory of single frames and single steps."""

import math
from typing import NamedTuple

import numpy as np

from reverie.core.observations import Observations
from reverie.memory import sum_tree
from reverie.memory.replay import ReplayMemory
from reverie.memory.replay_kernels import GOES_ON, TERMINATED

_ROWS_FOR_THE_MEDIAN = 4096
_LEAD = 10  # steps; a rollout of the usual horizon that starts so near to a reward can reach it


class Windows(NamedTuple):
    """All [batch, length, ...]. A window may hold several stretches, each from one episode."""

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    has_step: np.ndarray  # False where an observation is its episode's last, or the newest: the three above are 0
    is_first: np.ndarray  # of its episode
    positions: np.ndarray  # how many rows before this one belong to its stretch


def _draw_steps(replay: ReplayMemory, uniform: np.ndarray) -> np.ndarray:
    rows = np.zeros(len(uniform), np.int64)
    sum_tree.find(replay.tree, uniform * replay.tree[1], rows)
    return rows


def _steps_behind(replay: ReplayMemory, rows: np.ndarray, most: int) -> np.ndarray:
    """How many earlier steps of its episode each row has, up to `most`."""
    earlier = (rows[:, None] - replay.envs * np.arange(1, most + 1)) % len(replay.arrays["ages"])
    return np.logical_and.accumulate(sum_tree.leaves_of(replay.tree)[earlier] > 0, axis=1).sum(1)


def _steps_before_rewards(replay: ReplayMemory, uniform: np.ndarray) -> np.ndarray:
    """Each is among the `_LEAD` steps of an episode that end on an unusual reward, or anywhere if all are alike.

    A reward counts by its squared distance from the median, so that small costs do not hide a prize. Those below the
    median together count no more than those above, so that a large penalty does not either.
    """
    rewards = replay.arrays["rewards"]
    steps = np.flatnonzero(sum_tree.leaves_of(replay.tree)[: len(rewards)] > 0)
    surprises = rewards[steps].astype(np.float64) - np.median(rewards[steps[-_ROWS_FOR_THE_MEDIAN:]])
    paid, weights = steps[surprises != 0], surprises[surprises != 0] ** 2
    if not len(paid):
        return _draw_steps(replay, uniform)
    is_below = surprises[surprises != 0] < 0
    if is_below.any() and not is_below.all():
        weights[is_below] *= min(1, weights[~is_below].sum() / weights[is_below].sum())
    ends = weights.cumsum()
    places = uniform * ends[-1]
    which = np.searchsorted(ends[:-1], places, side="right")
    shares = 1 - (ends[which] - places) / weights[which]  # uniform again
    before = (shares * _LEAD).astype(np.int64).clip(0, _LEAD - 1)
    back = np.minimum(before, _steps_behind(replay, paid[which], _LEAD))
    return (paid[which] - replay.envs * back) % len(rewards)


def draw_windows(replay: ReplayMemory, uniform: np.ndarray, length: int) -> Windows:
    """Each starts at a uniformly drawn step. Past the newest row it goes on at the oldest, in a new stretch."""
    arrays, envs, leaves = replay.arrays, replay.envs, sum_tree.leaves_of(replay.tree)
    capacity, starts = len(arrays["ages"]), _draw_steps(replay, uniform)
    env = starts % envs
    last = capacity - envs + env
    has_wrapped = (leaves[last] > 0) | (arrays["ages"][last] > 0) | (starts > replay.heads[env])
    filled = np.where(has_wrapped, capacity, replay.heads[env] - env + envs)
    rows = (starts[:, None] + envs * np.arange(length)) % filled[:, None]
    has_step, places = leaves[rows] > 0, np.arange(length)
    begins = np.pad(~has_step[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    return Windows(
        observations=replay.frames_at(rows),
        actions=arrays["actions"][rows] * has_step[..., None],
        rewards=arrays["rewards"][rows] * has_step,
        terminated=(arrays["endings"][rows] == TERMINATED) & has_step,
        has_step=has_step,
        is_first=(arrays["ages"][rows] == 0) & has_step,
        positions=places - np.maximum.accumulate(places * begins, axis=1),
    )


def draw_contexts(
    replay: ReplayMemory, uniform: np.ndarray, length: int, rewarded_share: float = 0.0
) -> dict[str, np.ndarray]:
    """Uniformly drawn observations that were acted on, each after up to `length` earlier steps of its episode.

    Observations are [batch, length + 1, ...] and `actions` [batch, length, size], oldest first. Only the last
    `length[n]` steps of row n are real; the rest repeat the oldest real one. `rewarded_share` of the observations
    came shortly before an unusual reward.
    """
    capacity, newest = len(replay.arrays["ages"]), _draw_steps(replay, uniform)
    if count := math.ceil(rewarded_share * len(newest)):
        newest[:count] = _steps_before_rewards(replay, uniform[:count])
    lengths = _steps_behind(replay, newest, length)
    rows = (newest[:, None] - replay.envs * np.minimum(np.arange(length, -1, -1), lengths[:, None])) % capacity
    observations = replay.frames_at(rows)
    return observations | {"actions": replay.arrays["actions"][rows[:, :-1]], "length": lengths}


def rows_ahead(replay: ReplayMemory, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """[batch, length]: the rows of the steps from each start on, and whether its episode has such a step yet.

    Where it has none, the last row is repeated.
    """
    arrays, envs = replay.arrays, replay.envs
    rows = (starts[:, None] + envs * np.arange(length)) % len(arrays["ages"])
    known = np.ones(rows.shape, bool)
    # The newest row has no step yet, and one that was lost to damage has no age.
    is_step = (rows[:, 1:] != replay.heads[starts % envs, None]) & (arrays["ages"][rows[:, 1:]] > 0)
    known[:, 1:] = np.logical_and.accumulate(is_step & (arrays["endings"][rows[:, :-1]] == GOES_ON), axis=1)
    return np.where(known, rows, rows[np.arange(len(rows)), known.sum(1) - 1, None]), known

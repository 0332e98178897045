"""The random steps of `reverie check`, and what they show of an environment."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from reverie.core.masks import MASK
from reverie.core.observations import VECTOR
from reverie.core.spaces import path_name
from reverie.core.transition import Transition
from reverie.diagnose.hidden_state import MOST_FEATURES, seems_partly_hidden
from reverie.envs.vector import VectorEnv

_KEPT_STEPS = 5000


class _FirstRowsSteps:
    """Runs of three observations from the first environment's episodes."""

    def __init__(self, pool: VectorEnv) -> None:
        layout = pool.observation_layout
        has_reals = all(part.leaf.dtype.kind == "f" for part in layout.vectors)
        self.is_wanted = has_reals and not layout.images and layout.vector_size <= 4 * MOST_FEATURES
        self.rows: list[tuple[np.ndarray, ...]] = []
        self._before: np.ndarray | None = None

    def add(self, transition: Transition) -> None:
        if not self.is_wanted or len(self.rows) == _KEPT_STEPS:
            return
        now = transition.observation[VECTOR][0].copy()
        is_whole = not (transition.terminated[0] or transition.truncated[0])
        is_whole = is_whole and (transition.idle is None or not transition.idle[0])
        if is_whole and self._before is not None:
            self.rows.append((self._before, now, transition.action[0], transition.next_observation[VECTOR][0].copy()))
        self._before = now if is_whole else None


def play_at_random(
    pool: VectorEnv, generator: np.random.Generator, steps: int, say: Callable[[str], None]
) -> list[str]:
    """Takes so many steps of every environment, and says what it finds. Returns the keys that could be logged."""
    returns = []
    lowest = np.inf
    highest = -np.inf
    outside: set[str] = set()
    fractional: set[str] = set()
    info_keys: set[str] = set()
    history = _FirstRowsSteps(pool)
    started = time.perf_counter()
    for _ in range(steps):
        pool.reset_finished()  # not after the last step, as on hardware that would be one more move
        transition = pool.step(pool.action_layout.random(generator, pool.count, pool.observations.get(MASK)))
        lowest = min(lowest, transition.reward.min())
        highest = max(highest, transition.reward.max())
        returns += [pool.episode(index).total_reward for index in pool.finished]
        outside |= _parts_out_of_bounds(pool)
        fractional |= _fractions_among_integers(pool)
        info_keys.update(pool.info_keys())
        history.add(transition)
    speed = steps * pool.count / (time.perf_counter() - started)
    for name in sorted(outside):
        say(f"  Warning: {name} leaves the bounds of its space. Training works, but correct the bounds.")
    for name in sorted(fractional):
        say(
            f"  Warning: {name} holds fractions, but its space has whole numbers. Training keeps them, but a cast to "
            "that dtype would not. Declare it as float32."
        )
    for caution in pool.cautions():
        say(f"  Warning: {caution}")
    say(f"  {speed:,.0f} steps/s; rewards from {lowest:.4g} to {highest:.4g}")
    if returns:
        say(f"  {len(returns):,} episodes ended, with a mean return of {np.mean(returns):.4g}")
    else:
        say("  No episode ended. Training works, but has no return to log until one does.")
    if history.rows and seems_partly_hidden(*map(np.array, zip(*history.rows, strict=True))):
        say(
            "  Two observations predict the next far better than one, so a velocity may be hidden. "
            "Try ppo with --recurrent lstm, or --frame-stack 2."
        )
    return sorted(info_keys)


def _fractions_among_integers(pool: VectorEnv) -> set[str]:
    layout = pool.observation_layout
    parts = [(image.path, image.leaf, pool.observations[image.key]) for image in layout.images]
    parts += [(part.path, part.leaf, pool.observations[VECTOR][:, part.span]) for part in layout.vectors]
    return {
        path_name("observation", path)
        for path, leaf, values in parts
        if leaf.dtype.kind != "f" and values.dtype.kind == "f" and (values % 1).any()
    }


def _parts_out_of_bounds(pool: VectorEnv) -> set[str]:
    layout = pool.observation_layout
    seen = pool.observations
    ranges: list[Any] = [(image.path, seen[image.key], *image.bounds) for image in layout.images]
    for part in layout.vectors:
        if part.one_hot_starts is None:
            ranges.append((part.path, seen[VECTOR][:, part.span], part.leaf.low.ravel(), part.leaf.high.ravel()))
    # The slack allows for the rounding of a float64 observation to float32.
    return {
        path_name("observation", path)
        for path, values, low, high in ranges
        if (np.abs(values - np.clip(values, low, high)) > 1e-6 * np.abs(values)).any()
    }

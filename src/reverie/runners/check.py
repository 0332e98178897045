"""Checks that an environment is fit to train on, and replays a saved fault."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.errors import InputError, RunError
from reverie.core.observations import VECTOR
from reverie.core.seeds import derive_generator
from reverie.core.spaces import leaves, path_name
from reverie.envs.pool import EnvFault, EnvPool
from reverie.envs.snapshot import differing
from reverie.envs.source import find_env
from reverie.runners.cautions import about_differences, about_statistics
from reverie.runs.faults import read_fault

Say = Callable[[str], None]
_COMPARED_STEPS = 200


def check_env(env: str, env_args: dict[str, Any], steps: int, seed: int, say: Say) -> None:
    """Takes random steps and tries a restore, and reports what it finds. Raises `RunError` on a fault."""
    source = find_env(env, env_args)
    try:
        with EnvPool(source, 1, seed=seed) as pool:
            say(f"Checking {source.name} with {steps:,} random steps")
            for path, leaf in leaves(pool.info.observation_space):
                say(f"  {path_name('observation', path)}: {leaf}")
            for name in pool.info.left_out:
                say(f"  {name} is text, and is left out")
            say(f"  {pool.action_layout}")
            for warning in about_statistics(pool.info):
                say(f"  Warning: {warning}")
            generator = derive_generator(seed, "check")
            _play(pool, generator, steps, say)
            _compare_with_a_copy(pool, seed, generator, say)
    except EnvFault as fault:
        raise RunError(f"{source.name} is not fit to train on. {fault}") from fault
    say(f"OK: {source.name} is fit to train on.")


def _compare_with_a_copy(pool: EnvPool, seed: int, generator: np.random.Generator, say: Say) -> None:
    try:
        twin = EnvPool(pool.source, 1, seed=seed)
    except InputError as error:
        say(f"  Warning: a second copy cannot be made, so train with --num-envs 1 --eval-every 0. {error}")
        return
    with twin:
        twin.reset(0)
        names = [] if pool.source.family else differing([*pool.constants(), *twin.constants()])
        repeats = _resumes_exactly(pool, twin, generator)
    if names:
        say(f"  Warning: {about_differences(names)}")
    if repeats:
        say("  A restored copy behaves like the original, so a resumed run will be exact.")
    else:
        say(
            "  Warning: a restored copy does not behave like the original, so a resumed run will not be exact. "
            "Draw all randomness from self.np_random, which reset(seed=...) seeds."
        )


def _play(pool: EnvPool, generator: np.random.Generator, steps: int, say: Say) -> None:
    returns = []
    lowest = np.inf
    highest = -np.inf
    outside: set[str] = set()
    fractional: set[str] = set()
    pool.reset(0)
    started = time.perf_counter()
    for _ in range(steps):
        reward = pool.step(pool.action_layout.random(generator, 1)).reward[0]
        lowest = min(lowest, reward)
        highest = max(highest, reward)
        returns += [pool.episodes[index].total_reward for index in pool.finished]
        outside |= _parts_out_of_bounds(pool)
        fractional |= _fractions_among_integers(pool)
        pool.reset_finished()
    for name in sorted(outside):
        say(f"  Warning: {name} leaves the bounds of its space. Training works, but correct the bounds.")
    for name in sorted(fractional):
        say(
            f"  Warning: {name} holds fractions, but its space has whole numbers. Training keeps them, but a cast to "
            "that dtype would not. Declare it as float32."
        )
    say(f"  {steps / (time.perf_counter() - started):,.0f} steps/s; rewards from {lowest:.4g} to {highest:.4g}")
    if returns:
        say(f"  {len(returns):,} episodes ended, with a mean return of {np.mean(returns):.4g}")
    else:
        say("  No episode ended. Training works, but has no return to log until one does.")


def _fractions_among_integers(pool: EnvPool) -> set[str]:
    layout = pool.observation_layout
    parts = [(image.path, image.leaf, pool.observations[image.key]) for image in layout.images]
    parts += [(part.path, part.leaf, pool.observations[VECTOR][0, part.span]) for part in layout.vectors]
    return {
        path_name("observation", path)
        for path, leaf, values in parts
        if leaf.dtype.kind != "f" and values.dtype.kind == "f" and (values % 1).any()
    }


def _parts_out_of_bounds(pool: EnvPool) -> set[str]:
    layout = pool.observation_layout
    seen = pool.observations
    ranges: list[Any] = [(image.path, seen[image.key], *image.bounds) for image in layout.images]
    for part in layout.vectors:
        if part.one_hot_starts is None:
            ranges.append((part.path, seen[VECTOR][0, part.span], part.leaf.low.ravel(), part.leaf.high.ravel()))
    # The slack allows for the rounding of a float64 observation to float32.
    return {
        path_name("observation", path)
        for path, values, low, high in ranges
        if (np.abs(values - np.clip(values, low, high)) > 1e-6 * np.abs(values)).any()
    }


def _resumes_exactly(pool: EnvPool, twin: EnvPool, generator: np.random.Generator) -> bool:
    if twin.restore(pool.get_state(), replay=True):
        return False
    for _ in range(_COMPARED_STEPS):
        actions = pool.action_layout.random(generator, 1)
        rewards = [each.step(actions).reward[0] for each in (pool, twin)]
        pool.reset_finished()
        twin.reset_finished()
        same = all(np.array_equal(array, twin.observations[key]) for key, array in pool.observations.items())
        if not same or rewards[0] != rewards[1]:
            return False
    return True


def replay_fault(env: str, env_args: dict[str, Any], path: Path, say: Say) -> None:
    """Replays the episode in a fault file. Raises `RunError` if the fault happens again."""
    saved = read_fault(path)
    source = find_env(env, saved.env_args | env_args)
    # In a worker, because the fault may be a crash of the whole process.
    with EnvPool(source, 1, workers=1, step_timeout=saved.step_timeout) as pool:
        if len(saved.actions) and saved.actions.shape[1:] != (pool.action_layout.size,):
            raise InputError(f"The actions in {path} do not fit {source.name}. Name the environment of that run.")
        say(f"Replaying {len(saved.actions):,} steps from seed {saved.seed}. The fault was: {saved.cause}")
        try:
            pool.reset(0, saved.seed)
            for action in saved.actions:
                pool.step(action[None])
                if pool.finished:
                    break
        except EnvFault as fault:
            raise RunError(
                f"Reproduced the fault on step {fault.episode.length} of the episode: {fault.cause}."
            ) from fault
    if len(saved.actions) < saved.episode_step:
        say(f"No fault so far, but it came on step {saved.episode_step:,}, beyond what the action log holds.")
    else:
        say("The fault did not happen again: it is fixed, or it depends on more than the seed and actions.")

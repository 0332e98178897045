"""Checks that an environment is fit to train on, and replays a saved fault."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from reverie.core.errors import InputError, RunError, suggest
from reverie.core.masks import MASK
from reverie.core.seeds import derive_generator
from reverie.core.spaces import leaves, path_name, paths_under
from reverie.diagnose import guesses
from reverie.diagnose.random_play import play_at_random
from reverie.envs.opening import open_envs
from reverie.envs.pool import EnvPool
from reverie.envs.snapshot import differing
from reverie.envs.vector import EnvFault, VectorEnv
from reverie.inference.fitting import spaces_of
from reverie.storage.config import RunConfig
from reverie.storage.faults import read_fault
from reverie.storage.sources import evaluation_source, training_source
from reverie.training import cautions

Say = Callable[[str], None]
USUAL_STEPS = 1000
_COMPARED_STEPS = 200
_LISTED_NAMES = 20


def check_env(env: str, run: RunConfig, critic_keys: Sequence[str], steps: int | None, say: Say) -> None:
    """Takes random steps and tries a restore, and reports what it finds. Raises `RunError` on a fault.

    Hardware moves only if `steps` is given.
    """
    source = training_source(env, run)
    try:
        with open_envs(source, 1, seed=run.seed, say=say) as pool:
            if pool.is_hardware and not steps:
                say(f"Checking {source.name}, which is hardware, without moving it")
                _describe(pool, critic_keys, say)
                say("OK: its spaces are fit to train on. To try it with random actions, if that is safe: --steps N")
                return
            steps = steps or USUAL_STEPS
            say(f"Checking {source.name} with {steps:,} random steps")
            pool.reset_all()
            _describe(pool, critic_keys, say)
            generator = derive_generator(run.seed, "check")
            info_keys = play_at_random(pool, generator, steps, say)
            _list_names(pool, info_keys, say)
            if pool.is_hardware:
                say("  It is hardware, so a resumed run will start a new episode.")
            elif not pool.info.count:
                if not isinstance(pool, EnvPool):
                    _compare_with_plain_python(pool, generator, steps, say)
                pool.reset_finished()
                _compare_with_a_copy(pool, run.seed, generator, say)
            else:
                say("  A resumed run will start new episodes, as for any batch, and so will not be exact.")
            if run.eval_env or run.eval_env_args or run.train_wrappers:
                _check_evaluation(pool, run, say)
    except EnvFault as fault:
        raise RunError(f"{source.name} is not fit to train on. {fault}") from fault
    say(f"OK: {source.name} is fit to train on.")


def _describe(pool: VectorEnv, critic_keys: Sequence[str], say: Say) -> None:
    info = pool.info
    hidden = paths_under(info.observation_space, critic_keys, "critic_keys") if critic_keys else frozenset()
    for path, leaf in leaves(info.observation_space):
        say(f"  {path_name('observation', path)}: {leaf}{', for the critic alone' if path in hidden else ''}")
    for name in info.left_out:
        say(f"  {name} is text, and is left out")
    say(f"  {pool.action_layout}")
    for line in pool.describe():
        say(f"  {line}")
    if info.family:
        say(f"  It gets the presets of the {info.family} family.")
    warnings = [] if critic_keys else cautions.about_privileged_keys(info)
    if info.missing_adapter:
        warnings.append(cautions.about_missing_adapter(info.missing_adapter))
    if pool.source.action_mask:
        say(f"  masked by {pool.mask_convention() or 'what a reset will show'}")
    elif pool.action_layout.choices and (convention := pool.mask_convention()):
        warnings.append(cautions.about_unused_mask(convention))
    for warning in warnings:
        say(f"  Warning: {warning}")


def _list_names(pool: VectorEnv, info_keys: list[str], say: Say) -> None:
    if info_keys:
        say(f"  For --log-info, its info has: {', '.join(info_keys[:_LISTED_NAMES])}")
    for key, (total, count) in pool.info_sums.items():
        if count:
            say(f"  info_{key} has a mean of {total / count:.4g}")
        else:
            say(f"  Warning: no step's info had a number under '{key}'.{suggest(key, info_keys)}")
    if methods := pool.own_methods():
        say(f"  A curriculum can call: {', '.join(methods[:_LISTED_NAMES])}")


def _check_evaluation(pool: VectorEnv, run: RunConfig, say: Say) -> None:
    with open_envs(evaluation_source(pool.source, run), 1) as evaluated:
        ours, theirs = (spaces_of(each.observation_layout, each.action_layout) for each in (pool, evaluated))
        if ours != theirs:
            raise RunError(
                f"Training has {ours}, but evaluation has {theirs}. Give both the same "
                "spaces; a wrapper that changes them belongs in --wrapper."
            )
        evaluated.reset_all()
    say("  The evaluation's environment has the same spaces.")


def _compare_with_plain_python(pool: VectorEnv, generator: np.random.Generator, steps: int, say: Say) -> None:
    from reverie.envs.compiled.comparing import first_difference  # only now, as it imports numba

    with open_envs(dataclasses.replace(pool.source, logged_keys=()), 1) as fresh:
        difference = first_difference(cast(Any, fresh), generator, steps)
    if difference:
        raise RunError(f"{pool.source.name} does not do the same compiled as in plain Python. {difference}.")
    say(f"  {steps:,} compiled steps match those of plain Python.")


def _compare_with_a_copy(pool: VectorEnv, seed: int, generator: np.random.Generator, say: Say) -> None:
    try:
        twin = (open_envs if pool.info.is_compilable else EnvPool)(pool.source, 1, seed=seed)
    except InputError as error:
        say(f"  Warning: a second copy cannot be made, so train with --num-envs 1 --eval-every 0. {error}")
        return
    with twin:
        twin.reset_all()
        names = [] if pool.source.family else differing([*pool.constants(), *twin.constants()])
        repeats = _resumes_exactly(pool, twin, generator)
    if names:
        say(f"  Warning: {guesses.about_differences(names, is_compilable=pool.info.is_compilable)}")
    if repeats:
        say("  A restored copy behaves like the original, so a resumed run will be exact.")
    else:
        generator_name = "self.np_random, which reset(seed=...) seeds"
        if pool.info.is_compilable:
            generator_name = "the rng that start() and advance() are given"
        say(
            "  Warning: a restored copy does not behave like the original, so a resumed run will not be exact. "
            f"Draw all randomness from {generator_name}."
        )


def _resumes_exactly(pool: VectorEnv, twin: VectorEnv, generator: np.random.Generator) -> bool:
    if twin.restore(pool.get_state(), replay=True):
        return False
    for _ in range(_COMPARED_STEPS):
        actions = pool.action_layout.random(generator, 1, pool.observations.get(MASK))
        rewards = [each.step(actions).reward[0] for each in (pool, twin)]
        pool.reset_finished()
        twin.reset_finished()
        same = all(np.array_equal(array, twin.observations[key]) for key, array in pool.observations.items())
        if not same or rewards[0] != rewards[1]:
            return False
    return True


def replay_fault(env: str, run: RunConfig, path: Path, say: Say) -> None:
    """Replays the episode in a fault file. Raises `RunError` if the fault happens again."""
    saved = read_fault(path)
    source = training_source(env, dataclasses.replace(run, env_args=saved.env_args | run.env_args))
    refusal = InputError(f"Commands are never replayed on hardware. The episode's actions can be read in {path}.")
    if saved.is_of_hardware or run.hardware:
        raise refusal
    # In a worker, because the fault may be a crash of the whole process.
    with EnvPool(source, 1, workers=1, step_timeout=saved.step_timeout) as pool:
        if pool.is_hardware:
            raise refusal
        if len(saved.actions) and saved.actions.shape[1:] != (pool.action_layout.size,):
            raise InputError(f"The actions in {path} do not fit {source.name}. Name the environment of that run.")
        say(f"Replaying {len(saved.actions):,} steps from seed {saved.seed}. The fault was: {saved.cause}")

        def make_calls(length: int) -> None:
            for call in (call for when, call in saved.calls if when == length):
                pool.call(call)

        try:
            if saved.calls:  # a method may need an episode to act on
                pool.reset(0, saved.seed)
            make_calls(-1)
            pool.reset(0, saved.seed)
            for length, action in enumerate(saved.actions):
                make_calls(length)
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
        say(
            "The fault did not happen again: it is fixed, or it depends on more than the seed and actions, such as "
            "state that earlier episodes left behind. A replay starts from a new environment."
        )

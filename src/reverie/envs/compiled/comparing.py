"""Compares a compiled environment's steps with the same steps in plain Python."""

from typing import Any

import numpy as np

from reverie.core.masks import MASK
from reverie.envs.checked import CheckedEnv, Misbehaviour
from reverie.envs.compiled.pool import CompiledPool
from reverie.envs.compiled.rows import kind_of
from reverie.envs.snapshot import layers_of

_TOLERANCE = 1e-4  # NumPy does in float32 some of what numba does in float64


def first_difference(pool: CompiledPool, generator: np.random.Generator, steps: int) -> str:
    """Takes random steps of a pool of one row, and says where the two first differ, or nothing.

    The pool must be new. Its plain object stays as the constructor made it, with whatever shares its arrays. After each
    step that is given the compiled numbers, in place, so that rounding does not add up.
    """
    plain = pool.first_object()
    out = pool.observation_layout.zeros()
    length = 0
    try:
        for _ in range(steps):
            if not length:
                _align(layers_of(plain.env)[-1], pool.attributes(0))
                pool.reset_all()
                seed = pool.episode(0).seed
                plain.reset(seed, out)
                if difference := _differing(pool, plain, out, {}):
                    return f"After start() with seed {seed}, {difference}"
            _align(layers_of(plain.env)[-1], pool.attributes(0))
            length += 1
            action = pool.action_layout.random(generator, 1, pool.observations.get(MASK))
            step = pool.step(action)
            with pool.watchdog.watching(0, "step()"):
                reward, terminated, truncated, _ = plain.step(action[0], out)
            results = {
                "the reward": (step.reward[0], reward),
                "terminated": (step.terminated[0], terminated),
                "truncated": (step.truncated[0], truncated),
            }
            if difference := _differing(pool, plain, out, results):
                return f"After step {length} of the episode with seed {seed}, {difference}"
            length *= not pool.finished
    except Misbehaviour as error:
        return f"At step {length} of the episode with seed {seed}, only in plain Python, {error}"
    return ""


def _align(env: Any, compiled: dict[str, Any]) -> None:
    for name, value in compiled.items():
        own = getattr(env, name, None)
        if own is None or np.array_equal(own, value):
            continue
        if not isinstance(own, np.ndarray):
            vars(env)[name] = value
        elif own.flags.writeable and own.shape == np.shape(value):
            own[...] = value


def _differing(pool: CompiledPool, plain: CheckedEnv, out: Any, results: dict[str, tuple[Any, Any]]) -> str:
    if pool.is_stale():
        return "plain Python has changed an array that compiled code takes for a constant. Assign a copy() of it"
    env = layers_of(plain.env)[-1]
    state = {name: (value, getattr(env, name, None)) for name, value in pool.attributes(0).items()}
    pairs = {f"self.{name}": pair for name, pair in state.items() if kind_of(pair[1])} | results
    pairs |= {f"the observation's {key}": (pool.observations[key][0], out[key]) for key in out}
    for name, pair in pairs.items():
        compiled, expected = (np.asarray(each, np.float64) for each in pair)
        is_close = compiled.shape == expected.shape and np.allclose(
            compiled, expected, _TOLERANCE, _TOLERANCE, equal_nan=True
        )
        if not is_close:
            return f"{name} is {pair[0]!s:.80} compiled, but {pair[1]!s:.80} in plain Python"
    return ""

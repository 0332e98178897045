"""The class that users write a compiled environment from, and how it runs in plain Python. It needs no numba."""

import numbers
from typing import Any

import gymnasium as gym
import numpy as np

from reverie.core.errors import InputError
from reverie.envs.compiled.rng import ALL_BITS, Rng, mix

SUCCESS_NAMES = ("success", "is_success")
OWN_NAMES = frozenset({"_rng_state", "_episode_steps", "_np_random", "_np_random_seed"})
WRONG_RESULT = "advance() must return (reward, terminated)"


class CompiledEnv(gym.Env[Any, Any]):
    """One environment, written as `start`, `advance` and `observe`, which training compiles with numba.

    The numbers and fixed-shape arrays on `self` are its state. It is also an ordinary Gymnasium environment, whose
    `reset` and `step` call the same methods in plain Python. A subclass need not call `super().__init__`.

    An attribute or a property called `success` is reported in each step's info, as are those that `info_keys` names.
    A method `action_masks()` may return the flags of the allowed actions.
    """

    max_episode_steps: int | None = None
    info_keys: tuple[str, ...] = ()
    _rng_state: int | None = None
    _episode_steps = 0

    def start(self, rng: Any) -> None:
        """Sets the state for a new episode."""
        raise NotImplementedError(f"{type(self).__name__} needs a method start(self, rng)")

    def advance(self, action: Any, rng: Any) -> tuple[float, bool]:
        """Takes one step, and returns the reward and whether the episode has terminated.

        The action is an int for `Discrete`, and otherwise an array of float64 or int64, in the space's own units.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method advance(self, action, rng)")

    def observe(self, out: Any) -> Any:
        """Writes the observation into `out`: zeros of the space's shape and dtype, or a dict of such arrays."""
        raise NotImplementedError(f"{type(self).__name__} needs a method observe(self, out)")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode in plain Python. The same seed gives the same episode as in compiled code."""
        super().reset(seed=seed)
        if seed is not None:
            self._rng_state = mix(seed & ALL_BITS)
        rng = Rng(int(self.np_random.integers(2**63)) if self._rng_state is None else self._rng_state)
        self._episode_steps = 0
        self.start(rng)
        self._rng_state = rng.state
        return _observation(self), {}

    def step(self, action: Any) -> tuple[Any, Any, Any, bool, dict[str, Any]]:
        """Takes a step in plain Python."""
        if self._rng_state is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        rng = Rng(self._rng_state)
        result = self.advance(_as_given_to_advance(action, self.action_space), rng)
        self._rng_state = rng.state
        self._episode_steps += 1
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"{WRONG_RESULT}, but returned {result!r:.60}")
        reward, terminated = (each.item() if isinstance(each, np.ndarray | np.generic) else each for each in result)
        terminated = bool(terminated) if terminated in (0, 1) else terminated
        info = {name: _reported(getattr(self, name)) for name in reported_names(self)}
        is_over = self.max_episode_steps is not None and self._episode_steps >= self.max_episode_steps
        return _observation(self), reward, terminated, bool(is_over), info


def reported_names(env: CompiledEnv) -> tuple[str, ...]:
    """The attributes, properties and methods whose values make up its info."""
    implied = [name for name in SUCCESS_NAMES if name in vars(env) or hasattr(type(env), name)]
    return (*env.info_keys, *(name for name in implied if name not in env.info_keys))


def require_complete(env: CompiledEnv) -> None:
    """Refuses one that lacks a method, or whose declarations are of the wrong kind."""
    name = type(env).__name__
    for method, parameters in (("start", "rng"), ("advance", "action, rng"), ("observe", "out")):
        if getattr(type(env), method) is getattr(CompiledEnv, method):
            raise InputError(f"{name} is a CompiledEnv, so it needs a method {method}(self, {parameters}).")
    limit = env.max_episode_steps
    if limit is not None and not (isinstance(limit, numbers.Real) and 1 <= float(limit) < 2**62 and limit % 1 == 0):
        raise InputError(f"{name}.max_episode_steps must be a positive whole number or None, but is {limit!r}.")
    keys: Any = env.info_keys
    if not (isinstance(keys, tuple | list) and all(isinstance(key, str) and key.isidentifier() for key in keys)):
        raise InputError(f"{name}.info_keys must be a tuple of attributes' names, as in ('cost',), not {keys!r:.40}.")


def _reported(value: Any) -> Any:
    value = value() if callable(value) else value
    return value.copy() if isinstance(value, np.ndarray) else value


def _as_given_to_advance(action: Any, space: Any) -> Any:
    """Floats are widened, because NumPy would otherwise do all that follows in float32, and numba would not."""
    if isinstance(space, gym.spaces.Discrete):
        return int(action)
    if isinstance(space, gym.spaces.Dict):
        return {key: _as_given_to_advance(action[key], part) for key, part in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_as_given_to_advance, action, space.spaces))
    array = np.array(action, np.float64 if space.dtype.kind == "f" else np.int64).reshape(space.shape)
    return array if space.shape else array.item()


def _observation(env: CompiledEnv) -> Any:
    out = _zeros(env.observation_space)
    returned = env.observe(out)
    return _finished(out if returned is None else returned, env.observation_space)


def _zeros(space: Any) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _zeros(part) for key, part in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return [_zeros(part) for part in space.spaces]
    return np.zeros(space.shape or 1, space.dtype)


def _finished(out: Any, space: Any) -> Any:
    if isinstance(space, gym.spaces.Dict):
        if unknown := out.keys() - space.spaces.keys():
            raise KeyError(f"observe() wrote {sorted(unknown)}, which the observation space lacks")
        return {key: _finished(out[key], part) for key, part in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_finished, out, space.spaces))
    array = np.array(out, space.dtype).reshape(space.shape)
    return array[()] if isinstance(space, gym.spaces.Discrete) else array

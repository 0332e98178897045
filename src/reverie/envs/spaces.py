"""Turns Gymnasium's spaces into the plain ones of `core`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from reverie.core.errors import InputError
from reverie.core.spaces import Group, Key, Leaf, Path, Space, path_name
from reverie.envs.statistics import statistics_keepers


@dataclass(frozen=True)
class EnvInfo:
    """What is known of an environment before its first step."""

    observation_space: Space
    action_space: Space
    left_out: list[str]  # names of the text parts of the observation
    time_limit: int | None
    statistics_keepers: dict[str, str]  # wrappers with running statistics, and what each rescales


def describe_env(env: Any) -> EnvInfo:
    """Reads an environment's spaces and time limit, and refuses a space that is not supported."""
    left_out: list[str] = []
    return EnvInfo(
        _convert(getattr(env, "observation_space", None), "observation", (), left_out),
        _convert(getattr(env, "action_space", None), "action", (), left_out),
        left_out,
        getattr(getattr(env, "spec", None), "max_episode_steps", None),
        statistics_keepers(env),
    )


def _convert(space: Any, root: str, path: Path, left_out: list[str]) -> Space:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        if isinstance(space, spaces.Dict):
            items = sorted(space.spaces.items(), key=lambda item: str(item[0]))
        else:
            items = list(enumerate(space.spaces))  # type: ignore[arg-type]
        parts: dict[Key, Space] = {}
        for key, part in items:
            if not isinstance(key, str | int):
                raise InputError(f"{path_name(root, path)} has the key {key!r}. Use strings as keys.")
            if root == "observation" and _is_text(part):
                left_out.append(path_name(root, (*path, key)))
            else:
                parts[key] = _convert(part, root, (*path, key), left_out)
        return Group("Dict" if isinstance(space, spaces.Dict) else "Tuple", parts)
    if isinstance(space, spaces.Box):
        return _leaf("Box", space, space.low, space.high)
    if isinstance(space, spaces.Discrete):
        return _leaf("Discrete", space, space.start, int(space.start) + int(space.n) - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return _leaf("MultiDiscrete", space, space.start, space.start + (space.nvec - 1))
    if isinstance(space, spaces.MultiBinary):
        return _leaf("MultiBinary", space, 0, 1)
    if space is None:
        raise InputError(f"The environment has no {root}_space. Set one in its constructor.")
    raise InputError(
        f"Unsupported space: {path_name(root, path)} is a {type(space).__name__}. Wrap the environment so "
        "that it uses Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
    )


def _is_text(space: Any) -> bool:
    dtype = getattr(space, "dtype", None)
    return isinstance(space, spaces.Text) or (dtype is not None and np.dtype(dtype).kind == "U")


def _leaf(kind: Any, space: Any, low: Any, high: Any) -> Leaf:
    shape = tuple(int(side) for side in space.shape)
    dtype = np.dtype(space.dtype)
    return Leaf(kind, shape, dtype, *(np.broadcast_to(np.asarray(end, dtype), shape) for end in (low, high)))

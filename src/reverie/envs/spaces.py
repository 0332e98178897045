"""Turns Gymnasium's spaces into the plain ones of `core`."""

import dataclasses
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout
from reverie.core.pairing import Pairing
from reverie.core.spaces import Group, Key, Leaf, Path, Space, path_name
from reverie.envs.compiled.base import CompiledEnv, require_complete
from reverie.envs.families.known import family_within, is_marked
from reverie.envs.snapshot import attribute_of, layers_of
from reverie.envs.statistics import statistics_keepers

MAX_BATCH = 65_536


@dataclass(frozen=True)
class EnvInfo:
    """What is known of an environment before its first step."""

    observation_space: Space  # of one environment, also in a batch
    action_space: Space
    left_out: list[str]  # names of the text parts of the observation
    time_limit: int | None
    statistics_keepers: dict[str, str]  # wrappers with running statistics, and what each rescales
    family: str  # whose presets suit it, if any's do
    missing_adapter: str  # the family whose adapter it was made without
    count: int  # how many environments a batch has; 0 for a single one
    device: str  # where a batch keeps its tensors, if it says
    is_hardware: bool  # by its own word
    is_compilable: bool = False  # it is a `CompiledEnv`, however it runs

    def layouts(self, action_mask: bool, pairing: Pairing | None = None) -> tuple[ObservationLayout, ActionLayout]:
        """How agents see its observations and actions. With a `pairing`, the parts come in that policy's order."""
        actions = ActionLayout(self.action_space)
        masked = actions if action_mask else None
        order = pairing.order(ObservationLayout(self.observation_space, masked)) if pairing else ()
        return ObservationLayout(self.observation_space, masked, order), actions


def is_batched(env: Any) -> bool:
    """Whether it is many environments. Isaac Lab's are a `gym.Env`, and mjlab's are no Gymnasium class at all."""
    if isinstance(env, VectorEnv) or attribute_of(env, "is_vector_env") is True:
        return True
    has_count = attribute_of(env, "num_envs") is not None
    return has_count and any(attribute_of(env, name) is not None for name in ("single_action_space", "step_wait"))


def describe_env(env: Any) -> EnvInfo:
    """Reads an environment's spaces and time limit, and refuses a space that is not supported."""
    count = _count_of(env) if is_batched(env) else 0
    names = [f"{'single_' if count else ''}{root}_space" for root in ("observation", "action")]
    observations, actions = (attribute_of(env, name) for name in names)
    if count and (observations is None or actions is None):
        raise InputError(
            f"This {type(env).__name__} is a batch, but has no {' and '.join(names)}. Use a Gymnasium vector "
            "environment, or give a function that makes one environment and set num_envs."
        )
    if is_compilable := not count and isinstance(layers_of(env)[-1], CompiledEnv):
        require_complete(layers_of(env)[-1])
    family, is_adapted = family_within(env)
    # A user's own wrapper that changes the observations makes it another task, which the family's presets may not suit.
    is_as_made = is_marked(env) or getattr(layers_of(env)[-1], names[0], None) == observations
    left_out: list[str] = []
    return EnvInfo(
        observation_space=_convert(observations, "observation", (), left_out),
        action_space=_convert(actions, "action", (), left_out),
        left_out=left_out,
        time_limit=_time_limit(env, count) or (family.time_limit if family and is_adapted else None),
        statistics_keepers=statistics_keepers(env),
        family=family.name if family and is_adapted and is_as_made else "",
        missing_adapter=family.name if family and not (is_adapted or count) else "",
        count=count,
        device=str(attribute_of(env, "device") or "") if count else "",
        is_hardware=declares_hardware(env),
        is_compilable=is_compilable,
    )


def declares_hardware(env: Any) -> bool:
    """Whether its metadata, or that of a wrapper, says that it is a real machine."""
    tables = (getattr(layer, "metadata", None) for layer in layers_of(env))
    return any(isinstance(table, Mapping) and table.get("hardware") for table in tables)


def _count_of(env: Any) -> int:
    count = attribute_of(env, "num_envs")
    if not (isinstance(count, numbers.Integral) and 1 <= int(count) <= MAX_BATCH):
        raise InputError(f"A batched environment's num_envs must be from 1 to {MAX_BATCH:,}, but is {count!r}.")
    return int(count)


def _time_limit(env: Any, count: int) -> int | None:
    limits = [getattr(getattr(env, "spec", None), "max_episode_steps", None)]
    if isinstance(innermost := layers_of(env)[-1], CompiledEnv):
        return min((int(limit) for limit in (*limits, innermost.max_episode_steps) if limit), default=None)
    if count:
        limits += [attribute_of(env, name) for name in ("max_episode_steps", "max_episode_length")]
    return next((int(limit) for limit in limits if isinstance(limit, numbers.Integral)), None)


def _as_gymnasium(space: Any) -> Any:
    """mjlab's spaces are dataclasses with the names and the fields of Gymnasium's."""
    if not dataclasses.is_dataclass(space) or isinstance(space, spaces.Space):
        return space
    fields = vars(space)
    if type(space).__name__ == "Dict":
        return spaces.Dict([(key, _as_gymnasium(part)) for key, part in fields["spaces"].items()])
    if type(space).__name__ == "Box":
        low, high = (np.broadcast_to(np.float32(fields[end]), fields["shape"]) for end in ("low", "high"))
        return spaces.Box(low, high, fields["shape"], fields["dtype"])
    return space


def _convert(space: Any, root: str, path: Path, left_out: list[str]) -> Space:
    space = _as_gymnasium(space)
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
        if isinstance(space, spaces.Tuple):
            return Group("Tuple", parts)
        order = tuple(space.spaces)
        return Group("Dict", parts, order if root == "action" and order != tuple(parts) else ())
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

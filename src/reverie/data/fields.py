"""Finds an episode's fields in the nested groups that Minari and robomimic both store."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from reverie.core.demonstration import Demonstration
from reverie.core.spaces import Group, Key, Space
from reverie.core.spaces import Path as FieldPath
from reverie.data.fit import Fitter, read_field, require_rows

Reader = Callable[[Fitter], Demonstration]  # reads one episode


def episode_labels(group: Any) -> list[str]:
    """The names of the episodes in an HDF5 group, in the order of their numbers."""
    labels = [label for label in group if re.fullmatch(r"(episode|demo)_\d+", label)]
    return sorted(labels, key=lambda label: int(label.rpartition("_")[2]))


def stored_name(group: Group, key: Key) -> str:
    """Minari's name for a Tuple's part, or a Dict's key with what HDF5 would take for a path escaped."""
    if group.kind == "Tuple":
        return f"_index_{key}"
    name = str(key).replace("%", "%25").replace("/", "%2F")
    return {"": "%", ".": "%2E"}.get(name, name)


def find_array(node: Any, space: Space, path: FieldPath) -> Any:
    """The array at `path` below a group, or None if it is missing."""
    for key in path:
        assert isinstance(space, Group)
        if isinstance(node, tuple | list):
            node = node[key] if isinstance(key, int) and key < len(node) else None
        elif hasattr(node, "keys"):
            node = next((node[name] for name in (stored_name(space, key), str(key)) if name and name in node), None)
        else:
            node = None
        space = space.parts[key]
    return node


def steps_to_first_end(ends: np.ndarray) -> int:
    """How many steps there are up to the first one that ends the episode."""
    return int(np.argmax(ends)) + 1 if ends.any() else len(ends)


def read_steps(group: Any, fitter: Fitter, flags: tuple[str, ...]) -> tuple[Any, np.ndarray, list[np.ndarray]]:
    """The actions, the rewards and the named flags, all of one length."""
    rewards = read_field(group.get("rewards"), "rewards", ())
    columns = [read_field(group.get(name), name, ()) != 0 for name in flags]
    for name, column in zip(flags, columns, strict=True):
        require_rows(column, name, len(rewards), f"there are {len(rewards)} rewards")
    actions = fitter.read_actions(
        functools.partial(find_array, group.get("actions"), fitter.actions.space), len(rewards)
    )
    return actions, rewards, columns

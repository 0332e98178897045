"""Reads robomimic's HDF5 files."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from reverie.core.demonstration import Demonstration
from reverie.core.spaces import Leaf, Space
from reverie.core.spaces import Path as FieldPath
from reverie.data.fields import Reader, episode_labels, find_array, read_steps, steps_to_first_end
from reverie.data.fit import Episode, Fitter, Misfit, require_rows


def recognises(file: Any) -> bool:
    """Whether an open HDF5 file is laid out as robomimic's are."""
    return "data" in file


def episodes_in_file(file: Any) -> Iterator[tuple[str, Reader]]:
    """The label and the reader of each episode in an open HDF5 file."""
    for label in episode_labels(file["data"]):
        yield label, functools.partial(_read_episode, file["data"][label])


def _read_episode(group: Any, fitter: Fitter) -> Demonstration:
    """`dones` may mean success or the end of the recording: it counts as termination where it is rewarded."""
    actions, rewards, flags = read_steps(group, fitter, ("dones",) if "dones" in group else ())
    dones = flags[0] if flags else np.zeros(len(rewards), bool)
    steps = steps_to_first_end(dones)
    terminated = bool(steps and dones[steps - 1] and rewards[steps - 1] > 0)

    def read(root: str) -> dict[FieldPath, np.ndarray]:
        found = fitter.read_observations(
            functools.partial(_find_named, group.get(root), fitter.observations.space), root
        )
        for rows in found.values():
            require_rows(rows, root, len(rewards), f"there are {len(rewards)} rewards")
        return found

    before = read("obs")
    # Without the last observation, the last step is of use only if nothing follows it.
    after = read("next_obs") if "next_obs" in group else before
    if after is before and steps == len(rewards) and not terminated:
        steps -= 1
    observations = {path: np.concatenate([rows, after[path][-1:]]) for path, rows in before.items()}
    return fitter.convert(Episode(observations, actions, rewards, terminated), steps)


def _find_named(node: Any, space: Space, path: FieldPath, leaf: Leaf) -> Any:
    """robomimic names every observation, so one without a name is the only key that can be it."""
    if path or not hasattr(node, "keys"):
        return find_array(node, space, path)
    fitting = [
        key for key in node if len(node) == 1 or sorted(getattr(node[key], "shape", ())[1:]) == sorted(leaf.shape)
    ]
    if len(fitting) != 1:
        raise Misfit(f"of the keys {list(node)} in obs, exactly one must have the environment's shape {leaf.shape}")
    return node[fitting[0]]

"""Finds out a dataset's spaces and size, where there is no environment to ask."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from reverie.core.actions import MAX_BOX_CHOICES
from reverie.core.errors import import_extra
from reverie.core.masks import MASK
from reverie.core.spaces import Group
from reverie.data import arrays, minari
from reverie.data.images import MOST_CHANNELS, frames_of
from reverie.data.keys import MARKS, ROOTS, Keys, column_called, columns_under, dotted, listed, missing, root_of
from reverie.data.read import IN_MEMORY, InMemory, visit_episodes
from reverie.data.split import visit_each
from reverie.data.stored import (
    Misfit,
    Name,
    NoStep,
    Pictures,
    StoredEpisode,
    read_numbers,
    require_finite,
    require_steps,
)

LARGEST_KEPT_SIDE = 128
USUAL_SIDE = 84
_CONSTANT_ROOM = 1e-3  # for an action that never changes, as a range must not be empty

Columns = dict[tuple[str, ...], list[Name]]  # the path of each leaf, and the columns that are joined in it


class Survey(NamedTuple):
    """Gymnasium spaces that fit a dataset, and its size."""

    observation_space: Any
    action_space: Any
    steps: int
    episodes: int
    has_masks: bool  # in its infos
    has_rewards: bool  # a column of them
    unordered_actions: dict[str, str]  # the column of each part, if the format has lost their order


def survey(sources: Sequence[str], keys: Mapping[str, Any], in_memory: InMemory, image_size: int | None) -> Survey:
    """The action's space is from every episode, and the observation's from the first."""
    surveyor = _Surveyor(keys, image_size)
    for source in sources:
        visit_episodes(source, keys, in_memory, surveyor.add)
    observation_space, action_space = _declared_spaces(sources[0])
    knows_order = bool(keys_for("action", keys)) or _keeps_order(sources[0])
    if observation_space is None or image_size or keys_for("observation", keys):
        observation_space = _nested(surveyor.observed)
    if action_space is None or keys_for("action", keys):
        parts = {path: _action_leaf(np.concatenate(ends), is_alone=not path) for path, ends in surveyor.ends.items()}
        action_space = _in_order(_nested(parts), list(parts)) if knows_order else _nested(parts)
    unordered = {dotted("action", *path): dotted(*names[0]) for path, names in surveyor.actions.items()}
    sizes, columns = (surveyor.steps, surveyor.episodes), (surveyor.has_masks, surveyor.has_rewards)
    return Survey(observation_space, action_space, *sizes, *columns, {} if knows_order else unordered)


def declares_actions(sources: Sequence[str], keys: Mapping[str, Any]) -> bool:
    """Whether the action space that `survey` finds is an environment's, and not only the range of the data."""
    return _declared_spaces(sources[0])[1] is not None and not keys_for("action", keys)


class _Surveyor:
    def __init__(self, keys: Mapping[str, Any], image_size: int | None) -> None:
        self.observed: dict[tuple[str, ...], Any] = {}
        self.ends: dict[tuple[str, ...], list[np.ndarray]] = {}  # each episode's lowest and highest action
        self.steps = 0
        self.episodes = 0
        self.has_masks = False
        self.has_rewards = False
        self.actions: Columns = {}
        self._keys = keys
        self._marks = Keys({ours: keys[ours] for ours in keys if ours in MARKS}, Group("Dict", {}), Group("Dict", {}))
        self._image_size = image_size

    def add(self, stored: StoredEpisode) -> None:
        observed, actions = (columns_for(role, stored, self._keys) for role in ("observation", "action"))
        for role, found in {"observation": observed, "action": actions}.items():
            if not found:
                raise missing(stored, role)
        self.has_masks |= any(
            f"{dotted(*name).replace('/', '.')}.".startswith(f"infos.{MASK}.") for name in stored.columns
        )
        self.has_rewards |= self._marks.outcome(stored, "reward") is not None
        self.actions = actions
        if not self.observed:
            for path, names in observed.items():
                if leaf := self._observation_leaf(stored, names):
                    self.observed[path] = leaf
        used = [name for names in observed.values() for name in names]
        visit_each(stored, self._marks, next(iter(actions.values()))[0], used, lambda each: self._count(each, actions))

    def _count(self, episode: StoredEpisode, actions: Columns) -> None:
        for path, names in actions.items():
            rows = _joined(episode, names)
            if not len(rows):
                raise NoStep
            ends = self.ends.setdefault(path, [])
            if ends and ends[0].shape[1:] != rows.shape[1:]:
                raise Misfit(f"its actions have shape {rows.shape[1:]}, but earlier ones have {ends[0].shape[1:]}")
            ends.append(np.stack([rows.min(0), rows.max(0)]))
        self.steps += len(rows)
        self.episodes += 1

    def _observation_leaf(self, episode: StoredEpisode, names: list[Name]) -> spaces.Box | None:
        """None for text."""
        column = episode.columns[names[0]]
        require_steps(column, dotted(*names[0]))
        if len(names) > 1:
            return spaces.Box(-np.inf, np.inf, _joined(episode, names).shape[1:])
        if (frame := next(frames_of(column), None)) is None:
            raise NoStep
        if frame.dtype.kind in "SU":
            return None
        require_finite(frame[None], dotted(*names[0]))
        if isinstance(column, Pictures) and column.is_depth:
            return spaces.Box(0, np.inf, _picture_shape(column.shape[1:], self._image_size))
        if frame.ndim < (2 if frame.dtype == np.uint8 else 3):
            return spaces.Box(-np.inf, np.inf, frame.shape)
        shape = _picture_shape(frame.shape, self._image_size)
        if frame.dtype == np.uint8:
            return spaces.Box(0, 255, shape, np.uint8)
        brightest = next((top for top in (1, 255) if frame.min() >= 0 and frame.max() <= top), None)
        return spaces.Box(0, brightest, shape) if brightest else spaces.Box(-np.inf, np.inf, shape)


def _picture_shape(shape: tuple[int, ...], side: int | None) -> tuple[int, ...]:
    if not side and max(shape) <= LARGEST_KEPT_SIDE:
        return shape
    sides = (side or USUAL_SIDE,) * 2
    return (*sides, *shape[2:]) if len(shape) == 2 or shape[-1] <= MOST_CHANNELS else (*shape[:-2], *sides)


def _action_leaf(ends: np.ndarray, *, is_alone: bool) -> spaces.Space:
    """Whole numbers are choices if they are few, or one is the whole action. All else has the data's range."""
    low, high = ends.min(0), ends.max(0)
    if ends.dtype.kind in "biu":
        first = np.minimum(low.astype(np.int64), 0)
        counts = high.astype(np.int64) - first + 1
        if counts.max() > MAX_BOX_CHOICES and (low.ndim or not is_alone):
            # Wide enough not to be taken for choices after all.
            lowest = np.minimum(low.astype(np.int64), first + np.maximum(counts - 1 - MAX_BOX_CHOICES, 0))
            return spaces.Box(np.asarray(lowest, ends.dtype), np.asarray(high), dtype=ends.dtype.type)
        return spaces.MultiDiscrete(counts, start=first) if low.ndim else spaces.Discrete(int(counts), start=int(first))
    room = np.where(low < high, 0, _CONSTANT_ROOM * np.maximum(np.abs(low), 1))
    return spaces.Box(np.asarray(low - room, np.float32), np.asarray(high + room, np.float32))


def _joined(episode: StoredEpisode, names: list[Name]) -> np.ndarray:
    columns = [episode.columns[name] for name in names]
    if len(names) == 1:
        return read_numbers(columns[0], dotted(*names[0]), columns[0].shape[1:])
    return np.concatenate(
        [read_numbers(each, dotted(*name), None) for each, name in zip(columns, names, strict=True)], 1
    )


def keys_for(role: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """The user's keys that are about the observation, or about the action."""
    is_action = role == "action"
    return {
        ours: theirs
        for ours, theirs in keys.items()
        if ours not in MARKS and (root_of(ours) in ROOTS["action"]) == is_action
    }


def columns_for(role: str, episode: StoredEpisode, keys: Mapping[str, Any]) -> Columns:
    """Those that the user's keys name for this role, or else all that lie under one of its usual names."""

    def path_of(first: str, *rest: str) -> tuple[str, ...]:
        """The columns observations.arm and action.arm are the parts arm. LeRobot's observation.state is a whole key."""
        if first in ROOTS[role]:
            return rest
        root = root_of(first)
        return (first[len(root) + 1 :] if root in ROOTS[role] and root != "observation" else first, *rest)

    found: Columns = {}
    for ours, theirs in keys_for(role, keys).items():
        names = [column_called(episode, each) for each in listed(theirs)]
        if None in names:
            stored = ", ".join([dotted(*name) for name in episode.columns if name[0] != "infos"][:30])
            raise Misfit(f"demo_keys gives {theirs} for {ours}, but the columns are {stored}")
        found[path_of(ours)] = [name for name in names if name]
    for root in ROOTS[role]:
        found = found or {path_of(*name): [name] for name in columns_under(episode, role) if root_of(name[0]) == root}
    return {(): found[()]} if () in found else found


def _nested(parts: Mapping[tuple[str, ...], Any]) -> Any:
    if () in parts:
        return parts[()]
    firsts = {path[0] for path in parts}
    return spaces.Dict(
        {key: _nested({path[1:]: part for path, part in parts.items() if path[0] == key}) for key in sorted(firsts)}
    )


def _in_order(space: Any, paths: Sequence[Sequence[str]]) -> Any:
    """With each Dict's keys in the order of these stored paths."""

    def under(key: str) -> list[Sequence[str]]:
        return [path[1:] for path in paths if path[0] == key]

    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_in_order(part, under(f"_index_{index}")) for index, part in enumerate(space))
    if not isinstance(space, spaces.Dict):
        return space
    return spaces.Dict([(key, _in_order(space[key], under(key))) for key in dict.fromkeys(path[0] for path in paths)])


def _keeps_order(source: str) -> bool:
    """HDF5 and Zarr sort their columns, and so did the recordings that do not store an order."""
    if metadata := _minari_metadata(source):
        return minari.ORDER_KEY in metadata or ("action_space" in metadata and minari.FORMAT_KEY not in metadata)
    return source == IN_MEMORY or bool(arrays.npz_files(Path(source)))


def _minari_metadata(source: str) -> dict[str, Any]:
    folder = None if source == IN_MEMORY else minari.data_folder(Path(source))
    return minari.read_metadata(folder) if folder else {}


def _declared_spaces(source: str) -> tuple[Any, Any]:
    """Only Minari stores them."""
    metadata = _minari_metadata(source)
    if not {"observation_space", "action_space"} <= metadata.keys():
        return None, None
    deserialise = import_extra("minari.serialization", "demos").deserialize_space
    actions, order = deserialise(metadata["action_space"]), metadata.get(minari.ORDER_KEY)
    return deserialise(metadata["observation_space"]), _in_order(actions, order) if order else actions

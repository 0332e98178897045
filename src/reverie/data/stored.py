"""An episode as any format stores it: named columns with a row for each step."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reverie.core.arrays import to_host
from reverie.core.limits import require_memory
from reverie.core.spaces import Group, Key

Name = tuple[str, ...]  # the groups that a column lies in, then its own name
_SLAB_NUMBERS = 2**22  # how much of an array is read at once


class Misfit(ValueError):
    """What is wrong with a column. The reader adds the file and the episode."""

    def __init__(self, problem: str, *, has_fix: bool = False) -> None:
        super().__init__(problem)
        self.has_fix = has_fix


class NoStep(Misfit):
    """An episode has no step whose outcome is known."""

    def __init__(self) -> None:
        super().__init__("it has no complete step")


@dataclass(frozen=True)
class Unreadable:
    """A column that is refused only if it is used. `problem` follows its name in the error."""

    problem: str
    shape: tuple[int, ...] = ()

    @classmethod
    def pickled(cls) -> "Unreadable":
        """One that only running the file's own code could read."""
        return cls(
            "holds pickled Python objects, which are never loaded. Save an array of numbers for each key, named as in "
            "observations.state"
        )


@dataclass(frozen=True)
class Pictures:
    """A column of compressed pictures. They are decoded one at a time, so that each can be resized at once."""

    shape: tuple[int, ...]  # rows first, like an array's
    decode: Callable[[], Iterator[np.ndarray]]
    is_depth: bool = False  # its values are distances, and not bytes of brightness


@dataclass(frozen=True)
class StoredEpisode:
    """A column is an array, an array on disk, `Pictures` or `Unreadable`."""

    columns: dict[Name, Any]
    has_last_observation: bool = False  # the format promises one more observation than there are actions
    is_flat: bool = False  # the format has no episodes of its own, so this may be several end to end
    is_cut_short: bool = False  # it is split from a longer one, at a place that nothing marks as an end
    has_sorted_masks: bool = False  # as in our own recordings, whose action space is sorted too
    fps: float | None = None
    labels: dict[Name, tuple[str, ...]] = field(default_factory=dict)  # the names of a column's dimensions


Episodes = Iterator[tuple[str, Callable[[], StoredEpisode]]]  # each one's label, and what opens it


def columns_of(node: Any, name: Name = ()) -> dict[Name, Any]:
    """Flattens nested dicts or HDF5 groups. A tuple holds the parts of a Tuple, and a list holds steps."""
    is_on_disk = hasattr(node, "read_direct")
    if getattr(node, "dtype", None) == np.dtype(object) and not is_on_disk:
        node = node.tolist()
    if isinstance(node, list) and node and all(isinstance(step, Mapping) for step in node):
        node = {key: [step[key] for step in node] for key in node[0] if all(key in step for step in node)}
    elif isinstance(node, tuple):
        node = {f"_index_{position}": part for position, part in enumerate(node)}
    if isinstance(node, Mapping):
        return {found: column for key in node for found, column in columns_of(node[key], (*name, str(key))).items()}
    try:
        return {name: node if is_on_disk else np.asarray(to_host(node))}
    except ValueError:
        return {name: Unreadable("has rows of several shapes")}


def flat_episodes(columns: dict[Name, Any], attributes: Mapping[str, Any]) -> StoredEpisode:
    """Columns that may hold episodes end to end. Diffusion Policy keeps them in the groups `data` and `meta`."""
    if ("meta", "episode_ends") in columns:
        columns = {name[1:] if name[0] in ("data", "meta") else name: each for name, each in columns.items()}
    rate = columns.get(("fps",), np.asarray(attributes.get("fps", ())))
    is_one_number = not isinstance(rate, Unreadable) and math.prod(rate.shape) == 1 and rate.dtype.kind in "iuf"
    return StoredEpisode(columns, is_flat=True, fps=float(np.ravel(rate[()])[0]) if is_one_number else None)


def numbered_episodes(group: Any, **facts: Any) -> Episodes:
    """The episodes in an HDF5 group. `facts` are fields of `StoredEpisode` that hold for them all."""

    def open_episode(label: str) -> StoredEpisode:
        return StoredEpisode(columns_of(group[label]), **facts)

    for label in in_natural_order(label for label in group if re.fullmatch(r"(episode|demo)_\d+", label)):
        yield label, functools.partial(open_episode, label)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorted so that demo_2 comes before demo_10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))


def stored_name(group: Group, key: Key) -> str:
    """Minari's name for a Tuple's part, or a Dict's key with what HDF5 would take for a path escaped."""
    if group.kind == "Tuple":
        return f"_index_{key}"
    name = str(key).replace("%", "%25").replace("/", "%2F")
    return {"": "%", ".": "%2E"}.get(name, name)


def read_numbers(column: Any, name: str, shape: tuple[int, ...] | None) -> np.ndarray:
    """The finite rows of a column, each of `shape`, or with None each flattened."""
    require_steps(column, name)
    if isinstance(column, Pictures) or (shape is not None and not is_same_shape(column.shape[1:], shape)):
        raise wrong_shape(name, column.shape[1:], shape or ())
    require_memory(f"The demonstrations' {name}", 8 * math.prod(column.shape), "Use shorter episodes.")
    rows = np.asarray(column[()])
    require_finite(rows, name)
    return rows.reshape(len(rows), *((math.prod(rows.shape[1:]),) if shape is None else shape))


def require_steps(column: Any, name: str) -> None:
    """Raises `Misfit` unless a column has rows."""
    if isinstance(column, Unreadable):
        raise Misfit(f"{name} {column.problem}")
    if not column.shape:
        raise Misfit(f"{name} is not an array with a row for each step")


def rows_at_once(column: Any) -> int:
    """How many rows of a column that may be large are read together."""
    return max(_SLAB_NUMBERS // max(math.prod(column.shape[1:]), 1), 1)


def require_finite(rows: np.ndarray, name: str, first_step: int = 0) -> None:
    """Raises `Misfit` unless these rows hold finite numbers."""
    if rows.dtype.kind not in "biuf":
        raise Misfit(f"{name} holds {rows.dtype}, not numbers")
    if rows.dtype.kind == "f" and not np.isfinite(rows).all():
        raise Misfit(f"{name} holds NaN or infinity at step {first_step + np.argwhere(~np.isfinite(rows))[0, 0]}")


def require_rows(rows: np.ndarray, name: str, count: int, why: str) -> None:
    """Raises `Misfit` unless there are `count` rows. `why` says where that count comes from."""
    if len(rows) != count:
        raise Misfit(f"{name} has {len(rows)} rows, but {why}")


def is_same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Axes of length one, as around a scalar or a grey image, carry no meaning."""
    return [side for side in first if side != 1] == [side for side in second if side != 1]


def wrong_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> Misfit:
    """The error for a column whose rows cannot be made to fit."""
    return Misfit(f"{name} has rows of shape {found}, but the environment's have shape {wanted}")

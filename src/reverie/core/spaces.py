"""Spaces as plain data, so that a policy can be rebuilt without its environment."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from reverie.core.errors import InputError, suggest

Key = str | int
Path = tuple[Key, ...]


@dataclass(frozen=True, eq=False)
class Leaf:
    """An array of one dtype. `low` and `high` are inclusive and have the array's shape."""

    kind: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary"]
    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def counts(self) -> list[int]:
        """How many values each element of an integer leaf can take."""
        return [int(high) - int(low) + 1 for low, high in zip(self.low.flat, self.high.flat, strict=True)]

    def __str__(self) -> str:
        if self.kind == "Discrete":
            return f"Discrete({self.counts[0]})"
        return f"{self.kind}{list(self.shape)}" + (f" {self.dtype}" if self.kind == "Box" else "")


@dataclass(frozen=True, eq=False)
class Group:
    """A Dict, with its keys sorted so that their order changes no network, or a Tuple."""

    kind: Literal["Dict", "Tuple"]
    parts: dict[Key, "Space"]
    declared_order: tuple[Key, ...] = ()  # of a Dict action's keys, where that is another. Flat lists follow it

    @property
    def own_keys(self) -> tuple[Key, ...]:
        """The keys in the order that the environment has them in."""
        return self.declared_order or tuple(self.parts)

    @property
    def is_whole_tuple(self) -> bool:
        """Whether this is a Tuple whose parts are at consecutive positions, with no text left out."""
        return self.kind == "Tuple" and list(self.parts) == list(range(len(self.parts)))


Space = Leaf | Group


def leaves(space: Space, path: Path = (), *, as_declared: bool = False) -> Iterator[tuple[Path, Leaf]]:
    """Each leaf of a space with its path: in the networks' order, or in the environment's."""
    if isinstance(space, Leaf):
        yield path, space
    else:
        for key in space.own_keys if as_declared else space.parts:
            yield from leaves(space.parts[key], (*path, key), as_declared=as_declared)


def map_leaves(space: Space, value_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """A value with the nesting of `space`. A Tuple that had text left out of it becomes a dict by position."""
    if isinstance(space, Leaf):
        return value_at(path)
    parts = {key: map_leaves(part, value_at, (*path, key)) for key, part in space.parts.items()}
    return tuple(parts.values()) if space.is_whole_tuple else parts


def path_name(root: str, path: Path) -> str:
    """A path as Python would index it, such as `observation['arm'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def paths_under(space: Space, keys: Iterable[str], setting: str) -> frozenset[Path]:
    """The leaves at or below these keys of an observation, in which dots join nested ones. Some must be left over."""
    below: dict[str, set[Path]] = {}
    for path, _ in leaves(space):
        for depth in range(len(path)):
            below.setdefault(".".join(map(str, path[: depth + 1])), set()).add(path)
    found: set[Path] = set()
    for key in keys:
        if key not in below:
            fix = suggest(key, below) if below else " Make the observation a Dict, or leave that out."
            raise InputError(f"{setting} names '{key}', but the observation has no such key.{fix}")
        found |= below[key]
    if len(found) == len(list(leaves(space))):
        raise InputError(f"{setting} names the whole observation. Leave out at least one key.")
    return frozenset(found)


def space_to_json(space: Space) -> dict[str, Any]:
    """A space as JSON values. A bound that is the same everywhere is stored as one number."""
    if isinstance(space, Group):
        parts = [[key, space_to_json(part)] for key, part in space.parts.items()]
        order = {"order": list(space.declared_order)} if space.declared_order else {}
        return {"kind": space.kind, "parts": parts} | order

    def bound(array: np.ndarray) -> Any:
        return array.flat[0].item() if array.size and (array == array.flat[0]).all() else array.tolist()

    return {
        "kind": space.kind,
        "shape": list(space.shape),
        "dtype": space.dtype.name,
        "low": bound(space.low),
        "high": bound(space.high),
    }


def space_from_json(data: dict[str, Any]) -> Space:
    """The space that `space_to_json` stored."""
    if "parts" in data:
        parts = {key: space_from_json(part) for key, part in data["parts"]}
        return Group(data["kind"], parts, tuple(data.get("order", ())))
    shape = tuple(data["shape"])
    dtype = np.dtype(data["dtype"])

    def bound(value: Any) -> np.ndarray:
        array = np.array(value, dtype)
        return np.broadcast_to(array, shape) if array.ndim == 0 else array.reshape(shape)

    return Leaf(data["kind"], shape, dtype, bound(data["low"]), bound(data["high"]))

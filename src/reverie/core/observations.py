"""Maps any observation to the one form that agents see.

That form is a flat dict: `vector` holds every non-image leaf side by side as float32 (discrete
values one-hot), and `image0`, `image1`... hold each image with its channels first. A run with masks
also has `action_mask`, which no network reads and no stack repeats.
"""

import copy
import functools
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reverie.core.actions import ActionLayout
from reverie.core.arrays import to_host
from reverie.core.errors import InputError
from reverie.core.masks import MASK, MaskLayout
from reverie.core.spaces import Group, Leaf, Path, Space, leaves, path_name

Observations = dict[str, np.ndarray]

VECTOR = "vector"
MAX_VECTOR_SIZE = 1_000_000
LARGEST_GRID = 400  # cells
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class BadObservation(ValueError):
    """An observation does not fit its space. `row` says where, in a batch."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(problem)
        self.row = row


@dataclass(frozen=True)
class VectorPart:
    """A leaf of the observation that lies in `span` of the vector."""

    path: Path
    leaf: Leaf
    span: slice
    one_hot_starts: np.ndarray | None  # where each element's block begins within the span


@dataclass(frozen=True)
class ImagePart:
    """A leaf of the observation that is an image, stored under `key` with its channels first."""

    path: Path
    leaf: Leaf
    key: str
    channels_last: bool
    shape: tuple[int, int, int]
    dtype: np.dtype
    bounds: tuple[float, float]

    @property
    def is_grid(self) -> bool:
        """Whether it is as small as a board of cells. A larger image is a picture."""
        return self.shape[1] * self.shape[2] <= LARGEST_GRID


class ObservationLayout:
    """Says where each part of an observation space goes in the flat dict, and copies it there."""

    def __init__(self, space: Space, masked: ActionLayout | None = None, order: Sequence[str] = ()) -> None:
        """With `masked`, observations come with a mask for those actions.

        `order` names the parts in the order in which networks read them, where that is not the space's.
        """
        self.space = space
        observed_mask = space.parts.get(MASK) if isinstance(space, Group) else None
        self.mask = None if masked is None else MaskLayout(masked, observed_mask)
        self.vectors: list[VectorPart] = []
        self.images: list[ImagePart] = []
        self.vector_size = 0
        self._names = _names_of(space)
        places = {name: place for place, name in enumerate(order)}
        for path, leaf in sorted(leaves(space), key=lambda item: places.get(self._names[item[0]], 0)):
            if self.mask and path[:1] == (MASK,):
                continue
            if image := _as_image(path, leaf, f"image{len(self.images)}"):
                self.images.append(image)
            elif leaf.size:
                self._add_vector(path, leaf)
        if not self.vectors and not self.images:
            raise InputError("The observation space holds no numbers. Give it a Box or a Discrete part.")
        self._list_arrays()
        self._short_shape = None
        self._whole_numbers = range(0)
        if isinstance(space, Leaf) and space.kind == "Discrete":
            self._whole_numbers = range(int(space.low), int(space.high) + 1)
        elif isinstance(space, Leaf) and space.kind == "Box" and len(space.shape) == 1 and space.size <= 128:
            self._short_shape = space.shape

    @property
    def order(self) -> list[str]:
        """The names of the vector's parts, and then of the images."""
        parts: list[VectorPart | ImagePart] = [*self.vectors, *self.images]
        return [self._names[part.path] for part in parts]

    def _list_arrays(self) -> None:
        self.seen: dict[str, tuple[tuple[int, ...], np.dtype]] = {}  # the arrays that networks read
        if self.vectors:
            self.seen[VECTOR] = ((self.vector_size,), np.dtype(np.float32))
        self.seen |= {image.key: (image.shape, image.dtype) for image in self.images}
        self.arrays = self.seen | ({MASK: ((self.mask.size,), np.dtype(bool))} if self.mask else {})

    def without(self, paths: Collection[Path]) -> "ObservationLayout":
        """For a network that reads only the other parts. Its vector closes up, and its images keep their keys."""
        narrower = copy.copy(self)
        narrower.images = [image for image in self.images if image.path not in paths]
        narrower.vectors = []
        narrower.vector_size = 0
        for part in self.vectors:
            if part.path not in paths:
                narrower._add_vector(part.path, part.leaf)
        narrower._list_arrays()
        return narrower

    def _add_vector(self, path: Path, leaf: Leaf) -> None:
        counts = leaf.counts if leaf.kind in ("Discrete", "MultiDiscrete") else None
        start = self.vector_size
        self.vector_size += sum(counts) if counts else leaf.size
        if self.vector_size > MAX_VECTOR_SIZE:
            raise InputError(
                f"{path_name('observation', path)} ({leaf}) brings the network's input to "
                f"{self.vector_size:,} numbers; the limit is {MAX_VECTOR_SIZE:,}. Describe it with fewer."
            )
        starts = np.cumsum([0, *counts[:-1]]) if counts else None
        self.vectors.append(VectorPart(path, leaf, slice(start, self.vector_size), starts))

    def zeros(self, *leading: int, stack: int = 1) -> Observations:
        """Allocates zeroed observations. `stack` frames lie side by side on an observation's first axis."""
        return {
            key: np.zeros((*leading, (1 if key == MASK else stack) * shape[0], *shape[1:]), dtype)
            for key, (shape, dtype) in self.arrays.items()
        }

    @property
    def parts(self) -> list[VectorPart | ImagePart]:
        """All that networks read."""
        return [*self.vectors, *self.images]

    @property
    def nbytes(self) -> int:
        """The size of one observation in bytes."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.arrays.values())

    def write(self, observation: Any, out: Observations) -> None:
        """Checks one raw observation and copies it into `out`."""
        # The commonest cases skip NumPy's reductions, which cost a microsecond each.
        if (
            type(observation) is np.ndarray
            and observation.shape == self._short_shape
            and observation.dtype.kind == "f"
            and math.hypot(*observation.tolist()) <= _FLOAT32_MAX
        ):
            out[VECTOR][...] = observation
        elif type(observation) in (int, np.int64) and int(observation) in self._whole_numbers:
            out[VECTOR].fill(0)
            out[VECTOR][observation - self._whole_numbers.start] = 1
        else:
            self.write_any(observation, out)

    def write_any(
        self, observation: Any, out: Observations, leading: tuple[int, ...] = (), optional: Collection[Path] = ()
    ) -> None:
        """Like `write`, also for a batch, whose arrays have a `leading` axis. `optional` parts may be missing."""
        absent = [path for path in optional if not _has_part(observation, path)]
        for part in (part for part in self.vectors if part.path not in absent):
            value = checked_leaf(observation, part.path, part.leaf, leading).reshape(*leading, -1)
            target = out[VECTOR][..., part.span]
            if part.one_hot_starts is None:
                target[...] = value
            else:
                target[...] = 0
                np.put_along_axis(target, part.one_hot_starts + _positions(value, part), 1, axis=-1)
        for image in (image for image in self.images if image.path not in absent):
            value = checked_leaf(observation, image.path, image.leaf, leading)
            if image.dtype == np.uint8 and value.dtype not in (np.uint8, np.bool_):
                _require_bytes(value, image)
            if image.channels_last:
                value = np.moveaxis(value, -1, -3)
            out[image.key][...] = value.reshape(*leading, *image.shape)


def _names_of(space: Space) -> dict[Path, str]:
    """Keys joined by dots. A key that has a dot itself may spell a nested one, and then the later gets a mark."""
    names: dict[Path, str] = {}
    for path, _ in leaves(space):
        name = ".".join(map(str, path))
        while name in names.values():
            name += "'"
        names[path] = name
    return names


def has_mask(space: Space) -> bool:
    """Whether an observation space has a part for an action mask."""
    return isinstance(space, Group) and MASK in space.parts


def part_at(observation: Any, path: Path) -> Any:
    """The part of a raw observation at `path`."""
    try:
        return functools.reduce(operator.getitem, path, observation)
    except (KeyError, IndexError, TypeError):
        raise BadObservation(f"{path_name('observation', path)} is missing") from None


def _has_part(observation: Any, path: Path) -> bool:
    try:
        part_at(observation, path)
    except BadObservation:
        return False
    return True


def rows_of(batch: Observations, count: int) -> list[Observations]:
    """Each row of a batch, as views."""
    return [{key: array[row] for key, array in batch.items()} for row in range(count)]


def checked_leaf(observation: Any, path: Path, leaf: Leaf, leading: tuple[int, ...] = ()) -> np.ndarray:
    """The part of a raw observation at `path`: numbers, finite, and of the right shape."""
    part = part_at(observation, path)
    try:
        value = np.asarray(to_host(part))
    except (ValueError, TypeError, RuntimeError):
        value = np.asarray(None)
    row = 0
    if value.dtype.kind not in "biuf":
        problem = f"is not an array of numbers but {type(part).__name__} {str(part)[:40]!r}"
    elif value.shape != leading + leaf.shape:
        problem = wrong_shape(value.shape, leaf, leading)
    elif value.dtype.kind == "f" and not float(np.abs(value).max()) <= _FLOAT32_MAX:
        row = _first_row(~(np.abs(value) <= _FLOAT32_MAX))
        if np.isnan(value).any():
            problem = "contains NaN"
        else:
            problem = "contains infinity" if np.isinf(value).any() else "is too large for float32"
    else:
        return value
    raise BadObservation(f"{path_name('observation', path)} {problem}", row if leading else 0)


def wrong_shape(shape: tuple[int, ...], leaf: Leaf, leading: tuple[int, ...]) -> str:
    """The end of a sentence about a part that has this shape."""
    wanted = f"{leading[0]} rows of its space have" if leading else "its space has"
    return f"has shape {shape}, but {wanted} shape {leading + leaf.shape}"


def _first_row(flags: np.ndarray) -> int:
    return int(np.argwhere(np.atleast_1d(flags))[0, 0])


def _require_bytes(value: np.ndarray, image: ImagePart) -> None:
    lost = (value < 0) | (value > 255)
    if value.dtype.kind == "f":
        lost |= value != np.rint(value)
    if lost.any():
        raise BadObservation(
            f"{path_name('observation', image.path)} holds the {value.dtype} value {value[lost][0]:g}, which the cast "
            f"to its space's dtype, {image.leaf.dtype}, would lose. Declare the space as float32 with its true "
            "bounds, or return whole numbers from 0 to 255"
        )


def _positions(value: np.ndarray, part: VectorPart) -> np.ndarray:
    low = part.leaf.low.reshape(-1)
    high = part.leaf.high.reshape(-1)
    whole = value.astype(np.int64)
    if (is_outside := (whole < low) | (whole > high) | (whole != value)).any():
        row = _first_row(np.atleast_2d(is_outside))
        raise BadObservation(
            f"{path_name('observation', part.path)} is {np.atleast_2d(value)[row].squeeze()}, "
            f"outside its space ({low.squeeze()} to {high.squeeze()})",
            row,
        )
    return whole - low.astype(np.int64)


def _as_image(path: Path, leaf: Leaf, key: str) -> ImagePart | None:
    """Decides whether a leaf is an image, and where its channels are."""
    shape = leaf.shape
    is_bytes = leaf.dtype in (np.uint8, np.bool_) or leaf.kind == "MultiBinary"
    if leaf.kind not in ("Box", "MultiBinary") or not 2 <= len(shape) <= 4 or not leaf.size:
        return None
    if len(shape) == 2:
        channels_last = False
        height, width = shape
        smallest = 16 if is_bytes else 32
    else:
        first, middle, last = shape[-3:]
        channels_last = first == middle or (middle != last and last <= first)
        height, width = (first, middle) if channels_last else (middle, last)
        smallest = 5
    if min(height, width) < smallest:
        return None
    chw = (leaf.size // (height * width), height, width)
    bounds = float(leaf.low.min()), float(leaf.high.max())
    return ImagePart(path, leaf, key, channels_last, chw, np.dtype(np.uint8 if is_bytes else np.float32), bounds)

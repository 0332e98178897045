"""Maps any observation to the one form that agents see.

That form is a flat dict: `vector` holds every non-image leaf side by side as float32 (discrete
values one-hot), and `image0`, `image1`... hold each image with its channels first.
"""

import contextlib
import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from reverie.core.errors import InputError
from reverie.core.spaces import Leaf, Path, Space, leaves, map_leaves, path_name

Observations = dict[str, np.ndarray]

VECTOR = "vector"
MAX_VECTOR_SIZE = 1_000_000
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class BadObservation(ValueError):
    """An observation does not fit its space."""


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


class ObservationLayout:
    """Says where each part of an observation space goes in the flat dict, and copies it there."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.vectors: list[VectorPart] = []
        self.images: list[ImagePart] = []
        self.vector_size = 0
        for path, leaf in leaves(space):
            if image := _as_image(path, leaf, f"image{len(self.images)}"):
                self.images.append(image)
            elif leaf.size:
                self._add_vector(path, leaf)
        if not self.vectors and not self.images:
            raise InputError("The observation space holds no numbers. Give it a Box or a Discrete part.")
        self.arrays: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        if self.vectors:
            self.arrays[VECTOR] = ((self.vector_size,), np.dtype(np.float32))
        self.arrays |= {image.key: (image.shape, image.dtype) for image in self.images}
        is_short_box = isinstance(space, Leaf) and space.kind == "Box" and 0 < self.vector_size <= 128
        self._short_shape = space.shape if is_short_box and len(space.shape) == 1 else None  # type: ignore[union-attr]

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
            key: np.zeros((*leading, stack * shape[0], *shape[1:]), dtype)
            for key, (shape, dtype) in self.arrays.items()
        }

    @property
    def nbytes(self) -> int:
        """The size of one observation in bytes."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.arrays.values())

    def write(self, observation: Any, out: Observations) -> None:
        """Checks one raw observation and copies it into `out`."""
        # The commonest case skips NumPy's reductions, which cost a microsecond each.
        if (
            type(observation) is np.ndarray
            and observation.shape == self._short_shape
            and observation.dtype.kind == "f"
            and math.hypot(*observation.tolist()) <= _FLOAT32_MAX
        ):
            out[VECTOR][:] = observation
        else:
            self.write_any(observation, out)

    def write_any(self, observation: Any, out: Observations) -> None:
        """Like `write`, without the short cut for small vectors."""
        for part in self.vectors:
            value = checked_leaf(observation, part.path, part.leaf).reshape(-1)
            target = out[VECTOR][part.span]
            if part.one_hot_starts is None:
                target[:] = value
            else:
                target[:] = 0
                target[part.one_hot_starts + _positions(value, part)] = 1
        for image in self.images:
            value = checked_leaf(observation, image.path, image.leaf)
            if image.dtype == np.uint8 and value.dtype not in (np.uint8, np.bool_):
                _require_bytes(value, image)
            if image.channels_last:
                value = np.moveaxis(value, -1, -3)
            out[image.key][:] = value.reshape(image.shape)


def rows_of(batch: Observations, count: int) -> list[Observations]:
    """Each row of a batch, as views."""
    return [{key: array[row] for key, array in batch.items()} for row in range(count)]


def unbatch(space: Space, batch: Any) -> list[Any]:
    """The raw observations in a batch, or none if it is not one.

    A batch is a sequence of observations, or one nest of arrays that all have an extra first axis.
    """
    arrays = {}
    with contextlib.suppress(LookupError, TypeError, ValueError, RuntimeError):
        for path, leaf in leaves(space):
            array = np.asarray(functools.reduce(operator.getitem, path, batch))
            if array.ndim and array.shape[1:] == leaf.shape:
                arrays[path] = array
    counts = {len(array) for array in arrays.values()}
    # A list is never a Tuple's nest: it could not be told from a list of observations.
    is_nest = isinstance(space, Leaf) or not isinstance(batch, list)
    if is_nest and len(arrays) == len(list(leaves(space))) and len(counts) == 1:
        rows = ({path: array[row] for path, array in arrays.items()} for row in range(counts.pop()))
        return [map_leaves(space, row.__getitem__) for row in rows]
    return list(batch) if isinstance(batch, list | tuple) and not isinstance(space, Leaf) else []


def checked_leaf(observation: Any, path: Path, leaf: Leaf) -> np.ndarray:
    """The part of a raw observation at `path`: numbers, finite, and of the right shape."""
    try:
        for key in path:
            observation = observation[key]
    except (KeyError, IndexError, TypeError):
        raise BadObservation(f"{path_name('observation', path)} is missing") from None
    try:
        value = np.asarray(observation)
    except (ValueError, TypeError, RuntimeError):
        value = np.asarray(None)
    if value.dtype.kind not in "biuf":
        problem = f"is not an array of numbers but {type(observation).__name__} {str(observation)[:40]!r}"
    elif value.shape != leaf.shape:
        problem = f"has shape {value.shape}, but its space has shape {leaf.shape}"
    elif value.dtype.kind == "f" and not float(np.abs(value).max()) <= _FLOAT32_MAX:
        if np.isnan(value).any():
            problem = "contains NaN"
        else:
            problem = "contains infinity" if np.isinf(value).any() else "is too large for float32"
    else:
        return value
    raise BadObservation(f"{path_name('observation', path)} {problem}")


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
    if ((whole < low) | (whole > high) | (whole != value)).any():
        raise BadObservation(
            f"{path_name('observation', part.path)} is {value.squeeze()}, "
            f"outside its space ({low.squeeze()} to {high.squeeze()})"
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

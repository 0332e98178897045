"""Brings a column of images to an environment's size, order of axes and scale."""

import io
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from reverie.core.errors import import_extra
from reverie.core.limits import require_memory
from reverie.core.observations import LARGEST_GRID, ImagePart
from reverie.data.stored import (
    Misfit,
    NoStep,
    Pictures,
    is_same_shape,
    require_finite,
    require_steps,
    rows_at_once,
    wrong_shape,
)

_PICTURE_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n")  # JPEG's and PNG's
MOST_CHANNELS = 4
_GREY = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
_PLAINLY_BYTES = 16  # smaller whole numbers may be counts or codes

Tell = Callable[[str], None]


def decode_picture(data: bytes) -> np.ndarray:
    """A PNG, a JPEG or a TIFF as an array."""
    return np.asarray(import_extra("PIL.Image", "demos").open(io.BytesIO(data), formats=["PNG", "JPEG", "TIFF"]))


def read_images(column: Any, name: str, image: ImagePart, say: Tell, warn: Tell) -> np.ndarray:
    """The rows of a column, as the environment would give them. Only a few are ever held at their stored size."""
    require_steps(column, name)
    require_memory(f"The demonstrations' {name}", 8 * column.shape[0] * image.leaf.size, "Use shorter episodes.")
    fitted = []
    is_whole = True
    for step, frame in enumerate(frames_of(column)):
        require_finite(frame[None], name, step)
        is_whole = is_whole and not (frame.dtype.kind == "f" and (frame % 1).any())
        exact = _rearranged(frame, image.leaf.shape)
        fitted.append(_resized(frame, name, image, say) if exact is None else exact)
    if not fitted:
        raise NoStep
    if isinstance(column, Pictures) and column.is_depth:
        return _as_depths(np.stack(fitted), name, image, is_whole=is_whole)
    is_bytes = isinstance(column, Pictures)
    return _on_its_scale(np.stack(fitted), name, image, warn, is_whole=is_whole, is_bytes=is_bytes)


def frames_of(column: Any) -> Iterator[np.ndarray]:
    """A column's rows one by one, decoded if they are compressed."""
    if isinstance(column, Pictures):
        yield from column.decode()
        return
    require_memory("One stored image", 8 * math.prod(column.shape[1:]), "Store smaller ones.")
    slab = rows_at_once(column)
    for start in range(0, column.shape[0], slab):
        for row in map(np.asarray, column[start : start + slab]):
            is_compressed = row.ndim <= 1 and row.dtype.kind in "uS" and row.tobytes().startswith(_PICTURE_STARTS)
            yield decode_picture(row.tobytes()) if is_compressed else row


def _rearranged(frame: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """The frame in that shape, with its channels moved to the other end if need be, or None."""
    options = [frame, np.moveaxis(frame, -1, -3), np.moveaxis(frame, -3, -1)] if frame.ndim >= 3 else [frame]
    return next((option.reshape(shape) for option in options if is_same_shape(option.shape, shape)), None)


def _resized(frame: np.ndarray, name: str, image: ImagePart, say: Tell) -> np.ndarray:
    """Bilinear, with antialiasing. Grids of cells are refused, and so is a picture that only lies on its side."""
    misfit = wrong_shape(name, frame.shape, image.leaf.shape)
    channels, height, width = image.shape
    planes = np.atleast_3d(frame)
    if planes.shape[-1] <= MOST_CHANNELS:
        planes = np.moveaxis(planes, -1, 0)
    if planes.ndim != 3 or math.prod(planes.shape[1:]) <= LARGEST_GRID or image.leaf.dtype == np.bool_:
        raise misfit
    turns_grey = (len(planes), channels) == (3, 1)
    if not (len(planes) == channels or turns_grey) or planes.shape[1:] == (width, height) != (height, width):
        raise misfit
    say(f"The demonstrations' {name} are resized from {frame.shape} to {image.leaf.shape}.")
    pillow = import_extra("PIL.Image", "demos")
    planes = planes if planes.dtype == np.uint8 else planes.astype(np.float32)
    small = np.stack([pillow.fromarray(plane).resize((width, height), pillow.BILINEAR) for plane in planes], axis=-1)
    if turns_grey:
        grey = small @ _GREY[:, None]
        small = np.rint(grey).astype(np.uint8) if small.dtype == np.uint8 else grey
    return (small if image.channels_last else np.moveaxis(small, -1, 0)).reshape(image.leaf.shape)


def _as_depths(rows: np.ndarray, name: str, image: ImagePart, *, is_whole: bool) -> np.ndarray:
    """Distances are never rescaled. Metres have fractions, and millimetres pass any bound that is meant for metres."""
    low, high = image.bounds
    if np.median(rows[rows > 0] if rows.any() else rows) > high or (image.leaf.dtype.kind != "f" and not is_whole):
        raise Misfit(
            f"{name} holds depths from {rows.min():g} to {rows.max():g}, but the environment's are {image.leaf.dtype} "
            f"from {low:g} to {high:g}. Give both the same unit"
        )
    return rows


def _on_its_scale(
    rows: np.ndarray, name: str, image: ImagePart, warn: Tell, *, is_whole: bool, is_bytes: bool
) -> np.ndarray:
    """Converts between bytes and fractions where the data leave no doubt, and refuses any other scale."""
    low, high = image.bounds
    darkest, brightest = float(rows.min()), float(rows.max())
    fits_bytes = darkest >= 0 and brightest <= 255
    is_bytes = is_bytes or brightest > (1 if rows.dtype == np.uint8 else _PLAINLY_BYTES)
    is_fractions = rows.dtype.kind == "f" and fits_bytes and brightest <= 1 and not (is_whole and image.is_grid)
    if (low, high) == (0, 255) and is_fractions and brightest:
        warn(f"The demonstrations' {name} run from 0 to 1, and are scaled to the environment's 0 to 255.")
        rows = rows * np.float32(255)
    elif image.dtype != np.uint8 and -1 <= low < high <= 1 and is_whole and fits_bytes and is_bytes:
        warn(f"The demonstrations' {name} run from 0 to 255, and are scaled to the environment's {low:g} to {high:g}.")
        return np.clip(low + rows * np.float32((high - low) / 255), low, high)
    # Real environments overstep float bounds a little, and a float grid may hold any counts.
    slack = 0 if image.dtype == np.uint8 else math.inf if image.is_grid and brightest <= _PLAINLY_BYTES else high - low
    has_lost_codes = image.dtype == np.uint8 and high < 255 and not is_whole
    if darkest < low - slack / 2 or brightest > high + slack / 2 or has_lost_codes:
        kind = "whole numbers" if image.dtype == np.uint8 else "numbers"
        raise Misfit(
            f"{name} runs from {darkest:g} to {brightest:g}, but the environment's pixels are {kind} from "
            f"{low:g} to {high:g}"
        )
    return np.rint(rows).astype(np.uint8) if image.dtype == np.uint8 and rows.dtype.kind == "f" else rows

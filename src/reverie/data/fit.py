"""Checks an episode's fields against the environment, and converts them to the form that agents see."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from reverie.core.actions import ActionLayout, BadAction
from reverie.core.demonstration import Demonstration
from reverie.core.limits import require_memory
from reverie.core.masks import MASK, BadMask, MaskLayout
from reverie.core.observations import BadObservation, ObservationLayout, rows_of
from reverie.core.spaces import Leaf, Path, leaves, map_leaves, path_name

_JPEG_START = b"\xff\xd8\xff"


class Misfit(ValueError):
    """What is wrong with a field. The reader adds the file and the episode."""


@dataclass(frozen=True)
class Episode:
    """An episode in the environment's own spaces, with an array for each leaf."""

    observations: dict[Path, np.ndarray]  # T + 1 rows each
    actions: dict[Path, np.ndarray]
    rewards: np.ndarray
    terminated: bool
    masks: np.ndarray | None = None  # T + 1 rows, unless they are part of the observations


def read_field(source: Any, name: str, shape: tuple[int, ...], *, is_image: bool = False) -> np.ndarray:
    """The finite rows of an array or HDF5 dataset, each of `shape`. An image may have its channels at either end."""
    if not hasattr(source, "shape") or not source.shape:
        raise Misfit(f"{name} is missing" if source is None else f"{name} is not an array with a row for each step")
    require_memory(f"The demonstrations' {name}", 8 * math.prod(source.shape), "Use shorter episodes.")
    rows = np.asarray(source[()])
    if is_image and len(rows) and rows[0].ndim == 1 and rows[0][:3].tobytes() == _JPEG_START:
        from PIL import Image

        rows = np.stack([np.asarray(Image.open(io.BytesIO(row.tobytes()), formats=["JPEG"])) for row in rows])
    if rows.dtype.kind not in "biuf":
        raise Misfit(f"{name} holds {rows.dtype}, not numbers")
    options = [rows]
    if is_image and rows.ndim >= 4:
        options += [np.moveaxis(rows, -1, -3), np.moveaxis(rows, -3, -1)]
    # Axes of length one, as around a scalar or a grey image, carry no meaning.
    fitting = [option for option in options if _without_ones(option.shape[1:]) == _without_ones(shape)]
    if not fitting:
        raise Misfit(f"{name} has rows of shape {rows.shape[1:]}, but the environment's have shape {shape}")
    if rows.dtype.kind == "f" and not np.isfinite(rows).all():
        raise Misfit(f"{name} holds NaN or infinity at step {np.argwhere(~np.isfinite(rows))[0, 0]}")
    return fitting[0].reshape(len(rows), *shape)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]


def require_rows(rows: np.ndarray, name: str, count: int, why: str) -> None:
    """Raises `Misfit` unless the field has `count` rows. `why` says where that count comes from."""
    if len(rows) != count:
        raise Misfit(f"{name} has {len(rows)} rows, but {why}")


class Fitter:
    """Checks episodes against an environment's spaces, and converts them to demonstrations."""

    def __init__(self, observations: ObservationLayout, actions: ActionLayout) -> None:
        self.observations = observations
        self.actions = actions
        self.out_of_bounds: set[str] = set()
        self.lacks_masks = False

    def read_observations(self, find: Callable[[Path, Leaf], Any], root: str) -> dict[Path, np.ndarray]:
        """Reads and checks each leaf of the observation space. `find` gives a leaf's stored array."""
        images = {image.path for image in self.observations.images}
        return {
            path: read_field(find(path, leaf), path_name(root, path), leaf.shape, is_image=path in images)
            for path, leaf in leaves(self.observations.space)
        }

    def read_actions(self, find: Callable[[Path], Any], steps: int) -> dict[Path, np.ndarray]:
        """Reads and checks each leaf of the action space. `find` gives a leaf's stored array."""
        found = {}
        for path, leaf in leaves(self.actions.space):
            found[path] = read_field(find(path), path_name("actions", path), leaf.shape)
            require_rows(found[path], path_name("actions", path), steps, f"there are {steps} rewards")
        return found

    def convert(self, episode: Episode, steps: int) -> Demonstration:
        """Converts the first `steps` steps of an episode to the form that agents see."""
        if steps < 1:
            raise Misfit("it has no complete step")
        layout = self.observations
        self._check_bounds(episode.observations)
        observations = layout.zeros(steps + 1)
        try:
            actions = self.actions.encode({path: rows[:steps] for path, rows in episode.actions.items()})
            for step, row in enumerate(rows_of(observations, steps + 1)):
                layout.write(map_leaves(layout.space, lambda path, step=step: episode.observations[path][step]), row)  # type: ignore[misc]
        except BadAction as error:
            raise Misfit(str(error)) from None
        except BadObservation as error:
            raise Misfit(f"at step {step}, {error}") from None
        if layout.mask:
            observations[MASK] = self._masks(episode, actions, layout.mask)
        return Demonstration(observations, actions, episode.rewards[:steps].astype(np.float64), episode.terminated)

    def _masks(self, episode: Episode, actions: np.ndarray, layout: MaskLayout) -> np.ndarray:
        """One for each observation. An episode that has none allows everything."""
        count = len(actions) + 1
        given = [rows[:count] for path, rows in episode.observations.items() if path[:1] == (MASK,)]
        given = given if layout.is_in_observation or episode.masks is None else [episode.masks[:count]]
        if not given:
            self.lacks_masks = True
            return np.ones((count, layout.size), bool)
        try:
            masks = layout.read_batch(tuple(given), count, np.arange(count) == count - 1)
        except BadMask as error:
            raise Misfit(f"at step {error.row}, {error}") from None
        if (is_forbidden := layout.forbids(masks[:-1], actions)).any():
            raise Misfit(f"at step {is_forbidden.argmax()}, the action is one that its mask forbids")
        return masks

    def _check_bounds(self, observations: dict[Path, np.ndarray]) -> None:
        """Real environments overstep their bounds, so that is only noted. Pixels on another scale are refused."""
        as_bytes = {image.path for image in self.observations.images if image.dtype == np.uint8}
        for path, leaf in leaves(self.observations.space):
            rows = observations[path]
            name = path_name("observations", path)
            outside = (
                (np.abs(rows - np.clip(rows, leaf.low, leaf.high)) > 1e-6 * np.abs(rows))
                if leaf.dtype.kind == "f"
                else (rows < leaf.low) | (rows > leaf.high)
            )
            if path in as_bytes and (outside.any() or (rows.dtype.kind == "f" and (rows % 1).any())):
                raise Misfit(
                    f"{name} runs from {rows.min():g} to {rows.max():g}, but the environment's pixels are "
                    f"whole numbers from {int(leaf.low.min())} to {int(leaf.high.max())}"
                )
            if outside.any():
                self.out_of_bounds.add(name)

"""The buffer through which the loop over rows and an environment's compiled methods pass their values."""

from typing import Any, NamedTuple

import numpy as np

from reverie.core.actions import ActionLayout
from reverie.core.observations import ObservationLayout
from reverie.core.spaces import Leaf, Path, Space, leaves
from reverie.envs.compiled.rows import CELL

START, ADVANCE, REPORT, OBSERVE, MASK_OF = range(5)  # what the loop asks of the environment
METHODS = ("start()", "advance()", "the values of info_keys", "observe()", "action_masks()")
REWARD, TERMINATED, MASK_SIZE, ACTIONS = range(4)  # the buffer's first cells


class Part(NamedTuple):
    """An array, or with no shape a number, at an offset of the buffer."""

    offset: int
    dtype: str
    shape: tuple[int, ...]


class Parts(NamedTuple):
    """Those of a Dict or a Tuple space."""

    items: tuple[tuple[Any, "Part | Parts"], ...]


class Exchange:
    """Holds one row's action, reported values, mask and raw observation, in that order."""

    def __init__(self, observations: ObservationLayout, actions: ActionLayout, reported: tuple[str, ...]) -> None:
        self.reported = reported
        self.reported_at = (ACTIONS + actions.size) * CELL
        self.mask_at = self.reported_at + len(reported) * CELL
        self.mask_size = observations.mask.size if observations.mask else 0
        self.asks_for_mask = bool(observations.mask and not observations.mask.is_in_observation)
        self.observation_at = self.size = self.mask_at + self.mask_size * CELL
        self.observed: dict[Path, Part] = {}
        for path, leaf in leaves(observations.space):
            self.observed[path] = Part(self.size, leaf.dtype.name, leaf.shape or (1,))
            self.size += -(-leaf.size * leaf.dtype.itemsize // CELL) * CELL
        self.observation = _nested(observations.space, self.observed)
        given = {
            path: Part(
                (ACTIONS + actions.starts[path]) * CELL, "float64" if leaf.dtype.kind == "f" else "int64", leaf.shape
            )
            for path, leaf in leaves(actions.space)
        }
        self.action = _nested(actions.space, given)

    @property
    def key(self) -> str:
        """All of it that compiled code depends on."""
        return repr((self.reported, self.asks_for_mask, self.mask_size, self.observation, self.action))


def raw_observation(buffer: np.ndarray, space: Space, part: Part | Parts) -> Any:
    """What `observe` has written."""
    if isinstance(space, Leaf):
        assert isinstance(part, Part)
        return np.ndarray(space.shape, part.dtype, buffer, part.offset)
    assert isinstance(part, Parts)
    return {key: raw_observation(buffer, space.parts[key], inner) for key, inner in part.items}


def _nested(space: Space, parts: dict[Path, Part], path: Path = ()) -> Part | Parts:
    if isinstance(space, Leaf):
        return parts[path]
    return Parts(tuple((key, _nested(inner, parts, (*path, key))) for key, inner in space.parts.items()))

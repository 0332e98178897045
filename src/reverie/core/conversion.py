"""Action rows are relative to their space's bounds. This carries them to a space with other bounds, in equal units."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from reverie.core.actions import ActionLayout, is_discrete, scaling
from reverie.core.spaces import leaves


@dataclass(frozen=True)
class Conversion:
    """A row of the new space is `gain` × the row + `offset`."""

    gain: np.ndarray
    offset: np.ndarray

    @classmethod
    def between(cls, old: ActionLayout, new: ActionLayout) -> Self:
        """For layouts that differ at most in their bounds."""
        old_centre, old_scale = scaling_of(old)
        new_centre, new_scale = scaling_of(new)
        return cls(
            (old_scale / new_scale).astype(np.float32), ((old_centre - new_centre) / new_scale).astype(np.float32)
        )

    @functools.cached_property
    def changes_nothing(self) -> bool:
        """Whether the bounds are the same."""
        return not (self.offset.any() or (self.gain != 1).any())

    def apply(self, rows: np.ndarray) -> np.ndarray:
        """From the old space to the new."""
        return rows if self.changes_nothing else rows * self.gain + self.offset

    def undo(self, rows: np.ndarray) -> np.ndarray:
        """From the new space to the old."""
        return rows if self.changes_nothing else (rows - self.offset) / self.gain


def scaling_of(layout: ActionLayout) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the scale of each column of a row: its value in the user's units is centre + scale × it."""
    centre = np.zeros(layout.size)
    scale = np.ones(layout.size)
    for path, leaf in leaves(layout.space):
        if not is_discrete(leaf):
            span = slice(layout.starts[path], layout.starts[path] + leaf.size)
            centre[span], scale[span], _ = scaling(leaf)
    return centre, np.where(scale > 0, scale, 1)

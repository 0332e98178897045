"""Tells from their ranges that numbers are in other units than a space's. Honest ones may overstep their bounds."""

from typing import NamedTuple, Self

import numpy as np

from reverie.core.actions import ACTION_SLACK, PLACEHOLDER_BOUND, ActionLayout, is_discrete
from reverie.core.observations import ObservationLayout
from reverie.core.spaces import Leaf, Path, leaves, path_name

UNIT_FACTORS = (1000, 180 / np.pi)  # millimetres in a metre, and degrees in a radian
FAR_APART = 20  # a ratio of sizes that only other units explain
_SPREADS = 2


class Ranges(NamedTuple):
    """For each column of an action row or of the vector, in the user's units. An open end is infinite."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def around(cls, mean: np.ndarray, variance: np.ndarray) -> Self:
        """Where most values lie, whatever a few outliers do."""
        return cls(mean - _SPREADS * np.sqrt(variance), mean + _SPREADS * np.sqrt(variance))

    @property
    def is_bounded(self) -> np.ndarray:
        """Which have both ends."""
        return np.isfinite(self.low) & np.isfinite(self.high)

    @property
    def size(self) -> np.ndarray:
        """The furthest that each reaches from zero."""
        return np.maximum(np.abs(self.low), np.abs(self.high))

    def shown(self, column: int) -> str:
        """For a message."""
        return f"[{self.low[column]:.4g}, {self.high[column]:.4g}]"


class Columns(NamedTuple):
    """The real numbers of a space: their bounds, and where each part's lie. All other columns are unbounded."""

    bounds: Ranges
    spans: dict[str, slice]

    @classmethod
    def of_actions(cls, layout: ActionLayout) -> Self:
        """By the columns of an action row."""
        real = [(path, leaf, layout.starts[path]) for path, leaf in leaves(layout.space) if not is_discrete(leaf)]
        return cls._of("action", real, layout.size)

    @classmethod
    def of_vector(cls, layout: ObservationLayout) -> Self:
        """By the columns of the observation's vector."""
        real = [(part.path, part.leaf, part.span.start) for part in layout.vectors if not is_discrete(part.leaf)]
        return cls._of("observation", real, layout.vector_size)

    @classmethod
    def _of(cls, root: str, parts: list[tuple[Path, Leaf, int]], size: int) -> Self:
        ends = np.full((2, size), [[-np.inf], [np.inf]])
        spans = {}
        for path, leaf, start in parts:
            span = spans[path_name(root, path)] = slice(start, start + leaf.size)
            ends[:, span] = leaf.low.ravel(), leaf.high.ravel()
        return cls(Ranges(*np.where(np.abs(ends) < PLACEHOLDER_BOUND, ends, np.copysign(np.inf, ends))), spans)

    def name(self, column: int) -> str:
        """Such as `observation['joints'][2]`."""
        name, span = next((name, span) for name, span in self.spans.items() if span.start <= column < span.stop)
        return f"{name}[{column - span.start}]"

    def in_most_of_a_part(self, flags: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """The flags of those parts in which at least half of the `counted` columns have one."""
        kept = np.zeros_like(flags)
        for span in self.spans.values():
            found = flags[span] & counted[span]
            kept[span] = found & (2 * found.sum() >= counted[span].sum())
        return kept

    def overstepped_by(self, used: Ranges) -> np.ndarray:
        """Which lie outside their bounds, where most of their part does. A single wrong bound is common."""
        counted = self.bounds.is_bounded & (self.bounds.low < self.bounds.high) & (used.size > 0)
        return self.in_most_of_a_part(lies_outside(used, self.bounds), counted)


def lies_outside(used: Ranges, bounds: Ranges, least_share: float | np.ndarray = 1 / FAR_APART) -> np.ndarray:
    """Which have less than that share of their range within the bounds. One that the bounds hold still never does."""
    with np.errstate(invalid="ignore"):
        slack = ACTION_SLACK * np.where(bounds.is_bounded, bounds.high - bounds.low, used.high - used.low)
        overlap = np.minimum(used.high, bounds.high + slack) - np.maximum(used.low, bounds.low - slack)
        return used.is_bounded & (bounds.low < bounds.high) & (overlap < least_share * (used.high - used.low))


def is_converted(first: Ranges, second: Ranges) -> np.ndarray:
    """Which are the same bounds, but for a change of unit."""
    factors = [each for factor in UNIT_FACTORS for each in (factor, 1 / factor)]
    alike = [np.isclose(np.multiply(first, factor), second, rtol=0.01, atol=0).all(0) for factor in factors]
    return np.any(alike, 0) & first.is_bounded & (first.low < first.high)

"""Sorts observations into cells, within which the scout takes them for the same."""

import numpy as np

from reverie.agents.components.scouting.survey import Survey, fingerprint
from reverie.core.observations import VECTOR, Observations
from reverie.core.state import Stateful, keys

SURVEYED_CELLS = 16  # about so many span what the survey saw, unless it has over four continuous features
_REPEATS = 10  # a feature whose values come so often, on average, is told exactly


class Cells(Stateful):
    """A grid over the vector's continuous features. Everything else must be equal."""

    stored_keys = keys("lows", "widths")

    def __init__(self, features: int) -> None:
        self.lows = np.zeros(features)
        self.widths = np.zeros(features)  # 0 for a feature that is told exactly, and infinite for one that is left out

    def fit(self, survey: Survey) -> None:
        """Sizes the grid by how each feature has moved."""
        if survey.world_is_small:
            self.widths[survey.clocks] = np.inf
            return
        vectors = survey.vectors[survey.is_step].astype(np.float64)
        gaps, spans = np.diff(np.sort(vectors, axis=0), axis=0), np.ptp(vectors, axis=0)
        is_exact = _REPEATS * (1 + np.count_nonzero(gaps, axis=0)) <= len(vectors)
        is_switch = ~is_exact & (2 * gaps.max(0) > spans)  # two values, with jitter
        # Successive draws of mere noise differ by twice its variance. It gets one cell, with room to spare.
        is_noise = ~(is_exact | is_switch) & (np.diff(survey.vectors, axis=0).var((0, 1)) > 1.7 * vectors.var(0))
        is_smooth = ~(is_exact | is_switch | is_noise)
        bins = max(SURVEYED_CELLS ** (1 / max(is_smooth.sum(), 1)), 2)
        self.widths[:] = spans * np.select([is_smooth, is_switch, is_noise], [1 / bins, 1, 4], 0)
        self.lows[:] = vectors.min(0) - spans * np.select([is_switch, is_noise], [0.5, 1.5], 0)

    @property
    def are_exact(self) -> bool:
        """Whether each holds one observation, but for its clocks."""
        return bool(((self.widths == 0) | np.isinf(self.widths)).all())

    @property
    def can_shrink(self) -> bool:
        """Whether any holds more than one observation."""
        return bool(self.widths.any())

    def shrink(self) -> None:
        """Halves their width, and tells the clocks after all."""
        self.widths[:] = np.where(np.isinf(self.widths), 0, self.widths / 2)

    def name_of(self, observations: Observations, env: int) -> int:
        """That of the cell which this row lies in."""
        if not self.can_shrink:
            return fingerprint(observations, env)
        place = observations[VECTOR][env].astype(np.float64)
        np.floor_divide(place - self.lows, self.widths, out=place, where=self.widths > 0)
        place[np.isinf(self.widths)] = 0
        others = {key: array for key, array in observations.items() if key != VECTOR}
        return fingerprint(others, env, place.tobytes())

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
        self.widths = np.zeros(features)  # 0 for a feature that is told exactly

    def fit(self, survey: Survey) -> None:
        """Sizes the grid by how far each feature has moved."""
        if survey.world_is_small:
            return
        vectors = survey.vectors[survey.is_step].astype(np.float64)
        values = 1 + np.count_nonzero(np.diff(np.sort(vectors, axis=0), axis=0), axis=0)
        is_continuous = _REPEATS * values > len(vectors)
        bins = max(SURVEYED_CELLS ** (1 / max(is_continuous.sum(), 1)), 2)
        self.lows[:] = vectors.min(0)
        self.widths[:] = is_continuous * np.ptp(vectors, axis=0) / bins

    @property
    def are_exact(self) -> bool:
        """Whether each holds one observation."""
        return not self.widths.any()

    def name_of(self, observations: Observations, env: int) -> int:
        """That of the cell which this row lies in."""
        if self.are_exact:
            return fingerprint(observations, env)
        place = observations[VECTOR][env].astype(np.float64)
        np.floor_divide(place - self.lows, self.widths, out=place, where=self.widths > 0)
        others = {key: array for key, array in observations.items() if key != VECTOR}
        return fingerprint(others, env, place.tobytes())

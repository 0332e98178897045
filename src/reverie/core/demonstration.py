"""A demonstrated episode, as readers give it to agents."""

from dataclasses import dataclass

import numpy as np

from reverie.core.observations import Observations


@dataclass(frozen=True)
class Demonstration:
    """One episode of T steps, in the form that agents see."""

    observations: Observations  # T + 1 rows
    actions: np.ndarray  # [T, action size] float32
    rewards: np.ndarray  # [T] float64
    terminated: bool  # otherwise it was cut short

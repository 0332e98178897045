"""Marks the scout's rows in a rollout. The policy did not draw their actions, so they have no policy gradient."""

import numpy as np

from reverie.agents.components.rollout import Rollout, Steps
from reverie.core.state import Stateful, keys


class Trail(Stateful):
    """Which rows it played, and how much each deserves to be imitated, from 0 to 1."""

    stored_keys = keys("scouted", "merit")

    def __init__(self, rollout: Rollout, envs: int) -> None:
        self.rollout = rollout
        self.scouted = np.zeros((rollout.shape[0], envs), bool)
        self.merit = np.zeros((rollout.shape[0], envs), np.float32)

    def mark(self, env: int, merit: float, steps: int = 1) -> None:
        """So many of that environment's latest steps, as far as the rollout holds them."""
        rows = slice(max(self.rollout.filled - steps, 0), self.rollout.filled)
        self.scouted[rows, env] = True
        self.merit[rows, env] = merit

    def move_to(self, steps: Steps) -> None:
        """Gives a full rollout the columns `scouted` and `merit`, unless the scout has had no part in it."""
        if self.scouted.any():
            others = ((0, 0), (0, self.rollout.shape[1] - self.scouted.shape[1]))
            steps.scouted, steps.merit = np.pad(self.scouted, others), np.pad(self.merit, others)
            self.scouted[:], self.merit[:] = False, 0

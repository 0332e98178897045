"""Goals in an observation, and the environment's own judgement of them, as Gymnasium-Robotics defines both."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reverie.core.errors import InputError, describe
from reverie.core.observations import ObservationLayout

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
Judge = Callable[[np.ndarray, np.ndarray, Any], Any]


class Goals:
    """`achieved` and `desired` are the goals' places in the vector. The methods take [rows, goal size]."""

    def __init__(self, layout: ObservationLayout, compute_reward: Judge, compute_terminated: Judge | None) -> None:
        parts = {part.path: part for part in layout.vectors if part.leaf.kind in ("Box", "MultiBinary")}
        achieved = parts.get((ACHIEVED,))
        desired = parts.get((DESIRED,))
        if not (achieved and desired and achieved.leaf.shape == desired.leaf.shape):
            raise InputError(
                f"hindsight needs a Dict observation whose '{ACHIEVED}' and '{DESIRED}' are Boxes of one shape, "
                "and not pictures. Add them, or leave out hindsight."
            )
        self.achieved = achieved.span
        self.desired = desired.span
        self._leaf = achieved.leaf
        self._compute_reward = compute_reward
        self._compute_terminated = compute_terminated

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """[rows]. No info is stored, so each row's is empty."""
        infos = np.full(len(achieved), {})
        try:
            rewards = np.asarray(self._compute_reward(self._raw(achieved), self._raw(desired), infos), np.float64)
        except Exception as error:
            raise _unfit("compute_reward", f"raised {describe(error)}") from error
        if rewards.shape != (len(achieved),) or not np.isfinite(rewards).all():
            raise _unfit("compute_reward", f"gave {rewards!r:.60}, not a finite reward for each of {len(infos)} goals")
        return rewards

    def terminations(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """[rows]. It asks row by row, as environments seldom write this method for a batch."""
        if self._compute_terminated is None:
            return np.zeros(len(achieved), bool)
        pairs = zip(self._raw(achieved), self._raw(desired), strict=True)
        try:
            return np.array([bool(self._compute_terminated(*pair, {})) for pair in pairs], bool)
        except Exception as error:
            raise _unfit("compute_terminated", f"raised {describe(error)}") from error

    def _raw(self, goals: np.ndarray) -> np.ndarray:
        return goals.astype(self._leaf.dtype).reshape(len(goals), *self._leaf.shape)


def _unfit(method: str, problem: str) -> InputError:
    return InputError(
        f"The environment's {method}() {problem}. For hindsight it must work from the two goals alone, with an empty "
        "info, and compute_reward() must take a batch of them."
    )

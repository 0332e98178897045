"""Guesses from random steps whether an observation leaves out a velocity."""

import numpy as np

MOST_FEATURES = 12
_ROWS_FOR_EACH_TERM = 8
_UNEXPLAINED_NOW = 0.3  # of a feature's change from step to step
_GAIN_FROM_EARLIER = 3.0


def seems_partly_hidden(before: np.ndarray, now: np.ndarray, actions: np.ndarray, after: np.ndarray) -> bool:
    """Whether most features' next change follows from the last one, but not from the observation and the action.

    Rows are three consecutive observations of one episode, and the action taken at the second.
    """
    moving = (after - now).std(0) > 0
    if not (moving.any() and np.count_nonzero(moving) <= MOST_FEATURES):
        return False
    before, now, after = (each[:, moving].astype(np.float64) for each in (before, now, after))
    present = _with_products(np.concatenate([now, actions], 1))
    if len(now) < _ROWS_FOR_EACH_TERM * (present.shape[1] + now.shape[1]):
        return False
    alone = _unexplained(present, after - now)
    with_earlier = _unexplained(np.concatenate([present, now - before], 1), after - now)
    return bool(np.mean((alone > _UNEXPLAINED_NOW) & (alone > _GAIN_FROM_EARLIER * with_earlier)) > 0.5)


def _with_products(features: np.ndarray) -> np.ndarray:
    """Every term of a quadratic, so that smooth dynamics are not mistaken for hidden ones."""
    features = np.pad((features - features.mean(0)) / (features.std(0) + 1e-12), ((0, 0), (1, 0)), constant_values=1)
    first, second = np.triu_indices(features.shape[1])
    return features[:, first] * features[:, second]


def _unexplained(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    weights = np.linalg.lstsq(inputs, targets)[0]
    return (targets - inputs @ weights).var(0) / targets.var(0)

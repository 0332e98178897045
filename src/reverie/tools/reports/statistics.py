"""Estimates from a few runs (Agarwal et al., 2021, arXiv:2108.13264), and the test behind each verdict.

Scores come as strata: one array for each environment, whose last axis is its runs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

ALPHA = 0.05
POWER = 0.8
RESAMPLES = 2000
MOST_SEEDS = 1000
_FIRST_SEEDS = 5

Strata = Sequence[np.ndarray]


class Estimate(NamedTuple):
    """A value with the ends of its 95% interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Verdict(NamedTuple):
    """The outcome of testing whether one group's mean score differs from another's."""

    word: Literal["better", "worse", "undecided"]
    difference: float
    p_value: float
    more_seeds: int | None  # for each setting and environment, if undecided; None where MOST_SEEDS would not do


def interquartile_mean(strata: Strata) -> np.ndarray:
    """The mean of the middle half of all runs' scores."""
    pooled = np.sort(np.concatenate(strata, -1))
    cut = pooled.shape[-1] // 4
    return pooled[..., cut : pooled.shape[-1] - cut].mean(-1)


def performance_profile(strata: Strata, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold, with each environment weighing the same."""
    return np.mean([np.stack([(scores > threshold).mean(-1) for threshold in thresholds], -1) for scores in strata], 0)


def probability_of_improvement(ours: Strata, theirs: Strata) -> np.ndarray:
    """The chance that a run of ours beats one of theirs on a random environment. A tie counts half."""
    shares = [
        np.mean([np.sign(x - y[..., [run]]).mean(-1) for run in range(y.shape[-1])], 0)
        for x, y in zip(ours, theirs, strict=True)
    ]
    return (np.mean(shares, 0) + 1) / 2


def bootstrap(statistic: Callable[..., np.ndarray], *samples: Strata) -> Estimate:
    """A statistic with its 95% percentile interval, from resampling the runs within each environment."""
    generator = np.random.default_rng(0)
    resampled = [[generator.choice(scores, (RESAMPLES, len(scores))) for scores in strata] for strata in samples]
    return Estimate(statistic(*samples), *np.percentile(statistic(*resampled), [2.5, 97.5], axis=0))


def mean_curve(curves: np.ndarray) -> Estimate:
    """The mean of [runs, points] curves, with its interval. A point is NaN unless half of the runs have it."""
    counts = np.random.default_rng(0).multinomial(len(curves), np.full(len(curves), 1 / len(curves)), RESAMPLES // 2)
    counts = np.vstack([np.ones(len(curves)), counts])
    known = np.isfinite(curves)
    with np.errstate(invalid="ignore", divide="ignore"):
        means = np.where(2 * known.sum(0) >= len(curves), counts @ np.nan_to_num(curves) / (counts @ known), np.nan)
    return Estimate(means[0], *np.percentile(np.where(np.isnan(means), means[0], means)[1:], [2.5, 97.5], axis=0))


def verdict(ours: Strata, theirs: Strata) -> Verdict:
    """Welch's t-test on the difference of means, averaged over environments.

    A percentile bootstrap is too sure of itself with few runs: at five seeds it finds 12% of equal settings unequal.
    """
    difference = float(np.mean([x.mean() - y.mean() for x, y in zip(ours, theirs, strict=True)]))
    sizes = np.array([len(scores) for scores in (*ours, *theirs)])
    if sizes.min() < 2:
        return Verdict("undecided", difference, 1.0, _FIRST_SEEDS - 1)
    variances = np.array([scores.var(ddof=1) * bool(np.ptp(scores)) for scores in (*ours, *theirs)]) / len(ours) ** 2

    def p_value_and_power(sizes: np.ndarray) -> tuple[float, float]:
        if not variances.any():  # nothing to estimate a spread from: the chance that a shuffle would split them so
            splits = [math.comb(x + y, x) for x, y in zip(*sizes.reshape(2, -1).tolist(), strict=True)]
            p_value = min(2 / min(splits), 1.0) if abs(difference) > 1e-12 * abs(ours[0][0]) else 1.0
            return p_value, float(p_value < ALPHA)
        parts = variances / sizes
        freedom = 1 / ((parts / parts.sum()) ** 2 / (sizes - 1)).sum()
        t = abs(difference) / math.sqrt(parts.sum())
        return 2 * special.stdtr(freedom, -t), special.stdtr(freedom, t + special.stdtrit(freedom, ALPHA / 2))

    p_value = float(p_value_and_power(sizes)[0])
    if p_value < ALPHA:
        return Verdict("better" if difference > 0 else "worse", difference, p_value, 0)
    tried = np.unique(np.geomspace(1, MOST_SEEDS, 40).round().astype(int)).tolist()
    enough = (more for more in tried if p_value_and_power(sizes + more)[1] >= POWER)
    return Verdict("undecided", difference, p_value, next(enough, None))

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
    """A value with the ends of its 95% interval. They are NaN where it rests on a single run."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Verdict(NamedTuple):
    """The outcome of testing whether one group's mean score differs from another's."""

    word: Literal["better", "worse", "undecided"]
    difference: float
    p_value: float  # corrected for the number of comparisons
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
    value = statistic(*samples)
    if any(len(scores) < 2 for strata in samples for scores in strata):
        return Estimate(value, *np.full((2, *np.shape(value)), np.nan))
    generator = np.random.default_rng(0)
    resampled = [[generator.choice(scores, (RESAMPLES, len(scores))) for scores in strata] for strata in samples]
    return Estimate(value, *np.percentile(statistic(*resampled), [2.5, 97.5], axis=0))


def mean_curve(curves: np.ndarray) -> Estimate:
    """The mean of [runs, points] curves, with its interval. A point is NaN unless half of the runs have it."""
    counts = np.random.default_rng(0).multinomial(len(curves), np.full(len(curves), 1 / len(curves)), RESAMPLES // 2)
    counts = np.vstack([np.ones(len(curves)), counts])
    known = np.isfinite(curves)
    with np.errstate(invalid="ignore", divide="ignore"):
        means = np.where(2 * known.sum(0) >= len(curves), counts @ np.nan_to_num(curves) / (counts @ known), np.nan)
    ends = np.percentile(np.where(np.isnan(means), means[0], means)[1:], [2.5, 97.5], axis=0)
    return Estimate(means[0], *np.where(known.sum(0) > 1, ends, np.nan))


def verdicts(pairs: Sequence[tuple[Strata, Strata]], comparisons: int = 0) -> list[Verdict]:
    """Tests each pair, with Holm's correction: the chance of any false verdict among them is at most `ALPHA`.

    `comparisons` is how many the pairs were picked from, if that is more.
    """
    tests = [_WelchTest(*pair) for pair in pairs]
    count = max(comparisons, len(tests))
    plain = np.array([test.p_value() for test in tests])
    order = plain.argsort(kind="stable")
    corrected = np.empty(len(tests))
    corrected[order] = np.maximum.accumulate(plain[order] * (count - np.arange(len(tests)))).clip(max=1)
    found = []
    for test, p_value in zip(tests, corrected.tolist(), strict=True):
        if p_value < ALPHA:
            found.append(Verdict("better" if test.difference > 0 else "worse", test.difference, p_value, 0))
        else:
            found.append(Verdict("undecided", test.difference, p_value, test.more_seeds(ALPHA / count)))
    return found


class _WelchTest:
    """Welch's t-test on the difference of means, averaged over environments.

    A percentile bootstrap is too sure of itself with few runs: at five seeds it finds 12% of equal settings unequal.
    """

    def __init__(self, ours: Strata, theirs: Strata) -> None:
        self.difference = float(np.mean([x.mean() - y.mean() for x, y in zip(ours, theirs, strict=True)]))
        self.differs = abs(self.difference) > 1e-12 * abs(ours[0][0])
        self.sizes = np.array([len(scores) for scores in (*ours, *theirs)])
        spreads = [scores.var(ddof=1) if np.ptp(scores) else 0.0 for scores in (*ours, *theirs)]
        self.variances = np.array(spreads) / len(ours) ** 2

    def p_value(self, more: int = 0) -> float:
        sizes = self.sizes + more
        if sizes.min() < 2:
            return 1.0
        if self.variances.any():
            t, freedom = self._statistic(sizes)
            return float(2 * special.stdtr(freedom, -t))
        # Nothing to estimate a spread from: the chance that a shuffle would split them so.
        splits = [math.comb(x + y, x) for x, y in zip(*sizes.reshape(2, -1).tolist(), strict=True)]
        return min(2 / min(splits), 1.0) if self.differs else 1.0

    def more_seeds(self, alpha: float) -> int | None:
        """How many would confirm a difference of this size at that level, with a chance of `POWER`."""
        if self.sizes.min() < 2:
            return _FIRST_SEEDS - 1
        tried = np.unique(np.geomspace(1, MOST_SEEDS, 40).round().astype(int)).tolist()
        return next((more for more in tried if self._power(more, alpha) >= POWER), None)

    def _power(self, more: int, alpha: float) -> float:
        if not self.variances.any():
            return float(self.p_value(more) < alpha)
        t, freedom = self._statistic(self.sizes + more)
        return float(special.stdtr(freedom, t + special.stdtrit(freedom, alpha / 2)))

    def _statistic(self, sizes: np.ndarray) -> tuple[float, float]:
        """t, and its degrees of freedom."""
        parts = self.variances / sizes
        return abs(self.difference) / math.sqrt(parts.sum()), 1 / ((parts / parts.sum()) ** 2 / (sizes - 1)).sum()

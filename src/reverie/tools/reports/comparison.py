"""Everything that a report says, as numbers. The page, the figures and the tables only show it."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reverie.core.errors import InputError
from reverie.storage.table_file import TableText
from reverie.tools.reports import statistics
from reverie.tools.reports.groups import Labels, group_runs
from reverie.tools.reports.references import References, read_references
from reverie.tools.reports.runs import RETURN, RunLog
from reverie.tools.reports.statistics import Estimate, Verdict

MOST_GROUPS_IN_PAIRS = 6
CURVE_POINTS = 80
HUMAN_NORMALISED = "human-normalised score"
_RETURNS = (RETURN, "mean_return")


@dataclass(frozen=True)
class Difference:
    """How one group's scores compare with another's, on the environments that they share."""

    group: str
    other: str
    envs: int
    verdict: Verdict
    improvement: Estimate


@dataclass(frozen=True)
class Comparison:
    """The groups of runs in a report, with their scores, estimates and differences."""

    groups: dict[str, list[RunLog]]
    envs: list[str]
    score_kind: str
    metric: str  # the logged column that is scored
    progress: dict[str, float]  # how far along the runs of each environment were scored
    scores: dict[RunLog, float]
    unit: str  # of `strata` and of everything derived from them
    strata: dict[str, dict[str, np.ndarray]]  # group -> environment -> scores
    iqm: dict[str, Estimate]
    differences: list[Difference]
    references: References
    reference_iqm: dict[str, float]  # of those that have a score for every environment

    @property
    def is_of_returns(self) -> bool:
        """Otherwise it is unknown whether more is better."""
        return self.metric in _RETURNS

    @property
    def labels(self) -> list[str]:
        """The names of the groups and of the published scores."""
        return [*self.groups, *self.references]

    def human_range(self, env: str) -> tuple[float, float] | None:
        """Where the scores are an Atari game's, those of random play and of a human."""
        return human_range(env) if self.is_of_returns else None

    def scores_of(self, group: str, env: str) -> list[float]:
        """Those of a group's runs on one environment, as they were logged."""
        return [self.scores[run] for run in self.runs_of(group, env) if run in self.scores]

    def runs_of(self, group: str, env: str) -> list[RunLog]:
        """A group's runs on one environment."""
        return [run for run in self.groups[group] if run.config["env"] == env]

    def curve(self, group: str, env: str, axis: str, column: str, smooth: float) -> tuple[np.ndarray, Estimate] | None:
        """A logged column's mean against `step` or `wall_time`. Each run is first `smoothed`."""
        tables = [run.table_with(column) for run in self.runs_of(group, env)]
        tables = [table for table in tables if table.has(column) and np.isfinite(table.means.get(axis, np.nan)).all()]
        if not tables:
            return None
        places = np.linspace(0, max(table.last[axis] for table in tables), CURVE_POINTS + 1)
        curves = [binned(table.means[axis], table.means[column], places) for table in tables]
        return places[1:], statistics.mean_curve(np.array([smoothed(curve, smooth) for curve in curves]))


def binned(x: np.ndarray, y: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Resamples a curve at each edge but the first, by interpolating its bins' means. NaN outside the data."""
    x = x[np.isfinite(y)]
    y = y[np.isfinite(y)]
    bins = np.searchsorted(edges, x)
    counts = np.bincount(bins)
    centres, means = (np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (x, y))
    return np.where((edges[1:] >= x[0]) & (edges[:-1] < x[-1]), np.interp(edges[1:], centres, means), np.nan)


def smoothed(curve: np.ndarray, share: float) -> np.ndarray:
    """A centred moving average over that share of the points. It narrows at the ends, so a line stays a line."""
    known = np.flatnonzero(np.isfinite(curve))
    result = curve.copy()
    for place in known:
        reach = min(max(share * len(curve) / 2, 0.5), place - known[0] + 0.5, known[-1] - place + 0.5)
        result[place] = np.average(curve[known], weights=np.clip(reach + 0.5 - abs(known - place), 0, 1))
    return result


@functools.cache
def _atari_scores() -> dict[str, tuple[float, float]]:
    rows = TableText.read(Path(__file__).with_name("atari_scores.csv"), "game").cells()
    return {game: (float(random), float(human)) for game, random, human in rows}


def human_range(env: str) -> tuple[float, float] | None:
    """An Atari game's scores for random play and for a human."""
    match = re.fullmatch(r"(?:.*:)?(?:ALE/(\w+)-v\d|(\w+)NoFrameskip-v\d)", env)
    return _atari_scores().get((match[1] or match[2]).lower()) if match else None


def compare(
    runs: Sequence[RunLog],
    score_kind: str,
    warn: Callable[[str], None],
    *,
    metric: str = RETURN,
    labels: Labels = (),
    baseline: str = "",
    references: Sequence[Path] = (),
) -> Comparison:
    """Groups and scores runs, normalises the scores for each environment, and compares the groups."""
    groups, baseline = group_runs(runs, warn, labels, os.fspath(baseline or ""))
    runs = list(itertools.chain(*groups.values()))
    envs = sorted({run.config["env"] for run in runs})
    progress = {}
    scores = {}
    ranges = {}
    for env in envs:
        own = [run for run in runs if run.config["env"] == env]
        # All at the same point, so that no setting gains by running faster. A run that has barely begun must wait.
        furthest = max(run.progress for run in own)
        own = [run for run in own if 2 * run.progress >= furthest]
        progress[env] = min(run.progress for run in own)
        for run in own:
            try:
                scores[run] = run.score(score_kind, progress[env], metric)
            except InputError as error:
                warn(f"Not scored: {error}.")
        values = [scores[run] for run in own if run in scores] or [0.0]
        human = human_range(env) if metric in _RETURNS else None
        ranges[env] = human or ((min(values), max(values)) if len(envs) > 1 else (0.0, 1.0))
    if not scores:
        raise InputError(f"No run has a {score_kind} score of {metric} yet. Wait for one, or choose another --score.")

    def normalised(values: list[float], env: str) -> np.ndarray:
        low, high = ranges[env]
        return (np.array(values) - low) / (high - low or 1)

    strata: dict[str, dict[str, np.ndarray]] = {}
    for (name, members), env in itertools.product(groups.items(), envs):
        if values := [scores[run] for run in members if run.config["env"] == env and run in scores]:
            strata.setdefault(name, {})[env] = normalised(values, env)
    if baseline and baseline not in strata:
        warn(f"The baseline, {baseline}, has no score yet, so the others are not tested against it.")
    iqm = {
        name: statistics.bootstrap(statistics.interquartile_mean, list(own.values())) for name, own in strata.items()
    }
    published = read_references(references, envs, warn)
    # Scaled by the spread of a few runs, a published score would mean nothing.
    has_common_scale = len(envs) == 1 or _unit(envs, metric) == HUMAN_NORMALISED
    return Comparison(
        groups=groups,
        envs=envs,
        score_kind=score_kind,
        metric=metric,
        progress=progress,
        scores=scores,
        unit=_unit(envs, metric),
        strata=strata,
        iqm=iqm,
        differences=_differences(strata, iqm, baseline),
        references=published,
        reference_iqm={
            label: float(statistics.interquartile_mean([normalised([own[env]], env) for env in envs]))
            for label, own in published.items()
            if len(own) == len(envs) and has_common_scale
        },
    )


def _unit(envs: list[str], metric: str) -> str:
    if metric not in _RETURNS:
        return metric if len(envs) == 1 else f"normalised {metric}"
    if all(map(human_range, envs)):
        return HUMAN_NORMALISED
    return "return" if len(envs) == 1 else "normalised score"


def _differences(strata: dict[str, dict[str, np.ndarray]], iqm: dict[str, Estimate], baseline: str) -> list[Difference]:
    ranked = sorted(strata, key=lambda name: -float(iqm[name].value))
    pairs = [pair for pair in itertools.combinations(ranked, 2) if strata[pair[0]].keys() & strata[pair[1]].keys()]
    # To pick the best as the reference is to have looked at every pair.
    looked_at = 0 if baseline in strata else len(pairs)
    if baseline in strata or len(ranked) > MOST_GROUPS_IN_PAIRS:
        reference = baseline if baseline in strata else ranked[0]
        pairs = [(name, reference) for name in ranked if name != reference and strata[name].keys() & strata[reference]]
    samples = []
    for name, other in pairs:
        shared = sorted(strata[name].keys() & strata[other].keys())
        samples.append(([strata[name][env] for env in shared], [strata[other][env] for env in shared]))
    return [
        Difference(*pair, len(sample[0]), verdict, statistics.bootstrap(statistics.probability_of_improvement, *sample))
        for pair, sample, verdict in zip(pairs, samples, statistics.verdicts(samples, looked_at), strict=True)
    ]

"""Everything that a report says, as numbers. The page, the figures and the tables only show it."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np

from reverie.core.errors import InputError
from reverie.tools.reports import statistics
from reverie.tools.reports.groups import BASELINE, group_runs
from reverie.tools.reports.runs import RunLog
from reverie.tools.reports.statistics import Estimate, Verdict

MOST_GROUPS_IN_PAIRS = 6
CURVE_POINTS = 80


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
    progress: dict[str, float]  # how far along the runs of each environment were scored
    scores: dict[RunLog, float]
    unit: str  # of `strata` and of everything derived from them
    strata: dict[str, dict[str, np.ndarray]]  # group -> environment -> scores
    iqm: dict[str, Estimate]
    differences: list[Difference]

    def runs_of(self, group: str, env: str) -> list[RunLog]:
        """A group's runs on one environment."""
        return [run for run in self.groups[group] if run.config["env"] == env]

    def curve(self, group: str, env: str, axis: str) -> tuple[np.ndarray, Estimate] | None:
        """The mean return against `step` or `wall_time`."""
        runs = [run for run in self.runs_of(group, env) if axis in run.metrics and np.isfinite(run.metrics[axis]).all()]
        if not runs:
            return None
        places = np.linspace(0, max(run.metrics[axis][-1] for run in runs), CURVE_POINTS + 1)
        curves = [binned(run.metrics[axis], run.metrics["episode_return"], places) for run in runs]
        return places[1:], statistics.mean_curve(np.array(curves))


def binned(x: np.ndarray, y: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Resamples a curve at each edge but the first, by interpolating its bins' means. NaN outside the data."""
    x = x[np.isfinite(y)]
    y = y[np.isfinite(y)]
    bins = np.searchsorted(edges, x)
    counts = np.bincount(bins)
    centres, means = (np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (x, y))
    return np.where((edges[1:] >= x[0]) & (edges[:-1] < x[-1]), np.interp(edges[1:], centres, means), np.nan)


@functools.cache
def _atari_scores() -> dict[str, tuple[float, float]]:
    lines = (resources.files("reverie.tools.reports") / "atari_scores.csv").read_text("utf-8").splitlines()
    rows = (line.split(",") for line in lines if not line.startswith("#"))
    return {game: (float(random), float(human)) for game, random, human in rows}


def human_range(env: str) -> tuple[float, float] | None:
    """An Atari game's scores for random play and for a human."""
    match = re.fullmatch(r"(?:.*:)?(?:ALE/(\w+)-v\d|(\w+)NoFrameskip-v\d)", env)
    return _atari_scores().get((match[1] or match[2]).lower()) if match else None


def compare(runs: Sequence[RunLog], score_kind: str, warn: Callable[[str], None]) -> Comparison:
    """Groups and scores runs, normalises the scores for each environment, and compares the groups."""
    groups = group_runs(runs, warn)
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
                scores[run] = run.score(score_kind, progress[env])
            except InputError as error:
                warn(f"Not scored: {error}.")
        values = [scores[run] for run in own if run in scores] or [0.0]
        ranges[env] = human_range(env) or ((min(values), max(values)) if len(envs) > 1 else (0.0, 1.0))
    if not scores:
        raise InputError(f"No run has a {score_kind} score yet. Wait for one, or choose another --score.")
    strata: dict[str, dict[str, np.ndarray]] = {}
    for name, members in groups.items():
        for env, (low, high) in ranges.items():
            if values := [scores[run] for run in members if run.config["env"] == env and run in scores]:
                strata.setdefault(name, {})[env] = (np.array(values) - low) / (high - low or 1)
    iqm = {
        name: statistics.bootstrap(statistics.interquartile_mean, list(own.values())) for name, own in strata.items()
    }
    return Comparison(groups, envs, score_kind, progress, scores, _unit(envs), strata, iqm, _differences(strata, iqm))


def _unit(envs: list[str]) -> str:
    if all(map(human_range, envs)):
        return "human-normalised score"
    return "return" if len(envs) == 1 else "normalised score"


def _differences(strata: dict[str, dict[str, np.ndarray]], iqm: dict[str, Estimate]) -> list[Difference]:
    ranked = sorted(strata, key=lambda name: -float(iqm[name].value))
    pairs = list(itertools.combinations(ranked, 2))
    if BASELINE in strata or len(ranked) > MOST_GROUPS_IN_PAIRS:
        reference = BASELINE if BASELINE in strata else ranked[0]
        pairs = [(name, reference) for name in ranked if name != reference]
    differences = []
    for name, other in pairs:
        if shared := sorted(strata[name].keys() & strata[other].keys()):
            ours, theirs = ([strata[side][env] for env in shared] for side in (name, other))
            improvement = statistics.bootstrap(statistics.probability_of_improvement, ours, theirs)
            differences.append(Difference(name, other, len(shared), statistics.verdict(ours, theirs), improvement))
    return differences

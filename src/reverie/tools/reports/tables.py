"""A comparison as rows, for the terminal, the page and LaTeX."""

import unicodedata
from typing import Any

import numpy as np
from rich.cells import cell_len, set_cell_size

from reverie.tools.reports.comparison import MOST_GROUPS_IN_PAIRS, Comparison, Difference
from reverie.tools.reports.edits import edit_note
from reverie.tools.reports.runs import RETURN, SCORES
from reverie.tools.reports.statistics import MOST_SEEDS, Estimate

Rows = list[list[str]]  # the first is the header


def printable(text: str) -> str:
    """Escapes control characters, which could steer a terminal and are not allowed in SVG."""
    return "".join(repr(letter)[1:-1] if unicodedata.category(letter) in ("Cc", "Cs") else letter for letter in text)


def number(value: Any) -> str:
    """Formats a number to three significant digits, or in full from a thousand to a billion."""
    return f"{float(value):,.0f}" if 1000 <= abs(value) < 1e9 else f"{float(value):.3g}"


def _interval(estimate: Estimate) -> str:
    if np.isnan(estimate.low):
        return number(estimate.value)
    return f"{number(estimate.value)} ({number(estimate.low)} to {number(estimate.high)})"


def verdict_text(difference: Difference, comparison: Comparison) -> str:
    """A verdict in words, with the number of seeds that an undecided one needs."""
    word, _, _, more = difference.verdict
    if word != "undecided":
        return word if comparison.is_of_returns else {"better": "higher", "worse": "lower"}[word]
    return (
        f"undecided: about {more} more seed{'s' * (more > 1)}" if more else f"undecided: over {MOST_SEEDS:,} more seeds"
    )


def notes(comparison: Comparison) -> list[str]:
    """The sentences that explain how the runs were scored."""
    usual = "return" if comparison.score_kind == "evaluation" else "training return"
    score = SCORES[comparison.score_kind].format(usual if comparison.metric == RETURN else comparison.metric)
    lines = [
        f"A run's score is its {score}.",
        "Intervals are 95% stratified bootstrap intervals, and ± is the standard deviation. One seed has neither.",
    ]
    if comparison.unit.startswith("normalised"):
        atari = "; for Atari, random play and a human" if any(map(comparison.human_range, comparison.envs)) else ""
        lines.append(f"Within each environment, 0 is the lowest run and 1 the highest{atari}.")
    if len(comparison.differences) > 1:
        lines.append("Verdicts and p are corrected for the number of comparisons, by Holm's method.")
    for env, progress in comparison.progress.items():
        if progress < 1:
            lines.append(
                f"Some runs of {env} are unfinished, so all are scored as they stood at {progress:.0%} of their steps."
            )
    if unscored := sum(map(len, comparison.groups.values())) - len(comparison.scores):
        lines.append(f"{unscored} of the runs have not come far enough to be scored.")
    if note := edit_note([run for runs in comparison.groups.values() for run in runs]):
        lines.append(f"{note} They are kept apart; if the edit changes no result, pool them with --ignore-edits.")
    return lines


def group_rows(comparison: Comparison) -> Rows:
    """The table of groups, best first."""
    rows = [["Setting", "Runs", "Environments", f"Interquartile mean {comparison.unit}", "Mean"]]
    for name, iqm in sorted(comparison.iqm.items(), key=lambda item: -float(item[1].value)):
        strata = comparison.strata[name].values()
        mean = np.mean([scores.mean() for scores in strata])
        rows.append([name, str(sum(map(len, strata))), str(len(strata)), _interval(iqm), number(mean)])
    envs = str(len(comparison.envs))
    return rows + [[label, "published", envs, number(iqm), ""] for label, iqm in comparison.reference_iqm.items()]


def score_rows(comparison: Comparison) -> Rows:
    """The table of each environment's mean scores, as they were logged, beside any published ones."""

    def mean(scores: list[float]) -> str:
        spread = f" ± {number(np.std(scores, ddof=1))}" if len(scores) > 1 else ""
        return number(np.mean(scores)) + spread if scores else ""

    rows = [["Environment", *comparison.labels]]
    for env in comparison.envs:
        published = [number(scores[env]) if env in scores else "" for scores in comparison.references.values()]
        rows.append([env, *(mean(comparison.scores_of(name, env)) for name in comparison.groups), *published])
    return rows


def environment_rows(comparison: Comparison, env: str) -> Rows:
    """The table of one environment's scores, as they were logged, beside any published ones."""
    span = comparison.human_range(env)
    rows = [["Setting", "Runs", "Mean score", "Lowest", "Highest", *["Human-normalised"] * bool(span)]]
    counted = [(name, str(len(own)), own) for name in comparison.groups if (own := comparison.scores_of(name, env))]
    counted += [(label, "published", [own[env]]) for label, own in comparison.references.items() if env in own]
    for name, count, scores in counted:
        human = [f"{(np.mean(scores) - span[0]) / (span[1] - span[0]):.1%}"] if span else []
        rows.append([name, count, *map(number, (np.mean(scores), min(scores), max(scores))), *human])
    return rows


def difference_rows(comparison: Comparison) -> Rows:
    """The table of comparisons between groups."""
    chance = "Probability of improvement" if comparison.is_of_returns else "Probability of being higher"
    return [["Setting", "Against", "Difference", chance, "p", "Verdict"]] + [
        [
            each.group,
            each.other,
            number(each.verdict.difference),
            _interval(each.improvement),
            f"{each.verdict.p_value:.2g}",
            verdict_text(each, comparison),
        ]
        for each in comparison.differences
    ]


def shown_tables(comparison: Comparison) -> list[Rows]:
    """The tables that have something to say, for a terminal or a notebook."""
    is_narrow = len(comparison.groups) <= MOST_GROUPS_IN_PAIRS
    by_env = [score_rows(comparison)] if comparison.references or (len(comparison.envs) > 1 and is_narrow) else []
    return [rows for rows in (*by_env, group_rows(comparison), difference_rows(comparison)) if len(rows) > 1]


def as_text(comparison: Comparison) -> str:
    """The tables and notes, aligned for a terminal."""
    blocks = []
    for rows in shown_tables(comparison):
        cells = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        blocks += ["\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)]
    return "\n\n".join([*blocks, "\n".join(map(printable, notes(comparison)))])

"""A comparison as rows, for the terminal, the page and CSV."""

import csv
import io
import unicodedata
from typing import Any

import numpy as np

from reverie.tools.reports.comparison import Comparison, Difference, human_range
from reverie.tools.reports.runs import SCORES
from reverie.tools.reports.statistics import MOST_SEEDS, Estimate

Rows = list[list[str]]  # the first is the header


def printable(text: str) -> str:
    """Escapes control characters, which could steer a terminal and are not allowed in SVG."""
    return "".join(repr(letter)[1:-1] if unicodedata.category(letter) in ("Cc", "Cs") else letter for letter in text)


def number(value: Any) -> str:
    """Formats a number to three significant digits, or in full from a thousand to a billion."""
    return f"{float(value):,.0f}" if 1000 <= abs(value) < 1e9 else f"{float(value):.3g}"


def _interval(estimate: Estimate) -> str:
    return f"{number(estimate.value)} ({number(estimate.low)} to {number(estimate.high)})"


def verdict_text(difference: Difference) -> str:
    """A verdict in words, with the number of seeds that an undecided one needs."""
    word, _, _, more = difference.verdict
    if word != "undecided":
        return word
    return (
        f"undecided: about {more} more seed{'s' * (more > 1)}" if more else f"undecided: over {MOST_SEEDS:,} more seeds"
    )


def notes(comparison: Comparison) -> list[str]:
    """The sentences that explain how the runs were scored."""
    lines = [f"A run's score is its {SCORES[comparison.score_kind]}. Intervals are 95% stratified bootstrap intervals."]
    if comparison.unit == "normalised score":
        lines.append("Within each environment, 0 is the worst run and 1 the best; for Atari, random play and a human.")
    for env, progress in comparison.progress.items():
        if progress < 1:
            lines.append(
                f"Some runs of {env} are unfinished, so all are scored as they stood at {progress:.0%} of their steps."
            )
    if unscored := sum(map(len, comparison.groups.values())) - len(comparison.scores):
        lines.append(f"{unscored} of the runs have not come far enough to be scored.")
    return lines


def group_rows(comparison: Comparison) -> Rows:
    """The table of groups, best first."""
    rows = [["Setting", "Runs", "Environments", f"Interquartile mean {comparison.unit}", "Mean"]]
    for name, iqm in sorted(comparison.iqm.items(), key=lambda item: -float(item[1].value)):
        strata = comparison.strata[name].values()
        mean = np.mean([scores.mean() for scores in strata])
        rows.append([name, str(sum(map(len, strata))), str(len(strata)), _interval(iqm), number(mean)])
    return rows


def difference_rows(comparison: Comparison) -> Rows:
    """The table of comparisons between groups."""
    return [["Setting", "Against", "Difference", "Probability of improvement", "p", "Verdict"]] + [
        [
            each.group,
            each.other,
            number(each.verdict.difference),
            _interval(each.improvement),
            f"{each.verdict.p_value:.2g}",
            verdict_text(each),
        ]
        for each in comparison.differences
    ]


def as_text(comparison: Comparison) -> str:
    """The tables and notes, aligned for a terminal."""
    blocks = []
    for rows in (group_rows(comparison), difference_rows(comparison)):
        cells = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        blocks += ["\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)] * (len(rows) > 1)
    return "\n\n".join([*blocks, "\n".join(map(printable, notes(comparison)))])


def as_csv(comparison: Comparison) -> str:
    """A CSV row for each run, with its group's figures. Text is escaped so that no spreadsheet runs it."""
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(
        [
            "setting",
            "env",
            "run",
            "seed",
            "steps",
            "progress",
            "score",
            "human_normalised",
            "iqm",
            "iqm_low",
            "iqm_high",
            "verdicts",
        ]
    )
    for name, runs in comparison.groups.items():
        iqm = list(map(float, comparison.iqm[name])) if name in comparison.iqm else [None] * 3
        verdicts = "; ".join(
            f"against {each.other}: {verdict_text(each)}" for each in comparison.differences if each.group == name
        )
        for run in runs:
            score = comparison.scores.get(run)
            span = human_range(run.config["env"])
            human = (score - span[0]) / (span[1] - span[0]) if span and score is not None else None
            cells = [
                name,
                run.config["env"],
                str(run.path),
                run.config.get("seed"),
                int(run.steps),
                run.progress,
                score,
                human,
                *iqm,
                verdicts,
            ]
            writer.writerow([cell if isinstance(cell, int | float | None) else _inert(str(cell)) for cell in cells])
    return file.getvalue()


def _inert(text: str) -> str:
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)

"""A comparison as CSV. Text is escaped so that no spreadsheet runs it."""

import csv
import io
import math
from collections.abc import Iterable, Iterator

from reverie.tools.reports.comparison import Comparison
from reverie.tools.reports.tables import printable, verdict_text

_SCORE_COLUMNS = (
    *("setting", "env", "run", "seed", "steps", "progress", "score", "human_normalised"),
    *("iqm", "iqm_low", "iqm_high", "verdicts"),
)
_RUN_COLUMNS = ("setting", "env", "run", "seed", "step")


def scores_csv(comparison: Comparison) -> str:
    """A row for each run, with its group's figures."""
    rows: list[Iterable[object]] = [_SCORE_COLUMNS]
    for name, runs in comparison.groups.items():
        iqm = list(map(float, comparison.iqm[name])) if name in comparison.iqm else [None] * 3
        verdicts = "; ".join(
            f"against {each.other}: {verdict_text(each, comparison)}"
            for each in comparison.differences
            if each.group == name
        )
        for run in runs:
            score = comparison.scores.get(run)
            span = comparison.human_range(run.config["env"])
            human = (score - span[0]) / (span[1] - span[0]) if span and score is not None else None
            names = (name, run.config["env"], run.path, run.config.get("seed"))
            rows.append(map(_cell, (*names, int(run.steps), run.progress, score, human, *iqm, verdicts)))
    return _lines(rows)


def logged_rows_csv(comparison: Comparison) -> Iterator[str]:
    """A row for each run and logged step, with a column for each metric. The text comes a piece at a time."""
    runs = {run: name for name, members in comparison.groups.items() for run in members}
    metrics = list(dict.fromkeys(column for run in runs for column in run.metrics.means if column != "step"))
    yield _lines([[*_RUN_COLUMNS, *(_cell(f"logged_{name}" if name in _RUN_COLUMNS else name) for name in metrics)]])
    for run, name in runs.items():
        names = [_cell(each) for each in (name, run.config["env"], run.path, run.config.get("seed"))]
        for chunk in run.metrics.chunks():
            steps = chunk["step"].astype(int).tolist()
            columns = [chunk[metric].tolist() if metric in chunk else [None] * len(steps) for metric in metrics]
            yield _lines([*names, *map(_cell, row)] for row in zip(steps, *columns, strict=True))


def _lines(rows: Iterable[Iterable[object]]) -> str:
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(rows)
    return file.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, int | float | None):
        return None if value is None or math.isnan(value) else value
    text = str(value)
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)

"""A comparison as one HTML file, which runs no script and loads nothing."""

import html
from importlib import resources

import numpy as np

from reverie.tools.reports import tables
from reverie.tools.reports.comparison import Comparison, binned, human_range
from reverie.tools.reports.figures import MOST_PLOTTED, Figures
from reverie.tools.reports.runs import RunLog
from reverie.tools.reports.statistics import ALPHA, POWER

_SPARK_POINTS = 50
_SPARK_HEIGHT = 30
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _text(value: object) -> str:
    return html.escape(tables.printable(str(value)))


def _table(rows: tables.Rows) -> str:
    head = "".join(f"<th>{_text(cell)}</th>" for cell in rows[0])
    marks = {"better": ' class="better"', "worse": ' class="worse"'}
    body = "".join(
        "<tr>" + "".join(f"<td{marks.get(cell, '')}>{_text(cell)}</td>" for cell in row) + "</tr>" for row in rows[1:]
    )
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _figure(svg: bytes, description: str) -> str:
    text = svg.decode()
    return f'<div class="wide plot" role="img" aria-label="{_text(description)}">{text[text.index("<svg") :]}</div>'


def _spark(name: str, steps: np.ndarray, values: np.ndarray) -> str:
    means = binned(steps, values, np.linspace(0, steps[-1], _SPARK_POINTS + 1))
    places = np.flatnonzero(np.isfinite(means))
    if not len(places):
        return ""
    low = means[places].min()
    high = means[places].max()
    heights = _SPARK_HEIGHT * ((high - means[places]) / (high - low) if high > low else np.full(len(places), 0.5))
    points = " ".join(f"{x},{y:.0f}" for x, y in zip(places.tolist(), heights.tolist(), strict=True))
    return (
        f"<figure><figcaption>{_text(name)}</figcaption>"
        f'<svg viewBox="0 -1 {_SPARK_POINTS} {_SPARK_HEIGHT + 2}" preserveAspectRatio="none">'
        f'<polyline points="{points}"/></svg>'
        f"<small>{tables.number(low)} to {tables.number(high)}; "
        f"last {tables.number(means[places[-1]])}</small></figure>"
    )


def _run(run: RunLog, score: float | None) -> str:
    state = "finished" if run.progress == 1 else f"{run.progress:.0%} done"
    scored = "not scored" if score is None else f"score {tables.number(score)}"
    sparks = "".join(
        _spark(name, run.metrics["step"], values)
        for name, values in run.metrics.items()
        if name != "step" and np.isfinite(values).any()
    )
    settings = ", ".join(f"{key} = {value}" for key, value in run.config.items())
    return (
        f"<details><summary>{_text(run.path)} <small>{run.steps:,.0f} steps, {state}, {scored}</small></summary>"
        f'<div class="sparks">{sparks}</div><p><small>{_text(settings)}</small></p></details>'
    )


def _environment_rows(comparison: Comparison, env: str) -> tables.Rows:
    span = human_range(env)
    rows = [["Setting", "Runs", "Mean score", "Lowest", "Highest", *["Human-normalised"] * bool(span)]]
    for name in comparison.groups:
        if scores := [comparison.scores[run] for run in comparison.runs_of(name, env) if run in comparison.scores]:
            human = [f"{(np.mean(scores) - span[0]) / (span[1] - span[0]):.1%}"] if span else []
            rows.append(
                [name, str(len(scores)), *map(tables.number, (np.mean(scores), min(scores), max(scores))), *human]
            )
    return rows


def as_page(comparison: Comparison, warnings: list[str]) -> str:
    """The whole report as the text of an HTML page."""
    figures = Figures(comparison)
    envs = comparison.envs
    runs = sum(map(len, comparison.groups.values()))
    title = f"{runs} run{'s' * (runs > 1)} on {envs[0] if len(envs) == 1 else f'{len(envs)} environments'}"
    notes = tables.notes(comparison) + [f"The plots show the best {MOST_PLOTTED} settings."] * (
        len(comparison.groups) > MOST_PLOTTED
    )
    first = [figures.curves(envs[0])] * (len(envs) == 1)
    parts = [f"<h1>{_text(title)}</h1><p>{_text(' '.join(notes))}</p>"]
    parts += [f'<p class="warning">{_text(warning)}</p>' for warning in warnings]
    parts.append(
        _figure(
            figures.render([*first, figures.summary], "svg"),
            "The scores of each setting, which the tables below also give",
        )
    )
    if comparison.differences:
        parts += [
            "<h2>Verdicts</h2>",
            _table(tables.difference_rows(comparison)),
            f"<p><small>Welch's t-test on the mean {comparison.unit}. "
            f"Of pairs that are truly equal, it calls {ALPHA:.0%} better or worse. "
            f"More seeds, for each side, would have an {POWER:.0%} chance "
            "to confirm a difference of the size seen.</small></p>",
        ]
    parts += ["<h2>Settings</h2>", _table(tables.group_rows(comparison))]
    for env in envs:
        parts += [f"<h2>{_text(env)}</h2>", _table(_environment_rows(comparison, env))]
        if not first:
            parts.append(_figure(figures.render([figures.curves(env)], "svg"), f"Learning curves on {env}"))
    parts.append("<h2>Each run</h2>")
    for name, members in comparison.groups.items():
        parts += [f"<h3>{_text(name)}</h3>", *(_run(run, comparison.scores.get(run)) for run in members)]
    style = (resources.files("reverie.tools.reports") / "page.css").read_text("utf-8")
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_text(title)}</title><style>{style}</style></head><body>\n" + "\n".join(parts) + "\n</body></html>\n"
    )

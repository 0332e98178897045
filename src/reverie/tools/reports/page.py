"""A comparison as HTML that runs no script and loads nothing: a page of its own, or a notebook's cell."""

import contextlib
import html
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from reverie.core.errors import InputError
from reverie.tools.reports import tables
from reverie.tools.reports.comparison import Comparison, binned, compare
from reverie.tools.reports.figures import MOST_PLOTTED, Figures
from reverie.tools.reports.runs import RETURN, RunLog, read_runs
from reverie.tools.reports.statistics import ALPHA, POWER

_SPARK_POINTS = 50
_SPARK_HEIGHT = 30
_PLOTTED = "The scores of each setting, which the tables below also give"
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
        f'<polyline points="{points}" fill="none" stroke="#0072b2" vector-effect="non-scaling-stroke"/></svg>'
        f"<small>{tables.number(low)} to {tables.number(high)}; "
        f"last {tables.number(means[places[-1]])}</small></figure>"
    )


def _run(run: RunLog, score: float | None) -> str:
    state = "finished" if run.progress == 1 else f"{run.progress:.0%} done"
    scored = "not scored" if score is None else f"score {tables.number(score)}"
    sparks = "".join(
        _spark(name, run.metrics.means["step"], values)
        for name, values in run.metrics.means.items()
        if name != "step" and np.isfinite(values).any()
    )
    settings = ", ".join(f"{key} = {value}" for key, value in run.config.items())
    return (
        f"<details><summary>{_text(run.path)} <small>{run.steps:,.0f} steps, {state}, {scored}</small></summary>"
        f'<div class="sparks">{sparks}</div><p><small>{_text(settings)}</small></p></details>'
    )


def _environment_rows(comparison: Comparison, env: str) -> tables.Rows:
    span = comparison.human_range(env)
    rows = [["Setting", "Runs", "Mean score", "Lowest", "Highest", *["Human-normalised"] * bool(span)]]
    counted = [(name, str(len(own)), own) for name in comparison.groups if (own := comparison.scores_of(name, env))]
    counted += [(label, "published", [own[env]]) for label, own in comparison.references.items() if env in own]
    for name, count, scores in counted:
        human = [f"{(np.mean(scores) - span[0]) / (span[1] - span[0]):.1%}"] if span else []
        rows.append([name, count, *map(tables.number, (np.mean(scores), min(scores), max(scores))), *human])
    return rows


def as_cell(comparison: Comparison, panels: Sequence[str], warn: Callable[[str], None]) -> str:
    """The plots and tables, for a notebook."""
    notes = f"<p><small>{_text(' '.join(tables.notes(comparison)))}</small></p>"
    return _plots(comparison, panels, warn) + "".join(map(_table, tables.shown_tables(comparison))) + notes


def folder_as_cell(folder: Path, facts: Mapping[str, object]) -> str:
    """The learning curves of the runs in a folder, if they have any yet, above a table of `facts`."""
    plots = ""
    with contextlib.suppress(InputError):
        plots = _plots(compare(read_runs([folder], _ignore), "final", _ignore), ("steps", "time"), _ignore)
    cells = [tables.number(value) if isinstance(value, float) else str(value) for value in facts.values()]
    return plots + _table([list(facts), cells])


def _ignore(warning: str) -> None:
    pass


def _plots(comparison: Comparison, panels: Sequence[str], warn: Callable[[str], None]) -> str:
    try:
        figures = Figures(comparison, panels, warn)
    except InputError as error:  # without Matplotlib, each group's first run stands for it
        logs = {name: runs[0].metrics.means for name, runs in comparison.groups.items()}
        sparks = "".join(_spark(name, log["step"], log[RETURN]) for name, log in logs.items())
        return f'<div style="max-width: 320px">{sparks}</div><p><small>{_text(error)}</small></p>'
    return _figure(figures.render(figures.panels, "svg"), _PLOTTED)


def as_page(figures: Figures, warnings: list[str]) -> str:
    """The whole report as the text of an HTML page."""
    comparison = figures.comparison
    envs = comparison.envs
    runs = sum(map(len, comparison.groups.values()))
    title = f"{runs} run{'s' * (runs > 1)} on {envs[0] if len(envs) == 1 else f'{len(envs)} environments'}"
    notes = tables.notes(comparison) + [f"The plots show the best {MOST_PLOTTED} settings."] * (
        len(comparison.groups) > MOST_PLOTTED
    )
    first = [panel for panel in figures.panels if len(envs) == 1 or not panel.env]
    parts = [f"<h1>{_text(title)}</h1><p>{_text(' '.join(notes))}</p>"]
    parts += [f'<p class="warning">{_text(warning)}</p>' for warning in warnings]
    if first:
        parts.append(_figure(figures.render(first, "svg"), _PLOTTED))
    if comparison.differences:
        parts += [
            "<h2>Verdicts</h2>",
            _table(tables.difference_rows(comparison)),
            f"<p><small>Welch's t-test on the mean {_text(comparison.unit)}. "
            f"If all settings were truly equal, the chance of any verdict but undecided would be {ALPHA:.0%}. "
            f"More seeds, for each side, would have an {POWER:.0%} chance "
            "to confirm a difference of the size seen.</small></p>",
        ]
    parts += ["<h2>Settings</h2>", _table(tables.group_rows(comparison))]
    for env in envs:
        parts += [f"<h2>{_text(env)}</h2>", _table(_environment_rows(comparison, env))]
        if own := [panel for panel in figures.panels if panel.env == env and panel not in first]:
            parts.append(_figure(figures.render(own, "svg"), f"Learning curves on {env}"))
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

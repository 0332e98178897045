"""A comparison as HTML that runs no script and loads nothing: a page of its own, or a notebook's cell."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from reverie.core.errors import InputError
from reverie.tools.reports import statistics, tables
from reverie.tools.reports.comparison import Comparison, binned, compare
from reverie.tools.reports.figures import MOST_PLOTTED, Figures, Panel
from reverie.tools.reports.runs import RETURN, RunLog, read_runs
from reverie.tools.reports.style import Style

_SPARK_POINTS = 50
_SPARK_HEIGHT = 30

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("reverie.tools", "reports"),
    autoescape=True,
    finalize=lambda value: value if hasattr(value, "__html__") else tables.printable(str(value)),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"number": tables.number, "percent": "{:.0%}".format}


class _Picture(str):
    """An SVG that Matplotlib has written, and so escaped."""

    def __html__(self) -> str:
        return self[self.index("<svg") :]


def as_page(figures: Figures, warnings: list[str]) -> str:
    """The whole report as the text of an HTML page."""
    comparison = figures.comparison
    envs = comparison.envs
    runs = sum(map(len, comparison.groups.values()))
    notes = tables.notes(comparison)
    if len(comparison.groups) > MOST_PLOTTED:
        notes.append(f"The plots show the best {MOST_PLOTTED} settings.")
    first = [panel for panel in figures.panels if len(envs) == 1 or not panel.env]
    others = [panel for panel in figures.panels if panel not in first]
    return _TEMPLATES.get_template("page.html").render(
        title=f"{runs} run{'s' * (runs > 1)} on {envs[0] if len(envs) == 1 else f'{len(envs)} environments'}",
        notes=notes,
        warnings=warnings,
        overview=_picture(figures, first),
        curves={env: _picture(figures, [panel for panel in others if panel.env == env]) for env in envs},
        comparison=comparison,
        sparks_of=_sparks_of,
        statistics=statistics,
        tables=tables,
    )


def as_cell(
    comparison: Comparison | None,
    panels: Sequence[str],
    style: Style,
    warn: Callable[[str], None],
    shown: Sequence[tables.Rows],
    notes: Sequence[str],
) -> str:
    """The plots above the `shown` tables, for a notebook."""
    svg = None
    sparks = []
    if comparison:
        try:
            figures = Figures(comparison, panels, style, warn)
            svg = _picture(figures, figures.panels)
        except InputError as error:  # without Matplotlib, each group's first run stands for it
            sparks = [_spark(name, runs[0], RETURN) for name, runs in comparison.groups.items()]
            notes = [*notes, str(error)]
    return _TEMPLATES.get_template("cell.html").render(svg=svg, sparks=sparks, tables=shown, notes=notes)


def folder_as_cell(folder: Path, facts: Mapping[str, object]) -> str:
    """The learning curves of the runs in a folder, if they have any yet, above a table of `facts`."""
    comparison = None
    with contextlib.suppress(InputError):
        comparison = compare(read_runs([folder], _ignore), "final", _ignore)
    cells = [tables.number(value) if isinstance(value, float) else str(value) for value in facts.values()]
    return as_cell(comparison, ("steps", "time"), Style(), _ignore, [[list(facts), cells]], ())


def _ignore(warning: str) -> None:
    pass


def _picture(figures: Figures, panels: Sequence[Panel]) -> _Picture | None:
    return _Picture(figures.render(panels, "svg").decode()) if panels else None


def _sparks_of(run: RunLog) -> list[dict[str, Any]]:
    return [_spark(name, run, name) for name in run.metrics.means if name != "step" and run.metrics.has(name)]


def _spark(name: str, run: RunLog, column: str) -> dict[str, Any]:
    """A small line of a logged column, as the template draws it."""
    steps = run.metrics.means["step"]
    means = binned(steps, run.metrics.means[column], np.linspace(0, steps[-1], _SPARK_POINTS + 1))
    places = np.flatnonzero(np.isfinite(means))
    means = means[places] if len(places) else np.full(1, np.nanmean(run.metrics.means[column]))
    low = means.min()
    high = means.max()
    heights = _SPARK_HEIGHT * ((high - means) / (high - low) if high > low else np.full(len(means), 0.5))
    return {
        "name": name,
        "box": f"0 -1 {_SPARK_POINTS} {_SPARK_HEIGHT + 2}",
        "points": " ".join(f"{x},{y:.0f}" for x, y in zip(places, heights, strict=False)),
        "low": low,
        "high": high,
        "last": means[-1],
    }

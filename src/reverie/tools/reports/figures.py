"""A comparison's plots, for the page and for papers."""

import io
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from reverie.core.errors import import_extra
from reverie.tools.reports import statistics
from reverie.tools.reports.comparison import Comparison
from reverie.tools.reports.tables import printable

MOST_PLOTTED = 16  # settings; the tables hold all
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a8a8a")
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "reverie",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}

Row = Callable[[Any, Any], None]  # draws on two axes


def _short(label: str) -> str:
    return "\n".join(textwrap.wrap(printable(label), 36, max_lines=3, placeholder="…"))


class Figures:
    """Draws a comparison's plots, with one colour and line style for each group."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.matplotlib = import_extra("matplotlib", "report", "Plotting a report")
        best = sorted(comparison.iqm, key=lambda name: -float(comparison.iqm[name].value))
        self.ranked = best[:MOST_PLOTTED]
        shown = [name for name in comparison.groups if name in self.ranked or len(comparison.groups) <= MOST_PLOTTED]
        self.styles = {
            name: {"color": _COLOURS[index % len(_COLOURS)], "linestyle": "-" if index < len(_COLOURS) else "--"}
            for index, name in enumerate(shown)
        }

    def render(self, rows: list[Row], file_format: str) -> bytes:
        """Draws rows of two plots above one legend, and returns the file's bytes."""
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D

        file = io.BytesIO()
        with self.matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # a browser has fonts of its own
            figure = Figure(figsize=(10, 0.3 + 0.2 * -(-len(self.styles) // 4) + 3 * len(rows)), layout="constrained")
            for draw, axes in zip(rows, figure.subplots(len(rows), 2, squeeze=False), strict=True):
                draw(*axes)
            lines = [Line2D([], [], **style) for style in self.styles.values()]  # type: ignore[arg-type]
            figure.legend(lines, list(map(_short, self.styles)), loc="outside lower center", ncols=4, frameon=False)
            figure.savefig(
                file,
                format=file_format,
                dpi=150,
                metadata={"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(file_format),
            )
        return file.getvalue()

    def _band(self, axes: Any, name: str, x: np.ndarray, estimate: statistics.Estimate) -> None:
        axes.plot(
            x,
            estimate.value,
            linewidth=1.5,
            marker="." * bool(np.isfinite(estimate.value).sum() < 2),
            **self.styles[name],
        )
        axes.fill_between(x, estimate.low, estimate.high, color=self.styles[name]["color"], alpha=0.12, linewidth=0)

    def curves(self, env: str) -> Row:
        """The row of one environment's learning curves, against steps and against wall time."""

        def draw(*both: Any) -> None:
            from matplotlib.ticker import EngFormatter

            for axes, axis, title in zip(
                both, ("step", "wall_time"), ("environment steps", "wall time, s"), strict=True
            ):
                for name in self.styles:
                    if curve := self.comparison.curve(name, env, axis):
                        self._band(axes, name, *curve)
                axes.set(title=printable(env)[-60:], xlabel=title, ylabel="mean training return")
            both[0].xaxis.set_major_formatter(EngFormatter(sep=""))

        return draw

    def summary(self, means: Any, profiles: Any) -> None:
        """Draws the row of interquartile means and performance profiles."""
        comparison = self.comparison
        scores = np.concatenate([scores for own in comparison.strata.values() for scores in own.values()])
        margin = 0.03 * (np.ptp(scores) or 1)
        thresholds = np.linspace(scores.min() - margin, scores.max() + margin, 100)
        for place, name in enumerate(self.ranked):
            strata = list(comparison.strata[name].values())
            value, low, high = comparison.iqm[name]
            colour = self.styles[name]["color"]
            means.barh(place, high - low, 0.6, low, color=colour, alpha=0.35)
            means.vlines(value, place - 0.35, place + 0.35, colour, linewidth=2)
            means.plot(pooled := np.concatenate(strata), np.full(len(pooled), place), ".", color=colour, markersize=3)
            self._band(
                profiles,
                name,
                thresholds,
                statistics.bootstrap(lambda each: statistics.performance_profile(each, thresholds), strata),
            )
        means.set_yticks(range(len(self.ranked)), list(map(_short, self.ranked)))
        means.set(title="Interquartile mean, and each run", xlabel=comparison.unit, xlim=thresholds[[0, -1]])
        means.invert_yaxis()
        profiles.set(title="Performance profile", xlabel=f"{comparison.unit} τ", ylabel="share of runs above τ")

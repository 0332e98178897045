"""A comparison's plots, for the page and for papers."""

import functools
import io
import itertools
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from reverie.core.errors import InputError, import_extra
from reverie.tools.reports import statistics
from reverie.tools.reports.comparison import Comparison
from reverie.tools.reports.fonts import fonts_for
from reverie.tools.reports.runs import RETURN
from reverie.tools.reports.style import Style
from reverie.tools.reports.tables import printable

MOST_PLOTTED = 16  # settings; the tables hold all
_TWO_PANELS_INCHES = 5
PANELS = ("steps", "time", "iqm", "profile")
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a8a8a")
_REFERENCE_DASHES = (":", "-.", (0, (6, 4)), (0, (1, 4)))
_AXIS_TITLES = {"step": "environment steps", "wall_time": "wall time, s"}
_COLUMN_TITLES = {RETURN: "mean training return", "mean_return": "mean evaluation return"}
_TOO_SMALL = (
    "The plots and their text do not fit in that figure_size. Enlarge it, shorten labels, or draw fewer panels."
)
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


class Panel(NamedTuple):
    """One plot."""

    name: str  # one of `PANELS`, or a logged column
    env: str  # empty if it sums up all environments
    draw: Callable[[Any], None]  # on Matplotlib's axes


class Figures:
    """Draws a comparison's plots, with one colour and line style for each group."""

    def __init__(self, comparison: Comparison, names: Sequence[str], style: Style, warn: Callable[[str], None]) -> None:
        """`names` are those of the panels. A curve has one panel for each environment."""
        self.comparison = comparison
        self.style = style
        self.warn = warn
        self.matplotlib = import_extra("matplotlib", "report", "Plotting a report")
        best = sorted(comparison.iqm, key=lambda name: -float(comparison.iqm[name].value))
        self.ranked = best[:MOST_PLOTTED]
        shown = [name for name in comparison.groups if name in self.ranked or len(comparison.groups) <= MOST_PLOTTED]
        self.styles = {
            name: {"color": _COLOURS[index % len(_COLOURS)], "linestyle": "-" if index < len(_COLOURS) else "--"}
            for index, name in enumerate(shown)
        }
        looks = itertools.product(("#555555", "#b07aa1"), _REFERENCE_DASHES)
        self.reference_styles = {
            label: {"color": colour, "linestyle": dashes}
            for label, (colour, dashes) in zip(comparison.references, looks, strict=False)
        }
        summaries = {"iqm": self._means, "profile": self._profiles}
        self.panels = [
            Panel(name, env, functools.partial(self._curves, name, env))
            for env in comparison.envs
            for name in names
            if name not in summaries
        ]
        self.panels += [Panel(name, "", summaries[name]) for name in names if name in summaries]
        texts = (*shown, *comparison.references, *comparison.envs, *names, comparison.metric)
        self.fonts, self.missing_letters = fonts_for("".join(texts))
        self._escapes: dict[int, str] = {}

    def render(self, panels: Sequence[Panel], file_format: str, size: tuple[float, float] | None = None) -> bytes:
        """Draws the panels in rows of two above one legend, and returns the file's bytes. `size` is in inches."""
        from matplotlib.figure import Figure

        # An SVG holds text, and its viewer has fonts of its own.
        missing = "" if file_format == "svg" else self.missing_letters
        self._escapes = {ord(letter): ascii(letter)[1:-1] for letter in missing}
        if missing:
            self.warn(
                f"No installed font has {missing[:20]}, so a figure shows their codes. Install a font for them, "
                "such as Noto Sans, or write .svg."
            )
        columns = 1 if size and size[0] < _TWO_PANELS_INCHES else min(len(panels), 2)
        rows = -(-len(panels) // columns)
        file = io.BytesIO()
        settings: Any = _STYLE | {"font.family": [*self.fonts, "sans-serif"]}
        with self.matplotlib.rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            warnings.filterwarnings("error" if size else "default", "constrained_layout not applied")
            figure = Figure(figsize=size or (5 * columns, 3 * rows), layout="constrained")
            for place, panel in enumerate(panels, 1):
                panel.draw(figure.add_subplot(rows, columns, place))
            legend = self._legend(figure, 2 * columns)
            if not size:
                figure.set_figheight(3 * rows + 0.2 + legend.height / figure.dpi)
            metadata: Any = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(file_format)
            try:
                figure.savefig(file, format=file_format, dpi=150, metadata=metadata)
            except UserWarning as warning:
                raise InputError(_TOO_SMALL) from warning
            if size and not _fits(figure):
                raise InputError(_TOO_SMALL)
        return file.getvalue()

    def _legend(self, figure: Any, most_columns: int) -> Any:
        """Adds it with as many columns as fit, and returns its box."""
        from matplotlib.lines import Line2D

        entries = [*self.styles.items(), *self.reference_styles.items()]
        lines = [Line2D([], [], **style) for _, style in entries]  # type: ignore[arg-type]
        labels = [self._short(name) for name, _ in entries]
        for columns in range(most_columns, 0, -1):
            figure.legends.clear()
            legend = figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)
            for text in legend.get_texts():
                text.set_parse_math(self.style.maths)
            if legend.get_window_extent().width <= figure.bbox.width:
                break
        return legend.get_window_extent()

    def _text(self, text: str) -> str:
        return printable(text).translate(self._escapes)

    def _short(self, label: str) -> str:
        if len(self.style.pieces(label)) > 1:  # a formula cannot be broken
            return self._text(label)
        return "\n".join(textwrap.wrap(self._text(label), 36, max_lines=3, placeholder="…"))

    def _band(self, axes: Any, name: str, x: np.ndarray, estimate: statistics.Estimate) -> None:
        marker = "." * bool(np.isfinite(estimate.value).sum() < 2)
        axes.plot(x, estimate.value, linewidth=1.5, marker=marker, **self.styles[name])
        axes.fill_between(x, estimate.low, estimate.high, color=self.styles[name]["color"], alpha=0.12, linewidth=0)

    def _curves(self, panel: str, env: str, axes: Any) -> None:
        from matplotlib.ticker import EngFormatter

        comparison = self.comparison
        axis = "wall_time" if panel == "time" else "step"
        column = comparison.metric if panel in PANELS else panel
        for name in self.styles:
            if curve := comparison.curve(name, env, axis, column, self.style.smooth):
                self._band(axes, name, *curve)
        if column == comparison.metric or {column, comparison.metric} <= _COLUMN_TITLES.keys():
            for label, scores in comparison.references.items():
                if env in scores:
                    axes.axhline(scores[env], linewidth=1.2, **self.reference_styles[label])
        title = self._text(_COLUMN_TITLES.get(column, column)) + "\n(smoothed)" * bool(self.style.smooth)
        axes.set(title=self._text(env[-60:]), xlabel=_AXIS_TITLES[axis], ylabel=title)
        if axis == "step":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    def _thresholds(self) -> np.ndarray:
        scores = np.concatenate([scores for own in self.comparison.strata.values() for scores in own.values()])
        margin = 0.03 * (np.ptp(scores) or 1)
        return np.linspace(scores.min() - margin, scores.max() + margin, 100)

    def _means(self, axes: Any) -> None:
        comparison = self.comparison
        axes.use_sticky_edges = False
        for place, name in enumerate(self.ranked):
            value, low, high = comparison.iqm[name]
            colour = self.styles[name]["color"]
            if np.isfinite(low):
                axes.barh(place, high - low, 0.6, low, color=colour, alpha=0.35)
            axes.vlines(value, place - 0.35, place + 0.35, colour, linewidth=2)
            pooled = np.concatenate(list(comparison.strata[name].values()))
            axes.plot(pooled, np.full(len(pooled), place), ".", color=colour, markersize=3)
        for label, published in comparison.reference_iqm.items():
            axes.axvline(published, linewidth=1.2, **self.reference_styles[label])
        axes.set_yticks(range(len(self.ranked)), list(map(self._short, self.ranked)), parse_math=self.style.maths)
        axes.set_title("Interquartile mean, and each run", wrap=True)
        axes.set_xlabel(self._text(comparison.unit))
        axes.invert_yaxis()

    def _profiles(self, axes: Any) -> None:
        thresholds = self._thresholds()
        profile = functools.partial(statistics.performance_profile, thresholds=thresholds)
        for name in self.ranked:
            strata = list(self.comparison.strata[name].values())
            self._band(axes, name, thresholds, statistics.bootstrap(profile, strata))
        unit = self._text(self.comparison.unit)
        axes.set(title="Performance profile", xlabel=f"{unit} τ", ylabel="share of runs above τ")


def _fits(figure: Any) -> bool:
    """Whether all that is drawn lies within the figure, and leaves each plot some room."""
    drawn = figure.get_tightbbox().padded(-0.02)
    is_inside = all(figure.bbox_inches.contains(*corner) for corner in drawn.corners())
    return is_inside and all(min(axes.bbox.size) > 0.4 * figure.dpi for axes in figure.axes)

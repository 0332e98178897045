"""Compares run folders, and writes the result as text, a page, tables or figures."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from reverie.core.console import Console
from reverie.core.errors import InputError, suggest
from reverie.storage.files import require_suffix, write_atomically
from reverie.tools.reports.comparison import Comparison, compare
from reverie.tools.reports.figures import PANELS, Figures, Panel
from reverie.tools.reports.latex import as_latex
from reverie.tools.reports.page import as_cell, as_page
from reverie.tools.reports.runs import RETURN, SCORES, Paths, as_paths, logged_columns, read_runs
from reverie.tools.reports.spreadsheets import logged_rows_csv, scores_csv
from reverie.tools.reports.style import Style
from reverie.tools.reports.tables import as_text, notes, printable, shown_tables

FIGURES = (".svg", ".pdf", ".png")
_RUN_TABLES = ("metrics.csv", "evaluations.csv", "cloning.csv")


class Report(str):
    """A report's tables, as text. A notebook shows its curves and tables instead."""

    html: Callable[[], str]

    def _repr_html_(self) -> str:
        return self.html()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def report(
    *runs: Paths,
    out: Paths = (),
    score: str = "final",
    metric: str = RETURN,
    labels: Mapping[str | os.PathLike[str], str] | Sequence[str] = (),
    baseline: str = "",
    panels: str | Sequence[str] = (),
    reference: Paths = (),
    tidy: str | os.PathLike[str] | None = None,
    separate: bool = False,
    separate_tables: bool = False,
    maths: bool = False,
    figure_size: str | Sequence[float] | None = None,
    smooth: float = 0.0,
    ignore_edits: bool = False,
    quiet: bool = False,
) -> Report:
    """Compares the runs in these folders, or lists of folders, at any depth. Prints the tables, and returns them.

    Each `out` is an .html page, a .csv or .tex table, or the figures as .svg, .pdf or .png: with `separate`, a file
    for each panel. `tidy` is a .csv file with a row for each run and logged step.
    `score` is the `final` or `mean` value of the logged column `metric`, or the latest `evaluation`.
    `labels` maps a setting's name, or a folder, to what it is called. `baseline` names the setting that the others are
    tested against. `panels` are `steps`, `time`, `iqm`, `profile`, or logged columns. `reference` is a .csv file of
    published scores, with the columns env, label and score.
    With `separate_tables`, each table gets a .tex file of its own. With `maths`, what a label has between dollar signs
    is a formula. `figure_size` is the width and height of each figure's file, in inches. `smooth` is the share of a
    curve, up to 0.5, that each of its points averages. `ignore_edits` pools runs from before and after an edit.
    """
    paths = as_paths(out, "out")
    tidy_paths = as_paths(tidy or (), "tidy")
    references = as_paths(reference, "reference")
    suffixes = _checked_suffixes(paths, tidy_paths, references)
    style = Style.of(maths, figure_size, smooth)
    require_an_out(paths, FIGURES, "figures", separate=separate, figure_size=figure_size is not None)
    require_an_out(paths, (".tex",), "LaTeX", separate_tables=separate_tables)
    if score not in SCORES:
        raise InputError(f"Unknown score '{score}'.{suggest(str(score), SCORES)}")
    console = Console(quiet=quiet)
    warnings = []

    @functools.cache
    def warn(message: str) -> None:
        warnings.append(message)
        console.warn(printable(message))

    found = read_runs(as_paths(runs, "runs"), warn)
    if ignore_edits:
        found = [dataclasses.replace(run, code=None) for run in found]
    columns = logged_columns(found)
    asked = [panels] if isinstance(panels, str) else panels
    panel_names = list(dict.fromkeys(_known(name, "panel", [*PANELS, *columns]) for name in asked or PANELS))
    metric = _known(metric, "metric", columns)
    comparison = compare(found, score, warn, metric=metric, labels=labels, baseline=baseline, references=references)
    style.require_sound(comparison.labels)
    result = Report(as_text(comparison))
    result.html = lambda: as_cell(comparison, panel_names, style, warn, shown_tables(comparison), notes(comparison))
    console.say(result)

    def write(path: Path, data: bytes | Iterable[bytes]) -> None:
        write_atomically(path, data)
        console.say(f"Wrote {path}")

    for path, suffix in zip(paths, suffixes, strict=True):
        if suffix in FIGURES:
            figures = Figures(comparison, panel_names, style, warn)
            files = _files_apart(path, figures.panels, comparison) if separate else {path: figures.panels}
            for file, some in files.items():
                write(file, figures.render(some, suffix[1:], style.size))
        elif suffix == ".html":
            write(path, as_page(Figures(comparison, panel_names, style, warn), warnings).encode())
        elif suffix == ".tex":
            for ending, text in as_latex(comparison, style, apart=separate_tables).items():
                write(path.with_stem(path.stem + ending), text.encode())
        else:
            write(path, scores_csv(comparison).encode())
    for path in tidy_paths:
        write(path, map(str.encode, logged_rows_csv(comparison)))
    return result


def require_an_out(paths: Sequence[Path], suffixes: Sequence[str], what: str, **options: object) -> None:
    """Refuses the `options` that are set, if no output is of the kind that they affect."""
    for name, is_set in options.items():
        if is_set and not any(path.suffix.lower() in suffixes for path in paths):
            raise InputError(f"{name} is for {what}. Add an out that ends in {' or '.join(suffixes)}.")


def _checked_suffixes(paths: list[Path], tidy: list[Path], references: list[Path]) -> list[str]:
    """Those of `paths`. Refuses outputs that would overwrite an input, or each other."""
    suffixes = [require_suffix(path, ".html", ".csv", ".tex", *FIGURES) for path in paths]
    for path in tidy:
        require_suffix(path, ".csv")
        if path.resolve() in map(Path.resolve, paths):
            raise InputError(f"{path} is given as both out and tidy. Choose another name for one.")
    for path in (*paths, *tidy):
        if path.name in _RUN_TABLES and path.with_name("config.toml").exists():
            raise InputError(f"{path} is a run's own log. Choose another out.")
        if path.resolve() in map(Path.resolve, references):
            raise InputError(f"{path} holds the published scores. Choose another out.")
    return suffixes


def _known(name: str, what: str, known: Sequence[str]) -> str:
    if (plain := str(name).strip().lower()) not in known:
        hint = " A run logs an info_ column only with --log-info KEY." if plain.startswith("info_") else ""
        raise InputError(f"Unknown {what} '{name}': no run has logged such a column.{suggest(plain, known)}{hint}")
    return plain


def _files_apart(path: Path, panels: Sequence[Panel], comparison: Comparison) -> dict[Path, list[Panel]]:
    """`figure.pdf` becomes `figure-steps.pdf`, or with several environments `figure-steps-CartPole-v1.pdf`."""
    files: dict[Path, list[Panel]] = {}
    for panel in panels:
        env = panel.env[-80:] if len(comparison.envs) > 1 else ""
        ending = re.sub(r"[^\w-]+", "-", f"-{panel.name}-{env}").rstrip("-")
        files.setdefault(path.with_stem(path.stem + ending), []).append(panel)
    return files

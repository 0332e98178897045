"""Compares run folders, and writes the result as text, a page, a table or figures."""

import os
from collections.abc import Sequence
from pathlib import Path

from reverie.core.console import Console
from reverie.core.errors import InputError, suggest
from reverie.runs.files import require_suffix, write_atomically
from reverie.tools.reports.comparison import compare
from reverie.tools.reports.figures import Figures
from reverie.tools.reports.page import as_page
from reverie.tools.reports.runs import SCORES, read_runs
from reverie.tools.reports.tables import as_csv, as_text, printable

PathLike = str | os.PathLike[str]
_RUN_TABLES = ("metrics.csv", "evaluations.csv", "cloning.csv")


def report(*runs: PathLike, out: PathLike | Sequence[PathLike] = (), score: str = "final", quiet: bool = False) -> str:
    """Compares the runs in these folders, at any depth. Prints the tables, and returns them as text.

    Each `out` is an .html page, a .csv table, or the figures as .svg, .pdf or .png.
    `score` is `final` or `mean` training return, or the latest `evaluation`.
    """
    paths = [Path(path).expanduser() for path in ([out] if isinstance(out, str | os.PathLike) else out)]
    suffixes = [require_suffix(path, ".html", ".csv", ".svg", ".pdf", ".png") for path in paths]
    for path in paths:
        if path.name in _RUN_TABLES and path.with_name("config.toml").exists():
            raise InputError(f"{path} is a run's own log. Choose another out.")
    if score not in SCORES:
        raise InputError(f"Unknown score '{score}'.{suggest(score, SCORES)}")
    console = Console(quiet=quiet)
    warnings = []

    def warn(message: str) -> None:
        warnings.append(message)
        console.warn(printable(message))

    comparison = compare(read_runs([Path(run).expanduser() for run in runs], warn), score, warn)
    console.say(text := as_text(comparison))
    for path, suffix in zip(paths, suffixes, strict=True):
        if suffix == ".html":
            data = as_page(comparison, warnings).encode()
        elif suffix == ".csv":
            data = as_csv(comparison).encode()
        else:
            figures = Figures(comparison)
            data = figures.render([*map(figures.curves, comparison.envs), figures.summary], suffix[1:])
        write_atomically(path, data)
        console.say(f"Wrote {path}")
    return text

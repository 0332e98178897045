"""Runs a paper's protocol as a sweep, and reports it beside the published scores."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from reverie.core.console import Console
from reverie.core.errors import InputError
from reverie.storage.config_file import with_plain_keys
from reverie.tools.papers.protocols import Paper
from reverie.tools.sweeps.driver import SweepResult, run_sweep
from reverie.tools.sweeps.file import Sweep


def reproduce_paper(
    paper: Paper,
    *,
    envs: Sequence[str],
    seeds: int | None,
    changes: dict[str, Any],
    out: Path | None,
    engine: str,
    jobs: int | None,
    console: Console,
) -> SweepResult:
    """`changes` go on top of the protocol's sweep file. The report is written into the sweep's folder."""
    from reverie.tools.reports.report import report  # which no other command of the API needs

    changes = with_plain_keys(changes)
    for name in sorted(changes.keys() & {"env", "seed", "grid", "search"}):
        raise InputError(f"The protocol sets {name}. Choose its tasks with envs, and a number of seeds with seeds.")
    grid = {"env": paper.tasks(envs), "seed": list(range(1, seeds + 1)) if seeds else paper.sweep["grid"]["seed"]}
    sweep = Sweep.of({"out": f"runs/{paper.name}"} | paper.sweep | changes | {"grid": grid}, paper.name, out)
    if changed := sorted(changes.keys() - {"slurm", "device", "threads", "time_limit", "ignore_edits"}):
        console.warn(f"The published scores are of the protocol as it stands, without your {', '.join(changed)}.")
    result = run_sweep(sweep, engine, jobs, console)
    files = ["report.csv", "report.tex", *["report.html"] * bool(find_spec("matplotlib"))]
    try:
        report(
            [folder for folder in (*result.finished, *result.failed) if folder.is_dir()],
            out=[sweep.out / name for name in files],
            score=paper.score,
            panels=("steps", "mean_return", "iqm") if paper.score == "evaluation" else (),
            reference=paper.published,
            quiet=console.quiet,
        )
    except InputError as error:
        console.warn(f"There is no report yet. {error}")
    return result

"""The functions that start many runs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reverie.config.fields import Field, Rule, coerce
from reverie.core.console import Console
from reverie.core.entry import command
from reverie.core.errors import InputError
from reverie.storage.config_file import read_config_file
from reverie.tools.papers.protocols import Paper
from reverie.tools.papers.reproduce import reproduce_paper
from reverie.tools.sweeps.driver import SweepResult, run_sweep
from reverie.tools.sweeps.file import Sweep

PathLike = str | os.PathLike[str]
_JOBS = Field("jobs", int, None, Rule("", low=1, high=10_000))


@command
def sweep(
    file: PathLike | Mapping[str, Any],
    *,
    engine: str = "local",
    jobs: int | None = None,
    out: PathLike | None = None,
    quiet: bool = False,
) -> SweepResult:
    """Runs what is left of a sweep's runs, `jobs` at a time. `file` is a sweep file, or a dict of what one holds.

    `out` stands in for the file's. The result has `path`, `finished`, `failed` (why, by folder), and for a search its
    `best` settings and its Optuna `study`.
    """
    folder = None if out is None else Path(out)
    if isinstance(file, Mapping):
        described = Sweep.of(file, "the sweep", folder)
    elif isinstance(file, str | os.PathLike):
        described = Sweep.read(Path(file).expanduser(), folder)
    else:
        raise InputError(f"sweep takes the path of a sweep file or a dict, not a {type(file).__name__}.")
    return run_sweep(described, engine.lower(), coerce(_JOBS, jobs), Console(quiet=quiet))


@command
def reproduce(
    paper: str,
    *,
    envs: str | Sequence[str] = (),
    seeds: int | None = None,
    config: PathLike | None = None,
    engine: str = "local",
    jobs: int | None = None,
    out: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> SweepResult:
    """Runs a paper's protocol as a sweep, and writes a report beside the published scores into its folder.

    `reverie reproduce --help` lists the papers. `envs` picks some of the tasks, and `seeds` says how many runs each
    gets. `settings`, and those in the `config` file, change the sweep, as in `slurm={"partition": "gpu"}`.
    """
    return reproduce_paper(
        Paper.named(paper),
        envs=[envs] if isinstance(envs, str) else envs,
        seeds=coerce(Field("seeds", int, None, Rule("", low=1, high=1000)), seeds),
        changes=(read_config_file(Path(config).expanduser()) if config else {}) | settings,
        out=None if out is None else Path(out),
        engine=engine.lower(),
        jobs=coerce(_JOBS, jobs),
        console=Console(quiet=quiet),
    )

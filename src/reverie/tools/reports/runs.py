"""Finds run folders and reads their configs and tables, also while they are being written."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.errors import InputError
from reverie.storage.code_record import CodeRecord
from reverie.storage.config_file import decode_text, read_config_file
from reverie.storage.config_migrations import migrated_config
from reverie.storage.files import check_version
from reverie.tools.reports.digest import Digest

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

MAX_RUNS = 10_000
RETURN = "episode_return"
SCORES = {
    "final": "mean {} over the last tenth of the run",
    "mean": "mean {} over the whole run",
    "evaluation": "mean {} of the latest evaluation",
}


@dataclass(frozen=True, eq=False)
class RunSettings:
    """What a run was trained with."""

    path: Path
    config: dict[str, Any]
    code: CodeRecord | None


@dataclass(frozen=True, eq=False)
class RunLog(RunSettings):
    """With its tables, as a report reads them."""

    metrics: Digest
    evaluations: Digest

    @property
    def steps(self) -> float:
        """The last step that was logged."""
        return self.metrics.last["step"]

    @property
    def progress(self) -> float:
        """The share of its steps that the run has logged, or 1 if it has reached its `stop_at_return`."""
        target = self.config.get("stop_at_return")
        table, column = (self.evaluations, "mean_return") if self.config.get("eval_every") else (self.metrics, RETURN)
        if isinstance(target, int | float) and table.last.get(column, np.nan) >= target:
            return 1.0
        return min(self.steps / max(self.config.get("steps", self.steps), 1), 1.0)

    def table_with(self, column: str) -> Digest:
        """The training metrics, or for a column that only they have, the evaluations."""
        return self.evaluations if self.evaluations.has(column) and not self.metrics.has(column) else self.metrics

    def score(self, kind: str, progress: float, metric: str = RETURN) -> float:
        """The run's score, of a kind in `SCORES`, as it stood at that `progress`."""
        until = self.steps * progress / self.progress + 1e-6
        table = self.evaluations if kind == "evaluation" else self.table_with(metric)
        column = "mean_return" if (kind, metric) == ("evaluation", RETURN) else metric
        since = {"final": 0.9 * until, "mean": -np.inf, "evaluation": np.inf}[kind]
        total = 0.0
        count = 0
        latest = None
        for chunk in table.chunks() if table.has(column) else ():
            known = np.isfinite(chunk[column]) & (chunk["step"] <= until)
            counted = chunk[column][known & (chunk["step"] > since)]
            total += counted.sum()
            count += len(counted)
            latest = chunk[column][known][-1] if known.any() else latest
        if latest is None:
            what = {RETURN: "whole episode", "mean_return": "evaluation"}.get(column, column)
            raise InputError(f"{self.path} has logged no {what} by step {until:,.0f}")
        return float(total / count if count else latest)


def as_paths(given: Any, what: str) -> list[Path]:
    """A path, or any nesting of lists of them, as one list."""
    if isinstance(given, str | os.PathLike):
        return [Path(given).expanduser()]
    if not isinstance(given, Iterable) or isinstance(given, bytes | dict):
        raise InputError(f"{what} must be a path or a list of paths, not a {type(given).__name__}.")
    return [path for each in given for path in as_paths(each, what)]


def logged_columns(runs: Sequence[RunLog]) -> list[str]:
    """Those in which any of the runs has a number."""
    tables = [table for run in runs for table in (run.metrics, run.evaluations)]
    return list(dict.fromkeys(name for table in tables for name in table.means if table.has(name)))


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Every run folder at or below these, once each."""
    if not folders:
        raise InputError("Name a run folder, or a folder that holds some.")
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give run folders, or folders that hold them.")
        for path in _run_folders(folder):
            found.setdefault(path.resolve(), path)
            if len(found) > MAX_RUNS:
                raise InputError(f"These folders hold more than {MAX_RUNS:,} runs, the limit of a report. Name fewer.")
    return list(found.values())


def read_runs(folders: Sequence[Path], warn: Callable[[str], None]) -> list[RunLog]:
    """Reads every run at or below these folders. One that cannot be read is skipped with a warning."""
    runs = []
    for path in find_runs(folders):
        try:
            runs.append(read_run(path))
        except InputError as error:
            warn(f"Skipped a run: {error}")
    if not runs:
        raise InputError(
            f"There is no readable run in {', '.join(map(str, folders))}. Give folders that train or sweep wrote."
        )
    return runs


def _run_folders(root: Path) -> Iterator[Path]:
    visited = set()
    for folder, below, files in os.walk(root, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in visited
        visited.add(real)
        is_run = bool({"config.toml", "metrics.csv", "run.json"} & set(files))
        below[:] = sorted(
            name
            for name in below
            if is_new and not name.startswith(".") and not (is_run and name in ("checkpoints", "wandb"))
        )
        if is_run:
            yield Path(folder)


def read_settings(path: Path) -> RunSettings:
    """A run folder's config, with its `world_size`, and its code. Raises `InputError` if the config is damaged."""
    config = read_config_file(path / "config.toml")
    if not all(isinstance(config.get(name), str) for name in ("agent", "env")):
        raise InputError(f"{path / 'config.toml'} does not name an agent and an env")
    if not isinstance(config.get("steps", 1), int | float):
        raise InputError(f"steps in {path / 'config.toml'} is not a number")
    config = migrated_config(config, config["agent"], path / "config.toml")
    try:
        record = json.loads(decode_text((path / "run.json").read_bytes()))
        check_version(record, path / "run.json")
        config["world_size"] = record["world_size"]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        config["world_size"] = 1  # the tables can be read without it
        record = {}
    return RunSettings(path, config, CodeRecord.read(record))


def read_run(path: Path) -> RunLog:
    """Reads one run folder. Raises `InputError` if it is damaged or has logged no episode yet."""
    settings = read_settings(path)
    metrics = Digest.read(path / "metrics.csv")
    if not (metrics.has(RETURN) and metrics.last["step"] > 0):
        if (path / "cloning.csv").exists() and not settings.config.get("steps", 1):
            raise InputError(
                f"{path} learned only from data, so it has no steps to plot, and any evaluations of it are left out. "
                'reverie.results(table="evaluations") gives those'
            )
        raise InputError(f"{path} has logged no whole episode yet")
    return RunLog(path, settings.config, settings.code, metrics, Digest.read(path / "evaluations.csv"))

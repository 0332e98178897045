"""Finds run folders and reads their configs and tables, also while they are being written."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.errors import InputError
from reverie.runs.config_file import decode_text, read_config_file
from reverie.runs.files import check_version
from reverie.tools.reports.table_file import Table, read_table

MAX_RUNS = 10_000
SCORES = {
    "final": "mean training return over the last tenth of the run",
    "mean": "mean training return over the whole run",
    "evaluation": "mean return of the latest evaluation",
}


@dataclass(frozen=True, eq=False)
class RunLog:
    """One run's config and tables, as a report reads them."""

    path: Path
    config: dict[str, Any]
    metrics: Table  # NaN where a cell is empty
    evaluations: Table

    @property
    def steps(self) -> float:
        """The last step that was logged."""
        return float(self.metrics["step"][-1])

    @property
    def progress(self) -> float:
        """The share of its steps that the run has logged, or 1 if it has reached its `stop_at_return`."""
        target = self.config.get("stop_at_return")
        evaluated = self.evaluations.get("mean_return", np.zeros(0))
        judged = evaluated if self.config.get("eval_every") else self.metrics["episode_return"][-1:]
        if isinstance(target, int | float) and (judged >= target).any():
            return 1.0
        return min(self.steps / max(self.config.get("steps", self.steps), 1), 1.0)

    def score(self, kind: str, progress: float) -> float:
        """The run's score, of a kind in `SCORES`, as it stood at that `progress`."""
        until = self.steps * progress / self.progress + 1e-6
        table, column = (self.evaluations, "mean_return") if kind == "evaluation" else (self.metrics, "episode_return")
        steps = table.get("step", np.zeros(0))
        returns = table.get(column, np.zeros(0))
        known = np.isfinite(returns) & (steps <= until)
        if not known.any():
            what = "evaluation" if kind == "evaluation" else "whole episode"
            raise InputError(f"{self.path} has logged no {what} by step {until:,.0f}")
        steps = steps[known]
        returns = returns[known]
        if kind == "final":
            returns = returns[steps > min(0.9 * until, steps[-1] - 1)]
        return float(returns[-1] if kind == "evaluation" else returns.mean())


def read_runs(folders: Sequence[Path], warn: Callable[[str], None]) -> list[RunLog]:
    """Reads every run at or below these folders. One that cannot be read is skipped with a warning."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give run folders, or folders that hold them.")
        for path in _run_folders(folder):
            found.setdefault(path.resolve(), path)
            if len(found) > MAX_RUNS:
                raise InputError(f"These folders hold more than {MAX_RUNS:,} runs, the limit of a report. Name fewer.")
    runs = []
    for path in found.values():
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


def read_run(path: Path) -> RunLog:
    """Reads one run folder. Raises `InputError` if it is damaged or has logged no episode yet."""
    config = read_config_file(path / "config.toml")
    if not all(isinstance(config.get(name), str) for name in ("agent", "env")):
        raise InputError(f"{path / 'config.toml'} does not name an agent and an env")
    if not isinstance(config.get("steps", 1), int | float):
        raise InputError(f"steps in {path / 'config.toml'} is not a number")
    try:
        record = json.loads(decode_text((path / "run.json").read_bytes()))
        check_version(record, path / "run.json")
        config["world_size"] = record["world_size"]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        config["world_size"] = 1  # the tables can be read without it
    metrics = read_table(path / "metrics.csv")
    evaluations = path / "evaluations.csv"
    if (
        "episode_return" not in metrics
        or not metrics["step"][-1] > 0
        or not np.isfinite(metrics["episode_return"]).any()
    ):
        raise InputError(f"{path} has logged no whole episode yet")
    return RunLog(path, config, metrics, read_table(evaluations) if evaluations.exists() else {})

"""Runs' curves and settings as one table."""

import json
from typing import TYPE_CHECKING, Any

from reverie.core.console import Console
from reverie.core.errors import InputError, import_extra, suggest
from reverie.storage.table_file import read_chunks
from reverie.tools.reports.edits import UNKNOWN, edit_note
from reverie.tools.reports.runs import Paths, as_paths, find_runs, read_settings
from reverie.tools.reports.tables import printable

if TYPE_CHECKING:
    import pandas

_TABLES = ("metrics", "evaluations", "cloning")


def results(*runs: Paths, table: str = "metrics") -> "pandas.DataFrame":
    """A pandas DataFrame of the runs in these folders, with a row for each run and logged step.

    Its columns are `run`, which is the folder, then the logged metrics, then the settings. A metric that has a
    setting's name gets the prefix `logged_`. A table among the settings is spread out, as in `env_args.size`, and a
    list is a tuple. `table` is `metrics`, `evaluations`, or `cloning` for what was learned before the first step.
    `code_hash` tells apart runs from before and after an edit to your files.
    """
    pandas = import_extra("pandas", "report", "reverie.results")
    if table not in _TABLES:
        raise InputError(f"Unknown table '{table}'.{suggest(str(table), _TABLES)}")
    folders = as_paths(runs, "runs")
    logs = {}
    settings = {}
    for path in find_runs(folders):
        file = path / f"{table}.csv"
        try:
            settings[str(path)] = read_settings(path)
            chunks = read_chunks(file, "epoch" if table == "cloning" else "step") if file.exists() else ()
            if frames := list(map(pandas.DataFrame, chunks)):
                logs[str(path)] = pandas.concat(frames)
        except InputError as error:
            Console().warn(printable(f"Skipped a run: {error}"))
    if not logs:
        raise InputError(
            f"No run in {', '.join(map(str, folders))} has a row in {table}.csv. "
            "Give folders that train or sweep wrote, or choose another table."
        )
    found = [settings[run] for run in logs]
    by_run = pandas.DataFrame([{"run": str(run.path)} | _flat(run.config) for run in found])
    if any(run.code and run.code.hash for run in found):
        by_run["code_hash"] = [run.code.hash if run.code else UNKNOWN for run in found]
    if note := edit_note(found):
        Console().warn(printable(f"{note} Group the rows by code_hash too."))
    rows = pandas.concat(logs.values(), ignore_index=True)
    rows = rows.astype({name: int for name in ("step", "epoch") if name in rows})
    rows = rows.rename(columns={name: f"logged_{name}" for name in by_run})
    owners = by_run.loc[by_run.index.repeat([len(log) for log in logs.values()])].reset_index(drop=True)
    return pandas.concat([owners[["run"]], rows, owners.drop(columns="run")], axis=1)


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        own = {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
        flat |= {key: _hashable(item) for key, item in own.items()}
    return flat


def _hashable(value: Any) -> Any:
    """So that rows can be grouped by it."""
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return json.dumps(value, default=str, sort_keys=True) if isinstance(value, dict) else value

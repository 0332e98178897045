"""The CSV tables and TensorBoard events of a run. On resume they are cut back to the checkpoint."""

import csv
import io
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from reverie.runs.config_file import decode_text
from reverie.runs.files import write_atomically, writing
from reverie.runs.folder import RunFolder

Row = Mapping[str, float | int | None]

RUN_COLUMNS = ("step", "episode_return", "episode_length", "episodes", "success_rate")
TIMING_COLUMNS = ("wall_time", "steps_per_second")
EVALUATION_COLUMNS = ("step", "mean_return", "std_return", "mean_length", "success_rate")


class _Appender:
    """Unbuffered, so that what was logged survives a kill and a full disk shows at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with writing(path):
            self.file = path.open("ab", buffering=0)

    def append(self, data: bytes) -> None:
        with writing(self.path):
            while data:
                data = data[self.file.write(data) :]

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self.file.fileno())


class _Table(_Appender):
    """A CSV table that gains a column when a row brings a name that was not declared."""

    def __init__(self, path: Path, declared: Sequence[str], keep_rows: int, keep_columns: int | None = None) -> None:
        header, lines = _read_table(path) if keep_rows else ([], [])
        lines = lines[:keep_rows]
        # The file's own header rules, so that a run from an older release keeps its columns.
        self.columns = header if header[:1] == ["step"] else list(declared)
        # A column that was added after the checkpoint goes with its rows.
        while keep_columns and len(self.columns) > keep_columns and all(line.endswith(",") for line in lines):
            self.columns.pop()
            lines = [line[:-1] for line in lines]
        self.rows = len(lines)
        self._known = {*declared, *self.columns}
        _write_table(path, self.columns, lines)
        super().__init__(path)

    def add(self, row: Row) -> None:
        if new := [name for name in row if name not in self._known]:
            self._widen(new)
        self.append(_csv_line(row.get(column) for column in self.columns).encode())
        self.rows += 1

    def _widen(self, names: list[str]) -> None:
        _, lines = _read_table(self.path)
        self.file.close()  # the rewrite replaces the file that it has open
        _write_table(self.path, [*self.columns, *names], [line + "," * len(names) for line in lines])
        self.columns += names
        self._known.update(names)
        super().__init__(self.path)


def _csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow("" if cell is None else str(cell) for cell in cells)
    return line.getvalue()


def _read_table(path: Path) -> tuple[list[str], list[str]]:
    """A table's column names, and its rows as the lines of numbers that they are."""
    with writing(path):
        text = decode_text(path.read_bytes(), "replace") if path.exists() else ""
    file = io.StringIO(text)
    try:
        header = next(csv.reader(file, strict=True), [])
    except csv.Error:
        return [], text.splitlines()[1:]
    return header, file.read().splitlines()


def _write_table(path: Path, columns: Sequence[str], lines: Sequence[str]) -> None:
    write_atomically(path, (_csv_line(columns) + "".join(f"{line}\n" for line in lines)).encode())


class _Events(_Appender):
    def __init__(self, path: Path, keep_bytes: int) -> None:
        super().__init__(path)
        # A file that has lost part of what was synced may end inside a record, and starts again.
        self.size = keep_bytes if path.stat().st_size >= keep_bytes else 0
        with writing(path):
            self.file.truncate(self.size)
        if not self.size:
            self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, prefix: str, row: Row) -> None:
        event = Event(wall_time=time.time(), step=int(row["step"] or 0))
        for name, value in row.items():
            if value is not None and name != "step":
                event.summary.value.add(tag=prefix + name, simple_value=value)
        self._write(event)

    def _write(self, event: Event) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        self.append(record.getvalue())
        self.size += record.tell()


class Logs:
    """A run's open tables and event file. Rows of metrics and of evaluations also go to `listener`."""

    def __init__(self, folder: RunFolder, agent_columns: Sequence[str], marks: Mapping[str, int]) -> None:
        """`marks` is what `sync` returned for the checkpoint that the run goes on from."""
        columns = (*RUN_COLUMNS, *agent_columns, *TIMING_COLUMNS)
        self._metrics = _Table(folder.metrics, columns, marks.get("metrics_rows", 0), marks.get("metrics_columns"))
        self._evaluations = _Table(folder.evaluations, EVALUATION_COLUMNS, marks.get("evaluation_rows", 0))
        self._folder = folder
        self._pretraining_rows = marks.get("pretraining_rows", 0)
        self._pretraining: _Table | None = None  # opened by its first row, which names its columns
        self.listener: Callable[[str, Row], None] = lambda prefix, row: None
        self._events = _Events(folder.events, marks.get("event_bytes", 0))

    def add_metrics(self, row: Row) -> None:
        """Logs a row of training metrics. A name that is new and undeclared gets a new column."""
        self._metrics.add(row)
        self._events.add("", row)
        self.listener("", row)

    def add_evaluation(self, row: Row) -> None:
        """Logs the result of an evaluation."""
        self._evaluations.add(row)
        self._events.add("evaluation/", row)
        self.listener("evaluation/", row)

    def add_pretraining(self, row: Row) -> None:
        """Logs an epoch of pretraining to `cloning.csv`."""
        self._pretraining = self._pretraining or _Table(self._folder.cloning, list(row), self._pretraining_rows)
        self._pretraining.add(row)
        self._pretraining_rows += 1

    def _open_logs(self) -> list[_Appender]:
        return [log for log in (self._metrics, self._evaluations, self._pretraining, self._events) if log]

    def sync(self) -> dict[str, int]:
        """Forces the logs to disk, and returns how long each is, for a checkpoint to store."""
        for log in self._open_logs():
            log.sync()
        return {
            "metrics_rows": self._metrics.rows,
            "metrics_columns": len(self._metrics.columns),
            "evaluation_rows": self._evaluations.rows,
            "pretraining_rows": self._pretraining_rows,
            "event_bytes": self._events.size,
        }

    def close(self) -> None:
        """Closes the files."""
        for log in self._open_logs():
            log.file.close()

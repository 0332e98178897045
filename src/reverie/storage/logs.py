"""The CSV tables and TensorBoard events of a run. On resume they are cut back to the checkpoint."""

import csv
import io
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from reverie.core.errors import InputError, describe
from reverie.storage.files import write_atomically, writing
from reverie.storage.folder import RunFolder
from reverie.storage.table_file import TableText

Row = Mapping[str, float | int | None]

RUN_COLUMNS = ("step", "episode_return", "episode_length", "episodes", "success_rate")
TIMING_COLUMNS = ("wall_time", "steps_per_second")
EVALUATION_COLUMNS = ("step", "mean_return", "std_return", "mean_length", "success_rate")
_UNKNOWN = -1  # the last logged step, in a checkpoint of an older release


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
        self._counter = declared[0]  # the step, or the epoch of cloning
        header, rows = _read_table(path, keep_rows, self._counter) if keep_rows else ([], [])
        # The file's own header rules, so that a run keeps the columns of an older release, and the user's notes.
        spelling = {name.lower(): name for name in declared}
        self.columns = [name if name in declared else spelling.get(name.lower(), name) for name in header] or [
            *declared
        ]
        # A column that was added after the checkpoint goes with its rows.
        while keep_columns and len(self.columns) > keep_columns and self.columns[-1] not in declared:
            if any(row[len(self.columns) - 1] for row in rows):
                break
            self.columns.pop()
        self.rows = len(rows)
        self._known = {*declared, *self.columns}
        _write_table(path, self.columns, rows)
        super().__init__(path)

    def add(self, row: Row) -> None:
        if new := [name for name in row if name not in self._known]:
            self._widen(new)
        self.append(_csv_line(row.get(column) for column in self.columns).encode())
        self.rows += 1

    def _widen(self, names: list[str]) -> None:
        _, rows = _read_table(self.path, self.rows, self._counter)
        self.file.close()  # the rewrite replaces the file that it has open
        _write_table(self.path, [*self.columns, *names], rows)
        self.columns += names
        self._known.update(names)
        super().__init__(self.path)


def _csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow("" if cell is None else str(cell) for cell in cells)
    return line.getvalue()


def _read_table(path: Path, count: int, counter: str) -> tuple[list[str], list[list[str]]]:
    """A table's column names and its first `count` rows, however a spreadsheet has saved them."""
    with writing(path):
        if not path.exists() or not path.stat().st_size:
            return [], []
        try:
            text = TableText.read(path, counter)
            rows = text.rows(count)
            for row in rows:
                row[text.step_column] = str(round(float(row[text.step_column])))
        except (ValueError, OverflowError, csv.Error) as error:
            raise InputError(
                f"{path} cannot be continued ({describe(error)[:200]}). It was left as it is. "
                "Correct it, or move it away to start a new table."
            ) from error
    width = max(map(len, [text.names, *rows]))
    return _padded(text.names, width), [_padded(row, width) for row in rows]


def _padded(cells: list[str], width: int) -> list[str]:
    return (cells + [""] * width)[:width]


def _write_table(path: Path, columns: Sequence[str], rows: Sequence[list[str]]) -> None:
    lines = [columns, *(_padded(row, len(columns)) for row in rows)]
    write_atomically(path, "".join(map(_csv_line, lines)).encode(), make_folders=False)


class _Events(_Appender):
    """An open TensorBoard keeps its place in each file. So a file that is cut back is continued in a new one."""

    def __init__(self, first: Path, keep_bytes: int, last_step: int) -> None:
        self.size = 0  # of all the files
        self.last_step = last_step
        self._waiting: list[Event] = []  # a new file's first events, which go out with its first row
        with writing(first):
            paths = [*first.parent.glob(first.name), *sorted(first.parent.glob(f"{first.name}.{'[0-9]' * 6}"))]
            sizes = [path.stat().st_size for path in paths]
            for path, size in zip(paths, sizes, strict=True):
                kept = min(size, keep_bytes - self.size)
                os.truncate(path, kept)
                self.size += kept
        if sum(sizes) == keep_bytes > 0 and sizes[-1]:
            super().__init__(paths[-1])
            return
        # TensorBoard reads them in the order of their names.
        number = max((int(path.suffix[1:]) for path in paths if path != first), default=0) + 1
        super().__init__(first.with_name(f"{first.name}.{number:06}") if paths else first)
        self._waiting.append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        if paths and last_step != _UNKNOWN:
            # This has TensorBoard forget the later steps. It takes the first that it reads for the run's own start.
            restart = Event(wall_time=time.time(), step=last_step + 1, session_log=SessionLog(status=SessionLog.START))
            self._waiting += [restart, restart]

    def add(self, prefix: str, row: Row) -> None:
        self.last_step = int(row["step"] or 0)
        event = Event(wall_time=time.time(), step=self.last_step)
        for name, value in row.items():
            if value is not None and name != "step":
                event.summary.value.add(tag=prefix + name, simple_value=value)
        # Its import takes a tenth of a second, which a run's first step need not wait for.
        from tensorboard.summary.writer.record_writer import RecordWriter

        writer = RecordWriter(records := io.BytesIO())
        for each in (*self._waiting, event):
            writer.write(each.SerializeToString())
        self._waiting = []
        self.append(records.getvalue())
        self.size += records.tell()


class Logs:
    """A run's open tables and event file. Every row also goes to `listener`."""

    def __init__(self, folder: RunFolder, agent_columns: Sequence[str], marks: Mapping[str, int]) -> None:
        """`marks` is what `sync` returned for the checkpoint that the run goes on from."""
        columns = (*RUN_COLUMNS, *agent_columns, *TIMING_COLUMNS)
        self._metrics = _Table(folder.metrics, columns, marks.get("metrics_rows", 0), marks.get("metrics_columns"))
        self._evaluations = _Table(folder.evaluations, EVALUATION_COLUMNS, marks.get("evaluation_rows", 0))
        self._folder = folder
        self._pretraining_rows = marks.get("pretraining_rows", 0)
        self._pretraining: _Table | None = None  # opened by its first row, which names its columns
        self.listener: Callable[[str, Row], None] = lambda prefix, row: None
        last_step = marks.get("event_step", _UNKNOWN if marks else 0)
        self._events = _Events(folder.events, marks.get("event_bytes", 0), last_step)

    def add_metrics(self, row: Row) -> None:
        """Logs a row of training metrics. A name that is new and undeclared gets a new column."""
        self._metrics.path = self._folder.metrics  # the folder may have been renamed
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
        self.listener("", row)

    @property
    def are_open(self) -> bool:
        """Whether `close` has yet to be called."""
        return not self._metrics.file.closed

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
            "event_step": self._events.last_step,
        }

    def close(self) -> None:
        """Closes the files."""
        for log in self._open_logs():
            log.file.close()

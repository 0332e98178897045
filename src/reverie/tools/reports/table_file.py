"""Reads a run's CSV table: while it is being written, or after a spreadsheet has saved it."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reverie.core.errors import InputError, describe
from reverie.storage.table_file import TableText

Table = dict[str, np.ndarray]
_CHUNK_LETTERS = 2**19
_EMPTY_CELL = re.compile(r",(?=,|$)", re.MULTILINE)
_ACCOUNTING_NEGATIVE = re.compile(r"\(\d+[.,]\d+\)|\d+[.,]\d+-")


def read_chunks(path: Path, counter: str = "step") -> Iterator[Table]:
    """`read_table`, some rows at a time. Only a file that a spreadsheet has changed is held in memory whole."""
    done = 0
    try:
        for chunk in _written_chunks(path, counter):
            done += len(chunk[counter])
            yield chunk
    except (OSError, ValueError, csv.Error):
        table = read_table(path, counter)
        if table and len(table[counter]) > done:
            yield {name: column[done:] for name, column in table.items()}


def _written_chunks(path: Path, counter: str) -> Iterator[Table]:
    with path.open(encoding="utf-8") as file:
        names = [name.strip().lower() for name in next(csv.reader([file.readline(_CHUNK_LETTERS)]), [""])]
        if names[:1] != [counter]:
            raise ValueError
        reached = 0.0
        while lines := file.readlines(_CHUNK_LETTERS):
            if not lines[-1].endswith("\n") and lines[-1].count(",") < len(names) - 1:
                lines.pop()
            if lines:
                chunk = _checked(_as_written("".join(lines), names, counter), counter, reached)
                reached = chunk[counter][-1]
                yield chunk


def _checked(columns: Table, counter: str, reached: float = 0) -> Table:
    table = {name: np.where(np.isfinite(column), column, np.nan) for name, column in columns.items() if name}
    if not (np.diff(table.get(counter, [np.nan]), prepend=reached) >= 0).all():
        raise ValueError(f"its {counter}s are not numbers in order")
    return table


def read_table(path: Path, counter: str = "step") -> Table:
    """Reads a table's numeric columns by name. The result is empty if there are no rows.

    A last line that lacks both its end and some cells is still being written, and is left out.
    """
    try:
        text = TableText.read(path, counter)
        names = [name.lower() for name in text.names]
        if not text.body.strip():
            return {}
        try:
            columns = _as_written(text.body, names, counter)
        except ValueError:
            columns = _as_saved(text, names)
        return _checked(columns, counter) if columns else {}
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"{path} cannot be read ({describe(error)[:200]})") from error


def _as_written(body: str, names: list[str], counter: str) -> Table:
    """The quick way, for a whole step and then numbers, between commas."""
    lines = _EMPTY_CELL.sub(",nan", body.strip("\n")).split("\n")
    if names[0] != counter or not all(line.partition(",")[0].isdigit() for line in lines):
        raise ValueError
    return dict(zip(names, np.loadtxt(lines, delimiter=",", ndmin=2, comments=None).T, strict=True))


def _as_saved(text: TableText, names: list[str]) -> Table:
    """Leaves out columns of notes, which have text and no number."""
    rows = text.rows()
    if rows and not text.body.endswith("\n") and len(rows[-1]) < len(names):
        rows.pop()
    if not rows:
        return {}
    table = {}
    if any(len(row) != len(names) for row in rows):
        raise ValueError(f"a row does not have the first line's {len(names)} cells")
    for name, cells in zip(names, zip(*rows, strict=True), strict=True):
        numbers = np.full(len(cells), np.nan)
        texts = []
        for index, cell in enumerate(cells):
            try:
                numbers[index] = float(cell or "nan")
            except ValueError:
                texts.append(cell)
        if not texts:
            table[name] = numbers
        elif not np.isnan(numbers).all() or all(map(_ACCOUNTING_NEGATIVE.fullmatch, texts)):
            raise ValueError(f"its column {name} holds {texts[0]!r}, which is not a number")
    return table

"""Reads a CSV table, whether a run is writing it, a spreadsheet has saved it, or someone has typed it."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reverie.core.errors import InputError
from reverie.storage.config_file import encoding_of
from reverie.storage.numbers import with_plain_numbers

Table = dict[str, np.ndarray]

_SEPARATORS = ",;\t"
_HEAD_BYTES = 2**16
_CHUNK_ROWS = 4096
_ACCOUNTING_NEGATIVE = re.compile(r"\(\d+[.,]\d+\)|\d+[.,]\d+-")


@dataclass(frozen=True)
class TableText:
    """A table's column names, and how to read the rows below them. Its methods raise `ValueError` or `csv.Error`."""

    path: Path
    encoding: str
    separator: str
    title_lines: int
    names: list[str]
    step_column: int  # the one that numbers or names the rows

    @classmethod
    def read(cls, path: Path, *keys: str, sample: int = -1) -> "TableText":
        """The header is the first line with a column named in `keys`. `sample` bytes show the encoding."""
        with path.open("rb") as binary:
            data = binary.read(sample)
        encoding = encoding_of(data)
        with path.open(encoding=encoding, errors="replace") as file:
            for (number, line), separator in ((each, mark) for each in enumerate(file) for mark in _SEPARATORS):
                cells = [cell.lower() for cell in next(_split(iter([line]), separator), [])]
                if len(cells) > 1 and (found := [cells.index(key) for key in keys if key in cells]):
                    names = next(_split(itertools.chain([line], file), separator))  # a name may span lines
                    return cls(path, encoding, separator, number, names, found[0])
        raise ValueError(f"no line names the {keys[0]} column")

    def cells(self, *, is_growing: bool = False) -> Iterator[list[str]]:
        """Those of each row that is not blank. If the table `is_growing`, a half-written last row is left out."""
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            latest = ""
            rows = _split((latest := line for line in itertools.islice(file, self.title_lines, None)), self.separator)
            for row in itertools.islice(rows, 1, None):
                if any(row) and not (is_growing and len(row) < len(self.names) and not latest.endswith("\n")):
                    yield row

    def rows(self, most: int | None = None) -> list[list[str]]:
        """The first rows that have a step, with their numbers as Python writes them."""
        return self._plain(list(itertools.islice(self._with_steps(is_growing=False), most)))

    def chunks(self) -> Iterator[Table]:
        """The numbers by column, some rows at a time. Columns of notes, which have no number, are left out."""
        rows = self._with_steps(is_growing=True)
        with_numbers: set[str] = set()
        notes: dict[str, str] = {}
        while some := self._plain(list(itertools.islice(rows, _CHUNK_ROWS))):
            if any(len(row) != len(self.names) for row in some):
                raise ValueError(f"a row does not have the first line's {len(self.names)} cells")
            chunk = {}
            for name, cells in zip(map(str.lower, self.names), zip(*some, strict=True), strict=True):
                if name:
                    chunk[name], note = _numbers_in(cells)
                    notes |= {name: note} if note else {}
            with_numbers |= {name for name, numbers in chunk.items() if not np.isnan(numbers).all()}
            for name, note in notes.items():
                if name in with_numbers or _ACCOUNTING_NEGATIVE.fullmatch(note):
                    raise ValueError(f"its column {name} holds {note!r}, which is not a number")
            yield {name: numbers for name, numbers in chunk.items() if name not in notes}

    def _with_steps(self, *, is_growing: bool) -> Iterator[list[str]]:
        place = self.step_column
        return (row for row in self.cells(is_growing=is_growing) if any(row[place : place + 1]))

    def _plain(self, rows: list[list[str]]) -> list[list[str]]:
        rows = with_plain_numbers(rows, self.separator)
        for step in (row[self.step_column] for row in rows):
            if not (step.isdecimal() or _numbers_in((step,))[0][0].is_integer()):
                raise ValueError(f"its step {step!r} is no whole number, or has a thousands separator")
        return rows


def read_chunks(path: Path, counter: str = "step") -> Iterator[Table]:
    """A run's table in bounded memory, with NaN for an empty cell. `counter` is the column that numbers its rows."""
    reached = 0.0
    try:
        for chunk in TableText.read(path, counter, sample=_HEAD_BYTES).chunks():
            if (np.diff(chunk[counter], prepend=reached) < 0).any():
                raise ValueError(f"its {counter}s are not in order")
            reached = chunk[counter][-1]
            yield chunk
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {error!s:.300}") from error


def _split(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return (list(map(str.strip, row)) for row in rows)


def _numbers_in(cells: tuple[str, ...]) -> tuple[np.ndarray, str]:
    """A column's finite numbers, and the first of its cells that is text."""
    numbers = []
    note = ""
    for cell in cells:
        try:
            numbers.append(float(cell or "nan"))
        except ValueError:
            numbers.append(np.nan)
            note = note or cell
    return np.nan_to_num(numbers, nan=np.nan, posinf=np.nan, neginf=np.nan), note

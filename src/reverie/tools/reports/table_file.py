"""Reads a run's CSV table: while it is being written, or after a spreadsheet has saved it."""

import csv
import io
import re
from pathlib import Path

import numpy as np

from reverie.core.errors import InputError, describe
from reverie.runs.config_file import decode_text

Table = dict[str, np.ndarray]
_EMPTY_CELL = re.compile(r",(?=,|$)", re.MULTILINE)


def read_table(path: Path) -> Table:
    """Reads a table's numeric columns by name. The result is empty if there are no rows.

    A last line that lacks both its end and some cells is still being written, and is left out.
    """
    try:
        names, separator, body = _split_header(re.sub(r"\Asep=.\n", "", decode_text(path.read_bytes())))
        lines = [line for line in body.split("\n") if line.strip() and not line.startswith(separator)]
        if lines and not body.endswith("\n") and lines[-1].count(separator) < len(names) - 1:
            lines.pop()
        if not lines:
            return {}
        try:
            columns = _as_written(lines, names)
        except ValueError:
            columns = _as_saved(lines, names, separator)
        table = {name: np.where(np.isfinite(column), column, np.nan) for name, column in columns.items()}
        if not (np.diff(table.get("step", [np.nan]), prepend=0) >= 0).all():
            raise ValueError("its steps are not numbers in order")
        return table
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"{path} cannot be read ({describe(error)[:200]})") from error


def _split_header(text: str) -> tuple[list[str], str, str]:
    """The columns' names, the separator that yields a step column, and the text after the header."""
    for separator in ",;\t":
        file = io.StringIO(text)
        cells = next(csv.reader(file, delimiter=separator, skipinitialspace=separator != "\t"), [])
        names = [name.strip().lower() for name in cells]
        if "step" in names:
            return names, separator, file.read()
    raise ValueError("its first line does not name a step column")


def _as_written(lines: list[str], names: list[str]) -> Table:
    """The quick way, for numbers between commas."""
    filled = _EMPTY_CELL.sub(",nan", "\n".join(lines)).split("\n")
    return dict(zip(names, np.loadtxt(filled, delimiter=",", ndmin=2, comments=None).T, strict=True))


def _as_saved(lines: list[str], names: list[str], separator: str) -> Table:
    """Leaves out columns of notes, which have text and no number. Between semicolons or tabs, a comma is a point."""
    rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t"))
    table = {}
    if any(len(row) != len(names) for row in rows):
        raise ValueError(f"a row does not have the first line's {len(names)} cells")
    for name, cells in zip(names, zip(*rows, strict=True), strict=True):
        numbers = np.full(len(cells), np.nan)
        texts = []
        for index, cell in enumerate(cells):
            try:
                numbers[index] = float((cell if separator == "," else cell.replace(",", ".")).strip() or "nan")
            except ValueError:
                texts.append(cell)
        if not texts:
            table[name] = numbers
        elif not np.isnan(numbers).all():
            raise ValueError(f"its column {name} holds {texts[0]!r}, which is not a number")
    return table

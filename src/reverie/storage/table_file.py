"""Splits a run's CSV table into cells: as it was written, or after a spreadsheet has saved it."""

import csv
import io
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from reverie.storage.config_file import decode_text

_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'’\s]\d{3})+")


@dataclass(frozen=True)
class TableText:
    """A table's column names, and the text below them."""

    names: list[str]
    separator: str
    body: str
    counter: str  # the column that numbers the rows

    @classmethod
    def read(cls, path: Path, counter: str = "step", *synonyms: str) -> "TableText":
        """Finds the header and the separator. Raises `ValueError` or `csv.Error` if the file is no such table."""
        text = decode_text(path.read_bytes(), "replace")
        # The header is the first line with a cell of that name. Any lines above it are a title.
        step_cell = re.search(rf'(?im)(?:^|[,;\t]) *"?({"|".join((counter, *synonyms))})"? *(?:[,;\t]|$)', text)
        if step_cell is None:
            raise ValueError(f"no line names the {counter} column")
        # Only this cell is sniffed: other names may hold separators, and numbers decimal commas.
        separator = csv.Sniffer().sniff(step_cell[0], ",;\t").delimiter
        file = io.StringIO(text[text.rfind("\n", 0, step_cell.start()) + 1 :])
        names = next(csv.reader(file, delimiter=separator, skipinitialspace=separator != "\t"))
        return cls([name.strip() for name in names], separator, file.read(), step_cell[1].lower())

    @property
    def step_column(self) -> int:
        """The index of the column that numbers the rows."""
        return [name.lower() for name in self.names].index(self.counter)

    def rows(self, most: int | None = None) -> list[list[str]]:
        """The cells of each row that has a step, with a point in place of a number's decimal comma."""
        reader = csv.reader(io.StringIO(self.body), delimiter=self.separator, skipinitialspace=self.separator != "\t")
        place = self.step_column
        with_steps = (row for row in reader if "".join(row[place : place + 1]).strip())
        rows = [
            [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in row] for row in itertools.islice(with_steps, most)
        ]
        _require_plain_steps([row[place] for row in rows])
        if self.separator == ",":
            return rows
        return [[_with_point(cell) for cell in row] for row in rows]


def _require_plain_steps(cells: list[str]) -> None:
    """Refuses steps such as 1.024: with digits grouped, no number in the table could be told from a fraction."""
    grouped = [cell for cell in cells if _GROUPED.fullmatch(cell)]
    if grouped and not any(re.match(r"\d{4}", cell) for cell in cells):
        raise ValueError(f"its step {grouped[0]!r} has a thousands separator; save it with plain numbers")


def _with_point(cell: str) -> str:
    return cell.replace(",", ".") if re.fullmatch(r"[+-]?\d*,\d+([eE][+-]?\d+)?", cell) else cell

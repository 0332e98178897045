"""A log of any length, held in bounded memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from reverie.storage.table_file import Table, read_chunks

MOST_ROWS = 512


@dataclass(frozen=True)
class Digest:
    """A table with neighbouring rows averaged until at most `MOST_ROWS` are left. NaN stands for an empty cell."""

    path: Path
    means: Table = field(default_factory=dict)
    last: dict[str, float] = field(default_factory=dict)  # the last row, as it was logged
    rows: int = 0

    @classmethod
    def read(cls, path: Path) -> "Digest":
        """Reads the file a piece at a time. One that does not exist gives an empty digest."""
        sums: Table = {}
        counts: Table = {}
        last = {}
        rows = 0
        stride = 1  # rows in each mean
        for chunk in read_chunks(path) if path.exists() else ():
            numbers = np.arange(rows, rows := rows + len(chunk["step"]))
            while rows > stride * MOST_ROWS:
                stride *= 2
                sums, counts = ({name: _in_pairs(each) for name, each in totals.items()} for totals in (sums, counts))
            for name, column in chunk.items():
                known = np.isfinite(column)
                places = numbers[known] // stride
                sums[name] = sums.get(name, 0) + np.bincount(places, column[known], MOST_ROWS)
                counts[name] = counts.get(name, 0) + np.bincount(places, minlength=MOST_ROWS)
            last = {name: float(column[-1]) for name, column in chunk.items()}
        used = -(-rows // stride)
        with np.errstate(invalid="ignore"):
            return cls(path, {name: sums[name][:used] / counts[name][:used] for name in sums}, last, rows)

    def has(self, name: str) -> bool:
        """Whether any row has a number in that column."""
        return name in self.means and bool(np.isfinite(self.means[name]).any())

    def chunks(self) -> Iterable[Table]:
        """The rows as they were logged. Those of a long table are read again."""
        return read_chunks(self.path) if self.rows > MOST_ROWS else [self.means] * bool(self.rows)


def _in_pairs(totals: np.ndarray) -> np.ndarray:
    return np.pad(totals.reshape(-1, 2).sum(1), (0, MOST_ROWS // 2))

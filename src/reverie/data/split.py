"""Splits columns that hold several episodes end to end."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from reverie.data.keys import BOUNDARIES, Keys, dotted, following
from reverie.data.stored import (
    Misfit,
    Name,
    NoStep,
    Pictures,
    StoredEpisode,
    Unreadable,
    is_same_shape,
    read_numbers,
    require_rows,
    require_steps,
    rows_at_once,
)

_END_FLAGS = ("terminated", "truncated", "done")


def visit_each(
    stored: StoredEpisode, keys: Keys, action: Name, observed: Sequence[Name], visit: Callable[[StoredEpisode], None]
) -> int:
    """Visits the episodes in what was stored as one, and returns how many were passed over for having no step.

    `action` is a column with a row for each step, and `observed` are the columns of observations that are used.
    """
    require_steps(stored.columns[action], dotted(*action))
    count = stored.columns[action].shape[0]
    marked = _marked_ends(stored, keys, count) if stored.is_flat and count else {count}
    ends = sorted({count} | marked | _jumps(stored, observed, count))
    if len(ends) == 1:
        visit(stored)
        return 0
    empty = 0
    for index, (start, stop) in enumerate(itertools.pairwise([0, *ends])):
        columns = {name: _rows_of(column, index, ends) for name, column in stored.columns.items()}
        # Where no end is marked, the jumps are the ends. Shuffled steps also jump, but one by one.
        is_cut_short = stop not in marked and (bool(marked) or stop - start == 1)
        try:
            visit(dataclasses.replace(stored, columns=columns, is_cut_short=is_cut_short))
        except NoStep:
            empty += 1
        except Misfit as error:
            if not stored.is_flat:
                visit(stored)  # to fail again, with the steps numbered as in the episode that the user knows
            raise Misfit(f"in the episode that starts at row {start}, {error}") from None
    if empty == len(ends):
        raise NoStep
    return empty


def _marked_ends(stored: StoredEpisode, keys: Keys, count: int) -> set[int]:
    """The row after each episode's last, by the columns of boundaries and by the flags."""
    ends: set[int] = set()
    for ours in BOUNDARIES:
        if name := keys.outcome(stored, ours):
            ends.update(_boundaries(ours, stored.columns[name], dotted(*name), count))
    is_end = np.zeros(count, bool)
    for ours in _END_FLAGS:
        if (name := keys.outcome(stored, ours)) and stored.columns[name].shape[:1] == (count,):
            is_end |= read_numbers(stored.columns[name], dotted(*name), ()) != 0
    for start, stop in itertools.pairwise(sorted({0, *ends, count})):
        flagged = start + np.flatnonzero(is_end[start:stop])
        # A recording that goes on after its success keeps the flag up, and is one episode.
        stays_up = len(flagged) and start < flagged[0] == stop - len(flagged)
        ends.update([stop] if stays_up else (flagged + 1).tolist())
    return ends - {0}


def _boundaries(kind: str, column: Any, name: str, count: int) -> list[int]:
    """The rows at which a column of one of `BOUNDARIES` says that one episode gives way to the next."""
    if not isinstance(column, Unreadable) and column.shape in ([(), (1,)] if kind == "episode_index" else [()]):
        return []  # a single value only labels an episode
    require_steps(column, name)
    if kind == "episode_index":
        labels = np.ravel(column[()])
        rows = np.append(True, labels[1:] != labels[:-1])
    else:
        rows = read_numbers(column, name, ())
    if kind != "episode_lengths" and (rows.dtype == bool or (len(rows) > 2 and rows.max() <= 1)):
        rows = rows[:count] if len(rows) == count + 1 else rows
        require_rows(rows, name, count, f"there are {count} actions")
        return [*(np.flatnonzero(rows) + (kind == "episode_ends")).tolist(), count]
    places = np.cumsum(rows) if kind == "episode_lengths" else rows
    edges = np.append(places, count) if kind == "episode_starts" else np.append(0, places)
    if edges[0] != 0 or edges[-1] != count or (np.diff(edges) < 0).any() or (edges % 1).any():
        meaning = {
            "episode_starts": "each episode's first row",
            "episode_ends": "the row after each episode's last",
            "episode_lengths": "each episode's length",
        }
        shown = np.array2string(rows, threshold=6)
        raise Misfit(f"{name} is {shown}, but must hold {meaning[kind]}, in order, for all {count} rows")
    return [int(edge) for edge in edges]


def _jumps(stored: StoredEpisode, observed: Sequence[Name], count: int) -> set[int]:
    """The rows whose observation is not the one that the row before is stored to have led to."""
    jumps: set[int] = set()
    for name in observed:
        seen = stored.columns[name]
        reached: Any = stored.columns.get(following(stored, name) or ())
        if not (_is_numbers(seen) and _is_numbers(reached) and is_same_shape(seen.shape, reached.shape)):
            continue
        for start in range(1, count if seen.shape[:1] == (count,) else 0, rows_at_once(seen)):
            stop = min(start + rows_at_once(seen), count)
            rows = seen[start:stop].reshape(stop - start, -1)
            expected = reached[start - 1 : stop - 1].reshape(stop - start, -1)
            # The tolerance is for a column in float32 beside one in float64.
            is_same = np.isclose(rows, expected, rtol=1e-6, atol=0, equal_nan=True).all(1)
            jumps.update((start + np.flatnonzero(~is_same)).tolist())
    return jumps


def _is_numbers(column: Any) -> bool:
    return hasattr(column, "dtype") and column.dtype.kind in "biuf"


def _rows_of(column: Any, index: int, ends: list[int]) -> Any:
    """One episode's share of a column."""
    start = ends[index - 1] if index else 0
    stop = ends[index]
    count = ends[-1]
    if isinstance(column, Unreadable):
        return column
    if not column.shape:  # a single flag is about the very last step
        return column if stop == count else np.zeros((), bool)
    if isinstance(column, Pictures):
        return Unreadable("is a video, which cannot be split where next_observations jump")
    if column.shape[0] in (count, count + 1):
        return _Rows(column, start, column.shape[0] if stop == count else stop)
    if column.shape[0] == count + len(ends):  # each episode has its last observation
        return _Rows(column, start + index, stop + index + 1)
    if column.shape == (len(ends),):  # a flag for each episode
        return np.asarray(column[index])
    return Unreadable(f"has {column.shape[0]} rows, but there are {count} actions in {len(ends)} episodes")


class _Rows:
    """Some rows of a column, which stay on disk until they are indexed."""

    def __init__(self, column: Any, start: int, stop: int) -> None:
        self.shape = (stop - start, *column.shape[1:])
        self.dtype = column.dtype
        self._column = column
        self._rows = range(start, stop)

    def __getitem__(self, index: slice | tuple[()]) -> np.ndarray:
        rows = self._rows[index] if isinstance(index, slice) else self._rows
        return np.asarray(self._column[rows.start : rows.stop])

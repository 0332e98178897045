"""Published scores, from a CSV file, for a report to show beside its runs."""

import contextlib
import csv
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from reverie.core.errors import InputError
from reverie.storage.numbers import with_plain_numbers
from reverie.storage.table_file import TableText

References = dict[str, dict[str, float]]  # label -> environment -> score

MAX_BYTES = 1_000_000
MOST_LABELS = 8
_ENV_NAMES = ("env", "environment", "game", "task")
_LABEL_NAMES = ("label", "method", "algorithm", "algo", "agent", "model", "name", "setting")
_SOURCE_NAMES = ("source", "paper")  # they label the scores if nothing else does
_SCORE_NAMES = ("score", "return", "mean_return", "value", "mean")
_REMARKS = ("note", "notes", "comment", "comments", "remark", "remarks", "std", "stderr", "seeds", *_SOURCE_NAMES)
_NO_SCORE = ("", "-", "–", "—", "n/a", "na", "nan")
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，－", "0123456789.,-")
_LAYOUT = "The usual columns are env, label and score, with a row for each score."


def read_references(paths: Sequence[Path], envs: Sequence[str], warn: Callable[[str], None]) -> References:
    """The scores in these files that are of one of `envs`."""
    references: References = {}
    for path in paths:
        scores = _read_scores(path)
        matched = [(label, env, score) for label, name, score in scores for env in envs if is_named(env, name)]
        if not matched:
            warn(f"{path} has no score for {', '.join(envs)}. Name an environment by its id, or as in Pong.")
        for label, env, score in matched:
            if references.setdefault(label, {}).setdefault(env, score) != score:
                raise InputError(f"{path} gives {label} a second score on {env}. Give each its own label.")
    if len(references) > MOST_LABELS:
        raise InputError(f"The references have {len(references)} labels; the limit is {MOST_LABELS}. Leave some out.")
    return references


def is_named(env: str, name: str) -> bool:
    """Whether `name` is the environment's id, or that id with neither namespace nor version."""
    bare = re.sub(r"^.*[/:]|(NoFrameskip)?-v\d+$", "", env)
    return _letters(name) in (_letters(env), _letters(bare))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def _read_scores(path: Path) -> list[tuple[str, str, float]]:
    """Each score with its label and environment."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it has more than {MAX_BYTES:,} bytes")
        table = TableText.read(path, *_ENV_NAMES)
        entries = _entries(table)
        (cells,) = with_plain_numbers([[cell.translate(_FULL_WIDTH) for _, _, cell in entries]], table.separator)
        return [(label, env, _number(cell, label)) for (label, env, _), cell in zip(entries, cells, strict=True)]
    except OSError as error:
        raise InputError(f"Cannot read the published scores in {path}: {error.strerror}.") from error
    except (ValueError, csv.Error) as error:
        raise InputError(f"Cannot read the published scores in {path}: {error!s:.300}. {_LAYOUT}") from error


def _entries(table: TableText) -> list[tuple[str, str, str]]:
    """Each label, environment and score's cell. Without a column of scores, every other column is one label's."""
    width = len(table.names)
    rows = [row + [""] * width for row in table.cells() if not row[0].startswith("#")]
    for row in rows:
        if any(row[width:]):
            raise ValueError(f"its row for {row[table.step_column]} has more cells than there are columns")
    columns = _columns(table, rows)
    score, label = (
        next((columns.pop(name) for name in names if name in columns), None)
        for names in (_SCORE_NAMES, _LABEL_NAMES + _SOURCE_NAMES)
    )
    others = [place for name, place in columns.items() if name not in _REMARKS]
    # A column that is not understood may be the one that tells methods apart.
    is_explicit = {"label", "score"} <= set(map(str.lower, table.names))
    if others and score is not None and not is_explicit:
        raise ValueError(
            f"its column {table.names[others[0]]!r} is not understood beside {table.names[score]!r}; "
            "remove it, or name two columns label and score"
        )
    if score is None and label is not None and table.names[label].lower() in _LABEL_NAMES:
        raise ValueError(f"it has the column {table.names[label]!r}, but none named score")
    entries = []
    for row in rows:
        if score is None:
            own = [(table.names[place], row[place]) for place in others]
        else:
            own = [(table.path.stem if label is None else row[label], row[score])]
        for name, cell in own:
            if cell.lower() in _NO_SCORE:
                continue
            if not (name and row[table.step_column]):
                raise ValueError(f"its score {cell!r} has no label, or no environment")
            entries.append((" ".join(name.split()), row[table.step_column], cell))
    return entries


def _columns(table: TableText, rows: list[list[str]]) -> dict[str, int]:
    """The place of each column by its name, but for the environments', empty ones, and one that numbers the rows."""
    columns: dict[str, int] = {}
    for place, name in enumerate(map(str.lower, table.names)):
        is_index = place == 0 and not name and all(row[0].isdigit() for row in rows)
        if place == table.step_column or is_index or not any(row[place] for row in rows):
            continue
        if columns.setdefault(name, place) != place:
            raise ValueError(f"it has two columns named {name!r}")
    return columns


def _number(cell: str, label: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(score := float(cell)):
            return score
    raise ValueError(f"it holds {cell!r:.40} where a score of {label!r:.40} belongs")

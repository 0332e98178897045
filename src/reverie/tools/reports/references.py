"""Published scores, from a CSV file, for a report to show beside its runs."""

import csv
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from reverie.core.errors import InputError, describe
from reverie.storage.table_file import TableText

References = dict[str, dict[str, float]]  # label -> environment -> score

MAX_BYTES = 1_000_000
MOST_LABELS = 8
_ENV_NAMES = ("env", "environment", "game", "task")
_LABEL_NAMES = ("label", "name", "method", "agent", "algorithm", "setting", "source", "paper")
_SCORE_NAMES = ("score", "return", "mean_return", "value", "mean")
_NO_SCORE = ("", "-", "n/a", "na", "nan")
_LAYOUT = "Give it the columns env, label and score, with a row for each score."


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
    return re.sub(r"[\W_]", "", name.casefold())


def _read_scores(path: Path) -> list[tuple[str, str, float]]:
    """Each score with its label and environment. Without a column of scores, every other column is one label's."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is too large for a file of published scores: the limit is {MAX_BYTES:,} bytes.")
        text = TableText.read(path, *_ENV_NAMES)
        rows = [
            [unicodedata.normalize("NFKC", cell) for cell in row] for row in text.rows() if not row[0].startswith("#")
        ]
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read the published scores in {path}: {error.strerror}.") from error
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path} is no table of published scores ({describe(error)[:200]}). {_LAYOUT}") from error
    names = [name.lower() for name in text.names]
    score_at, label_at = (
        next((names.index(n) for n in own if n in names), None) for own in (_SCORE_NAMES, _LABEL_NAMES)
    )
    scores = []
    for row in rows:
        if any(row[len(names) :]):
            raise InputError(f"{path} has more cells than columns in its row for {row[text.step_column]}. {_LAYOUT}")
        cells = row + [""] * len(names)
        if score_at is None:
            own = {name: cells[at] for at, name in enumerate(text.names) if name and at != text.step_column}
        else:
            own = {(label_at is not None and cells[label_at]) or path.stem: cells[score_at]}
        scores += [
            (label, cells[text.step_column], _number(cell, path))
            for label, cell in own.items()
            if cell.lower() not in _NO_SCORE
        ]
    return scores


def _number(cell: str, path: Path) -> float:
    try:
        if math.isfinite(score := float(cell)):
            return score
    except ValueError:
        pass
    raise InputError(f"{path} holds {cell!r:.40} where a plain number belongs. {_LAYOUT}")

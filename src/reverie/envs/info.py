"""What a step's `info` says: success, a lost life, and the numbers that the user wants logged."""

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from reverie.core.actions import ActionLayout, BadAction
from reverie.envs.families.atari import LIFE_LOST

SUCCESS_KEYS = ("success", "is_success")
CORRECTION = "intervene_action"  # HIL-SERL's key
IS_CORRECTED = "is_intervention"  # LeRobot's flag, which goes with one of its own keys for the action
_OPERATORS_KEYS = ("teleop_action", "action_intervention")
_NEWS = frozenset({LIFE_LOST, CORRECTION, IS_CORRECTED, *SUCCESS_KEYS})


class Report(NamedTuple):
    """From one step of one environment."""

    life_lost: bool
    success: bool | None  # None if it is not reported
    logged: dict[str, float]
    executed: np.ndarray | None  # the action row that an operator put in place of the agent's


def report_of(info: dict[str, Any], logged_keys: tuple[str, ...], actions: ActionLayout) -> Report | None:
    """None if the info holds nothing of interest. Raises `BadAction` for a correction that does not fit."""
    if not logged_keys and _NEWS.isdisjoint(info):
        return None
    values = {key: scalar(entry_at(info, key)) for key in logged_keys}
    logged = {key: float(value) for key, value in values.items() if _is_number(value)}
    verdicts = (_verdict(info[key]) for key in SUCCESS_KEYS if key in info)
    success = next((each for each in verdicts if each is not None), None)
    return Report(info.get(LIFE_LOST) is True, success, logged, _correction_in(info, actions))


def _correction_in(info: dict[str, Any], actions: ActionLayout) -> np.ndarray | None:
    is_flagged = _verdict(info.get(IS_CORRECTED))
    if is_flagged is False:
        return None
    for key in (CORRECTION, *(_OPERATORS_KEYS if is_flagged else ())):
        if info.get(key) is not None:
            try:
                return actions.encode_one(info[key], is_lenient=True)[0]
            except BadAction as error:
                raise BadAction(f"info['{key}'] {error}") from None
    if is_flagged:
        raise BadAction(f"info['{IS_CORRECTED}'] is true, but info['teleop_action'] does not give the executed action")
    return None


def entry_at(info: Mapping[str, Any], key: str) -> Any:
    """The entry of that name, in which dots may join the keys of nested tables, or None."""
    table, name = table_of(info, key)
    return table.get(name)


def table_of(info: Mapping[str, Any], key: str) -> tuple[Mapping[str, Any], str]:
    """The innermost table that `key` leads into, and the rest of the key."""
    outer, _, rest = key.partition(".")
    if key not in info and isinstance(info.get(outer), Mapping):
        return table_of(info[outer], rest)
    return info, key


def numeric_keys(info: Any, prefix: str = "") -> Iterator[str]:
    """The keys that could be logged."""
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            yield from numeric_keys(value, f"{prefix}{key}.")
        elif _is_number(scalar(value)) and key != LIFE_LOST:
            yield f"{prefix}{key}"


def scalar(value: Any) -> Any:
    """The one number inside a NumPy scalar, array or tensor; anything else as it is."""
    try:
        return value.item()
    except (AttributeError, ValueError, RuntimeError):
        return value


def counts_as_success(reported: bool | None, terminated: bool, last_reward: float) -> bool:
    """Whether an episode succeeded: as reported, or with no report, if it ended in a rewarded termination."""
    return bool(terminated and last_reward > 0) if reported is None else reported


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _verdict(report: Any) -> bool | None:
    """A flag, or a table of flags: its `task` if it has one, as robosuite's do, and otherwise all of them."""
    if isinstance(report, Mapping):
        parts = [report["task"]] if "task" in report else report.values()
        verdicts = [verdict for part in parts if (verdict := _verdict(part)) is not None]
        return all(verdicts) if verdicts else None
    value = scalar(report)
    return bool(value) if isinstance(value, numbers.Real) else None

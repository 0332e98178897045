"""Reads the arrays of a batched step: its rewards, its flags, and the entries of its `info`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from reverie.core.arrays import is_tensor, to_host
from reverie.core.observations import part_at
from reverie.core.spaces import Space, map_leaves
from reverie.envs.checked import MAX_REWARD, Misbehaviour, as_flag, as_reward
from reverie.envs.info import SUCCESS_KEYS, table_of

FINAL_INFO = "final_info"
FINAL_KEYS = ("final_obs", "final_observation")  # ManiSkill keeps Gymnasium's older name


def rewards_of(given: Any, count: int) -> np.ndarray:
    """As a fresh float64 array."""
    rewards = _one_each(given, count, "the rewards").astype(np.float64)
    if not np.abs(rewards).max() <= MAX_REWARD:
        _blame(rewards, as_reward)
    return rewards


def flags_of(name: str, given: Any, count: int) -> np.ndarray:
    """As a fresh bool array."""
    flags = _one_each(given, count, name)
    if flags.dtype != bool and not ((flags == 0) | (flags == 1)).all():
        _blame(flags, lambda flag: as_flag(name, flag))
    return flags.astype(bool)


def _one_each(given: Any, count: int, name: str) -> np.ndarray:
    values = np.asarray(to_host(given))
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "biuf":
        raise Misbehaviour(
            f"{name} must be a number for each of the {count} environments, not {values.dtype} of shape {values.shape}"
        )
    return values.reshape(count)


def _blame(values: np.ndarray, check: Any) -> None:
    for row, value in enumerate(values):
        try:
            check(value)
        except Misbehaviour as error:
            error.row = row
            raise


def numbers_in(info: Mapping[str, Any], key: str, ended: np.ndarray) -> np.ndarray | None:
    """Each row's number under that key, with NaN where it has none. A row that was reset has it in `final_info`."""
    values = _column(info, key, len(ended))
    if not (isinstance(info.get(FINAL_INFO), Mapping) and ended.any()):
        return values
    final = _column(info[FINAL_INFO], key, len(ended))
    if values is None and final is None:
        return None
    return np.where(ended, np.nan if final is None else final, np.nan if values is None else values)


def _column(info: Mapping[str, Any], key: str, count: int) -> np.ndarray | None:
    """A single number, such as a simulator's mean over its environments, stands for every row."""
    table, name = table_of(info, key)
    if name not in table:
        return None
    values = np.asarray(to_host(table[name])) if _is_array(table[name]) or np.isscalar(table[name]) else np.zeros(0)
    if values.dtype.kind not in "biuf" or values.size not in (1, count):
        return None
    values = np.broadcast_to(values.reshape(-1).astype(np.float64), count)
    return np.where(reported(table, name, count) & np.isfinite(values), values, np.nan)


def reported(table: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    """Which rows set that entry. Gymnasium says so under the same name with an underscore before it."""
    return np.asarray(to_host(table[f"_{name}"]), bool) if f"_{name}" in table else np.ones(count, bool)


def successes_in(info: Mapping[str, Any], ended: np.ndarray) -> np.ndarray | None:
    """Like `numbers_in`, for whichever key reports success."""
    keys = (name for key in SUCCESS_KEYS for name in (key, f"{key}.task"))
    return next((values for key in keys if (values := numbers_in(info, key, ended)) is not None), None)


def numeric_columns(info: Mapping[str, Any], count: int, prefix: str = "") -> Iterator[str]:
    """The keys that could be logged."""
    for key, value in info.items():
        if isinstance(value, Mapping) and key not in FINAL_KEYS:
            yield from numeric_columns(value, count, prefix if key == FINAL_INFO else f"{prefix}{key}.")
        elif isinstance(key, str) and key[:1] != "_" and key not in FINAL_KEYS:
            yield from [prefix + key] * (_column(info, key, count) is not None)


def final_observations(info: Mapping[str, Any], space: Space, rows: np.ndarray, count: int) -> Any:
    """Those rows' last observations, as a batch of their own, or None if the environment does not give them."""
    key = next((key for key in FINAL_KEYS if info.get(key) is not None), None)
    if key is None or not reported(info, key, count)[rows].all():
        return None
    given = info[key]
    if isinstance(given, list) or (isinstance(given, np.ndarray) and given.dtype == object):
        return map_leaves(space, lambda path: np.stack([to_host(part_at(given[row], path)) for row in rows]))
    return some_rows(given, rows)


def some_rows(batch: Any, rows: np.ndarray) -> Any:
    """Of each array in nested dicts and tuples."""
    if isinstance(batch, Mapping):
        return {
            key: some_rows(part, rows) for key, part in batch.items() if str(key)[:1] != "_" or key[1:] not in batch
        }
    if isinstance(batch, tuple):
        return tuple(some_rows(part, rows) for part in batch)
    if isinstance(batch, list):
        return [batch[row] for row in rows]
    if _is_array(batch) and (not batch.ndim or len(batch) <= rows.max()):
        raise Misbehaviour(f"an array of shape {tuple(batch.shape)} must have a row for every environment")
    return batch[rows] if _is_array(batch) else batch


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)

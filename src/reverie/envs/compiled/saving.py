"""A compiled pool's rows in a checkpoint. Attributes are stored by name, so an edited or plain class can take them."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from reverie.core.state import State
from reverie.envs.calls import MethodCall
from reverie.envs.checked import CheckedEnv, Misbehaviour
from reverie.envs.compiled import rows
from reverie.envs.compiled.rng import ALL_BITS
from reverie.envs.compiled.rows import ARRAY, CELL, NUMBER, TABLE, RowLayout, kind_of
from reverie.envs.episode import Episode
from reverie.envs.snapshot import layers_of

KEY = "compiled_rows"
_VERDICTS = (False, True, None)  # by a cell that is 0, 1 or -1


def episode_from(cells: Sequence[int], total: float) -> Episode:
    """From the first cells of a row."""
    success, final_success = _VERDICTS[cells[rows.SUCCESS]], _VERDICTS[cells[rows.FINAL_SUCCESS]]
    return Episode(cells[rows.SEED], cells[rows.LENGTH], total, success, final_success=final_success)


def write_episode(episode: Episode, header: np.ndarray) -> None:
    """The reverse of `episode_from`."""
    header[[rows.SEED, rows.LENGTH]] = episode.seed, episode.length
    header[[rows.SUCCESS, rows.FINAL_SUCCESS]] = [
        -1 if v is None else v for v in (episode.success, episode.final_success)
    ]
    header.view(np.float64)[rows.TOTAL] = episode.total_reward


def place(checked: CheckedEnv, header: np.ndarray, values: Mapping[str, Any], inherited: Mapping[str, Any]) -> None:
    """Puts a plain environment, and Gymnasium's wrappers around it, where a row stands.

    A number that still has the value `inherited` from the class stays the class's, since a curriculum may set it there.
    """
    *wrappers, env = layers_of(checked.env)
    same = {name for name, value in inherited.items() if name not in vars(env) and value == values.get(name)}
    values = {name: value for name, value in values.items() if name not in same}
    length = int(header[rows.LENGTH])
    vars(env).update(values, _rng_state=int(header[rows.RNG]) & ALL_BITS, _episode_steps=length)
    for wrapper in wrappers:
        if isinstance(wrapper, gym.wrappers.TimeLimit):
            vars(wrapper)["_elapsed_steps"] = length
        elif isinstance(wrapper, gym.wrappers.OrderEnforcing):
            wrapper._has_reset = True


def inherited_by(env: Any, names: Iterable[str]) -> dict[str, Any]:
    """Those of these attributes that are numbers of its class."""
    found = {name: getattr(env, name, None) for name in names if name not in vars(env)}
    return {name: value for name, value in found.items() if (kind := kind_of(value)) and kind.form != ARRAY}


def columns_of(layout: RowLayout, table: np.ndarray) -> dict[str, list[np.ndarray]]:
    """Each attribute of all rows: one array, or for a tuple one for each item."""
    found = {}
    for name, kind in layout.kinds.items():
        offset = layout.offsets[name]
        if kind.form == ARRAY:
            starts = table.view(np.int64)[:, offset // CELL]
            items = np.stack([row[start : start + kind.nbytes] for row, start in zip(table, starts, strict=True)])
            found[name] = [items.view(kind.dtypes[0]).reshape(len(table), *kind.shape)]
        elif kind.form != TABLE:
            cells = [table[:, offset + CELL * n :][:, :CELL].copy() for n in range(len(kind.dtypes))]
            found[name] = [each.view(dtype)[:, 0].copy() for each, dtype in zip(cells, kind.dtypes, strict=True)]
    return found


def state_of(
    layout: RowLayout,
    table: np.ndarray,
    initial: Mapping[str, list[np.ndarray]],
    log: np.ndarray,
    call_steps: list[list[int]],
) -> State:
    """An attribute that has its `initial` values is left out, so a constant that is corrected stays corrected."""
    header = table.view(np.int64)[:, : rows.HEADER].copy()
    columns = columns_of(layout, table)
    views = {}  # for each row, the array that holds this one, and where
    homes = np.array(list(layout.homes.values()))
    for name, home in layout.homes.items():
        starts = table.view(np.int64)[:, layout.offsets[name] // CELL]
        if (starts != home).any():
            holders = np.searchsorted(homes, starts, side="right") - 1
            views[name] = np.stack([holders, starts - homes[holders]], axis=1)
    logged = np.minimum(header[:, rows.LENGTH], log.shape[1])
    return {
        "header": header,
        "forms": {name: layout.kinds[name].form for name in columns},
        "changed": {
            name: items
            for name, items in columns.items()
            if not (name in initial and len(items) == len(initial[name]))
            or not all(map(np.array_equal, items, initial[name]))
        },
        "arrays": list(layout.homes),
        "views": views,
        "actions": np.concatenate([actions[:length] for actions, length in zip(log, logged, strict=True)]),
        "action_ends": np.cumsum([0, *logged]),
        "call_steps": call_steps,
    }


def ended_rows(state: State) -> list[int]:
    """Those that were waiting for a reset."""
    return np.flatnonzero(state[KEY]["header"][:, rows.IS_OVER]).tolist()


def episodes_begun(state: State) -> list[int]:
    """By each row."""
    return state[KEY]["header"][:, rows.BEGUN].tolist()


def episode_of(state: State, index: int) -> Episode:
    """A row's open episode."""
    saved = state[KEY]
    header = saved["header"][index]
    episode = episode_from(header.tolist(), float(header.view(np.float64)[rows.TOTAL]))
    episode.log = bytearray(saved["actions"][slice(*saved["action_ends"][index : index + 2])].tobytes())
    episode.call_steps = tuple(saved["call_steps"][index])
    return episode


def bring_back(checked: CheckedEnv, state: State, index: int, late: Mapping[str, Any] | None = None) -> bool:
    """Puts a new plain environment where a saved row stood, unless its attributes no longer fit, and says which."""
    saved = state[KEY]
    env = layers_of(checked.env)[-1]
    values = {name: _value(saved["forms"][name], items, index) for name, items in saved["changed"].items()}
    for name, value in values.items():
        then, now = kind_of(value), kind_of(getattr(env, name, None)) or (late or {}).get(name)
        if then and now and not then.fits(now):
            return False
    unknown = rows.assigned_names(type(env)) - saved["forms"].keys()
    if any(kind_of(getattr(env, name, None)) or name in (late or {}) for name in unknown):
        return False
    for name in saved["forms"].keys() - values.keys():
        if (value := vars(env).get(name)) is not None:
            values[name] = value.copy() if isinstance(value, np.ndarray) else value
    for name, places in saved["views"].items():
        holder, start = values.get(saved["arrays"][places[index, 0]]), int(places[index, 1])
        view = values.get(name)
        if isinstance(holder, np.ndarray) and isinstance(view, np.ndarray) and start + view.nbytes <= holder.nbytes:
            values[name] = np.ndarray(view.shape, view.dtype, holder, start)
    make_calls(checked, state, int(saved["header"][index, rows.SEED]))
    place(checked, saved["header"][index], values, inherited_by(env, values))
    return True


def make_calls(checked: CheckedEnv, state: State, seed: int) -> None:
    """A curriculum may have changed what no row holds, such as a table or a string."""
    if state["calls"]:
        with contextlib.suppress(Misbehaviour):  # a method may need an episode to act on
            checked.reset(seed, checked.observation_layout.zeros())
        for call in state["calls"]:
            checked.call(MethodCall(*call))


def _value(form: str, items: list[np.ndarray], index: int) -> Any:
    if form == ARRAY:
        return np.array(items[0][index])
    return items[0][index].item() if form == NUMBER else tuple(item[index].item() for item in items)

"""A compiled pool's rows in a checkpoint. Attributes are stored by name, so an edited or plain class can take them."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from reverie.core.state import State
from reverie.envs.calls import MethodCall
from reverie.envs.checked import CheckedEnv, Misbehaviour
from reverie.envs.compiled import rows
from reverie.envs.compiled.draws import digests_of
from reverie.envs.compiled.rng import ALL_BITS
from reverie.envs.compiled.rows import ARRAY, CELL, NUMBER, TABLE, RowLayout, kind_of
from reverie.envs.episode import Episode
from reverie.envs.snapshot import layers_of

KEY = "compiled_rows"
_VERDICTS = (False, True, None)  # by a cell that is 0, 1 or -1
_LARGEST_SAVED_TABLE = 2**20  # bytes, unless the copies differ in it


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


class Made(NamedTuple):
    """What the constructors gave."""

    alike: dict[str, list[np.ndarray]]  # each attribute that is the same in all copies, as a column of one row
    digests: dict[str, str]  # of the first copy's state, and of the constants on it that compiled code reads

    @classmethod
    def of(cls, envs: Sequence[Any], layout: RowLayout, table: np.ndarray, names: Collection[str]) -> "Made":
        """Before any episode. `names` are the attributes that count."""
        columns = {name: items for name, items in columns_of(layout, table).items() if name in names}
        firsts = {name: [item[:1].copy() for item in items] for name, items in columns.items()}
        alike = _unchanged(columns, firsts)
        for name in layout.tables if len(envs) == 1 else ():  # one copy cannot show whether a table was drawn
            if (array := getattr(envs[0], name)).nbytes <= _LARGEST_SAVED_TABLE:
                alike[name] = [array[None].copy()]
        return cls(alike, digests_of(envs[0], names))

    def edited(self, env: Any, layout: RowLayout) -> dict[str, str]:
        """The digests of the first copy's tables and constants, where Python has changed them since."""
        now = digests_of(env, (self.digests.keys() - layout.kinds.keys()) | set(layout.tables))
        return {name: found for name, found in now.items() if found != self.digests.get(name)}

    def changed(self, columns: Mapping[str, list[np.ndarray]]) -> dict[str, list[np.ndarray]]:
        """Those in which some row differs from what all were given."""
        unchanged = _unchanged(columns, self.alike)
        return {name: items for name, items in columns.items() if name not in unchanged}


def _unchanged(columns: Mapping[str, list[np.ndarray]], firsts: Mapping[str, list[np.ndarray]]) -> dict[str, Any]:
    return {
        name: firsts[name]
        for name, items in columns.items()
        if [item.shape[1:] for item in items] == [item.shape[1:] for item in firsts.get(name, ())]
        and all((item == first).all() for item, first in zip(items, firsts[name], strict=True))
    }


def state_of(
    envs: Sequence[Any], layout: RowLayout, table: np.ndarray, made: Made, log: np.ndarray, call_steps: list[list[int]]
) -> State:
    """What is still as the constructor `made` it is kept apart, so that a constant that is corrected stays so."""
    header = table.view(np.int64)[:, : rows.HEADER].copy()
    changed = made.changed(columns_of(layout, table))
    edited = made.edited(envs[0], layout)
    for name in layout.tables:
        first, *others = (getattr(env, name) for env in envs)
        are_alike = all(other is first or np.array_equal(other, first, equal_nan=True) for other in others)
        if name in edited or not are_alike:
            changed[name] = [np.stack([first] if are_alike else [first, *others])]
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
        "forms": {name: ARRAY if kind.form == TABLE else kind.form for name, kind in layout.kinds.items()},
        "changed": changed,
        "unchanged": {name: items for name, items in made.alike.items() if name not in changed},
        "digests": {name: found for name, found in made.digests.items() if name not in changed},
        "edited": {name: found for name, found in edited.items() if name not in changed},
        "tables": layout.tables,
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


def bring_back(
    checked: CheckedEnv, state: State, index: int, drawn: set[str], late: Mapping[str, Any] | None = None
) -> bool:
    """Puts a new plain environment where a saved row stood, and says whether it could.

    It cannot if its attributes no longer fit, or if the constructor has `drawn` anew what was not saved.
    """
    saved = state[KEY]
    env = layers_of(checked.env)[-1]
    values = {name: _value(saved["forms"][name], items, index) for name, items in saved["changed"].items()}
    if drawn - saved["unchanged"].keys():
        return False
    values |= {name: _value(saved["forms"][name], saved["unchanged"][name], 0) for name in drawn}
    for name, value in values.items():
        then, now = kind_of(value), kind_of(getattr(env, name, None)) or (late or {}).get(name)
        if then and now and not then.fits(now):
            return False
    unknown = rows.assigned_names(type(env)) - saved["forms"].keys()
    if any(kind_of(getattr(env, name, None)) or name in (late or {}) for name in unknown):
        return False
    for name in saved["forms"].keys() - values.keys():
        if (value := vars(env).get(name)) is not None and (state["calls"] or name not in saved["tables"]):
            values[name] = value.copy() if isinstance(value, np.ndarray) else value
    for name, places in saved["views"].items():
        holder, start = values.get(saved["arrays"][places[index, 0]]), int(places[index, 1])
        view = values.get(name)
        if isinstance(holder, np.ndarray) and isinstance(view, np.ndarray) and start + view.nbytes <= holder.nbytes:
            values[name] = np.ndarray(view.shape, view.dtype, holder, start)
    make_calls(checked, state, int(saved["header"][index, rows.SEED]))
    if state["calls"] and digests_of(env, saved["edited"]) != saved["edited"]:  # they depended on the state
        return False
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
        return np.array(items[0][index % len(items[0])])  # a table that all rows share is saved once
    return items[0][index].item() if form == NUMBER else tuple(item[index].item() for item in items)

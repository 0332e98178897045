"""What goes into a checkpoint, and how it comes back.

A state is a tree of dicts and lists whose leaves are JSON values, arrays and `Page`s. Arrays are views, not copies, and
restoring writes in place, so what others hold of an object stays valid.
"""

import collections
import importlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from reverie.core.actions import ActionLayout
from reverie.core.arrays import is_tensor
from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout

State = dict[str, Any]
_SCALARS = (bool, int, float, str, type(None))
_NEVER_CHANGE = (ObservationLayout, ActionLayout)
_COLLECTIONS: dict[str, type] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


class StateMismatch(ValueError):
    """A saved state does not fit the object that it is restored into."""


class Cache(dict[Any, Any]):
    """A dict of what can be made again. It is neither checkpointed nor copied."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()


@dataclass(frozen=True)
class Page:
    """A slice of a large memory. A checkpoint writes it again only if `revision` has changed."""

    revision: int
    read: Callable[[], dict[str, np.ndarray]]  # gives nothing if the page was lost to damage


def keys(*same: str, **renamed: str) -> dict[str, str]:
    """For `stored_keys`: each key with its attribute. After renaming an attribute, write `key="new_name"`."""
    return dict(zip(same, same, strict=True)) | renamed


class Stateful:
    """Reverie's own classes declare their `stored_keys`, which are the format: a change to them needs a migration.

    In a user's class, every other attribute is saved too, under its own name, unless it is named `transient`.
    """

    stored_keys: ClassVar[dict[str, str]] = {}
    transient: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()  # older checkpoints lack these, which then keep their first value

    def get_state(self) -> State:
        """Everything that a resumed run needs of it."""
        declared, own = declared_keys(self), _users_attributes(self)
        if clash := declared.keys() & own:
            raise InputError(f"{type(self).__name__}.{clash.pop()} has a name that checkpoints use. Rename it.")
        state = {key: _capture(getattr(self, name), key) for key, name in declared.items()}
        return state | {name: _describe(getattr(self, name), f"{type(self).__name__}.{name}") for name in own}

    def set_state(self, state: State) -> None:
        """Raises `StateMismatch`, with the key's name, if one is missing or unknown or does not fit."""
        declared, own = declared_keys(self), _users_attributes(self)
        needed = [name for name in own if getattr(self, name) is not None and name not in self.optional]
        if missing := [key for key in (*declared, *needed) if key not in state]:
            raise StateMismatch(f"{missing[0]} was not saved")
        for key, saved in sorted(state.items(), key=lambda item: [*declared, item[0]].index(item[0])):
            if key in declared:
                setattr(self, declared[key], _restore(getattr(self, declared[key]), saved, key))
            elif is_ours(self):
                raise StateMismatch(f"{key} is not known")
            elif key not in _inherited(self, "transient"):  # perhaps one that was first set during the run
                setattr(self, key, _rebuild(vars(self).get(key), saved, key))


def is_ours(owner: Stateful) -> bool:
    """Whether its class is one of reverie's, and not a user's subclass."""
    return type(owner).__module__.startswith("reverie.")


def _inherited(owner: Stateful, table: str) -> list[str]:
    return [name for base in type(owner).__mro__ for name in vars(base).get(table, ())]


def declared_keys(owner: Stateful) -> dict[str, str]:
    """Its classes' `stored_keys`, the base's first."""
    return {
        key: name for base in reversed(type(owner).__mro__) for key, name in vars(base).get("stored_keys", {}).items()
    }


def _users_attributes(owner: Stateful) -> list[str]:
    if is_ours(owner):
        return []
    skipped = {*_inherited(owner, "transient"), *declared_keys(owner).values()}
    return [name for name, value in vars(owner).items() if name not in skipped and not _needs_no_saving(value)]


def _needs_no_saving(value: Any) -> bool:
    is_compiled = hasattr(value, "__wrapped__") and hasattr(value, "history")  # the back end saves that
    is_config = hasattr(type(value), "network_fields")
    return is_compiled or is_config or isinstance(value, (*_NEVER_CHANGE, Cache))


# By its methods: environment workers must not import torch.
def _is_module(value: Any) -> bool:
    return hasattr(value, "named_parameters")


def _capture(value: Any, name: str) -> Any:
    """For a value whose shape and type the restoring object knows."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (*_SCALARS, np.ndarray)):
        return value
    if isinstance(value, Stateful):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, dict):
        return {key: _capture(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_capture(item, name) for item in value]
    if _is_module(value):
        return _capture(value.state_dict(), name)
    if is_tensor(value):
        return value.detach().cpu().numpy()
    raise InputError(
        f"Cannot save {name}, a {type(value).__name__}. If it never changes, name it in the class's transient tuple. "
        "Otherwise give it state_dict and load_state_dict methods."
    )


def _restore(current: Any, saved: Any, name: str) -> Any:
    """The reverse of `_capture`."""
    if isinstance(current, (*_SCALARS, np.generic)) or saved is None:
        if isinstance(saved, dict) or (saved is None and not isinstance(current, (*_SCALARS, np.generic))):
            raise StateMismatch(f"{name} is used by only one of the checkpoint and the config")
        return saved
    if isinstance(current, Stateful):
        current.set_state(saved)
    elif isinstance(current, np.random.Generator):
        current.bit_generator.state = saved
    elif isinstance(current, dict):
        if current.keys() != saved.keys():
            raise StateMismatch(f"{name} differs in {sorted(current.keys() ^ saved.keys())}")
        for key in current:
            current[key] = _restore(current[key], saved[key], f"{name}.{key}")
    elif isinstance(current, list):
        if len(current) != len(saved):
            raise StateMismatch(f"{name} was saved with {len(saved)} items, but now has {len(current)}")
        current[:] = [_restore(item, saved_item, name) for item, saved_item in zip(current, saved, strict=True)]
    elif _is_module(current):
        _restore(current.state_dict(), saved, name)
    elif tuple(current.shape) != np.shape(saved):
        raise StateMismatch(f"{name} was saved with shape {np.shape(saved)}, but now has {tuple(current.shape)}")
    elif isinstance(current, np.ndarray):
        current[...] = saved
    else:
        current.detach().copy_(current.new_tensor(saved))
    return current


def _accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """For optimisers, schedulers and other libraries' generators, which hand out a copy of their state."""
    if isinstance(value, Stateful) or _is_module(value):
        return None
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if hasattr(value, "param_groups"):
        return _optimiser_accessors(value)
    for get, put in (("state_dict", "load_state_dict"), ("get_state", "set_state")):
        if hasattr(value, get) and hasattr(value, put):
            return getattr(value, get), getattr(value, put)
    return None


def _describe(value: Any, name: str) -> Any:
    """For a user's value, which may have grown or changed its type since `__init__`, and so is saved with its type."""
    if isinstance(value, np.generic):
        return {"$number": np.asarray(value)} if value.dtype.kind in "biuf" else value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        raise InputError(f"Cannot save {name}, an array of {value.dtype}. Keep numbers in it, or use a list.")
    if isinstance(value, (*_SCALARS, np.ndarray)):
        return value
    if isinstance(value, dict):
        return {"$pairs": [[_describe(key, name), _describe(item, f"{name}[{key!r}]")] for key, item in value.items()]}
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        items = [_describe(item, name) for item in value]
        if isinstance(value, collections.deque):
            return {"$deque": items, "most": value.maxlen}
        return next(({tag: items} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), items)
    if is_tensor(value):
        return {"$tensor": _capture(value, name), "device": value.device.type}
    accessors = _accessors(value)
    return {"$object": _describe(accessors[0](), name) if accessors else _capture(value, name)}


def _rebuild(current: Any, saved: Any, name: str) -> Any:
    """The reverse of `_describe`, in place where `current` allows. It also reads what `_capture` wrote."""
    tag = next(iter(saved), "") if isinstance(saved, dict) else ""
    if tag == "$number":
        return saved[tag][()]
    if tag == "$tensor":
        return _restore(current, saved[tag], name) if is_tensor(current) else _new_tensor(saved)
    if tag == "$pairs":
        return _rebuild_dict(current, [(_rebuild(None, key, name), item) for key, item in saved[tag]], name)
    if isinstance(saved, list) or tag in (*_COLLECTIONS, "$deque"):
        return _rebuild_sequence(current, saved, tag, name)
    if isinstance(saved, np.ndarray):
        is_kept = is_tensor(current) or (isinstance(current, np.ndarray) and current.dtype == saved.dtype)
        return _restore(current, saved, name) if is_kept else saved.copy()
    if not isinstance(saved, dict):
        return saved
    if tag != "$object" and (current is None or isinstance(current, dict)):  # JSON has turned its keys into text
        known = {str(key): key for key in current or ()}
        return _rebuild_dict(current, [(known.get(key, key), item) for key, item in saved.items()], name)
    if isinstance(current, _SCALARS):
        raise StateMismatch(f"{name} was made during the run. Make it in __init__, so that it can be restored")
    inner = saved.get("$object", saved)
    if accessors := _accessors(current):
        accessors[1](_rebuild(None, inner, name))
        return current
    return _restore(current, inner, name)


def _new_tensor(saved: State) -> Any:
    torch = importlib.import_module("torch")  # only a process with an agent gets here
    return torch.tensor(saved["$tensor"], device=saved["device"] if torch.cuda.is_available() else "cpu")


def _rebuild_dict(current: Any, pairs: list[tuple[Any, Any]], name: str) -> dict[Any, Any]:
    result = current if isinstance(current, dict) else {}  # kept, as it may be a Counter or a defaultdict
    items = [(key, _rebuild(result.get(key), item, f"{name}[{key!r}]")) for key, item in pairs]
    result.clear()
    for key, item in items:
        result[key] = item
    return result


def _rebuild_sequence(current: Any, saved: Any, tag: str, name: str) -> Any:
    stored = saved[tag] if tag else saved
    is_alike = isinstance(current, list | tuple) and len(current) == len(stored)
    items = [_rebuild(current[index] if is_alike else None, item, name) for index, item in enumerate(stored)]
    if tag == "$deque":
        return collections.deque(items, saved["most"])
    if tag:
        return current._make(items) if hasattr(current, "_make") else _COLLECTIONS[tag](items)
    result = current if isinstance(current, list) else []
    result[:] = items
    return result


def described(value: Any, name: str) -> Any:
    """Any value that can be saved, with its type."""
    return _describe(value, name)


def rebuilt(saved: Any) -> Any:
    """The reverse of `described`."""
    return _rebuild(None, saved, "")


def load_optimiser(optimiser: Any, state: State) -> None:
    """`load_state_dict`, after which each moment lies in memory as its parameter does, as a new one would."""
    optimiser.load_state_dict(state)
    for parameter, own in optimiser.state.items():
        for key, value in own.items():
            if is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                own[key] = _laid_out_like(parameter, value)


def _laid_out_like(parameter: Any, values: Any) -> Any:
    return parameter.new_empty_strided(parameter.shape, parameter.stride(), dtype=values.dtype).copy_(values)


def _optimiser_accessors(optimiser: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """With the gradients that have added up since its last `zero_grad`."""
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]

    def put(state: State) -> None:
        for parameter, gradient in zip(parameters, state.pop("gradients", ()), strict=False):
            parameter.grad = None if gradient is None else _laid_out_like(parameter, gradient)
        load_optimiser(optimiser, state)

    return lambda: optimiser.state_dict() | {"gradients": [parameter.grad for parameter in parameters]}, put


def restore_module(module: Any, arrays: dict[str, np.ndarray]) -> None:
    """Writes a policy's saved weights and buffers into it."""
    _restore(module, arrays, "policy")


def capture_module(module: Any) -> dict[str, np.ndarray]:
    """A policy's weights and buffers, by name."""
    arrays: dict[str, np.ndarray] = _capture(module, "policy")
    return arrays

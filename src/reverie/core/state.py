"""Saving by default: everything that a `Stateful` holds is saved unless it is named transient.

A state is a tree of dicts and lists whose leaves are JSON values, arrays and `Page`s. Arrays are
views, not copies, and restoring writes in place, so views that others hold stay valid.
Attribute names are part of the checkpoint format: renaming one needs a migration.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from reverie.core.actions import ActionLayout
from reverie.core.config import Config
from reverie.core.observations import ObservationLayout

State = dict[str, Any]
_SCALARS = (bool, int, float, str, type(None))
_NEVER_CHANGE = (Config, ObservationLayout, ActionLayout)


class StateMismatch(ValueError):
    """A saved state does not fit the object that it is restored into."""


@dataclass(frozen=True)
class Page:
    """A slice of a large memory. A checkpoint writes it again only if `revision` has changed."""

    revision: int
    read: Callable[[], dict[str, np.ndarray]]  # gives nothing if the page was lost to damage


class Stateful:
    transient: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()  # older checkpoints lack these, which then keep their first value

    def _saved_names(self) -> list[str]:
        skipped = {name for base in type(self).__mro__ for name in vars(base).get("transient", ())}
        return [
            name for name, value in vars(self).items() if name not in skipped and not isinstance(value, _NEVER_CHANGE)
        ]

    def get_state(self) -> State:
        return {name: _capture(getattr(self, name), name) for name in self._saved_names()}

    def set_state(self, state: State) -> None:
        for name in self._saved_names():
            if name not in state and (getattr(self, name) is None or name in self.optional):
                continue  # a part that is newer than the checkpoint
            if name not in state:
                raise StateMismatch(f"{name} was not saved")
            setattr(self, name, _restore(getattr(self, name), state[name], name))


# Tensors and modules are recognised by their methods: environment workers must not import torch.
def _capture(value: Any, name: str) -> Any:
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
    if hasattr(value, "state_dict"):
        return _capture(value.state_dict(), name)
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()
    raise TypeError(f"Cannot save {name}, a {type(value).__name__}: make it Stateful or name it transient.")


def _restore(current: Any, saved: Any, name: str) -> Any:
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
    elif hasattr(current, "state_dict"):
        _restore(current.state_dict(), saved, name)
    elif tuple(current.shape) != saved.shape:
        raise StateMismatch(f"{name} was saved with shape {saved.shape}, but now has {tuple(current.shape)}")
    elif isinstance(current, np.ndarray):
        current[...] = saved
    else:
        current.detach().copy_(current.new_tensor(saved))
    return current


def restore_module(module: Any, arrays: dict[str, np.ndarray]) -> None:
    _restore(module, arrays, "policy")


def capture_module(module: Any) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = _capture(module, "policy")
    return arrays

"""What `state_dict` leaves out, yet a run may change: the layers' plain attributes, and which are frozen."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.core.state import StateMismatch

_PLAIN = (bool, int, float, str, type(None))
_OF_LEARNING = ("training", "requires_grad")
_AS_BUILT: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def _is_plain(value: Any) -> bool:
    is_list = isinstance(value, list | tuple)
    return all(isinstance(each, (*_PLAIN, np.generic)) for each in (value if is_list else [value]))


def _attributes_of(network: nn.Module, known: Mapping[str, Any] | None) -> dict[str, Any]:
    """As JSON holds them. A tensor that was not `known` at first is taken for a layer's cache."""
    found = {}
    for path, layer in network.named_modules():
        prefix, transient = f"{path}." * bool(path), getattr(type(layer), "transient", ())
        for name, value in vars(layer).items():
            if isinstance(value, dict | set) or name in transient:  # most are a layer's tables of hooks
                continue
            if isinstance(value, Tensor | np.ndarray):
                if known is None or np.shape(known.get(prefix + name, [None])) == tuple(value.shape):
                    found[prefix + name] = value.tolist()
            elif _is_plain(value):
                is_list = isinstance(value, list | tuple)
                found[prefix + name] = [*map(_item, value)] if is_list else _item(value)
        found |= {
            f"{prefix}{name}.requires_grad": each.requires_grad for name, each in layer.named_parameters(recurse=False)
        }
    return found


def _item(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def note_as_built(network: nn.Module) -> None:
    """`changed_attributes` compares with this moment."""
    if network not in _AS_BUILT:
        _AS_BUILT[network] = _attributes_of(network, None)


def changed_attributes(network: nn.Module, *, with_modes: bool = True) -> dict[str, Any]:
    """By their paths, such as `dropout.p`. A policy that only acts needs no modes."""
    note_as_built(network)
    before = _AS_BUILT[network]
    changed = {
        path: now for path, now in _attributes_of(network, before).items() if repr(before.get(path, ...)) != repr(now)
    }
    return {path: now for path, now in changed.items() if with_modes or path.rpartition(".")[2] not in _OF_LEARNING}


def set_attributes(network: nn.Module, changed: Mapping[str, Any]) -> None:
    """The reverse of `changed_attributes`."""
    undone = {path: _AS_BUILT[network][path] for path in changed_attributes(network) if path in _AS_BUILT[network]}
    for path, value in (undone | dict(changed)).items():
        owner_path, _, name = path.rpartition(".")
        try:
            owner = network.get_parameter(owner_path) if name == "requires_grad" else network.get_submodule(owner_path)
        except AttributeError:
            raise StateMismatch(f"{owner_path} is not in the network") from None
        now = getattr(owner, name, None)
        if isinstance(now, Tensor):
            setattr(owner, name, torch.tensor(value, dtype=now.dtype, device=now.device))
        elif isinstance(now, np.ndarray):
            setattr(owner, name, np.array(value, now.dtype))
        else:
            setattr(owner, name, tuple(value) if isinstance(now, tuple) and isinstance(value, list) else value)

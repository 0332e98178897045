"""Arrays that may be NumPy's or a simulator's tensors. Tensors are told by their methods, so torch is not imported."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def is_tensor(value: Any) -> bool:
    """Whether it is a PyTorch tensor."""
    return hasattr(value, "detach")


def to_host(value: Any) -> Any:
    """A tensor as a NumPy array, which on the CPU shares its memory. Anything else is returned as it is."""
    return value.detach().cpu().numpy() if is_tensor(value) else value


def copy_of(array: Any) -> Any:
    """A copy of the same kind, in the same place."""
    return array.clone() if is_tensor(array) else array.copy()


def device_of(nest: Any) -> Any:
    """The device of the first tensor in nested dicts and tuples, or None if they hold none."""
    if isinstance(nest, Mapping | tuple):
        parts = nest.values() if isinstance(nest, Mapping) else nest
        return next((device for part in parts if (device := device_of(part)) is not None), None)
    return nest.device if is_tensor(nest) else None


def to_device(nest: Any, device: Any) -> Any:
    """Nested dicts and tuples, with each array as a tensor on that device. With None, they stay as they are."""
    if device is None:
        return nest
    if isinstance(nest, dict):
        return {key: to_device(part, device) for key, part in nest.items()}
    if isinstance(nest, tuple):
        return tuple(to_device(part, device) for part in nest)
    return sys.modules["torch"].as_tensor(nest, device=device)


def stand_ins(unwanted: np.ndarray, candidates: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Each row's own number, but for an unwanted one that of a random candidate, if there is any."""
    rows = np.arange(len(unwanted))
    if candidates.any():
        rows[unwanted] = generator.choice(np.flatnonzero(candidates), np.count_nonzero(unwanted))
    return rows


def without_reversal(value: Any) -> Any:
    """A copy of an array that is a reversed view, which PyTorch cannot share. Anything else stays as it is."""
    return value.copy() if isinstance(value, np.ndarray) and min(value.strides, default=0) < 0 else value

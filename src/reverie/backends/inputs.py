"""What a back end's functions take and give: flat dicts of arrays."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Inputs = Mapping[str, np.ndarray | np.generic | Tensor]
Outputs = dict[str, np.ndarray]
Value = TypeVar("Value")


def scalars(**values: float) -> dict[str, np.float32]:
    """Numbers that change from call to call, such as a learning rate, as inputs."""
    return {name: np.float32(value) for name, value in values.items()}


def prefixed(prefix: str, arrays: Mapping[str, Value]) -> dict[str, Value]:
    """With `prefix.` before each name, so that several dicts can share one."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, Value]) -> dict[str, Value]:
    """The reverse of `prefixed`."""
    return {name.partition(".")[2]: array for name, array in arrays.items() if name.startswith(f"{prefix}.")}


def as_tensors(inputs: Inputs, device: torch.device) -> dict[str, Tensor]:
    """On the CPU they share the arrays' memory."""
    return {name: torch.as_tensor(array, device=device) for name, array in inputs.items()}


def row_of(inputs: Inputs, index: int) -> Inputs:
    """One call's inputs, from those of a run of calls."""
    return {name: array[index] for name, array in inputs.items()}  # type: ignore[index]


def stacked(calls: list[Outputs]) -> Outputs:
    """The outputs of a run of calls, with one more axis in front."""
    return {name: np.stack([outputs[name] for outputs in calls]) for name in calls[0]}

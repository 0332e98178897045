"""What a back end's functions take and give: flat dicts of arrays."""

import copy
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Inputs = Mapping[str, np.ndarray | np.generic | Tensor]
Outputs = dict[str, np.ndarray]
Value = TypeVar("Value")
_ALIGNMENT = 512  # bytes, as in PyTorch's own allocator; libraries pick their kernels by it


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


def row_of(inputs: Mapping[str, Value], index: int | slice) -> dict[str, Value]:
    """One call's inputs, from those of a run of calls."""
    return {name: array[index] for name, array in inputs.items()}  # type: ignore[index]


def stacked(calls: list[Outputs]) -> Outputs:
    """The outputs of a run of calls, with one more axis in front."""
    columns: dict[str, list[Any]] = {name: [outputs[name] for outputs in calls] for name in calls[0]}
    return {
        name: torch.stack(rows).cpu().numpy() if isinstance(rows[0], Tensor) else np.stack(rows)
        for name, rows in columns.items()
    }


class Slots:
    """Fixed places for a call's inputs, each on the device that it came on. `arrays` share some of their memory."""

    def __init__(self, inputs: Inputs, *, gives_arrays: bool = False, keeps_strides: bool = False) -> None:
        self.keeps_strides = keeps_strides
        self.latest: Any = None  # the inputs of the call in progress, where the caller sets them
        self.gives_arrays = gives_arrays  # the results are wanted as arrays that share the program's memory
        self.tensors = {name: _copied(values, keeps_strides) for name, values in inputs.items()}
        self.arrays = {
            name: self.tensors[name].numpy() for name, each in inputs.items() if not isinstance(each, Tensor)
        }
        self._others = [name for name in inputs if name not in self.arrays]

    def fill(self, inputs: Any) -> None:
        """Copies a call's inputs into place."""
        for name, array in self.arrays.items():
            array[...] = inputs[name]
        for name in self._others:
            self.tensors[name].copy_(torch.as_tensor(inputs[name]))

    def copy(self) -> "Slots":
        """Others, which hold the same values."""
        return Slots(self.tensors, keeps_strides=self.keeps_strides)


def _copied(values: Any, keeps_strides: bool) -> Tensor:
    tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    return tensor.clone(memory_format=torch.preserve_format if keeps_strides else torch.contiguous_format)


class DeviceSlots(Slots):
    """All on one device. Those from the host arrive in one pinned transfer."""

    def __init__(self, inputs: Inputs, device: torch.device) -> None:
        super().__init__({name: each.to(device) for name, each in inputs.items() if isinstance(each, Tensor)})
        self._offsets, size = {}, 0
        for name, array in inputs.items():
            if not isinstance(array, Tensor):
                self._offsets[name] = size
                size += math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT
        self._packed = torch.zeros(size, dtype=torch.uint8, device=device)
        for name, offset in self._offsets.items():
            like = torch.as_tensor(inputs[name])
            self.tensors[name] = self._packed[offset : offset + like.nbytes].view(like.dtype).view(like.shape)
        self.tensors = {name: self.tensors[name] for name in inputs}
        self.fill(inputs)

    def fill(self, inputs: Any) -> None:
        """An input may be an array at one call and a tensor at the next."""
        # PyTorch reuses pinned memory, but only once the transfer from it has ended.
        staged = torch.empty(len(self._packed), dtype=torch.uint8, pin_memory=self._packed.is_cuda)
        memory = staged.numpy()
        packed = {name for name in self._offsets if not isinstance(inputs[name], Tensor)}
        for name in packed:
            np.ndarray(inputs[name].shape, inputs[name].dtype, memory, self._offsets[name])[...] = inputs[name]
        self._packed.copy_(staged, non_blocking=True)
        for name in inputs.keys() - packed:
            self.tensors[name].copy_(torch.as_tensor(inputs[name]))

    def copy(self) -> Slots:
        """Others, which hold the same values in the same layout."""
        other = copy.copy(self)
        other._packed = self._packed.clone()
        other.tensors = {
            name: each.clone()
            if name not in self._offsets
            else each.new_empty(0).set_(
                other._packed.untyped_storage(), each.storage_offset(), each.shape, each.stride()
            )
            for name, each in self.tensors.items()
        }
        return other

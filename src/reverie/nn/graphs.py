"""An update, or acting, as a function of fixed-shape tensors. On a GPU it is recorded once, as a CUDA graph.

Such a function may change weights and statistics in place. It must not read a tensor's value on the host, and
whatever varies from call to call must be among its inputs or its options.
"""

import functools
import gc
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reverie.core.errors import describe
from reverie.nn.encoders import Tensors, to_tensors

Inputs = Mapping[str, np.ndarray | Tensor]
_EAGER_CALLS = 3  # libraries pick their algorithms and allocate their workspaces in these
_ALIGNMENT = 512  # bytes, as in PyTorch's own allocator; libraries pick their kernels by it


def scalars(**values: float) -> dict[str, np.ndarray]:
    return {name: np.array(value, np.float32) for name, value in values.items()}


def prefixed(prefix: str, arrays: Inputs) -> dict[str, np.ndarray | Tensor]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


class Slots:
    """Fixed places on the device for a call's inputs. Those from the host arrive in one pinned transfer."""

    def __init__(self, inputs: Inputs, device: torch.device) -> None:
        self.tensors = {
            name: array.to(device, copy=True) for name, array in inputs.items() if isinstance(array, Tensor)
        }
        self.offsets, size = {}, 0
        for name, array in inputs.items():
            if isinstance(array, np.ndarray):
                self.offsets[name] = size
                size += math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT
        self.packed = torch.zeros(size, dtype=torch.uint8, device=device)
        for name, offset in self.offsets.items():
            like = torch.as_tensor(inputs[name])
            self.tensors[name] = self.packed[offset : offset + like.nbytes].view(like.dtype).view(like.shape)

    def fill(self, inputs: Inputs) -> None:
        # PyTorch reuses pinned memory, but only once the transfer from it has ended.
        staged = torch.empty(len(self.packed), dtype=torch.uint8, pin_memory=self.packed.is_cuda)
        memory = staged.numpy()
        for name, array in inputs.items():
            if isinstance(array, Tensor):
                self.tensors[name].copy_(array)
            else:
                np.ndarray(array.shape, array.dtype, memory, self.offsets[name])[...] = array
        self.packed.copy_(staged, non_blocking=True)


@dataclass
class _Recording:
    slots: Slots
    calls: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    output: Tensor | None = None


@functools.cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device_index)


class Graphed:
    """Each set of shapes and options gets a graph of its own."""

    def __init__(
        self, function: Callable[..., Tensor], device: torch.device, *, record: bool, warn: Callable[[str], None]
    ) -> None:
        self.function, self.device, self.warn = function, device, warn
        self.records = record and device.type == "cuda"
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, inputs: Inputs, *options: Hashable) -> Tensor:
        if not self.records:
            return self.function(to_tensors(inputs, self.device), *options)
        key = (options, *((name, array.shape, array.dtype) for name, array in inputs.items()))
        if key not in self._recordings:
            self._recordings[key] = _Recording(Slots(inputs, self.device))
        recording = self._recordings[key]
        recording.slots.fill(inputs)
        recording.calls += 1
        if recording.calls <= _EAGER_CALLS:
            return self._on_side_stream(lambda: self.function(recording.slots.tensors, *options))
        if recording.graph is None:
            self._record(recording, options)
        if recording.graph is None or recording.output is None:
            return self.function(recording.slots.tensors, *options)
        recording.graph.replay()
        return recording.output.clone()

    @staticmethod
    def _on_side_stream(work: Callable[[], Tensor]) -> Tensor:
        main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
        side.wait_stream(main)
        with torch.cuda.stream(side):
            output = work()
        main.wait_stream(side)
        return output

    def _record(self, recording: _Recording, options: tuple[Hashable, ...]) -> None:
        """Recording runs nothing, so a failure leaves the weights as they were."""
        graph, side = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
        gc.collect()  # an earlier agent's graph that was freed in the middle of this would spoil it
        try:
            # The outer context restores the stream after a failure. Other threads may go on using the GPU.
            with torch.cuda.stream(side), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                recording.output = self.function(recording.slots.tensors, *options)
            recording.graph = graph
        except RuntimeError as error:
            self.records = False
            self.warn(
                f"The network cannot be recorded as a CUDA graph ({describe(error)}), "
                "so it runs without one. --no-compiled skips the attempt."
            )

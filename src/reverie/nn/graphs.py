"""An update as a function of fixed-shape tensors. On a GPU it is recorded once, and replayed as a CUDA graph.

Such a function may change weights and statistics in place. It must not read a tensor's value on the host, and
whatever varies from call to call must be among its inputs or its options.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reverie.core.errors import describe
from reverie.nn.encoders import Tensors, to_tensors

Inputs = Mapping[str, np.ndarray | Tensor]
_EAGER_CALLS = 3  # libraries pick their algorithms and allocate their workspaces in these


def scalars(**values: float) -> dict[str, np.ndarray]:
    return {name: np.array(value, np.float32) for name, value in values.items()}


def prefixed(prefix: str, arrays: Inputs) -> dict[str, np.ndarray | Tensor]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


@dataclass
class _Recording:
    inputs: Tensors
    calls: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    output: Tensor | None = None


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
        key = (options, *((name, tuple(array.shape)) for name, array in inputs.items()))
        if key not in self._recordings:
            self._recordings[key] = _Recording(
                {name: tensor.clone() for name, tensor in to_tensors(inputs, self.device).items()}
            )
        recording = self._recordings[key]
        for name, array in inputs.items():
            source = array if isinstance(array, Tensor) else torch.from_numpy(array).pin_memory()
            recording.inputs[name].copy_(source, non_blocking=True)
        recording.calls += 1
        if recording.calls <= _EAGER_CALLS:
            return self._on_side_stream(recording.inputs, options)
        if recording.graph is None:
            self._record(recording, options)
        if recording.graph is None or recording.output is None:
            return self.function(recording.inputs, *options)
        recording.graph.replay()
        return recording.output.clone()

    def _on_side_stream(self, inputs: Tensors, options: tuple[Hashable, ...]) -> Tensor:
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            output = self.function(inputs, *options)
        main.wait_stream(side)
        return output

    def _record(self, recording: _Recording, options: tuple[Hashable, ...]) -> None:
        """Recording runs nothing, so a failure leaves the weights as they were."""
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph):
                recording.output = self.function(recording.inputs, *options)
            recording.graph = graph
        except RuntimeError as error:
            self.records = False
            self.warn(
                f"The update cannot be recorded as a CUDA graph ({describe(error)}), "
                "so it runs without one. --no-compiled skips the attempt."
            )

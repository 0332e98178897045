"""The GPU back end: a function is recorded once as a CUDA graph, and replayed on inputs in fixed places."""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Hashable, Iterator

import numpy as np
import torch
from torch import Tensor

from reverie.backends.function import Program
from reverie.backends.inputs import Inputs, Outputs, row_of
from reverie.backends.recorder import Recorder
from reverie.backends.rehearsal import Rehearsal
from reverie.backends.trace import Untraceable, first_difference
from reverie.core.errors import describe

_WARM_UP_CALLS = 3  # libraries pick their algorithms and allocate their workspaces in these
_ALIGNMENT = 512  # bytes, as in PyTorch's own allocator; libraries pick their kernels by it


class Slots:
    """Fixed places on the device for a call's inputs. Those from the host arrive in one pinned transfer."""

    def __init__(self, inputs: Inputs, device: torch.device) -> None:
        self.tensors = {
            name: array.to(device, copy=True) for name, array in inputs.items() if isinstance(array, Tensor)
        }
        self.offsets, size = {}, 0
        for name, array in inputs.items():
            if not isinstance(array, Tensor):
                self.offsets[name] = size
                size += math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT
        self.packed = torch.zeros(size, dtype=torch.uint8, device=device)
        for name, offset in self.offsets.items():
            like = torch.as_tensor(inputs[name])
            self.tensors[name] = self.packed[offset : offset + like.nbytes].view(like.dtype).view(like.shape)

    def fill(self, inputs: Inputs) -> None:
        """Copies a call's inputs into place."""
        # PyTorch reuses pinned memory, but only once the transfer from it has ended.
        staged = torch.empty(len(self.packed), dtype=torch.uint8, pin_memory=self.packed.is_cuda)
        memory = staged.numpy()
        for name, array in inputs.items():
            if isinstance(array, Tensor):
                self.tensors[name].copy_(array)
            else:
                np.ndarray(array.shape, array.dtype, memory, self.offsets[name])[...] = array
        self.packed.copy_(staged, non_blocking=True)


@functools.cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device_index)


def capture(call: Callable[[], dict[str, Tensor]], warm_up: Callable[[], object]) -> tuple[Callable[[], None], dict]:
    """The replay of `call`, and the tensors that it leaves its results in. Capturing runs nothing."""
    main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(main)
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_CALLS):
            warm_up()
    main.wait_stream(side)
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    gc.collect()  # an earlier agent's graph that was freed in the middle of this would spoil it
    try:
        # The outer context restores the stream after a failure. Other threads may go on using the GPU.
        with torch.cuda.stream(side), torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
            outputs = call()
    except RuntimeError:
        _recover(pool, side)
        raise
    return graph.replay, outputs


def _recover(pool: tuple[int, int], stream: torch.cuda.Stream) -> None:
    """When CUDA rejects a capture, PyTorch 2.11 leaves its allocator and its generator in the middle of it."""
    with contextlib.suppress(RuntimeError):  # the allocator had left it after all
        torch._C._cuda_endAllocateToPool(stream.device_index, pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        torch.zeros(1, device=stream.device)  # only a capture that ends well releases the generator


class CudaGraph(Program):
    """See `Program`."""

    def __init__(
        self, rehearsal: Rehearsal, inputs: Inputs, options: tuple[Hashable, ...], say: Callable[[str], None]
    ) -> None:
        self._device = rehearsal.device
        self._options = options
        self._slots = Slots(inputs, self._device)
        self._slots.fill(inputs)
        self._trace, self.guards = rehearsal.run(Recorder(None), *self._arguments())
        self.draws = self._trace.draws
        written = [view for node in self._trace.nodes for view in node.writes if view.buffer.storage is not None]
        self._changed = [view.tensor() for view in dict.fromkeys(written)]  # weights, moments and the like
        call = functools.partial(self._call, rehearsal)
        try:
            self._replay, self._outputs = capture(call, functools.partial(self._results_of, call))
        except RuntimeError as error:
            raise Untraceable(f"cannot be recorded as a CUDA graph ({describe(error).splitlines()[0]})") from error
        self._compare(rehearsal)

    def _arguments(self) -> tuple[object, ...]:
        return dict(self._slots.tensors), *self._options

    def _call(self, rehearsal: Rehearsal) -> dict[str, Tensor]:
        return rehearsal.run_with_slots([slot for slot, _ in self.guards.slots], *self._arguments())

    @contextlib.contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        before = [tensor.clone() for tensor in self._changed]
        with torch.random.fork_rng(devices=[self._device] if self._device.type == "cuda" else []):
            try:
                yield
            finally:
                for tensor, saved in zip(self._changed, before, strict=True):
                    tensor.copy_(saved)

    def _results_of(self, call: Callable[[], dict[str, Tensor]]) -> list[Tensor]:
        with self._leaving_no_mark():
            return [tensor.clone() for tensor in (*call().values(), *self._changed)]

    def _compare(self, rehearsal: Rehearsal) -> None:
        """A graph launches the very kernels that PyTorch would, so only sums in no fixed order can differ."""
        expected = self._results_of(functools.partial(self._call, rehearsal))
        for found, wanted in zip(self._results_of(self._replayed), expected, strict=True):
            if not torch.allclose(found.double(), wanted.double(), rtol=1e-2, atol=1e-2, equal_nan=True):
                raise Untraceable("gets another result from its CUDA graph than from PyTorch")

    def _replayed(self) -> dict[str, Tensor]:
        self._replay()
        return self._outputs

    def _fill(self, inputs: Inputs) -> None:
        self._slots.fill(inputs)
        for slot, compute in self.guards.slots:
            slot.fill_(compute())

    def check(self, rehearsal: Rehearsal, inputs: Inputs) -> None:
        """See `Program`."""
        self._fill(inputs)
        with self._leaving_no_mark():
            trace, _ = rehearsal.run(Recorder(None), *self._arguments())
        if name := first_difference(self._trace, trace):
            raise Untraceable(f"gives {name} a Python value that changes unseen")
        self._compare(rehearsal)

    def play(self, inputs: Inputs) -> Outputs:
        """See `Program`."""
        self._fill(inputs)
        outputs = self._replayed()
        if self.keeps_tensors:
            return dict(outputs)  # type: ignore[arg-type]
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}

    def repeat(self, inputs: Inputs, count: int) -> Outputs:
        """See `Program`. The host waits only once, at the end."""
        calls = []
        for index in range(count):
            self._fill(row_of(inputs, index))
            calls.append({name: tensor.clone() for name, tensor in self._replayed().items()})
        return {name: torch.stack([call[name] for call in calls]).cpu().numpy() for name in self._outputs}

"""The GPU back end: a trace's operations are recorded once as CUDA graphs, and replayed on memory that stays put.

Whatever touches the host, such as an optimiser's count of steps, runs in PyTorch between two graphs.
"""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from reverie.compiler.program import Player
from reverie.compiler.tracing.trace import Buffer, Node, Trace, Untraceable, View, mapped, views_in
from reverie.core.errors import describe

_WARM_UP_CALLS = 3  # libraries pick their algorithms in these


@functools.cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def _clear_workspaces() -> None:
    """cuBLAS then makes a workspace within the graph's own memory. A shared one would be freed with any graph."""
    torch._C._cuda_clearCublasWorkspaces()


def capture(calls: Sequence[Callable[[], None]], warm_up: Callable[[], object]) -> list[Callable[[], None]]:
    """The replay of each call. They share their memory, so they must be replayed in order. Capturing runs nothing."""
    main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(main)
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_CALLS):
            warm_up()
    main.wait_stream(side)
    graphs, pool = [torch.cuda.CUDAGraph() for _ in calls], torch.cuda.graph_pool_handle()
    gc.collect()  # an earlier graph that was freed in the middle of this would spoil it
    _clear_workspaces()
    try:
        for graph, call in zip(graphs, calls, strict=True):
            # The outer context restores the stream after a failure. Other threads may go on using the GPU.
            with torch.cuda.stream(side), torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                call()
    except RuntimeError:
        _recover(pool, side)
        raise
    finally:
        _clear_workspaces()
    return [graph.replay for graph in graphs]


def _recover(pool: tuple[int, int], stream: torch.cuda.Stream) -> None:
    """When CUDA rejects a capture, PyTorch 2.11 leaves its allocator and its generator in the middle of it."""
    with contextlib.suppress(RuntimeError):  # the allocator had left it after all
        torch._C._cuda_endAllocateToPool(stream.device_index, pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        torch.zeros(1, device=stream.device)  # only a capture that ends well releases the generator


def _views_of(node: Node) -> list[View]:
    return list(views_in((node.arguments, node.keywords, node.results)))


def is_for_a_graph(node: Node) -> bool:
    """A graph would keep the values that the host's tensors had, and cannot hold a generator of the user's."""
    has_generator = any(isinstance(each, torch.Generator) for _, each in node.keywords)
    return not (has_generator or any(view.buffer.device.type == "cpu" for view in _views_of(node)))


class CudaGraphs(Player):
    """Tensors that pass between two stretches, or leave the trace, have memory of their own."""

    def __init__(self, trace: Trace) -> None:
        self.lacking = set()
        written = [view for node in trace.nodes for view in node.writes if view.buffer.storage is not None]
        self._changed = [view.tensor() for view in dict.fromkeys(written)]  # weights, moments and the like
        self._generators = trace.generators
        gpus = {view.buffer.device for node in trace.nodes for view in _views_of(node)} - {torch.device("cpu")}
        if len(gpus) > 1:
            raise Untraceable("uses several GPUs", "keep it to one")
        stretches = [(is_graph, list(nodes)) for is_graph, nodes in itertools.groupby(trace.nodes, is_for_a_graph)]
        self._give_memory(stretches, trace.outputs)
        self.outputs = [view.tensor() for view in trace.outputs]
        plain = [functools.partial(_run, nodes) for _, nodes in stretches]
        graphed = [call for call, (is_graph, _) in zip(plain, stretches, strict=True) if is_graph]
        try:
            with torch.cuda.device(gpus.pop()) if gpus else contextlib.nullcontext():
                replays = iter(capture(graphed, functools.partial(self._results_of, plain)))
        except RuntimeError as error:
            raise Untraceable(f"cannot be recorded as a CUDA graph ({describe(error).splitlines()[0]})") from error
        self._steps = [
            next(replays) if is_graph else call for call, (is_graph, _) in zip(plain, stretches, strict=True)
        ]
        # A graph launches the very kernels that PyTorch would, so only sums in no fixed order can differ.
        for found, wanted in zip(self._results_of(self._steps), self._results_of(plain), strict=True):
            if not torch.allclose(found.double(), wanted.double(), rtol=1e-2, atol=1e-2, equal_nan=True):
                raise Untraceable("gets another result from its CUDA graph than from PyTorch")

    @staticmethod
    def _give_memory(stretches: list[tuple[bool, list[Node]]], outputs: list[View]) -> None:
        homes: dict[Buffer, int] = {}
        shared = {view.buffer for view in outputs}
        for index, (_, nodes) in enumerate(stretches):
            buffers = {view.buffer for node in nodes for view in _views_of(node)}
            shared |= {buffer for buffer in buffers if homes.setdefault(buffer, index) != index}
        for buffer in shared:
            if buffer.storage is None:
                buffer.storage = torch.zeros(buffer.nbytes, dtype=torch.uint8, device=buffer.device).untyped_storage()

    @contextlib.contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        before = [tensor.clone() for tensor in self._changed]
        states = [generator.get_state() for generator in self._generators]
        try:
            yield
        finally:
            for tensor, saved in zip(self._changed, before, strict=True):
                tensor.copy_(saved)
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)

    def _results_of(self, steps: Sequence[Callable[[], None]]) -> list[Tensor]:
        with self._leaving_no_mark():
            for step in steps:
                step()
            return [tensor.clone() for tensor in (*self.outputs, *self._changed)]

    def play(self) -> None:
        """Launches each graph in turn."""
        for step in self._steps:
            step()


@torch.no_grad()
def _run(nodes: list[Node]) -> None:
    """In PyTorch. A result that has no memory of its own lives until its last use, as it did in the function."""
    last_uses = {view.buffer: index for index, node in enumerate(nodes) for view in _views_of(node)}
    living: dict[Buffer, torch.UntypedStorage] = {}

    def tensor_of(view: View) -> Tensor:
        if view.buffer.storage is None and view.buffer not in living:
            assert not view.size
            return torch.empty(view.shape, dtype=view.dtype, device=view.buffer.device)
        return view.tensor(living.get(view.buffer))

    for index, node in enumerate(nodes):
        arguments, keywords = mapped(tensor_of, (node.arguments, node.keywords))
        for view, result in node.new_results(node.function(*arguments, **dict(keywords))):
            if view.buffer.storage is None:
                living[view.buffer] = result.untyped_storage()
            else:
                view.tensor().copy_(result)
        for view in _views_of(node):
            if last_uses[view.buffer] == index:
                living.pop(view.buffer, None)

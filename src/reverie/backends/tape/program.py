"""A traced function as stretches of tape, with calls to PyTorch between them for what the tape leaves to it."""

import bisect
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from reverie.backends.function import Program
from reverie.backends.inputs import Inputs, Outputs, row_of, stacked
from reverie.backends.recorder import Recorder
from reverie.backends.rehearsal import Guards, Rehearsal
from reverie.backends.tape import rules
from reverie.backends.tape.agreement import agrees
from reverie.backends.tape.arena import lay_out
from reverie.backends.tape.kernels.player import FEED_WORDS, play
from reverie.backends.tape.simplify import simplified
from reverie.backends.tape.table import Instruction, LeftToPyTorch, NoKernel, Table
from reverie.backends.trace import Node, Trace, Untraceable, View, first_difference, mapped, views_in
from reverie.core.errors import RunError
from reverie.core.operations import Operation

LARGEST_TRACE = 256 * 2**20  # bytes, of all the tensors that one call makes


@dataclass(slots=True)
class _Step:
    """One node of the trace, as instructions or, without any, as a call to PyTorch."""

    index: int  # in the trace
    node: Node
    instructions: list[Instruction] | None
    start: int = 0  # addresses in the table
    stop: int = 0


def _address(view: View) -> int:
    assert view.buffer.storage is not None
    return view.buffer.storage.data_ptr() + view.buffer.start + view.offset * view.dtype.itemsize


def _pytorch_call(node: Node) -> Callable[[], None]:
    function = node.operation.definition if isinstance(node.operation, Operation) else node.operation
    arguments, keywords = mapped(View.tensor, (node.arguments, node.keywords))
    call = functools.partial(function, *arguments, **dict(keywords))
    is_single = not isinstance(node.results, tuple) or isinstance(node.results, View)
    given = {view.buffer for view in views_in((node.arguments, node.keywords))}
    targets = {
        index: view.tensor()
        for index, view in enumerate([node.results] if is_single else node.results)
        if isinstance(view, View) and view.buffer not in given
    }

    def run() -> None:
        results = [call()] if is_single else call()
        for index, target in targets.items():
            target.copy_(results[index])

    return run


class Tape(Program):
    """See `Program`."""

    def __init__(
        self, rehearsal: Rehearsal, inputs: Inputs, options: tuple[Hashable, ...], say: Callable[[str], None]
    ) -> None:
        self._options = options
        self._tensors = {name: torch.tensor(np.asarray(array, order="C")) for name, array in inputs.items()}
        self._slots = {name: tensor.numpy() for name, tensor in self._tensors.items()}
        self._trace, self.guards = self._rehearse(rehearsal)
        self.draws = self._trace.draws
        self._numbers = [(slot.numpy(), compute) for slot, compute in self.guards.slots]
        nodes, outputs = simplified(self._trace)
        written = (view.buffer.storage for node in nodes.values() for view in node.writes)
        self._changed = {storage for storage in written if storage is not None}  # weights, moments and the like
        table, lacking = Table(), set[str]()
        self._steps = [self._lower(table, index, node, lacking) for index, node in nodes.items()]
        uses = [
            [view.buffer for view in views_in((step.node.arguments, step.node.keywords, step.node.results))]
            + [view.buffer for each in step.instructions or () for view in each.views]
            for step in self._steps
        ]
        lay_out(uses, table.constants, [view.buffer for view in outputs.values()])
        self._outputs = {name: view.tensor().numpy() for name, view in outputs.items()}
        self._encode()
        self._compare(self._trace)
        for step in self._steps:
            step.node.expected = []
        for node in self._trace.nodes:
            node.expected = []
        if lacking:
            say(f"uses {', '.join(sorted(lacking))}, which the tape lacks, so that part falls back to PyTorch.")

    def _rehearse(self, rehearsal: Rehearsal) -> tuple[Trace, Guards]:
        with sdpa_kernel(SDPBackend.MATH):  # attention then comes as products and a softmax
            return rehearsal.run(Recorder(rules.can_run, LARGEST_TRACE), dict(self._tensors), *self._options)

    @staticmethod
    def _lower(table: Table, index: int, node: Node, lacking: set[str]) -> _Step:
        table.instructions = []
        step = _Step(index, node, table.instructions)
        try:
            rules.lower(table, node)
        except NoKernel as reason:
            step.instructions = None
            table.forget()
            if not isinstance(reason, LeftToPyTorch):
                lacking.add(node.name.partition(".")[0])
        table.versions.update(view.buffer for view in node.writes)
        return step

    def _encode(self) -> None:
        words: list[int] = []
        for step in self._steps:
            step.start = 8 * len(words)
            for instruction in step.instructions or ():
                words += instruction.words(_address)
            step.stop = 8 * len(words)
        self._table = np.array(words, np.int64)
        self._start = start = self._table.ctypes.data
        self._stop = start + self._table.nbytes
        self._stretches: list[tuple[int, int, Callable[[], None]]] = []  # each ends with a call to PyTorch
        for step in self._steps:
            step.start += self._start
            step.stop += self._start
            if step.instructions is None:
                self._stretches.append((start, step.start, _pytorch_call(step.node)))
                start = step.stop
        self._last_start = start

    def check(self, rehearsal: Rehearsal, inputs: Inputs) -> None:
        """See `Program`."""
        self._fill(inputs)
        trace, _ = self._rehearse(rehearsal)
        if name := first_difference(self._trace, trace):
            raise Untraceable(f"gives {name} a Python value that changes unseen")
        self._compare(trace)

    def _compare(self, trace: Trace) -> None:
        """Step by step, each from PyTorch's own inputs, so that rounding cannot build up into another choice."""
        before = {storage: storage.clone() for storage in self._changed}
        try:
            for step in self._steps:
                failed = play(step.start, step.stop, 1, 0, 0, 0)
                for view, expected in zip(step.node.writes, trace.nodes[step.index].expected, strict=True):
                    found = view.tensor().numpy()
                    if step.instructions is not None and (failed or not agrees(found, expected, step.node)):
                        raise Untraceable(f"gets another result from the tape's {step.node.name} than from PyTorch's")
                    found[...] = expected
        finally:
            for storage, saved in before.items():
                storage.copy_(saved)

    def _fill(self, inputs: Inputs) -> None:
        for name, slot in self._slots.items():
            slot[...] = inputs[name]
        for slot, compute in self._numbers:
            slot[...] = compute()

    def play(self, inputs: Inputs) -> Outputs:
        """See `Program`."""
        self._fill(inputs)
        for start, stop, call in self._stretches:
            if failed := play(start, stop, 1, 0, 0, 0):
                raise self._failure(failed)
            call()
        if failed := play(self._last_start, self._stop, 1, 0, 0, 0):
            raise self._failure(failed)
        return self._outputs

    def repeat(self, inputs: Inputs, count: int) -> Outputs:
        """See `Program`."""
        if self._stretches:
            calls = (self.play(row_of(inputs, index)) for index in range(count))
            return stacked([{name: array.copy() for name, array in outputs.items()} for outputs in calls])
        self._fill(row_of(inputs, 0))
        rows = [np.ascontiguousarray(inputs[name], slot.dtype) for name, slot in self._slots.items()]
        results = {name: np.empty((count, *array.shape), array.dtype) for name, array in self._outputs.items()}
        feeds = np.zeros((len(rows) + len(results), FEED_WORDS), np.int64)
        for feed, slot, source in zip(feeds, self._slots.values(), rows, strict=False):
            feed[:] = slot.ctypes.data, source.ctypes.data, slot.nbytes, 0, slot.nbytes
        for feed, target, output in zip(feeds[len(rows) :], results.values(), self._outputs.values(), strict=True):
            feed[:] = target.ctypes.data, output.ctypes.data, output.nbytes, output.nbytes, 0
        if failed := play(self._start, self._stop, count, feeds.ctypes.data, len(rows), len(results)):
            raise self._failure(failed)
        return results

    def _failure(self, address: int) -> RunError:
        name = self._steps[bisect.bisect_right(self._steps, address, key=lambda step: step.stop)].node.name
        if name.startswith("_is_all_true"):
            cause = "A torch.distributions distribution was given a value outside its range, such as NaN"
        else:
            cause = f"{name.partition('.')[0]} was given an index out of range or a divisor of 0, perhaps from a NaN"
        return RunError(f"{cause}. To see where, run with --no-compiled --debug.")

"""A traced function as stretches of tape, with calls to PyTorch between them for what the tape leaves to it."""

import bisect
import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch

from reverie.compiler.program import Player
from reverie.compiler.tape import rules
from reverie.compiler.tape.agreement import agrees
from reverie.compiler.tape.arena import lay_out
from reverie.compiler.tape.fusion import Step, mark_short, with_endings_in_products, words_of
from reverie.compiler.tape.kernels.player import FEED_WORDS, play
from reverie.compiler.tape.simplify import simplified
from reverie.compiler.tape.table import DTYPES, LeftToPyTorch, NoKernel, Table
from reverie.compiler.tracing.trace import Node, Trace, Untraceable, View, mapped, views_in
from reverie.core.errors import RunError

_DRAWS = {"rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "normal_", "uniform_", "bernoulli_"}


def _address(view: View) -> int:
    assert view.buffer.storage is not None
    return view.buffer.storage.data_ptr() + view.buffer.start + view.offset * view.dtype.itemsize


def _pytorch_call(node: Node) -> Callable[[], object]:
    arguments, keywords = mapped(View.tensor, (node.arguments, node.keywords))
    function, options = node.function, dict(keywords)
    targets = {view: view.tensor() for view, _ in node.new_results(node.results)}
    if type(node.results) is View:  # as for a random draw, which acting may make at each step
        target = targets.get(node.results)
        call = functools.partial(function, *arguments, **options)
        return call if target is None else lambda: target.copy_(call())

    def run() -> None:
        for view, result in node.new_results(function(*arguments, **options)):
            targets[view].copy_(result)

    return run


def _is_a_draw(node: Node) -> bool:
    """One whose numbers depend on no tensor's values, and go into the tape's own memory."""
    is_known = node.name.partition(".")[0] in _DRAWS and len([*views_in((node.arguments, node.keywords))]) <= 1
    views = [view for view in node.writes if view.buffer.storage is None and view.is_dense and view.dtype in DTYPES]
    return is_known and len(views) == len(node.writes) == 1


def _changes_a_weight(step: Step, changed: set[torch.UntypedStorage]) -> bool:
    return any(view.buffer.storage in changed for view in step.node.writes)


class Tape(Player):
    """The trace must have kept PyTorch's results, against which each step is checked."""

    def __init__(self, trace: Trace) -> None:
        nodes, outputs = simplified(trace)
        written = (view.buffer.storage for node in nodes.values() for view in node.writes)
        changed = {storage for storage in written if storage is not None}  # weights, moments and the like
        table, self.lacking = Table(), set()
        steps = [self._lower(table, node, self.lacking) for node in nodes.values()]
        self._steps = with_endings_in_products(steps, outputs)
        left = [step.node for step in self._steps if step.instructions is None]
        only_draws = all(map(_is_a_draw, left))
        lay_out([step.buffers for step in self._steps], table.constants, [view.buffer for view in outputs])
        self.outputs = [view.tensor() for view in outputs]
        self._encode()
        calls = (call for _, _, call in self._stretches)
        # If those are all that it leaves to PyTorch: each random draw, with the array that it fills.
        self.draws = (
            [*zip(calls, (node.writes[0].tensor().numpy() for node in left), strict=True)] if only_draws else None
        )
        self._first_change = next((each.start for each in self._steps if _changes_a_weight(each, changed)), self._stop)
        self._compare(changed)
        self._join_runs()
        for node in (*nodes.values(), *trace.nodes, *(step.node for step in self._steps)):
            node.expected = []

    @staticmethod
    def _lower(table: Table, node: Node, lacking: set[str]) -> Step:
        table.instructions = []
        step = Step(node, table.instructions)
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
            mark_short(step.instructions or ())
            words += words_of(step.instructions or (), _address)
            step.stop = 8 * len(words)
        self._table = np.array(words, np.int64)
        self._start = start = self._table.ctypes.data
        self._stop = start + self._table.nbytes
        self._stretches: list[tuple[int, int, Callable[[], object]]] = []  # each ends with a call to PyTorch
        for step in self._steps:
            step.start += self._start
            step.stop += self._start
            if step.instructions is None:
                self._stretches.append((start, step.start, _pytorch_call(step.node)))
                start = step.stop
        self._last_start = start

    def _join_runs(self) -> None:
        """Also across steps, now that each has been checked alone."""
        for is_tape, group in itertools.groupby(self._steps, lambda step: step.instructions is not None):
            steps = list(group)
            if is_tape:
                words = words_of([each for step in steps for each in step.instructions or ()], _address)
                self._table[(steps[0].start - self._start) // 8 :][: len(words)] = words

    def _compare(self, changed: set[torch.UntypedStorage]) -> None:
        """Step by step, each from PyTorch's own inputs, so that rounding cannot build up into another choice."""
        before = {storage: storage.clone() for storage in changed}
        try:
            for step in self._steps:
                failed = play(step.start, step.stop, 1, 0, 0, 0)
                for view, expected in zip(step.node.writes, step.node.expected, strict=True):
                    if step.instructions is None:
                        view.tensor().copy_(torch.from_numpy(expected))
                        continue
                    found = view.tensor().numpy()
                    if failed or not agrees(found, expected, step.node):
                        raise Untraceable(f"gets another result from the tape's {step.node.name} than from PyTorch's")
                    found[...] = expected
        finally:
            for storage, saved in before.items():
                storage.copy_(saved)

    def play(self) -> None:
        """Each stretch, and the call to PyTorch that ends it."""
        for start, stop, call in self._stretches:
            if failed := play(start, stop, 1, 0, 0, 0):
                raise self.failure(failed)
            self.has_begun_to_write = stop > self._first_change
            call()
        if failed := play(self._last_start, self._stop, 1, 0, 0, 0):
            raise self.failure(failed)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Where each stretch of its table starts and stops."""
        return [*((start, stop) for start, stop, _ in self._stretches), (self._last_start, self._stop)]

    def play_rows(self, rows: list[tuple[np.ndarray, np.ndarray]], count: int) -> list[np.ndarray] | None:
        """All within one kernel, unless PyTorch is called on the way."""
        if self._stretches:
            return None
        outputs = [tensor.numpy() for tensor in self.outputs]
        results = [np.empty((count, *array.shape), array.dtype) for array in outputs]
        feeds = np.zeros((len(rows) + len(results), FEED_WORDS), np.int64)
        for feed, (slot, source) in zip(feeds, rows, strict=False):
            feed[:] = slot.ctypes.data, source.ctypes.data, slot.nbytes, 0, slot.nbytes
        for feed, target, output in zip(feeds[len(rows) :], results, outputs, strict=True):
            feed[:] = target.ctypes.data, output.ctypes.data, output.nbytes, output.nbytes, 0
        if failed := play(self._start, self._stop, count, feeds.ctypes.data, len(rows), len(results)):
            raise self.failure(failed)
        return results

    def failure(self, address: int) -> RunError:
        """The error for the instruction at that address."""
        self.has_begun_to_write = address >= self._first_change
        name = self._steps[bisect.bisect_right(self._steps, address, key=lambda step: step.stop)].node.name
        if name.startswith("_is_all_true"):
            cause = "A distribution or a function of numbers was given a value outside its range, such as NaN"
        else:
            cause = f"{name.partition('.')[0]} was given an index out of range or a divisor of 0, perhaps from a NaN"
        return RunError(f"{cause}. To see where, run with --no-compiled --debug, or without reverie.compile.")

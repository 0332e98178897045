"""Gives every buffer of a program a place in one block of memory. Dead buffers are reused, so it stays in the cache."""

import bisect
import collections
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from reverie.compiler.tracing.trace import Buffer

_ALIGNMENT = 64


def _rounded(buffer: Buffer) -> int:
    return -(-max(buffer.nbytes, 1) // _ALIGNMENT) * _ALIGNMENT


class _Space:
    """Takes the smallest gap that fits, and joins gaps that meet."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # start and stop, in order

    def take(self, nbytes: int) -> int:
        fitting = [(stop - start, index) for index, (start, stop) in enumerate(self._gaps) if stop - start >= nbytes]
        if fitting:
            index = min(fitting)[1]
            start, stop = self._gaps[index]
            self._gaps[index : index + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + nbytes
        return start

    def free(self, start: int, stop: int) -> None:
        index = bisect.bisect(self._gaps, (start, stop))
        if index < len(self._gaps) and self._gaps[index][0] == stop:
            stop = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, stop))


def lay_out(uses: Sequence[Iterable[Buffer]], constants: dict[bytes, Buffer], outputs: Iterable[Buffer]) -> None:
    """`uses` has the buffers of each step, in order. Afterwards, each has the arena as its storage."""
    first: dict[Buffer, int] = dict.fromkeys(constants.values(), 0)
    last: dict[Buffer, int] = {}
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.storage is None:
                first.setdefault(buffer, step)
                last[buffer] = step
    for buffer in (*constants.values(), *outputs):
        if buffer.storage is None:
            first.setdefault(buffer, 0)
            last.pop(buffer, None)
    born, dying = collections.defaultdict(list), collections.defaultdict(list)
    for buffer, step in first.items():
        born[step].append(buffer)
        dying[last.get(buffer)].append(buffer)
    space = _Space()
    for step in range(len(uses) + 1):
        for buffer in born[step]:
            buffer.start = space.take(_rounded(buffer))
        for buffer in dying[step]:
            space.free(buffer.start, buffer.start + _rounded(buffer))
    arena = torch.zeros(space.size, dtype=torch.uint8)
    for buffer in first:
        buffer.storage = arena.untyped_storage()
    for data, buffer in constants.items():
        arena.numpy()[buffer.start : buffer.start + len(data)] = np.frombuffer(data, np.uint8)

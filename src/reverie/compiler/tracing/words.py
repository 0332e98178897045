"""Notices a change to words of memory, which costs far less than asking Python or PyTorch about each object."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reverie.compiler.tape.kernels.lanes import peek, poke
from reverie.maths.jit import kernel

WORD = 8
_SEARCHED_WORDS = 24  # of a tensor's description in C++


@kernel
def first_moved(start: int, stop: int) -> int:
    """In a table of addresses, each with its last value: the entry that differs first, which it updates, or else 0."""
    for entry in range(start, stop, 2 * WORD):
        now = peek(np.int64, peek(np.int64, entry))
        if now != peek(np.int64, entry + WORD):
            poke(entry + WORD, now)
            return entry
    return 0


class Words:
    """No word after one that has moved is read, so an address may depend on the words before it."""

    def __init__(self, addresses: Sequence[int]) -> None:
        self._table = np.array([(each, words_at(each, 1)[0]) for each in addresses], np.int64).reshape(-1, 2)
        self._follow_table()

    def keep(self, flags: Sequence[bool]) -> None:
        """Only those words, each with its last value."""
        self._table = self._table[np.array(flags, bool)]
        self._follow_table()

    def _follow_table(self) -> None:
        self._start = self._table.ctypes.data
        self._stop = self._start + self._table.nbytes
        self.first_moved = functools.partial(first_moved, self._start, self._stop)

    def moved_from(self, entry: int) -> list[int]:
        """The indices of that entry and of all later ones that have moved. The addresses must all be sound."""
        found = []
        while entry:
            found.append((entry - self._start) // (2 * WORD))
            entry = first_moved(entry + 2 * WORD, self._stop)
        return found


def words_at(address: int, count: int) -> list[int]:
    """So many, from that address on."""
    return (ctypes.c_int64 * count).from_address(address)[:]  # type: ignore[return-value]


@functools.cache
def _tensor_offsets() -> list[int]:
    """Where a tensor points at its description, that at its storage and place in it, and the storage at its bytes."""
    sample = torch.zeros(2000)[1234:]
    storage = sample.untyped_storage()
    searches = [
        (words_at(id(sample), Tensor.__basicsize__ // WORD), sample._cdata),
        (words_at(sample._cdata, _SEARCHED_WORDS), storage._cdata),
        (words_at(sample._cdata, _SEARCHED_WORDS), 1234),
        (words_at(storage._cdata, 3), storage.data_ptr()),
    ]
    is_known = all(words.count(wanted) == 1 for words, wanted in searches)
    return [WORD * words.index(wanted) for words, wanted in searches] if is_known else []


class Addresses:
    """Where some tensors' values lie."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._read()

    def _read(self) -> None:
        self._found = [*map(Tensor.data_ptr, self._tensors)]
        owners = [(id(each), each._cdata, each._cdata, each.untyped_storage()._cdata) for each in self._tensors]
        offsets = _tensor_offsets()
        self.addresses = [sum(pair) for four in owners for pair in zip(four, offsets, strict=False)]  # of the words
        self._words = offsets and Words(self.addresses)

    def now(self) -> list[int]:
        """Each one's `data_ptr()`."""
        if not self._words:
            return [*map(Tensor.data_ptr, self._tensors)]
        if self._words.first_moved():
            self._read()
        return self._found

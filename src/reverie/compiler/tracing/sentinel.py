"""Guards as one table of words, which a kernel can test between two steps with no Python at all."""

import sys

import numpy as np

from reverie.compiler.tracing.guards import Guards
from reverie.compiler.tracing.places import Elements, Items, Scope
from reverie.compiler.tracing.rehearsal import MODES
from reverie.compiler.tracing.words import WORD, Addresses, first_moved, words_at

_LIST_SIZE, _LIST_ITEMS = 2 * WORD, 3 * WORD  # where CPython keeps them


def _words_of(scope: Scope) -> list[int]:
    if not (isinstance(scope, Elements) and type(scope.owner) is list and sys.implementation.name == "cpython"):
        return scope.words()
    start = id(scope.owner)
    (items,) = words_at(start + _LIST_ITEMS, 1)
    return [start + _LIST_SIZE, start + _LIST_ITEMS, *range(items, items + WORD * len(scope.owner), WORD)]


class Sentinel:
    """While no word of `table` has moved, the guards hold as they did at the last `follow`, but for PyTorch's modes.

    Make it while they hold. The table is for `words.first_moved`.
    """

    def __init__(self, every: list[Guards]) -> None:
        scopes = [scope for guards in every for scope in guards.scopes]
        probes = [probe for guards in every for probe in guards.every_probe if probe.label != MODES]
        tensors = [getattr(probe.measure, "__self__", None) for probe in probes]
        parts = [_words_of(scope) for scope in scopes]
        parts += [each.addresses if isinstance(each, Addresses) else [] for each in tensors]
        self.is_whole = all(parts)  # if not, some guard has no words
        # Held, so that no other value can come to lie at the same address.
        self._values = [scope.get(key) for scope in scopes if not isinstance(scope, Items) for key in scope.found]
        self._versions = {address for scope in scopes if isinstance(scope, Items) for address in scope.words()}
        addresses = dict.fromkeys(address for part in parts for address in part)
        self.table = np.array([(each, *words_at(each, 1)) for each in addresses], np.int64).reshape(-1, 2)
        self._start = self.table.ctypes.data

    def follow(self) -> bool:
        """Call it while the guards hold. Returns False if an object has moved, so that a new sentinel is needed."""
        entry, stop = self._start, self._start + self.table.nbytes
        while entry := first_moved(entry, stop):
            if words_at(entry, 1)[0] not in self._versions:
                return False
        return True

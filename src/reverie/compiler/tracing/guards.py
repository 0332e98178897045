"""The test, before each replay, that all the Python values which a trace depends on are as they were.

A trace reads thousands of places, and acting takes microseconds. So one word of memory is read for each dict, its
version number, and only a dict whose version has changed is looked into.
"""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from reverie.compiler.tracing.places import MISSING, Elements, Fields, Items, Probe, Scope, is_same
from reverie.compiler.tracing.words import Words

_FORGIVEN_CHANGES = 8  # of a dict's other items, after which its places are tested one by one
_SHORT_LIST = 16


class Guards:
    """`holds()` says whether the scopes and the probes are all as the trace found them."""

    holds: Callable[[], bool]
    borrowings = 0  # counts each time that a rehearsal takes or gives back classes and modules

    def __init__(self, scopes: Sequence[Scope], probes: Sequence[Probe]) -> None:
        self.scopes = [scope for scope in scopes if scope.found or getattr(scope, "keys", None) is not None]
        self.probes = list(probes)
        self._changes: collections.Counter[Scope] = collections.Counter()
        self._requirements: list[Probe] = []
        self._borrowings = -1
        self.holds = self._hold_at_first

    def require(self, probe: Probe) -> None:
        """Before the first `holds()`: one more test, of something that plays no part in what the function does."""
        self._requirements.append(probe)

    @property
    def every_probe(self) -> list[Probe]:
        """With those that were required."""
        return [*self.probes, *self._requirements]

    def _hold_at_first(self) -> bool:
        """A trace that is only compared with another never needs the quick test."""
        words = {scope: scope.words() for scope in self.scopes}
        self._owners = [scope for scope, addresses in words.items() for _ in addresses]
        self._words = Words([address for addresses in words.values() for address in addresses])
        # The words are those of now, and the places may have changed since they were found.
        self._write_test(unchecked=set(self._owners))
        return self.holds()

    def _write_test(self, unchecked: set[Scope]) -> None:
        """As one expression, which is three times as quick as a loop."""
        self._names: dict[str, Any] = {"moved": self._words.first_moved, "look": self._look_into}
        self._names |= {"same": is_same, "is_": operator.is_, "get": dict.get, "MISSING": MISSING}
        terms = ["(not ((entry := moved()) or unchecked) or look(entry))"]
        self._names["unchecked"] = unchecked
        with_words = set(self._owners)
        for scope in self.scopes:
            terms += [] if scope in with_words else self._terms_for(scope)
        for probe in self.every_probe:
            terms.append(f"{self._named(probe.measure)}() == {self._named(probe.value)}")
        exec(f"def holds():\n try: return {' and '.join(terms)}\n except Exception: return False", self._names)
        self.holds = self._names["holds"]

    def _named(self, value: Any) -> str:
        self._names[name := f"v{len(self._names)}"] = value
        return name

    def _terms_for(self, scope: Scope) -> list[str]:
        owner = self._named(scope.owner)
        if isinstance(scope, Elements):
            values = self._named(list(scope.found.values()))
            tests = [f"all(map(is_, {owner}, {values}))"]
            if len(scope.found) <= _SHORT_LIST:
                tests = [f"{owner}[{index}] is {self._named(value)}" for index, value in scope.found.items()]
            is_identical = " and ".join([f"len({owner}) == {len(scope.found)}", *tests])
            return [f"({is_identical} or not {self._named(scope.changed)}())"]
        if not isinstance(scope, Items):
            return [f"not {self._named(scope.changed)}()"]
        terms = [] if scope.keys is None else [f"same(tuple({owner}), {self._named(tuple(scope.keys))})"]
        for key, value in scope.found.items():
            name = self._named(key)
            if key in scope.free:
                continue
            if value is MISSING:
                terms.append(f"{name} not in {owner}")
            else:
                found, wanted = f"get({owner}, {name}, MISSING)", self._named(value)
                terms.append(f"({found} is {wanted} or same({found}, {wanted}))")
        return terms

    def _look_into(self, entry: int) -> bool:
        """Whether the scopes whose words have changed still hold what was found."""
        moved = {self._owners[index] for index in self._words.moved_from(entry)}
        unchecked: set[Scope] = self._names["unchecked"]
        unchecked |= moved
        if any(scope.changed() for scope in unchecked):
            return False
        for scope in unchecked:
            if isinstance(scope, Fields):
                scope.hold()
        unchecked.clear()
        # What a rehearsal changes says nothing of the calls in between.
        if self._borrowings == Guards.borrowings:
            self._changes.update(moved)
        self._borrowings = Guards.borrowings
        if restless := {scope for scope in moved if self._changes[scope] >= _FORGIVEN_CHANGES}:
            self._words.keep([scope not in restless for scope in self._owners])
            self._owners = [scope for scope in self._owners if scope not in restless]
            self._write_test(unchecked)
        return True

    def changed(self, *, with_requirements: bool = True) -> list[str]:
        """The labels of all that is no longer as the trace found it."""
        places = [scope.label(key) for scope in self.scopes for key in scope.changed()]
        probes = [*self.probes, *self._requirements * with_requirements]
        return places + [probe.label for probe in probes if probe.has_changed]

    @contextlib.contextmanager
    def rewound(self, *, with_free: bool) -> Iterator[None]:
        """Within the block, all that can be put back is as the trace found it, and `with_free` its inputs too."""
        with contextlib.ExitStack() as stack:
            for scope in self.scopes:
                if scope.free or scope.changed():
                    stack.callback(scope.rewind(with_free=with_free))
            for probe in self.probes:
                if probe.put and probe.has_changed:
                    stack.callback(probe.put(probe.value))
            yield

"""The places in which a function finds Python values that outlive its call, with the values that it found there."""

import collections
import contextlib
import copy
import functools
import gc
import operator
import sys
import types
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reverie.compiler.tracing.words import WORD, words_at

MISSING: Any = object()
SIZE: Any = object()  # stands for a key, where items were added, removed or reordered
FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
_COMPARED_BY_VALUE = (int, float, str, bytes, np.generic, types.MethodType)
# CPython gives a dict a new version number at each change (PEP 509). From 3.13 on, not every change.
_DICTS_HAVE_VERSIONS = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and sys.maxsize > 2**32
_VERSION_OFFSET = object.__basicsize__ + WORD


def is_same(first: Any, second: Any) -> bool:
    """The same object, or an equal number, text or tuple of them."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return len(first) == len(second) and (all(map(operator.is_, first, second)) or all(map(is_same, first, second)))
    return issubclass(type(first), _COMPARED_BY_VALUE) and bool(first == second)


class Scope(ABC):
    """One owner's places. `found` has the value in each that the function read, by its key."""

    def __init__(self, owner: Any, prefix: str) -> None:
        self.owner = owner
        self.prefix = prefix
        self.found: dict[Any, Any] = {}
        self.free: set[Any] = set()  # keys whose values are inputs of the trace, and so may change

    @abstractmethod
    def get(self, key: Any) -> Any:
        """What it holds now, or `MISSING`."""

    @abstractmethod
    def set(self, key: Any, value: Any) -> None:
        """Puts a value there, or with `MISSING` empties it."""

    def label(self, key: Any) -> str:
        """How a message names a place. It is the same in every process."""
        return self.prefix if key is SIZE else f"{self.prefix}.{key}" if self.prefix else str(key)

    def changed(self) -> list[Any]:
        """The keys whose values are not those that were found."""
        return [key for key, value in self.found.items() if not is_same(self.get(key), value) and key not in self.free]

    def blank(self) -> "Scope":
        """Another for the same owner, in which nothing has been found yet."""
        other = copy.copy(self)
        vars(other).update(found={}, free=set(), keys=None)
        return other

    def words(self) -> list[int]:
        """Addresses, of which one must change its contents before any of these places can. Empty if none is known."""
        return []

    def rewind(self, *, with_free: bool) -> Callable[[], None]:
        """Puts back what was found. Returns a function that takes that back in turn."""
        now = {key: self.get(key) for key in (*self.changed(), *(self.free if with_free else ()))}
        for key in now:
            self.set(key, self.found[key])

        def forward() -> None:
            for key, value in now.items():
                if self.get(key) is self.found[key]:  # or else another thread has set it since
                    self.set(key, value)

        return forward


class Items(Scope):
    """A dict: a container, or an object's attributes, or a module's globals."""

    def __init__(self, owner: Any, prefix: str, *, holds_attributes: bool) -> None:
        super().__init__(owner, prefix)
        self.holds_attributes = holds_attributes
        self.keys: list[Any] | None = None  # in order, if the function may have seen them all

    def get(self, key: Any) -> Any:
        """The item, without a default that a subclass would make."""
        return dict.get(self.owner, key, MISSING)

    def set(self, key: Any, value: Any) -> None:
        """Sets or removes the item."""
        if value is MISSING:
            self.owner.pop(key, None)
        else:
            self.owner[key] = value

    def label(self, key: Any) -> str:
        """A key that is no plain value has no name that would last."""
        if self.holds_attributes or key is SIZE:
            return super().label(key)
        return f"{self.prefix}[{repr(key) if isinstance(key, int | str) else '...'}]"

    def changed(self) -> list[Any]:
        """With `SIZE`, if all keys were seen and are no longer the same."""
        owner, get = self.owner, dict.get  # thousands are asked at each trace, and nearly all hold the same objects
        others = [key for key, value in self.found.items() if get(owner, key, MISSING) is not value]
        changed = others and [key for key in others if not is_same(self.get(key), self.found[key])]
        changed = changed and [key for key in changed if key not in self.free]
        if self.keys is None or not (owner or self.keys):
            return changed
        return changed + [SIZE] * (not is_same(tuple(owner), tuple(self.keys)))

    def words(self) -> list[int]:
        """Its version number, which an `OrderedDict` keeps when it is reordered."""
        can_reorder = isinstance(self.owner, collections.OrderedDict) and len(self.keys or ()) > 1
        return [id(self.owner) + _VERSION_OFFSET] if _DICTS_HAVE_VERSIONS and not can_reorder else []

    def rewind(self, *, with_free: bool) -> Callable[[], None]:
        """Where all keys were seen, also their order."""
        if self.keys is None or SIZE not in self.changed():
            return super().rewind(with_free=with_free)
        now = list(self.owner.items())
        self._refill([(key, self.found[key]) for key in self.keys])
        return lambda: self._refill(now)

    def _refill(self, items: list[tuple[Any, Any]]) -> None:
        for key in list(self.owner):
            del self.owner[key]
        for key, value in items:
            self.owner[key] = value


class ClassAttributes(Items):
    """Those that one class defines itself."""

    def __init__(self, owner: type) -> None:
        (table,) = gc.get_referents(vars(owner))  # the dict behind the read-only view
        super().__init__(table, owner.__name__, holds_attributes=True)
        self.defining_class = owner

    def set(self, key: Any, value: Any) -> None:
        """Through the class, which caches its attributes."""
        if value is not MISSING:
            type.__setattr__(self.defining_class, key, value)
        elif key in self.owner:
            type.__delattr__(self.defining_class, key)


class Elements(Scope):
    """A whole list."""

    def __init__(self, owner: Any, prefix: str) -> None:
        super().__init__(owner, prefix)
        self.size = len(owner)

    def get(self, key: Any) -> Any:
        """The element."""
        return self.owner[key] if key < len(self.owner) else MISSING

    def set(self, key: Any, value: Any) -> None:
        """Replaces the element."""
        self.owner[key] = value

    def label(self, key: Any) -> str:
        """With the index."""
        return self.prefix if key is SIZE else f"{self.prefix}[{key}]"

    def changed(self) -> list[Any]:
        """Only `SIZE`, if it has another length."""
        return super().changed() if len(self.owner) == self.size else [SIZE]

    def rewind(self, *, with_free: bool) -> Callable[[], None]:
        """Also its length."""
        if len(self.owner) == self.size:
            return super().rewind(with_free=with_free)
        now = self.owner[:]
        self.owner[:] = self.found.values()
        return lambda: self.owner.__setitem__(slice(None), now)


class Fields(Scope):
    """Attributes that lie in the object itself: slots, its class, a cell's contents, a function's code."""

    def get(self, key: Any) -> Any:
        """Past any hook of its class's."""
        try:
            return object.__getattribute__(self.owner, key)
        except (AttributeError, ValueError):
            return MISSING

    def set(self, key: Any, value: Any) -> None:
        """Also in a frozen dataclass."""
        if value is not MISSING:
            object.__setattr__(self.owner, key, value)
            return
        with contextlib.suppress(AttributeError, ValueError):
            object.__delattr__(self.owner, key)

    def label(self, key: Any) -> str:
        """A cell goes by its variable's name."""
        return self.prefix if key == "cell_contents" else super().label(key)

    def hold(self) -> None:
        """Keeps the very objects that it has now, so that no other value can come to lie at their addresses."""
        self.found = {key: now if is_same(now := self.get(key), value) else value for key, value in self.found.items()}

    def words(self) -> list[int]:
        """Those of the object that point at the values."""
        if not _DICTS_HAVE_VERSIONS:
            return []
        start, memory = id(self.owner), _words_of(self.owner)
        self.hold()
        if type(self.owner) is types.FunctionType:  # which keeps no pointer at None
            return [start + _offsets_in_a_function()[key] for key in self.found]
        wanted = {id(value) for key, value in self.found.items() if key not in self.free}
        return [start + WORD * n for n, word in enumerate(memory) if word in wanted] if wanted <= set(memory) else []


def _words_of(value: Any) -> list[int]:
    return words_at(id(value), type(value).__basicsize__ // WORD)


@functools.cache
def _offsets_in_a_function() -> dict[str, int]:
    def sample(first: int = 0, *, second: int = 0) -> None: ...

    return {name: WORD * _words_of(sample).index(id(getattr(sample, name))) for name in FUNCTION_FIELDS}


class Place(NamedTuple):
    """One place of a scope."""

    scope: Scope
    key: Any

    @property
    def label(self) -> str:
        """How a message names it."""
        return self.scope.label(self.key)

    def get(self) -> Any:
        """What it holds now."""
        return self.scope.get(self.key)

    def set(self, value: Any) -> None:
        """Puts a value there."""
        self.scope.set(self.key, value)


@dataclass(eq=False)
class Probe:
    """A fact that `measure` reads, such as an array's bytes. `put` sets it, and returns how to take that back."""

    measure: Callable[[], Any]
    value: Any
    label: str
    put: Callable[[Any], Callable[[], object]] | None = None

    @classmethod
    def of(cls, measure: Callable[[], Any], label: str, write: Callable[[Any], object] | None = None) -> "Probe":
        """With the value that it has now. `write` sets the fact to what `measure` once gave."""

        def put(value: Any) -> Callable[[], object]:
            assert write
            undo = functools.partial(write, measure())
            write(value)
            return undo

        return cls(measure, measure(), label, put if write else None)

    @property
    def has_changed(self) -> bool:
        """Whether it now measures something else, or fails to."""
        try:
            return bool(self.measure() != self.value)
        except Exception:
            return True

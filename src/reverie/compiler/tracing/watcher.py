"""Accounts for every Python object that a function reaches, and that outlives its call.

Each is guarded, or known to be pure, or a reason to stay eager. While the function runs, their classes report each
attribute that is read or set. `frames.py` reports the globals, closures and names that its code uses.
"""

import array
import collections
import contextlib
import contextvars
import functools
import gc
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection
from sys import gettrace, settrace
from types import FunctionType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from reverie.compiler.tracing import purity
from reverie.compiler.tracing.places import (
    MISSING,
    SIZE,
    ClassAttributes,
    Elements,
    Fields,
    Items,
    Place,
    Probe,
    Scope,
    is_same,
)
from reverie.compiler.tracing.purity import Origin
from reverie.compiler.tracing.trace import Untraceable
from reverie.core.state import Cache

MOST_ITEMS = 10_000  # in a container that is guarded
LARGEST_ARRAY = 2**14  # bytes; each call compares them
ANY_NAME = "*"
OUTSIDE = "do that outside the function, and pass in the result"
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("__getattribute__", "__setattr__", "__delattr__")
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_WRAPPERS = (types.MethodType, functools.partial, property, staticmethod, classmethod)
_CALLED_IN_C = (types.BuiltinFunctionType, types.MethodWrapperType)


class StandIns(Protocol):
    """Decides what the function gets in place of the values that it finds."""

    intercepted: tuple[type, ...]  # the classes that `for_attribute` is asked about

    def for_place(self, place: Place, value: Any) -> tuple[Any, bool]:
        """What to put there, or `MISSING`; and whether the place may then hold any value."""

    def for_attribute(self, instance: Any, name: str) -> Any:
        """What one read gives, or `MISSING`."""

    def on_tensor(self, tensor: Tensor, label: str) -> None:
        """The function has reached a tensor."""

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, operations on tensors are no part of the function."""


class _WatchedModule(types.ModuleType):
    """A module's class while it is watched, as `ModuleType` itself cannot be patched."""


def is_definition(name: str, value: Any) -> bool:
    """Of PyTorch's own globals, those that a user would change. The others are its caches and its modes."""
    is_code = isinstance(value, types.FunctionType | types.BuiltinFunctionType | types.ModuleType | type)
    return is_code or (isinstance(value, dict) and name.endswith("hooks"))


class Watcher:
    """`scopes` and `probes` grow as the function runs. `is_busy` is set while the reads are not the function's."""

    def __init__(self, stand_ins: StandIns) -> None:
        self.scopes: dict[tuple[int, type], Scope] = {}
        self.probes: list[Probe] = []
        self.seen: dict[int, Any] = {}
        self.arrays: list[np.ndarray] = []
        self.asks_for_types = False  # its code has type(x), which would see through a stand-in
        self.stored: set[str] = set()  # the names of the variables and attributes that its code sets
        self.is_waiting = False  # a scheduler's step has been put off
        self.line_needs_order = False  # the line that runs may set what a scheduler reads, or read what it sets
        self.is_busy = True
        self._tables: set[int] = set()  # the scopes of layers' parameters, which PyTorch sets as items
        self.on_function: Callable[[types.FunctionType], None] = lambda _: None
        self._stand_ins = stand_ins
        self._replaced: list[tuple[Place, Any]] = []
        self._attributes: set[tuple[int, str]] = set()
        self._patched: dict[type, dict[str, Any]] = {}
        self._modules: list[types.ModuleType] = []
        self._classes: dict[type, frozenset[str]] = {}  # with every name that they have
        self._names: set[str] = set()  # that the code has mentioned
        self._libraries: list[types.ModuleType] = []
        self._mentioned: tuple[Collection[str], Origin] = (), Origin.OTHER  # by the code that runs now
        self._searched: set[tuple[type, frozenset[str] | None]] = set()
        self._thread = threading.get_ident()

    def busy(self) -> "_Busy":
        """Within the block, nothing is watched."""
        return _Busy(self)

    def release(self) -> list[Place]:
        """Gives back the classes and modules, and takes the stand-ins away. Returns the places that were set."""
        self.is_busy = True
        for owner, originals in self._patched.items():
            for name, original in originals.items():
                ClassAttributes(owner).set(name, original)
        for module in self._modules:
            module.__class__ = types.ModuleType
        overwritten = []
        for place, stand_in in self._replaced:
            if place.get() is stand_in:
                place.set(place.scope.found[place.key])
            elif place.key in place.scope.free:
                overwritten.append(place)
        changed = overwritten + [Place(scope, key) for scope in self.scopes.values() for key in scope.changed()]
        return list(filter(self._may_have_set, changed))

    def _may_have_set(self, place: Place) -> bool:
        """A variable or attribute whose name the function's code never stores to was set by another thread."""
        scope = place.scope
        is_named = isinstance(scope, Fields) or getattr(scope, "holds_attributes", False)
        if not is_named or id(scope) in self._tables or ANY_NAME in self.stored:
            return True
        if place.key is SIZE:
            return not self.stored.isdisjoint(scope.owner.keys() ^ scope.found.keys())
        return (scope.prefix if place.key == "cell_contents" else place.key) in self.stored

    def outline(self) -> tuple[dict[int, Any], list[Place]]:
        """For `take_over`: the objects that it has followed, and the places that had stand-ins."""
        return self.seen, [place for place, _ in self._replaced]

    def take_over(self, seen: dict[int, Any], places: list[Place]) -> None:
        """Puts in the same stand-ins as an earlier watcher did, and watches nothing."""
        self.seen.update(seen)
        for scope, key in places:
            blank = self.scopes.setdefault((id(scope.owner), type(scope)), scope.blank())
            self.note(blank, key)

    # Places

    def scope(self, owner: Any, kind: type[Scope], *arguments: Any, **options: Any) -> Any:
        """The one scope of that kind for this owner."""
        key = (id(owner), kind)
        if key not in self.scopes:
            self.scopes[key] = kind(owner, *arguments, **options)
            self.seen.setdefault(~id(owner), owner)  # so that no other object gets its id
        return self.scopes[key]

    def attributes_of(self, table: dict[str, Any], prefix: str) -> Items:
        """The scope of an object's `__dict__`, or of a module's."""
        scope: Items = self.scope(table, Items, prefix, holds_attributes=True)
        return scope

    def note(self, scope: Scope, key: Any, reader: Origin = Origin.OTHER) -> None:
        """The function reads or sets that place."""
        place = Place(scope, key)
        if key not in scope.found:
            scope.found[key] = scope.get(key)
            stand_in, is_free = self._stand_ins.for_place(place, scope.found[key])
            if is_free:
                scope.free.add(key)
            if stand_in is not MISSING:
                place.set(stand_in)
                self._replaced.append((place, stand_in))
        value = scope.found[key]
        if scope.get(key) is value and not (reader is Origin.TORCH and purity.is_trusted_in_torch(value)):
            self.follow(value, place)

    def mention(self, names: Collection[str], reader: Origin) -> None:
        """A class cannot report what is read from it, so each name that the code mentions counts.

        PyTorch's modules could, but too slowly.
        """
        self._mentioned = names, reader
        for module in list(self._libraries):
            self._note_in_library(module)
        if new := set(names) - self._names:
            self._names |= new
            for kind, own in list(self._classes.items()):
                for name in new & own:
                    self._note_on_classes(kind, name)

    def _note_in_library(self, module: types.ModuleType) -> None:
        (names, reader), table = self._mentioned, vars(module)
        for name in table.keys() & names:
            value = table[name]
            if is_definition(name, value) or (reader is Origin.OTHER and purity.is_immutable(value)):
                self.note(self.attributes_of(table, module.__name__), name, reader)

    def mention_any(self, names: frozenset[str]) -> None:
        """For code that finds attributes by a computed name: all that there are, and these whether there or not."""
        for kind, own in list(self._classes.items()):
            if purity.origin_of(str(kind.__module__)) is Origin.OTHER and (kind, names) not in self._searched:
                self._searched.add((kind, names))
                is_first = (kind, None) not in self._searched
                self._searched.add((kind, None))
                for name in {*names, *(each for each in own if is_first and not each.startswith("__"))}:
                    with contextlib.suppress(Untraceable):  # most are not read at all
                        self._note_on_classes(kind, name)

    def _note_on_classes(self, kind: type, name: str) -> None:
        if name not in _HOOKS and name not in ("__dict__", "__class__"):
            for base in filter(purity.can_be_patched, kind.__mro__):
                # A field's default is mostly hidden by the instance's own value.
                is_default = name in vars(base).get("__dataclass_fields__", ())
                self.note(self.scope(base, ClassAttributes), name, Origin.TORCH if is_default else Origin.OTHER)

    # Objects

    def follow(self, value: Any, where: Place | str) -> None:
        """From now on, what the function reads through `value` is noted."""
        if id(value) in self.seen or value is MISSING or purity.is_immutable(value):
            return
        self.seen[id(value)] = value
        try:
            self._follow_new(value, where if isinstance(where, str) else where.label)
        except Untraceable:
            del self.seen[id(value)]
            raise

    def _follow_new(self, value: Any, label: str) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self.on_function(value)
        elif issubclass(kind, type):
            self._follow_class(value)
        elif issubclass(kind, Tensor):
            self._stand_ins.on_tensor(value, label)
            self.follow_whole(self.attributes_of(vars(value), label))
            self.follow(kind, label)
        elif issubclass(kind, _CALLED_IN_C + _WRAPPERS + _VIEWS):
            self._follow_wrapper(value, label)
        elif issubclass(kind, types.ModuleType) and purity.origin_of(value.__name__) in (Origin.TORCH, Origin.TRACER):
            self._libraries.append(value)
            self._note_in_library(value)
        elif kind is types.ModuleType:
            self._patch(_WatchedModule)
            value.__class__ = _WatchedModule
            self._modules.append(value)
        else:
            self._follow_instance(value, label)

    def _follow_class(self, kind: type) -> None:
        if not purity.can_be_patched(kind):
            if not purity.is_pure(kind):
                raise Untraceable(f"calls {purity.name_of(kind)}", OUTSIDE)
            return
        self._classes[kind] = own = frozenset().union(*map(vars, kind.__mro__))
        is_torchs = purity.origin_of(str(kind.__module__)) is not Origin.OTHER
        operators = {name for name in own if name.startswith("__") and type(getattr(kind, name, None)) is FunctionType}
        for name in own & self._names | (set() if is_torchs else operators):
            self._note_on_classes(kind, name)

    def _follow_wrapper(self, value: Any, label: str) -> None:
        bound_to = getattr(value, "__self__", None)
        if isinstance(bound_to, _GENERATORS):
            raise Untraceable(f"draws from {label}", "use torch.rand or torch.randn")
        is_function = bound_to is None or isinstance(bound_to, types.ModuleType | type)
        if isinstance(value, _CALLED_IN_C) and is_function:
            if not purity.is_pure(bound_to if isinstance(bound_to, type) else value):
                raise Untraceable(f"calls {purity.name_of(value)}", OUTSIDE)
            return
        for part in gc.get_referents(value):
            self.follow(part, label)

    def _follow_instance(self, value: Any, label: str) -> None:
        kind = type(value)
        if kind is Cache or purity.origin_of(str(kind.__module__)) is Origin.TRACER:  # another compiled function
            self.follow(vars(value).get("__wrapped__"), label)
            return
        base = next(base for base in kind.__mro__ if not purity.can_be_patched(base))
        if base is not object and not issubclass(base, types.ModuleType):
            self._follow_contents(value, label)
        if kind is not base:
            self.scope(value, Fields, kind.__name__).found["__class__"] = kind
            self.follow(kind, label)
            self._patch(kind)

    def _follow_contents(self, value: Any, label: str) -> None:
        """Of an object that C holds the state of."""
        if isinstance(value, dict | list | tuple | set | frozenset | collections.deque) and len(value) > MOST_ITEMS:
            raise Untraceable(f"reads {label}, whose {len(value):,} items are too many to watch", OUTSIDE)
        if isinstance(value, dict):
            self.follow_whole(self.scope(value, Items, label, holds_attributes=False))
        elif isinstance(value, list):
            scope = self.scope(value, Elements, label)
            for index in range(len(value)):
                self.note(scope, index)
        elif isinstance(value, tuple | frozenset | set | collections.deque):
            self._follow_collection(value, label)
        elif isinstance(value, np.ndarray | bytearray | array.array | memoryview):
            self._follow_array(np.asarray(value), label)
        elif isinstance(value, types.SimpleNamespace | threading.local):
            self.follow_whole(self.attributes_of(vars(value), label))
        elif isinstance(value, weakref.ref | contextvars.ContextVar):
            get = value if isinstance(value, weakref.ref) else functools.partial(value.get, MISSING)
            self.guard_by_calling(get, label)
        elif isinstance(value, _GENERATORS):
            raise Untraceable(f"draws from {label}", "use torch.rand or torch.randn")
        elif not isinstance(value, torch.Generator):  # whose draws are operations like any other
            kind = purity.name_of(type(value))
            raise Untraceable(f"uses {label}, a {kind}, whose state cannot be watched", OUTSIDE)

    def follow_whole(self, scope: Items) -> None:
        """The function may see every item."""
        if scope.keys is None:
            absent = [key for key, value in scope.found.items() if value is MISSING]
            scope.keys = [key for key in scope.owner if key not in absent] if absent else list(scope.owner)
            for key in scope.keys:
                self.follow(key, scope.prefix)
                self.note(scope, key)

    def guard_by_calling(self, get: Callable[[], Any], label: str) -> Any:
        """Returns what `get` gives now, which it must go on giving."""
        found = get()
        self.probes.append(Probe(lambda: is_same(get(), found), True, label))
        self.follow(found, label)
        return found

    def _follow_collection(self, value: Any, label: str) -> None:
        if isinstance(value, set | collections.deque):

            def refill(items: Any) -> None:
                value.clear()
                (value.update if isinstance(value, set) else value.extend)(items)

            # Every layer has a set of names, which equality compares exactly and ten times as fast.
            has_names = isinstance(value, set) and all(type(item) is str for item in value)
            measure = functools.partial(set if has_names else _Identical, value)
            self.probes.append(Probe.of(measure, label, refill))
        for index, item in enumerate(value):
            self.follow(item, f"{label}[{index}]")

    def _follow_array(self, values: np.ndarray, label: str) -> None:
        if values.dtype.hasobject or values.nbytes > LARGEST_ARRAY:
            raise Untraceable(f"reads {label}, an array that is too large to watch", "keep it in a tensor")

        def refill(data: bytes) -> None:
            values[...] = np.frombuffer(data, values.dtype).reshape(values.shape)

        self.arrays.append(values)
        self.probes.append(Probe.of(values.tobytes, label, refill))

    # Attributes

    def _patch(self, owner: type) -> None:
        if owner in self._patched:
            return
        self._patched[owner] = {name: vars(owner).get(name, MISSING) for name in _HOOKS}
        read, write, delete = (_unpatched(owner, name) for name in _HOOKS)
        seen, attributes, thread = self.seen, self._attributes, self._thread
        is_intercepted = issubclass(owner, self._stand_ins.intercepted)
        get_ident, frame_at = threading.get_ident, sys._getframe  # their modules may be among the watched

        def on_read(instance: Any, name: str) -> Any:
            if not self.is_busy and id(instance) in seen and get_ident() == thread:
                if (id(instance), name) not in attributes:
                    self._on_attribute(instance, name, frame_at(1))
                if is_intercepted and (stand_in := self._stand_ins.for_attribute(instance, name)) is not MISSING:
                    return stand_in
            return read(instance, name)

        def on_write(change: Callable[..., None], instance: Any, name: str, *value: Any) -> None:
            if not self.is_busy and id(instance) in seen and get_ident() == thread:
                self.stored.add(name)
                self._on_attribute(instance, name, frame_at(2))
            change(instance, name, *value)

        hooks: list[Any] = [on_read, lambda *given: on_write(write, *given), lambda *given: on_write(delete, *given)]
        for name, hook, original in zip(_HOOKS, hooks, (read, write, delete), strict=True):
            hook.unpatched = original
            type.__setattr__(owner, name, hook)

    def _on_attribute(self, instance: Any, name: str, frame: types.FrameType) -> None:
        if name == "__class__" or (id(instance), name) in self._attributes:
            return
        self.is_busy = True
        origin = purity.origin_of_frame(frame)
        self.is_busy = False
        if origin is Origin.TRACER or (name == "__dict__" and origin is Origin.TORCH and self._is_open(instance)):
            return
        with self.busy():
            own = getattr(instance, "__dict__", None)
            if isinstance(instance, types.ModuleType) and name != "__dict__":
                if origin is Origin.TORCH and not is_definition(name, own.get(name)):  # type: ignore[union-attr]
                    return
                with self._stand_ins.aside():
                    getattr(instance, name, None)  # a module may import or make it on first use
                self.note(self.attributes_of(vars(instance), instance.__name__), name, origin)
            else:
                self.note_attribute(instance, name, origin)
            if origin is Origin.OTHER or not (name == "__dict__" or isinstance(instance, types.ModuleType)):
                self._attributes.add((id(instance), name))

    def _is_open(self, instance: Any) -> bool:
        return (id(instance), "") in self._attributes

    def note_attribute(self, instance: Any, name: str, origin: Origin = Origin.OTHER) -> None:
        """The function reads or sets it."""
        kind, own = type(instance), getattr(instance, "__dict__", None)
        if not self._is_open(instance):
            self._attributes.add((id(instance), ""))
            for table in _MODULE_TABLES if own and isinstance(instance, nn.Module) else ():
                self._tables.add(id(self.attributes_of(vars(instance)[table], kind.__name__)))
                self.note(self.attributes_of(vars(instance), kind.__name__), table)
        inherited = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
        if isinstance(inherited, functools.cached_property):  # filling a cache is no effect of the function's
            with self._stand_ins.aside():
                getattr(instance, name)
        if isinstance(inherited, types.MemberDescriptorType):
            self.note(self.scope(instance, Fields, kind.__name__), name)
        elif own is not None and name != "__dict__":
            self.note(self.attributes_of(own, kind.__name__), name)
        elif own is not None and origin is Origin.OTHER:
            self.follow_whole(self.attributes_of(own, kind.__name__))
        self._note_on_classes(kind, name)


class _Busy:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher

    def __enter__(self) -> None:
        self.was_busy, self.watcher.is_busy = self.watcher.is_busy, True
        self.tracer = gettrace()
        settrace(None)  # under which Python runs at half speed

    def __exit__(self, *_: object) -> None:
        settrace(self.tracer)
        self.watcher.is_busy = self.was_busy


class _Identical(tuple[Any, ...]):
    """Equal to another that holds the very same objects."""

    def __eq__(self, other: Any) -> bool:
        return len(self) == len(other) and all(map(is_same, self, other))

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def _unpatched(owner: type, name: str) -> Callable[..., Any]:
    hook = getattr(owner, name)
    original: Callable[..., Any] = getattr(hook, "unpatched", hook)
    return original

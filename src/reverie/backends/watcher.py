"""Finds the Python values that a function reads, and those that it changes, as it runs.

It follows the objects that outlive the call: the function's own, those that are read from them, and the globals and
closures of the user's code. While it watches, their classes report each attribute that is read or set.
"""

import builtins
import collections
import contextlib
import dis
import functools
import gc
import random
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from reverie.backends.places import MISSING, Place, Probe
from reverie.backends.trace import Untraceable

_LIBRARIES = frozenset({"reverie", "torch", "numpy", "numba", *sys.stdlib_module_names}) - {"__main__"}
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, types.BuiltinFunctionType)
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def is_users(module_name: object) -> bool:
    """Whether a module is neither Python's, PyTorch's, NumPy's nor reverie's."""
    package = str(module_name).partition(".")[0]
    return package not in _LIBRARIES and not package.startswith("namedtuple_")


def _on_class(owner: type, name: str) -> tuple[type, Any]:
    """The class that defines an attribute, and the attribute as it lies there."""
    for base in owner.__mro__:
        if name in base.__dict__:
            return base, base.__dict__[name]
    return owner, MISSING


@functools.cache
def _globals_of(code: types.CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))


def _random_state(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state, generator.set_state
    return generator.getstate, generator.setstate


def _comparable(state: Any) -> Any:
    if isinstance(state, dict | tuple):
        return [_comparable(item) for item in (state.values() if isinstance(state, dict) else state)]
    return state.tobytes() if isinstance(state, np.ndarray) else state


class Watcher:
    """`stand_in` may give a value to put in a place for as long as the function runs."""

    def __init__(self, stand_in: Callable[[Place], Any]) -> None:
        self.places: dict[Hashable, Place] = {}
        self.sized: list[Any] = []  # containers and objects' dicts, to which nothing may be added
        self.hook_tables: list[Any] = []  # of the layers that were called; they are among `sized` too
        self.probes: list[Probe] = []
        self.tensors: list[Tensor] = []
        self.effects: list[str] = []  # what the function changed, each as the end of a sentence
        self.met_user = False  # whether any class or code of the user's took part
        self._stand_in = stand_in
        self._replaced: list[tuple[Place, Any]] = []
        self._seen: dict[int, Any] = {}
        self._attributes: set[tuple[int, str, bool]] = set()
        self._opened: set[int] = set()  # objects of which an attribute has been read
        self._undo: list[tuple[Callable[[], bool], Callable[[], Any], str]] = []
        self._patched: dict[type, dict[str, Any]] = {}
        self._functions: dict[types.CodeType, list[Any]] = collections.defaultdict(list)
        self._entered: set[types.CodeType] = set()
        self._names: set[str] = set()  # that the user's code mentions
        self._namespaces: list[Any] = []  # the user's classes and modules
        self._packages: set[str] = set()  # that the objects come from
        self._thread = threading.get_ident()
        self._is_busy = False

    @contextlib.contextmanager
    def watching(self, function: Callable[..., Any]) -> Iterator[None]:
        """Inside, call `function`. Afterwards, whatever it changed is as it was, and named in `effects`."""
        tracer, printer, was_collecting = sys.gettrace(), builtins.print, gc.isenabled()
        gc.disable()  # its callbacks and finalisers would pass for the function's own code
        try:
            with self._busy():
                self._follow(function, "the function")
                self._follow_generator(np.random, "NumPy's global generator", is_global=True)
                self._follow_generator(random, "Python's random module", is_global=True)
            builtins.print = functools.partial(self._print, printer)
            sys.settrace(self._on_call)
            yield
        finally:
            sys.settrace(tracer)
            builtins.print = printer
            self._is_busy = True
            self._put_back()
            if was_collecting:
                gc.enable()

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Its own reads are not the function's."""
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _print(self, printer: Callable[..., None], *words: Any, **options: Any) -> None:
        if threading.get_ident() == self._thread:
            raise Untraceable("prints")
        printer(*words, **options)

    def _put_back(self) -> None:
        for owner, originals in self._patched.items():
            for name, original in originals.items():
                Place(owner, name, False, "").set(original)
        for place, stand_in in self._replaced:
            if place.get() is stand_in:
                place.set(place.value)
        for has_changed, undo, effect in self._undo:
            if has_changed():
                self.effects.append(effect)
                undo()
        for place in self.places.values():
            if place.has_changed:
                self.effects.append(f"sets {place.label}")
                place.set(place.value)

    def _note(self, owner: Any, key: Any, is_item: bool, label: str) -> None:
        place = Place(owner, key, is_item, label)
        if place.identity not in self.places:
            self.places[place.identity] = place
            place.value = place.get()
            self._follow(place.value, label)
            if (stand_in := self._stand_in(place)) is not None:
                place.set(stand_in)
                self._replaced.append((place, stand_in))

    def _follow(self, value: Any, label: str) -> None:
        """From now on, reads through `value` are noted."""
        if isinstance(value, _PLAIN) or value is MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, dict | list | set | collections.deque):
            self._follow_container(value, label)
        elif isinstance(value, tuple | frozenset):
            for item in value:
                self._follow(item, label)
        elif isinstance(value, np.ndarray):
            before = value.copy()
            self.probes.append(probe := Probe(value.tobytes, before.tobytes(), label))
            self._undo.append((lambda: probe.has_changed, lambda: np.copyto(value, before), f"changes {label}"))
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self._follow_generator(value, label)
        elif isinstance(value, types.MethodType):
            self._follow((value.__self__, value.__func__), label)
        elif isinstance(value, functools.partial):
            self._follow((value.func, value.args, value.keywords), label)
        elif isinstance(value, types.FunctionType):
            self._functions[value.__code__].append(value)
            self._follow(getattr(value, "__wrapped__", None), label)
        elif isinstance(value, types.ModuleType):
            if self._is_own_code(vars(value)):
                self._follow_namespace(value, value.__name__)
        elif isinstance(value, type):
            for base in value.__mro__:
                self._follow_namespace(base, base.__module__)
        elif isinstance(value, types.SimpleNamespace):
            self._follow_container(vars(value), label)
        else:
            self._packages.add(type(value).__module__.partition(".")[0])
            self._follow(type(value), label)
            self._patch(type(value))

    def _follow_container(self, container: Any, label: str) -> None:
        self.sized.append(container)
        if isinstance(container, dict | list):
            for key in list(container) if isinstance(container, dict) else range(len(container)):
                self._note(container, key, True, f"{label}[{key!r}]")
            measure: Callable[[], Any] = container.__len__
        else:
            self._follow(tuple(container), label)
            measure = lambda: list(map(id, container))  # noqa: E731
            self.probes.append(Probe(measure, measure(), label))
        size, before = measure(), container.copy()

        def refill() -> None:
            container.clear()
            (container.update if hasattr(container, "update") else container.extend)(before)

        self._undo.append((lambda: measure() != size, refill, f"changes {label}"))

    def _follow_generator(self, generator: Any, label: str, *, is_global: bool = False) -> None:
        get, put = _random_state(generator)
        before = get()

        def has_drawn() -> bool:
            # No stock code uses a global one, so there it was an environment on another thread.
            return (self.met_user or not is_global) and _comparable(get()) != _comparable(before)

        self._undo.append((has_drawn, lambda: put(before), f"draws from {label}"))

    def _follow_namespace(self, namespace: Any, module_name: str) -> None:
        """A class or module cannot report reads, so every name that the user's code mentions counts as read."""
        if is_users(module_name) and namespace not in self._namespaces:
            self._namespaces.append(namespace)
            self.met_user = True
            for member in vars(namespace).values() if isinstance(namespace, type) else ():
                function = getattr(member, "fget", getattr(member, "__func__", member))
                if isinstance(function, types.FunctionType):
                    self._follow(function, function.__name__)
            self._note_names(namespace, self._names)

    def _note_names(self, namespace: Any, names: set[str]) -> None:
        for name in names & vars(namespace).keys():
            if not hasattr(vars(namespace)[name], "__get__") or isinstance(vars(namespace)[name], types.FunctionType):
                self._note(namespace, name, False, f"{namespace.__name__}.{name}")

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code in self._entered or self._is_busy:
            return None
        self._entered.add(code)
        if code.co_name == "<module>":  # what an import sets up is no effect of the function's
            self._is_busy = True
            return self._on_import_event
        self.met_user |= is_users(frame.f_globals.get("__name__"))
        if not self._is_own_code(frame.f_globals):
            return None
        with self._busy():
            for name in _globals_of(code):
                if name in frame.f_globals or not hasattr(builtins, name):
                    self._note(frame.f_globals, name, True, name)
            for function in self._functions[code]:
                self._follow(function.__defaults__, function.__name__)
                for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                    self._note(cell, "cell_contents", False, name)
            self._names |= set(code.co_names)
            for namespace in list(self._namespaces):
                self._note_names(namespace, set(code.co_names))
        return None

    def _on_import_event(self, frame: types.FrameType, event: str, _: Any) -> Any:
        self._is_busy = event != "return"
        return self._on_import_event

    def _is_own_code(self, module: dict[str, Any]) -> bool:
        """An installed package's globals are its caches, unless it is where the agent or a layer comes from."""
        name = str(module.get("__name__"))
        is_installed = "-packages" in str(module.get("__file__"))
        return is_users(name) and (not is_installed or name.partition(".")[0] in self._packages)

    def _patch(self, owner: type) -> None:
        if owner in self._patched:
            return
        read, write = owner.__getattribute__, owner.__setattr__

        def on_read(instance: Any, name: str) -> Any:
            if id(instance) in self._seen and not self._is_busy and threading.get_ident() == self._thread:
                self._on_attribute(instance, name, sys._getframe(1))
            return read(instance, name)  # type: ignore[call-arg]

        def on_write(instance: Any, name: str, value: Any) -> None:
            if id(instance) in self._seen and not self._is_busy and threading.get_ident() == self._thread:
                self._on_attribute(instance, name, None)
            write(instance, name, value)  # type: ignore[call-arg]

        originals = {name: vars(owner).get(name, MISSING) for name in ("__getattribute__", "__setattr__")}
        with contextlib.suppress(TypeError):  # a class that is written in C
            owner.__getattribute__ = on_read  # type: ignore[assignment]
            owner.__setattr__ = on_write  # type: ignore[assignment]
            self._patched[owner] = originals

    def _on_attribute(self, instance: Any, name: str, reader: types.FrameType | None) -> None:
        if name == "__class__" or (noted := (id(instance), name, reader is None)) in self._attributes:
            return
        if name != "__dict__":  # which counts only when the user's code reads it
            self._attributes.add(noted)
        self._is_busy = True
        sys.settrace(None)  # under which Python runs at half speed
        try:
            self._note_attribute(instance, name, reader)
        finally:
            self._is_busy = False
            sys.settrace(self._on_call)

    def _note_attribute(self, instance: Any, name: str, reader: types.FrameType | None) -> None:
        """`reader` is None where the attribute is about to be set."""
        own, label = getattr(instance, "__dict__", {}), f"{type(instance).__name__}.{name}"
        if id(instance) not in self._opened:
            self._opened.add(id(instance))
            self.sized.append(own)
            for table in _MODULE_TABLES if isinstance(instance, nn.Module) else ():
                self._follow(own[table], type(instance).__name__)
        base, inherited = _on_class(type(instance), name)
        if name == "__dict__":
            if reader and is_users(reader.f_globals.get("__name__")):
                self._follow(own, type(instance).__name__)
        elif name in _MODULE_TABLES or isinstance(inherited, property | functools.cached_property):
            return
        elif name in _MODULE_HOOKS:  # PyTorch adds to these, but never replaces them
            self._follow(own.get(name), label)
            self.hook_tables.append(own.get(name))
        elif isinstance(inherited, types.MemberDescriptorType):
            self._note(instance, name, False, label)
        elif name in own or reader is None:
            self._note(own, name, True, label)
        elif inherited is not MISSING and not hasattr(inherited, "__get__") and base is not nn.Module:
            self._note(base, name, False, label)
        if is_users(base.__module__) and isinstance(inherited, types.FunctionType):
            self._note(base, name, False, label)

"""Finds the variables that an environment's code shares with its caller, which a worker has only a copy of."""

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from reverie.envs.snapshot import digest_of

_MOST_OBJECTS = 2000
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_LIBRARY_PACKAGES = ("reverie", "gymnasium", "builtins")


def shared_values(factory: Any) -> dict[str, str]:
    """A digest, by name, of each plain value that the user's code can reach from `factory`.

    Those are closures, a partial's arguments, class attributes and the globals that the code names.
    """
    digests: dict[str, str] = {}
    seen: set[int] = set()
    pending = [("the factory", factory)]
    while pending and len(seen) < _MOST_OBJECTS:
        name, thing = pending.pop(0)
        if (digest := digest_of(thing)) is not None:
            digests.setdefault(name, digest)
        elif id(thing) not in seen:
            seen.add(id(thing))
            pending += sorted(_parts_of(name, thing), key=lambda part: part[0])
    return digests


def _parts_of(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, functools.partial):
        yield name, thing.func
        yield from ((f"argument {place}", value) for place, value in enumerate(thing.args))
        yield from thing.keywords.items()
    elif isinstance(thing, types.MethodType):
        yield name, thing.__func__
        yield "self", thing.__self__
    elif isinstance(thing, staticmethod | classmethod):
        yield name, thing.__func__
    elif isinstance(thing, types.FunctionType):
        if _is_the_users(thing.__module__):
            yield from _variables_of(thing)
    elif isinstance(thing, type):
        for base in thing.__mro__:
            if _is_the_users(base.__module__):
                yield from _attributes_of(base.__name__, base)
    elif isinstance(thing, types.SimpleNamespace) or _is_the_users(type(thing).__module__):
        yield type(thing).__name__, type(thing)
        yield from _attributes_of(name, thing)


def _attributes_of(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    for key, value in list(getattr(thing, "__dict__", {}).items()):
        if callable(value) or not key.startswith("__"):
            yield f"{name}.{key}", value


def _variables_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    names = {name for name in code.co_names if not name.startswith("__")}
    for name in names & function.__globals__.keys():
        value = function.__globals__[name]
        if not isinstance(value, types.ModuleType):
            yield name, value
        elif _is_the_users(value.__name__):
            yield from ((f"{name}.{key}", vars(value)[key]) for key in names & vars(value).keys())


def _is_the_users(module: str | None) -> bool:
    package = (module or "builtins").partition(".")[0]
    if package in _LIBRARY_PACKAGES or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return package == "__main__" or not file.startswith(_LIBRARIES)

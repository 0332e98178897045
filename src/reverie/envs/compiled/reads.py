"""Names each thing that compiled code has frozen by the way to it from the environment, so that an edit is noticed."""

import enum
import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from types import CodeType, ModuleType
from typing import Any

import numpy as np

Step = tuple[str, Any]
Route = tuple[Step, ...]
MISSING = type("Missing", (), {})()
_LONGEST_TUPLE = 64  # numba is slow to compile longer ones
_WATCHED_BYTES = 4096


def take(value: Any, step: Step) -> Any:
    """What one step leads to from a value, or `MISSING`."""
    how, key = step
    if value is MISSING:
        return MISSING
    try:
        if how == "member":  # as the class defines it: a method or a property is not bound
            return inspect.getattr_static(value, key)
        if how == "inherited":
            after = [base.__qualname__ for base in type(value).__mro__].index(key[0]) + 1
            return next(vars(base)[key[1]] for base in type(value).__mro__[after:] if key[1] in vars(base))
        if how == "global":
            return value.__globals__[key] if key in value.__globals__ else value.__builtins__[key]
        if how == "cell":
            return value.__closure__[value.__code__.co_freevars.index(key)].cell_contents
        return getattr(value, key) if how == "attribute" else value[key]
    except Exception:  # a property may raise anything
        return MISSING


def follow(env: Any, route: Route) -> Any:
    """What a route leads to now. A last step of `same` asks whether that is the very object at another route."""
    if route and route[-1][0] == "same":
        return follow(env, route[:-1]) is follow(env, route[-1][1])
    return functools.reduce(take, route, env)


def sharer_of(value: Any, arrays: Mapping[str, np.ndarray]) -> str:
    """The name of one of these arrays whose memory a constant shares, or an item or a default of it; or nothing."""
    if isinstance(value, np.ndarray):
        return next((name for name, array in arrays.items() if np.shares_memory(value, array)), "")
    if inspect.isfunction(value):
        value = value.__defaults__, value.__kwdefaults__
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return next(filter(None, (sharer_of(item, arrays) for item in items)), "") if arrays else ""


def is_data(value: Any) -> bool:
    """Whether it is numbers or text, which compiled code holds as a constant."""
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(is_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return value is None or isinstance(value, int | float | complex | str | range | slice)


def frozen(value: Any, *, is_indexed: bool = False) -> Any:
    """Data in a form that numba takes. If it `is_indexed` by a variable, its items must have one type."""
    if isinstance(value, enum.Enum):
        return value.value
    if not isinstance(value, tuple | list | set | frozenset) or hasattr(value, "_fields"):
        return value
    if is_indexed or len(value) > _LONGEST_TUPLE:
        try:
            array = np.array(list(value))
        except ValueError:  # it is ragged
            array = np.array(None)
        if array.dtype.kind in "biuf" and not any(hasattr(item, "_fields") for item in value):
            is_large = len(value) > _LONGEST_TUPLE or any(isinstance(item, np.ndarray) for item in value)
            return array if is_large else frozen(array.tolist())
    return tuple(map(frozen, value))


def digest(value: Any) -> str:
    """Equal in any process for values that compile alike. What an object holds is read by routes of its own."""
    if isinstance(value, np.ndarray) and is_data(value):
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, tuple | list | set | frozenset):
        parts = sorted(map(digest, value)) if isinstance(value, set | frozenset) else map(digest, value)
        return _hashed(type(value).__name__, getattr(value, "_fields", ()), *parts)
    if is_data(value) or value is Ellipsis or isinstance(value, np.dtype | enum.Enum | bytes):
        return repr(value)
    if isinstance(value, Mapping):
        return digest(list(value.items()))
    if isinstance(value, CodeType):
        shape = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_exceptiontable
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        place = value.co_filename, value.co_firstlineno, value.co_linetable
        return _hashed(value.co_code, digest(value.co_consts), shape, names, place)
    if inspect.isfunction(value):
        return digest((value.__code__, value.__defaults__, value.__kwdefaults__))
    if isinstance(value, ModuleType):
        return "module"
    named = value if isinstance(getattr(value, "__name__", None), str) else type(value)
    fields = getattr(value, "_fields", ()) if isinstance(value, type) else ()
    bases = [base.__name__ for base in value.__mro__] if isinstance(value, type) else ()
    return f"{type(value).__name__} {getattr(named, '__module__', '')}.{named.__name__}{fields}{bases}"


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def watcher(env: Any, routes: list[Route]) -> Callable[[], bool]:
    """A function that says, in about a microsecond, whether data at these routes may have changed since now."""
    bindings: list[tuple[Any, Any, Any]] = []  # a namespace, a name, and its value
    contents: list[tuple[Any, Any]] = []
    for route in routes:
        owner, (how, key), value = follow(env, route[:-1]), route[-1], follow(env, route)
        if how == "global":
            spaces = [owner.__globals__]
        elif how == "cell":
            cell = owner.__closure__[owner.__code__.co_freevars.index(key)]
            spaces, key = [_Cell(cell)], ""
        else:
            bases = (owner if isinstance(owner, type) else type(owner)).__mro__
            spaces = [owner if isinstance(owner, Mapping) else getattr(owner, "__dict__", {}), *map(vars, bases)]
        space = next((space for space in spaces if space.get(key, MISSING) is value), None)
        if space is not None and not (callable(value) or isinstance(value, ModuleType)):
            bindings.append((space, key, value))
        if isinstance(value, list | dict | np.ndarray) and len(held := _contents(value)) <= _WATCHED_BYTES:
            contents.append((value, held))

    def has_changed() -> bool:
        for space, key, value in bindings:
            if space.get(key, MISSING) is not value:
                return True
        return any(_contents(value) != held for value, held in contents) if contents else False

    return has_changed


def _contents(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return list(map(id, value.values() if isinstance(value, dict) else value))


class _Cell:
    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def get(self, key: str, default: Any) -> Any:
        return self._cell.cell_contents

"""Copies of a live environment's objects, through which nothing can change it or reach its machine.

`copy.deepcopy` will not do. It runs an `EzPickle`'s constructor again, which opens a second connection, and it copies
handles, whose finalisers then close the first.
"""

import collections
import contextlib
import copy
import enum
import functools
import logging
import numbers
import random
import types
from pathlib import PurePath
from typing import Any

import numpy as np

from reverie.core.arrays import is_tensor

_NEVER_CHANGE = (numbers.Number, str, bytes, slice, range, enum.Enum, PurePath, np.generic, np.dtype, type(None))
_SHARED = (*_NEVER_CHANGE, type, types.ModuleType, logging.Logger)
_DATA = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, set, frozenset, bytearray)


class Detacher:
    """An object's attributes are copied when they are first read, so one that is never read may be of any kind."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # with each original, so that no other object gets its id

    def copy_of(self, value: Any) -> Any:
        """Raises `TypeError` for what has no copy, such as a socket."""
        if isinstance(value, _SHARED):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._made_from(value)
        return self._copies[id(value)][1]

    def _made_from(self, value: Any) -> Any:
        if is_tensor(value):
            return value.detach().clone()
        if isinstance(value, _DATA):
            return copy.deepcopy(value)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.copy_of, value))
        if isinstance(value, dict | list | collections.deque):
            made = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                made[key] = self.copy_of(item)
            return made
        if isinstance(value, types.SimpleNamespace):
            return types.SimpleNamespace(**self.copy_of(vars(value)))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy_of(value.__self__))
        if isinstance(value, functools.partial):
            function, arguments, keywords = map(self.copy_of, (value.func, value.args, value.keywords))
            return functools.partial(function, *arguments, **keywords)
        if isinstance(value, types.FunctionType):
            return self._function_like(value)
        with contextlib.suppress(TypeError):
            return self._object_like(value)
        if callable(value) and isinstance(getattr(value, "__self__", None), _SHARED):  # a function written in C
            return value
        raise TypeError(f"it uses a {type(value).__name__} of the live environment, which cannot be copied")

    def _function_like(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(types.CellType(self.copy_of(cell.cell_contents)) for cell in function.__closure__ or ())
        made = types.FunctionType(function.__code__, function.__globals__, closure=cells)
        made.__defaults__ = self.copy_of(function.__defaults__)
        made.__kwdefaults__ = self.copy_of(function.__kwdefaults__)
        return made

    def _object_like(self, original: Any) -> Any:
        """Neither its constructor nor its finaliser runs. Raises `TypeError` unless its class is written in Python."""
        kind: Any = type(original)
        own = set()

        def get(made: Any, name: str) -> Any:
            is_slot = isinstance(getattr(kind, name, None), types.MemberDescriptorType)
            if name not in own and (is_slot or name in getattr(original, "__dict__", ())):
                put(made, name, self.copy_of(getattr(original, name)))
            return kind.__getattribute__(made, name)

        def put(made: Any, name: str, value: Any) -> None:
            own.add(name)
            object.__setattr__(made, name, value)

        members = {"__getattribute__": get, "__setattr__": put, "__del__": lambda _: None}
        return object.__new__(type(kind.__name__, (kind,), members))

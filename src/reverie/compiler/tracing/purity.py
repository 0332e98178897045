"""What is known of code and objects that cannot be looked into. Whatever is not listed here keeps a function eager."""

import datetime
import decimal
import enum
import functools
import math
import operator
import re
import sys
import threading
import types
import typing
from typing import Any

import numpy as np
import torch


class Origin(enum.Enum):
    """Whose code a frame runs."""

    TRACER = enum.auto()  # the tracer's own, which is no part of the function
    TORCH = enum.auto()  # PyTorch's or NumPy's arithmetic, whose calls into C follow from their arguments
    PYTHON = enum.auto()  # the standard library, which counts as whoever called it
    OTHER = enum.auto()  # everybody else's, reverie's agents included


_TRACER = ("reverie.compiler.", "reverie.core.operations.", "torch.overrides.", "torch.autograd.profiler.")
# The parts that read files, the clock or a generator's state.
_IMPURE_PARTS = (
    *("torch.serialization.", "torch.random.", "torch.cuda.random.", "torch.distributed.", "torch.hub."),
    *("torch.utils.data.", "torch.utils.tensorboard.", "torch.utils.benchmark."),
    *("numpy.random.", "numpy.lib._npyio_impl.", "numpy._core.memmap."),
)
# Their functions and classes, which are written in C, compute from their arguments alone.
_PURE_MODULES = {
    *("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "collections"),
    *("_collections", "_abc", "_bisect", "_heapq", "_weakref", "weakref", "_struct", "_sre", "_string", "_statistics"),
    *("_warnings", "types", "_typing", "typing", "re", "decimal", "torch", "numpy"),
}
_IMPURE_NAMES = {
    *("print", "open", "input", "breakpoint", "eval", "exec", "globals", "__import__"),
    *("fromfile", "from_file", "datetime64", "synchronize"),
}
_PURE_NAMES = frozenset({"sys.exc_info", "sys.intern", "sys.getrecursionlimit", "_thread.get_ident"})
# They hold no state that can change.
_IMMUTABLE = (
    *(int, float, complex, str, bytes, range, slice, type(None), type(...), type(NotImplemented), types.CodeType),
    *(types.GenericAlias, types.UnionType, typing.TypeVar, re.Pattern, decimal.Decimal, datetime.timedelta),
    *(operator.attrgetter, operator.itemgetter, np.generic, np.dtype, np.ufunc, np.finfo, type(np.sum)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch._ops._OpNamespace, torch._ops._Ops),
    *(type(threading.Lock()), type(threading.RLock())),
)
_DESCRIPTORS = (
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
_IMMUTABLE_CLASS = 1 << 8  # among a class's flags
_HEAP_CLASS = 1 << 9


@functools.cache
def origin_of(module_name: str) -> Origin:
    """Of the code in that module."""
    package, dotted = module_name.partition(".")[0], module_name + "."
    if dotted.startswith(_TRACER):
        return Origin.TRACER
    if package in ("torch", "numpy", "contextlib", "typing", "typing_extensions"):
        return Origin.OTHER if dotted.startswith(_IMPURE_PARTS) else Origin.TORCH
    is_standard = package in sys.stdlib_module_names and "-packages" not in _file_of(package)
    return Origin.PYTHON if is_standard and _file_of(package).startswith(_file_of("os")[:-5]) else Origin.OTHER


def _file_of(module_name: str) -> str:
    return getattr(sys.modules.get(module_name), "__file__", None) or ""


def origin_of_frame(frame: types.FrameType | None) -> Origin:
    """Never `PYTHON`."""
    while frame is not None:
        origin = origin_of(str(frame.f_globals.get("__name__")))
        if origin is not Origin.PYTHON:
            return origin
        frame = frame.f_back
    return Origin.TRACER


def is_immutable(value: Any) -> bool:
    """Whether there is nothing in it to guard."""
    kind = type(value)
    if issubclass(kind, _IMMUTABLE + _DESCRIPTORS) or kind is object:
        return True
    is_enumerated = hasattr(kind, "__members__") and not can_be_patched(kind)  # as PyTorch's C++ enums are
    is_machinery = kind.__module__.startswith("torch._C") and kind is not torch.Generator
    return (
        is_enumerated or is_machinery or kind.__name__ in ("_tuplegetter", "_abc_data", "instancemethod", "PyCapsule")
    )


def can_be_patched(kind: type) -> bool:
    """Whether a class is written in Python."""
    is_bound_from_cpp = type(kind).__name__ == "pybind11_type" and "__dict__" not in vars(kind)
    return bool(kind.__flags__ & _HEAP_CLASS) and not (kind.__flags__ & _IMMUTABLE_CLASS or is_bound_from_cpp)


def is_trusted_in_torch(value: Any) -> bool:
    """Whether it needs no watching where PyTorch's own code uses it: C, and the standard library."""
    if isinstance(value, types.ModuleType):
        return origin_of(value.__name__) is Origin.PYTHON and value is not math
    return isinstance(value, types.BuiltinFunctionType) or (isinstance(value, type) and not can_be_patched(value))


def name_of(called: Any) -> str:
    """A function or class, with its module."""
    module = getattr(called, "__module__", None) or getattr(getattr(called, "__self__", None), "__name__", "builtins")
    return f"{module}.{called.__name__}".removeprefix("builtins.")


def is_pure(called: Any) -> bool:
    """For a function or class that is written in C."""
    name = name_of(called)
    package = name.partition(".")[0] if "." in name else "builtins"
    if called.__name__ in _IMPURE_NAMES or name.startswith(_IMPURE_PARTS):
        return False
    is_error = isinstance(called, type) and issubclass(called, BaseException)
    return package in _PURE_MODULES or name in _PURE_NAMES or is_error

"""Which functions that are not the user's own compiled code may call."""

import enum
from collections.abc import Mapping
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target

from reverie.envs.compiled.resolving import Known

_UNCHECKED_CALLS = (np.lib.stride_tricks.as_strided, numba.carray, numba.farray, np.nditer, np.asfortranarray)


def numba_knows(value: Any) -> bool:
    """Whether numba has a type for it."""
    if isinstance(value, enum.Enum | Mapping | list | tuple):
        return False
    try:
        return isinstance(cpu_target.typing_context.resolve_value_type(value), numba.types.Type)
    except Exception:
        return False


def title_of(function: Any) -> str:
    """Its name, for a message."""
    return getattr(function, "__qualname__", None) or getattr(function, "__name__", "this object")


def objection_to(callee: Known) -> str:
    """Why a function that numba could call must not be called, or nothing."""
    function, name = callee.value, title_of(callee.value)
    if _draws_at_random(callee):
        return f"{name}() would not follow the seed. Draw from the rng of start() or advance()"
    if any(function is each for each in _UNCHECKED_CALLS) or getattr(function, "nout", 1) > 1:
        return f"{name}() is not checked in compiled code"
    if type(function).__module__.startswith("numba.") and not isinstance(function, numba.types.Type):
        return f"numba has compiled {name}() apart, where an edit or a bad index would be missed. Remove its decorator"
    return ""


def _draws_at_random(callee: Known) -> bool:
    owner = callee.owner.value if callee.owner else getattr(callee.value, "__self__", None)
    modules = (type(owner).__module__, getattr(callee.value, "__module__", None) or "")
    return any(module == "random" or module.startswith("numpy.random") for module in modules)

"""The one way in which kernels are compiled.

There is no fastmath: it could hide NaN, and let fresh and cached code round differently, which would break exact
resume.
"""

import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache
def _cache_for(folder: Path) -> Path:
    """numba notices a change to a function's own file, but not to the files beside it that it calls into."""
    fingerprint = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py")))).hexdigest()
    return Path(os.environ.get("NUMBA_CACHE_DIR") or folder / "__pycache__") / f"kernels-{fingerprint[:12]}"


def kernel(function: Function) -> Function:
    """A function that Python calls. It is compiled on first use, and cached on disk."""
    folder = Path(sys.modules[function.__module__].__file__ or "").parent
    usual_cache = numba.config.CACHE_DIR  # type: ignore[attr-defined]
    numba.config.CACHE_DIR = str(_cache_for(folder))  # type: ignore[attr-defined]
    try:
        return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
    except RuntimeError:  # no folder is writable
        return cast(Function, numba.njit(nogil=True, error_model="numpy")(function))
    finally:
        numba.config.CACHE_DIR = usual_cache  # type: ignore[attr-defined]


_INTERNAL: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, numba.njit(**_INTERNAL)(function))


def inline(function: Function) -> Function:
    """A small `routine`, which is pasted into its callers' loops."""
    return cast(Function, numba.njit(forceinline=True, **_INTERNAL)(function))

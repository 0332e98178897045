"""The one way in which kernels are compiled.

There is no fastmath: it could hide NaN, and let fresh and cached code round differently, which would break exact
resume.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache
def _cache_for(folder: Path) -> Path:
    """numba notices a change to a function's own file, but not to the files beside it that it calls into."""
    fingerprint = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py")))).hexdigest()
    return Path(os.environ.get("NUMBA_CACHE_DIR") or folder / "__pycache__") / f"kernels-{fingerprint[:12]}"


class _LabelledFiles:
    """numba numbers its data files without a lock, so an index may name code for another CPU or other arguments."""

    def __init__(self, files: Any) -> None:
        self._files = files
        self.flush = files.flush

    def save(self, key: Any, code: Any) -> None:
        self._files.save(key, (key, code))

    def load(self, key: Any) -> Any:
        label, code = self._files.load(key) or (None, None)
        return code if label == key else None


class _ForgivingCache(FunctionCache):
    """A damaged file, a mixed-up one or a full disk costs a compilation, not the run."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _LabelledFiles(self._cache_file)

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*arguments)


def kernel(function: Function) -> Function:
    """A function that Python calls. It is compiled on first use, and cached on disk."""
    compiled: Any = numba.njit(nogil=True, error_model="numpy")(function)
    usual_cache = numba.config.CACHE_DIR  # type: ignore[attr-defined]
    numba.config.CACHE_DIR = str(_cache_for(Path(function.__code__.co_filename).parent))  # type: ignore[attr-defined]
    try:
        with contextlib.suppress(RuntimeError):  # no folder is writable
            compiled._cache = _ForgivingCache(function)
    finally:
        numba.config.CACHE_DIR = usual_cache  # type: ignore[attr-defined]
    return cast(Function, compiled)


_INTERNAL: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, numba.njit(**_INTERNAL)(function))


def inline(function: Function) -> Function:
    """A small `routine`, which is pasted into its callers' loops."""
    return cast(Function, numba.njit(forceinline=True, **_INTERNAL)(function))

"""The one way in which kernels are compiled.

There is no fastmath: it could hide NaN, and let fresh and cached code round differently, which would break exact
resume.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import types
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

_KERNELS: "weakref.WeakSet[Any]" = weakref.WeakSet()


@functools.cache
def _cache_for(folder: Path) -> Path:
    """numba notices a change to a function's own file, but not to the files beside it that it calls into."""
    files = [Path(__file__), *sorted(folder.glob("*.py"))]
    fingerprint = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return Path(os.environ.get("NUMBA_CACHE_DIR") or folder / "__pycache__") / f"kernels-{fingerprint[:12]}"


class _LabelledFiles:
    """numba numbers its data files without a lock, so an index may name code for another CPU or other arguments."""

    def __init__(self, files: Any) -> None:
        self._files = files
        self.flush = files.flush
        self.keys = lambda: list(files._load_index())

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

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """The folder's fingerprint covers the code. numba's own key for a closure differs in every process."""
        return signature, codegen.magic_tuple()

    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba's own first imports all that compiling needs, for half a second. Loading needs only its runtime."""
        try:
            rtsys.initialize(context)
            importlib.import_module("numba.cpython.hashing")  # which defines symbols that sets and dicts use
            return self._load_overload(signature, context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*arguments)


def _cached(compiled: Any, function: Callable[..., Any]) -> Any:
    usual_cache = numba.config.CACHE_DIR  # type: ignore[attr-defined]
    folder = Path(getattr(function, "beside", function).__code__.co_filename).parent  # of the code that it calls
    numba.config.CACHE_DIR = str(_cache_for(folder))  # type: ignore[attr-defined]
    try:
        with contextlib.suppress(RuntimeError):  # no folder is writable
            compiled._cache = _ForgivingCache(function)
    finally:
        numba.config.CACHE_DIR = usual_cache  # type: ignore[attr-defined]
    return compiled


def kernel(function: Function) -> Function:
    """A function that Python calls. It is compiled on first use, and cached on disk."""
    compiled = _cached(numba.njit(nogil=True, error_model="numpy")(function), function)
    _KERNELS.add(compiled)
    return cast(Function, compiled)


@functools.cache
def address_of(function: Callable[[int], bool]) -> int:
    """Compiles or loads a function that kernels call through its address, so that none of them has to include it.

    Closures of one function need a `__qualname__` each.
    """
    signature = (numba.int64,), numba.int64
    compiled = _cached(CFunc(function, signature, {}, {"error_model": "numpy"}), function)
    compiled.compile()
    _LOADED.append(compiled)
    return int(compiled.address)


def load_cached_kernels(addressed: Iterable[Callable[[int], bool]]) -> None:
    """Loads what is on disk of these and of every imported `kernel`, and all that numba needs to compile more."""
    cpu_target.target_context.refresh()
    for each in list(_KERNELS):
        for signature in _signatures_on_disk(each.py_func):
            each.compile(signature)
    for function in filter(_signatures_on_disk, addressed):
        address_of(function)


def _signatures_on_disk(function: Callable[..., Any]) -> list[Any]:
    with contextlib.suppress(Exception):  # there is no folder, or a damaged index that the first call mends
        keys = _cached(types.SimpleNamespace(), function)._cache._cache_file.keys()
        return [signature for signature, cpu in keys if cpu == cpu_target.target_context.codegen().magic_tuple()]
    return []


_LOADED: list[CFunc] = []  # their code lasts only as long as they do
_INTERNAL: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class _ForLinking(Compiler):
    """Its callers get the function as it was before LLVM prepared it for the processor.

    That step may base an address on an offset. Pasted where the offset is 0, the access would count as one through a
    null pointer, and be dropped.
    """

    def compile_extra(self, function: Any) -> Any:
        library = self.state.library = self.state.targetctx.codegen().create_library(function.__qualname__)
        finalize = library._finalize_final_module

        def keep_and_finalize() -> None:
            library._finalized = True
            library._get_module_for_linking()
            library._finalized = False
            finalize()

        library._finalize_final_module = keep_and_finalize
        return super().compile_extra(function)


def _internal(function: Function, **options: bool) -> Function:
    """numba would compile it anew for each constant that it is given."""
    settings: dict[str, Any] = {"pipeline_class": _ForLinking, **_INTERNAL, **options}
    compiled: Any = numba.njit(**settings)(function)
    template = compiled.get_call_template
    compiled.get_call_template = lambda given, named: template(tuple(map(numba.types.unliteral, given)), named)
    return cast(Function, compiled)


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    return _internal(function)


def inline(function: Function) -> Function:
    """A small `routine`, which is pasted into its callers' loops."""
    return _internal(function, forceinline=True)

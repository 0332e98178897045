"""Keeps compiled code on the disk, beside the library's own kernels. A file that cannot be used costs a compilation."""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

_HERE = Path(__file__).parent
_MOST_FILES = 256
_DIGEST_BYTES = 32


class Code:
    """A function in a library of machine code."""

    def __init__(self, library: Any, symbol: str, *, needs: object = None) -> None:
        """It keeps alive what it `needs`."""
        self.library = library
        self.symbol = symbol
        self.needs = needs
        self.address: int = library.get_pointer_to_function(symbol)


@functools.cache
def _toolchain() -> bytes:
    versions = sys.version, numba.__version__, np.__version__, cpu_target.target_context.codegen().magic_tuple()
    return repr(versions).encode() + b"".join(file.read_bytes() for file in sorted(_HERE.glob("*.py")))


def _folder() -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or _HERE / "__pycache__") / "environments"


def _prefix(key: str) -> str:
    return hashlib.sha256(_toolchain() + key.encode()).hexdigest()[:24]


def load(key: str) -> Iterator[tuple[Any, Callable[[], Code]]]:
    """What has been saved under a key: each one's label, and a function that loads its code."""
    for file in _folder().glob(f"{_prefix(key)}-*.code"):
        try:
            data = file.read_bytes()
        except OSError:
            continue
        if hashlib.sha256(data[_DIGEST_BYTES:]).digest() == data[:_DIGEST_BYTES]:
            label, library, symbol = pickle.loads(data[_DIGEST_BYTES:])
            yield label, functools.partial(_loaded, file, library, symbol)


def _loaded(file: Path, library: Any, symbol: str) -> Code:
    with contextlib.suppress(OSError):
        os.utime(file)
    with global_compiler_lock:
        cpu_target.target_context.refresh()  # which defines the symbols that the code calls
        return Code(cpu_target.target_context.codegen().unserialize_library(library), symbol)


def save(key: str, label: Any, code: Code) -> None:
    """Does nothing for code that holds addresses of this process. The files that have been unused longest make room."""
    if code.library.has_dynamic_globals:
        return
    data = pickle.dumps((label, code.library.serialize_using_object_code(), code.symbol))
    with contextlib.suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        draft = _folder() / f"{_prefix(key)}-{uuid.uuid4().hex[:12]}.draft"
        draft.write_bytes(hashlib.sha256(data).digest() + data)
        draft.replace(draft.with_suffix(".code"))
        for file in sorted(_folder().iterdir(), key=os.path.getmtime)[:-_MOST_FILES]:
            file.unlink()

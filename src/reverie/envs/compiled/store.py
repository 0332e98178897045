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
from numba.misc.appdirs import AppDirs

from reverie.envs.checked import MAX_REWARD
from reverie.maths import jit

_HERE = Path(__file__).parent
_BESIDE_THE_CODE = _HERE / "__pycache__"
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
    files = [*sorted(_HERE.glob("*.py")), Path(jit.__file__)]
    return repr((versions, MAX_REWARD)).encode() + b"".join(file.read_bytes() for file in files)


def _folders() -> list[Path]:
    """In numba's own order. The user's cache is for an installation that is read-only."""
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    roots = [chosen] if chosen else [_BESIDE_THE_CODE, AppDirs("numba", appauthor=False).user_cache_dir]
    return [Path(root, "environments") for root in roots]


def _prefix(key: str) -> str:
    return hashlib.sha256(_toolchain() + key.encode()).hexdigest()[:24]


def load(key: str) -> Iterator[tuple[Any, Callable[[], Code]]]:
    """What has been saved under a key: each one's label, and a function that loads its code."""
    for file in (file for folder in _folders() for file in folder.glob(f"{_prefix(key)}-*.code")):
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
    for folder in _folders():
        draft = folder / f"{_prefix(key)}-{uuid.uuid4().hex[:12]}.draft"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(data).digest() + data)
            draft.replace(draft.with_suffix(".code"))
        except OSError:
            continue
        with contextlib.suppress(OSError):
            for file in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_FILES]:
                file.unlink()
        return

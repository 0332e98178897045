"""Writes that either happen whole or not at all, and the version that every stored file carries."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from reverie.core.errors import InputError, RunError

FORMAT_VERSION = 5
PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` within the block into a `RunError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. If the disk is full, free some space."
        ) from error


def write_atomically(path: Path, data: bytes | Iterable[bytes], *, make_folders: bool = True) -> None:
    """Writes a file so that, after a kill or a power cut, it holds its old contents or all of `data`.

    A run's own files are written without `make_folders`, which would bring back a folder that has been renamed.
    """
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        try:
            if make_folders:
                path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.writelines([data] if isinstance(data, bytes) else data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    # Makes the rename durable. Not every system can sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def require_suffix(path: Path, *suffixes: str) -> str:
    """Returns an output file's suffix, or refuses the path. Call it before the work that fills the file."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"Cannot write {path}: name a file that ends in {' or '.join(suffixes)}.")
    if (parent := next(folder for folder in path.absolute().parents if folder.exists())).is_file():
        raise InputError(f"Cannot write {path}: {parent} is a file. Choose another folder.")
    return path.suffix.lower()


def check_version(header: dict[str, Any], path: Path) -> None:
    """Refuses a stored file whose format is newer than this release reads."""
    version = header["format_version"]
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this reverie reads up to {FORMAT_VERSION}. Upgrade reverie."
        )

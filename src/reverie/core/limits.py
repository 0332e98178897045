"""Refuses, at the start, what could not fit in this machine's memory."""

import functools
from pathlib import Path

import psutil

from reverie.core.errors import InputError


@functools.cache
def machine_memory() -> int:
    """Bytes of RAM, or the container's limit where that is lower."""
    total: int = psutil.virtual_memory().total
    for limit_file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            total = min(total, int(Path(limit_file).read_text()))
        except (OSError, ValueError):
            continue
    return total


def require_memory(what: str, nbytes: int, fix: str) -> None:
    """Refuses `what` if it needs more bytes than the machine has. `fix` tells the user what to change."""
    available = machine_memory()
    if nbytes > available:
        raise InputError(
            f"{what} needs {nbytes / 1e9:,.1f} GB, but this machine has {available / 1e9:,.1f} GB of RAM. {fix}"
        )

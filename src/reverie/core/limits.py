"""Refuses, at the start, what could not fit in this machine's memory."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from reverie.core.errors import InputError

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


@functools.cache
def machine_memory() -> int:
    """Bytes of RAM, or the limit of the container or the Slurm job where that is lower."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_slurm_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Of this process's control group and of every one above it, in either version of cgroups."""
    groups = {PurePosixPath("/")}
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups |= {PurePosixPath(path), *PurePosixPath(path).parents}
    for group in groups:
        for pattern in ("{}/memory.max", "memory/{}/memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int((CGROUPS / pattern.format(group.relative_to("/"))).read_text())


def _slurm_limits() -> Iterator[int]:
    """A cluster without cgroups kills the job by these. They are in MiB, and 0 is the whole node."""
    per_node, per_cpu, cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (2**20 * limit for limit in (per_node, per_cpu * cpus) if limit)


def require_memory(what: str, nbytes: int, fix: str) -> None:
    """Refuses `what` if it needs more bytes than the machine has. `fix` tells the user what to change."""
    available = machine_memory()
    if nbytes > available:
        owner = "this machine has" if available == psutil.virtual_memory().total else "this job is limited to"
        raise InputError(f"{what} needs {nbytes / 1e9:,.1f} GB, but {owner} {available / 1e9:,.1f} GB of RAM. {fix}")

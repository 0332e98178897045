"""Adds an extra when it is first needed, in a virtual environment that `run.py` set up with the core alone."""

import contextlib
import functools
import importlib
import json
import subprocess
import sys
from pathlib import Path

RECORD = Path(sys.prefix, "reverie-setup.json")  # written by run.py: where it is, and which extras it has installed


@functools.cache
def add_extra(extra: str) -> None:
    """Does nothing if the extra is there, or if the environment is the user's own. A failure is left to the import."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        record = json.loads(RECORD.read_bytes())
        if {extra, "all"}.isdisjoint(record["extras"]):
            import filelock  # here, as every command and worker would otherwise wait for it

            with filelock.FileLock(RECORD.with_suffix(".lock")):  # ranks and workers may all ask at once
                subprocess.run([sys.executable, record["script"], "setup", extra], check=False)
            importlib.invalidate_caches()

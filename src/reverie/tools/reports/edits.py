"""Finds the runs that an edit to the user's code sets apart from others."""

import collections
from collections.abc import Sequence

from reverie.tools.reports.runs import RunSettings

UNKNOWN = "unknown"
_NAMES_OF_CODE = ("agent", "env", "eval_env", "wrappers", "train_wrappers", "encoder")


def versions(runs: Sequence[RunSettings]) -> dict[RunSettings, str]:
    """The hash of each run whose code differs from another's that has the same name, or was edited in mid-run.

    A run that has no hash is set apart only where those of its kind differ, since it could belong with either.
    """
    edited = set(_edited_files(runs))
    kinds = collections.defaultdict(list)
    for run in runs:
        kinds[str([run.config.get(name) or "" for name in _NAMES_OF_CODE])].append(run)
    found: dict[RunSettings, str] = {}
    for alike in kinds.values():
        records = [run.code for run in alike if run.code]
        if len({code.hash for code in records}) > 1 or any("+" in c.hash or edited & c.files.keys() for c in records):
            found |= {run: (run.code.hash or "none") if run.code else UNKNOWN for run in alike}
    return found


def edit_note(runs: Sequence[RunSettings]) -> str:
    """Says in what the runs' code differs. It is empty if that is the same."""
    apart = versions(runs)
    if not apart:
        return ""
    by_age = sorted(apart, key=lambda run: run.code.since if run.code else "")
    hashes = list(dict.fromkeys(apart[run] for run in by_age))
    files = ", ".join(_edited_files(runs)) or "Your code"
    note = f"{files} was edited, so these runs differ in their code. From the oldest, it is {', '.join(hashes)}."
    return note + " A + marks an edit at a resume." * any("+" in each for each in hashes)


def _edited_files(runs: Sequence[RunSettings]) -> list[str]:
    digests = collections.defaultdict(set)
    for path, digest in (pair for run in runs if run.code for pair in run.code.files.items()):
        digests[path].add(digest)
    return sorted(path for path in digests if len(digests[path]) > 1)

"""The hash of the user's files that `run.json` keeps, and the edits that it shows."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reverie.core.readings import Digests
from reverie.core.user_files import digest_of

_HASH_LETTERS = 8


@dataclass(frozen=True)
class CodeRecord:
    """The user's code that a run has trained with."""

    hash: str  # empty if there is none. Each edit at a resume adds one, as in 1a2b3c4d+5e6f7a8b
    files: Digests  # as at the last start or resume
    since: str  # when the run began to train with them

    @classmethod
    def of(cls, files: Digests) -> "CodeRecord":
        """For a new run. The hash depends on the files' texts, and not on where they are."""
        joined = digest_of(" ".join(sorted(files.values())))[:_HASH_LETTERS] if files else ""
        return cls(joined, files, datetime.datetime.now(datetime.UTC).isoformat())

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> "CodeRecord | None":
        """From what `run.json` holds. A run of an older release has none."""
        match record.get("code"):
            case {"hash": str(joined), "files": dict(files), "since": str(since)}:
                return cls(joined, {path: str(digest) for path, digest in files.items()}, since)
        return None

    def edited(self, files: Digests) -> list[str]:
        """Those of `files` with a text that the run has not trained with. One that has only moved is not among them."""
        return [path for path, digest in files.items() if digest not in self.files.values()]

    def continued(self, files: Digests) -> "CodeRecord":
        """For the run going on with edited `files`."""
        new = self.of(files)
        return CodeRecord(f"{self.hash or 'none'}+{new.hash}", files, new.since)

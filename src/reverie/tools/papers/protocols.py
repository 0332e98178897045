"""Finds and reads the protocols."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reverie.core.errors import InputError, suggest
from reverie.storage.config_file import read_config_file
from reverie.tools.reports.references import is_named

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Paper:
    """A protocol: a sweep file with a `description` and a `score`."""

    name: str
    description: str
    score: str  # the kind of a report's score that the published ones are
    sweep: dict[str, Any]

    @classmethod
    def named(cls, name: str) -> "Paper":
        """The protocol of that name, in any case and with either dashes or underscores."""
        key = str(name).lower().replace("_", "-")
        if key not in paper_names():
            raise InputError(f"Unknown paper '{name}'.{suggest(key, paper_names())} See: reverie reproduce --help")
        sweep = read_config_file(_FOLDER / f"{key}.toml")
        return cls(key, sweep.pop("description"), sweep.pop("score"), sweep)

    @property
    def published(self) -> Path:
        """The file of its published scores."""
        return _FOLDER / f"{self.name}.csv"

    def tasks(self, names: Sequence[str]) -> list[str]:
        """The ids of those of its tasks that are named, or of all."""
        known = self.sweep["grid"]["env"]
        for name in names:
            if not any(is_named(env, name) for env in known):
                raise InputError(f"{self.name} has no task '{name}'. Choose from: {', '.join(known)}.")
        return [env for env in known if not names or any(is_named(env, name) for name in names)]


def paper_names() -> list[str]:
    """Every protocol's name."""
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))

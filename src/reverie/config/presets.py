"""Presets: named sets of settings, each of which suits one kind of environment."""

import fnmatch
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preset:
    """One table of an agent's presets.toml."""

    name: str
    description: str
    values: dict[str, Any]
    chosen_for: list[dict[str, str]]  # it is the default where all traits of one entry hold
    extends_default: bool  # it goes on top of the environment's default preset

    def values_for(self, env_name: str) -> dict[str, Any]:
        """With the entries of its `by_env` table whose patterns match that id, in their order."""
        values = dict(self.values)
        for patterns, changes in values.pop("by_env", {}).items():
            if any(fnmatch.fnmatchcase(env_name.rpartition(":")[2], pattern) for pattern in patterns.split()):
                values = _overlaid(values, changes)
        return values


def _overlaid(lower: Any, upper: Any) -> Any:
    if not (isinstance(lower, dict) and isinstance(upper, dict)):
        return upper
    return lower | {key: _overlaid(lower.get(key), value) for key, value in upper.items()}


def read_presets(text: str) -> dict[str, Preset]:
    """Those of a TOML text by name, each with the values that it inherits filled in."""
    presets: dict[str, Preset] = {}
    for name, table in tomllib.loads(text).items():
        description = table.pop("description")
        chosen_for = table.pop("chosen_for", [])
        parent = table.pop("extends", None)
        base = {} if parent in (None, "auto") else presets[parent].values
        presets[name] = Preset(name, description, base | table, chosen_for, parent == "auto")
    return presets


def chosen_for(presets: Iterable[Preset], traits: dict[str, str]) -> Preset:
    """The first that is meant for these traits."""
    return next(each for each in presets if any(wanted.items() <= traits.items() for wanted in each.chosen_for))

"""Turns what a user wrote, as an agent's defaults, a config file or flags, into layers of settings."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from reverie.agents.registry import AgentKind
from reverie.config.conditions import facts_of
from reverie.config.fields import Field, coerce
from reverie.config.layers import Layer, Level, Settings
from reverie.core.errors import InputError, suggest
from reverie.data.read import InMemory, locate, split_sources
from reverie.storage.config import all_fields
from reverie.storage.config_file import with_plain_keys
from reverie.storage.config_migrations import is_stored, migrated_config
from reverie.storage.sources import with_code_named

NAMES = ("agent", "env", "preset", "out")  # beside the settings


def asked_for(
    kind: AgentKind, command: str, given: Mapping[str, Any], from_file: Mapping[str, Any], path: Path | None = None
) -> tuple[Settings, InMemory]:
    """The settings so far, and any episodes that were given as demonstrations. `path` is that of the config file."""
    fields = all_fields(kind)
    given = with_plain_keys(given)
    episodes: InMemory = ()
    if "demos" in given:
        given["demos"], episodes = split_sources(given["demos"])
    level = Level.STORED if is_stored(from_file) else Level.FILE
    filled_in = {Level.STORED: frozenset(fields.keys() - from_file.keys())}
    if level is Level.STORED:
        # No preset fills its gaps: it leaves out what was None, and whatever a user's agent has gained since.
        defaults = {name: field.default for name, field in fields.items()}
        from_file = defaults | migrated_config(from_file, kind.base.name, path or Path("The config"))
    written = {
        Level.GIVEN: ("", given),
        level: (f" in {path}" if path else "", from_file),
        Level.AGENT: (f" in the defaults of {kind.label}", kind.own_defaults()),
    }
    layers: list[Layer] = []
    for level, (origin, values) in written.items():
        # What is overridden may name files that are gone.
        in_force = {name: value for name, value in values.items() if not any(name in each.values for each in layers)}
        values = checked(kind, fields, {**values, **with_code_named(in_force)}, origin)
        if "demos" in in_force:
            values["demos"] = tuple(locate(name, episodes) for name in values["demos"])
        values |= {name: _storable(name, values[name]) for name in values.keys() & {"env_args", "eval_env_args"}}
        layers.append(Layer(level, origin, values, filled_in=filled_in.get(level, frozenset())))
    return Settings(fields, facts_of(command, kind.config_class), layers), episodes


def checked(kind: AgentKind, fields: Mapping[str, Field], values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """The values as their fields' types. An error names their origin."""
    for name in (name for name in values if name not in fields and name not in NAMES):
        raise InputError(
            f"Unknown setting '{name}'{origin}.{suggest(name, [*fields, *NAMES])} See: reverie train {kind.name} --help"
        )
    return coerced(fields, values, origin)


def coerced(fields: Mapping[str, Field], values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Likewise, but it passes over names that are no field's."""
    try:
        return {name: coerce(fields[name], value) if name in fields else value for name, value in values.items()}
    except InputError as error:
        raise InputError(f"{error} It is set{origin}." if origin else str(error)) from None


def _storable(setting: str, env_args: dict[str, Any]) -> dict[str, Any]:
    """The arguments as a resumed run will read them back, so that both make the same environment."""
    stored: dict[str, Any] = {}
    for name, value in env_args.items():
        plain = value.item() if isinstance(value, np.generic) else value
        try:
            text = tomli_w.dumps({name: os.fspath(plain) if isinstance(plain, os.PathLike) else plain})
        except TypeError:
            raise InputError(
                f"{setting}: {name}={value!r} cannot be stored in config.toml. Use text, numbers, true or "
                "false, lists and tables, or set it inside a function that makes the environment."
            ) from None
        stored |= tomllib.loads(text)
    return stored

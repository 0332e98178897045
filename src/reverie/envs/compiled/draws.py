"""Tells what a constructor drew at random, which a resume brings back, from what the user has since corrected."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reverie.envs.checked import CheckedEnv
from reverie.envs.compiled.reads import digest
from reverie.envs.snapshot import layers_of
from reverie.envs.source import EnvSource

_COMPARED_COPIES = 12  # so that the toss of a coin is hardly ever taken for a correction


def digests_of(env: Any, names: Iterable[str]) -> dict[str, str]:
    """Of those of these attributes that it has itself. An object's covers its fields."""
    values = {name: vars(env)[name] for name in names if name in vars(env)}
    return {name: digest((value, getattr(value, "__dict__", None))) for name, value in values.items()}


def drawn_names(source: EnvSource, envs: Sequence[Any], saved: Mapping[str, str]) -> set[str]:
    """The attributes that the constructor now gives other values than the `saved` digests, and others to each copy."""
    copies = [digests_of(env, saved) for env in envs[:_COMPARED_COPIES]]
    while True:
        different = {name for each in copies for name in each if each[name] != saved[name]}
        drawn = {name for name in different if len({each.get(name) for each in copies}) > 1}
        if (copies and drawn == different) or len(copies) == _COMPARED_COPIES:
            return drawn
        with contextlib.closing(CheckedEnv(source)) as spare:
            copies.append(digests_of(layers_of(spare.env)[-1], saved))

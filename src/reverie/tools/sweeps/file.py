"""Reads a sweep file, and turns it into named plans. Every mistake in it is found here, before any run."""

import dataclasses
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reverie.agents.registry import find_agent
from reverie.config.fields import Field, Rule, coerce, fields_of
from reverie.config.layers import Unused
from reverie.core.errors import InputError
from reverie.core.user_code import UNNAMED
from reverie.envs.source import EnvSource, name_of
from reverie.envs.spaces import EnvInfo
from reverie.storage.config import RunConfig
from reverie.storage.config_file import read_config_file, with_plain_keys
from reverie.storage.plan import Plan, describe_source, plan_new_run

MAX_RUNS = 5000
_LONGEST_NAME = 120
_TABLES = ("grid", "variants", "search", "slurm")


@dataclass(frozen=True)
class Sweep:
    """The contents of a sweep file: the shared settings, and the tables that vary them."""

    name: str  # for messages: the file's path, if there is one
    out: Path
    shared: dict[str, Any]
    grid: dict[str, list[Any]]
    variants: dict[str, dict[str, Any]]
    search: dict[str, Any]
    slurm: dict[str, Any]
    ignore_edits: bool  # its runs may differ in the user's code
    _uses: dict[tuple[str, str], set[Unused | None]] = dataclasses.field(default_factory=dict)  # by variant and key
    _infos: dict[str, EnvInfo] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, out: Path | None = None) -> "Sweep":
        """Reads a sweep file and checks its tables. `out` stands in for the file's."""
        return cls.of({"out": f"runs/{path.stem}"} | read_config_file(path), str(path), out)

    @classmethod
    def of(cls, settings: Mapping[str, Any], origin: str, out: Path | None = None) -> "Sweep":
        """From what a sweep file holds. `origin` names it in messages."""
        shared = with_plain_keys(_as_in_a_file(settings), f" in {origin}")
        grid, variants, search, slurm = (
            _table(shared.pop(name, {}), name, origin, plain=name != "variants") for name in _TABLES
        )
        if not (grid or variants or search):
            raise InputError(
                f"There is nothing to vary in {origin}. Add a [grid] table with a line such as seed = [1, 2, 3]."
            )
        for key, values in grid.items():
            if not (isinstance(values, list) and values):
                raise InputError(f"{key} in the [grid] of {origin} must be a list of values, such as {key} = [1, 2].")
        variants = {name: _table(table, f"variants.{name}", origin) for name, table in variants.items()}
        for key in {*grid, *search, *itertools.chain(*variants.values())}:
            uses = (key in grid) + (key in search) + any(key in table for table in variants.values())
            if key == "out" or uses > 1:
                why = (
                    "cannot vary: each run gets a folder below it"
                    if key == "out"
                    else "is varied in two tables. Remove one"
                )
                raise InputError(f"{key} in {origin} {why}.")
        named = shared.pop("out", "runs/sweep")
        if not isinstance(named, str):
            raise InputError(f"out in {origin} must be the path of a folder, got {named!r}.")
        ignore_edits = coerce(Field("ignore_edits", bool, False, Rule("")), shared.pop("ignore_edits", False))
        sweep = cls(origin, (out or Path(named)).expanduser(), shared, grid, variants, search, slurm, ignore_edits)
        sweep.require_at_most(1)
        return sweep

    def fields(self) -> dict[str, Field]:
        """The settings of a run, and of every agent that the file names."""
        names = [self.shared.get("agent"), *(table.get("agent") for table in self.variants.values())]
        for table in (self.grid, self.search):
            if isinstance(table.get("agent"), list):
                names += table["agent"]
        fields: dict[str, Field] = {}
        for name in filter(None, names):
            fields |= fields_of(find_agent(str(name)).config_class)
        return fields | fields_of(RunConfig)

    def require_at_most(self, trials: int) -> None:
        """Refuses a sweep that would have more than `MAX_RUNS` runs with this many trials."""
        count = trials * max(len(self.variants), 1) * math.prod(map(len, self.grid.values()))
        if count > MAX_RUNS:
            raise InputError(
                f"There are {count:,} runs in {self.name}; the limit is {MAX_RUNS:,}. Split it, or search."
            )

    def plans(self, prefix: str = "", chosen: dict[str, Any] | None = None) -> dict[str, Plan]:
        """Each run's plan, by folder name. A setting that only some agents have is left out for the others."""
        cells = [
            (variant, dict(zip(self.grid, values, strict=True)))
            for variant in self.variants or [""]
            for values in itertools.product(*self.grid.values())
        ]
        shared = _layered({"threads": 1}, self.shared)
        varied = [_layered(chosen or {}, self.variants.get(variant, {}), cell) for variant, cell in cells]
        plans = {}
        label = ""
        try:
            if isinstance(shared.get("agent"), list):
                raise InputError("agent is a list. To compare several, put that line under [grid].")
            own = {name: _fields_of_agent(name) for name in {str((shared | each).get("agent", "")) for each in varied}}
            known = set().union(*own.values())
            for (variant, cell), changes in zip(cells, varied, strict=True):
                values = shared | changes
                foreign = known - own[str(values["agent"])]
                parts = [
                    prefix,
                    variant,
                    *(f"{key}={_shown(value)}" for key, value in cell.items() if key not in foreign),
                ]
                label = ",".join(filter(None, parts))
                if "env" not in values:
                    raise InputError('It names no env. Add a line such as env = "CartPole-v1".')
                config, given = ({key: each[key] for key in each if key not in foreign} for each in (shared, changes))
                plan, _, _ = plan_new_run(
                    str(values["agent"]), values["env"], config, given, self._cached_info, is_one_of_many=True
                )
                plans[_folder_name(label)] = plan
                for key in (*config, *given):
                    table = variant if key in self.variants.get(variant, {}) else ""
                    self._uses.setdefault((table, key), set()).add(plan.unused.get(key))
        except InputError as error:
            raise InputError(f"In {self.name}{f', run {label}' if label else ''}: {error}") from None
        if not self.search:
            self.require_all_used()
        return _without_repeats(plans)

    def require_all_used(self) -> None:
        """Refuses a setting that has no effect on any of the runs that were planned with it."""
        for (variant, _), uses in self._uses.items():
            for message in sorted(each.message for each in uses if each and each.is_refused and None not in uses):
                raise InputError(f"In {self.name}{f', variant {variant}' if variant else ''}: {message}")

    def _cached_info(self, source: EnvSource) -> EnvInfo:
        key = f"{source.name}{source.args}{source.wrappers}{source.action_mask}"
        if key not in self._infos:
            self._infos[key] = describe_source(source)
        return self._infos[key]


def _as_in_a_file(value: Any, key: str = "") -> Any:
    """Python's values as TOML would hold them. Code becomes the name by which each run's process finds it."""
    if isinstance(value, Mapping):
        return {str(name): _as_in_a_file(item, str(name)) for name, item in value.items()}
    if isinstance(value, range) and len(value) > MAX_RUNS:
        raise InputError(f"{key} has {len(value):,} values; the limit is {MAX_RUNS:,} runs. Split it, or search.")
    if isinstance(value, list | tuple | range):
        return [_as_in_a_file(item, key) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not (callable(value) or hasattr(value, "step")):
        return value
    name = find_agent(value).name if key == "agent" else name_of(value)
    if name.startswith(UNNAMED):
        raise InputError(
            f"Each run of a sweep has a process of its own, which could not import this {key}. Define it at the top "
            "level of a .py file, and give its class or function, or its name as file.py:Name."
        )
    return name


def _table(value: Any, name: str, origin: str, *, plain: bool = True) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} in {origin} must be a table: write [{name}] on a line of its own, then its keys.")
    if not plain:
        return value
    table = with_plain_keys(value, f" in [{name}] of {origin}")
    if name in ("grid", "search") and isinstance(table.get("env_args"), dict):  # env_args.size = [4, 8]
        table |= {f"env_args.{key}": values for key, values in table.pop("env_args").items()}
    return table


def _layered(*layers: dict[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in itertools.chain(*(layer.items() for layer in layers)):
        if key.startswith("env_args."):
            value = {key.partition(".")[2]: value}
            key = "env_args"
        is_joined = key == "env_args" and isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if is_joined else value
    return merged


def _fields_of_agent(name: str) -> set[str]:
    if not name:
        raise InputError('It names no agent. Add a line such as agent = "ppo".')
    return {*fields_of(find_agent(name).config_class), *fields_of(RunConfig)}


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return "x".join(map(_shown, value))
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _folder_name(label: str) -> str:
    """The label itself where every system can take it as a name; otherwise with a hash, so that no two collide."""
    name = re.sub(r"[^A-Za-z0-9_=,.+-]+", "-", label).strip(".-")[:_LONGEST_NAME] or "run"
    return name if name == label or not label else f"{name}-{hashlib.sha256(label.encode()).hexdigest()[:6]}"


def _without_repeats(plans: dict[str, Plan]) -> dict[str, Plan]:
    """A run counted twice would pass for two independent seeds."""
    first_names = {repr(plan.to_dict() | dict.fromkeys(plan.unused)): name for name, plan in reversed(plans.items())}
    kept = set(first_names.values())
    return {name: plan for name, plan in plans.items() if name in kept}

"""Resolves defaults, a preset, the user's file and flags, in that order, into one plan for a run."""

import contextlib
import dataclasses
import functools
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from reverie.agents.policy import PolicyModule
from reverie.agents.registry import AgentKind, AgentLike, find_agent, find_stored_agent
from reverie.core.actions import ActionLayout
from reverie.core.config import Config, Field, coerce, fields_of
from reverie.core.errors import InputError, suggest
from reverie.core.observations import ObservationLayout
from reverie.data.read import locate
from reverie.envs.first import FirstEnv
from reverie.envs.source import NO_ENV, EnvLike, EnvSource, find_env
from reverie.envs.spaces import EnvInfo
from reverie.runs.config import RunConfig, agent_fields
from reverie.runs.config_file import read_config_file, with_plain_keys
from reverie.runs.policy_file import POLICY_NAME, load_policy

CONFIG_NAME = "config.toml"
_NAMES = ("agent", "env", "preset", "out")
_LEARNER_FIELDS = {
    *("preset", "steps", "seed", "demos", "init_from"),
    *("device", "threads", "compiled", "torch_compile", "precision"),
}


@dataclass(frozen=True)
class Plan:
    """Every setting of a run, resolved. It is what `config.toml` stores."""

    kind: AgentKind
    env_name: str
    preset: str
    run: RunConfig
    agent: Config

    def with_run(self, **changes: Any) -> "Plan":
        """A copy with some of the run's settings changed."""
        return dataclasses.replace(self, run=dataclasses.replace(self.run, **changes))

    def to_dict(self) -> dict[str, Any]:
        """All the settings in one flat dict."""
        names = {"agent": self.kind.name, "env": self.env_name, "preset": self.preset}
        return names | self.run.to_dict() | self.agent.to_dict()

    def to_toml(self) -> str:
        """The text of `config.toml`."""
        return tomli_w.dumps(self.to_dict())


@dataclass(frozen=True)
class Outline:
    """The part of a stored plan that is the same for every agent."""

    agent_name: str
    env_name: str
    run: RunConfig


def plan_new_run(
    agent: AgentLike | None,
    env: EnvLike | None,
    config_file: Path | None,
    given: Mapping[str, Any],
    traits_of: Callable[[EnvSource], dict[str, str]] | None = None,
    first_env: FirstEnv | None = None,
) -> tuple[Plan, EnvSource, str | None]:
    """Resolves a new run's settings. Returns the plan, its environment, and the `out` that was asked for."""
    from_file = read_config_file(config_file) if config_file else {}
    where = f" in {config_file}"
    agent = agent or from_file.get("agent")
    env = from_file.get("env") if env is None else env
    if agent is None or env is None:
        raise InputError("Name an agent and an environment, as in: reverie train ppo CartPole-v1")
    kind = find_agent(agent)
    user = _merged(_checked(kind, from_file, where), _checked(kind, with_plain_keys(given), ""))
    source = find_env(env, _storable(user.get("env_args", {})))
    traits_of = traits_of or functools.partial(env_traits, first_env=first_env, in_worker=bool(user.get("workers")))
    preset, from_preset = _beneath_the_user(kind, user, lambda: traits_of(source))
    family_args = from_preset.pop("family_env_args", {})
    from_preset["env_args"] = family_args.get(source.family.name, {}) if source.family else {}
    plan = _assemble(kind, source.name, preset, _merged(from_preset, user | {"env_args": source.args}))
    out = user.get("out")
    if not isinstance(out, str | os.PathLike | None):
        raise InputError(f"out must be the path of a folder, got {out!r}.")
    return plan, dataclasses.replace(source, args=plan.run.env_args), None if out is None else os.fspath(out)


def plan_learner(agent: AgentLike, info: EnvInfo, given: Mapping[str, Any]) -> Plan:
    """Resolves the settings of a step-by-step learner, which has spaces but no environment."""
    kind = find_agent(agent)
    user = _checked(kind, with_plain_keys(given), "")
    for name in user.keys() - fields_of(kind.config_class).keys() - _LEARNER_FIELDS:
        if (name, user[name]) not in (("num_envs", 1), ("eval_every", 0)):
            raise InputError(f"{name} is for train; a step-by-step learner leaves the loop to you. Leave it out.")
    preset, from_preset = _beneath_the_user(kind, user, lambda: _traits(info, ""))
    return _assemble(kind, NO_ENV, preset, from_preset | user | {"num_envs": 1})


def _beneath_the_user(
    kind: AgentKind, user: dict[str, Any], traits: Callable[[], dict[str, str]]
) -> tuple[str, dict[str, Any]]:
    """The preset's name, and its values with the network of any run to start from. Makes `user`'s paths absolute."""
    if user.get("demos"):
        user["demos"] = str(locate(user["demos"]))
    preset = kind.preset(str(user["preset"])) if "preset" in user else None
    values = dict(preset.values) if preset else {}
    if preset is None or preset.extends_default:
        default = kind.default_preset(traits() | {"demos": "yes" if user.get("demos") else "no"})
        preset = preset or default
        values = default.values | values
    if user.get("init_from"):
        path = Path(user["init_from"]).expanduser().resolve()
        user["init_from"] = str(path / POLICY_NAME if path.is_dir() else path)
        values |= _network_of(path, kind, user)
    return preset.name, values


def _network_of(source: Path, kind: AgentKind, user: dict[str, Any]) -> dict[str, Any]:
    """The settings that shape the network of the run folder or policy file to start from."""
    path = Path(user["init_from"])
    if not path.is_file():
        raise InputError(f"init_from: there is no policy at {path}. Give a run folder or a policy file.")
    config = (load_policy_of_run(source, path) if source.is_dir() else load_policy(path)).config
    if not (config.network_fields and isinstance(config, kind.base.config_class)):
        raise InputError(f"Only ppo can start from another run's policy, and only from ppo's, so not from {path}.")
    network = {name: getattr(config, name) for name in config.network_fields if name in fields_of(kind.config_class)}
    for name, value in network.items():
        if user.get(name, value) != value:
            raise InputError(f"{name} is {user[name]}, but the policy in {path} has {value}. Leave it out.")
    return network


def read_plan(path: Path) -> Plan:
    """The plan in a run's own `config.toml`. A field that it lacks is newer than the run, and keeps its default."""
    values = _read_stored(path)
    kind = find_stored_agent(values["agent"], values.keys() - fields_of(RunConfig).keys() - set(_NAMES))
    return _assemble(kind, values["env"], str(values.get("preset", "")), _checked(kind, values, f" in {path}"))


def read_outline(path: Path) -> Outline:
    """What a run's `config.toml` says apart from the agent's settings. It needs none of the agent's code."""
    values = _read_stored(path)
    settings = {
        name: _coerced(field, values[name], f" in {path}")
        for name, field in fields_of(RunConfig).items()
        if name in values
    }
    return Outline(values["agent"], values["env"], RunConfig(**settings))


def load_policy_of_run(folder: Path, file: Path) -> PolicyModule:
    """One of a run folder's policies. If that needs a subclass, it imports the one that the folder's config names."""
    agent = ""
    with contextlib.suppress(InputError):  # most policies load without a config
        agent = _read_stored(folder / CONFIG_NAME)["agent"]
    return load_policy(file, agent)


def _read_stored(path: Path) -> dict[str, Any]:
    values = read_config_file(path)
    if not all(isinstance(values.get(name), str) for name in ("agent", "env")):
        raise InputError(f"{path} does not name an agent and an env. Restore it from a copy of the run.")
    return values


def _checked(kind: AgentKind, values: Mapping[str, Any], where: str) -> dict[str, Any]:
    fields = fields_of(RunConfig) | agent_fields(kind)
    checked = {}
    for name, value in values.items():
        if name not in fields and name not in _NAMES:
            raise InputError(
                f"Unknown setting '{name}'{where}.{suggest(name, [*fields, *_NAMES])} "
                f"See: reverie train {kind.name} --help"
            )
        checked[name] = _coerced(fields[name], value, where) if name in fields else value
    return checked


def _coerced(field: Field, value: Any, where: str) -> Any:
    try:
        return coerce(field, value)
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}{where}." if where else str(error)) from None


def _merged(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    return lower | upper | {"env_args": lower.get("env_args", {}) | upper.get("env_args", {})}


def _assemble(kind: AgentKind, env_name: str, preset: str, values: dict[str, Any]) -> Plan:
    def build(config_class: Any) -> Any:
        return config_class(**{name: values[name] for name in fields_of(config_class) if name in values})

    return Plan(kind, env_name, preset, build(RunConfig), build(kind.config_class))


def _storable(env_args: dict[str, Any]) -> dict[str, Any]:
    """The arguments as a resumed run will read them back, so that both make the same environment."""
    stored: dict[str, Any] = {}
    for name, value in env_args.items():
        plain = value.item() if isinstance(value, np.generic) else value
        try:
            text = tomli_w.dumps({name: os.fspath(plain) if isinstance(plain, os.PathLike) else plain})
        except TypeError:
            raise InputError(
                f"env_args: {name}={value!r} cannot be stored in config.toml. Use text, numbers, true or "
                "false, lists and tables, or set it inside a function that makes the environment."
            ) from None
        stored |= tomllib.loads(text)
    return stored


def env_traits(source: EnvSource, first_env: FirstEnv | None = None, in_worker: bool = False) -> dict[str, str]:
    """The environment's family and kinds of observation and action, which decide the default preset.

    The environment that is made to find them is left with `first_env`, or without one is closed.
    """
    with contextlib.closing(FirstEnv()) as passing:
        info = (first_env or passing).describe(source, in_worker)
    return _traits(info, source.family.name if source.family else "")


def _traits(info: EnvInfo, family: str) -> dict[str, str]:
    return {
        "family": family,
        "observations": "image" if ObservationLayout(info.observation_space).images else "vector",
        "actions": "continuous" if ActionLayout(info.action_space).continuous_size else "discrete",
    }

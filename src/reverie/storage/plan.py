"""Resolves defaults, a preset, the user's file and flags, in that order, into one plan for a run."""

import contextlib
import dataclasses
import functools
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from reverie.agents.policy import PolicyModule
from reverie.agents.registry import AgentKind, AgentLike, find_agent, find_stored_agent
from reverie.config.fields import Config, Field, coerce, fields_of
from reverie.core.errors import InputError, suggest
from reverie.data.read import InMemory, locate, split_sources
from reverie.envs.first import FirstEnv
from reverie.envs.source import NO_ENV, EnvLike, EnvSource, find_env
from reverie.envs.spaces import EnvInfo
from reverie.storage.config import HEAD_START_FIELDS, RunConfig, agent_fields
from reverie.storage.config_file import read_config_file, with_plain_keys
from reverie.storage.hardware import settings_of_one_machine
from reverie.storage.inheritance import shared_settings
from reverie.storage.policy_file import POLICY_NAME, load_policy
from reverie.storage.sources import training_source, with_code_named

CONFIG_NAME = "config.toml"
_NAMES = ("agent", "env", "preset", "out")
_ARGUMENTS = ("env_args", "eval_env_args")
# A file with all of these is one that a run has stored, in any release.
_IN_EVERY_STORED = {"agent", "env", "preset", "restore_env", "rank_timeout", "life_loss_ends_episode", "wandb"}
_LARGE_BATCH = 256
_LEARNER_FIELDS = {
    *("steps", "seed", "action_mask", *HEAD_START_FIELDS),
    *("device", "threads", "compiled", "torch_compile", "precision", "real_time"),
}


@dataclass(frozen=True)
class Plan:
    """Every setting of a run, resolved. It is what `config.toml` stores."""

    kind: AgentKind
    env_name: str
    preset: str
    run: RunConfig
    agent: Config
    episodes: InMemory = dataclasses.field(default=(), compare=False, repr=False)  # demos that no file holds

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
    describe: Callable[[EnvSource], EnvInfo] | None = None,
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
    given, episodes = _without_episodes(with_plain_keys(given))
    user = _merged(_checked(kind, from_file, where), _checked(kind, with_code_named(given), ""))
    user |= _located_demos(user, episodes)
    user = with_code_named(user) | {name: _storable(name, user[name]) for name in _ARGUMENTS}
    source = training_source(env, _built(RunConfig, user))
    if source.is_object and user.get("workers"):
        raise InputError("An environment object stays in this process. Leave out workers, or give a function.")
    describe = describe or functools.partial(describe_source, first_env=first_env, in_worker=bool(user.get("workers")))
    info = functools.cache(lambda: describe(source))
    # A family's environments are single ones, so with a preset named, none needs to be made yet.
    count = 0 if source.family else info().count or int(source.is_object)
    if not source.family or _built(RunConfig, user).controls_one_machine or user.get("max_faults"):
        user |= settings_of_one_machine(user, user, info())
        count = count or int(_built(RunConfig, user).controls_one_machine)
    is_repeat = from_file.keys() >= _IN_EVERY_STORED and from_file["env"] == source.name and "preset" not in given
    preset, from_preset = _beneath_the_user(kind, source.name, user, info, count, is_repeat=is_repeat)
    family_args = from_preset.pop("family_env_args", {})
    for name, each in {
        "env_args": source,
        "eval_env_args": user.get("eval_env") and find_env(user["eval_env"]),
    }.items():
        from_preset[name] = family_args.get(each.family.name, {}) if each and each.family else {}
    if count:
        from_preset |= _own_settings(source, info(), count, user)
    plan = dataclasses.replace(_assemble(kind, source.name, preset, _merged(from_preset, user)), episodes=episodes)
    out = user.get("out")
    if not isinstance(out, str | os.PathLike | None):
        raise InputError(f"out must be the path of a folder, got {out!r}.")
    return plan, dataclasses.replace(source, args=plan.run.env_args), None if out is None else os.fspath(out)


def _own_settings(source: EnvSource, info: EnvInfo, count: int, user: dict[str, Any]) -> dict[str, Any]:
    """What an object or a batch settles by itself."""
    if user.get("num_envs", count) != count:
        fix = "size the batch where it is made, as by --env-arg" if info.count else "give a function that makes one"
        raise InputError(f"num_envs is {user['num_envs']}, but the environment has {count}. Leave that out, or {fix}.")
    # An object cannot be made again, and a simulator of tensors often cannot be made twice in a process.
    is_alone = (source.is_object or info.device) and not (user.get("eval_env") or user["eval_env_args"])
    return {"num_envs": count} | ({"eval_every": 0} if is_alone else {})


def plan_learner(agent: AgentLike, info: EnvInfo, given: Mapping[str, Any]) -> Plan:
    """Resolves the settings of a step-by-step learner, which has spaces but no environment."""
    kind = find_agent(agent)
    user, episodes = settings_without_env(kind, given, _LEARNER_FIELDS, "a step-by-step learner leaves the loop to you")
    return plan_without_env(kind, NO_ENV, info, user, episodes)


def settings_without_env(
    kind: AgentKind, given: Mapping[str, Any], run_fields: Collection[str], reason: str
) -> tuple[dict[str, Any], InMemory]:
    """The user's settings, checked, and any episodes among them. Of the run's, only `run_fields` may be given."""
    given, episodes = _without_episodes(with_plain_keys(given))
    user = _checked(kind, given, "")
    user |= _located_demos(user, episodes)
    for name in user.keys() - fields_of(kind.config_class).keys() - {"preset", *run_fields}:
        if (name, user[name]) not in (("num_envs", 1), ("eval_every", 0)):
            raise InputError(f"{name} is for train; {reason}. Leave it out.")
    return user | {"num_envs": 1}, episodes


def plan_without_env(kind: AgentKind, env_name: str, info: EnvInfo, user: dict[str, Any], episodes: InMemory) -> Plan:
    """From what `settings_without_env` gave, and the preset that fits the spaces."""
    preset, from_preset = _beneath_the_user(kind, env_name, user, lambda: info, 0)
    return dataclasses.replace(_assemble(kind, env_name, preset, from_preset | user), episodes=episodes)


def _without_episodes(given: dict[str, Any]) -> tuple[dict[str, Any], InMemory]:
    if "demos" not in given:
        return given, ()
    sources, episodes = split_sources(given["demos"])
    return given | {"demos": sources}, episodes


def _located_demos(user: dict[str, Any], episodes: InMemory) -> dict[str, Any]:
    if user.get("demos"):
        return {"demos": tuple(locate(name, episodes) for name in user["demos"])}
    if user.get("demo_keys") or user.get("demo_rewards", "stored") != "stored" or user.get("clip_demo_actions"):
        raise InputError(
            "clip_demo_actions, demo_keys and demo_rewards need demonstrations. Give them with --demos PATH."
        )
    return {}


def _beneath_the_user(
    kind: AgentKind,
    env_name: str,
    user: dict[str, Any],
    info: Callable[[], EnvInfo],
    count: int,
    *,
    is_repeat: bool = False,
) -> tuple[str, dict[str, Any]]:
    """The preset's name, and its values with the network of any run to start from. Makes its path absolute.

    The repeat of a stored run takes nothing from its preset, which may have gained settings since.
    """
    preset = kind.preset(str(user["preset"])) if "preset" in user else None
    values = preset.values_for(env_name) if preset else {}
    if preset is None or preset.extends_default:
        default = kind.default_preset(_traits(info(), user))
        preset = preset or default
        values = default.values_for(env_name) | values
        count = count or user.get("num_envs", 0)  # a preset that was named keeps its numbers
    network = {}
    if user.get("init_from"):
        path = Path(user["init_from"]).expanduser().resolve()
        user["init_from"] = str(path / POLICY_NAME if path.is_dir() else path)
        network = _network_of(path, kind, user)
    elif user.get("init_critic") is not None or user.get("init_optimiser"):
        raise InputError("init_critic and init_optimiser need a run to start from. Give it with --init-from RUN.")
    fitted = {} if is_repeat else kind.config_class.fitted(values | network, user, count)
    return preset.name, fitted | network


def _network_of(source: Path, kind: AgentKind, user: dict[str, Any]) -> dict[str, Any]:
    """The settings that shape the network of the run folder or policy file to start from."""
    path = Path(user["init_from"])
    if not path.is_file():
        raise InputError(f"init_from: there is no policy at {path}. Give a run folder or a policy file.")
    config = (load_policy_of_run(source, path) if source.is_dir() else load_policy(path)).config
    return shared_settings(config, path, kind, user)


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
    return lower | upper | {name: lower.get(name, {}) | upper.get(name, {}) for name in _ARGUMENTS}


def _assemble(kind: AgentKind, env_name: str, preset: str, values: dict[str, Any]) -> Plan:
    return Plan(kind, env_name, preset, _built(RunConfig, values), _built(kind.config_class, values))


def _built(config_class: Any, values: dict[str, Any]) -> Any:
    return config_class(**{name: values[name] for name in fields_of(config_class) if name in values})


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


def describe_source(source: EnvSource, first_env: FirstEnv | None = None, in_worker: bool = False) -> EnvInfo:
    """The environment that is made to find this out is left with `first_env`, or without one is closed."""
    with contextlib.closing(FirstEnv()) as passing:
        return (first_env or passing).describe(source, in_worker)


def _traits(info: EnvInfo, user: dict[str, Any]) -> dict[str, str]:
    """What a preset may be `chosen_for`."""
    observations, actions = info.layouts(user.get("action_mask", False))
    is_one_hot = not observations.images and all(part.one_hot_starts is not None for part in observations.vectors)
    is_grid = observations.images and all(part.is_grid for part in observations.images)
    return {
        "family": info.family,
        "observations": "image" if observations.images else "vector",
        "grid": "yes" if is_grid else "no",
        "one_hot": "yes" if is_one_hot else "no",
        "actions": "continuous" if actions.continuous_size else "discrete",
        "batch": "large" if info.count >= _LARGE_BATCH else "small",
        "demos": "yes" if user.get("demos") else "no",
        "recurrent": "no" if user.get("recurrent", "none") == "none" else "yes",
    }

"""Gathers the layers of a run's settings, and resolves them into one plan. `config.layers.Level` has their order."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from reverie.agents.policy import PolicyModule
from reverie.agents.registry import AgentKind, AgentLike, find_agent, find_stored_agent
from reverie.config.conditions import facts_of
from reverie.config.fields import Config, built
from reverie.config.layers import GIVEN_LEVELS, Layer, Level, Settings, Unused, after_changes, refuse_unused
from reverie.core.console import Console
from reverie.core.errors import InputError
from reverie.data.read import InMemory
from reverie.envs.first import FirstEnv
from reverie.envs.source import NO_ENV, OFFLINE, EnvLike, EnvSource
from reverie.envs.spaces import EnvInfo
from reverie.storage.config import RUN_FIELDS, RunConfig, all_fields
from reverie.storage.config_file import CONFIG_NAME, read_config_file
from reverie.storage.config_migrations import VERSION, migrated_config
from reverie.storage.files import FORMAT_VERSION
from reverie.storage.hardware import SWITCHES, machine_layer, ready_made_layer
from reverie.storage.inheritance import Parent
from reverie.storage.policy_file import load_policy
from reverie.storage.preset_choice import with_preset
from reverie.storage.sources import training_source
from reverie.storage.user_layers import NAMES, asked_for, checked, coerced


@dataclass(frozen=True)
class Plan:
    """Every setting of a run, resolved. It is what `config.toml` stores."""

    kind: AgentKind
    env_name: str
    preset: str
    run: RunConfig
    agent: Config
    episodes: InMemory = dataclasses.field(default=(), compare=False, repr=False)  # demos that no file holds
    unused: Mapping[str, Unused] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def with_run(self, **changes: Any) -> "Plan":
        """A copy with some of the run's settings changed."""
        return dataclasses.replace(self, run=dataclasses.replace(self.run, **changes))

    def resumed_with(self, changes: Mapping[str, Any]) -> "Plan":
        """Likewise, for changes that a user gives. One that would have no effect is refused."""
        facts = facts_of("offline" if self.env_name == OFFLINE else "train", self.kind.config_class)
        values = after_changes(RUN_FIELDS, facts, self.run, coerced(RUN_FIELDS, changes, ""))
        return self.with_run(**{**values, **changes})  # a table is replaced, not merged

    def to_dict(self) -> dict[str, Any]:
        """All the settings in one flat dict."""
        names = {"agent": self.kind.name, "env": self.env_name, "preset": self.preset}
        return names | self.run.to_dict() | self.agent.to_dict()

    def to_toml(self) -> str:
        """The text of `config.toml`."""
        return tomli_w.dumps({VERSION: FORMAT_VERSION} | self.to_dict())


@dataclass(frozen=True)
class Outline:
    """The part of a stored plan that is the same for every agent."""

    agent_name: str
    env_name: str
    run: RunConfig


def plan_new_run(
    agent: AgentLike | None,
    env: EnvLike | None,
    config: Path | Mapping[str, Any] | None,
    given: Mapping[str, Any],
    describe: Callable[[EnvSource], EnvInfo] | None = None,
    first_env: FirstEnv | None = None,
    *,
    is_one_of_many: bool = False,
) -> tuple[Plan, EnvSource, str | None]:
    """Resolves a new run's settings. Returns the plan, its environment, and the `out` that was asked for.

    If it `is_one_of_many`, another run may use a setting that it does not. Those are left in the plan's `unused`.
    """
    path, from_file = (config, read_config_file(config)) if isinstance(config, Path) else (None, config or {})
    agent = agent or from_file.get("agent")
    env = from_file.get("env") if env is None else env
    if agent is None or env is None:
        raise InputError("Name an agent and an environment, as in: reverie train ppo CartPole-v1")
    kind = find_agent(agent)
    asked, episodes = asked_for(kind, "train", given, from_file, path)
    out = asked.values.get("out")
    if not isinstance(out, str | os.PathLike | None):
        raise InputError(f"out must be the path of a folder, got {out!r}.")
    parent = Parent.of(kind, asked)
    source = training_source(env, built(RunConfig, asked.values))
    if source.is_object and asked["workers"]:
        raise InputError("An environment object stays in this process. Leave out workers, or give a function.")

    # Until the environment shows otherwise, the child of a hardware run is taken for one.
    settings = _with_parents_hardware(asked, parent, source)
    source = dataclasses.replace(source, is_hardware=settings["hardware"])
    refuse_unused(settings.unused(["eval_env_args"]))  # before the first connection
    in_worker = bool(settings["workers"]) and not settings["hardware"]
    describe = describe or functools.partial(describe_source, first_env=first_env, in_worker=in_worker)
    info = functools.cache(functools.partial(describe, source))
    if settings is not asked and not asked["hardware"] and (info().count or info().family or info().missing_adapter):
        settings = asked

    # A family's environments are single simulators, so with a preset named, none needs to be made yet.
    if not source.family or any(settings[name] for name in (*SWITCHES, "max_faults")):
        is_ready_made = source.is_object or info().count
        settings = settings.plus(*[ready_made_layer(settings, source, info())] * bool(is_ready_made))
        settings = settings.plus(machine_layer(settings.values, info()))
    preset, settings = with_preset(kind, settings, source, info, parent)
    if settings["env_args"] != source.args:  # the preset's may give it cameras
        source = dataclasses.replace(source, args=settings["env_args"])
        info = functools.cache(functools.partial(describe, source))
    plan = _resolved(kind, source.name, preset, settings, info, parent, episodes)
    if not is_one_of_many:
        refuse_unused(plan.unused)
        for message in filter(None, (each.message for each in plan.unused.values())):
            Console().warn(message)
    source = dataclasses.replace(source, is_hardware=source.is_hardware and plan.run.hardware)
    return plan, source, None if out is None else os.fspath(out)


def _with_parents_hardware(asked: Settings, parent: Parent | None, source: EnvSource) -> Settings:
    given = asked.only(GIVEN_LEVELS).values
    # The stored config of a child says by itself whether that was on hardware.
    if not (parent and "init_from" in given and given.get("hardware", not source.family)):
        return asked
    layer = parent.hardware_layer()
    return asked.plus(layer) if layer.values else asked


def plan_learner(agent: AgentLike, info: EnvInfo, given: Mapping[str, Any]) -> Plan:
    """Resolves the settings of a step-by-step learner, which has spaces but no environment."""
    kind = find_agent(agent)
    return plan_without_env(kind, NO_ENV, info, *asked_for(kind, "online", given, {}))


def plan_without_env(kind: AgentKind, env_name: str, info: EnvInfo, asked: Settings, episodes: InMemory) -> Plan:
    """From what the user has `asked_for`, and the preset that fits the spaces."""
    for name in asked.values.keys() & set(NAMES) - {"preset"}:
        raise InputError(f"{name} is for train. Leave it out.")
    parent = Parent.of(kind, asked)
    asked = asked.plus(Layer(Level.IMPLIED, " without an environment", {"num_envs": 1}))
    preset, settings = with_preset(kind, asked, EnvSource(env_name), lambda: info, parent)
    plan = _resolved(kind, env_name, preset, settings, lambda: info, parent, episodes)
    refuse_unused(plan.unused)
    return plan


def _resolved(
    kind: AgentKind,
    env_name: str,
    preset: str,
    settings: Settings,
    info: Callable[[], EnvInfo],
    parent: Parent | None,
    episodes: InMemory,
) -> Plan:
    """Adds the last layers, and checks them all against each other."""
    layouts = functools.cache(lambda: info().layouts(False))
    settings = settings.plus(
        *[parent.acting_layer(settings), parent.network_layer(settings)] if parent else (),
        has_vectors=lambda: bool(layouts()[0].vectors),
        has_images=lambda: bool(layouts()[0].images),
        has_grids=lambda: any(image.is_grid for image in layouts()[0].images),
        has_pictures=lambda: any(not image.is_grid for image in layouts()[0].images),
        continuous_actions=lambda: layouts()[1].continuous_size,
        is_continuous=lambda: bool(layouts()[1].continuous_size),
    ).adapted()
    settings.require_consistent()
    values = settings.values | {"init_from": str(parent.path) if parent else ""}
    run, agent = built(RunConfig, values), built(kind.config_class, values)
    return Plan(kind, env_name, preset, run, agent, episodes, settings.unused())


def describe_source(source: EnvSource, first_env: FirstEnv | None = None, in_worker: bool = False) -> EnvInfo:
    """The environment that is made to find this out is left with `first_env`, or without one is closed."""
    with contextlib.closing(FirstEnv()) as passing:
        return (first_env or passing).describe(source, in_worker)


def read_plan(path: Path) -> Plan:
    """The plan in a run's own `config.toml`."""
    stored = _read_stored(path)
    kind = find_stored_agent(stored["agent"], stored.keys() - {VERSION, *NAMES, *RUN_FIELDS})
    values = checked(kind, all_fields(kind), migrated_config(stored, kind.base.name, path), f" in {path}")
    preset = str(values.get("preset", ""))
    return Plan(kind, values["env"], preset, built(RunConfig, values), built(kind.config_class, values))


def read_outline(path: Path) -> Outline:
    """What a run's `config.toml` says apart from the agent's settings. It needs none of the agent's code."""
    values = coerced(RUN_FIELDS, migrated_config(_read_stored(path), "", path), f" in {path}")
    return Outline(values["agent"], values["env"], built(RunConfig, values))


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

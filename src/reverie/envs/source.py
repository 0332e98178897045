"""From what the user wrote (an id, `module:Id-v0`, `file.py:factory` or a function) to environments."""

import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from reverie.core.errors import InputError, ReverieError, describe, suggest
from reverie.core.user_code import UNNAMED, absolute_name, import_code, importable_name, no_such_function
from reverie.envs.families.known import Family, family_of, register_family_of
from reverie.envs.families.plain import make_plain
from reverie.envs.generators import CONSTRUCTION_SEED, seeded_globals

EnvLike = str | Callable[..., Any]

# Functions that no other process could import, such as lambdas, by the name that their runs store.
_unnamed_factories: dict[str, Callable[..., Any]] = {}
NO_ENV = "<online>"  # what a step-by-step learner's folder stores


@dataclass(frozen=True)
class EnvSource:
    """Makes one kind of environment, in this process or in a worker."""

    name: str  # what a run folder stores
    args: dict[str, Any] = field(default_factory=dict)
    spec: EnvSpec | None = None
    factory: Callable[..., Any] | None = None  # None where each process finds it again by name

    @property
    def family(self) -> Family | None:
        """The family that the environment belongs to, if it is a known one."""
        return family_of(self.spec) if self.spec else None

    def load(self) -> Any:
        """The function or class that makes the environment. Loading it imports its module."""
        if self.spec is None:
            return self.factory or _find(self.name)
        entry = self.spec.entry_point
        if not isinstance(entry, str):
            return entry
        if entry.partition(":")[0] in sys.modules:
            return load_env_creator(entry)
        with seeded_globals(CONSTRUCTION_SEED):  # a module may draw as it is imported
            return load_env_creator(entry)

    def make(self) -> Any:
        """Makes one environment, with its family's adapter. The global generators are seeded alike for every copy."""
        try:
            if family := self.family:
                family.load(self.name)
            factory = self.load()
            with seeded_globals(CONSTRUCTION_SEED):
                if self.spec is None:
                    env = factory(**self.args)
                elif family:
                    env = family.make(self.spec, self.args)
                else:
                    env = make_plain(self.spec, self.args)
        except ReverieError:
            raise
        except Exception as error:
            given = f" with the arguments {self.args}" if self.args else ""
            raise InputError(f"Could not make {self.name}{given}: {describe(error)}") from error
        if isinstance(env, gym.vector.VectorEnv) or not (hasattr(env, "step") and hasattr(env, "reset")):
            raise InputError(
                f"{self.name} returned a {type(env).__name__}. It must return one Gymnasium environment; "
                "num_envs sets how many run at once."
            )
        return env


def find_env(env: EnvLike, args: dict[str, Any] | None = None) -> EnvSource:
    """Resolves an id, a stored name or a function to a source of environments."""
    args = args or {}
    if callable(env):
        return EnvSource(_name_of(env), args, factory=env)
    if not isinstance(env, str):
        raise InputError(
            f"env must be an id such as 'CartPole-v1' or a function that makes an environment, "
            f"not a {type(env).__name__}: training and evaluation each need their own."
        )
    if env == NO_ENV:
        raise InputError(
            "This folder holds a step-by-step learner, which has no environment. To go on learning, use "
            "reverie.Learner.load; to evaluate it, name one with --env."
        )
    if env.startswith(UNNAMED):
        if env not in _unnamed_factories:
            raise InputError(
                "This run's environment came from a Python function that cannot be found by name. "
                "Give it again: env=your_function in Python, or --env file.py:function."
            )
        return EnvSource(env, args, factory=_unnamed_factories[env])
    env = absolute_name(env)
    found = _find(env)
    return EnvSource(env, args, spec=found if isinstance(found, EnvSpec) else None)


def _find(env: str) -> Any:
    """The factory or the registered spec that `env` names."""
    where, _, name = env.rpartition(":")
    if env.endswith(".py"):
        raise InputError(f"Name the function in {env} that makes the environment: {env}:make_env")
    if not where:
        return _find_spec(name)
    with seeded_globals(CONSTRUCTION_SEED):  # a module may draw as it is imported
        module = import_code(where, if_missing="If a run's file has moved, pass --env FILE.py:NAME.")
    if callable(getattr(module, name, None)):
        return getattr(module, name)
    if name in gym.registry or not name.isidentifier():
        return _find_spec(name)
    raise no_such_function(module, where, name)


def _find_spec(env_id: str) -> EnvSpec:
    register_family_of(env_id)
    if env_id in gym.registry:
        return gym.registry[env_id]
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    if versions:
        hint = f" Did you mean '{max(versions, key=lambda spec: spec.version or 0).id}'?"
    else:
        hint = suggest(env_id, gym.registry)
    raise InputError(f"Unknown environment '{env_id}'.{hint} For your own, write module:Id-v0 or file.py:factory.")


def _name_of(factory: Callable[..., Any]) -> str:
    """A name by which another process can find `factory`, or else one that only this process knows."""
    if name := importable_name(factory):
        return name
    known = next((key for key, other in _unnamed_factories.items() if other is factory), None)
    key = known or f"{UNNAMED}{getattr(factory, '__qualname__', 'factory')}-{uuid.uuid4().hex[:8]}"
    _unnamed_factories[key] = factory
    return key

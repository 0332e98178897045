"""From what the user wrote (an id, `module:Id-v0`, `file.py:factory`, a function or an object) to environments."""

import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from reverie.core.errors import Halted, InputError, ReverieError, describe, halt_within, suggest
from reverie.core.generators import CONSTRUCTION_SEED, seeded_globals
from reverie.core.pairing import Pairing
from reverie.core.user_code import (
    UNNAMED,
    absolute_name,
    find_function,
    import_code,
    importable_name,
    no_such_function,
    short_name,
)
from reverie.envs.families.known import Family, family_of, mark_as_adapted, register_family_of
from reverie.envs.families.plain import make_plain

EnvLike = str | Callable[..., Any] | gym.Env | gym.vector.VectorEnv
Wrapper = str | Callable[[Any], Any]

# What no other process could import, such as lambdas and objects, by the name that their runs store.
_unnamed: dict[str, Any] = {}
NO_ENV = "<online>"  # what a step-by-step learner's folder stores
OFFLINE = "<offline>"  # and that of a run which learns from data alone


@dataclass(frozen=True)
class _Given:
    """Unlike a lambda, it equals another for the same object."""

    env: Any

    def __call__(self) -> Any:
        return self.env


@dataclass(frozen=True)
class EnvSource:
    """Makes one kind of environment, in this process or in a worker."""

    name: str  # what a run folder stores
    args: dict[str, Any] = field(default_factory=dict)
    spec: EnvSpec | None = None
    factory: Callable[..., Any] | None = None  # None where each process finds it again by name
    is_object: bool = False  # the factory gives the user's own object, which is neither copied nor closed
    wrappers: tuple[Wrapper, ...] = ()  # innermost first; each process finds a name again
    action_mask: bool = False
    logged_keys: tuple[str, ...] = ()  # of its info
    info_keys: tuple[str, ...] = ()  # likewise, for each transition to hold
    pairing: Pairing | None = None  # with the policy that is to act in it
    is_hardware: bool = False  # by the user's word; the environment may say so too
    allows_statistics: bool = False  # in wrappers, for a stored run that was trained with them
    plain_because: str = field(default="", compare=False)  # why a `CompiledEnv` is not to be compiled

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
        """Makes one environment, with its family's adapter and its wrappers.

        The global generators are seeded alike for every copy.
        """
        env = self._make_bare()
        for wrapper in self.wrappers:
            env = _wrapped(env, wrapper)
        return env

    def _make_bare(self) -> Any:
        try:
            if family := self.family:
                family.load(self.name)
            factory = self.load()
            with seeded_globals(CONSTRUCTION_SEED):
                if self.spec is None:
                    env = factory(**self.args)
                elif family:
                    env = family.make(self.spec, self.args)
                    mark_as_adapted(env, family)
                else:
                    env = make_plain(self.spec, self.args)
        except ReverieError:
            raise
        except Exception as error:
            given = f" with the arguments {self.args}" if self.args else ""
            kind = Halted if halt_within(error) else InputError
            raise kind(f"Could not make {self.name}{given}: {describe(error)}") from error
        if not _is_env(env):
            raise InputError(f"{self.name} returned a {type(env).__name__}. It must return a Gymnasium environment.")
        return env


def _is_env(thing: Any) -> bool:
    return hasattr(thing, "step") and hasattr(thing, "reset") and not isinstance(thing, type)


def _wrapped(env: Any, wrapper: Wrapper) -> Any:
    name = short_name(wrapper) if isinstance(wrapper, str) else getattr(wrapper, "__name__", "that was given")
    with seeded_globals(CONSTRUCTION_SEED):
        wrap = find_function(wrapper) if isinstance(wrapper, str) else wrapper
        try:
            wrapped = wrap(env)
        except Exception as error:
            if halt_within(error):
                raise Halted(f"The wrapper {name} raised {describe(error)}.") from error
            raise InputError(
                f"The wrapper {name} failed on this {type(env).__name__} ({describe(error)}). It is called with the "
                "environment alone; for other arguments, write a function. A batch needs a vector wrapper."
            ) from error
    if not _is_env(wrapped):
        raise InputError(f"The wrapper {name} returned a {type(wrapped).__name__}. It must return an environment.")
    return wrapped


def find_wrappers(names: Sequence[str]) -> tuple[Wrapper, ...]:
    """The wrappers that `wrapper_names` named."""
    for name in names:
        if name.startswith(UNNAMED) and name not in _unnamed:
            raise InputError(
                f"This run's wrapper {short_name(name).rpartition('-')[0]} came from Python, and cannot be found by "
                "name. Give the run's wrappers again: wrappers=[...] and train_wrappers=[...], or their flags."
            )
    return tuple(_unnamed.get(name, name) for name in names)


def wrapper_names(setting: str, wrappers: Any) -> list[str]:
    """What a run folder stores of wrappers that are given as names, classes or functions."""
    names = []
    for wrapper in wrappers if isinstance(wrappers, list | tuple) else [] if wrappers is None else [wrappers]:
        if callable(wrapper) and not _is_env(wrapper):
            names.append(name_of(wrapper))
        elif isinstance(wrapper, str) and ":" in wrapper:
            names.append(absolute_name(wrapper))
        else:
            raise InputError(
                f"{setting} takes classes or functions that wrap an environment, or their names, such as "
                f"gymnasium.wrappers:ClipAction or file.py:Name; got {wrapper!r:.60}."
            )
    return names


def find_env(env: EnvLike, args: dict[str, Any] | None = None) -> EnvSource:
    """Resolves an id, a stored name, a function or an object to a source of environments."""
    args = args or {}
    if _is_env(env):
        if args:
            raise InputError(f"The environment is already made, so it cannot be given {', '.join(args)}.")
        return EnvSource(name_of(env), factory=_Given(env), is_object=True)
    if callable(env):
        return EnvSource(name_of(env), args, factory=env)
    if not isinstance(env, str):
        raise InputError(
            "env must be an id such as 'CartPole-v1', an environment, or a function that makes one, "
            f"not a {type(env).__name__}."
        )
    if env == OFFLINE:
        raise InputError("These are an offline run's settings, which have no environment. Name one.")
    if env == NO_ENV:
        raise InputError(
            "This folder holds a step-by-step learner, which has no environment. To go on learning, use "
            "reverie.Learner.load; to evaluate it, name one with --env."
        )
    if env.startswith(UNNAMED):
        if env not in _unnamed:
            raise InputError(
                "This run's environment came from a Python function or object that cannot be found by name. "
                "Give it again: env=your_function in Python, or --env file.py:function."
            )
        return find_env(_unnamed[env], args)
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


def name_of(thing: Any) -> str:
    """A name by which another process can find a function or a class, or else one that only this process knows."""
    if not _is_env(thing) and (name := importable_name(thing)):
        return name
    label = type(getattr(thing, "unwrapped", thing)).__name__ if _is_env(thing) else getattr(thing, "__qualname__", "")
    known = next((key for key, other in _unnamed.items() if other is thing), None)
    key = known or f"{UNNAMED}{label or 'factory'}-{uuid.uuid4().hex[:8]}"
    _unnamed[key] = thing
    return key

"""Finds agents by name or by class. The stock agents' configs import without torch, and the rest on demand."""

import importlib
import inspect
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any

from reverie.agents.cqn.config import CQNConfig
from reverie.agents.flow.config import FlowConfig
from reverie.agents.ppo.config import PPOConfig
from reverie.agents.rainbow.config import RainbowConfig
from reverie.agents.sac.config import SACConfig
from reverie.agents.storm.config import STORMConfig
from reverie.config.fields import Config
from reverie.config.presets import Preset, read_presets
from reverie.core.errors import InputError, suggest
from reverie.core.user_code import UNNAMED, absolute_name, find_function, importable_name, short_name

AgentLike = str | type

_WHAT_AN_AGENT_IS = "Subclass Algorithm, or PPO, Rainbow, CQN, SAC, STORM or Flow, from reverie.extend."


@dataclass(frozen=True)
class AgentKind:
    """One kind of agent: its config, classes and presets. A stock one is a folder of `agents`."""

    name: str
    config_class: type[Config]
    agent_name: str
    policy_name: str

    @property
    def label(self) -> str:
        """The name that is shown to users: a subclass goes by its class's name alone."""
        return short_name(self.name)

    @property
    def base(self) -> "AgentKind":
        """The stock or registered agent that this one is, or derives from."""
        return self

    @property
    def _agent_module(self) -> str:
        return f"reverie.agents.{self.name}.algorithm"

    def agent_class(self) -> Any:
        """The agent's class, which this imports."""
        return getattr(importlib.import_module(self._agent_module), self.agent_name)

    def loaded_class(self) -> Any:
        """The agent's class if it has been imported, and otherwise None."""
        return getattr(sys.modules.get(self._agent_module), self.agent_name, None)

    def policy_class(self) -> Any:
        """The class of the agent's policy, which this imports."""
        return getattr(importlib.import_module(f"reverie.agents.{self.name}.networks"), self.policy_name)

    def can_start_from(self, config: Config) -> bool:
        """Whether a policy with this config is of its own family."""
        if self.base is not _ALGORITHM:
            return True
        # By name, as a file that is read again has new classes.
        ours, theirs = (
            {each.__name__ for each in kind.__mro__ if not each.__module__.startswith("reverie.")}
            for kind in (self.config_class, type(config))
        )
        return len(ours & theirs) > 1 or type(config) is self.config_class

    def presets(self) -> dict[str, Preset]:
        """The agent's presets by name. One that does not derive from a stock agent has a single, empty one."""
        if self.base.name not in BUILT_IN:
            return {"default": Preset("default", "The agent's own defaults.", {}, [{}], False)}
        return read_presets((resources.files(f"reverie.agents.{self.base.name}") / "presets.toml").read_text("utf-8"))

    def own_defaults(self) -> dict[str, Any]:
        """The `defaults` of a user's agent, which go on top of any preset."""
        return {}

    def preset(self, name: str) -> Preset:
        """The preset of that name, in any case and with either dashes or underscores."""
        presets = self.presets()
        key = name.lower().replace("_", "-")
        if key not in presets:
            raise InputError(f"Unknown {self.label} preset '{name}'.{suggest(key, presets)} See: reverie presets")
        return presets[key]


@dataclass(frozen=True)
class CustomKind(AgentKind):
    """An agent that a user registered."""

    agent: Any
    policy: Any
    defaults: dict[str, Any]

    def agent_class(self) -> Any:
        """The registered class."""
        return self.agent

    def loaded_class(self) -> Any:
        """The registered class."""
        return self.agent

    def policy_class(self) -> Any:
        """The registered policy class."""
        return self.policy

    def own_defaults(self) -> dict[str, Any]:
        """The class's, and those that were registered."""
        return {**getattr(self.agent, "defaults", {}), **self.defaults}


@dataclass(frozen=True)
class _Root(AgentKind):
    """`Algorithm`, as the parent of an agent that is written from the blocks."""

    @property
    def _agent_module(self) -> str:
        return "reverie.agents.base"

    def policy_class(self) -> Any:
        """Any policy will do."""
        return importlib.import_module("reverie.agents.policy").PolicyModule


@dataclass(frozen=True)
class SubclassKind(AgentKind):
    """A user's subclass of another agent. Its `name` says where the class is, as in `/path/file.py:Name`."""

    agent: Any
    parent: AgentKind

    @property
    def base(self) -> AgentKind:
        """The stock or registered agent that this one derives from."""
        return self.parent

    def agent_class(self) -> Any:
        """The subclass."""
        return self.agent

    def policy_class(self) -> Any:
        """The subclass's own `policy_class`, or else its parent's."""
        return _own(self.agent, self.parent, "policy_class") or self.parent.policy_class()

    def own_defaults(self) -> dict[str, Any]:
        """Each class's, on top of its ancestors'."""
        tables = [self.parent.own_defaults(), *(vars(each).get("defaults", {}) for each in self.agent.__mro__[::-1])]
        return {name: value for table in tables for name, value in table.items()}


AGENTS = {
    kind.name: kind
    for kind in [
        AgentKind("ppo", PPOConfig, "PPO", "ActorCritic"),
        AgentKind("rainbow", RainbowConfig, "Rainbow", "QPolicy"),
        AgentKind("cqn", CQNConfig, "CQN", "CQNPolicy"),
        AgentKind("sac", SACConfig, "SAC", "SACPolicy"),
        AgentKind("storm", STORMConfig, "STORM", "STORMPolicy"),
        AgentKind("flow", FlowConfig, "Flow", "FlowPolicy"),
    ]
}
BUILT_IN = tuple(AGENTS)
_ALGORITHM = _Root("algorithm", Config, "Algorithm", "")


def find_agent(agent: object) -> AgentKind:
    """The agent that a user asked for: by its name, by its class, or as `file.py:Class` or `module:Class`."""
    if isinstance(agent, type):
        return _kind_of_class(agent)
    if not isinstance(agent, str):
        raise InputError(
            f"agent must be a name such as 'ppo' or an agent's class, not {agent!r:.60}. "
            "Pass the class itself, without calling it."
        )
    if agent.startswith(UNNAMED):
        return find_stored_agent(agent)
    if agent.endswith(".py"):
        raise InputError(f"Name the agent's class in {agent}, as in: {agent}:MyAgent")
    if ":" in agent:
        return _import_agent(agent)
    if agent.lower() not in AGENTS:
        raise InputError(
            f"Unknown agent '{agent}'.{suggest(agent.lower(), AGENTS)} For a subclass, write FILE.py:CLASS. "
            "For an agent that you register, pass its file with --plugin."
        )
    return AGENTS[agent.lower()]


def find_stored_agent(name: str, settings: Collection[str] = ()) -> AgentKind:
    """The agent that a run's config names. A subclass that cannot be imported is looked for among the loaded ones.

    `settings` are the names of the agent's stored settings, which tell apart loaded classes of one name.
    """
    if ":" not in name:
        return find_agent(name)
    problem = "It was defined in a notebook, a function or a script without a __main__ guard."
    if not name.startswith(UNNAMED):
        try:
            return _import_agent(name)
        except InputError as error:
            if error.__cause__ and name.rpartition(":")[0].endswith(".py"):
                raise  # the file is there but broken, so a loaded class would be from before the edit
            problem = str(error)
    if kind := find_loaded_agent(name, settings):
        return kind
    raise InputError(
        f"This run's agent, {short_name(name)}, cannot be imported. {problem}\n"
        "Define or import that class first in Python, or pass a file that defines it: --plugin FILE.py"
    )


def find_loaded_agent(name: str, settings: Collection[str] = ()) -> AgentKind | None:
    """The subclass of that name among the classes that are already loaded, or None. It imports nothing.

    Of several, it prefers one that has all of `settings`, then one from the same file or function, then the one that
    its module has under that name, then the latest defined.
    """
    wanted = short_name(name)

    def is_bound(agent: type) -> bool:
        return getattr(sys.modules.get(agent.__module__), "__dict__", {}).get(wanted) is agent

    def preference(agent: type) -> tuple[bool, bool, bool]:
        parent = _parent_of(agent)
        config_class = _own(agent, parent, "config_class") or parent.config_class
        fits = all(setting in getattr(config_class, "__dataclass_fields__", ()) for setting in settings)
        return fits, name in (importable_name(agent), UNNAMED + agent.__qualname__), is_bound(agent)

    roots = [root for kind in (*AGENTS.values(), _ALGORITHM) if (root := kind.loaded_class())]
    loaded = dict.fromkeys(_with_subclasses(roots))
    namesakes = [agent for agent in loaded if agent.__name__ == wanted or is_bound(agent)]
    if not namesakes:
        return None
    chosen = max(reversed(namesakes), key=preference)
    return _subclass_kind(chosen, importable_name(chosen) or name)


def _with_subclasses(classes: list[type]) -> Iterator[type]:
    for each in classes:
        yield each
        yield from _with_subclasses(each.__subclasses__())


def _import_agent(name: str) -> AgentKind:
    agent = find_function(name)
    if not isinstance(agent, type):
        raise InputError(f"{name} is not a class. {_WHAT_AN_AGENT_IS}")
    parent = _parent_of(agent)
    is_stock = parent.name in BUILT_IN and parent.loaded_class() is agent
    if is_stock or agent.__module__ == "__main__":  # the running script may not be safe to import
        return _kind_of_class(agent)
    return _subclass_kind(agent, absolute_name(name))


def _kind_of_class(agent: type) -> AgentKind:
    parent = _parent_of(agent)
    if parent.loaded_class() is agent and parent is not _ALGORITHM:
        return parent
    return _subclass_kind(agent, importable_name(agent) or UNNAMED + agent.__qualname__)


def _parent_of(agent: type) -> AgentKind:
    """The nearest stock or registered agent among a class and its ancestors."""
    for ancestor in agent.__mro__:
        for kind in (*AGENTS.values(), _ALGORITHM):
            if kind.loaded_class() is ancestor:
                return kind
    raise InputError(f"{agent.__name__} is not a known agent. {_WHAT_AN_AGENT_IS}")


def _subclass_kind(agent: type, name: str) -> SubclassKind:
    parent = _parent_of(agent)
    if missing := [
        *sorted(getattr(agent, "__abstractmethods__", ())),
        *["policy_class"] * (parent is _ALGORITHM and not hasattr(agent, "policy_class")),
    ]:
        raise InputError(
            f"{agent.__name__} lacks {' and '.join(missing)}. See docs/own-agent.md for what an agent needs."
        )
    for attribute, stock in (("config_class", parent.config_class), ("policy_class", parent.policy_class())):
        own = _own(agent, parent, attribute)
        if own is not None and not (isinstance(own, type) and issubclass(own, stock)):
            raise InputError(f"{agent.__name__}.{attribute} must be a subclass of {stock.__name__}, got {own!r:.60}.")
    config_class = _own(agent, parent, "config_class") or parent.config_class
    if inspect.get_annotations(config_class) and "__dataclass_fields__" not in vars(config_class):
        raise InputError(
            f"The fields of {config_class.__name__} would be ignored. "
            "Decorate it with @dataclass(frozen=True, kw_only=True)."
        )
    return SubclassKind(name, config_class, agent.__name__, "", agent, parent)


def _own(agent: type, parent: AgentKind, attribute: str) -> Any:
    """A class attribute where the subclass replaces its parent's, and otherwise None."""
    value = getattr(agent, attribute, None)
    return None if value is getattr(parent.agent_class(), attribute, None) else value

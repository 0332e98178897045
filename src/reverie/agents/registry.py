"""The agents by name. Their configs import without torch; the rest loads when it is needed."""

import importlib
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

from reverie.agents.cqn.config import CQNConfig
from reverie.agents.ppo.config import PPOConfig
from reverie.agents.rainbow.config import RainbowConfig
from reverie.agents.storm.config import STORMConfig
from reverie.core.config import Config
from reverie.core.errors import InputError, suggest


@dataclass(frozen=True)
class Preset:
    name: str
    description: str
    values: dict[str, Any]
    chosen_for: list[dict[str, str]]  # it is the default where all traits of one entry hold
    extends_default: bool  # it goes on top of the environment's default preset


@dataclass(frozen=True)
class AgentKind:
    """A folder of `agents` that has `agent.py`, `networks.py` and `presets.toml`."""

    name: str
    config_class: type[Config]
    agent_name: str
    policy_name: str

    def agent_class(self) -> Any:
        return getattr(importlib.import_module(f"reverie.agents.{self.name}.agent"), self.agent_name)

    def policy_class(self) -> Any:
        return getattr(importlib.import_module(f"reverie.agents.{self.name}.networks"), self.policy_name)

    def presets(self) -> dict[str, Preset]:
        text = (resources.files(f"reverie.agents.{self.name}") / "presets.toml").read_text("utf-8")
        presets: dict[str, Preset] = {}
        for name, table in tomllib.loads(text).items():
            description, chosen_for = table.pop("description"), table.pop("chosen_for", [])
            parent = table.pop("extends", None)
            base = {} if parent in (None, "auto") else presets[parent].values
            presets[name] = Preset(name, description, base | table, chosen_for, parent == "auto")
        return presets

    def preset(self, name: str) -> Preset:
        presets, key = self.presets(), name.lower().replace("_", "-")
        if key not in presets:
            raise InputError(f"Unknown {self.name} preset '{name}'.{suggest(key, presets)} See: reverie presets")
        return presets[key]

    def default_preset(self, traits: dict[str, str]) -> Preset:
        """The first preset in the file that is meant for these traits."""
        return next(
            preset
            for preset in self.presets().values()
            if any(wanted.items() <= traits.items() for wanted in preset.chosen_for)
        )


@dataclass(frozen=True)
class CustomKind(AgentKind):
    """An agent that a user registered."""

    agent: Any
    policy: Any
    defaults: dict[str, Any]

    def agent_class(self) -> Any:
        return self.agent

    def policy_class(self) -> Any:
        return self.policy

    def presets(self) -> dict[str, Preset]:
        return {"default": Preset("default", "The agent's own defaults.", self.defaults, [{}], False)}


AGENTS = {
    kind.name: kind
    for kind in [
        AgentKind("ppo", PPOConfig, "PPO", "ActorCritic"),
        AgentKind("rainbow", RainbowConfig, "Rainbow", "QPolicy"),
        AgentKind("cqn", CQNConfig, "CQN", "CQNPolicy"),
        AgentKind("storm", STORMConfig, "STORM", "STORMPolicy"),
    ]
}
BUILT_IN = tuple(AGENTS)


def find_agent(name: object) -> AgentKind:
    key = str(name).lower()
    if key not in AGENTS:
        raise InputError(
            f"Unknown agent '{name}'.{suggest(key, AGENTS)} For one of your own, pass its file with --plugin."
        )
    return AGENTS[key]

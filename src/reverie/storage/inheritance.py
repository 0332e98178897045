"""What a new run takes over from the run that `init_from` names."""

import contextlib
import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reverie.agents.policy import PolicyModule, make_policy
from reverie.agents.registry import AgentKind
from reverie.config.fields import Config, fields_of
from reverie.config.layers import Layer, Level, Settings
from reverie.core.errors import InputError
from reverie.storage.config import RUN_FIELDS
from reverie.storage.config_file import CONFIG_NAME, read_config_file
from reverie.storage.policy_file import POLICY_NAME, load_policy
from reverie.storage.user_layers import coerced

_READ_BY_THE_BLOCKS = ("frame_stack", "normalize_observations", "least_spread", "encoder")


@dataclass(frozen=True)
class Parent:
    """The policy to start from."""

    path: Path
    policy: PolicyModule
    stored: dict[str, Any]  # its run's config, or nothing for a file that lies apart from its run

    @classmethod
    def of(cls, kind: AgentKind, settings: Settings) -> "Parent | None":
        """The one that the settings name, if they name any."""
        if not settings["init_from"]:
            return None
        named = Path(settings["init_from"]).expanduser().resolve()
        path = named / POLICY_NAME if named.is_dir() else named
        if not path.is_file():
            raise InputError(f"init_from: there is no policy at {path}. Give a run folder or a policy file.")
        stored = {}
        if path.name in (POLICY_NAME, "best.safetensors"):
            with contextlib.suppress(InputError):  # most policies load without a config
                stored = read_config_file(path.with_name(CONFIG_NAME))
        policy = load_policy(path, str(stored.get("agent", "")) if named.is_dir() else "")
        if not (isinstance(policy.config, kind.base.config_class) and kind.can_start_from(policy.config)):
            raise InputError(f"{kind.label} can start only from a policy of its own kind, so not from {path}.")
        return cls(path, policy, stored)

    def network_layer(self, settings: Settings) -> Layer:
        """The settings that shape the inherited networks. The user may change any but these."""
        config = self.policy.config
        for_critic = config.critic_fields if keeps_critic(config, settings["init_critic"]) else ()
        names = [*_READ_BY_THE_BLOCKS, *_declared(config, "network_fields"), *for_critic]
        values = {name: getattr(config, name) for name in names if name in settings.fields and hasattr(config, name)}
        reasons = {
            name: f"the policy in {self.path} has {value}. Leave it out"
            + ", or pass --no-init-critic" * (name in for_critic)
            for name, value in values.items()
        }
        undeclared = {name: getattr(config, name) for name in _own_fields_read_by(self.policy) & settings.fields.keys()}
        return Layer(Level.PARENT, f" in {self.path}", undeclared | values, reasons)

    def acting_layer(self, settings: Settings) -> Layer:
        """How the policy acts, as defaults."""
        config = self.policy.config
        names = [name for name in _declared(config, "acting_fields") if name in settings.fields]
        return Layer(Level.AGENT, f" as in {self.path}", {name: getattr(config, name) for name in names})

    def hardware_layer(self) -> Layer:
        """A policy that has moved a machine goes on doing so, at the same period. For any other, it is empty."""
        origin, machine = f" as in {self.path}", self.policy.machine
        known = self.stored or {"hardware": machine.is_hardware, "control_period": machine.control_period}
        values = coerced(
            RUN_FIELDS, {name: known[name] for name in known.keys() & {"hardware", "control_period"}}, origin
        )
        return Layer(Level.PARENT, origin, values if values.get("hardware") else {})


def _declared(config: Config, group: str) -> list[str]:
    return [name for each in type(config).__mro__ for name in vars(each).get(group, ())]


def _own_fields_read_by(policy: PolicyModule) -> set[str]:
    """The settings of the user's own that its constructor reads, and so that may shape it without being declared."""
    kind, read = type(policy.config), set()
    stock = {name for each in kind.__mro__ if each.__module__.startswith("reverie.") for name in dir(each)}
    if not (own := fields_of(kind).keys() - stock):
        return set()

    def noting(config: Config, name: str) -> Any:
        read.add(name)
        return object.__getattribute__(config, name)

    watched = copy.copy(policy.config)
    object.__setattr__(watched, "__class__", type(kind.__name__, (kind,), {"__getattribute__": noting}))
    make_policy(type(policy), watched, policy.observation_layout, policy.action_layout, 0)
    return own & read


def keeps_critic(config: Config, asked: bool | None) -> bool:
    """Whether the critic is taken over too: as `init_critic` asks, or else as is usual for the agent."""
    return config.usually_keeps_critic if asked is None else asked

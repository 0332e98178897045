"""What a new run takes over from the run that `init_from` names."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reverie.agents.policy import PolicyModule
from reverie.agents.registry import AgentKind
from reverie.config.fields import Config
from reverie.config.layers import Layer, Level, Settings
from reverie.core.errors import InputError
from reverie.storage.config import RUN_FIELDS
from reverie.storage.config_file import CONFIG_NAME, read_config_file
from reverie.storage.policy_file import POLICY_NAME, load_policy
from reverie.storage.user_layers import coerced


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
        values = {
            name: getattr(config, name) for name in (*config.network_fields, *for_critic) if name in settings.fields
        }
        reasons = {
            name: f"the policy in {self.path} has {value}. Leave it out"
            + ", or pass --no-init-critic" * (name in for_critic)
            for name, value in values.items()
        }
        return Layer(Level.PARENT, f" in {self.path}", values, reasons)

    def hardware_layer(self) -> Layer:
        """A policy that has moved a machine goes on doing so, at the same period. For any other, it is empty."""
        origin, machine = f" as in {self.path}", self.policy.machine
        known = self.stored or {"hardware": machine.is_hardware, "control_period": machine.control_period}
        values = coerced(
            RUN_FIELDS, {name: known[name] for name in known.keys() & {"hardware", "control_period"}}, origin
        )
        return Layer(Level.PARENT, origin, values if values.get("hardware") else {})


def keeps_critic(config: Config, asked: bool | None) -> bool:
    """Whether the critic is taken over too: as `init_critic` asks, or else as is usual for the agent."""
    return config.usually_keeps_critic if asked is None else asked

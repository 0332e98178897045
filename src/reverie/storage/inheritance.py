"""What a new run takes over from the run that `init_from` names."""

from pathlib import Path
from typing import Any

from reverie.agents.registry import AgentKind
from reverie.config.fields import Config, fields_of
from reverie.core.errors import InputError


def shared_settings(source: Config, path: Path, kind: AgentKind, user: dict[str, Any]) -> dict[str, Any]:
    """The settings that shape the inherited networks. The user may change any but these."""
    if not (isinstance(source, kind.base.config_class) and kind.can_start_from(source)):
        raise InputError(f"{kind.label} can start only from a policy of its own kind, so not from {path}.")
    for_critic = source.critic_fields if keeps_critic(source, user.get("init_critic")) else ()
    known = fields_of(kind.config_class)
    shared = {name: getattr(source, name) for name in (*source.network_fields, *for_critic) if name in known}
    for name, value in shared.items():
        if user.get(name, value) != value:
            other_fix = ", or pass --no-init-critic" if name in for_critic else ""
            raise InputError(f"{name} is {user[name]}, but the policy in {path} has {value}. Leave it out{other_fix}.")
    return shared


def keeps_critic(config: Config, asked: bool | None) -> bool:
    """Whether the critic is taken over too: as `init_critic` asks, or else as is usual for the agent."""
    return config.usually_keeps_critic if asked is None else asked

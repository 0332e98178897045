"""Resolves the settings of an offline run, which has data but no environment."""

import types
from collections.abc import Mapping
from typing import Any

from reverie.agents.registry import AgentLike, find_agent
from reverie.core.errors import InputError
from reverie.data.survey import survey
from reverie.envs.source import OFFLINE
from reverie.envs.spaces import EnvInfo, describe_env
from reverie.storage.config import OFFLINE_FIELDS
from reverie.storage.plan import Plan, plan_without_env, settings_without_env
from reverie.storage.sources import with_code_named


def plan_offline(
    agent: AgentLike, given: Mapping[str, Any], *, updates: int | None, held_out: float, image_size: int | None
) -> tuple[Plan, EnvInfo]:
    """Also returns the spaces, which are the data's."""
    kind = find_agent(agent)
    user, episodes = settings_without_env(kind, with_code_named(given), OFFLINE_FIELDS, "offline has no environment")
    if not user.get("demos"):
        raise InputError("offline needs data to learn from. Give it with --demos PATH.")
    for name in ("gail", "bc_held_out", "pretrain_updates", "learning_starts", *["bc_epochs"] * bool(updates)):
        if name in user:
            raise InputError(
                f"{name} does not apply offline, where updates and held_out say what is done. Leave it out."
            )
    data = survey(user["demos"], user.get("demo_keys", {}), episodes, image_size)
    info = describe_env(types.SimpleNamespace(**data._asdict()))
    frames = data.steps + data.episodes
    settings = kind.config_class.offline_settings(user, updates=updates, held_out=held_out, frames=frames)
    if settings is None:
        raise InputError(f"{kind.label} cannot learn offline. Use ppo to clone, or an agent that learns from a Replay.")
    return plan_without_env(kind, OFFLINE, info, settings | {"steps": 0}, episodes), info

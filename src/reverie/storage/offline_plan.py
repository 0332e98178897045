"""Resolves the settings of an offline run, which has data but no environment."""

import types
from collections.abc import Mapping
from typing import Any

from reverie.agents.registry import AgentLike, find_agent
from reverie.config.layers import Layer, Level
from reverie.core.errors import InputError
from reverie.data.survey import survey
from reverie.envs.source import OFFLINE
from reverie.envs.spaces import EnvInfo, describe_env
from reverie.storage.plan import Plan, plan_without_env
from reverie.storage.user_layers import asked_for


def plan_offline(
    agent: AgentLike, given: Mapping[str, Any], *, updates: int | None, held_out: float, image_size: int | None
) -> tuple[Plan, EnvInfo]:
    """Also returns the spaces, which are the data's."""
    kind = find_agent(agent)
    if not kind.config_class.learns_offline:
        raise InputError(f"{kind.label} cannot learn offline. Use ppo to clone, or an agent that learns from a Replay.")
    asked, episodes = asked_for(kind, "offline", given, {})
    if not asked["demos"]:
        raise InputError("offline needs data to learn from. Give it with --demos PATH.")
    data = survey(asked["demos"], asked["demo_keys"], episodes, image_size)
    info = describe_env(types.SimpleNamespace(**data._asdict()))
    facts = {"offline_updates": updates, "offline_held_out": held_out, "offline_frames": data.steps + data.episodes}
    asked = asked.plus(Layer(Level.IMPLIED, " offline", {"steps": 0}), **facts)
    return plan_without_env(kind, OFFLINE, info, asked, episodes), info

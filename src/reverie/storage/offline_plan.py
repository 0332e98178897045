"""Resolves the settings of an offline run, which has data but no environment."""

import types
from collections.abc import Mapping
from typing import Any

from reverie.agents.registry import AgentLike, find_agent
from reverie.config.fields import coerce
from reverie.config.layers import Layer, Level
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError
from reverie.core.masks import MASK
from reverie.core.spaces import Leaf, Space
from reverie.data.survey import survey
from reverie.envs.source import OFFLINE
from reverie.envs.spaces import EnvInfo, describe_env
from reverie.storage.config import RUN_FIELDS
from reverie.storage.plan import Plan, plan_without_env
from reverie.storage.user_layers import asked_for


def plan_offline(
    agent: AgentLike, given: Mapping[str, Any], *, updates: int | None, held_out: float, image_size: int | None
) -> tuple[Plan, EnvInfo]:
    """Also returns the spaces, which are the data's."""
    kind = find_agent(agent)
    if not kind.config_class.learns_offline:
        raise InputError(
            f"{kind.label} cannot learn offline. Use flow or ppo to clone, or an agent that learns from a Replay."
        )
    uses_masks = coerce(RUN_FIELDS["action_mask"], given[MASK]) if MASK in given else None
    asked, episodes = asked_for(kind, "offline", {name: each for name, each in given.items() if name != MASK}, {})
    if not asked["demos"]:
        raise InputError("offline needs data to learn from. Give it with --demos PATH.")
    data = survey(asked["demos"], asked["demo_keys"], episodes, image_size)
    info = describe_env(types.SimpleNamespace(**data._asdict()))
    actions = ActionLayout(info.action_space)
    if data.unordered_actions:
        _require_no_order(actions, asked["max_change"], data.unordered_actions)
    if uses_masks is None:
        uses_masks = data.has_masks and bool(actions.choices)
    facts = {"offline_updates": updates, "offline_held_out": held_out, "offline_frames": data.steps + data.episodes}
    facts["is_unrewarded"] = not data.has_rewards and asked["demo_rewards"] != "final"
    asked = asked.plus(Layer(Level.IMPLIED, " offline", {"steps": 0, MASK: uses_masks}), **facts)
    return plan_without_env(kind, OFFLINE, info, asked, episodes), info


def _require_no_order(actions: ActionLayout, max_change: tuple[float, ...], columns: Mapping[str, str]) -> None:
    """Refuses numbers whose meaning depends on the order of the action's keys."""
    if len(set(max_change)) > 1 and len(actions.declared_parts) > 1 and not _is_positional(actions.space):
        flags = " ".join(f"--demo-key {ours}={theirs}" for ours, theirs in columns.items())
        raise InputError(
            "max_change has a number for each action, but the data does not say in which order its keys come. Give "
            f"one number, or name them all in your order: {flags}"
        )


def _is_positional(space: Space) -> bool:
    return isinstance(space, Leaf) or (space.kind == "Tuple" and all(map(_is_positional, space.parts.values())))

"""Resolves the settings of an offline run, which has data but no environment."""

import dataclasses
import math
import types
from collections.abc import Mapping
from typing import Any

from reverie.agents.off_policy_config import ContinuousConfig
from reverie.agents.parts.imitation_config import MOST_CLONING_EPOCHS, ImitationConfig
from reverie.agents.registry import AgentLike, find_agent
from reverie.core.errors import InputError
from reverie.data.survey import Survey, survey
from reverie.envs.source import OFFLINE
from reverie.envs.spaces import EnvInfo, describe_env
from reverie.storage.config import OFFLINE_FIELDS
from reverie.storage.plan import Plan, plan_without_env, settings_without_env

USUAL_UPDATES = 10_000
_SPARE_FRAMES = 2500  # a memory must hold a few of the longest windows


def plan_offline(
    agent: AgentLike, given: Mapping[str, Any], *, updates: int | None, held_out: float, image_size: int | None
) -> tuple[Plan, EnvInfo]:
    """Also returns the spaces, which are the data's."""
    kind = find_agent(agent)
    clones = issubclass(kind.config_class, ImitationConfig)
    if not (clones or issubclass(kind.config_class, ContinuousConfig)):
        raise InputError(f"{kind.label} cannot learn offline. Use ppo to clone, or sac or cqn for continuous actions.")
    user, episodes = settings_without_env(kind, given, OFFLINE_FIELDS, "offline has no environment")
    if not user.get("demos"):
        raise InputError("offline needs data to learn from. Give it with --demos PATH.")
    for name in ("gail", "bc_held_out", "pretrain_updates", "learning_starts", *["bc_epochs"] * bool(updates)):
        if name in user:
            raise InputError(
                f"{name} does not apply offline, where updates and held_out say what is done. Leave it out."
            )
    data = survey(user["demos"], user.get("demo_keys", {}), episodes, image_size)
    info = describe_env(types.SimpleNamespace(**data._asdict()))
    user |= {"steps": 0, "eval_every": 0}
    if clones:
        plan = plan_without_env(kind, OFFLINE, info, user | {"bc_held_out": held_out}, episodes)
        return _with_epochs_for(updates, plan, data) if updates else plan, info
    frames = data.steps + data.episodes + _SPARE_FRAMES
    user = {"buffer_size": frames, "demo_buffer_size": frames} | user
    user |= {"pretrain_updates": updates or USUAL_UPDATES, "learning_starts": 0}
    return plan_without_env(kind, OFFLINE, info, user, episodes), info


def _with_epochs_for(updates: int, plan: Plan, data: Survey) -> Plan:
    """Cloning goes by whole epochs."""
    config = plan.agent
    assert isinstance(config, ImitationConfig)
    rows = data.steps * (config.demo_end - config.demo_start) / config.demo_every * (1 - config.bc_held_out)
    epochs = math.ceil(updates / math.ceil(rows / config.bc_batch_size))
    return dataclasses.replace(plan, agent=dataclasses.replace(config, bc_epochs=min(epochs, MOST_CLONING_EPOCHS)))

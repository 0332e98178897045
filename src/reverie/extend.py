"""What is needed to change an agent, or to bring an encoder or an agent of one's own. See docs/extending.md."""

import re
from collections.abc import Mapping
from typing import Any

from reverie.agents.cqn.algorithm import CQN, CQNBatch
from reverie.agents.parts.protocol import RewardModel
from reverie.agents.policy import PolicyModule
from reverie.agents.ppo.algorithm import PPO, PPOBatch
from reverie.agents.protocol import Agent
from reverie.agents.rainbow.algorithm import Rainbow, RainbowBatch
from reverie.agents.registry import AGENTS, CustomKind
from reverie.agents.sac.algorithm import SAC, SACActorBatch, SACBatch
from reverie.agents.sac.iql import IQLBatch
from reverie.agents.setup import Setup
from reverie.agents.storm.actor_critic import ImaginedBatch
from reverie.agents.storm.algorithm import STORM, WorldBatch
from reverie.agents.storm.latent_actor_critic import LatentActorCritic
from reverie.config.fields import Config, setting
from reverie.core.errors import InputError
from reverie.core.transition import Transition
from reverie.nn.custom import FACTORIES, EncoderFactory

__all__ = [
    "CQN",
    "PPO",
    "SAC",
    "STORM",
    "Agent",
    "CQNBatch",
    "Config",
    "IQLBatch",
    "ImaginedBatch",
    "LatentActorCritic",
    "PPOBatch",
    "PolicyModule",
    "Rainbow",
    "RainbowBatch",
    "RewardModel",
    "SACActorBatch",
    "SACBatch",
    "Setup",
    "Transition",
    "WorldBatch",
    "register_agent",
    "register_encoder",
    "setting",
]

# Programs may have had an agent of their own called sac before there was a stock one, so theirs takes its place.
_RESERVED = ("ppo", "rainbow", "cqn", "storm")


def register_encoder(name: str, factory: EncoderFactory) -> None:
    """Makes `encoder=name` work for ppo, rainbow, cqn and sac.

    `factory` takes each input's shape by key (`vector`, `image0`...), and returns a module that maps
    a dict of such batches to [batch, features].
    """
    FACTORIES[name] = factory


def register_agent(
    name: str,
    config: type[Config],
    agent: type[Agent],
    policy: type[PolicyModule],
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """Makes `name` an agent like the others. `defaults` are its one preset, such as `{"num_envs": 4}`."""
    if name in _RESERVED or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise InputError(f"An agent's name must be new, and one lower-case word, got '{name}'.")
    AGENTS[name] = CustomKind(name, config, "", "", agent, policy, dict(defaults or {}))

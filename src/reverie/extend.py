"""The stock agents, and the blocks that they are built from. See docs/extending.md and docs/own-agent.md."""

import re
from collections.abc import Mapping
from typing import Any

from reverie.agents.base import Algorithm
from reverie.agents.chunk_policy import ChunkPolicy
from reverie.agents.components.batch import Batch, LossBatch, Minibatches
from reverie.agents.components.chunk_replay import ChunkReplay
from reverie.agents.components.commands import Commands
from reverie.agents.components.component import Clock, Component, Step
from reverie.agents.components.descent import Descent
from reverie.agents.components.noise import Noise
from reverie.agents.components.replay import Replay, SequenceReplay
from reverie.agents.components.replay_config import ChunkConfig, ReplayConfig, SupportConfig, TransitionConfig
from reverie.agents.components.rewards import PENALTY, RewardModel
from reverie.agents.components.rnd_config import RNDConfig
from reverie.agents.components.rollout import Rollout, Steps, minibatch_size
from reverie.agents.components.scouting.config import ScoutConfig
from reverie.agents.components.scouting.ruts import Ruts
from reverie.agents.components.scouting.scout import Scout
from reverie.agents.components.update_clock import UpdateClock
from reverie.agents.components.value_support import ValueSupport
from reverie.agents.cqn.algorithm import CQN, CQNBatch
from reverie.agents.flow.algorithm import Flow, FlowBatch, FlowCriticBatch
from reverie.agents.policy import NormalisingPolicy, PolicyModule
from reverie.agents.ppo.algorithm import PPO, PPOBatch
from reverie.agents.protocol import Agent
from reverie.agents.rainbow.algorithm import Rainbow, RainbowBatch
from reverie.agents.registry import AGENTS, BUILT_IN, CustomKind
from reverie.agents.sac.algorithm import SAC, SACActorBatch, SACBatch
from reverie.agents.sac.iql import IQLBatch
from reverie.agents.setup import Setup
from reverie.agents.storm.actor_critic import ImaginedBatch
from reverie.agents.storm.algorithm import STORM
from reverie.agents.storm.latent_actor_critic import LatentActorCritic
from reverie.agents.storm.world_losses import WorldBatch
from reverie.config.fields import Config, setting
from reverie.core.actions import ActionLayout
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.limits import require_memory
from reverie.core.observations import VECTOR, ObservationLayout
from reverie.core.state import State, keys
from reverie.core.transition import Transition
from reverie.maths import two_hot, zoom
from reverie.maths.categorical import beyond_support, project
from reverie.maths.returns import gae, lambda_returns
from reverie.maths.schedules import ramp, schedule_factor
from reverie.memory.demonstrations import DemonstratedSteps
from reverie.nn.augmentation import shifted_images
from reverie.nn.batch_norm import Statistics, running_statistics
from reverie.nn.custom import FACTORIES, EncoderFactory, make_encoder
from reverie.nn.distributions import ActionDistribution, ActionHead
from reverie.nn.encoders import Tensors
from reverie.nn.layers import MLP
from reverie.nn.modes import depends_on_mode, evaluating
from reverie.nn.noisy import NoisyLinear, noise_factors
from reverie.nn.optimisers import AdamW, polyak_update
from reverie.nn.precision import autocast

__all__ = [
    "CQN",
    "MLP",
    "PENALTY",
    "PPO",
    "SAC",
    "STORM",
    "VECTOR",
    "ActionDistribution",
    "ActionHead",
    "ActionLayout",
    "AdamW",
    "Agent",
    "Algorithm",
    "Batch",
    "CQNBatch",
    "ChunkConfig",
    "ChunkPolicy",
    "ChunkReplay",
    "Clock",
    "Commands",
    "Component",
    "Config",
    "DemonstratedSteps",
    "Demonstration",
    "Descent",
    "Flow",
    "FlowBatch",
    "FlowCriticBatch",
    "IQLBatch",
    "ImaginedBatch",
    "LatentActorCritic",
    "LossBatch",
    "Minibatches",
    "Noise",
    "NoisyLinear",
    "NormalisingPolicy",
    "ObservationLayout",
    "PPOBatch",
    "PolicyModule",
    "RNDConfig",
    "Rainbow",
    "RainbowBatch",
    "Replay",
    "ReplayConfig",
    "RewardModel",
    "Rollout",
    "Ruts",
    "SACActorBatch",
    "SACBatch",
    "Scout",
    "ScoutConfig",
    "SequenceReplay",
    "Setup",
    "State",
    "Statistics",
    "Step",
    "Steps",
    "SupportConfig",
    "Tensors",
    "Transition",
    "TransitionConfig",
    "UpdateClock",
    "ValueSupport",
    "WorldBatch",
    "autocast",
    "beyond_support",
    "depends_on_mode",
    "evaluating",
    "gae",
    "keys",
    "lambda_returns",
    "make_encoder",
    "minibatch_size",
    "noise_factors",
    "polyak_update",
    "project",
    "ramp",
    "register_agent",
    "register_encoder",
    "require_memory",
    "running_statistics",
    "schedule_factor",
    "setting",
    "shifted_images",
    "two_hot",
    "zoom",
]


def register_encoder(name: str, factory: EncoderFactory) -> None:
    """Makes `encoder=name` work for ppo, rainbow, cqn, sac and flow, and for any policy that calls `make_encoder`.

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
    if name in BUILT_IN or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise InputError(f"An agent's name must be new, and one lower-case word, got '{name}'.")
    AGENTS[name] = CustomKind(name, config, "", "", agent, policy, dict(defaults or {}))

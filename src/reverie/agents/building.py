"""Constructs an agent, and hands it the parts that its config asks for."""

import copy
from typing import Any

from reverie.agents.parts.cloning import Cloning
from reverie.agents.parts.gail import GAIL
from reverie.agents.parts.imitation_config import ImitationConfig
from reverie.agents.parts.protocol import Parts
from reverie.agents.parts.rnd import RND
from reverie.agents.protocol import Agent
from reverie.agents.setup import Setup
from reverie.agents.stock import StockAgent
from reverie.core.errors import InputError
from reverie.core.generators import seeded_globals
from reverie.core.seeds import derive_seed
from reverie.memory.demonstrations import DemonstratedSteps


def make_agent(agent_class: Any, config: Any, setup: Setup) -> Agent:
    """Networks that a user's `__init__` makes follow the run's seed too."""
    if setup.observations.mask and not agent_class.takes_masks:
        raise InputError(
            f"{agent_class.__name__} would ignore action masks. Leave out action_mask, or use ppo, rainbow or storm."
        )
    config = copy.copy(config)  # a curriculum changes the agent's, and never the plan's
    with seeded_globals(derive_seed(setup.seed, "agent")):
        agent: Agent = agent_class(config, setup)
        if isinstance(agent, StockAgent):
            agent.finish_building(_parts_for(agent, config, setup))
    setup.backend.count_updates = lambda: agent.updates
    return agent


def _parts_for(agent: Any, config: Any, setup: Setup) -> Parts:
    parts = Parts()
    if isinstance(config, ImitationConfig):
        epochs = config.cloning_epochs(setup.has_demos)
        if setup.has_demos:
            parts.demos = DemonstratedSteps(agent.policy.frame_stack)
            parts.phase = Cloning(agent.policy, agent.descend, parts.demos, epochs, setup) if epochs else None
            parts.add({"gail": GAIL(agent.config, setup, parts.demos)} if config.gail else {}, agent)
    if getattr(config, "rnd", False) and hasattr(agent.config_class, "rnd_coef"):
        parts.add({"rnd": RND(config, setup)}, agent)
    return parts

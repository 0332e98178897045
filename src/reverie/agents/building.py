"""Constructs an agent."""

import copy
from typing import Any

from reverie.agents.base import Algorithm
from reverie.agents.components.command_limits import NO_POSE
from reverie.agents.components.rnd import RND
from reverie.agents.components.rnd_config import RNDConfig
from reverie.agents.protocol import Agent
from reverie.agents.setup import Setup
from reverie.core.errors import InputError
from reverie.core.generators import seeded_globals
from reverie.core.seeds import derive_seed


def make_agent(agent_class: Any, config: Any, setup: Setup) -> Agent:
    """Networks that a user's `__init__` makes follow the run's seed too."""
    name = agent_class.__name__
    if setup.observations.mask and not agent_class.takes_masks:
        raise InputError(f"{name} would ignore action masks. Leave out action_mask, or use ppo, rainbow or storm.")
    if not issubclass(agent_class, Algorithm):
        asked = {
            "init_from": setup.inherits,
            "relative_to": setup.commands.relative_to not in ("", NO_POSE),
            "max_change": setup.commands.max_change,
        }
        for setting in filter(asked.get, asked):
            raise InputError(f"{setting} needs an agent that is built on Algorithm, and {name} is not. Leave it out.")
    config = copy.copy(config)  # a curriculum changes the agent's, and never the plan's
    with seeded_globals(derive_seed(setup.seed, "agent")):
        agent: Agent = agent_class(config, setup)
        if isinstance(agent, Algorithm):
            if not hasattr(agent, "components"):
                raise InputError(f"{name}.__init__ must begin with super().__init__(config, setup).")
            if isinstance(config, RNDConfig) and config.rnd:
                agent.reward_pipeline.add({"rnd": RND(config, setup)})
            agent.finish_building()
    setup.backend.count_updates = lambda: agent.updates
    return agent

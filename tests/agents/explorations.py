"""Rainbow's ways to explore, on Q-values that are given."""

import torch
from gymnasium import spaces
from helpers import make_agent
from toy_envs import Sampled, Toy

from reverie.agents.components.rewards import PENALTY
from reverie.core.generators import seeded_globals
from reverie.extend import Noise, Rainbow


def strategy(name, **settings):
    """For three actions."""
    config = Rainbow.config_class(exploration=name, hidden_sizes=(2,), **settings)
    return make_agent(Rainbow, config, lambda: Sampled(Toy.observation_space, spaces.Discrete(3)))[0].exploration


def chosen_by(exploration, q_values, progress):
    """Each row's option, and what its reward pays for that, if anything."""
    noise = Noise(torch.tensor([progress], dtype=torch.float64), 0, exploration.agent.setup.actions, len(q_values))
    with seeded_globals(0):
        options, notes = exploration.choose(torch.tensor(q_values, dtype=torch.float64), noise)
    return options.numpy(), notes[PENALTY].numpy() if PENALTY in notes else None

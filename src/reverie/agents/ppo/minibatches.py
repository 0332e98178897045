"""How an epoch shares a rollout's rows out among minibatches. Row `step × envs + env` is one step."""

import math

import numpy as np

from reverie.agents.ppo.config import PPOConfig


class Minibatches:
    """They are made of sequences: consecutive steps of one environment, or without a recurrent cell single steps."""

    def __init__(self, config: PPOConfig, envs: int) -> None:
        self.length = config.steps_in_a_sequence
        self.envs = envs
        self.sequences = config.n_steps // self.length * envs
        if config.n_minibatches:
            self.width = math.ceil(self.sequences / config.n_minibatches)
        else:
            self.width = min(config.batch_size // self.length, self.sequences)
        starts = range(0, self.sequences, self.width)
        self.sizes = [self.length * min(self.width, self.sequences - start) for start in starts]  # in rows

    def draw(self, generator: np.random.Generator) -> np.ndarray:
        """Every row once, minibatch after minibatch. Within one, they are [steps × sequences]."""
        order = generator.permutation(self.sequences)
        if self.length == 1:
            return order
        firsts = order // self.envs * self.length * self.envs + order % self.envs
        rows = firsts + self.envs * np.arange(self.length)[:, None]
        return np.concatenate(
            [rows[:, start : start + self.width].ravel() for start in range(0, len(order), self.width)]
        )

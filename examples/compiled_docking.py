"""The tutorial's environment, `docking.py`, as a compiled one."""

import numpy as np
from gymnasium.spaces import Box

import reverie

TIME_STEP = 0.1  # seconds
MASS = 2.0  # kilograms


class Docking(reverie.CompiledEnv):
    observation_space = Box(-np.inf, np.inf, (2,))  # metres, metres a second
    action_space = Box(-10, 10, (1,))  # newtons
    max_episode_steps = 60

    def __init__(self, reach: float = 2.0) -> None:
        self.reach = reach
        self.position = self.velocity = 0.0
        self.success = False

    def start(self, rng: np.random.Generator) -> None:
        self.position, self.velocity = rng.uniform(-self.reach, self.reach), 0.0

    def advance(self, action: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
        self.velocity += action[0] / MASS * TIME_STEP
        self.position += self.velocity * TIME_STEP
        self.success = abs(self.position) < 0.1 and abs(self.velocity) < 0.2
        reward = 5.0 if self.success else -min(abs(self.position), 3) * TIME_STEP
        return reward, self.success

    def observe(self, out: np.ndarray) -> None:
        out[:] = self.position, self.velocity

"""The tutorial's environment: a cart on a rail must come to rest at a dock."""

import gymnasium as gym
import numpy as np

TIME_STEP = 0.1  # seconds
MASS = 2.0  # kilograms
LONGEST_EPISODE = 60


class Docking(gym.Env):
    def __init__(self, reach: float = 2.0) -> None:
        self.reach = reach
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)  # metres, metres a second
        self.action_space = gym.spaces.Box(-10, 10, (1,), np.float32)  # newtons

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-self.reach, self.reach)
        self.velocity = 0.0
        self.steps = 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.velocity += float(action[0]) / MASS * TIME_STEP
        self.position += self.velocity * TIME_STEP
        self.steps += 1
        is_docked = bool(abs(self.position) < 0.1 and abs(self.velocity) < 0.2)
        reward = 5.0 if is_docked else -min(abs(self.position), 3) * TIME_STEP
        return self.observe(), reward, is_docked, self.steps >= LONGEST_EPISODE, {"success": is_docked}

    def observe(self) -> np.ndarray:
        return np.array([self.position, self.velocity], np.float32)

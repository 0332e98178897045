"""An environment on which a process can go through the motions of a run."""

from typing import Any

import gymnasium as gym
import numpy as np


class Trial(gym.Env[np.ndarray, Any]):
    """Episodes of four steps, in which nothing matters."""

    def __init__(self, is_continuous: bool) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (2,))
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if is_continuous else gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Gives a random observation."""
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.random(2, np.float32), {}

    def step(self, action: Any) -> Any:
        """Gives another, whatever the action."""
        self.steps += 1
        return self.np_random.random(2, np.float32), 1.0, self.steps == 4, False, {}

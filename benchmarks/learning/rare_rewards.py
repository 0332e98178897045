"""Small worlds whose rewards are rare, late or misleading, for the benchmark of defaults."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Lock(gym.Env):
    """Only one sequence of 25 moves pays. A wrong move goes back to its start."""

    LENGTH = 25
    observation_space = spaces.Discrete(LENGTH + 1)
    action_space = spaces.Discrete(3)

    def __init__(self) -> None:
        self.code = np.random.default_rng(0).integers(3, size=self.LENGTH)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.place = 0
        return self.place, {}

    def step(self, action: Any) -> tuple:
        self.place = self.place + 1 if action == self.code[self.place] else 0
        is_open = self.place == self.LENGTH
        return self.place, float(is_open), is_open, False, {}


class DeepSea(gym.Env):
    """After Osband et al. (2020). Each move to the right costs a little, and only 20 of them in a row pay.

    Which action goes right differs from cell to cell.
    """

    SIZE = 20
    observation_space = spaces.Discrete((SIZE + 1) ** 2)
    action_space = spaces.Discrete(2)

    def __init__(self) -> None:
        self.rightwards = np.random.default_rng(0).integers(2, size=(self.SIZE, self.SIZE))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.depth = self.column = 0
        return 0, {}

    def step(self, action: Any) -> tuple:
        goes_right = bool(action == self.rightwards[self.depth, self.column])
        self.depth += 1
        self.column = self.column + 1 if goes_right else max(self.column - 1, 0)
        reward = (self.column == self.SIZE) - goes_right * 0.01 / self.SIZE
        return self.depth * (self.SIZE + 1) + self.column, reward, self.depth == self.SIZE, False, {}


class Lure(gym.Env):
    """A corridor of 30 places, seen as one number. Leaving by its near end pays 0.05, and by its far end 1."""

    LENGTH = 30
    observation_space = spaces.Box(0, LENGTH, (1,))
    action_space = spaces.Discrete(3)  # back, stay, on

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.place = 2
        return np.float32([self.place]), {}

    def step(self, action: Any) -> tuple:
        self.place += int(action) - 1
        reward = {0: 0.05, self.LENGTH: 1.0}.get(self.place, 0.0)
        return np.float32([self.place]), reward, bool(reward), False, {}


class Detour(gym.Env):
    """A point in a square must go round a wall, to a goal on its other side. Nothing else pays."""

    GOAL = (-0.7, 0.7)
    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-0.8, -0.6, 2)
        return self.place.astype(np.float32), {}

    def step(self, action: Any) -> tuple:
        x, y = moved = np.clip(self.place + 0.08 * np.asarray(action), -1, 1)
        if abs(y) > 0.1 or x > 0.4:
            self.place = moved
        has_arrived = bool(np.linalg.norm(self.place - self.GOAL) < 0.25)
        return self.place.astype(np.float32), float(has_arrived), has_arrived, False, {}


WORLDS = {"Lock": (Lock, 100), "DeepSea": (DeepSea, 100), "Lure": (Lure, 60), "Detour": (Detour, 150)}


def make(name: str) -> gym.Env:
    """With its time limit."""
    world, limit = WORLDS[name]
    return gym.wrappers.TimeLimit(world(), limit)

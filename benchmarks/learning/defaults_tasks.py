"""The tasks of the benchmark of defaults, and the disguise that each wears. They need only their own simulators."""

import importlib
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.learning import rare_rewards


@dataclass(frozen=True)
class Task:
    env: str
    solved: float  # a mean return, in the task's own units
    steps: dict[str, int]  # each agent's budget
    reward_scale: float
    reward_shift: float = 0.0  # only where every episode is as long, as it would otherwise change the best policy
    episodes: int = 10  # in each evaluation


TUNING = {
    "cartpole": Task("CartPole-v1", 475, {"ppo": 100_000, "rainbow": 30_000}, 0.01),
    "pendulum": Task("Pendulum-v1", -250, {"ppo": 200_000, "sac": 10_000}, 30.0, 200.0),
    "lander": Task("LunarLander-v3", 200, {"ppo": 500_000, "rainbow": 150_000}, 0.003),
    "lake": Task("FrozenLake-v1", 0.6, {"ppo": 100_000, "rainbow": 50_000}, 100.0, episodes=100),
    "pole": Task("InvertedPendulum-v5", 950, {"ppo": 100_000, "sac": 10_000}, 20.0),
    "breakout": Task("MinAtar/Breakout-v1", 8, {"ppo": 300_000, "rainbow": 100_000}, 0.1, episodes=30),
    "cliff": Task("CliffWalking-v1", -20, {"ppo": 100_000, "rainbow": 30_000}, 0.02),
    "door": Task("MiniGrid-DoorKey-5x5-v0", 0.9, {"ppo": 100_000, "rainbow": 50_000}, 5.0),
    "car": Task("MountainCar-v0", -130, {"ppo": 300_000, "rainbow": 100_000}, 0.1),
    "smooth-car": Task("MountainCarContinuous-v0", 85, {"ppo": 200_000, "sac": 30_000}, 3.0),
    "lock": Task("Lock", 0.9, {"ppo": 100_000, "rainbow": 50_000}, 0.05),
}
HELD_OUT = {
    "acrobot": Task("Acrobot-v1", -100, {"ppo": 150_000, "rainbow": 50_000}, 50.0),
    "thruster": Task("LunarLanderContinuous-v3", 200, {"ppo": 500_000, "sac": 40_000}, 10.0),
    "big-lake": Task("FrozenLake8x8-v1", 0.6, {"ppo": 300_000, "rainbow": 150_000}, 0.02, episodes=100),
    "double-pole": Task("InvertedDoublePendulum-v5", 9100, {"ppo": 300_000, "sac": 20_000}, 0.001),
    "reacher": Task("Reacher-v5", -6, {"ppo": 300_000, "sac": 15_000}, 100.0, -50.0),
    "lava": Task("MiniGrid-LavaGapS6-v0", 0.85, {"ppo": 100_000, "rainbow": 50_000}, 5.0, episodes=30),
    "deep-sea": Task("DeepSea", 0.9, {"ppo": 200_000, "rainbow": 100_000}, 20.0),
    "lure": Task("Lure", 0.9, {"ppo": 100_000, "rainbow": 30_000}, 0.2),
    "detour": Task("Detour", 0.9, {"ppo": 200_000, "sac": 30_000}, 10.0),
}
TASKS = TUNING | HELD_OUT
TIME_LIMITS = {"CliffWalking-v1": 200, "MinAtar/Breakout-v1": 2000}  # they have none of their own


def _plain(env_id: str) -> gym.Env:
    if env_id in rare_rewards.WORLDS:
        return rare_rewards.make(env_id)
    if env_id.startswith("MinAtar/") and env_id not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    if env_id.startswith("MiniGrid-"):
        return importlib.import_module("minigrid.wrappers").ImgObsWrapper(gym.make(env_id))
    return gym.make(env_id, max_episode_steps=TIME_LIMITS.get(env_id))


class Hidden(gym.Env):
    """A task that no preset can recognise. It is no wrapper, so nothing leads to the environment inside.

    Each feature of a vector, or a whole grid, is scaled by 0.01 to 100 and shifted. Named states are renamed.
    """

    def __init__(self, task: str) -> None:
        self.task = TASKS[task]
        self.inner = _plain(self.task.env)
        self.action_space = self.inner.action_space
        space: Any = self.inner.observation_space
        generator = np.random.default_rng(list(task.encode()))
        if isinstance(space, spaces.Discrete):
            self.names = generator.permutation(space.n)
            self.observation_space = space
            return
        shape = space.shape if len(space.shape) == 1 else ()
        self.scale = 10 ** generator.uniform(-2, 2, shape)
        self.shift = self.scale * generator.normal(0, 3, shape)
        self.observation_space = spaces.Box(self._disguised(space.low), self._disguised(space.high))

    def _disguised(self, observation: Any) -> Any:
        if np.ndim(observation) == 0:
            return int(self.names[observation])
        return (self.scale * observation + self.shift).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self._disguised(self.inner.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple:
        observation, reward, terminated, truncated, _ = self.inner.step(action)
        reward = self.task.reward_scale * float(reward) + self.task.reward_shift
        return self._disguised(observation), reward, terminated, truncated, {}

    def close(self) -> None:
        self.inner.close()


def in_own_units(task: Task, mean_return: float, mean_length: float) -> float:
    """A return of the disguised task, as the plain one would have paid it."""
    return (mean_return - task.reward_shift * mean_length) / task.reward_scale

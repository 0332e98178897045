"""Tasks with memory, goals or batches, for the speed and learning benchmarks. They need no reverie."""

import gymnasium as gym
import numpy as np


def _without(env_id: str, velocities: list[int]) -> gym.Env:
    """The observation keeps its shape, as in RL Baselines3 Zoo."""
    env = gym.make(env_id)
    kept = np.ones(env.observation_space.shape, np.float32)
    kept[velocities] = 0
    return gym.wrappers.TransformObservation(env, lambda observation: observation * kept, env.observation_space)


def cartpole() -> gym.Env:
    return _without("CartPole-v1", [1, 3])


def pendulum() -> gym.Env:
    return _without("Pendulum-v1", [2])


class Cue(gym.Env):
    """Shows one of two cues once, and `delay` steps later pays 1 for naming it."""

    observation_space = gym.spaces.Box(0, 1, (3,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, delay: int = 20) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.t = 0
        return np.float32([self.cue == 0, self.cue == 1, 0]), {}

    def step(self, action: int) -> tuple:
        is_answer = self.t == self.delay
        self.t += 1
        return np.float32([0, 0, self.t == self.delay]), float(is_answer and action == self.cue), is_answer, False, {}


class _SucceedsAtTheEnd(gym.Wrapper):
    def step(self, action: np.ndarray) -> tuple:
        *step, terminated, truncated, info = self.env.step(action)
        return *step, terminated, truncated, {"is_success": bool(truncated and info["is_success"])}


def fetch_reach() -> gym.Env:
    """It needs `pip install gymnasium-robotics`. Only being at the goal in the last step counts as success."""
    return _SucceedsAtTheEnd(gym.make("gymnasium_robotics:FetchReach-v4"))


def cartpoles(num_envs: int = 1024) -> gym.vector.VectorEnv:
    """Gymnasium's batched NumPy class."""
    return gym.make_vec("CartPole-v1", num_envs, vectorization_mode="vector_entry_point")

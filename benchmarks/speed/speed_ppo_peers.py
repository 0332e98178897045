"""The peers of rows 11 to 13: sb3-contrib's recurrent and masked PPO, and two learners on a batch of CartPoles."""

import time
from importlib import metadata
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmarks import tasks
from benchmarks.speed.speed_rows import Row

_SAME_NAMES = ("n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "learning_rate", "ent_coef")


def _timed(model: Any, row: Row, package: str) -> dict[str, Any]:
    model.learn(row.warm_steps)
    warm_steps, warm_at = model.num_timesteps, time.time()
    model.learn(row.timed_steps, reset_num_timesteps=False)
    return {"speed": (model.num_timesteps - warm_steps) / (time.time() - warm_at), "version": metadata.version(package)}


def _shared(row: Row, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    return {name: row.settings[name] for name in _SAME_NAMES if name in row.settings} | {"seed": seed, "device": "cpu"}


def run_contrib(row: Row, seed: int) -> dict[str, Any]:
    from sb3_contrib import MaskablePPO, RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    settings = row.settings
    if "recurrent" in settings:
        env = VecNormalize(make_vec_env(tasks.cartpole, settings["num_envs"], seed=seed), gamma=settings["gamma"])
        network = {"net_arch": settings["hidden_sizes"], "activation_fn": torch.nn.ReLU, "ortho_init": False}
        network["lstm_hidden_size"] = settings["recurrent_size"]
        return _timed(
            RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=network, **_shared(row, seed)), row, "sb3-contrib"
        )

    class MaskFromInfo(gym.Wrapper):
        def reset(self, **options: Any) -> tuple:
            observation, self.info = self.env.reset(**options)
            return observation, self.info

        def step(self, action: int) -> tuple:
            *result, self.info = self.env.step(action)
            return *result, self.info

        def action_masks(self) -> np.ndarray:
            return self.info["action_mask"]

    env = make_vec_env(row.env, settings["num_envs"], seed=seed, wrapper_class=MaskFromInfo)
    return _timed(MaskablePPO("MlpPolicy", env, **_shared(row, seed)), row, "sb3-contrib")


def run_sb3_on_a_batch(row: Row, seed: int) -> dict[str, Any]:
    """It is handed the batch whole, and learns from the rows that only reset too, which costs it nothing."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecEnv

    games = tasks.cartpoles()

    class Batch(VecEnv):
        def reset(self) -> np.ndarray:
            return games.reset(seed=seed)[0]

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = actions

        def step_wait(self) -> tuple:
            observations, rewards, terminated, truncated, _ = games.step(self.actions)
            return observations, rewards, terminated | truncated, infos

        def get_attr(self, *_: Any) -> list[None]:
            return [None] * self.num_envs

        close = set_attr = env_method = env_is_wrapped = get_attr

    infos = [{} for _ in range(games.num_envs)]
    env = Batch(games.num_envs, games.single_observation_space, games.single_action_space)
    settings = _shared(row, seed) | {
        "batch_size": games.num_envs * row.settings["n_steps"] // row.settings["n_minibatches"]
    }
    network = {"net_arch": row.settings["hidden_sizes"], "activation_fn": torch.nn.ELU}
    return _timed(PPO("MlpPolicy", env, policy_kwargs=network, **settings), row, "stable-baselines3")


def run_rsl_rl(row: Row, seed: int) -> dict[str, Any]:
    """It has only continuous actions, so the sign of one is the push."""
    from rsl_rl.env import VecEnv
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    games, settings = tasks.cartpoles(), row.settings

    class Batch(VecEnv):
        num_envs, num_actions, device, cfg = games.num_envs, 1, "cpu", None
        max_episode_length = games.max_episode_steps
        latest = games.reset(seed=seed)[0]

        def get_observations(self) -> TensorDict:
            return TensorDict({"policy": torch.from_numpy(self.latest)}, [self.num_envs])

        def step(self, actions: torch.Tensor) -> tuple:
            self.latest, rewards, terminated, truncated, _ = games.step((actions[:, 0] > 0).long().numpy())
            ends = torch.from_numpy(terminated | truncated)
            return self.get_observations(), torch.from_numpy(rewards), ends, {"time_outs": torch.from_numpy(truncated)}

    network = {"class_name": "MLPModel", "hidden_dims": settings["hidden_sizes"], "obs_normalization": True}
    epochs = {"num_learning_epochs": settings["n_epochs"], "num_mini_batches": settings["n_minibatches"]}
    config = {
        "num_steps_per_env": settings["n_steps"],
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", "schedule": "adaptive", **epochs},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
    }
    runner, rollout = OnPolicyRunner(Batch(), config), games.num_envs * settings["n_steps"]
    runner.learn(row.warm_steps // rollout)
    warm_at = time.time()
    runner.learn(row.timed_steps // rollout)
    return {"speed": row.timed_steps / (time.time() - warm_at), "version": metadata.version("rsl-rl-lib")}

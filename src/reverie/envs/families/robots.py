"""Adapters for DeepMind Control (Tassa et al., 2018) and Meta-World (Yu et al., 2019)."""

import functools
import importlib
import types
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from reverie.core.errors import InputError
from reverie.envs.families.rendering import Cameras

META_WORLD_TIME_LIMIT = 200
VIDEO_SIZE = 384


class ActionRepeat(gym.Wrapper):
    """Repeats each action a number of times."""

    def __init__(self, env: gym.Env, times: int) -> None:
        if not (isinstance(times, int) and times >= 1):
            raise InputError(f"action_repeat must be a whole number of at least 1, got {times!r}.")
        super().__init__(env)
        self.times = times

    def step(self, action: Any) -> Any:
        """Takes the action until the repeats or the episode end, and sums the rewards."""
        total = 0.0
        for _ in range(self.times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward or 0)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class _CamerasOnly(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, cameras: Any, size: int, shadows: bool) -> None:
        super().__init__(env)
        self.make_cameras = functools.partial(Cameras, cameras=cameras, size=size, shadows=shadows)
        self.model = env.unwrapped.physics.model.ptr  # type: ignore[attr-defined]
        self.cameras = self.make_cameras(self.model)
        self.observation_space = gym.spaces.Dict(self.cameras.spaces)

    def observation(self, observation: Any) -> Any:
        physics = self.env.unwrapped.physics  # type: ignore[attr-defined]
        if physics.model.ptr is not self.model:  # a composer task compiles a new model for each episode
            self.cameras.close()
            self.model = physics.model.ptr
            self.cameras = self.make_cameras(self.model)
        return self.cameras.look(self.model, physics.data.ptr)

    def close(self) -> None:
        self.cameras.close()
        super().close()


def adapt_dm_control(
    env: gym.Env, action_repeat: int = 1, cameras: Any = (), image_size: int = 84, shadows: bool = False
) -> gym.Env:
    """Adds action repeat to a DeepMind Control task, and with `cameras` observes their images instead."""
    env = ActionRepeat(env, action_repeat)
    return env if cameras in ((), [], "") else _CamerasOnly(env, cameras, image_size, shadows)


def mend_quadruped() -> None:
    """The dm_control that goes with Meta-World's MuJoCo calls `np.in1d`, which NumPy 2.4 has dropped.

    Only that one module is given it back.
    """
    numpy = types.ModuleType("numpy")
    vars(numpy).update(in1d=np.isin, __getattr__=functools.partial(getattr, np))
    vars(importlib.import_module("dm_control.suite.quadruped"))["np"] = numpy


class MetaWorldTask(gym.Env):
    """One task, with a new layout for each seed. By default success pays 1 and ends the episode.

    The observation is the full state, or with `cameras` their images and the hand's position and opening.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 40}  # noqa: RUF012  Gymnasium's own declaration

    def __init__(
        self, task: str, reward: str = "sparse", cameras: Any = (), image_size: int = 84, render_mode: str | None = None
    ) -> None:
        self.render_mode = render_mode
        if reward not in ("sparse", "dense"):
            raise InputError(f"reward must be sparse or dense, got {reward!r}.")
        self.task = task
        self.is_sparse = reward == "sparse"
        simulator = importlib.import_module("metaworld.env_dict").ALL_V3_ENVIRONMENTS[task]()
        self.simulator = simulator
        # Otherwise it cycles through 50 fixed layouts whatever the seed, and hides the goal.
        simulator._freeze_rand_vec = False
        simulator.seeded_rand_vec = True
        simulator._set_task_called = True
        simulator._partially_observable = False
        vars(simulator).pop("sawyer_observation_space", None)
        self.cameras = None if cameras in ((), [], "") else Cameras(simulator.model, cameras, image_size)
        self.viewer: Cameras | None = None
        self.action_space = gym.spaces.Box(-1, 1, (4,), np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, simulator.observation_space.shape, np.float64)
        if self.cameras:
            hand = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
            self.observation_space = gym.spaces.Dict(self.cameras.spaces | {"proprioception": hand})

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Starts an episode with a layout drawn from the seed."""
        super().reset(seed=seed)
        self.simulator.seed(int(self.np_random.integers(2**31)))
        self.state, _ = self.simulator.reset()
        return self._observe(), {}

    def step(self, action: Any) -> Any:
        """Takes one step, and reports `success` in its info."""
        self.state, reward, _, truncated, info = self.simulator.step(action)
        success = bool(info["success"])
        reward = float(success if self.is_sparse else reward)
        return self._observe(), reward, success and self.is_sparse, truncated, {"success": success}

    def _observe(self) -> Any:
        if self.cameras is None:
            return self.state.copy()
        return self.cameras.look(self.simulator.model, self.simulator.data) | {"proprioception": self.state[:4].copy()}

    def render(self) -> Any:
        """The corner camera's picture, for videos."""
        self.viewer = self.viewer or Cameras(self.simulator.model, "corner", VIDEO_SIZE)
        return self.viewer.look(self.simulator.model, self.simulator.data)["corner"][::-1, ::-1]  # it hangs upside down

    def expert_action(self) -> np.ndarray:
        """What Meta-World's scripted expert, which sees the full state, would do now."""
        expert = importlib.import_module("metaworld.policies").ENV_POLICY_MAP[self.task]()
        with warnings.catch_warnings(action="ignore"):  # that its gains exceed the bounds, which the clip mends
            return np.clip(expert.get_action(self.state.copy()), -1, 1).astype(np.float32)

    def close(self) -> None:
        """Frees the cameras and the simulator."""
        for cameras in filter(None, (self.cameras, self.viewer)):
            cameras.close()
        self.simulator.close()


def register_meta_world() -> None:
    """Registers each Meta-World task as `metaworld/TASK`."""
    for task in importlib.import_module("metaworld.env_dict").ALL_V3_ENVIRONMENTS:
        if f"metaworld/{task}" not in gym.registry:
            entry_point = f"{__name__}:MetaWorldTask"
            gym.register(
                f"metaworld/{task}", entry_point, max_episode_steps=META_WORLD_TIME_LIMIT, kwargs={"task": task}
            )

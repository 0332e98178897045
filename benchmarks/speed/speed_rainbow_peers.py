"""Tianshou's and CleanRL's Rainbow, each with its own loop, replay and noisy layers, on a row's network."""

import ast
import statistics
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.speed.speed_rows import Row

ATOMS = 51
CONVOLUTIONS = {"grid": [(16, 3, 1)], "data_efficient": [(32, 5, 5), (64, 5, 5)]}


class Stopwatch(gym.Wrapper):
    """Notes the time of every step, and the return of every episode, in lists that all copies share."""

    def __init__(self, env: gym.Env, times: list[float], returns: list[float]) -> None:
        super().__init__(gym.wrappers.RecordEpisodeStatistics(env))
        self.times, self.returns = times, returns

    def step(self, action: Any) -> Any:
        self.times.append(time.time())
        *result, info = self.env.step(action)
        if "episode" in info:
            self.returns.append(float(info["episode"]["r"]))
        return *result, {}

    def reset(self, **options: Any) -> Any:
        return self.env.reset(**options)[0], {}


class Measurement:
    def __init__(self, row: Row) -> None:
        self.row, self.total = row, row.warm_steps + row.timed_steps
        self.times: list[float] = []
        self.returns: list[float] = []
        torch.set_num_threads(1)

    def make_env(self) -> gym.Env:
        if self.row.env.startswith("ALE/"):
            import ale_py

            gym.register_envs(ale_py)
            env = gym.make(self.row.env, frameskip=1, repeat_action_probability=0.0, obs_type="grayscale")
            env = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)
        else:
            from minatar.gym import register_envs

            if self.row.env not in gym.registry:
                register_envs()
            env = gym.make(self.row.env)
            space = gym.spaces.Box(0, 1, env.observation_space.shape[::-1], np.bool_)
            env = gym.wrappers.TransformObservation(env, np.transpose, space)
        return Stopwatch(env, self.times, self.returns)

    def result(self, version: str) -> dict[str, Any]:
        warm_at = self.times[self.row.warm_steps]
        speed = self.row.timed_steps / (self.times[self.total] - warm_at)
        return {"speed": speed, "return": statistics.fmean(self.returns[-5:]), "version": version}


class Network(nn.Module):
    def __init__(self, settings: dict[str, Any], env: gym.Env, noisy_linear: type[nn.Module]) -> None:
        super().__init__()
        self.brightest = float(env.observation_space.high.max())
        self.trunk, channels = nn.Sequential(), env.observation_space.shape[0]
        for outputs, kernel, stride in CONVOLUTIONS[settings["image_encoder"]]:
            self.trunk.extend([nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()])
            channels = outputs
        features = self.trunk.append(nn.Flatten())(torch.zeros(1, *env.observation_space.shape)).shape[1]

        def layers(*widths: int) -> list[nn.Module]:
            pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
            return [part for pair in pairs for part in (noisy_linear(*pair, settings["noisy_sigma"]), nn.ReLU())]

        shared = [features, *settings["hidden_sizes"]]
        self.trunk.extend(layers(*shared))
        self.value, self.advantage = (
            nn.Sequential(*layers(shared[-1], *settings["stream_sizes"], outputs)[:-1])
            for outputs in (ATOMS, int(env.action_space.n) * ATOMS)
        )

    def forward(self, images: Tensor) -> Tensor:
        features = self.trunk(images / self.brightest)
        advantage = self.advantage(features).unflatten(1, (-1, ATOMS))
        return (self.value(features)[:, None] + advantage - advantage.mean(1, keepdim=True)).softmax(2)


def run_tianshou(row: Row, seed: int) -> dict[str, Any]:
    from tianshou.algorithm import RainbowDQN
    from tianshou.algorithm.modelfree.c51 import C51Policy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, PrioritizedVectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.discrete import NoisyLinear
    from tianshou.utils.torch_utils import policy_within_training_step

    class Model(Network):
        def forward(self, observations: Any, state: Any = None, info: Any = None) -> Any:
            return super().forward(torch.as_tensor(observations, device=row.device).float()), state

    torch.manual_seed(seed)
    measurement, settings = Measurement(row), row.settings
    env, envs = measurement.make_env(), DummyVectorEnv([measurement.make_env] * settings["num_envs"])
    policy = C51Policy(
        Model(settings, env, NoisyLinear), env.action_space, v_min=settings["v_min"], v_max=settings["v_max"]
    ).to(row.device)
    algorithm = RainbowDQN(
        policy=policy,
        optim=AdamOptimizerFactory(lr=settings["learning_rate"]),
        n_step_return_horizon=settings["n_steps"],
        target_update_freq=settings["target_update_interval"] // settings["train_freq"],
    ).to(row.device)
    # Whole stacks are stored: more memory than Tianshou's one-frame mode, but faster to sample.
    buffer = PrioritizedVectorReplayBuffer(settings["buffer_size"], len(envs), alpha=0.5, beta=0.4)
    collector = Collector(algorithm, envs, buffer)
    collector.reset()
    collector.collect(n_step=settings["learning_starts"], random=True)
    with policy_within_training_step(policy):
        while len(measurement.times) <= measurement.total:
            collector.collect(n_step=settings["train_freq"])
            algorithm.update(buffer, settings["batch_size"])
    return measurement.result(metadata.version("tianshou"))


def run_cleanrl(row: Row, seed: int, checkout: Path) -> dict[str, Any]:
    """Runs the script's own main block, with the row's environment and network in place of its fixed ones."""
    measurement, settings = Measurement(row), row.settings
    script = checkout / "cleanrl" / "rainbow_atari.py"
    *definitions, main_block = ast.parse(script.read_text()).body
    sys.path.insert(0, str(checkout))
    names = vars(sys.modules["__main__"])
    exec(compile(ast.Module(definitions, []), script, "exec"), names)

    class Model(Network):
        def __init__(self, envs: Any, atoms: int, v_min: float, v_max: float) -> None:
            super().__init__(settings, envs.envs[0], names["NoisyLinear"])
            self.v_min, self.v_max, self.delta_z = v_min, v_max, (v_max - v_min) / (atoms - 1)
            self.register_buffer("support", torch.linspace(v_min, v_max, atoms))
            self.noisy_layers = [layer for layer in self.modules() if isinstance(layer, names["NoisyLinear"])]

        def reset_noise(self) -> None:
            for layer in self.noisy_layers:
                layer.reset_noise()

    names |= {"NoisyDuelingDistributionalNetwork": Model, "make_env": lambda *_: measurement.make_env}
    flags = {name: settings[name] for name in ("learning_rate", "buffer_size", "batch_size", "learning_starts")}
    flags |= {"n_step": settings["n_steps"], "train_frequency": settings["train_freq"], "seed": seed}
    # Its steps include one for each reset.
    flags |= {"target_network_frequency": settings["target_update_interval"], "total_timesteps": measurement.total + 50}
    sys.argv[1:] = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    sys.argv.append("--cuda" if row.device == "cuda" else "--no-cuda")
    exec(compile(ast.Module([main_block], []), script, "exec"), names)
    return measurement.result("rainbow_atari.py")

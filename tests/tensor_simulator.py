"""A stand-in for the simulators that answer in tensors. It is apart, as other toys' workers start without torch."""

import dataclasses
import types

import numpy as np
import torch
from gymnasium import spaces
from real_habits import Script


@dataclasses.dataclass
class Box:
    shape: tuple
    dtype: str = "float32"
    low: float = -np.inf
    high: float = np.inf


@dataclasses.dataclass
class Dict:
    spaces: dict


class Lab:
    """Tensors in buffers that it overwrites, in the manner of Isaac Lab and mjlab. `final` names its info's key."""

    is_vector_env = True
    device = "cpu"

    def __init__(self, make=Script, count=3, final=None, auto_reset=True, device="cpu", **options):
        self.envs = [make(n, **options) if make is Script else make(**options) for n in range(count)]
        self.num_envs, self.final, self.device = count, final, device
        self.cfg = types.SimpleNamespace(auto_reset=auto_reset)
        shape = self.envs[0].observation_space.shape
        self.single_observation_space = Dict({"policy": Box(shape)})
        self.single_action_space = self.envs[0].action_space
        self.buffer, self.extras = torch.zeros(count, *shape, device=device), {}

    def reset(self, *, seed=None, env_ids=None):
        for row in range(self.num_envs) if env_ids is None else env_ids.tolist():
            self.buffer[row] = torch.tensor(self.envs[row].reset(seed=seed and seed + row)[0])
        return {"policy": self.buffer}, self.extras

    def step(self, actions):
        assert actions.device == self.buffer.device
        is_discrete = isinstance(self.single_action_space, spaces.Discrete)
        chosen = actions.tolist() if is_discrete else np.float32(actions.tolist())
        results = [env.step(action) for env, action in zip(self.envs, chosen, strict=True)]
        seen, rewards, terminated, truncated = (
            torch.tensor(np.array(column), device=self.device) for column in list(zip(*results, strict=True))[:4]
        )
        self.buffer[:] = seen
        if (ended := terminated | truncated).any() and self.cfg.auto_reset:
            if self.final:  # and it stays there, stale, until the next episode ends
                self.extras[self.final] = {"policy": torch.where(ended[:, None], seen, torch.nan)}
            self.reset(env_ids=ended.nonzero()[:, 0])
        self.extras["log"] = {"Episode/height": torch.tensor(0.5)}
        return {"policy": self.buffer}, rewards.float(), terminated, truncated, self.extras

    def close(self):
        pass

"""Environments as people really have them: batched in each dialect, masked in each convention, and partly hidden."""

import types

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from toy_envs import Toy


class Script(Toy):
    """Shows its number, its episode and its step, whatever the seed. Episodes differ in length and in how they end."""

    observation_space = spaces.Box(0, 1e6, (3,), np.float32)

    def __init__(self, number=0, **options):
        super().__init__(**options)
        self.number, self.episodes = number, 0

    def observe(self):
        self.episodes += self.t == 0
        return np.float32([self.number, self.episodes, self.t])

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"success": result[2], "costs": {"time": self.t}}

    def outcome(self, action):
        is_over = self.t > (self.number + self.episodes) % 4
        return action + self.t / 8, is_over and self.episodes % 2 == 1, is_over and self.episodes % 4 != 1


def vector(mode, make=Script, count=3, *, bare=False, **options):
    """A wrapper keeps a runner from resetting single rows, so the mode is met as it is."""
    makers = [lambda n=n: make(n, **options) if make is Script else make(**options) for n in range(count)]
    env = SyncVectorEnv(makers, autoreset_mode=AutoresetMode[mode], copy=False)
    return env if bare else VectorWrapper(env)


class Scheduler(Toy):
    """Raises on a job that is not ready. The best one is the ready job with the highest number."""

    action_space = spaces.Discrete(5, start=1)

    def __init__(self, convention="info", choices=None):
        self.convention = convention
        if choices:
            self.action_space = spaces.MultiDiscrete(choices)
        self.choices = choices or [5]
        size = sum(self.choices)
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        if convention == "observation":
            self.observation_space = spaces.Dict(jobs=self.observation_space, action_mask=spaces.MultiBinary(size))
        if convention == "method":
            self.action_masks = lambda: tuple(np.int8(part) for part in self.ready)

    def observe(self):
        self.ready = [self.np_random.permutation(count) < self.np_random.integers(1, count) for count in self.choices]
        if self.t == 7:  # nothing is left to do
            self.ready = [0 * part for part in self.ready]
        self.mask = np.concatenate(self.ready).astype(np.int8)
        jobs = super().observe()
        return {"jobs": jobs, "action_mask": self.mask} if self.convention == "observation" else jobs

    def info(self):
        return {"action_mask": self.mask} if self.convention == "info" else {}

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()

    def outcome(self, action):
        picked = np.ravel(action - self.action_space.start)
        if not all(ready[job] for ready, job in zip(self.ready, picked, strict=True)):
            raise RuntimeError(f"job {action} is not ready")
        return float(picked.sum()), self.t == 7, self.t == 5 and self.np_random.random() < 0.5


class Privileged(Toy):
    """The critic's key tells what the next step will pay, whatever the action."""

    observation_space = spaces.Dict(
        policy=spaces.Box(-1, 1, (2,), np.float32),
        critic=spaces.Dict(pay=spaces.Box(-1, 1, (1,), np.float32), map=spaces.Box(0, 255, (6, 6, 1), np.uint8)),
    )

    def observe(self):
        self.pay = self.np_random.choice([-1, 1], 1).astype(np.float32)
        picture = self.np_random.integers(256, size=(6, 6, 1), dtype=np.uint8)
        return {"policy": super().observe(), "critic": {"pay": self.pay, "map": picture}}

    def outcome(self, action):
        return float(self.pay[0]), True, False


class Cue(Toy):
    """Shows a cue once, and `delay` steps later pays 1 for naming it."""

    def __init__(self, delay=3):
        self.delay = delay

    def observe(self):
        self.cue = self.cue if self.t else int(self.np_random.integers(2))
        return np.float32([0, self.t == self.delay] if self.t else [2 * self.cue - 1, 0])

    def outcome(self, action):
        return float(self.t > self.delay and action == self.cue), self.t > self.delay, False

    def expert_action(self):
        return self.cue if self.t == self.delay else 0


class Levels(Toy):
    """Its level shows in its observations and rewards at once, and lies where no snapshot can see it."""

    def __init__(self, **options):
        super().__init__(**options)
        self.hidden = types.SimpleNamespace(level=1, at_start=1)

    def raise_level(self, by=1):
        self.hidden.level += by
        return self.hidden.level

    def observe(self):
        self.hidden.at_start = self.hidden.at_start if self.t else self.hidden.level
        return super().observe() / (self.hidden.level + self.hidden.at_start)

    def outcome(self, action):
        return float(action * self.hidden.level), False, self.t >= 23


class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 100


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

"""A machine that keeps a record of every call, and can fail, be stopped or be corrected at given commands."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from reverie import Halt

CALLS = []


class Arm(gym.Env):
    """Episodes of `length` steps. The observation is the number of the command, over 1000, and the step."""

    observation_space = spaces.Box(-1, 1000, (2,), np.float32)

    def __init__(self, continuous=False, length=5, pause=0.0, faults=(), bad_resets=(), stop_at=0, declares=True):
        self.action_space = spaces.Box(-2, 2, (1,)) if continuous else spaces.Discrete(3)
        self.metadata = {"hardware": declares}
        self.length, self.pause, self.faults, self.bad_resets, self.stop_at = length, pause, faults, bad_resets, stop_at
        self.commands = self.resets = 0
        CALLS.append("connect")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        CALLS.append("reset")
        self.resets += 1
        if self.resets in self.bad_resets:
            raise TimeoutError("homing failed")
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        CALLS.append("step")
        self.commands += 1
        self.t += 1
        time.sleep(self.pause)
        if self.commands == self.stop_at:
            os.kill(os.getpid(), signal.SIGINT)
        if self.commands in self.faults:
            if self.commands % 2:
                raise TimeoutError("no answer")
            return None, 0.0, False, False, {}
        return self.observe(), 1.0, False, self.t == self.length, self.report(action)

    def observe(self):
        return np.array([self.commands / 1000, self.t], np.float32)

    def report(self, action):
        return {}

    def set_speed(self, speed):
        CALLS.append(f"speed {speed}")
        return speed

    def close(self):
        CALLS.append("close")


class Helped(Arm):
    """In every second episode, an operator gives steps 3 and 4. Each episode succeeds at step 2 only, unless helped."""

    def __init__(self, form="hil-serl", correction=1.5, **options):
        super().__init__(**options)
        self.form = form
        self.correction = np.float32([correction]) if isinstance(self.action_space, spaces.Box) else 2

    def report(self, action):
        is_helped = self.resets % 2 == 0
        info = {"success": self.t == 2 or (is_helped and self.t == 5)}
        takes_over = is_helped and self.t in (3, 4)
        if self.form == "lerobot":
            return info | {"is_intervention": takes_over, "teleop_action": self.correction}
        return info | ({"intervene_action": self.correction} if takes_over else {})


class Guarded(Arm):
    def step(self, action):
        if self.commands == 3:
            raise Halt("protective stop")
        return super().step(action)

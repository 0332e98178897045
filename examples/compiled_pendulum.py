"""Swing a pendulum up and hold it there, as a compiled environment.

    reverie train ppo examples/compiled_pendulum.py:Pendulum

A uniform rod turns about one end, and its angle is zero when it is upright:

    angular acceleration = 3 g sin(angle) / (2 length) + 3 torque / (mass length²)

The constants and the cost are those of Gymnasium's Pendulum-v1.
"""

import math

import numpy as np
from gymnasium.spaces import Box

import reverie

TIME_STEP = 0.05  # seconds
MASS = 1.0  # kilograms
LENGTH = 1.0  # metres
TOP_SPEED = 8.0  # radians a second


class Pendulum(reverie.CompiledEnv):
    observation_space = Box(-TOP_SPEED, TOP_SPEED, (3,))
    action_space = Box(-2, 2, (1,))  # newton metres
    max_episode_steps = 200

    def __init__(self, gravity: float = 10.0) -> None:
        self.gravity = gravity
        self.angle = 0.0
        self.speed = 0.0

    def start(self, rng: np.random.Generator) -> None:
        self.angle = rng.uniform(-math.pi, math.pi)
        self.speed = rng.uniform(-1.0, 1.0)

    def advance(self, action: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
        torque = action[0]
        from_upright = (self.angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_upright**2 + 0.1 * self.speed**2 + 0.001 * torque**2
        acceleration = 3 * self.gravity / (2 * LENGTH) * math.sin(self.angle) + 3 / (MASS * LENGTH**2) * torque
        self.speed = min(max(self.speed + acceleration * TIME_STEP, -TOP_SPEED), TOP_SPEED)
        self.angle += self.speed * TIME_STEP
        return -cost, False

    def observe(self, out: np.ndarray) -> None:
        out[0], out[1], out[2] = math.cos(self.angle), math.sin(self.angle), self.speed

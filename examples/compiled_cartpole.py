"""Balance a pole on a cart, as a compiled environment.

    reverie train ppo examples/compiled_cartpole.py:CartPole

The equations are from Barto, Sutton and Anderson (1983), "Neuronlike adaptive elements that can solve difficult
learning control problems", without friction. The constants and limits are those of Gymnasium's CartPole-v1.
"""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

import reverie

TIME_STEP = 0.02  # seconds
GRAVITY = 9.8
CART_MASS = 1.0  # kilograms
POLE_MASS = 0.1
HALF_LENGTH = 0.5  # metres
PUSH = 10.0  # newtons
TRACK_END = 2.4  # metres from the middle
FALLEN = math.radians(12)


class CartPole(reverie.CompiledEnv):
    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Discrete(2)  # push left, push right
    max_episode_steps = 500

    def __init__(self) -> None:
        self.position = self.velocity = self.angle = self.spin = 0.0

    def start(self, rng: np.random.Generator) -> None:
        self.position, self.velocity = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)
        self.angle, self.spin = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        sin, cos = math.sin(self.angle), math.cos(self.angle)
        mass = CART_MASS + POLE_MASS
        drive = ((PUSH if action == 1 else -PUSH) + POLE_MASS * HALF_LENGTH * self.spin**2 * sin) / mass
        turning = (GRAVITY * sin - cos * drive) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass))
        acceleration = drive - POLE_MASS * HALF_LENGTH * turning * cos / mass
        self.position += self.velocity * TIME_STEP
        self.velocity += acceleration * TIME_STEP
        self.angle += self.spin * TIME_STEP
        self.spin += turning * TIME_STEP
        return 1.0, abs(self.position) > TRACK_END or abs(self.angle) > FALLEN

    def observe(self, out: np.ndarray) -> None:
        out[0], out[1], out[2], out[3] = self.position, self.velocity, self.angle, self.spin

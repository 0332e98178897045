"""Fly a quadrotor to a point and hover there, as a compiled environment.

    reverie train ppo examples/compiled_quadrotor.py:Quadrotor --steps 300k

It is a rigid body with four rotors in an X, each of which follows its command with a lag. It starts off-centre, tilted
and moving, in a wind that it cannot see. The equations are Newton's and Euler's, as in Mahony, Kumar and Corke (2012),
"Multirotor aerial vehicles: modeling, estimation, and control of quadrotor".

A step earns 1 at the target, and less further away. Leaving the room or turning over ends the episode.
"""

import math

import numpy as np
from gymnasium.spaces import Box

import reverie

TIME_STEP = 0.005  # seconds
SUBSTEPS = 4  # so the rotors get 50 commands a second
GRAVITY = 9.81
ARM = 0.12  # metres along each axis, from the centre to a rotor
TWIST = 0.016  # newton metres of yaw for a newton of thrust
LAG = 0.03  # seconds
DRAG = 0.15  # newtons for a metre a second of airspeed
ROOM = 3.0  # metres from the target
INERTIA = np.array([0.008, 0.008, 0.014])
# The torque about each of the body's axes from a newton of each rotor.
MIXER = np.array([[ARM, ARM, -ARM, -ARM], [-ARM, ARM, ARM, -ARM], [TWIST, -TWIST, TWIST, -TWIST]])


def turned(attitude: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The rotation matrix after a turn about the body's own axes, by Rodrigues' formula."""
    x, y, z = angles
    angle = math.sqrt(x * x + y * y + z * z) + 1e-12
    skew = np.array([[0.0, -z, y], [z, 0.0, -x], [-y, x, 0.0]]) / angle
    return attitude + attitude @ (math.sin(angle) * skew + (1 - math.cos(angle)) * (skew @ skew))


class Quadrotor(reverie.CompiledEnv):
    observation_space = Box(-np.inf, np.inf, (22,))
    action_space = Box(-1, 1, (4,))  # each rotor's thrust, from half to one and a half times that of a hover
    max_episode_steps = 250
    info_keys = ("distance",)

    def __init__(self, mass: float = 0.8, wind: float = 1.0) -> None:
        self.mass = mass
        self.wind_speed = wind
        self.position = np.zeros(3)  # from the target
        self.velocity = np.zeros(3)
        self.attitude = np.eye(3)
        self.spin = np.zeros(3)  # about the body's axes
        self.thrust = np.zeros(4)
        self.wind = np.zeros(3)

    @property
    def hover_thrust(self) -> float:
        return self.mass * GRAVITY / 4

    @property
    def distance(self) -> float:
        return np.linalg.norm(self.position)

    @property
    def success(self) -> bool:
        return self.distance < 0.2 and np.linalg.norm(self.velocity) < 0.3

    def start(self, rng: np.random.Generator) -> None:
        tilt = np.zeros(3)
        for axis in range(3):
            self.position[axis] = rng.uniform(-1.0, 1.0)
            self.velocity[axis] = rng.uniform(-0.5, 0.5)
            self.spin[axis] = rng.uniform(-0.5, 0.5)
            self.wind[axis] = rng.normal(0.0, self.wind_speed)
            tilt[axis] = rng.uniform(-0.3, 0.3)
        self.attitude = turned(np.eye(3), tilt)
        self.thrust[:] = self.hover_thrust

    def advance(self, action: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
        command = self.hover_thrust * (1 + action / 2)
        for _ in range(SUBSTEPS):
            self.integrate(command)
        reward = 1 / (1 + 2 * self.distance) - 0.01 * np.linalg.norm(self.spin)
        return reward, self.distance > ROOM or self.attitude[2, 2] < 0

    def integrate(self, command: np.ndarray) -> None:
        self.thrust += (command - self.thrust) * (TIME_STEP / LAG)
        force = self.attitude[:, 2] * self.thrust.sum() + DRAG * (self.wind - self.velocity)
        force[2] -= self.mass * GRAVITY
        p, q, r = self.spin
        along_x, along_y, along_z = INERTIA * self.spin
        gyroscopic = np.array([q * along_z - r * along_y, r * along_x - p * along_z, p * along_y - q * along_x])
        self.spin += (MIXER @ self.thrust - gyroscopic) / INERTIA * TIME_STEP
        self.velocity += force / self.mass * TIME_STEP
        self.position += self.velocity * TIME_STEP
        self.attitude = turned(self.attitude, self.spin * TIME_STEP)

    def observe(self, out: np.ndarray) -> None:
        out[0:3] = self.position
        out[3:6] = self.velocity
        out[6:15] = self.attitude.ravel()
        out[15:18] = self.spin
        out[18:22] = self.thrust / self.hover_thrust - 1

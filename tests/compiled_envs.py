"""Compiled environments in the styles that people write, and some that go wrong."""

import dataclasses
import enum
import math
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import reverie

MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]
PRICES = {0: 1, 1: 2.5, 2: 0.5, 3: 4}
SETTINGS = {"drag": 0.1, "name": "calm"}
GAIN = np.array([[1.0, 0.2], [-0.2, 1.0]], np.float32)


class Phase(enum.IntEnum):
    OUT = 0
    BACK = 1


class Limits(NamedTuple):
    low: float
    high: float


@dataclasses.dataclass
class Body:
    mass: float = 2.0

    def weight(self, gravity=9.8):
        return self.mass * gravity


def squash(x, scale=1.0):
    return math.tanh(x / scale)


@numba.njit
def second(values):
    return values[1]


def pull(env, body):
    env.pulls += 1
    return body.mass / 100


class Walk(reverie.CompiledEnv):
    """Its state is a few numbers, one of which outlasts an episode."""

    observation_space, action_space, max_episode_steps = Box(-np.inf, np.inf, (2,)), Discrete(3, start=-1), 20
    info_keys = ("cost", "distance")
    stride = 1

    def __init__(self, goal=3.0):
        self.goal, self.x, self.episodes, self.cost, self.success = goal, 0, 0, 0, False
        self.mode = "calm"

    def start(self, rng):
        self.x, self.success = rng.uniform(-1, 1), False
        self.episodes += 1

    @property
    def distance(self):
        return abs(self.goal - self.x)

    def advance(self, action, rng):
        self.x += self.stride * action + rng.normal(0, 0.1)
        if self.mode == "windy":
            self.x -= 0.5
        self.cost = abs(action) / 2
        self.success = self.distance < 0.5
        return -self.distance, self.success

    def observe(self, out):
        out[:] = self.x, self.episodes

    def action_masks(self):
        return [self.x > -2, True, True]

    def set_level(self, goal, mode="calm"):
        self.goal, self.mode = goal, mode
        return self.episodes


class Glide(Walk):
    """Continuous, with inheritance, helpers and settings."""

    action_space = Box(np.float32([-1, 0]), np.float32([3, 0.1]))
    LIMITS = Limits(-5, 5.0)

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode, self.body, self.pulls, self.phase, self.window = render_mode, Body(), 0, Phase.OUT, None

    @staticmethod
    def half(x):
        return x / 2

    @classmethod
    def top(cls):
        return cls.LIMITS.high

    def start(self, rng):
        super().start(rng)
        self.wind = (rng.random(), rng.integers(3))  # first set here
        self.phase = Phase.BACK if rng.integers(0, 2) else Phase.OUT

    def advance(self, action, rng):
        push, brake = action
        if self.render_mode == "human":
            self.render()
        assert push <= self.action_space.high[0], f"too hard: {push:.2f}"
        self.x = np.clip(self.x + squash(push, scale=2) - SETTINGS["drag"] * self.wind[0], self.LIMITS.low, self.top())
        self.x -= pull(self, self.body) + self.half(brake) + 2**-self.episodes + self.body.weight() / 1000
        reward, done = Walk.advance(self, 0, rng)
        if self.phase == Phase.BACK:
            return 0, done
        return reward + second(action) + max(0, min(push, 1)) + float(type(self).stride), done

    def render(self):
        import matplotlib  # noqa: F401

        self.window = object()


class Arrays(reverie.CompiledEnv):
    """Assignment binds names as in Python: an earlier array stays as it was, and a view stays a view."""

    max_episode_steps = 7

    def __init__(self, size=2):
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (5, size), np.float64), Box(-1, 1, (size,))
        self.position, self.earlier, self.counts = np.zeros(size, np.float32), np.zeros(size), np.zeros(size, int)
        self.state = np.zeros(2 * size)
        self.head = self.state[:size]
        self.a, self.b = np.ones(size), np.zeros(size)

    def start(self, rng):
        fresh = np.zeros(4)
        self.state = fresh
        self.head = self.state[:2]
        fresh[0] = rng.normal()
        self.position = np.array([rng.random(), 0])
        self.counts = np.zeros(2, dtype=int)

    def advance(self, action, rng):
        old = self.position
        self.earlier = self.position
        self.position = self.position + GAIN @ np.clip(action, -0.5, 0.5)
        self.a, self.b = self.b, self.a
        self.head += action
        self.counts[int(action[0] > 0)] += 1
        moved = (
            np.linalg.norm(old - self.position) + np.dot(action, action) + np.concatenate([abs(old), [1, 0.5]]).sum()
        )
        return moved + sum([x**2 for x in self.head]), np.any(self.counts > 4)

    def observe(self, out):
        out[0], out[1], out[2] = self.position, self.earlier, self.state[:2]
        out[3] = self.a
        out[-1, :] = [self.counts[0], 0.5]


class Grid(reverie.CompiledEnv):
    """A picture, a large table that is only read, and one that is written."""

    observation_space, action_space, max_episode_steps = Box(0, 255, (8, 9, 3), np.uint8), Discrete(4), 9

    def __init__(self):
        self.heights = np.arange(1600.0).reshape(40, 40)
        self.visits = np.zeros((40, 40))
        self.cell = (0, 0)
        self.walls = {(1, 1), (2, 3)}

    def start(self, rng):
        self.cell = (rng.integers(8), rng.integers(9))

    def advance(self, action, rng):
        dy, dx = MOVES[action]
        cell = ((self.cell[0] + dy) % 8, (self.cell[1] + dx) % 9)
        if cell not in self.walls:
            self.cell = cell
        self.visits[self.cell] += 1
        self.visits[self.visits > 3] = 1
        return self.heights[self.cell] / self.visits[self.cell] - PRICES[action], False

    def observe(self, out):
        y, x = self.cell
        out[y, x, 0] = 255
        out[:, x, 2] = 7


class Nested(reverie.CompiledEnv):
    observation_space = Dict(
        cell=Discrete(5, start=2),
        flags=MultiBinary(3),
        more=Tuple((MultiDiscrete([2, 3]), Box(-9, 9, (2,), np.int16))),
        action_mask=Box(0, 1, (11,), np.int8),
    )
    action_space = Dict(
        turn=MultiDiscrete([2, 3], start=[1, -1]), press=MultiBinary(2), pick=Discrete(2), far=Box(0, 200, (1,), int)
    )
    max_episode_steps = 5

    def __init__(self):
        self.cell, self.flags = 2, np.zeros(3, bool)

    def start(self, rng):
        self.cell = rng.integers(2, 7)
        self.flags.fill(False)

    def advance(self, action, rng):
        self.flags[:2] = action["press"] == 1
        self.cell = 2 + (self.cell + action["turn"][1] + action["pick"]) % 5
        return action["far"][0] + action["turn"][0], False

    def observe(self, out):
        out["cell"] = self.cell
        out["flags"][:] = self.flags
        out["more"][0][1] = self.cell % 3
        out["more"][1] = (-self.cell, 3)
        out["action_mask"][:] = 1
        out["action_mask"][self.cell] = 0


class Breaks(reverie.CompiledEnv):
    """Goes wrong in one way, once in its life, at step `after`."""

    observation_space, action_space, max_episode_steps = Box(-9, 9, (2,)), Discrete(2), 10

    def __init__(self, how=0, after=5):
        self.how, self.after, self.steps, self.age = how, after, 0, 0
        self.cells = np.zeros(3)
        self.guard = np.ones(3)

    def is_due(self, how):
        return self.how == how and self.steps == self.after

    def start(self, rng):
        self.age = 0
        self.cells[0] = rng.random()
        if self.is_due(1):
            self.steps += 1
            raise RuntimeError("no start")
        while self.is_due(14):
            pass

    def advance(self, action, rng):
        self.steps += 1
        self.age += 1
        if self.is_due(2):
            self.cells[self.age] = 7.0
        if self.is_due(3):
            self.cells[np.array([0, -self.age])] = 7.0
        if self.is_due(4):
            raise reverie.Halt(f"too hot: {self.age:.1f}")
        assert not self.is_due(5), "never"
        if self.is_due(6):
            self.cells = np.zeros(self.age)
        if self.is_due(7):
            return min(1.0, math.sqrt(-self.age)), False
        while self.is_due(8):
            self.age += 1
        if self.is_due(9):
            return 1 / (self.age - self.age), False
        return math.nan if self.is_due(10) else self.cells[-3] + action, False

    def observe(self, out):
        out[0] = math.inf if self.is_due(11) else self.age / 10
        out[2 if self.is_due(12) else 1] = self.cells[0]

    def action_masks(self):
        return np.full(2, not self.is_due(13))


class Hangs(Breaks):
    """Loops for ever, if there is a file called `hang` when it is made."""

    def __init__(self, call="step", after=50, is_continuous=False):
        super().__init__(8 if call == "step" else 14, after)
        self.how *= Path("hang").exists()
        self.action_space = Box(-1, 1, (1,)) if is_continuous else Discrete(2)

    def advance(self, action, rng):
        return super().advance(np.sum(np.asarray(action)), rng)

"""Tiny environments with known answers, real environments' habits, and faults. Every agent's tests use them."""

import ctypes
import multiprocessing
import os
import random
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Toy(gym.Env):
    """A counter `t`, which subclasses turn into observations and rewards."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)
    continuous = False

    def __init__(self, continuous=False):
        """With `continuous`, the two actions are the two halves of a range."""
        if continuous:
            self.continuous, self.action_space = True, spaces.Box(-3, 3, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        self.t += 1
        reward, terminated, truncated = self.outcome(int(action[0] > 0) if self.continuous else action)
        return self.observe(), reward, terminated, truncated, {}

    def observe(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def outcome(self, action):
        return float(action), False, self.t >= 20


class Constant(Toy):
    """Pays `reward` at each step from one state. Truncated, V = reward / (1 - γ); terminated at once, V = reward."""

    def __init__(self, length=5, ending="truncated", reward=1.0, **options):
        super().__init__(**options)
        self.length, self.ending, self.reward = length, ending, reward

    def observe(self):
        return np.zeros(2, np.float32)

    def outcome(self, action):
        over = self.t >= self.length
        return self.reward, over and self.ending == "terminated", over and self.ending == "truncated"


class Corridor(Toy):
    """States 0, 1, 2 in turn; leaving the last pays 1 and terminates. V(s) = γ^(2 - s)."""

    observation_space = spaces.Discrete(4)

    def observe(self):
        return self.t

    def outcome(self, action):
        return float(self.t == 3), self.t == 3, False


class Handover(Toy):
    """Starts in state 0 or 1 and is cut after one step, in state 1, which pays 1 for ever.

    V(1) = 1 / (1 - γ) and V(0) = γ V(1): only the true last observation gives these, not the one after the reset.
    """

    observation_space = spaces.Discrete(2)

    def observe(self):
        self.state = 1 if self.t else int(self.np_random.integers(2))
        return self.state

    def outcome(self, action):
        return float(self.state), False, True


class Chain(Toy):
    """Action 1 walks right, and pays 1 on leaving state 2; action 0 quits for 0.1.

    Q(s, 0) = 0.1 and Q(s, 1) = γ^(2 - s). Episodes start anywhere.
    """

    observation_space = spaces.Discrete(4)

    def observe(self):
        self.state = self.state + 1 if self.t else int(self.np_random.integers(3))
        return self.state

    def outcome(self, action):
        return (float(self.state == 2), self.state == 2, False) if action else (0.1, True, False)


class Match(Toy):
    """One step. Pays `scale` for the action that matches the cue, shown as a number or as an image's bright half."""

    def __init__(self, scale=1.0, image=None, **options):
        super().__init__(**options)
        self.scale, self.image = scale, image
        if image:
            self.observation_space = spaces.Box(0, 255, tuple(image), np.uint8)

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        return self.show(self.cue)

    def show(self, cue):
        if not self.image:
            return np.array([2 * cue - 1, 0], np.float32)
        picture = np.zeros(self.image, np.uint8)
        np.array_split(picture, 2, axis=1)[cue][:] = 255
        return picture

    def outcome(self, action):
        return self.scale * (action == self.cue), True, False


class Recall(Match):
    """Shows the cue, then a blank; the second action must match the cue."""

    def observe(self):
        return np.zeros(2, np.float32) if self.t else super().observe()

    def outcome(self, action):
        return float(self.t == 2 and action == self.cue), self.t == 2, False


class Aim(Toy):
    """One step, with a mixed action. The best is gear 7 and force (12, -0.5)."""

    action_space = spaces.Dict(
        gear=spaces.Discrete(3, start=5), force=spaces.Box(np.array([10.0, -1]), np.array([18.0, 0]), dtype=np.float64)
    )

    def outcome(self, action):
        miss = (action["force"] - [12, -0.5]) / [4, 0.5]
        return float(action["gear"] == 7) - float(miss @ miss), True, False


class Bandit(Toy):
    """One step, which pays minus the squared distance to the best action, in half ranges."""

    action_space = spaces.Box(np.array([10.0, -1]), np.array([18.0, 0]), dtype=np.float64)
    best = np.array([12.3, -0.2])

    def outcome(self, action):
        miss = (action - self.best) / [4, 0.5]
        return -float(miss @ miss), True, False


class Reach(Toy):
    """Pays 1, and ends, when the hand comes near a goal. Chance hardly ever does it."""

    observation_space = spaces.Dict(hand=spaces.Box(-9, 9, (3,), np.float64), gap=spaces.Box(-9, 9, (3,), np.float64))
    action_space = spaces.Box(-0.25, 0.25, (3,), np.float32)

    def observe(self):
        if not self.t:
            self.hand, self.goal = np.zeros(3), self.np_random.choice([-1, 1], 3) * self.np_random.uniform(0.5, 0.8, 3)
        return {"hand": self.hand.copy(), "gap": self.goal - self.hand}

    def outcome(self, action):
        self.hand = self.hand + action
        there = bool(np.abs(self.hand - self.goal).max() < 0.15)
        return float(there), there, self.t >= 15


def reach_expert(observation):
    return np.clip(observation["gap"], -0.15, 0.15)


class Sampled(Toy):
    """Any pair of spaces, with random observations."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def outcome(self, action):
        return self.np_random.normal(), self.t >= 3, False


class Habits(Toy):
    """With `untidy`, the same episodes come the way that real environments return them."""

    observation_space = spaces.Dict(
        {
            "arm.joint/angles": spaces.Box(-1, 1, (2,), np.float32),
            "arm": spaces.Dict({"joint/angles": spaces.Discrete(3)}),
            "mission": spaces.Text(8),
        }
    )

    def __init__(self, untidy=False):
        self.untidy, self.buffer = untidy, np.zeros(2, np.float32)

    def observe(self):
        self.buffer[:] = super().observe()
        parts = {
            "arm.joint/angles": self.buffer if self.untidy else self.buffer.copy(),
            "arm": {"joint/angles": np.int8(self.t % 3) if self.untidy else self.t % 3},
            "mission": "go",
        }
        return dict(reversed(parts.items()), extra=None) if self.untidy else parts

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        if not self.untidy:
            return observation, reward, terminated, truncated, {"success": self.t == 5}
        print("chatter")
        info = {"contacts": np.zeros((self.t, 3)), f"key{self.t}": object(), "success": np.float32(self.t == 5)}
        return observation, np.float32(reward), np.bool_(terminated), np.array(int(truncated)), info


class Endless(Toy):
    def outcome(self, action):
        return float(action), False, False


class Curriculum(Toy):
    """Counts its episodes, so a seed and actions alone do not determine one."""

    episodes = 0

    def observe(self):
        self.episodes += self.t == 0
        return super().observe() / self.episodes

    def outcome(self, action):
        return float(action * self.episodes), False, self.t >= 20


class Opaque(Toy):
    """Keeps its state where a snapshot cannot see it, as a simulator does."""

    def observe(self):
        if self.t == 0:
            self.hidden = iter(self.np_random.uniform(-1, 1, (21, 2)).astype(np.float32))
        return next(self.hidden)


class Remote(Toy):
    """Keeps its state outside its attributes, as the client of a simulator does."""

    positions = {}

    def observe(self):
        self.positions[id(self)] = self.positions[id(self)] * 0.9 if self.t else self.np_random.uniform(-1, 1, 2)
        return self.positions[id(self)]


class Overshoot(Toy):
    def observe(self):
        return 2 * super().observe()


class Unrepeatable(Toy):
    """Like hardware: nothing determines what it shows."""

    def observe(self):
        return np.random.default_rng().uniform(-1, 1, 2).astype(np.float32)


class Faulty(Toy):
    """Goes wrong on step 7 of one episode in 20, unless a file named `fixed` exists."""

    def __init__(self, fault):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        self.doomed = seed % 20 == 0
        return super().reset(seed=seed)

    def step(self, action):
        result = list(super().step(action))
        if not self.doomed or self.t != 7 or os.path.exists("fixed"):  # noqa: PTH110
            return tuple(result)
        if self.fault == "raise":
            raise OSError("the motor is on fire")
        if self.fault == "die":
            os._exit(3)
        if self.fault == "four":
            return tuple(result[:4])
        place, result[place] = {
            "nan": (0, np.array([0, np.nan], np.float32)),
            "infinite": (0, np.array([0, -np.inf])),
            "huge": (0, np.array([0, 1e300])),
            "broadcast": (0, np.zeros(1, np.float32)),
            "extra axis": (0, np.zeros((1, 2), np.float32)),
            "none": (0, None),
            "nan reward": (1, float("nan")),
            "infinite reward": (1, np.float32("inf")),
            "two rewards": (1, np.zeros(2)),
            "flag": (2, None),
        }[self.fault]
        return tuple(result)


class Hangs(Toy):
    """Hangs once it has been called `after` times, while a file named `hang` exists. Notes that, and its closing."""

    def __init__(self, call="step", after=30, how="sleep", **options):
        super().__init__(**options)
        self.call, self.left, self.how = call, iter(range(after, -(10**9), -1)), how

    def maybe_hang(self, call):
        if call != self.call or next(self.left) > 0 or not Path("hang").exists():
            return
        Path("hanging").touch()
        if self.how == "sleep":
            time.sleep(300)
        # Locking a mutex twice never returns, whatever signal comes. PyDLL keeps the interpreter's lock as well.
        library, mutex = {"native": ctypes.CDLL, "locked": ctypes.PyDLL}[self.how](None), (ctypes.c_long * 16)()
        library.pthread_mutex_lock(mutex)
        library.pthread_mutex_lock(mutex)

    def reset(self, *, seed=None, options=None):
        self.maybe_hang("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.maybe_hang("step")
        return super().step(action)

    def close(self):
        Path("closed").touch()


class Launcher(Toy):
    """Owns two child processes, whose ids it adds to a file named `children`. Each step reads stdin, or crashes."""

    def __init__(self, crash=False):
        self.crash = crash
        self.program = subprocess.Popen(["sleep", "60"])
        self.fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        self.fork.start()
        with Path("children").open("a") as file:
            print(self.program.pid, self.fork.pid, file=file)

    def outcome(self, action):
        if self.crash:
            ctypes.string_at(0)
        return float(len(os.read(0, 1))), False, False

    def close(self):
        self.program.terminate()
        self.fork.terminate()
        self.program.wait()
        self.fork.join()
        Path("closed").touch()


class Careless(Toy):
    """Draws from the global generators in its constructor, its resets and its steps."""

    def __init__(self, **options):
        super().__init__(**options)
        self.bias = np.random.uniform(-0.1, 0.1)

    def observe(self):
        return np.float32([np.random.normal(0, 0.1) + self.bias, random.random()])


class Aliased(Toy):
    """Always looks the same, and pays for changing the action, which a greedy policy never does."""

    def observe(self):
        return np.zeros(2, np.float32)

    def outcome(self, action):
        has_changed, self.last = self.t > 1 and action != self.last, action
        return float(has_changed), False, self.t >= 20


def variable_length():
    return Sampled(spaces.Dict(points=spaces.Sequence(spaces.Discrete(2))), spaces.Discrete(2))


gym.register("ToyConstant-v0", Constant)

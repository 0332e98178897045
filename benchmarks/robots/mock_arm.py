"""A stand-in for a 20 Hz arm with an 84x84 camera. It keeps its own pace, and a record of what it was told."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PERIOD = 0.05
SIDE = 84
REACH = 0.15
SPEED = 0.1
TIME_LIMIT = 30


class MockArm(gym.Env):
    """Moves a tip to a target that only the camera shows. Reaching it pays 1, and ends the episode."""

    metadata = {"hardware": True}  # noqa: RUF012
    action_space = spaces.Box(-1, 1, (2,))
    observation_space = spaces.Dict(
        {"camera": spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8), "tip": spaces.Box(-1, 1, (2,))}
    )

    def __init__(self, period: float = PERIOD, fault_every: int = 0) -> None:
        """Every `fault_every`-th command fails: by turns with a timeout, and with a dropped frame."""
        self.period = period
        self.fault_every = fault_every
        self.periods: list[float] = []  # between the commands of each episode
        self.finished_steps = 0
        self.faults = 0
        self._commanded_at: float | None = None
        self._tick = 0.0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.target = 0.7 * np.array([np.cos(angle), np.sin(angle)])
        self.tip = np.zeros(2)
        self.steps = 0
        self._commanded_at = None
        self._tick = time.monotonic()
        return self._observation(), {}

    def step(self, action: Any) -> tuple:
        now = time.monotonic()
        self.periods += [now - self._commanded_at] if self._commanded_at else []
        self._commanded_at = now
        self.tip = (self.tip + SPEED * np.asarray(action)).clip(-1, 1)
        self.steps += 1
        self._tick = max(self._tick + self.period, now)
        time.sleep(self._tick - now)
        if self.fault_every and (self.finished_steps + self.faults + 1) % self.fault_every == 0:
            self.faults += 1
            if self.faults % 2:
                raise TimeoutError("the controller did not answer")
            return self._observation() | {"camera": None}, 0.0, False, False, {}
        self.finished_steps += 1
        has_reached = bool(np.linalg.norm(self.tip - self.target) < REACH)
        return self._observation(), float(has_reached), has_reached, self.steps == TIME_LIMIT, {"success": has_reached}

    def expert_action(self) -> np.ndarray:
        gap = (self.target - self.tip) / SPEED
        return (gap / max(np.abs(gap).max(), 1)).astype(np.float32)

    def _observation(self) -> dict[str, np.ndarray]:
        camera = np.full((SIDE, SIDE, 3), 40, np.uint8)
        for channel, place in enumerate((self.target, self.tip)):
            row, column = np.rint((place + 1) / 2 * (SIDE - 10)).astype(int)
            camera[row : row + 10, column : column + 10, channel] = 255
        return {"camera": camera, "tip": self.tip.astype(np.float32)}


class PositionMockArm(MockArm):
    """It takes targets for its tip, and keeps how far each lay from it."""

    def __init__(self, period: float = PERIOD) -> None:
        super().__init__(period)
        self.jumps: list[float] = []

    def step(self, action: Any) -> tuple:
        self.jumps.append(float(np.abs(action - self.tip).max()))
        return super().step(0.8 * (action - self.tip) / SPEED)

    def expert_action(self) -> np.ndarray:
        return (self.tip + SPEED * super().expert_action()).astype(np.float32)

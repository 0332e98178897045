"""The random numbers of acting. They are drawn for many steps at once, as a draw costs as much as a small network."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.core.actions import ActionLayout
from reverie.core.state import State, Stateful

_DRAWN_AT_ONCE = 4096


class Noise:
    """One step's, for `choose`. `progress` is the share of the run that is done, for a schedule of exploration."""

    def __init__(self, row: Tensor, uniforms: int, layout: ActionLayout, envs: int) -> None:
        self.progress = row[0]
        self.used = [0, 0]  # of the uniform numbers, and of the normal ones
        self._pools = row[1 : 1 + uniforms], row[1 + uniforms :]
        self._layout = layout
        self._envs = envs

    def _take(self, kind: int, shape: tuple[int, ...], draw: Callable[..., Tensor]) -> Tensor:
        pool, start = self._pools[kind], self.used[kind]
        self.used[kind] = stop = start + math.prod(shape)
        return pool[start:stop].view(shape) if stop <= len(pool) else draw(shape, device=pool.device)

    def uniform(self, *shape: int) -> Tensor:
        """Fresh numbers in [0, 1)."""
        return self._take(0, shape, torch.rand)

    def normal(self, *shape: int) -> Tensor:
        """Fresh standard normal numbers."""
        return self._take(1, shape, torch.randn)

    def for_actions(self) -> Tensor:
        """[envs, action size], as `ActionDistribution.sample` takes it: uniform for each choice, then normal."""
        choices = self.uniform(self._envs, len(self._layout.choices))
        values = self.normal(self._envs, self._layout.continuous_size)
        if choices.numel() and values.numel():
            return torch.cat([choices, values], 1)
        return choices if choices.numel() else values


class NoiseSupply(Stateful):
    """A row for each step: the progress, then as many numbers of each kind as the first step used."""

    def __init__(self, generator: np.random.Generator) -> None:
        self.generator = generator
        self.uniforms = 0
        self.rows = np.zeros((0, 1), np.float32)
        self.used = 0
        self._ahead: list[tuple[np.ndarray, Any]] = []  # later draws, each with the generator's state after it

    def size_for(self, uniforms: int, normals: int) -> None:
        """Makes room."""
        width = 1 + uniforms + normals
        self.uniforms = uniforms
        self.rows = np.zeros((math.ceil(_DRAWN_AT_ONCE / width), width), np.float32)
        self.used = len(self.rows)

    def next_row(self, progress: float) -> np.ndarray:
        """For one step."""
        if self.used == len(self.rows):
            self._refill()
        row = self.rows[self.used]
        row[0] = progress
        self.used += 1
        return row

    def upcoming(self, most: int, *, across_draws: bool) -> np.ndarray:
        """The rows of the next steps, without their progress. They stay next until `use`."""
        if self.used == len(self.rows):
            self._refill()
        present, parts = self.generator.bit_generator.state, [self.rows[self.used :]]
        self._ahead = []
        while across_draws and sum(map(len, parts)) < most:
            parts.append(self._drawn_into(np.zeros_like(self.rows)))
            self._ahead.append((parts[-1], self.generator.bit_generator.state))
        self.generator.bit_generator.state = present
        return np.concatenate(parts)[:most]

    def use(self, progress: np.ndarray) -> None:
        """As if `next_row` had been called with each of these, which `upcoming` has shown."""
        while len(progress):
            if self.used == len(self.rows):
                rows, self.generator.bit_generator.state = self._ahead.pop(0)
                self.rows[:, 1:], self.used = rows[:, 1:], 0
            now, progress = np.split(progress, [len(self.rows) - self.used])
            self.rows[self.used : self.used + len(now), 0] = now
            self.used += len(now)

    def _refill(self) -> None:
        self._drawn_into(self.rows)
        self.used = 0

    def _drawn_into(self, rows: np.ndarray) -> np.ndarray:
        uniform, normal = rows[:, 1 : 1 + self.uniforms], rows[:, 1 + self.uniforms :]
        uniform[...] = self.generator.random(uniform.shape, np.float32)
        normal[...] = self.generator.standard_normal(normal.shape, np.float32)
        return rows

    def get_state(self) -> State:
        """The rows' shape is part of it."""
        return {"uniforms": self.uniforms, "rows": self.rows, "used": self.used}

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`."""
        self.uniforms = state["uniforms"]
        self.rows = np.array(state["rows"])
        self.used = state["used"]

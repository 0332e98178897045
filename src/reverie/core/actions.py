"""Maps the one form of action that agents produce to any action space.

That form is a float32 row: the index of each discrete choice first, then the continuous
values, where -1 and 1 stand for the ends of a bounded range.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from reverie.core.arrays import to_host
from reverie.core.errors import InputError
from reverie.core.masks import draw_allowed
from reverie.core.spaces import Leaf, Path, Space, leaves, map_leaves, path_name

MAX_OUTPUTS = 100_000
# An integer Box with more values than this is treated as continuous, and rounded.
MAX_BOX_CHOICES = 64
# Bounds such as float32's largest number mean "unbounded"; scaling to them would be absurd.
PLACEHOLDER_BOUND = 1e9
ACTION_SLACK = 0.05  # of an action's range; further out, the units probably differ

_MOST_DECODED_SINGLY = 6  # values, up to which Python is quicker than NumPy

Decoder = Callable[[np.ndarray], Any]


class BadAction(ValueError):
    """An action does not lie in its space."""


class ActionLayout:
    """Says where each part of an action space lies in an action row, and converts between the two."""

    def __init__(self, space: Space, unclipped: np.ndarray | None = None) -> None:
        """`unclipped` marks the columns of a row whose bounds only give them their scale."""
        self.space = space
        self.choices: list[int] = []  # the number of options of each discrete choice
        self.starts: dict[Path, int] = {}
        continuous = []
        for path, leaf in leaves(space):
            if is_discrete(leaf):
                self.starts[path] = len(self.choices)
                self.choices += leaf.counts
            else:
                continuous.append((path, leaf))
        self.size = len(self.choices)
        for path, leaf in continuous:
            self.starts[path] = self.size
            self.size += leaf.size
        self.continuous_size = self.size - len(self.choices)
        outputs = sum(self.choices) + self.continuous_size
        if not 0 < outputs <= MAX_OUTPUTS:
            raise InputError(
                f"The action space needs {outputs:,} network outputs; it must need 1 to {MAX_OUTPUTS:,}. "
                "Split a very large choice into several with MultiDiscrete."
            )
        self.bounded = np.array([flag for _, leaf in continuous for flag in scaling(leaf)[2]], bool)
        self._unclipped = np.zeros(self.size, bool) if unclipped is None else unclipped
        self._bounds = np.concatenate([self.choices, np.where(self.bounded, 1, np.inf)], dtype=np.float32)
        self._bounds[self._unclipped] = np.inf
        self._leaf_decoders = {
            path: _discrete_decoder(leaf, self.starts[path])
            if is_discrete(leaf)
            else _continuous_decoder(leaf, self.starts[path], self.held_to(path, leaf))
            for path, leaf in leaves(space)
        }
        self.decode: Decoder = self._decoder(space, ())

    def __str__(self) -> str:
        return ", ".join(f"{path_name('action', path)}: {leaf}" for path, leaf in leaves(self.space))

    @property
    def declared_parts(self) -> list[tuple[Path, Leaf]]:
        """The continuous leaves, in the order that the environment has them in."""
        return [(path, leaf) for path, leaf in leaves(self.space, as_declared=True) if not is_discrete(leaf)]

    @property
    def declared_columns(self) -> list[int]:
        """The continuous columns of a row, in the order that the environment has them in."""
        return [self.starts[path] + index for path, leaf in self.declared_parts for index in range(leaf.size)]

    def held_to(self, path: Path, leaf: Leaf) -> Leaf:
        """A continuous leaf, with the bounds that its values are clipped to."""
        is_free = self._unclipped[self.starts[path] :][: leaf.size].reshape(leaf.shape)
        if not is_free.any():
            return leaf
        low, high = np.where(is_free, -np.inf, leaf.low), np.where(is_free, np.inf, leaf.high)
        return dataclasses.replace(leaf, low=low, high=high)

    def require_continuous(self, agent: str) -> None:
        """Refuses discrete choices, for an agent that cannot make them."""
        if self.choices:
            raise InputError(
                f"{agent} needs continuous actions, but these have choices ({self}). Use ppo, which takes any actions "
                "and can clone them, or rainbow, which learns choices from rewards."
            )

    def clipped(self, rows: np.ndarray) -> np.ndarray:
        """Within their bounds, as `decode` would put them."""
        return np.minimum(np.maximum(rows, -self._bounds), self._bounds)

    def random(self, generator: np.random.Generator, count: int, masks: np.ndarray | None = None) -> np.ndarray:
        """`count` uniformly random rows, among those that `masks` allow."""
        if masks is None:
            discrete = generator.integers(np.array(self.choices, np.int64), size=(count, len(self.choices)))
        else:
            by_choice = np.split(masks, np.cumsum(self.choices[:-1], dtype=int), axis=1)
            discrete = np.stack([draw_allowed(generator, allowed) for allowed in by_choice], axis=1)
        continuous = generator.uniform(-1, 1, (count, self.continuous_size))
        return np.concatenate([discrete, continuous], axis=1, dtype=np.float32)

    def encode(self, actions: dict[Path, np.ndarray], first_step: int = 0) -> np.ndarray:
        """The rows that decode to `actions`, which holds [steps, ...] for each leaf."""
        rows = np.zeros((len(next(iter(actions.values()))), self.size), np.float32)
        for path, leaf in leaves(self.space):
            values = actions[path].reshape(len(rows), leaf.size).astype(np.float64)
            held = leaf if is_discrete(leaf) else self.held_to(path, leaf)
            low, high = (bound.reshape(-1).astype(np.float64) for bound in (held.low, held.high))
            # The slack lets a float64 recording of a float32 bound pass.
            wrong = np.abs(values - values.clip(low, high)) > 1e-6 * np.abs(values)
            if is_discrete(leaf):
                wrong |= values % 1 != 0
            if wrong.any():
                step, element = np.argwhere(wrong)[0]
                raise BadAction(
                    f"{path_name('actions', path)} holds {values[step, element]:g} at step {first_step + step}, "
                    f"outside its space ({leaf}, bounds {low[element]:g} to {high[element]:g})"
                )
            centre, scale = (low, np.ones(1)) if is_discrete(leaf) else scaling(leaf)[:2]
            start = self.starts[path]
            rows[:, start : start + leaf.size] = (values - centre) / np.where(scale > 0, scale, 1)
        return rows

    def encode_one(self, action: Any, *, is_lenient: bool = False) -> np.ndarray:
        """One action as a batch of one row. If it `is_lenient`, values just past their bounds are clipped."""
        try:
            parts = {}
            for path, leaf in leaves(self.space):
                given = to_host(functools.reduce(operator.getitem, path, action))
                values = np.asarray(given, np.float64).reshape(1, *leaf.shape)
                if not np.isfinite(values).all():
                    raise BadAction("it is not finite")
                parts[path] = clipped_if_near(values, leaf) if is_lenient else values
            return self.encode(parts)
        except (LookupError, TypeError, ValueError) as error:
            raise BadAction(f"must lie in the action space ({self}), but {action!r:.200} does not") from error

    def decode_batch(self, rows: np.ndarray) -> Any:
        """The actions that a vector environment takes: one nest of arrays, with the rows along their first axis."""
        return map_leaves(self.space, lambda path: self._leaf_decoders[path](rows))

    def _decoder(self, space: Space, path: Path) -> Decoder:
        """A function from a row to a fresh action that lies in `space`."""
        if isinstance(space, Leaf) and space.kind == "Discrete":
            start = self.starts[path]
            first = int(space.low)
            return lambda row: int(row.item(start)) + first
        if isinstance(space, Leaf):
            return self._leaf_decoders[path]
        parts = {key: self._decoder(part, (*path, key)) for key, part in space.parts.items()}
        if space.kind == "Tuple":
            return lambda row: tuple(decode(row) for decode in parts.values())
        return lambda row: {key: decode(row) for key, decode in parts.items()}


def is_discrete(leaf: Leaf) -> bool:
    """Whether agents treat a leaf as choices, rather than as continuous values."""
    if leaf.kind != "Box":
        return True
    return leaf.dtype.kind != "f" and max(leaf.counts, default=0) <= MAX_BOX_CHOICES


def clipped_if_near(values: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Rows of a continuous leaf, with the values that lie within `ACTION_SLACK` of their bounds moved onto them."""
    if is_discrete(leaf):
        return values
    inside = values.clip(leaf.low, leaf.high)
    is_near = np.abs(values - inside) <= 2 * ACTION_SLACK * scaling(leaf)[1].reshape(leaf.shape)
    return np.where(is_near, inside, values)


def _discrete_decoder(leaf: Leaf, start: int) -> Decoder:
    span = slice(start, start + leaf.size)
    # Integer sums wrap around, so this is exact even where a narrow dtype cannot hold the index.
    low = leaf.low.reshape(-1).astype(np.int64)
    return lambda row: (row[..., span].astype(np.int64) + low).astype(leaf.dtype).reshape(row.shape[:-1] + leaf.shape)


def scaling(leaf: Leaf) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Centre, scale and boundedness of each element. A range open at one end starts at -1 or 1."""
    low, high = (bound.reshape(-1).astype(np.float64) for bound in (leaf.low, leaf.high))
    has_low = low > -PLACEHOLDER_BOUND
    has_high = high < PLACEHOLDER_BOUND
    low = np.where(has_low, low, 0)
    high = np.where(has_high, high, 0)
    bounded = has_low & has_high
    centre = np.select([bounded, has_low, has_high], [low / 2 + high / 2, low + 1, high - 1], 0)
    return centre, np.where(bounded, high / 2 - low / 2, 1), bounded


def _continuous_decoder(leaf: Leaf, start: int, held: Leaf) -> Decoder:
    span = slice(start, start + leaf.size)
    dtype = leaf.dtype
    centre, scale, _ = scaling(leaf)
    is_float = dtype.kind == "f"
    largest = float(np.finfo(dtype).max) if is_float else 2.0**62
    low, high = (bound.reshape(-1).astype(np.float64).clip(-largest, largest) for bound in (held.low, held.high))
    first, last = leaf.low, leaf.high
    if not is_float:
        ends = np.iinfo(dtype)
        low, high = low.clip(min=ends.min), high.clip(max=ends.max)
        first = np.where(np.isinf(held.low), dtype.type(ends.min), first)
        last = np.where(np.isinf(held.high), dtype.type(ends.max), last)

    terms = list(enumerate(np.stack([scale, centre, low, high], 1).tolist()))
    is_short = is_float and len(leaf.shape) == 1 and leaf.size <= _MOST_DECODED_SINGLY

    def decode(row: np.ndarray) -> np.ndarray:
        if is_short and row.ndim == 1:
            action = np.empty(len(terms), dtype)
            for index, (factor, middle, least, most) in terms:
                number = row.item(start + index) * factor + middle
                action[index] = least if number < least else most if number > most else number
            return action
        # Clipped in float64, which holds the bounds exactly, so the cast cannot round past them.
        value = np.minimum(np.maximum(row[..., span] * scale + centre, low), high)
        shape = row.shape[:-1] + leaf.shape
        if is_float:
            return value.astype(dtype).reshape(shape)
        return np.asarray(np.rint(value).astype(dtype).reshape(shape).clip(first, last))

    return decode

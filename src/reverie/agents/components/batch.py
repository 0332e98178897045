"""What an update and a loss are given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.compiler.inputs import prefixed, under
from reverie.core.arrays import without_reversal
from reverie.core.errors import suggest

_ARRAYS = (np.ndarray, np.generic)  # a tuple, as `torch.compile` cannot follow their union


class Batch:
    """Named columns of tensors, such as `batch.action`. An observation is a dict of them.

    Setting an attribute adds a column. A scalar that is put in `metrics` is averaged into the log, under that name.
    """

    __slots__ = ("columns", "device", "is_traced", "metrics")

    def __init__(self, columns: dict[str, Any], device: torch.device, *, is_traced: bool = False) -> None:
        """`columns` is flat, as in `observation.vector`. Its arrays become tensors when they are read."""
        self.columns = columns
        self.device = device
        self.is_traced = is_traced
        self.metrics: dict[str, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        if name in Batch.__slots__ or name.startswith("__"):
            raise AttributeError(name)
        if name in self.columns:
            return self._as_tensor(self.columns[name])
        if parts := under(name, self.columns):
            return {key: self._as_tensor(part) for key, part in parts.items()}
        names = sorted({key.partition(".")[0] for key in self.columns})
        raise AttributeError(f"The batch has no column '{name}'.{suggest(name, names)}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Batch.__slots__:
            object.__setattr__(self, name, value)
        else:
            self.columns.update(prefixed(name, value) if isinstance(value, dict) else {name: without_reversal(value)})

    def _as_tensor(self, column: Any) -> Any:
        return torch.as_tensor(column, device=self.device) if isinstance(column, _ARRAYS) else column

    def get(self, name: str) -> Any:
        """A column, or None if there is none of that name."""
        return self._as_tensor(self.columns.get(name))


@dataclass
class Minibatches:
    """Several of one size, for `Algorithm.traced` to run one after the other."""

    first: int  # the number of the first, counted from 1 over the whole run
    columns: dict[str, np.ndarray]  # with a row for each minibatch
    gather: Callable[[dict[str, Tensor]], dict[str, Tensor]]  # turns one such row into a minibatch's columns

    def __len__(self) -> int:
        return len(self.columns["rows"])

    def add(self, **numbers: float) -> None:
        """Gives each minibatch these scalar columns."""
        self.columns |= {name: np.full(len(self), number, np.float32) for name, number in numbers.items()}


@dataclass(kw_only=True)
class LossBatch:
    """The fields that a stock agent's loss is given. The other columns of its `rows` are attributes too."""

    rows: Batch

    @property
    def metrics(self) -> dict[str, Tensor]:
        """A scalar that is put here is averaged into the log, under that name."""
        return self.rows.metrics

    @metrics.setter
    def metrics(self, metrics: dict[str, Tensor]) -> None:
        self.rows.metrics = metrics

    def __getattr__(self, name: str) -> Any:
        if name == "rows":
            raise AttributeError(name)
        return getattr(self.rows, name)

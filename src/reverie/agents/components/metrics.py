"""Diagnostics, averaged between two rows of the log."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reverie.core.state import State, Stateful


class MetricMeans(Stateful):
    """Each name is averaged over the times that it was given. `latest` has the last value of each."""

    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = {}  # the sum and the count
        self.latest: dict[str, float] = {}

    def add(self, values: Mapping[str, Any]) -> None:
        """Numbers, or arrays of one number."""
        for name, value in values.items():
            total = self.totals.get(name) or self.totals.setdefault(name, [0.0, 0])
            self.latest[name] = number = float(value)
            total[0] += number
            total[1] += 1

    def add_many(self, name: str, values: np.ndarray) -> None:
        """Several values of one name."""
        total = self.totals.setdefault(name, [0.0, 0])
        total[0] += float(values.sum(dtype=float))
        total[1] += len(values)

    def add_each(self, name: str, values: np.ndarray) -> None:
        """As `add` would, one after the other."""
        total = self.totals.setdefault(name, [0.0, 0])
        total[0] = np.concatenate([total[:1], values], dtype=float).cumsum().item(-1)
        total[1] += len(values)
        self.latest[name] = float(values[-1])

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        totals, self.totals = self.totals, {}
        return {name: total / count for name, (total, count) in totals.items()}

    def get_state(self) -> State:
        """The names are in lists, as users choose them."""
        totals = [[name, *total] for name, total in self.totals.items()]
        return {"totals": totals, "latest": [list(pair) for pair in self.latest.items()]}

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`."""
        self.totals = {name: total for name, *total in state["totals"]}
        self.latest = dict(state["latest"])

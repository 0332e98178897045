"""A table of where each option has led from each cell, and the routes that follow from it."""

import numpy as np

from reverie.core.state import State, Stateful, keys
from reverie.maths.jit import kernel

MOST_CELLS = 4096
UNCHARTED = MOST_CELLS  # where a termination leads, and any cell that the chart has no room for
NOVELTY, PRIZE = range(2)  # what a route leads to
_OUTCOMES = 8  # the latest, that are kept of each option in each cell
_FADING = 0.25  # of an option's novelty, with each try
_DISCOUNT = 0.99
_MOST_SWEEPS = 30
_TABLES = ("tries", "paid", "outcomes")


@kernel
def _find_values(gains: np.ndarray, tries: np.ndarray, outcomes: np.ndarray, values: np.ndarray) -> None:
    """V = max over options of max(gain, γ E V'): the best single gain that is within reach, less for being far.

    It starts from 0, as loops would keep an older value alive. Cells are numbered as they were found, so sweeping
    backwards carries a value along a whole route.
    """
    values[:] = 0
    count = len(gains)
    for sweep in range(_MOST_SWEEPS):
        has_moved = False
        for index in range(count):
            cell = index if sweep % 2 else count - 1 - index
            best = values[cell]
            for option in range(gains.shape[1]):
                known = min(tries[cell, option], outcomes.shape[2])
                ahead = 0.0
                for slot in range(known):
                    ahead += values[outcomes[cell, option, slot]]
                best = max(best, gains[cell, option], _DISCOUNT * ahead / max(known, 1))
            has_moved |= best > 1.005 * values[cell]
            values[cell] = best
        if not has_moved:
            return


class Chart(Stateful):
    """Count-based exploration with a model, after R-max (Brafman and Tennenholtz, 2002)."""

    stored_keys = keys("age")

    def __init__(self, options: int) -> None:
        self.cells: dict[int, int] = {}  # by name
        self.tries = np.zeros((MOST_CELLS, options), np.int32)  # -1 for an option that is masked
        self.paid = np.zeros((MOST_CELLS, options))
        self.outcomes = np.zeros((MOST_CELLS, options, _OUTCOMES), np.int16)
        self.values = np.zeros((2, MOST_CELLS + 1))
        self.age = 0  # moves since the values were found

    @property
    def is_full(self) -> bool:
        """Whether further cells stay uncharted."""
        return len(self.cells) == MOST_CELLS

    def cell_for(self, name: int, allowed: np.ndarray | None) -> int:
        """Its number. A new one is charted, with the options that are `allowed` in it."""
        if name not in self.cells and not self.is_full:
            if allowed is not None:
                self.tries[len(self.cells), ~allowed] = -1
            self.values[NOVELTY, len(self.cells)] = 1
            self.cells[name] = len(self.cells)
        return self.cells.get(name, UNCHARTED)

    def add(self, cell: int, option: int, prize: float, reached: int) -> None:
        """One move."""
        if cell != UNCHARTED and self.tries[cell, option] >= 0:
            self.outcomes[cell, option, self.tries[cell, option] % _OUTCOMES] = reached
            self.tries[cell, option] += 1
            self.paid[cell, option] += prize
            self.age += 1

    def _gains(self, aim: int, cells: int | slice) -> np.ndarray:
        tries = self.tries[cells]
        return self.paid[cells] / np.maximum(tries, 1) if aim == PRIZE else (tries >= 0) * _FADING**tries

    def refresh(self) -> None:
        """Finds the routes again. A large chart waits for more moves, so that a step's cost stays small."""
        if self.age * 512 > len(self.cells) * self.tries.shape[1]:
            for aim, values in enumerate(self.values):
                _find_values(self._gains(aim, slice(len(self.cells))), self.tries, self.outcomes, values)
            self.age = 0

    def worth(self, aim: int, cell: int) -> np.ndarray:
        """Of each option, for that aim. A masked one has none."""
        tries, gains = self.tries[cell], self._gains(aim, cell)
        if aim == NOVELTY and not tries.all():
            return gains
        self.refresh()
        is_known = np.arange(_OUTCOMES) < tries[:, None]
        ahead = (self.values[aim, self.outcomes[cell]] * is_known).sum(1) / np.maximum(is_known.sum(1), 1)
        return np.maximum(gains, _DISCOUNT * ahead)

    def get_state(self) -> State:
        """Only the cells that it has."""
        tables = {name: getattr(self, name)[: len(self.cells)] for name in _TABLES}
        return super().get_state() | tables | {"names": np.array([*self.cells], np.int64), "values": self.values}

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`."""
        self.age = state["age"]
        self.cells = {name: cell for cell, name in enumerate(state["names"].tolist())}
        self.values[:] = state["values"]
        for name in _TABLES:
            table = getattr(self, name)
            table[: len(self.cells)] = state[name]
            table[len(self.cells) :] = 0

"""Picks the rows of a check file, so that every way through the model decides some action in it."""

import collections

import numpy as np

from reverie.agents.chunk_policy import LEFT
from reverie.tools.export.graph import DeployedPolicy

_MOST_CHOICES = 3  # different ones, in each phase of an episode
_ROWS_OF_A_KIND = 2


class CheckRows:
    """Keeps the latest few of each kind: at an episode's start or later, due a plan or not, and by the choices made."""

    def __init__(self, deployed: DeployedPolicy) -> None:
        self._deployed = deployed
        self._kinds: dict[tuple[bool, bool], dict[bytes, collections.deque[list[np.ndarray]]]] = {}

    def add(self, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        """One batch, in the model's order."""
        names = self._deployed.memory_names
        memory = dict(zip(names, inputs[len(inputs) - len(names) :], strict=True))
        actions = outputs[: len(outputs) - len(names) - self._deployed.has_flag]
        for row in range(len(inputs[0])):
            phase = (any(each[row].any() for each in memory.values()), LEFT in memory and not memory[LEFT][row].any())
            choices = b"".join(each[row].tobytes() for each in actions if each.dtype.kind != "f")
            kinds = self._kinds.setdefault(phase, {})
            if choices in kinds or len(kinds) < _MOST_CHOICES:
                kept = kinds.setdefault(choices, collections.deque(maxlen=_ROWS_OF_A_KIND))
                kept.append([np.array(each[row]) for each in inputs])

    def rows(self) -> list[list[np.ndarray]]:
        """Each has a value for every input."""
        return [row for kinds in self._kinds.values() for kept in kinds.values() for row in kept]

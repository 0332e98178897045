"""What the `_plan_NAME` twin of a component's method gives, for a kernel to do in that method's place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from reverie.compiler.inputs import Outputs
from reverie.maths.bound import Call


class CannotPlan(BaseException):
    """`learn` has asked for something that only a real update has. No `try` of its own swallows that."""


@dataclass(frozen=True, eq=False)
class PlannedBatch:
    """Once `uniform` has fresh numbers and `beta` its value, the `calls` fill the `columns` from these `rows`."""

    columns: dict[str, np.ndarray]
    calls: list[Call]
    uniform: np.ndarray
    beta: np.ndarray
    rows: np.ndarray


@dataclass(frozen=True)
class Reaction:
    """To the results of a traced method."""

    calls: Sequence[Call] = ()
    alarms: Sequence[np.ndarray] = ()  # numbers that end the stretch unless they are 0
    later: Callable[[Outputs], None] | None = None  # is given the `kept` results of each call, once the stretch ends
    kept: Sequence[str] = ()

"""A step whose next observation was sensed again, some time after its reward was paid."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from reverie.core.observations import Observations
from reverie.core.transition import Transition


@dataclass(slots=True)
class SensedTransition(Transition):
    """`paid_for` has the vector that `step` itself returned."""

    paid_for: Observations = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, transition: Transition, paid_for: Observations) -> Self:
        """It shares that one's arrays."""
        values = {field.name: getattr(transition, field.name) for field in dataclasses.fields(Transition)}
        return cls(**values, paid_for=paid_for)

"""One step of all environments, as agents observe it."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from reverie.core.arrays import to_host
from reverie.core.observations import Observations


@dataclass(slots=True)
class Transition:
    """One step of every environment. The arrays are reused: copy what you keep."""

    observation: Observations
    action: np.ndarray  # [envs, action size] float32
    reward: np.ndarray  # [envs] float64
    next_observation: Observations  # the state that the step reached, before any reset
    terminated: np.ndarray  # [envs] bool: no reward follows
    truncated: np.ndarray  # [envs] bool: cut short, so the value still bootstraps; never with `terminated`
    any_ended: bool = False
    succeeded: tuple[int, ...] = ()  # the environments whose episodes have just ended in success
    corrected: tuple[int, ...] = ()  # those in which an operator took over; `action` is what was executed
    # Each of these three is [envs] bool, or None if it holds for no row. A batched environment has the first two,
    # and a fault that is survived makes a row `lost`.
    idle: np.ndarray | None = None  # the row was only reset, so it is no step
    lost: np.ndarray | None = None  # the row was truncated at an unknown state, for which `observation` stands in
    goes_on: np.ndarray | None = None  # `terminated` by a lost life, after which the policy's memory goes on
    uncounted: int = 0  # how many rows the run's step count leaves out
    info: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [envs] for each of the agent's `info_keys`

    @property
    def restarts(self) -> np.ndarray:
        """The rows whose next step has no history: no earlier frames, and no recurrent state."""
        ended = self.terminated | self.truncated
        return ended if self.goes_on is None else ended & ~self.goes_on

    @property
    def void(self) -> np.ndarray:
        """The rows that show no real outcome, as they are `idle` or `lost`."""
        rows = np.zeros_like(self.terminated)
        for flags in (self.idle, self.lost):
            if flags is not None:
                rows |= flags
        return rows

    def on_host(self) -> "Transition":
        """With NumPy arrays in place of a simulator's tensors."""
        if isinstance(self.action, np.ndarray):
            return self
        return dataclasses.replace(
            self,
            observation={key: to_host(array) for key, array in self.observation.items()},
            action=to_host(self.action),
            next_observation={key: to_host(array) for key, array in self.next_observation.items()},
        )

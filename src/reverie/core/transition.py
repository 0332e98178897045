"""One step of all environments, as agents observe it."""

from dataclasses import dataclass

import numpy as np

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

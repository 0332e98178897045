"""What a policy knows of the machine that it was made for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """Whatever plays the policy later keeps to it."""

    is_hardware: bool = False
    control_period: float | None = None  # seconds between commands
    observation_delay: float | None = None  # seconds from an observation to the command that follows from it
    action_names: tuple[str, ...] = ()  # one for each column of an action, if its demonstrations had them
    reading_names: tuple[str, ...] = ()  # likewise, for the observation's vector

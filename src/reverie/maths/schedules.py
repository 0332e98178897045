"""Values that change over a run."""

from typing import Literal

Schedule = Literal["constant", "linear", "step"]


def ramp(start: float, end: float, progress: float, duration: float) -> float:
    """A line from `start` that reaches `end` once `progress` is `duration`, and stays there."""
    return end if progress >= duration else start + (end - start) * progress / duration


def schedule_factor(schedule: str, progress: float) -> float:
    """The multiplier at `progress` in [0, 1]: 1, a line down to 0, or a halving after each fifth."""
    if schedule == "linear":
        return max(0.0, 1.0 - progress)
    if schedule == "step":
        return 0.5 ** min(int(5 * progress), 4)
    return 1.0

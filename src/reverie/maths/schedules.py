"""Values that change over a run."""

from typing import Any, Literal

Schedule = Literal["constant", "linear", "step"]
AFTER_THE_END = 0.1  # of a linear schedule, for a learner that is taken past its steps


def ramp(start: float, end: float, progress: Any, duration: float) -> Any:
    """A line from `start` that reaches `end` once `progress`, a number or a tensor, is `duration`. It stays there."""
    share = progress / duration if duration else 1.0 * (progress >= 0)
    share = share.clamp(0, 1) if hasattr(share, "clamp") else min(max(share, 0.0), 1.0)
    return start * (1 - share) + end * share


def schedule_factor(schedule: str, progress: float) -> float:
    """The multiplier at `progress` in [0, 1]: 1, a line down to 0, or a halving after each fifth."""
    if schedule == "linear":
        return 1.0 - progress if progress <= 1 else AFTER_THE_END
    if schedule == "step":
        return 0.5 ** min(int(5 * progress), 4)
    return 1.0

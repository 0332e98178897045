"""Where a stored episode ends, and whether that is a termination."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Ending(NamedTuple):
    """The end of an episode."""

    steps: int
    terminated: bool
    left_out: int  # later steps that no flag marks as over


def find_ending(flags: Mapping[str, np.ndarray], rewards: np.ndarray) -> Ending:
    """From any of the flags terminated, truncated, done and success. An episode ends at the first of the three ends.

    `done` may mean success or only the end of a recording, so it is a termination where the step has success or a
    positive reward. With no `done` either, a last step that pays the episode's only reward is one.
    """
    unset = np.zeros(len(rewards), bool)
    ends = flags.get("terminated", unset) | flags.get("truncated", unset) | flags.get("done", unset)
    last = int(ends.argmax()) if ends.any() else len(ends) - 1
    if "terminated" in flags:
        terminated = flags["terminated"][last]
    else:
        is_done = flags["done"][last] if "done" in flags else not rewards[:last].any()
        has_won = flags["success"][last] if "success" in flags else is_done and rewards[last] > 0
        terminated = has_won and not flags.get("truncated", unset)[last]
    return Ending(last + 1, bool(terminated), int((~ends[last + 1 :]).sum()))

"""The range of returns that a distributional critic can express: deriving it, widening it, and watching its edges."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from reverie.core.state import Stateful, keys

HEADROOM = 10.0  # a trained policy may be paid this many times as often as a random one
MARGIN = 0.1
LONGEST_HORIZON = 1000.0
SPARSE_SHARE = 0.01
SPARSE_REACH = 2.0
WATCHED_UPDATES = 200
ALARMING_SHARE = 0.005
WIDENING = 0.5  # of the width that would just hold the target
UNSEEN_LOGIT = -8.0  # of a return that has never been met, beside the mean logit


class RewardSurvey(Stateful):
    """Gains and losses, in that order, among the rewards that an agent will learn from."""

    stored_keys = keys("count", "paid_count", "largest", "largest_recurring", "total_recurring", "task_range")

    def __init__(self) -> None:
        self.count = self.paid_count = 0
        self.largest = np.zeros(2)
        # A terminal reward is paid once. The others can recur, and so add up over the horizon.
        self.largest_recurring = np.zeros(2)
        self.total_recurring = np.zeros(2)
        self.task_range = np.array([np.inf, -np.inf])

    def add(self, rewards: np.ndarray, task_rewards: np.ndarray, terminated: np.ndarray) -> None:
        """`rewards` include any bonus; `task_rewards` are the environment's own."""
        sides = np.maximum([rewards, -rewards], 0)
        self.count += len(rewards)
        self.paid_count += int(np.count_nonzero(task_rewards))
        self.largest[:] = np.maximum(self.largest, sides.max(1))
        self.largest_recurring[:] = np.maximum(self.largest_recurring, (sides * ~terminated).max(1))
        self.total_recurring += (sides * ~terminated).sum(1)
        self.task_range[:] = min(self.task_range[0], task_rewards.min()), max(self.task_range[1], task_rewards.max())

    def merge(self, other: "RewardSurvey") -> None:
        """Takes in another rank's."""
        self.count += other.count
        self.paid_count += other.paid_count
        self.largest[:] = np.maximum(self.largest, other.largest)
        self.largest_recurring[:] = np.maximum(self.largest_recurring, other.largest_recurring)
        self.total_recurring += other.total_recurring
        self.task_range[:] = min(self.task_range[0], other.task_range[0]), max(self.task_range[1], other.task_range[1])

    def support(self, gamma: float, v_min: float | None, v_max: float | None) -> tuple[float, float]:
        """The ends of the support; one that is given is kept."""
        horizon = 1 / max(1 - gamma, 1 / LONGEST_HORIZON)
        rate = np.minimum(HEADROOM * self.total_recurring / max(self.count, 1), self.largest_recurring)
        reach = rate * horizon + self.largest
        reach += MARGIN * reach.sum()
        # A reward that was rare, or never varied, says little of the size of the one that is still to be found.
        if self.paid_count < SPARSE_SHARE * self.count or not self.task_range[0] < self.task_range[1]:
            reach = np.maximum(reach, SPARSE_REACH * (self.largest if self.paid_count else 1))
        reach = reach if reach.any() else np.full(2, SPARSE_REACH)
        low, high, width = -float(reach[1]), float(reach[0]), float(reach.sum())
        if v_min is not None:
            return v_min, v_max if v_max is not None else high if high > v_min else v_min + width
        return (low, high) if v_max is None else (low if low < v_max else v_max - width, v_max)


def widened(low: float, high: float, below: float, above: float) -> tuple[float, float]:
    """The ends of a support that holds targets so far `below` and `above` this one, with room to spare."""
    room = WIDENING * (high - low + below + above)
    return low - (below + room if below else 0), high + (above + room if above else 0)


def logits_of_no_return(support: Tensor) -> Tensor:
    """Those of a distribution that peaks at a return of 0."""
    return (-support.abs() / (support[1] - support[0])).clamp(min=UNSEEN_LOGIT)


class AtomMap:
    """Carries logits over from one support to a wider one. It is linear, so it can be applied to a layer's weights.

    A new atom takes the mean logit of the old ones around it. One that has none becomes very unlikely.
    """

    def __init__(self, old: Tensor, new: Tensor) -> None:
        shares = (1 - (new[:, None] - old).abs() / (new[1] - new[0])).relu()
        is_unseen = shares.sum(1) < 1e-3
        shares[is_unseen] = 1
        self.mix = shares / shares.sum(1, keepdim=True)
        self.offsets = UNSEEN_LOGIT * is_unseen

    @torch.no_grad()
    def apply(self, rows: Tensor, *, is_bias: bool = False) -> None:
        """In place, to a tensor whose first axis runs through the atoms once for each distribution."""
        atoms = len(self.mix)
        mixed = self.mix @ rows.reshape(len(rows) // atoms, atoms, -1)
        rows.copy_((mixed + self.offsets[:, None] if is_bias else mixed).view(rows.shape))


class EdgeWatch(Stateful):
    """Warns, once, when targets keep falling outside a support that cannot widen."""

    stored_keys = keys("updates", "total_share", "warned")

    def __init__(self) -> None:
        self.updates = 0
        self.total_share = 0.0
        self.warned = False

    def add(self, share: float, support: Callable[[], tuple[float, float]], warn: Callable[[str], None]) -> None:
        """`share` is that of one update's targets which lay outside."""
        self.updates += 1
        self.total_share += share
        # As soon as the block's mean is sure to pass the limit, so that a short run is warned too.
        if self.total_share > ALARMING_SHARE * WATCHED_UPDATES and not self.warned:
            self.warned = True
            warn(
                "Targets are piling up at an edge of the value support [{:.4g}, {:.4g}], so returns beyond it "
                "look alike. Leave out v_min and v_max, or set them wider; edge_share in metrics.csv shows how "
                "often it happens.".format(*support())
            )
        if self.updates == WATCHED_UPDATES:
            self.updates, self.total_share = 0, 0.0

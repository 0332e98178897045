"""Diagnostics of acting: how often each action is taken, and the returns as the learner sees them."""

import numpy as np

from reverie.agents.metrics import MetricMeans
from reverie.core.state import Stateful, keys
from reverie.core.transition import Transition

MAX_LOGGED_OPTIONS = 32
_RETURN_NAMES = ("clipped_return", "shaped_return")


class BehaviourLog(Stateful):
    """Counts and sums since the last row of the log."""

    stored_keys = keys("counts", "clipped", "shaped", "returns")

    def __init__(self, options: int, num_envs: int) -> None:
        self.counts = [0] * options
        self.clipped = [0.0] * num_envs
        self.shaped = [0.0] * num_envs
        self.returns = MetricMeans()

    @property
    def names(self) -> tuple[str, ...]:
        """Its columns."""
        return (*_RETURN_NAMES, *(f"action_{option}" for option in range(min(len(self.counts), MAX_LOGGED_OPTIONS))))

    def add(self, transition: Transition, options: np.ndarray, clipped: np.ndarray, shaped: np.ndarray) -> None:
        """Takes in one step. `options` is [envs, 1]."""
        for env, (option,) in enumerate(options.tolist()):
            if transition.idle is not None and transition.idle[env]:
                continue
            self.counts[option] += 1
            self.clipped[env] += clipped.item(env)
            self.shaped[env] += shaped.item(env)
        if transition.any_ended:
            for env in np.flatnonzero(transition.terminated | transition.truncated).tolist():
                self.returns.add({"clipped_return": self.clipped[env], "shaped_return": self.shaped[env]})
                self.forget(env)

    def forget(self, env: int) -> None:
        """Drops that environment's open episode."""
        self.clipped[env] = self.shaped[env] = 0

    def take(self) -> dict[str, float]:
        """The mean returns and each option's share, since the last call."""
        counts, total = self.counts, sum(self.counts) or 1
        self.counts = [0] * len(counts)
        names = self.names[len(_RETURN_NAMES) :]
        return self.returns.take() | {name: count / total for name, count in zip(names, counts, strict=False)}

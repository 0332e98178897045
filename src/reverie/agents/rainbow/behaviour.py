"""Diagnostics of acting: how often each action is taken, and the returns as the learner sees them."""

import numpy as np

from reverie.agents.protocol import MetricMeans
from reverie.core.state import Stateful
from reverie.core.transition import Transition

MAX_LOGGED_OPTIONS = 32
_RETURN_NAMES = ("clipped_return", "shaped_return")


class BehaviourLog(Stateful):
    def __init__(self, options: int, num_envs: int) -> None:
        self.counts = [0] * options
        self.clipped, self.shaped = [0.0] * num_envs, [0.0] * num_envs
        self.returns = MetricMeans(_RETURN_NAMES)

    @property
    def names(self) -> tuple[str, ...]:
        return (*_RETURN_NAMES, *(f"action_{option}" for option in range(min(len(self.counts), MAX_LOGGED_OPTIONS))))

    def add(self, transition: Transition, options: np.ndarray, clipped: np.ndarray, shaped: np.ndarray) -> None:
        for env, option in enumerate(options.tolist()):
            self.counts[option] += 1
            self.clipped[env] += clipped.item(env)
            self.shaped[env] += shaped.item(env)
        if transition.any_ended:
            for env in np.flatnonzero(transition.terminated | transition.truncated).tolist():
                self.returns.add(np.array([self.clipped[env], self.shaped[env]]))
                self.forget(env)

    def forget(self, env: int) -> None:
        self.clipped[env] = self.shaped[env] = 0

    def take(self) -> dict[str, float]:
        counts, total = self.counts, sum(self.counts) or 1
        self.counts = [0] * len(counts)
        names = self.names[len(_RETURN_NAMES) :]
        return self.returns.take() | {name: count / total for name, count in zip(names, counts, strict=False)}

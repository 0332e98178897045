"""Diagnostics of acting: how often each action is taken, and the returns as the learner sees them."""

from typing import TYPE_CHECKING

import numpy as np

from reverie.agents.components.component import Component, Step
from reverie.agents.components.metrics import MetricMeans
from reverie.core.observations import Observations
from reverie.core.state import keys

if TYPE_CHECKING:
    from reverie.agents.rainbow.algorithm import Rainbow

MAX_LOGGED_OPTIONS = 32
_RETURN_NAMES = ("clipped_return", "shaped_return")


class BehaviourLog(Component):
    """Counts and sums since the last row of the log."""

    stored_keys = keys("counts", "clipped", "shaped", "returns")

    def __init__(self, agent: "Rainbow") -> None:
        super().__init__(agent)
        options, num_envs = agent.policy.network.options, agent.setup.num_envs
        self.metric_names = (
            *_RETURN_NAMES,
            *(f"action_{option}" for option in range(min(options, MAX_LOGGED_OPTIONS))),
        )
        self.counts = [0] * options
        self.clipped = [0.0] * num_envs
        self.shaped = [0.0] * num_envs
        self.returns = MetricMeans()

    def store(self, step: Step) -> None:
        """Counts each environment's option."""
        transition = step.transition
        self._count(step.action, step.task_reward, step.reward, transition.idle)
        if transition.any_ended:
            self._end(transition.terminated | transition.truncated)

    def store_stretch(self, steps: Step) -> None:
        """Likewise, for each."""
        ended = steps.transition.terminated | steps.transition.truncated
        for t, any_ended in enumerate(np.asarray(ended.any(1)).tolist()):
            self._count(steps.action[t], steps.task_reward[t], steps.reward[t], None)
            if any_ended:
                self._end(ended[t])

    def _count(self, actions: np.ndarray, clipped: np.ndarray, shaped: np.ndarray, idle: np.ndarray | None) -> None:
        for env, (option,) in enumerate(self.agent.policy.options_of(actions).tolist()):
            if idle is None or not idle[env]:
                self.counts[int(option)] += 1
                self.clipped[env] += clipped.item(env)
                self.shaped[env] += shaped.item(env)

    def _end(self, ended: np.ndarray) -> None:
        for env in np.flatnonzero(ended).tolist():
            self.returns.add({"clipped_return": self.clipped[env], "shaped_return": self.shaped[env]})
            self._forget(env)

    def abandon(self, env: int, observations: Observations) -> None:
        """That episode counts towards no return."""
        self._forget(env)

    def _forget(self, env: int) -> None:
        self.clipped[env] = self.shaped[env] = 0

    def take_metrics(self) -> dict[str, float]:
        """The mean returns and each option's share, since the last call."""
        counts, total = self.counts, sum(self.counts) or 1
        self.counts = [0] * len(counts)
        names = self.metric_names[len(_RETURN_NAMES) :]
        return self.returns.take() | {name: count / total for name, count in zip(names, counts, strict=False)}

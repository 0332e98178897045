"""CQN's imitation of itself: an episode that succeeds joins the demonstrations."""

from typing import TYPE_CHECKING

import numpy as np

from reverie.agents.components.component import Component, Step
from reverie.core.observations import Observations
from reverie.core.state import keys

if TYPE_CHECKING:
    from reverie.agents.cqn.algorithm import CQN


class Successes(Component):
    """It must come after the agent's `replay`, and does nothing while that has no demonstrations."""

    stored_keys = keys("episode_lengths", "added")
    metric_names = ("successes_added",)

    def __init__(self, agent: "CQN") -> None:
        super().__init__(agent)
        self.episode_lengths = np.zeros(agent.setup.num_envs, np.int64)  # in stored steps
        self.added = 0

    def store(self, step: Step) -> None:
        """Follows each environment's episode."""
        transition, replay = step.transition, self.agent.replay
        self.episode_lengths += ~transition.void
        if not transition.any_ended:
            return
        for env in transition.succeeded if replay.demos and self.agent.config.imitate_successes else ():
            if self.episode_lengths[env]:
                replay.demonstrate_latest(env, int(self.episode_lengths[env]))
                self.added += 1
        self.episode_lengths[transition.terminated | transition.truncated] = 0

    def abandon(self, env: int, observations: Observations) -> None:
        """That episode has not succeeded."""
        self.episode_lengths[env] = 0

    def take_metrics(self) -> dict[str, float]:
        """How many it has added in all."""
        return {"successes_added": self.added} if self.agent.replay.clock.has_started else {}

"""Gets a greedy policy out of a loop, as when it never serves the ball."""

from typing import TYPE_CHECKING

import numpy as np

from reverie.agents.components.component import Component, Step
from reverie.agents.components.scouting.survey import fingerprint
from reverie.core.masks import MASK
from reverie.core.observations import Observations
from reverie.core.state import keys

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

PATIENCE = 24  # steps without a reward, before it even looks
REMEMBERED_STEPS = 64
REPEATS = 8


class Ruts(Component):
    """Acts at random wherever the very same image keeps coming back, long after the last reward."""

    stored_keys = keys("generator", "seen", "unpaid")

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        self.generator = agent.setup.generator("ruts")
        self.seen = np.zeros((agent.setup.num_envs, REMEMBERED_STEPS), np.int64)
        self.unpaid = [0] * agent.setup.num_envs  # steps since a reward, or the episode's start

    def _steer(self, step: Step, observations: Observations) -> None:
        """Replaces the actions of the rows that are stuck."""
        waiting = [env for env, steps in enumerate(self.unpaid) if steps >= PATIENCE]
        if (envs := [env for env in waiting if self._is_stuck(observations, env)]) and not step.is_random:
            masks = observations[MASK][envs] if MASK in observations else None
            self.agent.acting.replace(step, envs, self.agent.setup.actions.random(self.generator, len(envs), masks))

    def _is_stuck(self, observations: Observations, env: int) -> bool:
        looks = self.unpaid[env] - PATIENCE
        self.seen[env, looks % REMEMBERED_STEPS] = latest = fingerprint(observations, env)
        return bool(np.count_nonzero(self.seen[env, : looks + 1] == latest) >= REPEATS)

    def store(self, step: Step) -> None:
        """A reward or an episode's end starts the count again."""
        transition = step.transition
        for env, reward in enumerate(transition.reward.tolist()):
            has_ended = transition.any_ended and (transition.terminated[env] or transition.truncated[env])
            self.unpaid[env] = 0 if reward or has_ended else self.unpaid[env] + 1

    def abandon(self, env: int, observations: Observations) -> None:
        """Likewise."""
        self.unpaid[env] = 0

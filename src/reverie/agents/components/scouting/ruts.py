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

REMEMBERED_STEPS = 64
REPEATS = 8
_NOTHING = -1


class Ruts(Component):
    """Acts at random wherever the very same image keeps coming back, with no reward in between."""

    stored_keys = keys("generator", "seen", "place")

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        self.generator = agent.setup.generator("ruts")
        self.seen = np.full((agent.setup.num_envs, REMEMBERED_STEPS), _NOTHING)
        self.place = 0

    def _steer(self, step: Step, observations: Observations) -> None:
        """Replaces the actions of the rows that are stuck."""
        self.place = (self.place + 1) % REMEMBERED_STEPS
        self.seen[:, self.place] = [fingerprint(observations, env) for env in range(len(self.seen))]
        repeats = (self.seen == self.seen[:, self.place, None]).sum(1)
        if envs := np.flatnonzero(repeats >= REPEATS).tolist():
            masks = observations[MASK][envs] if MASK in observations else None
            self.agent.acting.replace(step, envs, self.agent.setup.actions.random(self.generator, len(envs), masks))

    def store(self, step: Step) -> None:
        """A reward or an episode's end starts the count again."""
        transition = step.transition
        if transition.any_ended or transition.reward.any():
            self.seen[transition.terminated | transition.truncated | (transition.reward != 0)] = _NOTHING

    def abandon(self, env: int, observations: Observations) -> None:
        """Likewise."""
        self.seen[env] = _NOTHING

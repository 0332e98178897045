"""How long CQN imitates. Imitation holds the demonstrated bins on top, so the critic cannot learn of better ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from reverie.agents.components.component import Component, Step
from reverie.core.demonstration import Demonstration
from reverie.core.state import keys

if TYPE_CHECKING:
    from reverie.agents.cqn.algorithm import CQN


class Imitation(Component):
    """It ends after `imitation_fraction` of the run, if the rewards alone can guide the agent."""

    stored_keys = keys("rewards_suffice")

    def __init__(self, agent: "CQN") -> None:
        super().__init__(agent)
        self.rewards_suffice = False

    @property
    def is_over(self) -> bool:
        """Whether the demonstrations are now only experience, like the agent's own."""
        agent = self.agent
        return self.rewards_suffice and min(agent.setup.share_of_run(agent.steps), 1) > agent.config.imitation_fraction

    def judge(self, episodes: Sequence[Demonstration]) -> None:
        """Rewards suffice if they change at most steps, and no episode ends on a prize, which they may not lead to."""
        agent = self.agent
        changes = np.concatenate([np.diff(agent.reward_pipeline.clipped(each.rewards)) != 0 for each in episodes])
        has_a_goal = any(each.terminated and each.rewards[-1] > 0 for each in episodes)
        self.rewards_suffice = bool(2 * changes.sum() > len(changes)) and not has_a_goal
        if not self.rewards_suffice and agent.config.imitation_fraction < 1 and agent.setup.total_steps:
            agent.setup.warn(
                "The demonstrations' rewards are sparse or end on a prize, so cqn imitates for the whole run, "
                "whatever imitation_fraction is."
            )

    def store(self, step: Step) -> None:
        """An operator who corrects the agent means to be followed."""
        if step.transition.corrected:
            self.rewards_suffice = False

"""When an agent that learns from replay makes its updates."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from reverie.agents.components.component import Clock
from reverie.core.errors import InputError
from reverie.core.state import keys

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

UPDATES_IN_AN_EPOCH = 100
MOST_OWED_UPDATES = 100
CATCH_UP_UPDATES = 200


class UpdateClock(Clock):
    """Makes `pretrain_updates` from the demonstrations, or has the agent act at random for `learning_starts` steps.

    Then it makes `gradient_steps` updates for every `train_freq` steps. Those four are fields of `ReplayConfig`.
    """

    stored_keys = keys("learning_since", "unearned")

    def __init__(self, agent: "Algorithm", can_sample: Callable[[], bool]) -> None:
        super().__init__(agent)
        config, setup = agent.config, agent.setup
        self.can_sample = can_sample
        self.may_start: Callable[[], bool] = lambda: True  # an agent's own condition for the warm-up to end
        self.learning_since: int | None = None
        self.unearned = 0  # the updates that no step has paid for
        agent.acting.is_warming_up = not setup.parent
        if config.pretrain_updates and not setup.has_demos:
            raise InputError("pretrain_updates needs demonstrations. Give them with --demos PATH.")
        if 0 < setup.total_steps <= config.learning_starts:
            setup.warn(
                f"steps is {setup.total_steps:,}, but learning_starts is {config.learning_starts:,}, "
                "so nothing will be learned."
            )

    @property
    def has_started(self) -> bool:
        """Whether the warm-up is over."""
        return self.learning_since is not None

    @property
    def progress(self) -> float:
        """The share of the run that has been stored, or in a run of no steps, of its updates that have been made."""
        agent = self.agent
        if agent.setup.total_steps:
            return float(agent.setup.share_of_run(agent.steps))
        return float(agent.updates / agent.config.pretrain_updates)

    def take_due_updates(self, most: int | None) -> int:
        """Those that the steps so far have earned."""
        agent, config = self.agent, self.agent.config
        if self.learning_since is None:
            if agent.steps < config.learning_starts:
                return 0
            if not all(agent.setup.ranks.gather(self.can_sample() and self.may_start())):
                return 0
            self._start()
        owed = self.owed_updates
        if most is None:
            return owed
        # A learner that is slower than the control loop would otherwise owe more and more.
        self.unearned -= max(owed - MOST_OWED_UPDATES, 0)
        return min(owed, most)

    @property
    def owed_updates(self) -> int:
        """The memory may be empty after damage, but a rank cannot sit an update out."""
        agent, config = self.agent, self.agent.config
        if self.learning_since is None or (agent.setup.ranks.size == 1 and not self.can_sample()):
            return 0
        earned = (agent.steps - self.learning_since) * config.gradient_steps // config.train_freq
        return max(config.pretrain_updates + self.unearned + earned - agent.updates, 0)

    def _start(self) -> None:
        if self.learning_since is None:
            self.learning_since = self.agent.steps
            self.agent.acting.is_warming_up = False
            self.agent.start_learning()

    @property
    def needs_pretraining(self) -> bool:
        """Until the agent has made its `pretrain_updates`."""
        return bool(self.agent.updates < self.agent.config.pretrain_updates)

    @property
    def pretraining_epochs(self) -> int:
        """An epoch is a hundred updates."""
        return math.ceil(self.agent.config.pretrain_updates / UPDATES_IN_AN_EPOCH)

    def settings_for_updates(self, updates: int) -> dict[str, Any]:
        """Refuses fewer than it has made."""
        if updates < self.agent.updates:
            raise InputError(
                f"updates is the run's new total, so it must be at least {self.agent.updates}, got {updates}."
            )
        return {"pretrain_updates": updates}

    def pretrain(self) -> dict[str, float]:
        """A hundred calls of the agent's `learn_offline`."""
        agent = self.agent
        self._start()
        left_in_the_epoch = UPDATES_IN_AN_EPOCH - agent.updates % UPDATES_IN_AN_EPOCH
        for _ in range(min(left_in_the_epoch, agent.config.pretrain_updates - agent.updates)):
            agent.make_update(agent.learn_offline)
        return agent.metrics.take()

    def catch_up(self) -> None:
        """For when actions have come to stand for other commands. The networks learn that before they act again."""
        if self.agent.acting.is_warming_up or not self.can_sample():
            return
        self._start()
        self.unearned += CATCH_UP_UPDATES
        for _ in range(CATCH_UP_UPDATES):
            self.agent.make_update(self.agent.learn)

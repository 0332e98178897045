"""What the agents that learn from replay share: the memory, the warm-up, and when updates come."""

import math
from abc import abstractmethod
from typing import Any

from reverie.agents.setup import Setup
from reverie.agents.stock import StockAgent
from reverie.compiler.inputs import Outputs
from reverie.core.errors import diverged
from reverie.core.observations import Observations
from reverie.core.state import keys
from reverie.maths.schedules import schedule_factor
from reverie.memory.replay import Replay, warm_up_replay

UPDATES_IN_AN_EPOCH = 100
MOST_OWED_UPDATES = 100


class ReplayAgent(StockAgent):
    """Acts at random for `learning_starts` steps, and then makes `gradient_steps` updates every `train_freq` steps."""

    stored_keys = keys("replay", "steps", "learning_since")
    replay: Replay

    def __init__(self, config: Any, setup: Setup, stream: str) -> None:
        super().__init__(config, setup, stream)
        self.steps = 0
        self.learning_since: int | None = None
        if 0 < setup.total_steps <= config.learning_starts:
            setup.warn(
                f"steps is {setup.total_steps:,}, but learning_starts is {config.learning_starts:,}, "
                "so nothing will be learned."
            )

    @property
    def progress(self) -> float:
        """The share of the run that has been stored, or in a run of no steps, of its updates that have been made."""
        total = self.setup.total_steps
        return self.steps / total if total else self.updates / self.pretrain_updates

    @property
    def rate_factor(self) -> float:
        """What `lr_schedule` makes of the learning rate now."""
        return schedule_factor(self.config.lr_schedule, self.progress)

    def warm_up(self) -> None:
        """See `Agent`."""
        super().warm_up()
        warm_up_replay(self.setup.observations)

    def abandon(self, env: int, observations: Observations) -> None:
        """See `Agent`."""
        self.replay.abandon(env)
        self.actor.carried.restart(env)

    def update(self) -> None:
        """Makes the updates that the steps so far have earned."""
        config = self.config
        if self.learning_since is None:
            if self.steps < config.learning_starts or not all(self.setup.ranks.gather(self.has_enough_to_learn)):
                return
            self.start_learning()
        owed = self.owed_updates
        if self.most_updates is not None:
            assert self.learning_since is not None
            # A learner that is slower than the control loop would otherwise owe more and more.
            self.learning_since += max(owed - MOST_OWED_UPDATES, 0) * config.train_freq // config.gradient_steps
            owed = min(owed, self.most_updates)
        for _ in range(owed):
            self.learn()
            self.updates += 1

    @property
    def has_enough_to_learn(self) -> bool:
        """Whether the warm-up may end, once `learning_starts` has passed."""
        return self.replay.can_sample

    @property
    def owed_updates(self) -> int:
        """See `Agent`."""
        # The memory may be empty after damage. A rank cannot sit an update out.
        if self.learning_since is None or (self.setup.ranks.size == 1 and not self.replay.can_sample):
            return 0
        earned = (self.steps - self.learning_since) * self.config.gradient_steps // self.config.train_freq
        return max(self.pretrain_updates + earned - self.updates, 0)

    @property
    def pretrain_updates(self) -> int:
        """How many updates come before the first step, from demonstrations alone."""
        return 0

    @property
    def needs_pretraining(self) -> bool:
        """See `Agent`."""
        return self.updates < self.pretrain_updates

    def pretrain(self) -> dict[str, float]:
        """See `Agent`."""
        if self.learning_since is None:
            self.start_learning()
        for _ in range(min(UPDATES_IN_AN_EPOCH, self.pretrain_updates - self.updates)):
            self.learn_offline()
            self.updates += 1
        return self.metrics.take()

    def learn_offline(self) -> None:
        """One update, from the demonstrations alone."""
        self.learn()

    def start_learning(self) -> None:
        """Ends the warm-up."""
        self.learning_since = self.steps
        self.actor.is_warming_up = False

    @abstractmethod
    def learn(self) -> None:
        """One update, from the memory alone."""

    def log(self, results: Outputs, *must_be_finite: str) -> None:
        """Adds one update's diagnostics to the log, or stops a run that has diverged."""
        if not math.isfinite(sum([float(results[name]) for name in must_be_finite])):
            raise diverged("the loss or its gradient")
        self.metrics.add(results)

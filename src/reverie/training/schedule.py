"""When a run logs, evaluates, checkpoints and finishes."""

import math

from reverie.training.session import Session
from reverie.training.tally import Tally


class Schedule:
    """Says what is due. It goes by steps, or offline by epochs, so a resumed run does each thing on the same one."""

    def __init__(self, session: Session, tally: Tally) -> None:
        self._session = session
        self._tally = tally
        self._agent = session.agent

    @property
    def position(self) -> int:
        """How far the run has got."""
        return self._tally.pretraining_epochs if self._session.is_offline else self._tally.step

    @property
    def total(self) -> int:
        """Its position at the end."""
        if not self._session.is_offline:
            return self._session.plan.run.steps
        # A run that was extended has had a short epoch at its first end.
        return max(self._agent.pretraining_epochs, self.position + self._agent.needs_pretraining)

    def has_reached_its_return(self) -> bool:
        """Whether the best evaluation, or without evaluations the logged return, has reached `stop_at_return`."""
        run = self._session.plan.run
        judged = self._tally.best_return if run.eval_every else self._tally.episode_return
        return run.stop_at_return is not None and judged is not None and judged >= run.stop_at_return

    def is_finished(self) -> bool:
        """Whether the run has taken all its steps or reached its return."""
        has_taken_all_steps = self._tally.step >= self._session.plan.run.steps and not self._agent.needs_pretraining
        return has_taken_all_steps or self.has_reached_its_return()

    def log_is_due(self) -> bool:
        """Whether it is time for a row of metrics."""
        return self._tally.step >= self._next(self._tally.logged_step, self._session.plan.run.log_every)

    def evaluation_is_due(self) -> bool:
        """Whether it is time to evaluate: periodically, and once between pretraining and the first step."""
        tally, every = self._tally, self._session.plan.run.eval_every
        if tally.pretraining_epochs and not (self.position or self._agent.needs_pretraining):
            return bool(every) and tally.best_return is None
        return self.position >= self._next(tally.evaluated_step, every)

    def checkpoint_is_due(self, saved_position: int, *, is_old: bool) -> bool:
        """Whether it is time to checkpoint. Without `checkpoint_every`, that is when the last one `is_old`."""
        every = self._session.plan.run.checkpoint_every
        return is_old if every is None else self.position >= self._next(saved_position, every)

    def next_due_step(self, saved_step: int) -> float:
        """The first step at which anything is due, or the run's last step."""
        run = self._session.plan.run
        return min(
            self._next(self._tally.logged_step, run.log_every),
            self._next(self._tally.evaluated_step, run.eval_every),
            self._next(saved_step, run.checkpoint_every),
            run.steps,
        )

    def _next(self, last: int, every: int | None) -> float:
        """The first multiple of `every` after `last`, or the run's end if that comes sooner."""
        total = self.total
        return min((last // every + 1) * every, total) if every and last < total else math.inf

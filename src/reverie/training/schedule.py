"""When a run logs, evaluates, checkpoints and finishes."""

import math

from reverie.agents.protocol import Agent
from reverie.storage.config import RunConfig
from reverie.training.tally import Tally


class Schedule:
    """Says what is due. It goes by the step count, so a resumed run does each thing at the same steps."""

    def __init__(self, run: RunConfig, tally: Tally, agent: Agent) -> None:
        self._run = run
        self._tally = tally
        self._agent = agent

    def has_reached_its_return(self) -> bool:
        """Whether the best evaluation, or without evaluations the logged return, has reached `stop_at_return`."""
        run = self._run
        judged = self._tally.best_return if run.eval_every else self._tally.episode_return
        return run.stop_at_return is not None and judged is not None and judged >= run.stop_at_return

    def is_finished(self) -> bool:
        """Whether the run has taken all its steps or reached its return."""
        has_taken_all_steps = self._tally.step >= self._run.steps and not self._agent.needs_pretraining
        return has_taken_all_steps or self.has_reached_its_return()

    def log_is_due(self) -> bool:
        """Whether it is time for a row of metrics."""
        return self._tally.step >= self._next(self._tally.logged_step, self._run.log_every)

    def evaluation_is_due(self) -> bool:
        """Whether it is time to evaluate: periodically, and once between pretraining and the first step."""
        tally = self._tally
        if tally.pretraining_epochs and not (tally.step or self._agent.needs_pretraining):
            return bool(self._run.eval_every) and tally.best_return is None
        return tally.step >= self._next(tally.evaluated_step, self._run.eval_every)

    def checkpoint_is_due(self, saved_step: int, *, is_old: bool) -> bool:
        """Whether it is time to checkpoint. Without `checkpoint_every`, that is when the last one `is_old`."""
        if self._run.checkpoint_every is None:
            return is_old
        return self._tally.step >= self._next(saved_step, self._run.checkpoint_every)

    def next_due_step(self, saved_step: int) -> float:
        """The first step at which anything is due, or the run's last step."""
        return min(
            self._next(self._tally.logged_step, self._run.log_every),
            self._next(self._tally.evaluated_step, self._run.eval_every),
            self._next(saved_step, self._run.checkpoint_every),
            self._run.steps,
        )

    def _next(self, last: int, every: int | None) -> float:
        """The first multiple of `every` after `last`, or the run's last step if that comes sooner."""
        total = self._run.steps
        return min((last // every + 1) * every, total) if every and last < total else math.inf

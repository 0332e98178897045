"""Decides whether a run stops early: on a signal, at its time limit, or at a callback's request."""

import math
import time
from typing import NamedTuple

from reverie.core.signals import StopRequest
from reverie.distributed.ranks import Ranks
from reverie.storage.logs import Row
from reverie.training.curriculum import Curriculum
from reverie.training.hooks import Callback, asks_to_stop


class Vote(NamedTuple):
    """What the ranks must agree on between ticks, because it depends on a clock, a signal or the first rank alone."""

    signal: int
    reason: str  # to stop early without a signal
    checkpoint_is_old: bool
    tick_steps: int

    @property
    def stops(self) -> bool:
        """Whether the run is to stop now."""
        return bool(self.signal or self.reason)


class Stopper:
    """Collects the reasons to stop, and has all ranks act on them at the same step."""

    def __init__(self, ranks: Ranks, started: float, time_limit: float | None) -> None:
        self.request = StopRequest()
        self.reason = ""
        self.has_worked = False  # set by the loop after its first tick
        self._ranks = ranks
        self._deadline = started + (time_limit or math.inf)
        self._callback_error: Exception | None = None

    def is_out_of_time(self) -> bool:
        """Whether the time limit has passed. It never has before the first tick, so every resume makes progress."""
        return self.has_worked and time.monotonic() >= self._deadline

    def is_asked(self) -> bool:
        """Whether this process has a reason to stop. Any thread may ask."""
        return bool(self.request.signal or self.reason or self.is_out_of_time())

    def ask(self, callback: Callback | None, row: Row, curriculum: Curriculum) -> None:
        """Gives a row to the user's callback. The run stops if that returns True or raises."""
        try:
            if asks_to_stop(callback, row, curriculum):
                self.reason = "by a callback"
        except Exception as error:  # raised again once there is a checkpoint
            self.reason = "by an error in a callback"
            self._callback_error = error

    def vote(self, *, checkpoint_is_old: bool, tick_steps: int) -> Vote:
        """The ranks' joint decision: any rank can stop the run, and the first rank's clock settles the rest."""
        reason = self.reason or ("by the time limit" if self.is_out_of_time() else "")
        votes = self._ranks.gather(Vote(self.request.signal, reason, checkpoint_is_old, tick_steps))
        self.reason = max(vote.reason for vote in votes)
        signal = self.request.adopt(max(vote.signal for vote in votes))
        return votes[0]._replace(signal=signal, reason=self.reason)

    def pass_on(self) -> None:
        """Raises the callback's error or acts on the signal that stopped the run. Call it after the checkpoint."""
        if self._callback_error:
            raise self._callback_error
        self.request.pass_on()

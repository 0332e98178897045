"""The thread on which a step-by-step learner learns in real time."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator

from reverie.agents.protocol import Agent
from reverie.core.transition import Transition
from reverie.distributed.process import collect_garbage, fixed_arithmetic, quick_turns
from reverie.robot.period import PeriodLog
from reverie.robot.split_agent import SplitAgent


class BackgroundLearning:
    """Runs the learning half of a `SplitAgent` until `close`."""

    def __init__(self, agent: Agent, threads: int) -> None:
        self._borrowed = contextlib.ExitStack()
        self._borrowed.enter_context(fixed_arithmetic(threads))
        self.split = SplitAgent(agent)
        self._borrowed.enter_context(quick_turns())
        self._agent = agent
        self._periods = PeriodLog(None, agent, is_real_time=True)
        self._period: float | None = None
        self._acted_at = 0.0
        self._is_closing = False
        self._error: Exception | None = None
        self._metrics: list[dict[str, float]] = []
        self._thread = self._start()

    def _start(self) -> threading.Thread:
        self._is_closing = False
        thread = threading.Thread(target=self._learn, name="learner", daemon=True)
        thread.start()
        return thread

    def _learn(self) -> None:
        agent = self._agent
        try:
            with agent.setup.backend.running():
                while not self._is_closing:
                    updates = agent.updates
                    self.split.work()
                    if agent.updates > updates:
                        self._metrics[:] = [agent.take_metrics() | self._periods.take()]
                self.split.store_backlog()
        except Exception as error:
            self._error = error

    def note_action(self, *, begins_episode: bool) -> None:
        """Call it as each action is handed out, to time the user's loop."""
        if begins_episode:  # the machine is at rest
            collect_garbage()
        now = time.monotonic()
        self._period = now - self._acted_at if self._acted_at and not begins_episode else None
        self._acted_at = now

    def observe(self, transition: Transition, *, is_overridden: bool) -> None:
        """Hands a step to the thread."""
        self.split.observe(transition, functools.partial(self._periods.add, self._period), is_overridden=is_overridden)

    def take_metrics(self) -> dict[str, float] | None:
        """Those of the latest update, if it is new. Raises the error that ended the learning, if there was one."""
        if self._error:
            raise self._error
        return self._metrics.pop() if self._metrics else None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within the block, the agent holds every step so far, and does not change."""
        self._stop()
        if self._error:
            raise self._error
        try:
            yield
        finally:
            self._thread = self._start()

    def _stop(self) -> None:
        self._is_closing = True
        if self._thread is not threading.current_thread():  # a collection of garbage may call `close` on any
            self._thread.join()

    def close(self) -> None:
        """Stores the steps that wait, and ends the thread."""
        with self._borrowed:  # Ctrl-C may cut the wait short
            self._stop()
        self._agent.most_updates = None

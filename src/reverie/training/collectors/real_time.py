"""Steps of one machine on the main thread, while another thread learns, logs and checkpoints."""

import contextlib
import copy
import functools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from reverie.agents.protocol import Agent
from reverie.distributed.process import quick_turns
from reverie.envs.calls import MethodCall
from reverie.envs.vector import VectorEnv
from reverie.robot.split_agent import SplitAgent, require_splittable
from reverie.storage.config import RunConfig
from reverie.training.collectors.collector import TICK_SECONDS
from reverie.training.collectors.hardware import HardwareCollector
from reverie.training.stopping import Stopper
from reverie.training.tally import Tally

_POLL_SECONDS = 0.02


class RealTimeCollector(HardwareCollector):
    """Signals and the watchdog can reach only the main thread, so that is the one that calls the environment."""

    def __init__(self, agent: Agent, pool: VectorEnv, tally: Tally, stopper: Stopper, run: RunConfig) -> None:
        super().__init__(agent, pool, tally, stopper, run)
        require_splittable(agent)
        self._split: SplitAgent | None = None  # made once any pretraining is over
        self._requests: queue.SimpleQueue[tuple[MethodCall, Future[list[Any]]]] = queue.SimpleQueue()
        self._is_halting = False
        self._control_has_ended = threading.Event()
        self._learner: threading.Thread | None = None
        self._learners_error: BaseException | None = None

    @property
    def has_ended(self) -> bool:
        """Once the loop has closed, and the agent has every step."""
        return self._control_has_ended.is_set() and not (self._split and self._split.backlog)

    def must_stop(self) -> bool:
        """Also once the learner has ended."""
        return self._is_halting or super().must_stop()

    # On the main thread

    def drive(self, run_ticks: Callable[[], None]) -> None:
        """The environment is closed on every way out."""
        self._learner = threading.Thread(target=self._learn, args=(run_ticks,), name="learner", daemon=True)
        first_step = self.tally.step
        with quick_turns(), self.agent.setup.surroundings.entered():  # once, for both threads
            self._learner.start()
            try:
                self._control(first_step)
            finally:
                self.control.close()
                self.settle()
        if self._learners_error:
            raise self._learners_error

    def _control(self, taken: int) -> None:
        while not (self._split or self.must_stop()):
            self._answer_requests()
            time.sleep(_POLL_SECONDS)
        split = self._split
        while split and taken < self.total_steps and (move := self.control.step(split.act, split.abandon)):
            taken += 1
            move = copy.deepcopy(move)
            split.observe(move.command.transition, functools.partial(self.count, move))
            self._answer_requests()

    def _answer_requests(self) -> None:
        while not self._requests.empty():
            call, answer = self._requests.get()
            try:
                answer.set_result(self.control.call(call))
            except Exception as error:  # for the callback that made the call
                answer.set_exception(error)

    def settle(self) -> None:
        """The learner stores the steps that are left, and checkpoints."""
        self._is_halting = True
        self._control_has_ended.set()
        if self._learner:
            self._learner.join()

    # On the learner's thread

    def _learn(self, run_ticks: Callable[[], None]) -> None:
        try:
            run_ticks()
        except BaseException as error:
            self._learners_error = error
        finally:
            self._is_halting = True

    def collect(self, until: float, tick_steps: int) -> None:
        """Stores the steps that the main thread has taken, and learns."""
        self._split = self._split or SplitAgent(self.agent)
        deadline = time.monotonic() + TICK_SECONDS
        while self.tally.step < until and not self.has_ended and time.monotonic() < deadline:
            self._split.work(most_steps=until - self.tally.step)

    def halt(self) -> None:
        """Closes the environment."""
        self._is_halting = True
        self._control_has_ended.wait()
        if self._split:
            self._split.store_backlog()

    def call(self, call: MethodCall) -> list[Any]:
        """The main thread makes it between two steps."""
        answer: Future[list[Any]] = Future()
        self._requests.put((call, answer))
        while not (answer.done() or self._control_has_ended.is_set()):
            with contextlib.suppress(TimeoutError):
                answer.exception(_POLL_SECONDS)
        return answer.result() if answer.done() else self.control.call(call)

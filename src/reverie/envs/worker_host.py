"""The worker's side: hosts environments, answers its parent's calls, and never outlives that parent."""

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import threading
import time
import traceback
from types import FrameType
from typing import IO, Any

import numpy as np

from reverie.core import readings
from reverie.core.errors import Halted, InputError, describe
from reverie.core.generators import seeded_globals
from reverie.core.observations import Observations
from reverie.core.signals import SCHEDULER_SIGNALS, Terminated, disregard, report_crashes
from reverie.envs.calls import MethodCall
from reverie.envs.checked import CheckedEnv, Misbehaviour
from reverie.envs.episode import Replay
from reverie.envs.shared_state import shared_values
from reverie.envs.source import EnvSource
from reverie.envs.watchdog import INTERRUPT

SHOW_STACK = getattr(signal, "SIGUSR1", None)
_POLL_SECONDS = 0.2
_CLOSING_SECONDS = 3
# A shell, because it still runs when native code holds the interpreter's lock. Its input ends with the parent.
_GUARDIAN = f"trap '' INT TERM HUP USR1 USR2; read _; sleep {_CLOSING_SECONDS}; kill -s KILL 0"


def send(pipe: IO[bytes], message: Any) -> None:
    """Writes one message to a pipe between a worker and its parent."""
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


class _Host:
    """Answers the calls."""

    def __init__(self) -> None:
        self.envs: list[CheckedEnv] = []
        self.is_serving = True
        self._out: Observations = {}
        self._source: EnvSource | None = None
        self._replays: dict[int, Replay] = {}
        self._generators = contextlib.ExitStack()

    def answer(self, slot: int, method: str, argument: Any) -> Any:
        if method == "step":
            return self.envs[slot].step(np.frombuffer(argument, np.float32), self._out), self._observation()
        if method == "reset":
            self.envs[slot].reset(argument, self._out)
            return self._observation()
        return getattr(self, method)(slot, argument)

    def can_sense(self, slot: int, _: None) -> bool:
        return self.envs[slot].can_sense()

    def sense(self, slot: int, _: None) -> list[bytes]:
        self.envs[slot].sense(self._out)
        return self._observation()

    def _observation(self) -> list[bytes]:
        return [array.tobytes() for array in self._out.values()]

    def make(self, slot: int, pickled_source: bytes) -> Any:
        try:
            # Once, so that a worker's environments share their classes and closures as they would in one process.
            if self._source is None:
                texts, source = pickle.loads(pickled_source)
                readings.serve(texts)
                self._source = pickle.loads(source)
        except Exception as error:
            raise Misbehaviour(f"a worker cannot load its factory ({describe(error)})") from error
        assert self._source
        self.envs.append(CheckedEnv(self._source))
        self._out = self.envs[slot].observation_layout.zeros()
        return self.envs[slot].info

    def seed_globals(self, slot: int, seed: int) -> None:
        self._generators.enter_context(seeded_globals(seed))

    def snapshot(self, slot: int, _: None) -> Any:
        return self.envs[slot].snapshot()

    def constants(self, slot: int, _: None) -> dict[str, str]:
        return self.envs[slot].constants()

    def call(self, slot: int, call: MethodCall) -> Any:
        answer = self.envs[slot].call(call)
        try:
            pickle.dumps(answer)
        except Exception as error:
            raise InputError(f"The answer of {call.name}() cannot leave its worker ({describe(error)}).") from error
        return answer

    def mask_convention(self, slot: int, _: None) -> str:
        return self.envs[slot].mask_convention()

    def shared_values(self, slot: int, _: None) -> dict[str, str]:
        assert self._source
        return shared_values(self._source.load())

    def replay(self, slot: int, saved: Any) -> Any:
        if saved is not None:
            self._replays[slot] = Replay(self.envs[slot], saved)
        return self._replays[slot].advance()

    def interrupt(self, number: int, frame: FrameType | None) -> None:
        if self.is_serving:
            self.is_serving = False
            raise Terminated


def serve(parent: int, lifeline: int, stack_file: int) -> None:
    """The worker's main loop: answers calls until the parent closes the pipe.

    `lifeline` is a pipe that ends when the parent does. On `SHOW_STACK`, the stack is written to `stack_file`.
    """
    calls, replies = _take_the_pipes()
    report_crashes()
    for number in SCHEDULER_SIGNALS:  # the parent decides when to stop
        disregard(number)
    host = _Host()
    guardian = None
    if INTERRUPT and SHOW_STACK:
        signal.signal(INTERRUPT, host.interrupt)
        os.set_inheritable(stack_file, False)
        faulthandler.register(SHOW_STACK, stack_file, all_threads=False)
        silent = subprocess.DEVNULL
        guardian = subprocess.Popen(["/bin/sh", "-c", _GUARDIAN], stdin=lifeline, stdout=silent, stderr=silent)
        os.close(lifeline)
        threading.Thread(target=_end_with, args=(parent, INTERRUPT), daemon=True).start()
    try:
        with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError, Terminated):
            try:
                _answer_calls(host, calls, replies)
            finally:
                host.is_serving = False
    finally:
        for env in host.envs:
            env.close()
        with contextlib.suppress(OSError):
            replies.close()
        if guardian and os.getppid() == parent:  # the parent then ends whatever is left
            guardian.kill()
            guardian.wait()
        elif guardian:
            os.killpg(0, signal.SIGKILL)


def _answer_calls(host: _Host, calls: IO[bytes], replies: IO[bytes]) -> None:
    while True:
        for call in pickle.load(calls):
            try:
                reply = host.answer(*call)
            except (Misbehaviour, InputError, Halted) as error:
                error.add_note(traceback.format_exc())
                reply = error
            send(replies, reply)


def _take_the_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Moves the parent's pipes off stdin and stdout, where an environment or its children would use them."""
    calls = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(2, 1)
    descriptors = (calls.fileno(), replies.fileno())

    def let_go() -> None:
        for descriptor in descriptors:
            os.dup2(nothing, descriptor, inheritable=False)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=let_go)
    return calls, replies


def _end_with(parent: int, interrupt: int) -> None:
    """Once the parent has gone, interrupts any call, so that the environments are closed."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, interrupt)
    time.sleep(_CLOSING_SECONDS)
    os.killpg(0, signal.SIGKILL)

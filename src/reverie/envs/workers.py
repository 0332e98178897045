"""Environments in worker processes, behind the same methods as `CheckedEnv`.

A worker is a fresh interpreter, not a fork: it inherits no threads and no lock on the run, needs
no `__main__` guard in the user's script, and ends when its parent does. It answers each call by
itself, so the environment that killed it is known. Whatever it started ends with it.
"""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

import cloudpickle
import numpy as np

from reverie.core import readings
from reverie.core.errors import InputError, describe
from reverie.core.observations import Observations
from reverie.core.signals import SCHEDULER_SIGNALS, holding_back
from reverie.envs.calls import MethodCall
from reverie.envs.checked import Misbehaviour, StepResult
from reverie.envs.snapshot import Snapshot
from reverie.envs.source import EnvSource
from reverie.envs.spaces import EnvInfo
from reverie.envs.watchdog import INTERRUPT
from reverie.envs.worker_host import SHOW_STACK, send

Call = tuple[int, str, Any]  # the environment's slot in its worker, a method, and its argument

_CLOSING_SECONDS = 5.0
_INTERRUPTED_SECONDS = 2.0
_STACK_SECONDS = 0.1
_START = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv.pop()); "
    "from reverie.envs.worker_host import serve; serve(*arguments)"
)


class Worker:
    """A child process that hosts some environments."""

    def __init__(self, source: EnvSource) -> None:
        try:
            self._pickled_source = pickle.dumps((readings.texts(), cloudpickle.dumps(source)))
        except Exception as error:
            raise InputError(
                f"The environment's factory cannot be sent to a worker ({describe(error)}). "
                "Use workers=0, or name it as file.py:factory."
            ) from error
        self.envs: list[RemoteEnv] = []
        self._unanswered = 0
        self._deadline: float | None = None  # for the process to end, once it has been asked to
        self._stack_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  It is open until `close`.
        their_end, our_end = os.pipe()
        self._lifeline = os.fdopen(our_end, "wb")
        descriptors = [their_end, self._stack_file.fileno()]
        start = json.dumps([list(map(str, sys.path)), [os.getpid(), *descriptors]])
        with holding_back(SCHEDULER_SIGNALS):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, start],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=descriptors if os.name == "posix" else (),
                start_new_session=True,  # Ctrl-C is for the parent, which needs its workers to checkpoint
            )
        os.close(their_end)
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()

    def grow_to(self, count: int) -> None:
        """Starts making environments until it has `count`. Call `wait_until_made` on each."""
        new = [RemoteEnv(self, slot) for slot in range(len(self.envs), count)]
        self.envs += new
        self.send([(env.slot, "make", self._pickled_source) for env in new])

    def send(self, calls: list[Call]) -> None:
        """Sends calls without waiting for their answers."""
        assert self._process.stdin
        self._unanswered += len(calls)
        with contextlib.suppress(OSError):  # a dead worker is reported by `receive`
            send(self._process.stdin, calls)

    def receive(self) -> Any:
        """Waits for the next answer. Raises the worker's error, or `Misbehaviour` if it has died."""
        assert self._process.stdout
        try:
            reply = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            code = self._wait()
            how = f"killed by signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
            raise Misbehaviour(f"its worker process died ({how})") from None
        self._unanswered -= 1
        if isinstance(reply, Exception):
            raise reply
        return reply

    def stack(self) -> str:
        """Where the worker is now, as text. That works in native code too."""
        frames: list[str] = []
        if SHOW_STACK and self.envs and self.envs[0].is_made:  # before that, the signal might end it
            start = self._stack_file.tell()
            self._process.send_signal(SHOW_STACK)
            time.sleep(_STACK_SECONDS)
            self._stack_file.seek(start)
            frames = self._stack_file.read().decode(errors="replace").splitlines()[1:]
        inside = next((depth for depth, frame in enumerate(frames) if "checked.py" in frame), len(frames))
        return "\n".join([f"  In the worker with process id {self._process.pid}", *reversed(frames[: inside + 1])])

    def interrupt(self) -> None:
        """Asks the worker to leave its call and close its environments. Asked again too late, it kills it."""
        if self._deadline is None:
            self._deadline = time.monotonic() + _INTERRUPTED_SECONDS
            self._process.send_signal(INTERRUPT or signal.SIGTERM)
        elif time.monotonic() > self._deadline:
            self._process.kill()

    def begin_closing(self) -> None:
        """Tells the worker to end, so that several can close side by side."""
        if self._deadline is None:
            self._deadline = time.monotonic() + _CLOSING_SECONDS
            if self._unanswered and INTERRUPT:
                self._process.send_signal(INTERRUPT)
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                assert pipe
                pipe.close()

    def close(self) -> None:
        """Ends the process, killing it if it does not exit in time."""
        self.begin_closing()
        try:
            self._wait()
        finally:
            self._lifeline.close()
            self._stack_file.close()

    def _wait(self) -> int:
        self._reaper.join(_CLOSING_SECONDS if self._deadline is None else self._deadline - time.monotonic())
        if self._reaper.is_alive():
            self._process.kill()
            self._reaper.join()
        return self._process.wait()

    def _reap(self) -> None:
        """Ends what the worker leaves behind. A child of its own could otherwise keep its pipe open."""
        self._process.wait()
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)


class RemoteEnv:
    """Stands in for an environment that a worker hosts."""

    info: EnvInfo

    def __init__(self, worker: Worker, slot: int) -> None:
        self.worker = worker
        self.slot = slot
        self.is_made = False

    def wait_until_made(self) -> None:
        """Waits for the worker to make the environment, and fills in `info`."""
        if self.is_made:
            return
        try:
            self.info = self.worker.receive()
        except Misbehaviour as error:
            raise InputError(f"Could not make the environment: {error}.") from error
        self.is_made = True

    def step_call(self, action: np.ndarray) -> Call:
        """The call that starts a step. The pool sends it before `step`, so that workers run side by side."""
        return self.slot, "step", action.tobytes()

    def reset(self, seed: int, out: Observations) -> None:
        """Starts an episode, and writes its first observation into `out`."""
        _unpack(self.ask("reset", seed), out)

    def step(self, action: np.ndarray, out: Observations) -> StepResult:
        """Collects the step that was sent, and writes its observation into `out`."""
        result, observation = self.worker.receive()
        _unpack(observation, out)
        return result

    def can_sense(self) -> bool:
        """Whether it has a method `sense`."""
        return bool(self.ask("can_sense"))

    def sense(self, out: Observations) -> None:
        """Writes a fresh observation into `out`."""
        _unpack(self.ask("sense"), out)

    def snapshot(self) -> Snapshot:
        """Captures the environment's plain attributes."""
        return self.ask("snapshot")

    def constants(self) -> dict[str, str]:
        """A digest of each numeric attribute that still has the value that the constructor gave it."""
        return self.ask("constants")

    def call(self, call: MethodCall) -> Any:
        """Calls a method of the environment or of a wrapper, and returns its answer."""
        return self.ask("call", call)

    def mask_convention(self) -> str:
        """Where the environment offers an action mask, as far as is known, or nothing."""
        return self.ask("mask_convention")

    def ask(self, method: str, argument: Any = None) -> Any:
        """Makes one call to the worker, and waits for its answer."""
        self.worker.send([(self.slot, method, argument)])
        return self.worker.receive()


def _unpack(buffers: list[bytes], out: Observations) -> None:
    for buffer, array in zip(buffers, out.values(), strict=True):
        array[...] = np.frombuffer(buffer, array.dtype).reshape(array.shape)

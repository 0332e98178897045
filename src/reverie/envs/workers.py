"""Environments in worker processes, behind the same methods as `CheckedEnv`.

A worker is a fresh interpreter, not a fork: it inherits no threads and no lock on the run, needs
no `__main__` guard in the user's script, and ends when its parent does. It answers each call by
itself, so the environment that killed it is known.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from typing import IO, Any

import cloudpickle
import numpy as np

from reverie.core.errors import InputError, describe
from reverie.core.observations import Observations
from reverie.envs.checked import CheckedEnv, Misbehaviour, StepResult
from reverie.envs.snapshot import Snapshot
from reverie.envs.source import EnvSource
from reverie.envs.spaces import EnvInfo

Call = tuple[int, str, Any]  # the environment's slot in its worker, a method, and its argument
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from reverie.envs.workers import serve; serve()"
)


class Worker:
    """A child process that hosts some environments."""

    def __init__(self, source: EnvSource, count: int) -> None:
        try:
            pickled_source = cloudpickle.dumps(source)
        except Exception as error:
            raise InputError(
                f"The environment's factory cannot be sent to a worker ({describe(error)}). "
                "Use workers=0, or name it as file.py:factory."
            ) from error
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent, which needs its workers to checkpoint
        )
        self.envs = [RemoteEnv(self, slot) for slot in range(count)]
        self.send(sys.path)
        self.send([(slot, "make", pickled_source) for slot in range(count)])

    def send(self, message: Any) -> None:
        """Sends a message without waiting for the answer."""
        assert self._process.stdin
        with contextlib.suppress(OSError):  # a dead worker is reported by `receive`
            _send(self._process.stdin, message)

    def receive(self) -> Any:
        """Waits for the next answer. Raises the worker's error, or `Misbehaviour` if it has died."""
        assert self._process.stdout
        try:
            reply = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            code = self._wait()
            how = f"killed by signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
            raise Misbehaviour(f"its worker process died ({how})") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        """Ends the process, killing it if it does not exit in time."""
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                assert pipe
                pipe.close()
        self._wait()

    def _wait(self) -> int:
        try:
            return self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()


class RemoteEnv:
    """Stands in for an environment that a worker hosts."""

    info: EnvInfo

    def __init__(self, worker: Worker, slot: int) -> None:
        self._worker = worker
        self._slot = slot
        self._step_submitted = False

    def wait_until_made(self) -> None:
        """Waits for the worker to make the environment, and fills in `info`."""
        try:
            self.info = self._worker.receive()
        except Misbehaviour as error:
            raise InputError(f"Could not make the environment: {error}.") from error

    def submit_step(self, action: np.ndarray) -> Call:
        """Returns the call that starts a step, for the pool to send early so that workers run side by side."""
        self._step_submitted = True
        return self._slot, "step", action.tobytes()

    def reset(self, seed: int, out: Observations) -> None:
        """Starts an episode, and writes its first observation into `out`."""
        _unpack(self._call("reset", seed)[1], out)

    def step(self, action: np.ndarray, out: Observations) -> StepResult:
        """Collects the step that was submitted, or takes a whole one, and writes its observation into `out`."""
        if not self._step_submitted:
            self._worker.send([self.submit_step(action)])
        self._step_submitted = False
        result, observation = self._worker.receive()
        _unpack(observation, out)
        return result

    def snapshot(self) -> Snapshot:
        """Captures the environment's plain attributes."""
        return self._call("snapshot", None)

    def apply_snapshot(self, snapshot: Snapshot) -> bool:
        """Restores a snapshot, and returns whether that brought back the whole state."""
        return self._call("apply_snapshot", snapshot)

    def close(self) -> None:
        """Ends the worker, with all of its environments."""
        self._worker.close()

    def _call(self, method: str, argument: Any) -> Any:
        self._worker.send([(self._slot, method, argument)])
        return self._worker.receive()


def _send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _unpack(buffers: list[bytes], out: Observations) -> None:
    for buffer, array in zip(buffers, out.values(), strict=True):
        array[...] = np.frombuffer(buffer, array.dtype).reshape(array.shape)


class _Host:
    """The worker's side of the calls."""

    def __init__(self) -> None:
        self.envs: list[CheckedEnv] = []
        self.out: Observations = {}

    def answer(self, slot: int, method: str, argument: Any) -> Any:
        if method == "make":
            try:
                source = pickle.loads(argument)
            except Exception as error:
                raise Misbehaviour(f"a worker cannot load its factory ({describe(error)})") from error
            self.envs.append(CheckedEnv(source))
            self.out = self.envs[slot].observation_layout.zeros()
            return self.envs[slot].info
        env = self.envs[slot]
        if method == "snapshot":
            return env.snapshot()
        if method == "apply_snapshot":
            return env.apply_snapshot(argument)
        argument = np.frombuffer(argument, np.float32) if method == "step" else argument
        return getattr(env, method)(argument, self.out), [array.tobytes() for array in self.out.values()]


def serve() -> None:
    """The worker's main loop: answers calls until the parent closes the pipe."""
    # Schedulers signal every process of a job; the parent decides when to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # an environment's prints must not land among the replies
    host = _Host()
    try:
        while True:
            for call in pickle.load(sys.stdin.buffer):
                try:
                    reply = host.answer(*call)
                except (Misbehaviour, InputError) as error:
                    error.add_note(traceback.format_exc())
                    reply = error
                _send(replies, reply)
    except (EOFError, BrokenPipeError):
        pass
    finally:
        for env in host.envs:
            env.close()
        with contextlib.suppress(OSError):
            replies.close()

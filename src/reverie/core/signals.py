"""The signals that ask a process to end: SIGINT, SIGTERM and SIGHUP."""

import contextlib
import faulthandler
import os
import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

ENDING_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))
# Schedulers send these to every process of a job. SIGUSR2 is how submitit has Slurm warn of a job's end.
SCHEDULER_SIGNALS = ENDING_SIGNALS + tuple(getattr(signal, name) for name in ("SIGUSR2",) if hasattr(signal, name))
_DUPLICATE_SECONDS = 0.5  # `timeout` and some shells deliver one request twice, microseconds apart

_listeners: list["StopRequest"] = []  # the innermost is last


class Terminated(BaseException):
    """Unwinds the main thread on a signal. Unlike `SystemExit`, it is never taken for an environment's own exit."""


class StopRequest:
    """Turns an ending signal into a flag, so that the work can be saved first. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._requested_at = 0.0
        self._before: dict[int, Any] = {}
        self._arrivals: socket.socket | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Catches the signals within the block. Outside the main thread it does nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._before = {number: signal.signal(number, self._handle) for number in ENDING_SIGNALS if self._takes(number)}
        _listeners.append(self)
        try:
            with self._noting_arrivals():
                yield
        finally:
            if self in _listeners:
                _listeners.remove(self)
            self._put_back()

    def _takes(self, number: int) -> bool:
        is_under_nohup = number not in (signal.SIGINT, signal.SIGTERM) and signal.getsignal(number) == signal.SIG_IGN
        return not is_under_nohup

    def _put_back(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def _noting_arrivals(self) -> Iterator[None]:
        """A handler cannot run while the main thread is stuck in native code, but the wake-up socket is written."""
        reader, writer = socket.socketpair()
        with reader, writer:
            reader.setblocking(False)
            writer.setblocking(False)
            before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            if before == -1:
                self._arrivals = reader
            else:  # an outer listener or an event loop has it
                signal.set_wakeup_fd(before)
            try:
                yield
            finally:
                if self._arrivals:
                    self._arrivals = None
                    signal.set_wakeup_fd(-1)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.signal and number == signal.SIGINT and time.monotonic() > self._requested_at + _DUPLICATE_SECONDS:
            raise KeyboardInterrupt
        if not self.signal:
            self.signal = number
            self._requested_at = time.monotonic()

    def adopt(self, number: int) -> int:
        """Takes on a signal that another rank or thread has seen, and returns it."""
        self.signal = self.signal or number
        return number

    def pass_on(self) -> None:
        """Raises what the caught signal would have caused, if there was one."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal:
            raise SystemExit(128 + self.signal)


class _Unwinder(StopRequest):
    """Raises on the first signal, where the default would end the process on the spot."""

    def _takes(self, number: int) -> bool:
        return signal.getsignal(number) == signal.SIG_DFL

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal = number
            raise Terminated


@contextlib.contextmanager
def closing_on_signals() -> Iterator[None]:
    """Within the block, SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that environments are closed."""
    request = _Unwinder()
    with request.listening():
        try:
            yield
        except Terminated:
            if not request.adopt(pending_signal()):
                raise
    request.pass_on()


def pending_signal() -> int:
    """The ending signal that has arrived while something listens, or 0. Any thread may ask."""
    for listener in tuple(_listeners):
        if listener.signal:
            return listener.signal
        with contextlib.suppress(OSError):
            # Only a look, so that every thread that asks gets the same answer.
            arrived = listener._arrivals.recv(4096, socket.MSG_PEEK) if listener._arrivals else b""
            for number in arrived:
                if number == signal.SIGINT or any(number in each._before for each in _listeners):
                    return number
    return 0


def disregard(number: int) -> None:
    """Makes this process ignore a signal. Unlike `SIG_IGN`, that is not passed on to the processes that it starts."""
    signal.signal(number, lambda *_: None)
    if os.name == "posix":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        os.register_at_fork(after_in_child=lambda: signal.signal(number, signal.SIG_DFL))


@contextlib.contextmanager
def holding_back(numbers: Iterable[int]) -> Iterator[None]:
    """A process that is started within the block gets none of these signals until it calls `disregard` for them."""
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def report_crashes() -> None:
    """Makes a segmentation fault, or another crash in native code, print its name and the Python stack."""
    if not faulthandler.is_enabled():
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # there is no stderr
            faulthandler.enable(file=2, all_threads=False)


def _stop_listening() -> None:
    """A child that an environment forks must end on SIGTERM, and its signals are not the run's."""
    while _listeners:
        listener = _listeners.pop()
        listener._put_back()
        if listener._arrivals:
            signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening)

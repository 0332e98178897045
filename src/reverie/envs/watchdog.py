"""A thread that notices a call to an environment that does not return, says where it is, and can end it.

The stepping thread only sets an index and raises a counter, so watching costs a step next to nothing.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Protocol

from reverie.core.console import Console
from reverie.core.signals import Terminated, pending_signal

WARNING_SECONDS = 20.0
GRACE_SECONDS = 3.0  # how long a call may still take once a signal has asked the process to end
CLOSING_GRACE_SECONDS = 30.0  # `close` may be parking a robot
LAST_RESORT_SECONDS = 4.0  # how long a call may resist being interrupted
REPLAY_SECONDS = 0.25  # one call replays steps for this long
# Rarely used otherwise; schedulers have taken SIGUSR1 and SIGUSR2.
INTERRUPT = getattr(signal, "SIGVTALRM", None)

_POLL_SECONDS = 0.25
_SHOWN_FRAMES = 8
_PACKAGE = str(Path(__file__).parent.parent)
_watchdogs: "weakref.WeakSet[Watchdog]" = weakref.WeakSet()


class Stall(Terminated):
    """Raised inside a call that has taken too long. An environment's `except Exception` does not swallow it."""

    def __init__(self, index: int, cause: str, signal_number: int, timeout: float | None = None) -> None:
        super().__init__(cause)
        self.index = index
        self.cause = cause
        self.signal = signal_number  # 0 if it is the step timeout that ended the call
        self.timeout = timeout


class Host(Protocol):
    """A process that hosts environments."""

    def stack(self) -> str:
        """Where the process is now."""

    def interrupt(self) -> None:
        """Ends the process, so that whoever waits for it goes on."""


class CompiledLoop(Protocol):
    """Machine code that steps many environments, and can be looked into from another thread."""

    def position(self) -> tuple[int | None, int, str]:
        """The environment that it is in, or None; a count of its calls; and the method."""

    def stack(self) -> str:
        """Where it is now."""

    def interrupt(self, stall: Stall) -> None:
        """Asks it to return."""


@dataclass(frozen=True)
class Supervision:
    """How a pool's calls are watched."""

    step_timeout: float | None = None
    role: str = "Environment"
    first: int = 0  # the number of the pool's first environment among those of all ranks
    warn: Callable[[str], None] = Console().warn


class Watchdog:
    """Watches the calls that the thread that made it makes to environments.

    For each call, add 1 to `calls`, name it in `doing`, and hold the environment's number in `index`.
    """

    def __init__(self, supervision: Supervision, before_exit: Callable[[Stall], None] | None = None) -> None:
        self.index: int | None = None
        self.calls = 0
        self.doing = ""
        self.hosts: dict[int, Host] = {}  # of the environments that are not in this process
        self.inside: CompiledLoop | None = None  # while it is set, it says what the first three would
        self.before_exit: Callable[[Stall], None] = before_exit or (lambda stall: None)  # runs on the watching thread
        self._supervision = supervision
        self._thread_id = threading.get_ident()
        self._can_interrupt = INTERRUPT is not None and threading.current_thread() is threading.main_thread()
        self._warning_seconds = WARNING_SECONDS
        self._call: tuple[int | None, int] = (None, 0)
        self._seconds = 0.0
        self._seconds_since_signal = 0.0
        self._grace = {"close()": CLOSING_GRACE_SECONDS}  # more for a kind of call that has been slow, yet returned
        self._watched = ""
        self._stall: Stall | None = None
        self._stalled_at = 0.0
        self._interruptions = 0
        self._closed = threading.Event()
        if INTERRUPT and self._can_interrupt:
            signal.signal(INTERRUPT, _raise_stall)
            _watchdogs.add(self)
        poll = min(_POLL_SECONDS, max((supervision.step_timeout or 1) / 4, 0.002))
        self._thread = threading.Thread(target=_watch, args=(weakref.ref(self), self._closed, poll), daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def watching(self, index: int, doing: str) -> Iterator[None]:
        """Watches the block as one call to an environment."""
        self.calls += 1
        self.doing = doing
        self.index = index
        try:
            yield
        except Exception:
            if stall := self.stall():  # its worker was ended, or it turned the interruption into an error
                raise stall from None
            raise
        finally:
            self.index = None

    def stall(self) -> Stall | None:
        """Why the present call is being ended, or None if it is not."""
        return self._stall if self._call == (self.index, self.calls) else None

    def close(self) -> None:
        """Ends the thread."""
        self._closed.set()
        self._thread.join()

    def _look(self, elapsed: float) -> None:
        inside = self.inside
        index, calls, doing = inside.position() if inside else (self.index, self.calls, self.doing)
        call = (index, ~calls if inside else calls)
        if index is None or call != self._call:
            self._grace[self._watched] = max(self._grace.get(self._watched, 0.0), 2 * self._seconds)
            self._watched = doing
            self._stall = None
            self._call = call
            self._seconds = 0.0
            self._seconds_since_signal = 0.0
            return
        self._seconds += elapsed
        self._watched = doing
        number = pending_signal()
        if number:
            self._seconds_since_signal += elapsed
        if self._stall:
            self._interrupt(self._stall)
        elif self._seconds_since_signal >= max(GRACE_SECONDS, self._grace.get(doing, 0.0)):
            self._give_up(Stall(index, f"{doing} did not return, and a signal ended it", number))
        elif self._is_overdue():
            limit = self._supervision.step_timeout
            self._give_up(Stall(index, f"{doing} took longer than the step timeout of {limit:g} s", 0, limit))
        elif self._seconds >= self._warning_seconds:
            self._warning_seconds *= 4
            self._warn(index, "If it hangs, Ctrl-C or SIGTERM ends it, and in training --step-timeout sets a limit.")

    def _is_overdue(self) -> bool:
        limit = self._supervision.step_timeout
        allowance = {"step()": 0.0, "reset()": 0.0, "replay": REPLAY_SECONDS}.get(
            self._watched, 0.0 if self.inside else None
        )
        return limit is not None and allowance is not None and self._seconds >= limit + allowance

    def _give_up(self, stall: Stall) -> None:
        self._warn(stall.index, "Interrupting it.")
        self._stalled_at = self._seconds
        self._interruptions = 0
        self._stall = stall
        self._interrupt(stall)

    def _warn(self, index: int, advice: str) -> None:
        supervision = self._supervision
        host = self.inside or self.hosts.get(index)
        stack = host.stack() if host else _stack_of(self._thread_id)
        supervision.warn(
            f"{supervision.role} {supervision.first + index} has been in {self._watched} for {self._seconds:.3g} s. "
            f"{advice} It is here:\n{stack.rstrip()}"
        )

    def _interrupt(self, stall: Stall) -> None:
        resisted = self._seconds - self._stalled_at
        if stall.index in self.hosts:
            self.hosts[stall.index].interrupt()
        elif (inside := self.inside) and resisted < LAST_RESORT_SECONDS:
            inside.interrupt(stall)
        elif not (INTERRUPT and self._can_interrupt):
            return
        elif resisted >= LAST_RESORT_SECONDS:
            self._exit(stall)
        elif resisted >= self._interruptions:  # once a second, which leaves it time to clean up
            self._interruptions += 1
            signal.pthread_kill(self._thread_id, INTERRUPT)

    def _exit(self, stall: Stall) -> None:
        """Native code that never returns cannot be unwound, so the work is saved from here and the process ends."""
        warn = self._supervision.warn
        self._stall = None
        try:
            warn(f"{stall.cause}. It cannot be interrupted, so this process ends. With --workers, only a worker would.")
            self.before_exit(stall)
        except Exception as error:
            warn(str(error))
        finally:
            os._exit(128 + stall.signal if stall.signal else 1)


def _watch(reference: "weakref.ref[Watchdog]", closed: threading.Event, poll: float) -> None:
    clock = time.monotonic()
    while not closed.wait(poll) and (watchdog := reference()):
        # Time in which the whole process was suspended is not the environment's.
        watchdog._look(min(time.monotonic() - clock, 2 * poll))
        clock = time.monotonic()
        del watchdog


def _raise_stall(number: int, frame: FrameType | None) -> None:
    for watchdog in _watchdogs:
        if stall := watchdog.stall():
            raise stall


def _stack_of(thread_id: int) -> str:
    """A thread's innermost frames, from where it left this package."""
    frames = traceback.extract_stack(sys._current_frames().get(thread_id))
    ours = [depth for depth, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE)]
    return "".join(traceback.format_list(frames[max(ours, default=0) :][-_SHOWN_FRAMES:]))

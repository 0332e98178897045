"""What a run prints: a live bar on a terminal, and plain lines anywhere else."""

import collections
import contextlib
import datetime
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.progress import Progress

LINE_SECONDS = 10.0
_REFRESH_SECONDS = 0.25


class Console:
    """Prints a run's messages, warnings and progress. `quiet` leaves only the warnings."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.quiet = quiet
        self._bar: Progress | None = None
        self._total = 0
        self._unit = "step"
        self._next_line = 0.0
        self._marks: collections.deque[tuple[int, float]] = collections.deque(maxlen=40)  # the speed is over these

    def say(self, message: str) -> None:
        """Prints a line, unless quiet."""
        if not self.quiet:
            _print(message, sys.stdout)

    def warn(self, message: str) -> None:
        """Prints a warning to stderr."""
        _print(f"Warning: {message}", sys.stderr)

    @contextlib.contextmanager
    def progress(self, step: int, total: int, unit: str = "step") -> Iterator[None]:
        """Shows a live bar within the block, on a terminal. `advance` moves it."""
        self._total = total
        self._unit = unit
        self._next_line = 0.0
        self._marks.clear()
        self._bar = _new_bar() if not self.quiet and sys.stdout.isatty() else None
        if self._bar is None:
            yield
            return
        self._bar.add_task("starting (the very first run compiles its kernels)", total=total, completed=step)
        self._bar.start()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None

    def now_and_then(self, message: str, *, force: bool = False, seconds: float = LINE_SECONDS) -> None:
        """Prints a line, unless one was printed this way in the last few `seconds`."""
        if force or time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + seconds
            self.say(message)

    def advance(self, step: int, seconds: float, note: str) -> None:
        """Shows that the run has reached `step` after `seconds` of training, with its speed and time left."""
        marks = self._marks
        if marks and seconds - marks[-1][1] < _REFRESH_SECONDS and step < self._total:
            return
        marks.append((step, seconds))
        first_step, first_time = marks[0] if len(marks) > 1 else (0, 0.0)
        if step == first_step or seconds <= first_time:
            return
        self.show(step, (step - first_step) / (seconds - first_time), note)

    def show(self, step: int, speed: float, note: str) -> None:
        """Likewise, for work whose speed is known."""
        left = datetime.timedelta(seconds=min(round(max(self._total - step, 0) / speed), 10**9))
        text = f"{step:,}/{self._total:,} | {speed:,.{int(speed < 10)}f} {self._unit}s/s | {left} left | {note}"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step, description=text)
        else:
            self.now_and_then(f"{self._unit} {text}", force=step >= self._total)


def _new_bar() -> "Progress | None":
    """None on a terminal that cannot redraw a line. Only a terminal needs rich, which is slow to import."""
    from rich.console import Console as RichConsole
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    if RichConsole().is_dumb_terminal:
        return None
    columns = (BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    console = RichConsole(file=sys.stdout, soft_wrap=True)
    return Progress(*columns, console=console, refresh_per_second=4, redirect_stderr=sys.stderr.isatty())


def _print(message: str, stream: TextIO) -> None:
    # A closed pipe or a narrow encoding is no reason to stop training.
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError):
        print(message.encode(encoding, "replace").decode(encoding), file=stream, flush=True)

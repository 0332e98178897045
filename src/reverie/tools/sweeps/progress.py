"""How far a sweep has come, and how quickly it goes."""

import contextlib
import os
from collections.abc import Mapping

from reverie.tools.sweeps.job import Job


class Progress:
    """The speed is the mean since the first logged step, as a recent one would swing each time that a run starts.

    The steps of an earlier sweep do not count towards it, nor do those that a failed run never took. A run that
    reaches its return early counts whole, as the others are likely to do the same.
    """

    def __init__(self, steps: Mapping[Job, int]) -> None:
        """`steps` is the length of each job that is left."""
        self._steps = steps
        self._logged = {job: _logged_steps(job) for job in steps}  # of those that have not ended
        self._taken = 0
        self._first: tuple[int, float] | None = None
        self._ended_steps = 0
        self._failures = 0
        self.total = max(sum(steps.values()), 1)
        self.speed = 0.0  # in steps a second

    def look(self, ended: list[Job], seconds: float) -> None:
        """Reads the runs' logs, at this time since the sweep began."""
        for job, before in self._logged.items():
            self._logged[job] = max(_logged_steps(job), before)
            self._taken += self._logged[job] - before
        for job in ended:
            has_failed = job.outcome().get("problem") != ""
            skipped = max(self._steps[job] - self._logged.pop(job), 0)
            self._taken += 0 if has_failed else skipped
            self._ended_steps += self._steps[job]
            self._failures += has_failed
        if self._first is None and self._taken:
            self._first = self._taken, seconds
        if self._first and self._taken > self._first[0]:
            self.speed = (self._taken - self._first[0]) / (seconds - self._first[1])
        elif not self._logged:
            self.speed = max(self._taken, 1) / seconds

    @property
    def position(self) -> int:
        """In steps. A run that has ended counts whole."""
        return self._ended_steps + sum(min(logged, self._steps[job] - 1) for job, logged in self._logged.items())

    @property
    def note(self) -> str:
        """Words for the runs that have ended."""
        failed = f", {self._failures} failed" if self._failures else ""
        return f"{len(self._steps) - len(self._logged)}/{len(self._steps)} runs ended{failed}"


def _logged_steps(job: Job) -> int:
    with contextlib.suppress(OSError, ValueError, IndexError), (job.folder / "metrics.csv").open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
        return int(file.read().split(b"\n")[-2].split(b",")[0])
    return 0

"""Reports the training environments' faults, and decides which of them a run survives."""

import time

from reverie.core.console import Console
from reverie.core.errors import RunError
from reverie.envs.vector import EnvFault, EnvHang, VectorEnv
from reverie.storage.faults import report_fault
from reverie.storage.folder import RunFolder
from reverie.training.stopping import Stopper
from reverie.training.tally import Tally

RESET_PAUSE_SECONDS = 1.0


class FaultBudget:
    """Each launch of a run survives `most` faults."""

    def __init__(
        self, most: int, pool: VectorEnv, tally: Tally, stopper: Stopper, folder: RunFolder, console: Console
    ) -> None:
        self.survived = 0
        self._most = most
        self._pool = pool
        self._tally = tally
        self._stopper = stopper
        self._folder = folder
        self._console = console

    def report(self, fault: EnvFault) -> RunError:
        """Saves the fault's episode, and returns the error that tells of it."""
        fault.index += self._pool.first
        step = self._tally.step + (fault.index + 1 if fault.episode.length else 0)
        error = report_fault(fault, self._pool.source, self._folder.faults, step, "environment")
        if self._is_spent() and not fault.is_halt:
            return RunError(f"{error}\nThat is one more than max_faults, {self._most}.")
        return error

    def _is_spent(self) -> bool:
        return 0 < self._most <= self.survived

    def survive(self, fault: EnvFault) -> bool:
        """Whether the pool is to go on. If so, the fault is reported as a warning."""
        if self.survived >= self._most or fault.is_halt or (isinstance(fault, EnvHang) and fault.signal):
            return False
        if not fault.episode.length:
            time.sleep(RESET_PAUSE_SECONDS)  # or a machine that needs a moment would use up the budget at once
            if self._stopper.is_asked():  # another try would be a new move
                return False
        report = self.report(fault)
        self.survived += 1
        self._tally.faults += 1
        self._console.warn(f"{report}\nGoing on with a new episode, after fault {self.survived} of {self._most}.")
        return True

"""Engines run a sweep's jobs, on this machine or through Slurm."""

import contextlib
import shutil
import signal
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import psutil

from reverie.config.fields import Field, Rule, coerce
from reverie.core.errors import InputError, describe, import_extra
from reverie.tools.sweeps.job import Job
from reverie.tools.sweeps.starter import Child, Starter

Endings = Generator[list[Job], None, None]

_POLL_SECONDS = 0.2
_LARGEST_ARRAY = 1000  # Slurm's usual MaxArraySize
_WARNING_SECONDS = 150  # how long before a job's time limit Slurm warns it
_GRACE_SHARE = 0.8  # of that time is for the checkpoint, and the rest for the requeue
_FINAL_STATES = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT")


class LocalEngine:
    """Runs jobs as child processes, `slots` at a time, each on the one of `gpus` that has the fewest."""

    def __init__(self, starter: Starter, slots: int, gpus: Sequence[str] = ()) -> None:
        self.starter = starter
        self.slots = slots
        self.gpus = gpus

    def run(self, jobs: Sequence[Job]) -> Endings:
        """Runs the jobs, and yields at each poll those that have ended. Closing it stops the rest."""
        waiting = list(reversed(jobs))
        running: dict[Job, Child] = {}
        placed: dict[Job, str | None] = {}
        try:
            while waiting or running:
                while waiting and len(running) < self.slots:
                    job = waiting[-1]
                    in_use = [placed[other] for other in running]
                    placed[job] = min(self.gpus, key=in_use.count, default=None)
                    if not (started := self.starter.start(job, placed[job])):
                        break
                    running[waiting.pop()] = started
                self.starter.wait(running.values(), _POLL_SECONDS)
                ended = [job for job, child in running.items() if child.poll() is not None]
                for job in ended:
                    running.pop(job).communicate()
                yield ended
        finally:
            for child in running.values():
                child.terminate()  # each checkpoints first
            for child in running.values():
                child.communicate()


class _Requeueable:
    """What submitit calls on the node. On a warning of pre-emption or time-out it calls `checkpoint`, then requeues."""

    def __init__(self, grace: float) -> None:
        self.grace = grace
        self.pid = 0

    def __call__(self, job: Job) -> None:
        with job.start() as child:
            self.pid = child.pid
            child.wait()
        if child.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
            # Slurm's own signal reached the run first. Ending now would count as done, and forgo the requeue.
            time.sleep(self.grace)

    def checkpoint(self, job: Job) -> Any:
        from submitit.helpers import DelayedSubmission

        with contextlib.suppress(psutil.Error):
            if self.pid:
                child = psutil.Process(self.pid)
                child.terminate()
                child.wait(self.grace)
        return DelayedSubmission(_Requeueable(self.grace), job)


def _new_watcher() -> Any:
    """Asks Slurm about jobs. submitit's own takes any state that it does not know for the end, and asks no more."""
    from submitit.slurm.slurm import SlurmInfoWatcher

    class Watcher(SlurmInfoWatcher):
        def is_done(self, job_id: str, mode: str = "standard") -> bool:
            return self.get_state(job_id, mode).upper().startswith(_FINAL_STATES)  # as in "CANCELLED by 1000"

    return Watcher()


class SlurmEngine:
    """Runs jobs through submitit, with its `options`. `cluster = "local"` uses its stand-in for Slurm."""

    def __init__(self, options: dict[str, Any], notes: Path, slots: int | None) -> None:
        self.submitit = import_extra("submitit", "slurm", "--engine slurm")
        self.notes = notes
        self.options = {"name": "reverie", "timeout_min": 240, "cpus_per_task": 1} | options
        self.cluster = str(self.options.pop("cluster", "slurm"))
        if self.cluster == "slurm" and not shutil.which("sbatch"):
            raise InputError("--engine slurm needs Slurm's sbatch, which is not on the PATH. Run this on a login node.")
        timeout, warning = (
            coerce(
                Field(name, float, None, Rule("", above=0)), self.options.get(name, self.options.get(f"slurm_{name}"))
            )
            for name in ("timeout_min", "signal_delay_s")
        )
        if warning is None:  # a short job would otherwise be warned as it starts, and requeue for ever
            warning = self.options["signal_delay_s"] = int(min(_WARNING_SECONDS, 60 * timeout / 2))
        self.grace = _GRACE_SHARE * warning
        if slots:
            self.options["array_parallelism"] = slots

    def _executor(self) -> Any:
        portable = {"name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node"}
        options = {
            key if key in portable or key.startswith("slurm_") else f"slurm_{key}": value
            for key, value in self.options.items()
        }
        executor = self.submitit.AutoExecutor(
            self.notes / "submitit", self.cluster, slurm_max_num_timeout=1000, local_max_num_timeout=1000
        )
        executor.update_parameters(**options)
        return executor

    def run(self, jobs: Sequence[Job]) -> Endings:
        """Submits the jobs, and yields at each poll those that have ended. Closing it cancels the rest."""
        submitted: dict[Job, Any] = {}
        try:
            for start in range(0, len(jobs), _LARGEST_ARRAY):
                some = jobs[start : start + _LARGEST_ARRAY]
                try:
                    submitted |= zip(some, self._executor().map_array(_Requeueable(self.grace), some), strict=True)
                except Exception as error:
                    raise InputError(
                        f"Slurm did not take the jobs. Check the [slurm] table: {describe(error)}"
                    ) from error
            watcher = _new_watcher()
            for handle in submitted.values():
                handle.watcher = watcher
                watcher.register_job(handle.job_id)
            while submitted:
                time.sleep(5 * _POLL_SECONDS)
                ended = [job for job, handle in submitted.items() if job.outcome() or handle.done()]
                for job in ended:
                    del submitted[job]
                yield ended
        finally:
            for handle in submitted.values():
                handle.cancel(check=False)

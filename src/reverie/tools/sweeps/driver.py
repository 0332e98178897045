"""Runs what is left of a sweep, behind one progress display."""

import contextlib
import json
import os
import shlex
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reverie.core.console import Console
from reverie.core.errors import Halted, InputError, RunError, suggest
from reverie.core.plugins import LOADED
from reverie.core.readings import Digests, digest_on_disk
from reverie.core.signals import StopRequest
from reverie.distributed.process import usable_cores, visible_gpus
from reverie.storage.code_in_use import code_in_use
from reverie.storage.config import RESUME_FIELDS
from reverie.storage.files import write_atomically
from reverie.storage.folder import RunFolder
from reverie.storage.plan import Plan
from reverie.tools.reports.runs import read_run
from reverie.tools.sweeps.engines import LocalEngine, SlurmEngine
from reverie.tools.sweeps.file import Sweep
from reverie.tools.sweeps.job import AFTER_AN_EDIT, NOTES, OUT_OF_TIME, Job
from reverie.tools.sweeps.progress import Progress
from reverie.tools.sweeps.search import Search, Settings
from reverie.tools.sweeps.starter import Starter

_ENGINES = ("local", "slurm")
_LOOK_SECONDS = 0.5


@dataclass
class SweepResult:
    """Which runs of a sweep finished and which failed. It can be passed as the sweep's folder."""

    path: Path
    finished: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)  # why each did not finish
    best: dict[str, Any] | None = None  # a search's best settings
    study: Any = None  # and its Optuna study

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def _repr_html_(self) -> str:
        from reverie.tools.reports.page import folder_as_cell

        facts = {"path": self.path, "finished": len(self.finished), "failed": len(self.failed)}
        return folder_as_cell(self.path, facts | (self.best or {}))


def run_sweep(sweep: Sweep, engine: str, slots: int | None, console: Console) -> SweepResult:
    """Trains or resumes each unfinished run of a sweep, `slots` at a time."""
    if engine not in _ENGINES:
        raise InputError(f"Unknown engine '{engine}'.{suggest(engine, _ENGINES)}")
    driver = _Driver(sweep, engine, slots, console)
    search = Search(sweep) if sweep.search else None
    plans = {} if search else sweep.plans()
    if RunFolder(sweep.out).config.exists():
        raise InputError(f"{sweep.out} holds a single run. Give the sweep another out.")
    with RunFolder(sweep.out / NOTES).locked(), driver.stop.listening(), contextlib.closing(driver.starter):
        if search is None:
            driver.complete(plans)
        elif best := search.run(driver.score):
            name, driver.result.best, score = best
            console.say(
                f"Best: {name}, with a mean return of {score:.5g}: "
                + ", ".join(f"{key} = {value}" for key, value in best[1].items())
            )
    result = driver.result
    result.study = search and search.study
    console.say(
        f"{len(result.finished)} of {len(result.finished) + len(result.failed)} runs are finished. "
        f"To compare them: reverie report {shlex.quote(str(sweep.out))} --out report.html"
    )
    return result


class _Driver:
    def __init__(self, sweep: Sweep, engine: str, slots: int | None, console: Console) -> None:
        self.sweep = sweep
        self.console = console
        self._slots = slots
        self.stop = StopRequest()
        self.result = SweepResult(sweep.out)
        self.starter = Starter(console.warn)
        self.engine = (
            LocalEngine(self.starter, slots or usable_cores(), visible_gpus())
            if engine == "local"
            else SlurmEngine(sweep.slurm, sweep.out.resolve() / NOTES, slots)
        )

    def _take_turns(self) -> None:
        """Hardware can serve only one run at a time."""
        if not isinstance(self.engine, LocalEngine) or (self._slots or 1) > 1:
            raise InputError("The runs share one piece of hardware. Leave out --jobs and --engine.")
        self.engine.slots = 1

    def score(self, trials: dict[str, Settings]) -> dict[str, float | None]:
        """Each trial's mean over the grid, or None if any of its runs failed."""
        plans = {trial: self.sweep.plans(trial, chosen) for trial, chosen in trials.items()}
        self.complete({name: plan for part in plans.values() for name, plan in part.items()})
        scores: dict[str, float | None] = dict.fromkeys(trials)
        for trial, part in plans.items():
            folders = [self.sweep.out / name for name in part]
            if not any(folder in self.result.failed for folder in folders):
                with contextlib.suppress(InputError):  # no episode has ended
                    scores[trial] = statistics.fmean(read_run(folder).score("final", 1.0) for folder in folders)
        return scores

    def complete(self, plans: dict[str, Plan]) -> None:
        jobs = {Job(self.sweep.out.resolve() / name, tuple(LOADED)): plan for name, plan in plans.items()}
        code = {job: self._code_of(plan) for job, plan in jobs.items()}
        for job, plan in jobs.items():
            self._require_same_run(job, plan)
            _require_same_code(job, code[job])
        if any(plan.run.hardware for plan in plans.values()):
            self._take_turns()
        left = [job for job, plan in jobs.items() if not _is_finished(job, plan)]
        self.console.say(
            f"Sweeping {len(jobs)} runs into {self.sweep.out}; {len(jobs) - len(left)} are already finished."
        )
        for job in left:
            job.note("json").unlink(missing_ok=True)
            write_atomically(job.note("toml"), jobs[job].to_toml().encode())
            write_atomically(job.note("code"), json.dumps(code[job]).encode())
        # Runs that all start at once would only wait for a warm parent.
        if isinstance(self.engine, LocalEngine) and (len(left) > self.engine.slots or self.sweep.search):
            self.starter.expect([jobs[job] for job in left])
        if left:
            self._watch({job: jobs[job].run.steps for job in left})
        if self.stop.signal:
            self.console.say("Stopped, with a checkpoint of each run. Run the same command to go on.")
            self.stop.pass_on()
        for job in jobs:
            folder = self.sweep.out / job.folder.name
            problem = job.outcome().get("problem", f"Its process was killed, or crashed. See {job.note('log')}")
            if problem:
                self.result.failed[folder] = str(problem)
            else:
                self.result.finished.append(folder)

    def _code_of(self, plan: Plan) -> Digests:
        """What a run's process must find, which reads the files themselves."""
        return {} if self.sweep.ignore_edits else {path: digest_on_disk(path) for path in code_in_use(plan)}

    def _require_same_run(self, job: Job, plan: Plan) -> None:
        folder = RunFolder(job.folder)
        try:
            saved = folder.read_plan().to_dict()
        except InputError:
            return  # it has not begun, or is damaged, which its job will report
        for name, value in plan.to_dict().items():
            if name not in RESUME_FIELDS and saved.get(name) != value:
                raise InputError(
                    f"{folder.path} was run with {name} = {saved.get(name)}, "
                    f"but {self.sweep.name} now asks for {value}. "
                    "Undo that change, or give the sweep another out."
                )

    def _watch(self, steps: dict[Job, int]) -> None:
        progress = Progress(steps)
        started, next_look = time.monotonic(), 0.0
        unseen: list[Job] = []
        with (
            self.console.progress(progress.position, progress.total),
            contextlib.closing(self.engine.run(list(steps))) as endings,
        ):
            for ended in endings:
                for job in (job for job in ended if job.outcome().get("is_halt")):
                    raise Halted(f"{job.folder} was halted, so the sweep has stopped. {job.outcome()['problem']}")
                if self.stop.signal:
                    return
                unseen += ended
                if (seconds := time.monotonic() - started) >= next_look:
                    self._show(progress, unseen, seconds)
                    unseen, next_look = [], seconds + _LOOK_SECONDS
            if unseen:
                self._show(progress, unseen, time.monotonic() - started)

    def _show(self, progress: Progress, ended: list[Job], seconds: float) -> None:
        progress.look(ended, seconds)
        if progress.speed:
            self.console.show(progress.position, progress.speed, progress.note)


def _require_same_code(job: Job, files: Digests) -> None:
    """A run that failed may go on with edited code, since that is how its fault is mended."""
    code = RunFolder(job.folder).code()
    problem = str(job.outcome().get("problem", ""))
    has_failed = problem and not problem.endswith((OUT_OF_TIME, AFTER_AN_EDIT))
    if code and not has_failed and (edited := code.edited(files)):
        raise InputError(f"{job.folder} was run before an edit to {', '.join(edited)}. {AFTER_AN_EDIT}")


def _is_finished(job: Job, plan: Plan) -> bool:
    with contextlib.suppress(OSError):
        is_there = RunFolder(job.folder).policy.exists()
        return (
            is_there and job.outcome().get("problem") == "" and job.note("toml").read_bytes() == plan.to_toml().encode()
        )
    return False


def require_success(result: SweepResult) -> None:
    """Raises a `RunError` that lists the failed runs, if there are any."""
    if result.failed:
        lines = "".join(f"\n  {folder}: {' '.join(why.splitlines())}" for folder, why in result.failed.items())
        raise RunError(f"{len(result.failed)} of the runs did not finish. The same command tries them again.{lines}")

"""One run of a sweep, in a process of its own. Every engine runs this `main`, so none can change a result."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from reverie.core.errors import Halted, InputError, ReverieError, describe
from reverie.core.readings import digest_on_disk
from reverie.core.signals import disregard, report_crashes
from reverie.storage.config import RESUME_FIELDS
from reverie.storage.config_file import read_config_file
from reverie.storage.files import FORMAT_VERSION, write_atomically

NOTES = ".sweep"
OUT_OF_TIME = "It reached its time limit."
AFTER_AN_EDIT = (
    "Undo the edit, or give the sweep another out. If the edit changes no result, add ignore_edits = true to the sweep."
)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_NOT_INHERITED = ("WORLD_SIZE", "RANK")


@dataclass(frozen=True)
class Job:
    """One run of a sweep: its folder, and the plugins that its process loads."""

    folder: Path
    plugins: tuple[str, ...] = ()

    def note(self, suffix: str) -> Path:
        """The path of the job's settings (toml), the digests of its code (code), its output (log) or outcome (json)."""
        return self.folder.parent / NOTES / f"{self.folder.name}.{suffix}"

    def outcome(self) -> dict[str, object]:
        """The outcome that the job wrote. It is empty while the job runs, and if it was killed."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.note("json").read_bytes()))
        return {}

    @property
    def words(self) -> list[str]:
        """The arguments of its process."""
        return [str(self.folder), *self.plugins]

    def has_one_thread(self) -> bool:
        """Whether its settings say so."""
        return read_config_file(self.note("toml")).get("threads") == 1

    def start(self, gpu: str | None = None) -> "subprocess.Popen[bytes]":
        """Starts the job in a new interpreter, which stops when this one ends. Given a `gpu`, it sees only that one."""
        names = variables_for(gpu, has_one_thread=self.has_one_thread())
        with self.note("log").open("ab") as log:
            words = [sys.executable, "-m", __spec__.name, *self.words]
            return subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=log, stderr=log, env=names, start_new_session=True
            )


def variables_for(gpu: str | None, *, has_one_thread: bool) -> dict[str, str]:
    """The environment variables of a job's process."""
    names = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    if gpu is not None:
        names["CUDA_VISIBLE_DEVICES"] = gpu
    return names | _ONE_THREAD if has_one_thread else names


def _take_stdin() -> int:
    """Moves the parent's pipe off stdin, where an environment or its children would wait on it."""
    pipe = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return pipe


def _stop_with_the_parent(pipe: int) -> None:
    os.read(pipe, 1)  # returns when the parent has ended, however it ended
    os.kill(os.getpid(), signal.SIGTERM)


def _run(job: Job) -> bool:
    from reverie.core.console import Console
    from reverie.core.plugins import load_plugin
    from reverie.storage.folder import RunFolder
    from reverie.training.hooks import Callbacks
    from reverie.training.launch import resume_run, start_run

    # A job may start or be requeued days after its sweep began.
    for path, digest in json.loads(job.note("code").read_bytes()).items():
        if digest_on_disk(path) != digest:
            raise InputError(f"{path} was edited after the sweep began. {AFTER_AN_EDIT}")
    for plugin in job.plugins:
        load_plugin(plugin)
    folder = RunFolder(job.folder)
    settings = job.note("toml")
    if not folder.config.exists():
        return start_run(None, None, settings, {"out": job.folder}, Console(), Callbacks()).finished
    wanted = {"time_limit": None, "stop_at_return": None} | read_config_file(settings)
    changes = {name: wanted[name] for name in RESUME_FIELDS if name in wanted}
    return resume_run(folder, None, changes, Console(), Callbacks()).finished


def main() -> None:
    """Runs the job that the command line names, and writes its outcome."""
    if hasattr(signal, "SIGUSR2"):  # Slurm's warning of pre-emption, which the parent acts on
        disregard(signal.SIGUSR2)
    report_crashes()
    threading.Thread(target=_stop_with_the_parent, args=(_take_stdin(),), daemon=True).start()
    job = Job(Path(sys.argv[1]), tuple(sys.argv[2:]))
    is_halt = False
    try:
        problem = "" if _run(job) else OUT_OF_TIME
    except Exception as error:
        problem = str(error) if isinstance(error, ReverieError) else f"Unexpected {describe(error)}."
        is_halt = isinstance(error, Halted)
        print(f"Error: {problem}", file=sys.stderr)
    outcome = {"format_version": FORMAT_VERSION, "problem": problem, "is_halt": is_halt}
    write_atomically(job.note("json"), json.dumps(outcome).encode())


if __name__ == "__main__":
    main()

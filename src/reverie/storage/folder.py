"""A run folder: where its files are, and the lock that gives it one writer."""

import contextlib
import itertools
import json
import os
import platform
import re
import shlex
import socket
import uuid
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import psutil
import torch

from reverie.core.console import Console
from reverie.core.errors import InputError, RunError
from reverie.core.limits import machine_memory
from reverie.core.readings import digest_on_disk
from reverie.storage.code_in_use import code_in_use
from reverie.storage.code_record import CodeRecord
from reverie.storage.config_file import decode_text
from reverie.storage.files import FORMAT_VERSION, PARTIAL_SUFFIX, check_version, write_atomically
from reverie.storage.history import changes_between, forbidden_changes, settings_of
from reverie.storage.plan import CONFIG_NAME, Outline, Plan, read_outline, read_plan
from reverie.storage.policy_file import POLICY_NAME, settings_in_policy

_LOCK = ".lock"
_HOLDER = ".lock-holder"
_PACKAGES = ("reverie", "numpy", "numba", "scipy", "gymnasium", "mujoco", "ale-py", "minatar", "minigrid")


class RunFolder:
    """The paths of a run's files, and the reading and writing of its config and record."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._descriptor: int | None = None  # of the folder itself, while it is pinned
        self._home = Path()  # where it was then
        self._is_renamed = False
        self._point_at(Path(path).expanduser())

    def _point_at(self, path: Path) -> None:
        self.path = path
        self.config = self.path / CONFIG_NAME
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.csv"
        self.evaluations = self.path / "evaluations.csv"
        self.cloning = self.path / "cloning.csv"
        self.events = self.path / "events.out.tfevents.reverie"
        self.policy = self.path / POLICY_NAME
        self.best_policy = self.path / "best.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.faults = self.path / "faults"

    def checkpoints_of(self, rank: int) -> Path:
        """The folder of one rank's checkpoints."""
        return self.checkpoints / f"rank-{rank}" if rank else self.checkpoints

    @classmethod
    def unused(cls, plan: Plan) -> "RunFolder":
        """Makes a new folder such as `runs/ppo-CartPole-v1-1`, with the first number that is free."""
        stem = re.sub(r"[^\w.-]+", "-", plan.env_name.rpartition(":")[2].removeprefix("<").removesuffix(">"))[:80]
        for number in itertools.count(1):
            path = Path("runs") / f"{plan.kind.label}-{stem}-{number}"
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                if path.exists():
                    continue
            except OSError:
                pass  # `locked` says why
            break
        return cls(path)

    def require_empty(self) -> None:
        """Refuses a folder that already holds a run or any other files."""
        try:
            names = {entry.name for entry in self.path.iterdir()} if self.path.exists() else set()
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as a run folder: {error.strerror}. Choose another out."
            ) from error
        if self.config.name in names:
            raise InputError(
                f"{self.path} already holds a run. Choose another out, or continue it: {self.resume_command()}"
            )
        # A run that was killed before its config was in place left nothing worth keeping.
        if names - {_LOCK, _HOLDER, self.config.name + PARTIAL_SUFFIX}:
            raise InputError(f"{self.path} already exists and is not empty. Choose another out.")

    def require_run(self) -> None:
        """Refuses a folder that holds no run."""
        if not self.config.is_file():
            why = "has no config.toml" if self.path.exists() else "does not exist"
            raise InputError(f"{self.path} is not a run folder: it {why}. Give the folder that train wrote.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder's lock, or refuses if another process does. The system frees it when a process ends."""
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"{self.path} is in use: {self._holder()} is running it. Wait for that one, or stop it."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another folder.") from error
        try:
            with contextlib.suppress(OSError):
                (self.path / _HOLDER).write_text(f"{os.getpid()} {socket.gethostname()}")
            yield
        finally:
            with contextlib.suppress(OSError):
                (self.path / _HOLDER).unlink()
            lock.release()

    def _holder(self) -> str:
        """Words for the process that holds the lock."""
        try:
            pid, host = (self.path / _HOLDER).read_text().split()
            has_ended = host == socket.gethostname() and not psutil.pid_exists(int(pid))
        except (OSError, ValueError, OverflowError):
            return "another process"
        return f"a child of the ended process {pid}" if has_ended else f"process {pid} on {host}"

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Within the block, `follow` notices if the folder is renamed, and is not misled by a new working directory."""
        self._home = self.path.resolve()
        with contextlib.suppress(OSError):  # Windows opens no folder, but neither does it rename one that is in use
            self._descriptor = os.open(self.path, os.O_RDONLY)
        try:
            yield
        finally:
            if self._descriptor is not None:
                with contextlib.suppress(RunError):
                    self.follow()
                os.close(self._descriptor)
                self._descriptor = None

    def follow(self) -> bool:
        """Points the paths at where a pinned folder is now, and returns whether it was renamed. A run then stops."""
        if self._descriptor is None or _is_at(self._descriptor, self.path):
            return self._is_renamed
        found = Path(os.path.realpath(f"/proc/self/fd/{self._descriptor}"))
        if not _is_at(self._descriptor, found):
            raise RunError(
                f"{self.path} was deleted or moved while the run was writing it. If it was moved, resume it there."
            )
        self._point_at(found)
        self._is_renamed = found != self._home
        return self._is_renamed

    def has_results(self) -> bool:
        """Whether the folder holds a policy or a logged row, which training from the start would overwrite."""
        tables = [path for path in (self.metrics, self.evaluations, self.cloning) if path.is_file()]
        has_rows = any(len(decode_text(path.read_bytes(), "replace").strip().splitlines()) > 1 for path in tables)
        return has_rows or self.policy.exists() or self.best_policy.exists()

    def has_checkpoints(self) -> bool:
        """Whether the folder holds any checkpoint's manifest."""
        return any(self.checkpoints.glob("step-*.json"))

    def require_unedited(self, plan: Plan, *, ignoring: str = "") -> None:
        """Refuses a plan, read from `config.toml`, whose settings are not those that the run has trained with."""
        if not self.has_checkpoints():
            return
        before = self._read_record().get("settings")
        if not isinstance(before, dict):  # an older release's run, or its record is lost
            before = settings_in_policy(self.policy)
        changes = forbidden_changes(before, settings_of(plan))
        changes.pop(ignoring, None)
        if changes:
            edits = "; ".join(f"{name} is {new!r}, but was {old!r}" for name, (old, new) in changes.items())
            other_env = " To go on in another environment, pass it as --env." if "env" in changes else ""
            raise InputError(
                f"{self.config} does not fit the run that was trained: {edits}. Nothing was changed.{other_env} "
                "Undo the edit, "
                f"or start a new run from it: reverie train --config {shlex.quote(str(self.config))}"
            )

    def _read_record(self) -> dict[str, Any]:
        """Only a newer version is an error: a run can go on without its record."""
        with contextlib.suppress(OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError, RecursionError):
            record: dict[str, Any] = json.loads(decode_text(self.record.read_bytes()))
            check_version(record, self.record)
            return record
        return {}

    def world_size(self) -> int | None:
        """How many ranks the run has, or None if neither its record nor its checkpoints say."""
        size = self._read_record().get("world_size")
        if isinstance(size, int):
            return size
        return 1 + len(list(self.checkpoints.glob("rank-*"))) if self.checkpoints.exists() else None

    def resume_command(self, world_size: int = 1) -> str:
        """The shell command that continues this run."""
        launcher = "reverie" if world_size == 1 else f"torchrun --nproc-per-node {world_size} -m reverie"
        return f"{launcher} resume {shlex.quote(str(self.path))}"

    def identity(self) -> str | None:
        """The random id that the run keeps across resumes, or None if its record is lost."""
        return self._read_record().get("id")

    def read_plan(self) -> Plan:
        """The run's whole plan. This imports the run's agent if that is a subclass."""
        self.require_run()
        self._read_record()
        return read_plan(self.config)

    def read_outline(self) -> Outline:
        """The run's environment and general settings, which need none of the agent's code."""
        self.require_run()
        self._read_record()
        return read_outline(self.config)

    def write_plan(self, plan: Plan, device: torch.device, world_size: int, backend: str, step: int = 0) -> None:
        """Writes `config.toml`, and notes in `run.json` each setting and file that changes at this `step`."""
        write_atomically(self.config, plan.to_toml().encode(), make_folders=False)
        files = code_in_use(plan)
        if outdated := [path for path, digest in files.items() if digest != digest_on_disk(path)]:
            Console().warn(
                f"This run uses {', '.join(outdated)} as it was imported, before it was edited. "
                "For the edited code, import it again, or name it as file.py:Name."
            )
        stored = self._read_record()
        record = stored if self.record.exists() else _record(plan, device, world_size, backend, CodeRecord.of(files))
        if not record:
            return
        before = record.get("settings")
        settings = settings_of(plan)
        earlier = record.get("changes")
        changes = [*earlier] if isinstance(earlier, list) else []
        for name, (old, new) in changes_between(before if isinstance(before, dict) else {}, settings).items():
            changes.append({"step": step, "setting": name, "from": old, "to": new})
        if (code := CodeRecord.read(record)) and (edited := code.edited(files)):
            now = code.continued(files)
            changes.append({"step": step, "setting": "code", "from": code.hash, "to": now.hash, "files": edited})
            record = record | {"code": vars(now)}
            Console().warn(f"The run goes on with edited code, which {self.record} notes: {', '.join(edited)}")
        if (record := record | {"settings": settings, "changes": changes}) != stored:
            self._write_record(record)

    def code(self) -> CodeRecord | None:
        """The user's code that the run has trained with, if its record says."""
        return CodeRecord.read(self._read_record())

    def note(self, **facts: Any) -> None:
        """Updates these entries of `run.json` if they have changed. A record that cannot be read is left alone."""
        record = self._read_record()
        if record and record | facts != record:
            self._write_record(record | facts)

    def eager_functions(self) -> dict[str, str]:
        """Those whose traces were found stale, by label, each with the reason."""
        noted = self._read_record().get("eager")
        return {label: str(reason) for label, reason in noted.items()} if isinstance(noted, dict) else {}

    def _write_record(self, record: dict[str, Any]) -> None:
        write_atomically(self.record, json.dumps(record, indent=2).encode() + b"\n", make_folders=False)


def _is_at(descriptor: int, path: Path) -> bool:
    """Other errors than a missing path are left to the write that meets them."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)


def _versions() -> dict[str, str]:
    """Of the packages that are installed. A package's whole description would be parsed for `metadata.version`."""
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found = metadata.distribution(package)
            line = re.search(r"(?m)^Version: (.+)$", found.read_text("METADATA") or "")
            versions[package] = line[1] if line else found.version
    return versions


def _record(plan: Plan, device: torch.device, world_size: int, backend: str, code: CodeRecord) -> dict[str, object]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)} | _versions()
    return {
        "format_version": FORMAT_VERSION,
        "agent": plan.kind.name,
        "id": uuid.uuid4().hex[:16],
        "world_size": world_size,
        "backend": backend,
        "versions": versions,
        "code": vars(code),
        "hardware": {
            "system": platform.system(),
            "processor": processor_name(),
            "cores": os.cpu_count(),
            "memory_bytes": machine_memory(),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "threads": plan.run.threads,
        },
    }


def processor_name() -> str:
    """The CPU's model name, or the best description that the system gives."""
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()

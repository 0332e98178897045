"""Starts a sweep's local jobs: as forks of a warm parent where that is safe, and otherwise as new interpreters."""

import contextlib
import json
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterable

import psutil
import torch

from reverie.agents.registry import BUILT_IN
from reverie.storage.plan import Plan
from reverie.tools.sweeps import warm_parent
from reverie.tools.sweeps.job import NOTES, Job, variables_for

_GLANCE_SECONDS = 0.002
_PARENTS_LOG = ".warm.log"  # no run's name begins with a dot


class Fork:
    """A job's process that a warm parent has started, with as much of `subprocess.Popen` as an engine needs."""

    def __init__(self, pid: int, lifeline: socket.socket) -> None:
        self.lifeline = lifeline  # the job stops when this end is closed, and this end is readable once it has ended
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)

    def poll(self) -> int | None:
        """None until it has ended. Its outcome says how."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process and self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE:
                return None
        return 0

    def terminate(self) -> None:
        """Asks it to checkpoint and stop."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.terminate()

    def communicate(self) -> None:
        """Waits until it has ended."""
        self.lifeline.close()
        while self.poll() is None:
            time.sleep(10 * _GLANCE_SECONDS)


Child = Fork | subprocess.Popen[bytes]


class _Parent:
    """The driver's end of `warm_parent`."""

    def __init__(self, job: Job, gpu: str | None, arguments: list[object]) -> None:
        self.log = job.folder.parent / NOTES / _PARENTS_LOG
        self.is_ready = False
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", warm_parent.__name__, json.dumps(arguments)],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env=variables_for(gpu, has_one_thread=True),
                start_new_session=True,
            )

    def fork(self, job: Job) -> Fork | None:
        """None while it is still loading. Raises `OSError` if it has ended."""
        if not self.is_ready:
            if not _readable([self.socket], 0):
                return None
            self.is_ready = self._answer() == warm_parent.READY
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as unless_started, theirs, job.note("log").open("ab") as log:
            unless_started.enter_context(ours)
            socket.send_fds(self.socket, [json.dumps(job.words).encode()], [theirs.fileno(), log.fileno()])
            fork = Fork(int(self._answer()), ours)
            unless_started.pop_all()
        return fork

    def _answer(self) -> bytes:
        if answer := self.socket.recv(warm_parent.LONGEST_MESSAGE):
            return answer
        raise ConnectionResetError

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # a fork of this process may hold a copy
        self.socket.close()
        self._process.wait()


class Starter:
    """It has a warm parent for each GPU, which is started with the variables that those jobs are to have."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._agents: list[str] = []
        self._is_compiled = False
        # The system libraries of macOS do not survive a fork, and Windows has none.
        self._can_fork = sys.platform == "linux"
        self._parents: dict[str | None, _Parent] = {}

    def expect(self, plans: Collection[Plan]) -> None:
        """Has the jobs from here on start warm. These plans say what to load."""
        bases = (plan.kind.base.name for plan in plans)
        self._agents = sorted({name if name in BUILT_IN else BUILT_IN[0] for name in bases})
        self._is_compiled = any(plan.run.compiled for plan in plans)

    def start(self, job: Job, gpu: str | None) -> Child | None:
        """None if its parent is still loading: ask again after `wait`."""
        # The thread pools of OpenMP and BLAS do not survive a fork.
        if not (self._can_fork and self._agents and job.has_one_thread()):
            return job.start(gpu)
        if gpu not in self._parents:
            # Autograd's first backward pass wakes every accelerator, which a fork could then not use.
            accelerator = torch.accelerator.current_accelerator()
            may_train = gpu is None and (accelerator is None or accelerator.type == "cuda")
            self._parents[gpu] = _Parent(job, gpu, [self._agents, self._is_compiled, may_train])
        try:
            return self._parents[gpu].fork(job)
        except OSError:
            log = self._parents[gpu].log
            self._warn(f"The process that keeps runs warm has ended, so each takes seconds longer to start. See {log}")
            self._can_fork = False
            self.close()
            return job.start(gpu)

    def wait(self, children: Iterable[Child], seconds: float) -> None:
        """Returns sooner if a fork ends, or a parent has loaded."""
        sockets = [child.lifeline for child in children if isinstance(child, Fork)]
        sockets += [parent.socket for parent in self._parents.values() if not parent.is_ready]
        if not sockets:
            time.sleep(seconds)
        elif _readable(sockets, seconds):
            time.sleep(_GLANCE_SECONDS)  # a process closes its files just before it ends

    def close(self) -> None:
        """Ends the warm parents. Their forks go on."""
        while self._parents:
            self._parents.popitem()[1].close()


def _readable(sockets: Iterable[socket.socket], seconds: float) -> bool:
    poller = select.poll()
    for each in sockets:
        poller.register(each, select.POLLIN)
    return bool(poller.poll(1000 * seconds))

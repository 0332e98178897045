"""Real processes that start in a moment: forks of a second interpreter, which has done the imports once.

They share no state with the tests' own process, and see no GPU. A test of what happens as Python starts or ends needs
`helpers.process`.
"""

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from reverie.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # CUDA does not survive a fork


@functools.cache
def _start_the_server():
    _CONTEXT.set_forkserver_preload(["fork_server"])
    # It does not inherit sys.path.
    with mock.patch.dict(os.environ, _WITHOUT_GPU, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()


def _run(words, env, prepare, outputs):
    os.environ.clear()
    os.environ.update(env | _WITHOUT_GPU)
    for descriptor, path in enumerate(outputs, 1):
        with path.open("wb") as file:
            os.dup2(file.fileno(), descriptor)
    if prepare:
        prepare()
    sys.exit(main(words))


class Fork:
    """A reverie command, with the interface of `subprocess.Popen`. `prepare` is pickled, and called there first."""

    def __init__(self, *words, env=None, prepare=None):
        _start_the_server()
        self.args = list(map(str, words))
        folder = Path(tempfile.mkdtemp(prefix="fork-", dir=Path.cwd()))
        self._outputs = [folder / "stdout", folder / "stderr"]
        self._process = _CONTEXT.Process(target=_run, args=(self.args, dict(env or os.environ), prepare, self._outputs))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()

    def communicate(self, timeout=300):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return tuple(path.read_text() for path in self._outputs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._process.join()


def forked(*words, **options):
    """Like `helpers.process`, in a fork."""
    with Fork(*words, **options) as child:
        outputs = child.communicate()
    return subprocess.CompletedProcess(child.args, child.returncode, *outputs)

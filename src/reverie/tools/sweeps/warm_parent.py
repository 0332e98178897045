"""A process that loads all that runs need, and then forks for each job. `starter.py` talks to it.

It never imports a file of the user's or makes their environment, and no job runs in it. So each fork meets the user's
code as a new process would, and nothing that a run does reaches another.

multiprocessing's forkserver does not fit. It is one server for the whole calling program, with its variables,
and it hides a failure to warm up. Its children import the caller's main script again, and skip `atexit`.
"""

import _io
import atexit
import contextlib
import ctypes
import gc
import json
import os
import re
import shutil
import socket
import sys
import tempfile
import threading
import traceback
import types
import warnings
from pathlib import Path
from typing import NoReturn

import psutil

READY = b"ready"
LONGEST_MESSAGE = 2**16
_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type, str, int, float)


def _end_with_the_driver(driver: socket.socket, scratch: str) -> None:
    """Until the first request. Compiling may take a minute, which nobody should have to wait for."""
    with contextlib.suppress(OSError):
        if driver.recv(1, socket.MSG_PEEK):
            return
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _load(driver: socket.socket, agents: list[str], compiled: bool, may_train: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="reverie-") as scratch:
        lifeline = threading.Thread(target=_end_with_the_driver, args=(driver, scratch), daemon=True)
        lifeline.start()
        variables = dict(os.environ)
        gc.disable()
        from reverie.tools.sweeps.warming import warm_up

        warm_up(agents, scratch, compiled=compiled, may_train=may_train)
    os.environ.clear()
    os.environ.update(variables)
    with warnings.catch_warnings():  # which lets a warning that has been shown here be shown again
        pass
    gc.collect()
    gc.freeze()  # a collection in a fork would otherwise copy every page that holds an object
    gc.enable()
    # A fork has only the thread that made it, and would wait for ever on a lock or a pool of another's.
    if (others := psutil.Process().num_threads() - 2) > 0:
        sys.exit(f"Loading left {others} more threads running, so this process cannot be forked.")
    driver.send(READY)
    lifeline.join()


def _become(words: list[str], lifeline: int, log: int) -> None:
    """Makes this fork what `Job.start` would have started."""
    import numpy as np
    import torch

    from reverie.core import readings

    os.setsid()
    for source, target in ((lifeline, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    os.close(lifeline)
    os.close(log)
    sys.argv[1:] = words
    np.random.seed()  # Python seeds its own generator afresh in a fork
    torch.default_generator.seed()
    readings.look_again()


def _native_libraries() -> set[str]:
    """Those that are loaded, apart from Python's own."""
    paths = set(re.findall(r"(?m)/.*\.so[.\d]*$", Path("/proc/self/maps").read_text(errors="replace")))
    return {path for path in paths if "/lib-dynload/" not in path}


def _leave(status: int, inherited: set[str]) -> NoReturn:
    """Does for the run's own objects what Python does at its end. Taking PyTorch apart too takes half a second."""
    from reverie.core import readings

    if _native_libraries() - inherited:  # a simulator's own destructors may have something to write
        sys.exit(status)
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush([each for each in gc.get_objects() if issubclass(type(each), _io._IOBase)])
    for module in filter(None, map(sys.modules.get, readings.names_read())):
        # The user's globals go, so that an archive is closed. What a finaliser may call stays.
        for name in reversed([*vars(module)]):
            if not (name.startswith("__") or issubclass(type(vars(module).get(name)), _DEFINITIONS)):
                vars(module).pop(name, None)
    gc.collect()
    _flush([sys.stdout, sys.stderr])
    ctypes.CDLL(None).fflush(None)
    os._exit(status)


def _flush(files: list[object]) -> None:
    for file in files:
        with contextlib.suppress(Exception):
            file.flush()  # type: ignore[attr-defined]


def _run_job() -> int:
    from reverie.tools.sweeps import job

    try:
        job.main()
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def main() -> None:
    """Answers each request on stdin, a socket, with the id of a new process. It ends when the socket is closed."""
    driver = socket.socket(fileno=0)
    _load(driver, *json.loads(sys.argv[1]))
    inherited = _native_libraries()
    while True:
        request, descriptors, *_ = socket.recv_fds(driver, LONGEST_MESSAGE, 2)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # the driver has seen these end
                pass
        if not request:
            os._exit(0)
        _flush([sys.stdout, sys.stderr])
        if (pid := os.fork()) == 0:
            driver.detach()
            _become(json.loads(request), *descriptors)
            _leave(_run_job(), inherited)
        for descriptor in descriptors:
            os.close(descriptor)
        driver.send(str(pid).encode())


if __name__ == "__main__":
    main()

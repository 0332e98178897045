"""The process-wide settings that a run borrows, and gives back: threads and the device."""

import contextlib
import functools
import gc
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator

import threadpoolctl
import torch

from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout

MAX_AUTOMATIC_THREADS = 8
HEAVY_PIXELS = 32 * 32
_SHORT_TURN_SECONDS = 1e-4
_LONG_WAIT = 200  # for a full collection of garbage, in collections of the middle generation


def _is_heavy(layout: ObservationLayout) -> bool:
    """Small networks are bound by the cost of each call, which more threads or a GPU only raise."""
    return any(image.shape[1] * image.shape[2] >= HEAVY_PIXELS for image in layout.images)


def pick_device(name: str, layout: ObservationLayout, env_device: str = "") -> torch.device:
    """The device that the `device` setting means. `auto` is a GPU only for camera images, or a simulator on one."""
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but PyTorch finds no GPU. Use device cpu, or install a CUDA build of torch.")
    pays = _is_heavy(layout) or env_device.startswith("cuda")
    if not (name == "cuda" or (name == "auto" and pays and torch.cuda.is_available())):
        return torch.device("cpu")
    if name == "cuda" and not _has_kernels_for_the_gpu():
        raise InputError(
            f"device is cuda, but this build of PyTorch has no kernels for the {torch.cuda.get_device_name()}. "
            "Install a build for an older CUDA, or use device cpu."
        )
    return torch.device("cuda" if _has_kernels_for_the_gpu() else "cpu")


def _has_kernels_for_the_gpu() -> bool:
    """A binary serves later GPUs of its generation, and PTX all later ones. PyTorch's wheels leave old ones out."""
    major, minor = torch.cuda.get_device_capability()
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    fits = [(int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major) for kind, a, b in built]
    return any(fits) or not built  # ROCm names its targets otherwise


def share_a_gpu(device: torch.device, env_device: str) -> bool:
    """Whether tensors can pass between the agent and the simulator. On a CPU they pass as NumPy's views of them."""
    return device.type == "cuda" and env_device.startswith("cuda")


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` would name each to a child."""
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else list(map(str, range(count)))


def usable_cores() -> int:
    """How many cores this process is allowed to run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pick_threads(layout: ObservationLayout, *, is_real_time: bool = False) -> int:
    """The default number of CPU threads: several for camera images, and otherwise one.

    In real time, the control loop and the learner each have so many.
    """
    cores = max(usable_cores() // 2, 1) if is_real_time else usable_cores()
    return min(cores, torch.get_num_threads(), MAX_AUTOMATIC_THREADS) if _is_heavy(layout) else 1


class _Turns:
    """The interpreter's settings for real time. Loops may end in any order, so the last one gives them back."""

    def __init__(self) -> None:
        self.loops = 0
        self.usual_wait = 0
        self._lock = threading.RLock()  # a collection of garbage may end a loop at any time
        self._borrowed = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self.loops += 1
            if self.loops == 1:
                self._borrow()

    def _borrow(self) -> None:
        young, middle, self.usual_wait = gc.get_threshold()
        self._borrowed.callback(sys.setswitchinterval, sys.getswitchinterval())
        self._borrowed.callback(gc.set_threshold, young, middle, self.usual_wait)
        if not gc.get_freeze_count():
            self._borrowed.callback(gc.unfreeze)
        sys.setswitchinterval(_SHORT_TURN_SECONDS)
        gc.freeze()
        gc.set_threshold(young, middle, max(self.usual_wait, _LONG_WAIT))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.loops -= 1
            if not self.loops:
                self._borrowed.close()


_TURNS = _Turns()


@contextlib.contextmanager
def quick_turns() -> Iterator[None]:
    """Within the block, a thread gets the interpreter soon after it asks.

    Python lets another keep it for 5 ms at a time, and for as long as it takes to collect PyTorch's many objects.
    So full collections are put off, and the loop should call `collect_garbage` where it can wait.
    """
    with _TURNS:
        yield


def collect_garbage() -> None:
    """Makes a full collection, if `quick_turns` has put one off. It may take a tenth of a second."""
    if _TURNS.loops and gc.isenabled() and gc.get_count()[2] > _TURNS.usual_wait:
        gc.collect()


@functools.lru_cache(maxsize=1)
def _blas_libraries(imported_modules: int) -> list[threadpoolctl.LibController]:
    """Finding them takes many milliseconds, so it is done again only after an import, which may have loaded one."""
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


class fixed_arithmetic:
    """Pins what decides the order of a sum: the threads of PyTorch and of each loaded BLAS, and cuDNN's algorithms.

    Entering it again costs only microseconds.
    """

    def __init__(self, threads: int) -> None:
        libraries = _blas_libraries(len(sys.modules))
        self._settings: list[tuple[Callable[[], object], Callable[..., object], object]] = [
            (torch.get_num_threads, torch.set_num_threads, threads),
            *((library.get_num_threads, library.set_num_threads, threads) for library in libraries),
        ]
        for name, value in {"deterministic": True, "benchmark": False}.items() if torch.version.cuda else ():
            flag = (torch.backends.cudnn, name)
            self._settings.append((functools.partial(getattr, *flag), functools.partial(setattr, *flag), value))

    def __enter__(self) -> None:
        self._changes = [(put, before, value) for get, put, value in self._settings if (before := get()) != value]
        for put, _, value in self._changes:
            put(value)

    def __exit__(self, *_: object) -> None:
        for put, before, _value in self._changes:
            put(before)

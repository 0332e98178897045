"""The process-wide settings that a run borrows, and gives back: threads, the device, and signals."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

import threadpoolctl
import torch

from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout

MAX_AUTOMATIC_THREADS = 8
HEAVY_PIXELS = 32 * 32


def _is_heavy(layout: ObservationLayout) -> bool:
    """Small networks are bound by the cost of each call, which more threads or a GPU only raise."""
    return any(image.shape[1] * image.shape[2] >= HEAVY_PIXELS for image in layout.images)


def pick_device(name: str, layout: ObservationLayout) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but PyTorch finds no GPU. Use device cpu, or install a CUDA build of torch.")
    use_gpu = name == "cuda" or (name == "auto" and _is_heavy(layout) and torch.cuda.is_available())
    return torch.device("cuda" if use_gpu else "cpu")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pick_threads(layout: ObservationLayout) -> int:
    return min(usable_cores(), torch.get_num_threads(), MAX_AUTOMATIC_THREADS) if _is_heavy(layout) else 1


class thread_limit:
    """Limits PyTorch and every BLAS that is loaded by now. Entering it again costs only microseconds."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        self._pools = [(torch.get_num_threads, torch.set_num_threads)]
        self._pools += [(library.get_num_threads, library.set_num_threads) for library in libraries]

    def __enter__(self) -> None:
        self._before = [(set_count, count) for get, set_count in self._pools if (count := get()) != self._threads]
        for set_count, _ in self._before:
            set_count(self._threads)

    def __exit__(self, *_: object) -> None:
        for set_count, count in self._before:
            set_count(count)


class StopRequest:
    """Turns SIGINT and SIGTERM into a flag, so that the run can checkpoint. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._requested_at = 0.0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # `timeout` and some shells deliver one request twice, microseconds apart.
        if self.signal and number == signal.SIGINT and time.monotonic() > self._requested_at + 0.5:
            raise KeyboardInterrupt
        if not self.signal:
            self.signal, self._requested_at = number, time.monotonic()

    def adopt(self, number: int) -> int:
        """Takes on a signal that the ranks have agreed on, and returns it."""
        self.signal = self.signal or number
        return number

    def pass_on(self) -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal:
            raise SystemExit(128 + self.signal)

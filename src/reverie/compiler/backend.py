"""Picks how a run's functions are executed, and keeps track of them."""

import contextlib
import dataclasses
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from reverie.compiler.array_function import ArrayFunction
from reverie.compiler.function import BACKENDS, EAGER, TAPE, Function
from reverie.compiler.history import History
from reverie.compiler.tape.kernels.player import load_kernels
from reverie.core.state import State, Stateful


class _Running(threading.local):
    backend: "Backend | None" = None  # that of the run whose agent this thread is calling


RUNNING = _Running()


class Backend(Stateful):
    """The tape on a CPU and CUDA graphs on a GPU, or with `compiled` off, PyTorch as it is."""

    def __init__(self, device: torch.device, *, compiled: bool, warn: Callable[[str], None]) -> None:
        self.device = device
        self.warn = warn
        self.wanted = BACKENDS.get(device.type, EAGER) if compiled else EAGER
        self.functions: list[Function] = []
        self.twins: dict[Function, Any] = {}  # of the functions under `reverie.compile` that the agent has called
        self.count_updates: Callable[[], int] = int
        self._histories: dict[str, History] = {}  # restored ones, of functions that have not been called yet

    @property
    def name(self) -> str:
        """The one that was wanted, unless a function runs eagerly."""
        is_eager = any(function.backend == EAGER for function in self.functions)
        return EAGER if is_eager or not self.functions else self.wanted

    def function(
        self,
        function: Callable[..., dict[str, Tensor]],
        label: str,
        *,
        eager: bool = False,
        keeps_tensors: bool = False,
    ) -> ArrayFunction:
        """`label` begins the sentences that are said of it. With `keeps_tensors`, its results stay on the device."""
        backend = EAGER if eager else self.wanted
        made = ArrayFunction(function, label, backend, self.warn, self.device, keeps_tensors=keeps_tensors)
        self.add(made)
        return made

    def add(self, function: Function) -> None:
        """Makes a function one of the run's."""
        self.functions.append(function)
        function.warn = self.warn
        function.unit = "Updates"
        function.clock = lambda: self.count_updates()
        if history := self._histories.pop(function.label, None):
            function.start_from(history)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Within the block, a function under `reverie.compile` that is called joins this run."""
        outer, RUNNING.backend = RUNNING.backend, self
        try:
            yield
        finally:
            RUNNING.backend = outer

    def verify(self) -> None:
        """Raises `StaleTrace` unless all calls so far did what their functions do."""
        for function in self.functions:
            function.verify()

    def stay_eager(self, obstacles: dict[str, str]) -> None:
        """For the functions with these labels, each with its reason."""
        for label, obstacle in obstacles.items():
            self._restore(label, History(obstacle=obstacle))

    def _restore(self, label: str, history: History) -> None:
        function = next((each for each in self.functions if each.label == label), None)
        if function:
            function.start_from(history)
        else:
            self._histories[label] = history

    def get_state(self) -> State:
        """Each function's history. They are in lists, as users choose the names."""
        histories = self._histories | {function.label: function.history for function in reversed(self.functions)}
        saved = [[label, json.dumps(dataclasses.asdict(each), sort_keys=True)] for label, each in histories.items()]
        return {"backend": self.wanted, "histories": sorted(saved)}

    def set_state(self, state: State) -> None:
        """On another back end, every function gets a fresh try."""
        for label, saved in state["histories"] if state["backend"] == self.wanted else ():
            self._restore(label, History(**json.loads(saved)))

    def warm_up(self) -> None:
        """Compiles or loads all of the tape's kernels now, so that no step waits for one."""
        if self.name == TAPE:
            load_kernels()

"""What an agent's code finds around it while it runs: the global random generators, and the run's back end."""

import contextlib
from collections.abc import Iterator

import torch

from reverie.compiler.backend import Backend
from reverie.core.generators import GeneratorStates
from reverie.core.state import State, Stateful


class Surroundings(Stateful):
    """The run's own states of the generators of PyTorch, NumPy and `random`, which are swapped in for the agent."""

    def __init__(self, seed: int, backend: Backend) -> None:
        self.backend = backend
        self._generators = GeneratorStates(seed)
        self._gpu = (
            torch.Generator(backend.device).manual_seed(seed).get_state() if backend.device.type == "cuda" else None
        )
        self._is_entered = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Afterwards, the caller's own states are back. It may be entered again from within."""
        with self.backend.running():
            if self._is_entered:
                yield
                return
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def _swap(self) -> None:
        self._is_entered = not self._is_entered
        self._generators.swap()
        if self._gpu is not None:
            outer = torch.cuda.get_rng_state(self.backend.device)
            torch.cuda.set_rng_state(self._gpu, self.backend.device)
            self._gpu = outer

    def get_state(self) -> State:
        """The generators, and what the back end has learned of each function."""
        gpu = torch.cuda.get_rng_state(self.backend.device) if self._is_entered and self._gpu is not None else self._gpu
        generators = self._generators.get_state(is_swapped_in=self._is_entered)
        return {"generators": generators, "gpu": None if gpu is None else gpu.numpy(), **self.backend.get_state()}

    def set_state(self, state: State) -> None:
        """On another kind of device, that device's generator starts from the seed."""
        self._generators.set_state(state["generators"])
        if self._gpu is not None and state["gpu"] is not None:
            self._gpu = torch.tensor(state["gpu"])
        self.backend.set_state(state)

"""Picks how a run's functions are executed, and keeps track of what did run them."""

from collections.abc import Callable

import torch
from torch import Tensor

from reverie.backends.cuda_graphs import CudaGraph
from reverie.backends.function import Function, ProgramMaker
from reverie.backends.tape.kernels.player import play
from reverie.backends.tape.program import Tape
from reverie.core.seeds import derive_seed

TAPE, CUDA_GRAPHS, EAGER = "tape", "cuda-graphs", "eager"
_PROGRAMS: dict[str, ProgramMaker | None] = {TAPE: Tape, CUDA_GRAPHS: CudaGraph, EAGER: None}


class Backend:
    """The tape on a CPU and CUDA graphs on a GPU, or with `compiled` off, PyTorch as it is."""

    def __init__(self, device: torch.device, *, compiled: bool, seed: int, warn: Callable[[str], None]) -> None:
        self.device = device
        self.seed = seed
        self.warn = warn
        self.wanted = {"cpu": TAPE, "cuda": CUDA_GRAPHS}.get(device.type, EAGER) if compiled else EAGER
        self.functions: list[Function] = []

    @property
    def name(self) -> str:
        """The one that was wanted, unless a function runs eagerly."""
        is_eager = any(function.obstacle or not function.make_program for function in self.functions)
        return EAGER if is_eager or not self.functions else self.wanted

    def function(
        self,
        function: Callable[..., dict[str, Tensor]],
        label: str,
        *,
        eager: bool = False,
        keeps_tensors: bool = False,
    ) -> Function:
        """`label` begins the sentences that are said of it, and names its random stream.

        With `keeps_tensors`, its results stay on the device.
        """
        name = EAGER if eager else self.wanted
        self.functions.append(
            Function(
                function,
                label=label,
                seed=derive_seed(self.seed, label),
                device=self.device,
                backend=name,
                make_program=_PROGRAMS[name],
                warn=self.warn,
                keeps_tensors=keeps_tensors,
            )
        )
        return self.functions[-1]

    def expect_changes(self) -> None:
        """From now on, Python values that its functions read may change, also in a stock agent."""
        for function in self.functions:
            function.unseal()

    def warm_up(self) -> None:
        """Compiles or loads the tape's kernels now, so that no step waits for them."""
        if self.name == TAPE:
            play(0, 0, 0, 0, 0, 0)

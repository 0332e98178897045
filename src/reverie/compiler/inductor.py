"""torch.compile, for the parts of an update that are bound by many small passes over memory."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from reverie.core.errors import describe
from reverie.core.operations import LISTENER

# PyTorch counts variants for each function, across all the agents of a process, and stops compiling at its limit.
_VARIANTS = 256


class Inductor:
    """`function`, compiled at its first call. Where no compiler works, it runs as it is."""

    def __init__(self, function: Callable[..., Any], warn: Callable[[str], None]) -> None:
        self.__wrapped__ = function
        self.warn = warn
        # PyTorch's advice and deprecations, here and below, are about its own insides.
        with warnings.catch_warnings(action="ignore"):
            self.compiled: Callable[..., Any] | None = torch.compile(function, dynamic=False)

    def __call__(self, *arguments: Any) -> Any:
        """Calls it."""
        if self.compiled and LISTENER.hear is None:  # a rehearsal must see the function's own operations
            try:
                with torch._dynamo.config.patch(recompile_limit=_VARIANTS), warnings.catch_warnings(action="ignore"):
                    return self.compiled(*arguments)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.compiled = None
                self.warn(
                    f"torch.compile failed ({describe(error).splitlines()[0]}), so the update runs without it. "
                    "It needs a C and C++ compiler; --no-torch-compile skips the attempt."
                )
        return self.__wrapped__(*arguments)

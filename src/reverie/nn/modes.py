"""Networks rest in the modes that their makers gave them, and so learn in those. All else runs in `eval()` mode."""

import contextlib
import functools
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def evaluating(*networks: nn.Module) -> Iterator[None]:
    """Within the block, they are in `eval()` mode. Afterwards each layer has its own mode again."""
    switched = [layer for network in networks for layer in network.modules() if layer.training]
    for layer in switched:
        object.__setattr__(layer, "training", False)  # a module's own way is slow
    try:
        yield
    finally:
        for layer in switched:
            object.__setattr__(layer, "training", True)


@functools.cache
def _asks_for_its_mode(kind: type) -> bool:
    members = [member for base in kind.__mro__ if base is not nn.Module for member in vars(base).values()]
    codes = [getattr(getattr(member, "__wrapped__", member), "__code__", None) for member in members]
    return any(code and "training" in code.co_names for code in codes)


def depends_on_mode(network: nn.Module) -> bool:
    """Whether it may compute something else in `eval()` mode, as it does with dropout or batch statistics."""
    layers = [layer for layer in network.modules() if layer.training]
    kinds: set[type] = {type(layer) for layer in layers}
    has_hooks = any(layer._forward_pre_hooks or layer._forward_hooks for layer in layers)
    return has_hooks or any(map(_asks_for_its_mode, kinds))

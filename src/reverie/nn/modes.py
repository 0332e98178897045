"""Networks act in `eval()` mode, and are in `train()` mode while they learn."""

import contextlib
import functools
from collections.abc import Iterator

from torch import nn

_STAYS = "_stays_in_eval_mode"


def set_to_act(network: nn.Module) -> None:
    """For a new network. A layer that its maker put into `eval()` mode, as one does a pretrained one, stays so."""
    for layer in network.modules():
        if not layer.training and layer is not network:
            setattr(layer, _STAYS, True)
    network.eval()


@contextlib.contextmanager
def training(*networks: nn.Module) -> Iterator[None]:
    """Within the block, they are in `train()` mode."""
    switched = [network for network in networks if not network.training]
    for network in switched:
        network.train()
        for layer in network.modules():
            if hasattr(layer, _STAYS):
                layer.training = False
    try:
        yield
    finally:
        for network in switched:
            network.eval()


@functools.cache
def _asks_for_its_mode(kind: type) -> bool:
    members = [member for base in kind.__mro__ if base is not nn.Module for member in vars(base).values()]
    codes = [getattr(getattr(member, "__wrapped__", member), "__code__", None) for member in members]
    return any(code and "training" in code.co_names for code in codes)


def depends_on_mode(network: nn.Module) -> bool:
    """Whether it may compute something else in `train()` mode, as it does with dropout or batch statistics."""
    layers = [layer for layer in network.modules() if _STAYS not in vars(layer)]
    return any(_asks_for_its_mode(type(layer)) or layer._forward_pre_hooks or layer._forward_hooks for layer in layers)

"""Multilayer perceptrons, actions as inputs, and how weights start."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from reverie.core.actions import ActionLayout

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": nn.functional.elu,
    "gelu": nn.functional.gelu,
}


class MLP(nn.Module):
    """Linear layers, each followed by any layer norm and the activation. With no sizes it passes its input through."""

    def __init__(self, inputs: int, sizes: Sequence[int], activation: str, *, layer_norm: bool = False) -> None:
        super().__init__()
        widths = [inputs, *sizes]
        self.layers = nn.ModuleList(nn.Linear(widths[i], widths[i + 1]) for i in range(len(sizes)))
        self.norms = nn.ModuleList(nn.LayerNorm(size) for size in sizes if layer_norm)
        self.activation = activation
        self.size = widths[-1]

    def forward(self, features: Tensor) -> Tensor:
        """The last layer's activations."""
        for index, layer in enumerate(self.layers):
            features = layer(features)
            features = ACTIVATIONS[self.activation](self.norms[index](features) if self.norms else features)
        return features


class ActionFeatures(nn.Module):
    """Action rows as a network's input: each choice one-hot, then the continuous values."""

    columns: Tensor
    options: Tensor

    def __init__(self, layout: ActionLayout) -> None:
        super().__init__()
        self.choices, self.size = len(layout.choices), sum(layout.choices) + layout.continuous_size
        pairs = [(column, option) for column, count in enumerate(layout.choices) for option in range(count)]
        columns, options = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T.contiguous()
        self.register_buffer("columns", columns, persistent=False)
        self.register_buffer("options", options.float(), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        """[..., size]."""
        if not self.choices:
            return rows
        one_hot = (rows.index_select(-1, self.columns) == self.options).float()
        return one_hot if rows.shape[-1] == self.choices else torch.cat([one_hot, rows[..., self.choices :]], -1)


def initialise_orthogonally(module: nn.Module, gain: float) -> None:
    """Every linear and convolutional layer, with zero biases. A user's encoder is left as it is."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(module.weight, gain)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
    elif not getattr(module, "keeps_its_weights", False):
        for child in module.children():
            initialise_orthogonally(child, gain)


def structure_of(network: nn.Module) -> frozenset[tuple[Any, ...]]:
    """Each layer's name with its type, shapes and plain settings: all that saved weights do not bring back."""
    facts: set[tuple[Any, ...]] = set()
    for name, layer in network.named_modules():
        settings = {key: value for key, value in vars(layer).items() if not key.startswith("_") and key != "training"}
        facts.add((name, type(layer), len(layer._forward_hooks), len(layer._forward_pre_hooks)))
        facts |= {
            (name, key, value if isinstance(value, int | float | str) else id(value)) for key, value in settings.items()
        }
        facts |= {(name, key, tensor.shape) for key, tensor in layer.named_parameters(recurse=False)}
        facts |= {(name, key, tensor.shape) for key, tensor in layer.named_buffers(recurse=False)}
    return frozenset(facts)

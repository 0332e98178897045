"""Categorical latents, and the layers that read them."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from reverie.agents.storm.config import STORMConfig

_LARGEST_MULTIPLIED = 2**16  # weights; from a larger table, a CPU does better to add up the rows that a code picks


class Latents:
    """A latent is either a code, [..., variables] of integers, or that code as one flat one-hot row."""

    def __init__(self, config: STORMConfig) -> None:
        self.variables, self.classes, self.mix = config.latent_variables, config.latent_classes, config.uniform_mix
        self.size = self.variables * self.classes

    def probabilities(self, logits: Tensor) -> Tensor:
        """[..., size] to [..., variables, classes]."""
        table = logits.float().unflatten(-1, (self.variables, self.classes))
        return table.softmax(-1) * (1 - self.mix) + self.mix / self.classes

    def pick(self, logits: Tensor, uniform: Tensor | None) -> Tensor:
        """The code that `uniform`, [..., variables], draws; without it, the most likely one."""
        if uniform is None:
            return logits.unflatten(-1, (self.variables, self.classes)).argmax(-1)
        return self.draw(self.probabilities(logits), uniform)

    def draw(self, probabilities: Tensor, uniform: Tensor) -> Tensor:
        """The code that `uniform` picks from these probabilities."""
        passed = torch.searchsorted(probabilities.cumsum(-1), uniform[..., None].contiguous(), right=True)
        return passed.squeeze(-1).clamp(max=self.classes - 1)

    def one_hot(self, code: Tensor) -> Tensor:
        """A code as a flat row."""
        return (code[..., None] == torch.arange(self.classes, device=code.device)).float().flatten(-2)

    def straight_through(self, probabilities: Tensor, uniform: Tensor) -> Tensor:
        """A one-hot sample, with the gradient of its probabilities."""
        fixed = probabilities.detach()
        return self.one_hot(self.draw(fixed, uniform)) + (probabilities - fixed).flatten(-2)


class LatentLinear(nn.Module):
    """A bias-free linear layer over a latent and one more input."""

    offsets: Tensor

    def __init__(self, latents: Latents, others: int, outputs: int) -> None:
        super().__init__()
        self.latents, bound = latents, 1 / math.sqrt(latents.size + others)
        self.table = nn.Parameter(torch.empty(latents.size, outputs).uniform_(-bound, bound))
        self.weight = nn.Parameter(torch.empty(outputs, others).uniform_(-bound, bound))
        self.register_buffer("offsets", torch.arange(latents.variables) * latents.classes, persistent=False)

    def forward(self, latent: Tensor, other: Tensor) -> Tensor:
        """The latent may be a code or a row."""
        rest = nn.functional.linear(other, self.weight)
        if latent.is_floating_point():
            return latent @ self.table + rest
        if not latent.is_cpu or self.table.numel() <= _LARGEST_MULTIPLIED:  # a GPU multiplies faster than it gathers
            return self.latents.one_hot(latent) @ self.table + rest
        rows = (latent + self.offsets).flatten(0, -2)
        return nn.functional.embedding_bag(rows, self.table, mode="sum").view(rest.shape) + rest


def blocks(inputs: int, sizes: Sequence[int], *, bias: bool = False) -> nn.Sequential:
    """Linear layers, each with a layer norm and a ReLU."""
    stack = nn.Sequential()
    for size in sizes:
        stack.extend(nn.Sequential(nn.Linear(inputs, size, bias=bias), nn.LayerNorm(size), nn.ReLU(inplace=True)))
        inputs = size
    return stack


def zeroed_linear(inputs: int, outputs: int) -> nn.Linear:
    """Two-hot predictions then start at 0, not at some huge number."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class StateMLP(nn.Module):
    """Hidden layers over a state: a latent, and the transformer's summary of the steps before it."""

    def __init__(self, config: STORMConfig, entry: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        first, *others = config.hidden_sizes
        self.entry = entry(config.width, first)
        self.rest = nn.Sequential(nn.LayerNorm(first), nn.ReLU(inplace=True), *blocks(first, others))

    def forward(self, latent: Tensor, summary: Tensor) -> Tensor:
        """The last hidden layer."""
        return self.rest(self.entry(latent, summary))

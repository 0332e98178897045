"""Recurrent cells that run over sequences in which episodes may begin anywhere."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn


class Cell(nn.Module, ABC):
    """Its whole state is one row. The gates are in the order of PyTorch's own cells."""

    gates: int
    state_size: int

    def __init__(self, inputs: int, size: int, span: int) -> None:
        """Its units start with memories of every length, from under a step to `span` steps.

        After Tallec and Ollivier (2018), arXiv:1804.11188. The short ones are what a velocity is read from.
        """
        super().__init__()
        self.size = size
        self.from_input = nn.Linear(inputs, self.gates * size)
        self.from_hidden = nn.Linear(size, self.gates * size, bias=False)
        with torch.no_grad():
            for block in self.from_input.weight.split(size):
                nn.init.orthogonal_(block, math.sqrt(max(size / inputs, 1)))  # a few inputs must still move every unit
            for block in self.from_hidden.weight.split(size):
                nn.init.orthogonal_(block)
            self.from_input.bias.zero_()
            self.from_input.bias[size : 2 * size] = math.log(span) * torch.linspace(-1, 1, size)

    @abstractmethod
    def step(self, projected: Tensor, parts: list[Tensor]) -> list[Tensor]:
        """The parts of the next state, of which the first is the output. `projected` comes from `from_input`."""

    def advance(self, features: Tensor, state: Tensor) -> Tensor:
        """The state after one step."""
        return torch.cat(self.step(self.from_input(features), list(state.split(self.size, 1))), 1)

    def output(self, state: Tensor) -> Tensor:
        """What the step that led to this state gave."""
        return state[:, : self.size]

    def forward(self, features: Tensor, state: Tensor, has_begun: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's output, and the last state. Rows are [steps × sequences], and `state` enters each sequence.

        The state is cleared where `has_begun` is false, at an episode's first observation.
        """
        projected = self.from_input(features).unflatten(0, (-1, len(state)))
        kept = has_begun.view(-1, len(state), 1).to(state.dtype)
        parts = list(state.split(self.size, 1))
        outputs = []
        for inputs, keep in zip(projected.unbind(), kept.unbind(), strict=True):
            parts = self.step(inputs, [part * keep for part in parts])
            outputs.append(parts[0])
        return torch.cat(outputs), torch.cat(parts, 1)


class GRU(Cell):
    """Cho et al. (2014), arXiv:1406.1078, with the reset gate after the hidden product."""

    gates = 3

    def __init__(self, inputs: int, size: int, span: int) -> None:
        super().__init__(inputs, size, span)
        self.state_size = size

    def step(self, projected: Tensor, parts: list[Tensor]) -> list[Tensor]:
        """The state has one part."""
        (hidden,) = parts
        widths = [2 * self.size, self.size]
        input_gates, input_candidate = projected.split(widths, 1)
        hidden_gates, hidden_candidate = self.from_hidden(hidden).split(widths, 1)
        reset, update = (input_gates + hidden_gates).sigmoid().chunk(2, 1)
        candidate = (input_candidate + reset * hidden_candidate).tanh()
        return [candidate + update * (hidden - candidate)]


class LSTM(Cell):
    """Hochreiter and Schmidhuber (1997), with a forget gate. The state is the output, then the cell."""

    gates = 4

    def __init__(self, inputs: int, size: int, span: int) -> None:
        super().__init__(inputs, size, span)
        self.state_size = 2 * size
        with torch.no_grad():  # a unit writes as much as it forgets
            self.from_input.bias[:size] = -self.from_input.bias[size : 2 * size]

    def step(self, projected: Tensor, parts: list[Tensor]) -> list[Tensor]:
        """The state has two parts."""
        hidden, cell = parts
        write, forget, candidate, show = torch.addmm(projected, hidden, self.from_hidden.weight.T).chunk(4, 1)
        cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        return [show.sigmoid() * cell.tanh(), cell]


CELLS: dict[str, type[Cell]] = {"gru": GRU, "lstm": LSTM}

"""A linear layer with several sets of weights, of which each row uses only the one that it chose."""

from typing import Any

import torch
from torch import Tensor

from reverie.core.operations import operation


def _groups(choices: Tensor, options: int) -> list[tuple[int, int, Tensor]]:
    """Each head and option, with the rows that chose it."""
    heads = range(choices.shape[1])
    return [(head, option, (choices[:, head] == option).nonzero()[:, 0]) for head in heads for option in range(options)]


@operation()
def chosen_products(start: Tensor, inputs: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
    """`chosen_linear`'s result."""
    results = start.clone(memory_format=torch.contiguous_format)
    for head, option, rows in _groups(choices, weights.shape[1]):
        results[rows, head] += inputs[rows] @ weights[head, option].T
    return results


@operation()
def chosen_gradients(gradient: Tensor, inputs: Tensor, weights: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
    """Those of `chosen_linear`'s inputs and weights."""
    of_inputs = inputs.new_zeros(inputs.shape)
    of_weights = weights.new_empty(weights.shape)
    for head, option, rows in _groups(choices, weights.shape[1]):
        own = gradient[rows, head]
        of_inputs.index_add_(0, rows, own @ weights[head, option])
        torch.mm(own.T, inputs[rows], out=of_weights[head, option])
    return of_inputs, of_weights


class _ChosenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, start: Tensor, inputs: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        context.save_for_backward(inputs, weights, choices)
        return chosen_products(start, inputs, weights, choices)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *chosen_gradients(gradient, *context.saved_tensors), None


def chosen_linear(
    start: Tensor,  # [rows, heads, outputs]
    inputs: Tensor,  # [rows, width]
    weights: Tensor,  # [heads, options, outputs, width]
    choices: Tensor,  # [rows, heads], long
) -> Tensor:  # [rows, heads, outputs]
    """start[n, h] + weights[h, choices[n, h]] @ inputs[n], with one product for each option's rows.

    The groups' sizes depend on the data, so a CUDA graph cannot record it.
    """
    return _ChosenLinear.apply(start, inputs, weights, choices)

"""A step of gradient descent, with any `torch.optim` optimiser: `backward`, the ranks' average, clipping and `step`."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reverie.compiler.tracing.gradients import nodes_behind
from reverie.core.errors import InputError
from reverie.distributed.ranks import ALONE, Ranks

Optimisers = Optimizer | Sequence[Optimizer]


def listed(held: Any, name: str = "optimiser") -> Sequence[Optimizer]:
    """One optimiser or several, as a list."""
    optimisers = held if isinstance(held, list | tuple) else [held]
    if not (optimisers and all(isinstance(each, Optimizer) for each in optimisers)):
        raise InputError(f"{name} must be a torch.optim optimiser or a list of them, not {held!r:.40}.")
    return optimisers


def parameters_in(optimisers: Iterable[Optimizer]) -> list[Tensor]:
    """Those of all their groups."""
    return [each for optimiser in optimisers for group in optimiser.param_groups for each in group["params"]]


class Descent:
    """Call it for a whole step, or use its three parts. A step's `factor` multiplies each group's learning rate."""

    def __init__(self, optimisers: Optimisers, ranks: Ranks = ALONE, others: Sequence[Optimizer] = ()) -> None:
        """The gradients of the `others` are averaged over the ranks too. The rest is left to their owner."""
        self.optimisers = listed(optimisers)
        self.ranks = ranks
        self.others = others

    def __call__(
        self, loss: Tensor, factor: Tensor | float = 1.0, max_norm: float = 0, without: Collection[Tensor] = ()
    ) -> Tensor:
        """One step, for all parameters but those `without`. Returns the gradient's norm before clipping."""
        trained = self.backward(loss, without)
        norm = self.clip(trained, max_norm)
        self.step(trained, factor)
        return norm

    def backward(self, loss: Tensor, without: Collection[Tensor] = ()) -> list[Tensor]:
        """Fills `.grad` afresh, and averages it over the ranks. Returns the parameters that the loss depends on."""
        spared = set(without)
        own = [parameter for parameter in parameters_in(self.optimisers) if parameter not in spared]
        for parameter in own:
            parameter.grad = None
        if not loss.requires_grad:
            return []
        if not spared:
            loss.backward()
        elif inputs := [node.variable for node in nodes_behind([loss]) if _is_leaf_outside(node, spared)]:
            loss.backward(inputs=inputs)
        filled = dict.fromkeys([*own, *parameters_in(self.others if self.ranks.size > 1 else ())])
        self.ranks.average(*[each.grad for each in filled if each.grad is not None])
        return [parameter for parameter in own if parameter.grad is not None]

    def clip(self, parameters: Sequence[Tensor], max_norm: float) -> Tensor:
        """Scales their gradients to a joint norm of at most `max_norm`, unless that is 0. Returns the norm before."""
        if not parameters:
            return torch.zeros((), device=parameters_in(self.optimisers)[0].device)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])  # type: ignore[misc]
        if max_norm:
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def step(self, parameters: Sequence[Tensor], factor: Tensor | float = 1.0) -> None:
        """The optimiser's step, for these parameters alone."""
        number, wanted = factor.item() if isinstance(factor, Tensor) else factor, set(parameters)
        for optimiser in self.optimisers if parameters else ():
            with _only(optimiser, wanted), _rates_times(optimiser, number):
                optimiser.step()


def _is_leaf_outside(node: Any, spared: set[Tensor]) -> bool:
    return hasattr(node, "variable") and node.variable not in spared


@contextlib.contextmanager
def _only(optimiser: Optimizer, wanted: set[Tensor]) -> Iterator[None]:
    """Within the block, its groups hold only the wanted parameters. The others keep their gradients."""
    whole = [group["params"] for group in optimiser.param_groups]
    for group, held in zip(optimiser.param_groups, whole, strict=True):
        group["params"] = [each for each in held if each in wanted]
    try:
        yield
    finally:
        for group, held in zip(optimiser.param_groups, whole, strict=True):
            group["params"] = held


@contextlib.contextmanager
def _rates_times(optimiser: Optimizer, factor: float) -> Iterator[None]:
    """Only within the block, so that each group's own rate stays the user's, or their scheduler's."""
    rates = [group["lr"] for group in optimiser.param_groups]
    for group, rate in zip(optimiser.param_groups, rates, strict=True):
        group["lr"] = rate * factor
    try:
        yield
    finally:
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate

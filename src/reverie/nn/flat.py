"""Parameters, gradients and Adam's moments as flat arrays that PyTorch and the kernels share."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from reverie.backends.ranks import ALONE, Ranks
from reverie.core.limits import require_memory
from reverie.core.state import Stateful

BETAS = (0.9, 0.999)


def flatten(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Moves the parameters, in order, into one array, and leaves them as views of it."""
    flat, offset = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters)), 0
    for parameter in parameters:
        # The strides are kept, and with them channels-last weights.
        parameter.data = flat.as_strided(parameter.shape, parameter.stride(), offset).copy_(parameter.data)
        offset += parameter.numel()
    return flat


class FlatAdam(Stateful):
    """Adam over groups of parameters, each with its own learning rate and step count.

    The parameters become views of `weights` and their gradients views of `gradients`.
    """

    transient = ("weights", "gradients", "bounds", "eps", "ranks")  # the policy saves the weights

    def __init__(self, groups: Sequence[Iterable[nn.Parameter]], *, eps: float, ranks: Ranks = ALONE) -> None:
        members = [list(group) for group in groups]
        parameters = list(itertools.chain(*members))
        self.bounds = [0, *itertools.accumulate(sum(p.numel() for p in group) for group in members)]
        require_memory("The network and its optimiser", 16 * self.bounds[-1], "Use smaller hidden_sizes.")
        self.weights = flatten(parameters)
        self.gradients, self.first_moments, self.second_moments = (torch.zeros_like(self.weights) for _ in range(3))
        self.steps = self.weights.new_zeros(len(members))
        self.eps, self.ranks = eps, ranks
        for parameter in parameters:
            parameter.grad = self.gradients.as_strided(parameter.shape, parameter.stride(), self.offset(parameter))

    @staticmethod
    def offset(parameter: Tensor) -> int:
        return int(parameter.storage_offset())

    def clip(self, max_norm: float) -> Tensor:
        """Averages the ranks' gradients, then scales them down to `max_norm` (0: never). Returns the average's norm."""
        self.ranks.average(self.gradients)
        norm = torch.dot(self.gradients, self.gradients).sqrt()
        if max_norm:
            self.gradients *= (max_norm / (norm + 1e-6)).clamp(max=1)
        return norm

    def reset(self) -> None:
        for history in (self.first_moments, self.second_moments, self.steps):
            history.zero_()

    def descend(self, loss: Tensor, max_norm: float, learning_rate: float | Tensor) -> Tensor:
        """One whole update of every group. Returns the gradient's norm."""
        self.gradients.zero_()
        loss.backward()
        norm = self.clip(max_norm)
        self.step([learning_rate] * len(self.steps))
        return norm

    def step(self, learning_rates: Sequence[float | Tensor | None]) -> None:
        """One step for each group whose learning rate is not None."""
        for group, learning_rate in enumerate(learning_rates):
            span = slice(self.bounds[group], self.bounds[group + 1])
            if learning_rate is not None and span.stop > span.start:
                adam(
                    [self.weights[span]],
                    [self.gradients[span]],
                    [self.first_moments[span]],
                    [self.second_moments[span]],
                    [],
                    [self.steps[group]],
                    fused=True,
                    capturable=self.weights.is_cuda,
                    amsgrad=False,
                    beta1=BETAS[0],
                    beta2=BETAS[1],
                    lr=learning_rate,
                    weight_decay=0.0,
                    eps=self.eps,
                    maximize=False,
                )

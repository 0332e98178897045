"""The optimiser that the stock agents start with, and the step by which a target network follows its source."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from reverie.core.limits import require_memory


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, fused, and without the import of `torch._dynamo` that would add seconds to each start."""

    def __init__(self, parameters: Iterable[Any], lr: float, *, eps: float = 1e-8, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, lr, eps=eps, weight_decay=weight_decay, fused=True)
        trained = [each for group in self.param_groups for each in group["params"] if each.requires_grad]
        nbytes = 4 * sum(parameter.nbytes for parameter in trained)
        require_memory("The network and its optimiser", nbytes, "Use smaller hidden_sizes.")
        for parameter in trained:  # made now, so that the first update needs no trace of its own
            moments = {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
            self.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    # PyTorch's own methods, without the wrappers that keep its compiler out of them.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)
    _plain_step = inspect.unwrap(torch.optim.Adam.step)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """One step for each parameter that has a gradient."""
        return self._plain_step(closure)


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Moves a target network's weights that share of the way to its source's, and copies its running statistics."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), tau)
    if buffers := list(target.buffers()):
        torch._foreach_copy_(buffers, list(source.buffers()))

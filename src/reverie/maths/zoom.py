"""CQN's code for actions in [-1, 1]: each level picks one of `bins` parts of the interval before it.

So the bins of an action are the digits of its finest cell's number, in base `bins`.
"""

import torch
from torch import Tensor


def encode(actions: Tensor, levels: int, bins: int) -> Tensor:
    """[batch, dimensions] to the bins, [levels, batch, dimensions]."""
    cells = ((actions.double() + 1) / 2 * bins**levels).floor().long().clamp(0, bins**levels - 1)
    return torch.stack([cells // bins ** (levels - 1 - level) % bins for level in range(levels)])


def zoom_in(centres: Tensor, chosen: Tensor, level: int, bins: int) -> Tensor:
    """The centres of the parts that `chosen` picks at `level`, from the centres of the intervals before it."""
    return centres + (2 * chosen + 1 - bins) / bins ** (level + 1)


def centres_along(code: Tensor, bins: int) -> Tensor:
    """[levels + 1, batch, dimensions]: the centre before each level's choice, and last the decoded action."""
    centres = [torch.zeros(code.shape[1:], device=code.device)]
    for level, chosen in enumerate(code):
        centres.append(zoom_in(centres[-1], chosen, level, bins))
    return torch.stack(centres)


def snap(actions: Tensor, levels: int, bins: int) -> Tensor:
    """The centre of each action's finest cell."""
    return centres_along(encode(actions, levels, bins), bins)[-1]

"""Teaches CQN's cameras to see what matters, long before its values could: after MR.Q (arXiv:2501.16142)."""

import torch
from torch import Tensor, nn

from reverie.agents.cqn.config import CQNConfig

_ACTION_GAIN = 8  # a few numbers stand beside all the features
_LEAST_SHARE = 1e-3


class Predictor(nn.Module):
    """From the features and the action, to the returns of the next `n_steps` and the cameras' features after them."""

    def __init__(self, config: CQNConfig, feature_sizes: list[int], dimensions: int) -> None:
        super().__init__()
        width = config.hidden_sizes[0]
        self.layers = nn.Sequential(
            nn.Linear(sum(feature_sizes) + dimensions, width),
            nn.LayerNorm(width),
            nn.SiLU(),
            nn.Linear(width, 1 + feature_sizes[-1]),
        )
        self.share_of_value = max(1 - config.gamma**config.n_steps, _LEAST_SHARE)

    def loss(self, features: list[Tensor], action: Tensor, returns: Tensor, seen: Tensor, support: Tensor) -> Tensor:
        """The mean squared error of the features `seen` next, plus twice the Huber loss of the returns.

        Those are in units of what so many steps would pay, if a value were half the support's width.
        """
        predicted = self.layers(torch.cat([*features, _ACTION_GAIN * action], 1))
        unit = self.share_of_value * (support[-1] - support[0]) / 2
        paid = nn.functional.huber_loss(predicted[:, 0], returns / unit)
        return (predicted[:, 1:] - seen).square().mean() + 2 * paid

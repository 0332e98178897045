"""Batch normalisation (Ioffe and Szegedy, 2015, arXiv:1502.03167) whose caller chooses the statistics."""

import enum

import torch
from torch import Tensor, nn

MOMENTUM = 0.01
EPS = 1e-3


class Statistics(enum.Enum):
    """Which mean and variance a pass uses."""

    RUNNING = enum.auto()  # no row depends on another
    BATCH = enum.auto()
    TRACKED = enum.auto()  # the batch's, which also move the running ones


class BatchNorm(nn.Module):
    """For [batch, features]. One update needs several kinds of pass, so `train()` and `eval()` play no part."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))

    def forward(self, rows: Tensor, statistics: Statistics = Statistics.RUNNING) -> Tensor:
        """weight (x - mean) / √(variance + ε) + bias."""
        if statistics is Statistics.RUNNING:
            gain = self.weight * (self.running_var + EPS).rsqrt()
            return torch.addcmul(self.bias - self.running_mean * gain, rows, gain)
        mean = rows.mean(0)
        centred = rows - mean
        variance = (centred * centred).mean(0)
        if statistics is Statistics.TRACKED:
            with torch.no_grad():
                self.running_mean.lerp_(mean, MOMENTUM)
                self.running_var.lerp_(variance, MOMENTUM)
        return torch.addcmul(self.bias, centred, self.weight * (variance + EPS).rsqrt())


def running_statistics(module: nn.Module) -> list[Tensor]:
    """Those of every batch norm within."""
    norms = [each for each in module.modules() if isinstance(each, BatchNorm)]
    return [tensor for norm in norms for tensor in (norm.running_mean, norm.running_var)]

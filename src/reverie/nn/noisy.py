"""Linear layers with factorised Gaussian noise on their weights (Fortunato et al., 2018, arXiv:1706.10295)."""

import math

import torch
from torch import Tensor, nn

# Mixing the noise into the weights halves the products, at the cost of a pass over the weights.
_ROWS_WORTH_MIXING = 16


def noise_factors(normal: Tensor) -> Tensor:
    """f(e) = sgn(e) √|e| for normal e."""
    return normal.sign() * normal.abs().sqrt()


class NoisyLinear(nn.Linear):
    """W = μ + σ ⊙ f(e_out) f(e_in)ᵀ. With `sigma` None it has no σ, and is a plain linear layer.

    One row of noise serves a whole network: this layer reads f(e_in), then f(e_out), from `noise_start`.
    """

    def __init__(self, inputs: int, outputs: int, sigma: float | None) -> None:
        super().__init__(inputs, outputs)  # PyTorch's default is the paper's μ ~ U(±1/√inputs)
        self.is_noisy = sigma is not None
        self.noise_start = 0
        if sigma is not None:
            self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / math.sqrt(inputs)))
            self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / math.sqrt(inputs)))

    def forward(self, input: Tensor, noise: Tensor | None = None) -> Tensor:
        """Without `noise`, it uses the mean weights."""
        if noise is None or not self.is_noisy:
            return super().forward(input)
        middle = self.noise_start + self.in_features
        into = noise[self.noise_start : middle]
        out_of = noise[middle : middle + self.out_features]
        if len(input) < _ROWS_WORTH_MIXING:
            spread = nn.functional.linear(input * into, self.weight_sigma, self.bias_sigma)
            return torch.addcmul(super().forward(input), spread, out_of)
        weight = torch.addcmul(self.weight, self.weight_sigma, torch.outer(out_of, into))
        return nn.functional.linear(input, weight, torch.addcmul(self.bias, self.bias_sigma, out_of))


def share_out_noise(network: nn.Module) -> int:
    """Gives each noisy layer its place in the row of noise, and returns the row's length."""
    length = 0
    for layer in network.modules():
        if isinstance(layer, NoisyLinear) and layer.is_noisy:
            layer.noise_start = length
            length += layer.in_features + layer.out_features
    return length

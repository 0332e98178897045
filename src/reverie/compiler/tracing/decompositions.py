"""Operations as simpler ones, for a back end that lacks them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)  # ATen's reductions


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _spread(gradient: Tensor, slopes: Tensor, reduction: int) -> Tensor:
    return slopes * (gradient / slopes.numel() if reduction == _MEAN else gradient)


def _huber(values: Tensor, targets: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    error = values - targets
    capped = error.clamp(-delta, delta)
    return _reduced(capped * (error - 0.5 * capped), reduction)


def _softplus(values: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(values * beta > threshold, values, (values * beta).exp().log1p() / beta)


def _softplus_backward(gradient: Tensor, values: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(values * beta > threshold, gradient, gradient * (values * beta).sigmoid())


def _binary_cross_entropy(
    logits: Tensor, targets: Tensor, weight: Any = None, positive_weight: Any = None, reduction: int = _MEAN
) -> Any:
    if weight is not None or positive_weight is not None:
        theirs = decomposition_table[aten.binary_cross_entropy_with_logits.default]
        return theirs(logits, targets, weight, positive_weight, reduction)
    return _reduced(logits.relu() - logits * targets + (-logits.abs()).exp().log1p(), reduction)


def _norm(values: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if order != 2 or dtype is not None:
        return decomposition_table[aten.linalg_vector_norm.default](values, order, dim, keepdim, dtype=dtype)
    return (values * values).sum(dim, keepdim).sqrt()


def _smooth_l1(values: Tensor, targets: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    return _huber(values, targets, reduction, beta) / beta if beta else _reduced((values - targets).abs(), reduction)


def _smooth_l1_backward(gradient: Tensor, values: Tensor, targets: Tensor, reduction: int, beta: float) -> Tensor:
    error = values - targets
    return _spread(gradient, (error / beta).clamp(-1, 1) if beta else error.sign(), reduction)


def _elu_backward(g: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor) -> Tensor:
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return torch.where(x > 0, g * scale, g * input_scale * slope)


def _hardswish_backward(gradient: Tensor, values: Tensor) -> Tensor:
    return torch.where(values <= -3, 0, torch.where(values >= 3, gradient, gradient * (values / 3 + 0.5)))


# PyTorch's own versions of these import SymPy, which takes two seconds, or treat NaN otherwise than its kernels do.
_OWN: dict[Any, Callable[..., Any]] = {
    aten.huber_loss.default: _huber,
    aten.huber_loss_backward.default: lambda g, a, b, reduction, d: _spread(g, (a - b).clamp(-d, d), reduction),
    aten.smooth_l1_loss.default: _smooth_l1,
    aten.smooth_l1_loss_backward.default: _smooth_l1_backward,
    aten.elu_backward.default: _elu_backward,
    aten.hardswish_backward.default: _hardswish_backward,
    aten.hardtanh_backward.default: lambda g, x, low, high: torch.where((x > low) & (x < high), g, 0),
    aten.mse_loss.default: lambda a, b, reduction=_MEAN: _reduced((a - b).square(), reduction),
    aten.mse_loss_backward.default: lambda g, a, b, reduction: _spread(2 * g, a - b, reduction),
    aten.softplus.default: _softplus,
    aten.softplus_backward.default: _softplus_backward,
    aten.binary_cross_entropy_with_logits.default: _binary_cross_entropy,
    aten.linalg_vector_norm.default: _norm,
    aten.leaky_relu.default: lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    aten.leaky_relu_backward.default: lambda g, x, slope, _: torch.where(x > 0, g, g * slope),
}


def decomposition_of(operation: Any) -> Callable[..., Any] | None:
    """A function with the operation's own arguments and results, if one is known."""
    return _OWN.get(operation) or decomposition_table.get(operation)

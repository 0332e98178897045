"""`torch.optim.Adam` and `AdamW`, lowered to one operation, for which the tape has a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reverie.compiler.tracing.numbers import Number
from reverie.core.operations import operation

_NOT_LOWERED = ("amsgrad", "maximize", "differentiable", "has_complex")


@operation(writes=(0, 2, 3, 4))
def adam_step(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    firsts: Sequence[Tensor],
    seconds: Sequence[Tensor],
    steps: Sequence[Tensor],
    settings: Sequence[float | Tensor],
) -> None:
    """One step of AdamW. `settings` are the learning rate, β1, β2, epsilon and the weight decay."""
    rate, beta1, beta2, eps, decay = map(float, settings)
    torch._foreach_add_(list(steps), 1)
    lists: tuple[list[Tensor], ...] = (list(weights), list(gradients), list(firsts), list(seconds), [], list(steps))
    options = {"beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": eps, "amsgrad": False, "maximize": False}
    torch._fused_adamw_(*lists, lr=rate, **options)  # type: ignore[call-overload]


def _strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _as_setting(value: Any) -> float | Tensor:
    if type(value) is Number:
        return value.numbers.slot(value, torch.float64, torch.device("cpu"))
    return value.detach().reshape(()).double() if isinstance(value, Tensor) else float(value)


def lowered(adam: Callable[..., None]) -> Callable[..., None]:
    """Stands in for `torch.optim.adam.adam`, which it calls for whatever the operation does not cover."""

    def step(*lists: list[Tensor], **options: Any) -> None:
        weights, gradients, firsts, seconds, _, steps = lists
        tensors = (*weights, *gradients, *firsts, *seconds, *steps)
        is_plain = all(each.is_cpu and each.dtype == torch.float32 for each in tensors)
        is_alike = all(_strides(a) == _strides(b) for each in lists[1:4] for a, b in zip(weights, each, strict=True))
        is_scaled = options.get("grad_scale") is not None or options.get("found_inf") is not None
        if not (weights and is_plain and is_alike) or is_scaled or any(map(options.get, _NOT_LOWERED)):
            return adam(*lists, **options)
        decay = options["weight_decay"]
        if not options.get("decoupled_weight_decay") and decay != 0:
            gradients = [gradient + decay * weight for gradient, weight in zip(gradients, weights, strict=True)]
            decay = 0.0
        settings = (options["lr"], options["beta1"], options["beta2"], options["eps"], decay)
        return adam_step(weights, gradients, firsts, seconds, steps, [*map(_as_setting, settings)])

    return step

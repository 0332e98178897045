"""Runs an agent's methods on the run's back end, and logs what they note."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.components.batch import Batch, LossBatch, Minibatches
from reverie.agents.components.component import Component
from reverie.agents.components.metrics import MetricMeans
from reverie.compiler.array_function import ArrayFunction
from reverie.compiler.inputs import Outputs
from reverie.core.errors import InputError, diverged
from reverie.nn.encoders import Tensors

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

SUM = "the sum"  # of every loss and gradient norm; with a space, so that no metric has this name
_MOST_METHODS = 32
Method = Callable[..., Tensors | None]


class Traces(Component):
    """A function for each method. The scalars of an update's minibatches are logged as their means, when it ends."""

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        self._functions: dict[Hashable, ArrayFunction] = {}
        self._minibatches = MetricMeans()

    def run(
        self, method: Method, batch: Batch | Minibatches, switches: tuple[Hashable, ...], *, eager: bool
    ) -> Outputs:
        """As `Algorithm.traced`."""
        if isinstance(batch, Minibatches):
            return self._run_each(method, batch, switches, eager=eager)
        function = self._functions.get(method) or self._add(method, method, dict, eager=eager)
        results = function({"rate_factor": np.float32(self.agent.rate_factor()), **batch.columns}, *switches)
        _require_finite(results.pop(SUM, 0))
        self.agent.metrics.add({name: each for name, each in results.items() if not each.ndim})
        return results

    def function_of(self, method: Method) -> ArrayFunction | None:
        """That which runs it on a `Batch`, if it has been called."""
        return self._functions.get(method)

    def _run_each(self, method: Method, batch: Minibatches, switches: tuple[Hashable, ...], *, eager: bool) -> Outputs:
        key = (method, batch.gather)
        function = self._functions.get(key) or self._add(key, method, batch.gather, eager=eager)
        factors = np.full(len(batch), self.agent.rate_factor(), np.float32)
        stretches = function.repeat({"rate_factor": factors, **batch.columns}, *switches)
        names = dict.fromkeys(name for stretch in stretches for name in stretch)
        results = {name: np.concatenate([each[name] for each in stretches if name in each]) for name in names}
        _require_finite(np.sum(results.pop(SUM, 0), dtype=float))
        for name, values in results.items():
            if values.ndim == 1:
                self._minibatches.add_many(name, values)
        return results

    def after_update(self) -> None:
        """Logs the means over its minibatches."""
        if self._minibatches.totals:
            self.agent.metrics.add(self._minibatches.take())

    def _add(
        self, key: Hashable, method: Method, gather: Callable[[Tensors], Tensors], *, eager: bool
    ) -> ArrayFunction:
        if len(self._functions) == _MOST_METHODS:
            raise InputError(
                "traced is given a new function at each call. Give it a method, such as self.gradient_step."
            )
        name = getattr(method, "__name__", "the function")
        label = "The update" if name == "gradient_step" else f"{name}()"
        labels = [function.label for function in self._functions.values()]
        label += f" {len(labels) + 1}" * (label in labels)
        call = functools.partial(_call, method, gather, self.agent.setup.device)
        self._functions[key] = function = self.agent.setup.function(call, label, eager=eager)
        return function

    def require_finite(self, number: Tensor, batch: Batch | LossBatch) -> None:
        """As `Algorithm.require_finite`. A batch that no trace holds is checked and logged at once."""
        batch.metrics[SUM] = batch.metrics.get(SUM, 0) + number.detach()
        if not batch.is_traced:
            _require_finite(batch.metrics.pop(SUM))
            self.agent.metrics.add({name: each.detach() for name, each in batch.metrics.items()})
            batch.metrics.clear()


def _call(
    method: Method, gather: Callable[[Tensors], Tensors], device: torch.device, inputs: Tensors, *switches: Any
) -> Tensors:
    batch = Batch(gather(inputs), device, is_traced=True)
    results = method(batch, *switches)
    if not isinstance(results, dict | None):
        raise InputError(f"A traced method must return a dict of tensors or nothing, not {results!r:.40}.")
    metrics = {name: _scalar(f"The metric '{name}'", each, device) for name, each in batch.metrics.items()}
    return metrics | (results or {})


def _require_finite(total: Any) -> None:
    if not math.isfinite(total):
        raise diverged("the loss or its gradient")


def sum_of_terms(
    terms: Mapping[str, Tensor], batch: Batch | LossBatch, logged: Collection[str], device: torch.device
) -> Tensor:
    """Each term that is not `logged` already goes into the batch's metrics as `loss_NAME`."""
    if not (isinstance(terms, Mapping) and terms):
        raise InputError(f"A loss must return a dict of named terms, as in {{'mine': tensor}}, not {terms!r:.40}.")
    scalars = {name: _scalar(f"The loss term '{name}'", term, device) for name, term in terms.items()}
    first, *others = scalars.values()
    loss = sum(others, first)
    metrics = batch.metrics
    metrics |= {f"loss_{name}": term for name, term in scalars.items() if name not in logged}
    metrics[SUM] = metrics[SUM] + loss.detach() if SUM in metrics else loss.detach()
    return loss


def _scalar(what: str, value: Any, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.ones((), device=device) * value
    if value.numel() != 1:
        raise InputError(f"{what} must be one number, but has shape {tuple(value.shape)}. Take its mean.")
    return value.reshape(()) if value.ndim else value

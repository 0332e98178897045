"""The rules by name. A rule takes the table, the operation's results, and then the operation's own arguments."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from reverie.compiler.tape.table import DTYPES, LeftToPyTorch, NoKernel, Table
from reverie.compiler.tracing.trace import Node, views_in
from reverie.core.operations import Operation

Lowering = TypeVar("Lowering", bound=Callable[..., Any])


class _Rule(NamedTuple):
    lower: Callable[..., Any]
    when: Callable[..., bool]


_RULES: dict[str, _Rule] = {}
# Their results depend on their arguments alone, so those of the rehearsal serve.
_CONSTANT = {"arange", "eye", "linspace", "logspace", "tril_indices", "triu_indices"}
# They are large or rare, and PyTorch's own code for them is good.
_LEFT_TO_PYTORCH = {
    *("sort", "topk", "native_batch_norm", "native_group_norm", "replication_pad2d", "_embedding_bag"),
    *("_embedding_bag_forward_only", "avg_pool2d", "_adaptive_avg_pool2d", "max_pool2d_with_indices"),
    *("adaptive_max_pool2d", "binary_cross_entropy", "_assert_async"),
}


def _always(*_: Any, **__: Any) -> bool:
    return True


def in_float32(*arguments: Any, **_: Any) -> bool:
    """For `rule`'s `when`: every floating-point tensor is a float32."""
    floats = [each for each in arguments if isinstance(getattr(each, "dtype", None), torch.dtype)]
    return all(each.dtype == torch.float32 for each in floats if each.dtype.is_floating_point)


def rule(*names: str, when: Callable[..., bool] = _always) -> Callable[[Lowering], Lowering]:
    """Registers a rule for whole operations (`add`, which covers `add_` too) or single overloads (`max.dim`).

    Where `when` refuses the arguments, PyTorch's decomposition of the operation is traced instead.
    """

    def register(lower: Lowering) -> Lowering:
        _RULES.update(dict.fromkeys(names, _Rule(lower, when)))
        return lower

    return register


@functools.cache
def _names_of(operation: Any) -> tuple[str, str]:
    """With and without its overload."""
    if isinstance(operation, Operation):
        return operation.name, operation.name
    if operation.namespace != "aten" or any(argument.is_out for argument in operation._schema.arguments):
        return "", ""
    name, _, overload = operation.__name__.partition(".")
    name = name if name.endswith("__") else name.removesuffix("_")
    return f"{name}.{overload}", name


def _rule_for(operation: Any) -> _Rule | None:
    full, short = _names_of(operation)
    return _RULES.get(full) or _RULES.get(short)


def _is_left_to_pytorch(operation: Any) -> bool:
    return _names_of(operation)[1].removesuffix("_backward") in _LEFT_TO_PYTORCH


def can_run(operation: Any, arguments: Any, keywords: dict[str, Any]) -> bool:
    """Whether the operation is best kept as it is, rather than decomposed."""
    if any(isinstance(each, Tensor) and each.dtype == torch.bfloat16 for each in arguments):
        return True  # PyTorch runs it whole
    if found := _rule_for(operation):
        return found.when(*arguments, **keywords)
    is_empty = any(isinstance(each, Tensor) and not each.numel() for each in arguments)
    return is_empty or _is_left_to_pytorch(operation) or _names_of(operation)[1] in _CONSTANT


def lower(table: Table, node: Node) -> None:
    """Adds the node's instructions to the table, or raises `NoKernel`."""
    found, keywords = _rule_for(node.operation), dict(node.keywords)
    is_whole = isinstance(node.operation, Operation)
    if (found is None and (is_whole or node.must_run)) or _is_left_to_pytorch(node.operation):
        raise LeftToPyTorch
    if others := {view.dtype for view in views_in((node.arguments, node.keywords, node.results))} - DTYPES.keys():
        raise LeftToPyTorch if others == {torch.bfloat16} else NoKernel
    if _names_of(node.operation)[1] in _CONSTANT and not any(views_in(node.arguments)):
        table.copy(node.results, table.constant(np.asarray(node.expected[0]), node.results.dtype))
    elif found and found.when(*node.arguments, **keywords):
        found.lower(table, node.results, *node.arguments, **keywords)
    else:
        raise NoKernel

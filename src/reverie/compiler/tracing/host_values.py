"""Single numbers in tensors that Python can work out before a replay, such as an optimiser's count of steps."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from reverie.compiler.tracing.trace import Buffer, Node, View

Reader = Callable[[], Any]
_SCALARS: dict[torch.dtype, Any] = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}
_SCALARS[torch.bool] = np.bool_
_BINARY = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_BINARY |= {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_FILLED = {"zeros": 0, "ones": 1, "zero": 0}


class HostValues:
    """Follows the trace's one-element tensors on the CPU through simple arithmetic."""

    def __init__(self) -> None:
        self.readers: dict[Buffer, Reader | None] = {}  # None where only the replay will know

    def reader_of(self, operand: Any) -> Reader | None:
        """A function that gives, before a replay, the value that this view has at this point of it."""
        if type(operand) is not View:
            return lambda: operand
        buffer = operand.buffer
        if operand.size != 1 or buffer.device.type != "cpu" or operand.dtype not in _SCALARS:
            return None
        if buffer in self.readers or buffer.storage is None:
            return self.readers.get(buffer)
        return lambda: operand.tensor().item()

    def note(self, node: Node) -> None:
        """Call it for each operation, in order."""
        reader = None
        if len(node.writes) == 1 and node.writes[0].buffer.nbytes == node.writes[0].dtype.itemsize:
            reader = self._result_of(node)
        for view in node.writes:
            self.readers[view.buffer] = reader

    def _result_of(self, node: Node) -> Reader | None:
        name, cast = node.name.partition(".")[0].rstrip("_"), _SCALARS.get(node.writes[0].dtype)
        if cast is None:
            return None
        if name in _FILLED:
            return lambda: _FILLED[name]
        if name in ("clone", "_to_copy", "copy", "fill"):
            source = self.reader_of(node.arguments[name in ("copy", "fill")])
            return source and (lambda: cast(source()).item())
        if name not in _BINARY or len(node.arguments) != 2 or node.keywords:
            return None
        first, second = map(self.reader_of, node.arguments)
        if first is None or second is None:
            return None
        common = cast
        if cast is np.bool_:  # a comparison is made in its tensor's dtype
            common = _SCALARS[node.arguments[0].dtype] if node.arguments[0].dtype.is_floating_point else lambda x: x
        function = _BINARY[name]
        return lambda: cast(function(common(first()), common(second()))).item()

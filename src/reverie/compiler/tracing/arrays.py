"""NumPy arrays that differ from call to call. NumPy's own arithmetic cannot be traced, so they must become tensors."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.compiler.tracing.trace import Untraceable


class TakenForATensor(Untraceable):
    """The function used an array where only a tensor would do."""


class Array:
    """Stands in for an array whose values are in `tensor`. It can be reshaped, indexed, cast and converted."""

    __array_ufunc__ = None

    def __init__(self, tensor: Tensor, label: str) -> None:
        self.tensor = tensor
        self.label = label
        self.shape = tuple(tensor.shape)
        self.ndim = tensor.ndim
        self.size = tensor.numel()
        self.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that `isinstance` answers as for an array."""
        return np.ndarray

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Array":
        parts = index if type(index) is tuple else (index,)
        part = self.tensor[tuple(each.tensor if type(each) is Array else each for each in parts)]
        if not part.ndim:
            self._refuse()
        return Array(part, self.label)

    def reshape(self, *shape: Any) -> "Array":
        """As NumPy's."""
        return Array(self.tensor.reshape(*shape), self.label)

    def flatten(self) -> "Array":
        """As NumPy's."""
        return Array(self.tensor.flatten().clone(), self.label)

    def copy(self) -> "Array":
        """As NumPy's."""
        return Array(self.tensor.clone(), self.label)

    def astype(self, dtype: Any) -> "Array":
        """As NumPy's."""
        return Array(self.tensor.to(getattr(torch, np.dtype(dtype).name), copy=True), self.label)

    def taken_for_a_tensor(self) -> TakenForATensor:
        """The error for that."""
        return TakenForATensor(f"uses {self.label}, an array, as a tensor", "convert it with torch.as_tensor")

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Untraceable(f"computes with {self.label} in NumPy", "first convert it with torch.as_tensor")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """With this, PyTorch's functions accept it. In a rehearsal, `calls.py` gets there first."""
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        if hasattr(np.ndarray, name):
            self._refuse()
        if hasattr(Tensor, name) and not name.startswith("_"):
            raise self.taken_for_a_tensor()
        raise AttributeError(name)


def _refuse_operators() -> None:
    define = functools.partial(setattr, Array)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
        define(f"__{name}__", Array._refuse)
        define(f"__r{name}__", Array._refuse)
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "bool", "float", "int", "setitem"):
        define(f"__{name}__", Array._refuse)
    for name in ("array", "array_function", "repr", "iter"):
        define(f"__{name}__", Array._refuse)


_refuse_operators()

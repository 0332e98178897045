"""Python numbers that keep changing, such as an adaptive coefficient, as inputs of a trace rather than constants."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reverie.backends.places import Place, Probe

# With a tensor in a number's stead, these round just as they do with the number.
_TAKE_TENSORS = {"add", "sub", "mul", "div", "true_divide", "lt", "le", "gt", "ge", "eq", "ne"}


class Numbers:
    """What one trace made of such numbers."""

    def __init__(self, make_slot: Callable[[Any, torch.dtype], Tensor]) -> None:
        self.conditions: list[Probe] = []  # the trace is right only while these hold
        self.slots: list[tuple[Tensor, Callable[[], Any]]] = []  # to be filled before each replay
        self.make_slot = make_slot

    def stand_in(self, place: Place) -> "Varying":
        """What the function gets in place of the number."""
        self.conditions.append(Probe(lambda: type(place.get()), type(place.value), place.label))
        return Varying(self, place.value, place.get, place.label)


class Varying:
    """Acts as its number, and remembers how to work that out again.

    Arithmetic gives another of these. A tensor gets it as an input. Where Python needs a plain answer, as in an `if`,
    that answer becomes a condition of the trace.
    """

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to it

    def __init__(self, numbers: Numbers, value: Any, compute: Callable[[], Any], label: str) -> None:
        self.numbers = numbers
        self.value = value
        self.compute = compute
        self.label = label

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that `isinstance` answers as for the number."""
        return type(self.value)

    def derived(self, function: Callable[..., Any], *operands: Any) -> "Varying":
        """`function` of the operands, some of which vary."""
        value = function(*(each.value if isinstance(each, Varying) else each for each in operands))

        def compute() -> Any:
            return function(*[each.compute() if isinstance(each, Varying) else each for each in operands])

        return Varying(self.numbers, value, compute, self.label)

    def pinned(self) -> Any:
        """The plain value, which the trace then depends on."""
        self.numbers.conditions.append(Probe(self.compute, self.value, self.label))
        return self.value

    def beside(self, tensor: Tensor) -> Tensor:
        """As an input, in the dtype in which PyTorch would combine the number with `tensor`."""
        slot = self.numbers.make_slot(self.value, torch.result_type(tensor, self.value))
        self.numbers.slots.append((slot, self.compute))
        return slot

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if len(arguments) == 2 and tensors and not keywords and function.__name__.strip("_") in _TAKE_TENSORS:
            return function(*(each.beside(tensors[0]) if isinstance(each, Varying) else each for each in arguments))
        return function(*_pinned(arguments), **_pinned(keywords or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.pinned(), name)


def _pinned(nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _pinned(item) for key, item in nested.items()}
    if isinstance(nested, list | tuple):
        return type(nested)(map(_pinned, nested))
    return nested.pinned() if isinstance(nested, Varying) else nested


def _binary(function: Callable[..., Any], is_reflected: bool, is_comparison: bool) -> Callable[..., Any]:
    def method(self: Varying, other: Any) -> Any:
        if isinstance(other, Tensor):
            if function is operator.truediv and not is_reflected:  # as PyTorch divides a number by a tensor
                inverse = other.reciprocal()
                return inverse * self.beside(inverse)
            own = self.beside(other) if function.__name__.replace("truediv", "div") in _TAKE_TENSORS else self.pinned()
            return function(other, own) if is_reflected else function(own, other)
        result = self.derived(function, *((other, self) if is_reflected else (self, other)))
        return result.pinned() if is_comparison else result

    return method


def _unary(function: Callable[..., Any], must_be_plain: bool) -> Callable[..., Any]:
    def method(self: Varying, *arguments: Any) -> Any:
        result = self.derived(function, self, *arguments)
        return result.pinned() if must_be_plain else result

    return method


def _define_operators() -> None:
    define = functools.partial(setattr, Varying)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        define(f"__{name}__", _binary(getattr(operator, name), False, False))
        define(f"__r{name}__", _binary(getattr(operator, name), True, False))
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        define(f"__{name}__", _binary(getattr(operator, name), False, True))
    for function in (operator.neg, operator.pos, abs, round):
        define(f"__{function.__name__}__", _unary(function, False))
    for plain in (bool, int, float, hash, str, repr, format, operator.index):
        define(f"__{plain.__name__}__", _unary(plain, True))


_define_operators()

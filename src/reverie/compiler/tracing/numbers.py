"""Python numbers that differ from call to call, such as a learning rate or what `.item()` gives."""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.compiler.tracing.places import Probe
from reverie.compiler.tracing.trace import Untraceable

# How the trace itself works out a function of numbers that only it knows.
_ON_TENSORS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(operator, name): getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "neg")},
    **{getattr(math, name): getattr(torch, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
    **{abs: torch.abs, max: torch.maximum, min: torch.minimum, operator.pos: operator.pos},
}
_MAY_RAISE = (math.sqrt, math.exp, math.log, operator.pow)  # where a tensor would turn NaN or infinite


def is_number(value: Any) -> bool:
    """Whether it could become an input. A switch cannot, as `is True` would not see through its stand-in."""
    return type(value) in (int, float) or isinstance(value, np.integer | np.floating)


class Numbers:
    """What one trace made of such numbers."""

    def __init__(self, make_slot: Callable[[Any, torch.dtype, torch.device], Tensor]) -> None:
        self.conditions: list[Probe] = []  # the trace is right only while these hold
        self.slots: list[tuple[Tensor, Callable[[], Any]]] = []  # to be filled before each replay
        self.has_pinned = False
        self._make_slot = make_slot
        self._known: dict[Hashable, Any] = {}  # an optimiser works out the same numbers for each parameter

    def from_python(self, compute: Callable[[], Any], label: str) -> "Number":
        """One that `compute` gives before each replay."""
        number = Number(self, compute(), label, compute)
        self.require_type(number)
        return number

    def from_trace(self, tensor: Tensor, value: Any) -> "Number":
        """One that a replay only finds on its way. `tensor` holds it."""
        return Number(self, value, "a tensor's value", tensor=tensor)

    def require(self, number: "Number", fact: Callable[[Any], Any]) -> None:
        """The trace holds only while that fact about the number does."""
        if (compute := number.compute) and (id(number), fact) not in self._known:
            self.conditions.append(Probe(lambda: fact(compute()), fact(number.value), number.label))
            self._known[id(number), fact] = number

    def require_type(self, number: "Number") -> None:
        """An int that became a fraction would need other operations."""
        self.require(number, type)

    def slot(self, number: "Number", dtype: torch.dtype, device: torch.device) -> Tensor:
        """The number as a tensor of the trace."""
        if number.compute is None:
            return number.tensor.to(device, dtype)
        key = (id(number), dtype, device)
        if key not in self._known:
            self.require_type(number)
            self._known[key] = self._make_slot(number.value, dtype, device)
            self.slots.append((self._known[key], number.compute))
        slot: Tensor = self._known[key]
        return slot

    def derived(self, function: Callable[..., Any], *operands: Any) -> "Number":
        """`function` of the operands, some of which vary."""
        value = function(*map(plain_value, operands))
        varying = [each for each in operands if type(each) is Number]
        traced = next((each for each in varying if each.compute is None), None)
        if traced is None:
            key = (function, *[id(each) if type(each) is Number else repr(each) for each in operands])
            if key not in self._known:
                self._known[key] = Number(self, value, varying[0].label, _computing(function, operands)), operands
            number: Number = self._known[key][0]
            return number
        is_whole = all(type(plain_value(each)) is int for each in operands)  # whose power may be a fraction, or huge
        has_base = function is math.log and len(operands) > 1
        if function not in _ON_TENSORS or has_base or (function is operator.pow and is_whole):
            raise _needs_its_value()
        dtype, device = torch.int64 if type(value) is int else torch.float64, traced.tensor.device
        tensors = [
            self.slot(each, dtype, device) if type(each) is Number else torch.full((), each, dtype=dtype, device=device)
            for each in operands
        ]
        on_tensors = _ON_TENSORS[function]
        result = functools.reduce(on_tensors, tensors) if tensors[1:] else on_tensors(*tensors)
        if function in _MAY_RAISE or (function is operator.truediv and type(operands[1]) is Number):
            torch._is_all_true(result.isfinite() | ~functools.reduce(torch.add, tensors).isfinite())
        return self.from_trace(result, value)


def _computing(function: Callable[..., Any], operands: tuple[Any, ...]) -> Callable[[], Any]:
    getters: list[Any] = [each.compute if type(each) is Number else lambda each=each: each for each in operands]
    if len(getters) == 2:
        first, second = getters
        return lambda: function(first(), second())
    return lambda: function(*[get() for get in getters])


def _needs_its_value() -> Untraceable:
    return Untraceable(
        "reads a tensor's value in Python, for an if, a float() or the like",
        "use torch.where in place of an if, and return the tensor or its .item()",
    )


class Number:
    """Acts as its value, and remembers how to work that out again.

    Arithmetic gives another of these, and a tensor gets it as an input. Where Python needs a plain answer, as in an
    `if`, that answer becomes a condition of the trace.
    """

    def __init__(
        self, numbers: Numbers, value: Any, label: str, compute: Callable[[], Any] | None = None, tensor: Any = None
    ) -> None:
        self.numbers = numbers
        self.value = value
        self.label = label
        self.compute = compute
        self.tensor: Tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that `isinstance` answers as for the value."""
        self.numbers.require_type(self)
        return type(self.value)

    def pinned(self) -> Any:
        """The plain value, which the trace then depends on."""
        if self.compute is None:
            raise _needs_its_value()
        self.numbers.has_pinned = True
        self.numbers.require(self, _itself)
        return self.value

    def beside(self, tensor: Tensor) -> Tensor:
        """As a tensor that PyTorch combines with this one just as it would the number."""
        dtype = torch.result_type(tensor, self.value)
        if tensor.ndim and dtype.itemsize < 4:  # the arithmetic itself is wider
            dtype = torch.float32 if dtype.is_floating_point else torch.int64
        return self.numbers.slot(self, dtype, tensor.device)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """With this, PyTorch's functions accept it. In a rehearsal, `calls.py` gets there first."""
        return function(*replaced(plain_value, arguments), **replaced(plain_value, keywords or {}))

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or not all(is_number(plain_value(each)) for each in operands):
            return getattr(function, method)(*map(pinned, operands), **options)
        number = self.numbers.derived(function, *operands)
        return number if is_number(number.value) else number.pinned()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.pinned(), name)


def _itself(value: Any) -> Any:
    return type(value), value


def plain_value(value: Any) -> Any:
    """What a `Number` is worth now. Anything else is returned as it is."""
    return value.value if type(value) is Number else value


def pinned(value: Any) -> Any:
    """Likewise, and the trace depends on it."""
    return value.pinned() if type(value) is Number else value


def replaced(change: Callable[[Any], Any], nested: Any) -> Any:
    """A call's arguments, with `change` applied to each."""
    if type(nested) is dict:
        return {key: replaced(change, item) for key, item in nested.items()}
    if type(nested) in (list, tuple):
        return type(nested)([replaced(change, item) for item in nested])
    return change(nested)


def taking_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of `math`'s functions, or `min` or `max`, which gives a `Number` for one."""

    def call(*operands: Any, **options: Any) -> Any:
        varying = [each for each in operands if type(each) is Number]
        if options or not varying or not all(is_number(plain_value(each)) for each in operands):
            return function(*operands, **options)
        number = varying[0].numbers.derived(function, *operands)
        return number if is_number(number.value) else number.pinned()

    return call


MATHS = [builtins.min, builtins.max, *(each for each in vars(math).values() if isinstance(each, type(math.exp)))]


def _binary(name: str, *, is_reflected: bool = False, is_comparison: bool = False) -> Callable[..., Any]:
    function = getattr(operator, name)

    def method(self: Number, other: Any) -> Any:
        if isinstance(other, Tensor):
            if name == "truediv" and not is_reflected:  # as PyTorch divides a number by a tensor
                inverse = other.reciprocal()
                return inverse * self.beside(inverse)
            # A constant exponent is worked out in other ways, which round differently.
            own = self.pinned() if name == "pow" and is_reflected else self.beside(other)
            return function(other, own) if is_reflected else function(own, other)
        if not (is_number(plain_value(other)) or type(other) is bool):
            own = self.value if is_comparison and (other is None or type(other) is str) else self.pinned()
            return function(other, own) if is_reflected else function(own, other)
        result = self.numbers.derived(function, *((other, self) if is_reflected else (self, other)))
        return result.pinned() if is_comparison else result

    return method


def _unary(function: Callable[..., Any], *, must_be_plain: bool = False) -> Callable[..., Any]:
    def method(self: Number, *arguments: Any) -> Any:
        result = self.numbers.derived(function, self, *arguments)
        return result.pinned() if must_be_plain else result

    return method


def _define_operators() -> None:
    define = functools.partial(setattr, Number)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "lshift", "rshift"):
        define(f"__{name.rstrip('_')}__", _binary(name))
        define(f"__r{name.rstrip('_')}__", _binary(name, is_reflected=True))
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        define(f"__{name}__", _binary(name, is_comparison=True))
    for function in (operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc):
        define(f"__{function.__name__}__", _unary(function))
    for plain in (bool, int, float, hash, str, repr, format, operator.index):
        define(f"__{plain.__name__}__", _unary(plain, must_be_plain=True))


_define_operators()

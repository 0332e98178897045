"""Arithmetic on 64-bit integers that says when Python's own result would not fit. numba's wraps around."""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from reverie.envs.compiled.memory import intrinsic

TOO_LARGE = "the result does not fit into 64 bits. Use a float, or np.uint64 for bits that are to wrap around"
_SIGNATURE = types.Tuple((types.int64, types.boolean))(types.int64, types.int64)
_INSTRUCTIONS = {
    operator.add: "sadd_with_overflow",
    operator.sub: "ssub_with_overflow",
    operator.mul: "smul_with_overflow",
}


def _flagged(function: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, apply(context, builder, function, *arguments))

    return intrinsic(lambda typing, left, right: (_SIGNATURE, generate))


add, _multiply = _flagged(operator.add), _flagged(operator.mul)


@register_jitable
def fitting(result: Any) -> Any:
    """The number, from a pair of it and whether it has overflowed."""
    if result[1]:
        raise OverflowError(TOO_LARGE)
    return result[0]


@register_jitable
def power(base: Any, exponent: Any) -> Any:
    """The number, and whether it has overflowed. The exponent must not be negative."""
    result, has_overflowed = np.int64(1), False
    while exponent > 0:
        if exponent & 1:
            result, is_over = _multiply(result, base)
            has_overflowed |= is_over
        exponent >>= 1
        if exponent:
            base, is_over = _multiply(base, base)
            has_overflowed |= is_over
    return result, has_overflowed


def _shift_left(number: Any, count: Any) -> Any:
    if count < 0:
        raise ValueError("negative shift count")
    if count > 63:
        return 0, number != 0
    return number << count, number << count >> count != number


def _shift_right(number: Any, count: Any) -> Any:
    if count < 0:
        raise ValueError("negative shift count")
    return number >> min(count, 63), False


_FUNCTIONS: dict[Any, Any] = {
    operator.pow: lambda left, right: power(left, right),
    operator.lshift: _shift_left,
    operator.rshift: _shift_right,
}
OPERATORS = (*_INSTRUCTIONS, *_FUNCTIONS)


def apply(context: Any, builder: Any, function: Any, *sides: Any) -> list[Any]:
    """Generates one of the `OPERATORS` for two int64. Gives the number, and whether it has overflowed."""
    if function in _INSTRUCTIONS:
        both = getattr(builder, _INSTRUCTIONS[function])(*sides)
    else:
        both = context.compile_internal(builder, _FUNCTIONS[function], _SIGNATURE, sides)
    return [builder.extract_value(both, place) for place in range(2)]

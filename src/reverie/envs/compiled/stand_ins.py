"""Takes the place of calls that numba lacks, or in which it would silently differ from Python."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable
from numba.np.numpy_support import as_dtype

from reverie.envs.compiled.memory import intrinsic, overload

_NUMBERS = (types.Boolean, types.Integer, types.Float)


def _stand_in(choose: Callable[..., Any]) -> Any:
    """A function for compiled code alone, whose body `choose` picks by the types of its arguments."""

    def function(*arguments: Any) -> Any:
        raise NotImplementedError

    function.__name__ = function.__qualname__ = choose.__name__.lstrip("_")
    overload(function)(choose)
    return function


@intrinsic
def alike(typing: Any, value: Any) -> Any:
    """A tuple of numbers with all its items of one type. Anything else as it is."""
    result = value = types.unliteral(value)
    if isinstance(value, types.Tuple) and len(value) and all(isinstance(item, _NUMBERS) for item in value):
        result = types.UniTuple(typing.unify_types(*value), len(value))
    elif isinstance(value, types.Tuple) and len(value) and all(isinstance(item, types.UniTuple) for item in value):
        result = types.UniTuple(typing.unify_types(*value) or value[0], len(value))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if result == value:
            context.nrt.incref(builder, value, arguments[0])
            return arguments[0]
        items = zip(cgutils.unpack_tuple(builder, arguments[0]), value, strict=True)
        return context.make_tuple(builder, result, [context.cast(builder, *item, result.dtype) for item in items])

    return result(value), generate


@_stand_in
def as_number(value: Any) -> Any:
    """A float from a number, or from an array that holds one."""
    if isinstance(value, types.Array):
        return lambda value: np.float64(value.item())
    return (lambda value: np.float64(value)) if isinstance(value, _NUMBERS) else None


@_stand_in
def write_over(target: Any, value: Any) -> Any:
    """`target[...] = value`, which numba takes seconds to compile, most of them for the message of its error."""

    def items(target: Any, value: Any) -> None:
        if len(value) != len(target) and len(value) != 1:
            raise ValueError("could not broadcast the value into the shape of its target")
        for index in range(len(target)):
            _write_item(target, index, value[index if len(value) > 1 else 0])

    def to_each(target: Any, value: Any) -> None:
        for index in range(len(target)):
            _write_item(target, index, value)

    def first(target: Any, value: Any) -> None:
        if len(value) != 1:
            raise ValueError("could not broadcast the value into the shape of its target")
        write_over(target, value[0])

    if not (isinstance(target, types.Array) and target.mutable and target.ndim and (depth := _depth(value)) >= 0):
        return None
    return items if depth == target.ndim else to_each if depth < target.ndim else first


def _depth(value: Any) -> int:
    """The dimensions of a number, an array or a sequence; -1 for anything else."""
    if isinstance(value, types.Array):
        return value.ndim or -1
    if isinstance(value, types.UniTuple | types.List):
        return inner + 1 if (inner := _depth(value.dtype)) >= 0 else -1
    return 0 if isinstance(value, _NUMBERS) else -1


@_stand_in
def _write_item(target: Any, index: Any, value: Any) -> Any:
    def number(target: Any, index: Any, value: Any) -> None:
        target[index] = value

    return number if target.ndim == 1 else lambda target, index, value: write_over(target[index], value)


@_stand_in
def _apart(target: Any, value: Any) -> Any:
    """The value, or a copy if writing the target could change it."""

    def array(target: Any, value: Any) -> Any:
        distance = abs(np.int64(target.ctypes.data) - np.int64(value.ctypes.data))
        return value.copy() if distance < target.nbytes + value.nbytes else value

    if not isinstance(value, types.Array):
        return lambda target, value: value
    return array if target.layout == value.layout == "C" else lambda target, value: value.copy()


def _write_view(array: Any, index: Any, value: Any) -> None:
    view = array[index]
    write_over(view, _apart(view, value))


def _is_mask_of(mask: Any, array: Any) -> bool:
    """Whether it has a flag for each item of an array of several dimensions, which numba's indexing does not take."""
    are_arrays = isinstance(mask, types.Array) and isinstance(array, types.Array) and array.mutable
    return bool(are_arrays and mask.dtype == types.boolean and mask.ndim == array.ndim > 1)


def _write_where(array: Any, mask: Any, value: Any) -> None:
    if mask.shape != array.shape:
        raise IndexError("the mask does not have the shape of the array")
    for index in np.ndindex(array.shape):
        if mask[index]:
            array[index] = value


@intrinsic(prefer_literal=True)
def setitem(typing: Any, target: Any, index: Any, value: Any) -> Any:
    """`target[index] = value`, with `write_over` where many numbers go into a view."""
    plain: Any = [types.unliteral(each) for each in (target, index, value)]
    axes = getattr(plain[1], "types", [plain[1]])
    is_basic = all(isinstance(axis, types.Integer | types.SliceType | types.EllipsisType) for axis in axes)
    is_view = is_basic and sum(isinstance(axis, types.Integer) for axis in axes) < getattr(target, "ndim", 0)
    if is_view and isinstance(target, types.Array) and target.mutable and _depth(plain[2]) > 0:
        viewed = types.none(*plain)
        return viewed, lambda context, builder, _, given: context.compile_internal(builder, _write_view, viewed, given)
    if _is_mask_of(plain[1], target) and _depth(plain[2]) == 0:
        masked = types.none(*plain)
        return masked, lambda context, builder, _, given: context.compile_internal(builder, _write_where, masked, given)
    function = typing.resolve_value_type(operator.setitem)
    found = function.get_call_type(typing, (target, index, value), {})

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        context.get_function(function, found)(builder, arguments)
        return context.get_dummy_value()

    return types.none(*found.args), generate


@register_jitable(boundscheck=True)
def look_up(keys: Any, values: Any, key: Any) -> Any:
    """An entry of a constant dict."""
    for place in range(len(keys)):
        if keys[place] == key:
            return values[place]
    raise KeyError


@_stand_in
def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    def number(a: Any, a_min: Any, a_max: Any) -> Any:
        raised = a_min if a < a_min else a
        return a_max if raised > a_max else raised

    if isinstance(a_min, types.NoneType):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if isinstance(a_max, types.NoneType):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    if all(isinstance(each, _NUMBERS) for each in (a, a_min, a_max)):
        return number
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


@_stand_in
def _matmul(a: Any, b: Any) -> Any:
    """numba's own needs two floats of one dtype, and calls BLAS however small they are."""
    if not (isinstance(a, types.Array) and isinstance(b, types.Array)):
        return None
    dtype = np.promote_types(as_dtype(a.dtype), as_dtype(b.dtype)).type

    def inner(a: Any, b: Any) -> Any:
        if len(a) != len(b):
            raise ValueError("the shapes of a matrix product do not match")
        total = dtype(0)
        for k in range(len(a)):
            total += a[k] * b[k]
        return total

    def by_rows(a: Any, b: Any) -> Any:
        out = np.empty(len(a), dtype)
        for row in range(len(a)):
            out[row] = _matmul(a[row], b)
        return out

    def by_both(a: Any, b: Any) -> Any:
        out = np.empty((len(a), b.shape[1]), dtype)
        for row in range(len(a)):
            for column in range(b.shape[1]):
                out[row, column] = _matmul(a[row], b[:, column])
        return out

    return {(1, 1): inner, (2, 1): by_rows, (1, 2): lambda a, b: _matmul(b.T, a), (2, 2): by_both}.get((a.ndim, b.ndim))


@_stand_in
def _norm(x: Any) -> Any:
    def of_array(x: Any) -> Any:
        total = 0.0
        for item in x.flat:
            total += np.float64(item) * np.float64(item)
        return math.sqrt(total)

    if isinstance(x, types.Array):
        return of_array if isinstance(x.dtype, _NUMBERS) else lambda x: np.linalg.norm(x)
    return (lambda x: abs(np.float64(x))) if isinstance(x, _NUMBERS) else lambda x: _norm(np.array(alike(x)))


@_stand_in
def _power(base: Any, exponent: Any) -> Any:
    def whole(base: Any, exponent: Any) -> Any:
        if exponent < 0:
            raise ValueError("a whole number to a negative power needs a float as its base, as in 2.0 ** n")
        return base**exponent

    is_whole = isinstance(base, types.Integer) and isinstance(exponent, types.Integer)
    return whole if is_whole else lambda base, exponent: base**exponent


@_stand_in
def _negative_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, types.Integer):
        return lambda base, exponent: np.float64(base) ** exponent
    return lambda base, exponent: base**exponent


# Each of these is written out, since numba tells compiled functions apart by their names.
@register_jitable
def _sqrt(x: Any) -> Any:
    if x < 0:
        raise ValueError("math domain error")
    return math.sqrt(x)


@register_jitable
def _exp(x: Any) -> Any:
    result = math.exp(x)
    if result == math.inf and x != math.inf:
        raise OverflowError("math range error")
    return result


@register_jitable
def _log(x: Any) -> Any:
    if x <= 0:
        raise ValueError("math domain error")
    return math.log(x)


@register_jitable
def _log_to_base(x: Any, base: Any) -> Any:
    return _log(x) / _log(base)


@register_jitable
def _within_one(x: Any) -> Any:
    if abs(x) > 1:
        raise ValueError("math domain error")
    return x


@register_jitable
def _finite(x: Any) -> Any:
    if not abs(x) < 2.0**63:
        raise ValueError("cannot convert NaN, infinity or a number beyond 64 bits to an integer")
    return x


@register_jitable
def _hypot(x: Any, y: Any, z: Any) -> Any:
    return math.sqrt(x * x + y * y + z * z)


@_stand_in
def _convertible(x: Any) -> Any:
    return (lambda x: _finite(x)) if isinstance(x, types.Float) else lambda x: x


@_stand_in
def _int(x: Any) -> Any:
    """numba's own keeps a narrow type, whose sums then wrap around."""
    return lambda x: np.int64(_convertible(x))


@_stand_in
def _abs(x: Any) -> Any:
    return (lambda x: np.abs(x)) if isinstance(x, types.Array) else lambda x: abs(x)


@_stand_in
def as_array(x: Any) -> Any:
    """One of the pieces that NumPy joins, which may be a number or a tuple."""
    if isinstance(x, _NUMBERS):
        return lambda x: np.array((x,))
    return (lambda x: x) if isinstance(x, types.Array) else lambda x: np.array(alike(x))


@_stand_in
def _float(x: Any) -> Any:
    return (lambda x: as_number(x)) if isinstance(x, (types.Array, *_NUMBERS)) else lambda x: float(x)


# By the function or operator, and how many arguments it is given.
STAND_INS: dict[tuple[Any, int], Any] = {
    (np.clip, 3): _clip,
    (np.dot, 2): _matmul,
    (np.matmul, 2): _matmul,
    (operator.matmul, 2): _matmul,
    (np.linalg.norm, 1): _norm,
    (operator.pow, 2): _power,
    (pow, 2): _power,
    (math.sqrt, 1): _sqrt,
    (math.exp, 1): _exp,
    (abs, 1): _abs,
    (math.log, 1): _log,
    (math.log, 2): _log_to_base,
    (math.hypot, 3): _hypot,
    (int, 1): _int,
    (float, 1): _float,
}
NEGATIVE_POWER = _negative_power
# What checks the one argument of these, where Python would raise.
GUARDS: dict[Any, Any] = {math.acos: _within_one, math.asin: _within_one} | dict.fromkeys(
    (math.floor, math.ceil, math.trunc, round), _convertible
)
# numba takes only a tuple for some of these, and for the others a tuple saves making a list.
JOIN = (np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack)
TAKE_TUPLES = (np.array, np.asarray, np.linalg.norm, *JOIN)
DTYPES: dict[Any, Any] = {bool: np.bool_, int: np.int64, float: np.float64}

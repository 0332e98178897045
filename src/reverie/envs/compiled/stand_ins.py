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

from reverie.envs.compiled import integers
from reverie.envs.compiled.memory import intrinsic, overload

NUMBERS = (types.Boolean, types.Integer, types.Float)


def stand_in(choose: Callable[..., Any]) -> Any:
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
    if isinstance(value, types.Tuple) and len(value) and all(isinstance(item, NUMBERS) for item in value):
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


@stand_in
def as_number(value: Any) -> Any:
    """A float from a number, or from an array that holds one."""
    if isinstance(value, types.Array):
        return lambda value: np.float64(value.item())
    return (lambda value: np.float64(value)) if isinstance(value, NUMBERS) else None


@register_jitable(boundscheck=True)
def look_up(keys: Any, values: Any, key: Any) -> Any:
    """An entry of a constant dict."""
    for place in range(len(keys)):
        if keys[place] == key:
            return values[place]
    raise KeyError


@stand_in
def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    def number(a: Any, a_min: Any, a_max: Any) -> Any:
        raised = a_min if a < a_min else a
        return a_max if raised > a_max else raised

    if isinstance(a_min, types.NoneType):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if isinstance(a_max, types.NoneType):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    if all(isinstance(each, NUMBERS) for each in (a, a_min, a_max)):
        return number
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


@stand_in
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


@stand_in
def _norm(x: Any) -> Any:
    def of_array(x: Any) -> Any:
        total = 0.0
        for item in x.flat:
            total += np.float64(item) * np.float64(item)
        return math.sqrt(total)

    if isinstance(x, types.Array):
        return of_array if isinstance(x.dtype, NUMBERS) else lambda x: np.linalg.norm(x)
    return (lambda x: abs(np.float64(x))) if isinstance(x, NUMBERS) else lambda x: _norm(np.array(alike(x)))


@stand_in
def _power(base: Any, exponent: Any) -> Any:
    def whole(base: Any, exponent: Any) -> Any:
        if exponent < 0:
            raise ValueError("a whole number to a negative power needs a float as its base, as in 2.0 ** n")
        return integers.fitting(integers.power(np.int64(base), np.int64(exponent)))

    def arrays(base: Any, exponent: Any) -> Any:
        if np.any(exponent < 0):
            raise ValueError("Integers to negative integer powers are not allowed")
        return base**exponent

    if not all(isinstance(getattr(each, "dtype", each), types.Integer) for each in (base, exponent)):
        return lambda base, exponent: base**exponent
    is_numpys = any(isinstance(each, types.Array) or each == types.uint64 for each in (base, exponent))
    return arrays if is_numpys else whole


@stand_in
def _negative_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, types.Integer):
        return lambda base, exponent: np.float64(base) ** exponent
    return lambda base, exponent: _power(base, exponent)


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


@stand_in
def _convertible(x: Any) -> Any:
    return (lambda x: _finite(x)) if isinstance(x, types.Float) else lambda x: x


@stand_in
def _int(x: Any) -> Any:
    """numba's own keeps a narrow type, whose sums then wrap around."""
    return lambda x: np.int64(_convertible(x))


@stand_in
def _sum(items: Any, start: Any = 0) -> Any:
    def whole(items: Any, start: Any = 0) -> Any:
        total = np.int64(start)
        for item in items:
            total = integers.fitting(integers.add(total, item))
        return total

    is_whole = types.unliteral(getattr(items, "dtype", None)) == types.int64 and getattr(items, "ndim", 1) == 1
    if is_whole and isinstance(start, int | types.Omitted | types.Integer):
        return whole
    return lambda items, start=0: sum(items, start)


@stand_in
def _abs(x: Any) -> Any:
    if x == types.int64:
        return lambda x: integers.fitting((abs(x), x == -(2**63)))
    return (lambda x: np.abs(x)) if isinstance(x, types.Array) else lambda x: abs(x)


@stand_in
def as_array(x: Any) -> Any:
    """One of the pieces that NumPy joins, which may be a number or a tuple."""
    if isinstance(x, NUMBERS):
        return lambda x: np.array((x,))
    return (lambda x: x) if isinstance(x, types.Array) else lambda x: np.array(alike(x))


@stand_in
def stacked(items: Any) -> Any:
    """What `np.array` is given, in a form that numba takes, which a list of lists or of arrays is not."""

    def rows(items: Any) -> Any:
        if not len(items):
            raise ValueError("an empty list of rows has no shape")
        first = np.asarray(stacked(items[0]))
        out = np.empty((len(items), *first.shape), first.dtype)
        for place in range(len(items)):
            row = np.asarray(stacked(items[place]))
            if row.shape != first.shape:
                raise ValueError("the rows of an array differ in length")
            for index, item in enumerate(row.flat):
                out.flat[place * first.size + index] = item
        return out

    is_nested = isinstance(items, types.List | types.UniTuple) and isinstance(items.dtype, types.List | types.Array)
    return rows if is_nested else lambda items: alike(items)


@stand_in
def _array(items: Any, dtype: Any = None) -> Any:
    if not isinstance(items, types.Array):
        return lambda items, dtype=None: np.array(items, dtype)
    if dtype is None:
        return lambda items, dtype=None: items.copy()
    return lambda items, dtype=None: items.astype(dtype)


@stand_in
def _contiguous(x: Any) -> Any:
    """numba's own hands a constant back as an array that may be written."""
    if isinstance(x, types.Array) and not x.mutable:
        return (lambda x: x) if x.layout == "C" else lambda x: x.copy()
    return lambda x: np.ascontiguousarray(x)


@stand_in
def _any(items: Any) -> Any:
    def loop(items: Any) -> Any:
        for item in alike(items):  # noqa: SIM110
            if item:
                return True
        return False

    return loop


@stand_in
def _all(items: Any) -> Any:
    def loop(items: Any) -> Any:
        for item in alike(items):  # noqa: SIM110
            if not item:
                return False
        return True

    return loop


@stand_in
def _float(x: Any) -> Any:
    return (lambda x: as_number(x)) if isinstance(x, (types.Array, *NUMBERS)) else lambda x: float(x)


# By the function or operator, and how many arguments it is given.
STAND_INS: dict[tuple[Any, int], Any] = {
    (np.clip, 3): _clip,
    (np.dot, 2): _matmul,
    (np.matmul, 2): _matmul,
    (operator.matmul, 2): _matmul,
    (np.linalg.norm, 1): _norm,
    (np.ascontiguousarray, 1): _contiguous,
    (operator.pow, 2): _power,
    (pow, 2): _power,
    (math.sqrt, 1): _sqrt,
    (math.exp, 1): _exp,
    (abs, 1): _abs,
    (sum, 1): _sum,
    (sum, 2): _sum,
    (math.log, 1): _log,
    (math.log, 2): _log_to_base,
    (math.hypot, 3): _hypot,
    (any, 1): _any,
    (all, 1): _all,
    (int, 1): _int,
    (float, 1): _float,
}
ARRAY = _array
NEGATIVE_POWER = _negative_power
# What checks the one argument of these, where Python would raise.
GUARDS: dict[Any, Any] = {math.acos: _within_one, math.asin: _within_one} | dict.fromkeys(
    (math.floor, math.ceil, math.trunc, round), _convertible
)
# numba takes only a tuple for some of these, and for the others a tuple saves making a list.
JOIN = (np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack)
TAKE_TUPLES = (np.array, np.asarray, np.linalg.norm, *JOIN)
DTYPES: dict[Any, Any] = {bool: np.bool_, int: np.int64, float: np.float64}

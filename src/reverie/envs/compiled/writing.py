"""Writes into arrays as NumPy does. numba's own ways check neither shapes nor overlap, nor that an array may change."""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable
from numba.np.numpy_support import as_dtype

from reverie.envs.compiled.memory import intrinsic
from reverie.envs.compiled.refusal import ONLY_STATE_CHANGES, Refusal
from reverie.envs.compiled.stand_ins import NUMBERS, alike, stand_in


@stand_in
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
    return 0 if isinstance(value, NUMBERS) else -1


@stand_in
def _write_item(target: Any, index: Any, value: Any) -> Any:
    def number(target: Any, index: Any, value: Any) -> None:
        target[index] = value

    return number if target.ndim == 1 else lambda target, index, value: write_over(target[index], value)


@stand_in
def _apart(target: Any, value: Any) -> Any:
    """The value, or a copy if writing the target could change it."""

    def array(target: Any, value: Any) -> Any:
        distance = np.int64(value.ctypes.data) - np.int64(target.ctypes.data)
        return value.copy() if -value.nbytes < distance < target.nbytes else value

    if not isinstance(value, types.Array):
        return lambda target, value: value
    return array if target.layout == value.layout == "C" else lambda target, value: value.copy()


def _write_view(array: Any, index: Any, value: Any) -> None:
    view = array[index]
    write_over(view, _apart(view, value))


def _write_picked(array: Any, index: Any, value: Any) -> None:
    array[index] = _apart(array, value)


def _is_mask_of(mask: Any, array: Any) -> bool:
    """Whether it has a flag for each item of an array of several dimensions, which numba's indexing does not take."""
    are_arrays = isinstance(mask, types.Array) and isinstance(array, types.Array) and array.mutable
    return bool(are_arrays and mask.dtype == types.boolean and mask.ndim == array.ndim > 1)


def _write_where(array: Any, mask: Any, value: Any) -> None:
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
        return types.none(*plain), _running(_write_view)
    if _is_mask_of(plain[1], target) and _depth(plain[2]) == 0:
        return types.none(*plain), _running(_write_where)
    if isinstance(target, types.Array) and target.mutable and isinstance(value, types.Array) and not is_basic:
        return types.none(*plain), _running(_write_picked)
    function = typing.resolve_value_type(operator.setitem)
    found = function.get_call_type(typing, (target, index, value), {})

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        context.get_function(function, found)(builder, arguments)
        return context.get_dummy_value()

    return types.none(*found.args), generate


def _nothing(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return context.get_dummy_value()


def _first(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    context.nrt.incref(builder, signature.return_type, arguments[0])
    return arguments[0]


def _running(function: Any) -> Any:
    return lambda context, builder, signature, given: context.compile_internal(builder, function, signature, given)


@intrinsic
def require_fitting_masks(typing: Any, array: Any, index: Any) -> Any:
    """Raises unless each boolean mask within `array[index]` has the shape of its axes. Other indices cost nothing."""
    axes: Any = getattr(index, "types", [index])
    spans = [axis.ndim if _is_mask(axis) else int(not isinstance(axis, types.NoneType)) for axis in axes]
    if not (isinstance(array, types.Array) and any(map(_is_mask, axes))):
        return types.none(array, index), _nothing
    spans = [array.ndim - sum(spans) + 1 if axis == types.ellipsis else n for axis, n in zip(axes, spans, strict=True)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for place, axis in enumerate(axes):
            if _is_mask(axis):
                mask = arguments[1] if axis is index else builder.extract_value(arguments[1], place)
                given = [arguments[0], mask, context.get_constant(types.int64, sum(spans[:place]))]
                context.compile_internal(builder, _require_mask, types.none(array, axis, types.int64), given)
        return context.get_dummy_value()

    return types.none(array, index), generate


@intrinsic
def require_fitting_numbers(typing: Any, array: Any, value: Any) -> Any:
    """Raises, as NumPy does, unless the numbers that go into an array of integers fit. An array is cast unchecked."""
    given = types.unliteral(value)
    items = getattr(given, "types", [given.dtype if isinstance(given, types.List) else given])
    are_numbers = len(items) and all(isinstance(item, NUMBERS) for item in items)
    is_of_integers = isinstance(array, types.Array) and isinstance(array.dtype, types.Integer)
    if not (are_numbers and is_of_integers) or all(np.can_cast(as_dtype(i), as_dtype(array.dtype)) for i in items):
        return types.none(array, value), _nothing
    return types.none(array, given), _running(_require_number if isinstance(given, NUMBERS) else _require_numbers)


@register_jitable
def _require_number(array: Any, value: Any) -> None:
    limits = np.iinfo(array.dtype)
    if not limits.min - 1.0 < value < limits.max + 1.0:
        raise OverflowError("the number does not fit into the array's dtype")


def _require_numbers(array: Any, values: Any) -> None:
    for value in alike(values):
        _require_number(array, value)


def _is_mask(axis: Any) -> bool:
    return isinstance(axis, types.Array) and axis.dtype == types.boolean


def _require_mask(array: Any, mask: Any, first: int) -> None:
    for axis in range(mask.ndim):
        if first + axis >= array.ndim or mask.shape[axis] != array.shape[first + axis]:
            raise IndexError("the mask does not have the shape of the array")


def _require_writable(target: Any, value: Any, place: Any) -> None:
    if not target.mutable:
        raise Refusal.at(place, ONLY_STATE_CHANGES)
    item = getattr(value, "dtype", value)
    if isinstance(item, types.Float) and not isinstance(target.dtype, types.Float | types.Complex):
        raise Refusal.at(place, f"floats cannot be put into an array of {as_dtype(target.dtype)} in place")


def changing(place: Any) -> Any:
    """A function `(target)` that refuses an array that is only for reading."""

    @intrinsic
    def require_changeable(typing: Any, target: Any) -> Any:
        if isinstance(target, types.Array):
            _require_writable(target, None, place)
        return types.none(target), _nothing

    return require_changeable


def operand(place: Any) -> Any:
    """A function `(value, target)` that gives the right side of `target += value`, once that is safe."""

    @intrinsic
    def checked(typing: Any, value: Any, target: Any) -> Any:
        if isinstance(target, types.Array):
            _require_writable(target, value, place)
        if isinstance(target, types.Array) and isinstance(value, types.Array):
            return typing.unify_types(value, value.copy(layout="C"))(value, target), _running(_checked_operand)
        return value(value, target), _first

    return checked


def _checked_operand(value: Any, target: Any) -> Any:
    if value.ndim > target.ndim:
        raise ValueError("could not broadcast the value into the shape of its target")
    for axis in range(value.ndim):
        side = value.shape[axis]
        if side != 1 and side != target.shape[target.ndim - value.ndim + axis]:
            raise ValueError("could not broadcast the value into the shape of its target")
    return _apart(target, value)


def into(place: Any) -> Any:
    """A function `(result, target)` that writes a new result over an array and gives that; or else gives the result."""

    @intrinsic
    def put(typing: Any, result: Any, target: Any) -> Any:
        if not isinstance(target, types.Array):
            return result(result, target), _first
        _require_writable(target, result, place)
        return target(result, target), _running(_written)

    return put


def _written(result: Any, target: Any) -> Any:
    write_over(target, result)
    return target


# These write into their first argument, and numba lets some of them do so where it is a constant.
WRITERS = (np.fill_diagonal, np.put, np.putmask, np.place, np.put_along_axis, np.copyto)
_OUT_PLACES: dict[Any, int] = {np.clip: 3, np.dot: 2, np.outer: 2, np.round: 2, np.around: 2, "clip": 2, "dot": 1}


def place_of_out(function: Any) -> int | None:
    """Which argument is `out`, for a function or for the name of an array's method."""
    if isinstance(function, np.ufunc):
        return function.nin
    return next((place for each, place in _OUT_PLACES.items() if each == function), None)

"""Kernels that compute each element from the elements at the same place in up to three tiles."""

import math
from enum import IntEnum, auto
from typing import Any

import numpy as np

from reverie.compiler.tape.kernels.functions import erf, exp, expm1, log, log1p, sigmoid, sine, tanh
from reverie.compiler.tape.kernels.instruction import (
    COLUMNS,
    FLOAT32,
    FLOAT64,
    HEADER_WORDS,
    INT64,
    LENGTH,
    OPERAND_WORDS,
    OPERANDS,
    ROWS,
    VARIANT,
    Operand,
    load_as,
    operand,
    place,
    store_as,
    word,
)
from reverie.compiler.tape.kernels.lanes import (
    WIDTH,
    convert,
    floor,
    fma,
    load,
    peek,
    rint,
    scratch,
    select,
    splat,
    sqrt,
    store,
)
from reverie.maths.jit import inline

_ROOT_HALF = math.sqrt(0.5)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


class Map(IntEnum):
    """Functions of a, b and c on lanes. Up to `DIVIDE` they take any dtype, up to `EXP` floats, and then float32."""

    COPY = 0
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    MULTIPLY_ADD = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    CLAMP = auto()
    ABS = auto()
    SIGN = auto()
    WHERE = auto()
    ZERO_UP_TO = auto()
    LESS = auto()
    AT_MOST = auto()
    EQUAL = auto()
    UNEQUAL = auto()
    DIVIDE = auto()
    SQRT = auto()
    RSQRT = auto()
    FLOOR = auto()
    ROUND = auto()
    LERP = auto()
    TANH_SLOPE = auto()
    SIGMOID_SLOPE = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    TANH = auto()
    SIGMOID = auto()
    SIN = auto()
    COS = auto()
    ERF = auto()
    SILU = auto()
    SILU_SLOPE = auto()
    ELU = auto()
    ELU_SLOPE = auto()
    GELU = auto()
    GELU_SLOPE = auto()


@inline
def maximum(a: Any, b: Any) -> Any:
    """NaN if either is."""
    return select((a > b) | (a != a), a, b)


@inline
def minimum(a: Any, b: Any) -> Any:
    """NaN if either is."""
    return select((a < b) | (a != a), a, b)


@inline
def _of_any_dtype(dtype: Any, function: int, a: Any, b: Any, c: Any) -> Any:
    if function == Map.ADD:
        return a + b
    if function == Map.SUBTRACT:
        return a - b
    if function == Map.MULTIPLY:
        return a * b
    if function == Map.MULTIPLY_ADD:
        return a * b + c
    if function == Map.MAXIMUM:
        return maximum(a, b)
    if function == Map.MINIMUM:
        return minimum(a, b)
    if function == Map.CLAMP:
        return minimum(maximum(a, b), c)
    if function == Map.ABS:
        return select(a <= 0, 0 - a, a)
    if function == Map.SIGN:
        return convert(a > 0, dtype) - convert(a < 0, dtype)
    if function == Map.WHERE:
        return select(a != 0, b, c)
    if function == Map.ZERO_UP_TO:
        return select(b <= c, 0, a)
    if function == Map.LESS:
        return convert(a < b, dtype)
    if function == Map.AT_MOST:
        return convert(a <= b, dtype)
    if function == Map.EQUAL:
        return convert(a == b, dtype)
    if function == Map.UNEQUAL:
        return convert(a != b, dtype)
    return a


@inline
def _of_floats(dtype: Any, function: int, a: Any, b: Any, c: Any) -> Any:
    if function == Map.DIVIDE:
        return a / b
    if function == Map.SQRT:
        return sqrt(a)
    if function == Map.RSQRT:
        return 1 / sqrt(a)
    if function == Map.FLOOR:
        return floor(a)
    if function == Map.ROUND:
        return rint(a)
    if function == Map.LERP:  # from the nearer end, so that both ends are exact
        is_near = (c < 0.5) & (c > -0.5)
        return fma(select(is_near, c, c - 1), b - a, select(is_near, a, b))
    if function == Map.TANH_SLOPE:
        return a * (1 - b * b)
    if function == Map.SIGMOID_SLOPE:
        return a * (1 - b) * b
    return _of_any_dtype(dtype, function, a, b, c)


@inline
def _of_float32(dtype: Any, function: int, a: Any, b: Any, c: Any) -> Any:
    if function == Map.EXP:
        return exp(a)
    if function == Map.EXPM1:
        return expm1(a)
    if function == Map.LOG:
        return log(a)
    if function == Map.LOG1P:
        return log1p(a)
    if function == Map.TANH:
        return tanh(a)
    if function == Map.SIGMOID:
        return sigmoid(a)
    if function == Map.SIN:
        return sine(a, 0.0)
    if function == Map.COS:
        return sine(a, 0.5)
    if function == Map.ERF:
        return erf(a)
    if function == Map.SILU:
        return a / (1 + exp(0 - a))
    if function == Map.SILU_SLOPE:
        gate = sigmoid(b)
        return a * gate * (1 + b * (1 - gate))
    if function == Map.ELU:
        return select(a > 0, a, expm1(a) * b)
    if function == Map.ELU_SLOPE:
        return select(b > 0, a, a * c * exp(b))
    if function == Map.GELU:
        return a * 0.5 * (1 + erf(a * _ROOT_HALF))
    if function == Map.GELU_SLOPE:
        return a * (0.5 * (1 + erf(b * _ROOT_HALF)) + b * _NORMAL_PEAK * exp(b * b * -0.5))
    return _of_floats(dtype, function, a, b, c)


def _map_kernel(dtype: Any, code: int, apply: Any) -> Any:
    @inline
    def fetch(tile: Operand, row: int, column: int, count: int) -> Any:
        if tile[3] == code:
            return load(dtype, place(tile, row, column), tile[2], count)
        return load_as(dtype, tile[3], place(tile, row, column), tile[2], count)

    def map_tile(at: int) -> bool:
        function, columns, inputs = word(at, VARIANT), word(at, COLUMNS), word(at, OPERANDS) - 1
        out, first = operand(at, 0), operand(at, 1)
        second, third = operand(at, min(inputs, 2)), operand(at, inputs)
        for row in range(word(at, ROWS)):
            for column in range(0, columns, WIDTH):
                count = columns - column
                a = fetch(first, row, column, count)
                b = fetch(second, row, column, count) if inputs > 1 else a
                c = fetch(third, row, column, count) if inputs > 2 else a
                result = apply(dtype, function, a, b, c)
                if out[3] == code:
                    store(place(out, row, column), out[2], count, result)
                else:
                    store_as(out[3], place(out, row, column), out[2], count, result)
        return True

    map_tile.__qualname__ = f"map_{dtype.__name__}"
    return map_tile


map_float32 = _map_kernel(np.float32, FLOAT32, _of_float32)
map_float64 = _map_kernel(np.float64, FLOAT64, _of_floats)
map_int64 = _map_kernel(np.int64, INT64, _of_any_dtype)


@inline
def _lanes_of(tile: Operand, room: int, row: int) -> tuple[int, int]:
    """Where a row's lanes begin, and how far they move with each column. A single number is spread over `room`."""
    if tile[2]:
        return place(tile, row, 0), 4
    store(room, 4, WIDTH, splat(np.float32, peek(np.float32, place(tile, row, 0))))
    return room, 0


@inline
def _dense_loop(at: int, function: int, inputs: int) -> None:
    columns, room = word(at, COLUMNS), scratch()
    out, first, second, third = operand(at, 0), operand(at, 1), operand(at, min(inputs, 2)), operand(at, inputs)
    for row in range(word(at, ROWS)):
        a, a_step = _lanes_of(first, room, row)
        b, b_step = _lanes_of(second, room + 4 * WIDTH, row) if inputs > 1 else (a, a_step)
        c, c_step = _lanes_of(third, room + 8 * WIDTH, row) if inputs > 2 else (a, a_step)
        target = place(out, row, 0)
        for column in range(0, columns, WIDTH):
            count = columns - column
            x = load(np.float32, a + a_step * column, 4, count)
            y = load(np.float32, b + b_step * column, 4, count)
            z = load(np.float32, c + c_step * column, 4, count)
            store(target + 4 * column, 4, count, _of_float32(np.float32, function, x, y, z))


@inline
def _scales_by_one(at: int) -> bool:
    """In place, as clipping mostly does to each gradient."""
    factor = operand(at, 2)
    is_one = factor[1] == 0 and factor[2] == 0 and peek(np.float32, factor[0]) == 1
    return is_one and operand(at, 0) == operand(at, 1)


def map_dense(at: int) -> bool:
    """For float32 tiles whose rows are dense or a single number.

    The commonest functions get a copy of the loop each, in which no choice is left. That is three times as quick.
    """
    function = word(at, VARIANT)
    if function == Map.COPY:
        _dense_loop(at, Map.COPY.value, 1)
    elif function == Map.ADD:
        _dense_loop(at, Map.ADD.value, 2)
    elif function == Map.SUBTRACT:
        _dense_loop(at, Map.SUBTRACT.value, 2)
    elif function == Map.MULTIPLY:
        if not _scales_by_one(at):
            _dense_loop(at, Map.MULTIPLY.value, 2)
    elif function == Map.MULTIPLY_ADD:
        _dense_loop(at, Map.MULTIPLY_ADD.value, 3)
    elif function == Map.DIVIDE:
        _dense_loop(at, Map.DIVIDE.value, 2)
    elif function == Map.MAXIMUM:
        _dense_loop(at, Map.MAXIMUM.value, 2)
    elif function == Map.ZERO_UP_TO:
        _dense_loop(at, Map.ZERO_UP_TO.value, 3)
    elif function == Map.TANH:
        _dense_loop(at, Map.TANH.value, 1)
    elif function == Map.TANH_SLOPE:
        _dense_loop(at, Map.TANH_SLOPE.value, 2)
    else:
        _dense_loop(at, function, word(at, OPERANDS) - 1)
    return True


SHORT_LENGTH = 8 * (HEADER_WORDS + 4 * OPERAND_WORDS)  # of each instruction in a run, which always has three inputs


@inline
def _short_input(at: int, index: int, latest: Any) -> Any:
    tile = operand(at, index)
    if tile[1]:
        return latest
    if tile[2]:
        return load(np.float32, tile[0], 4, word(at, COLUMNS))
    return splat(np.float32, peek(np.float32, tile[0]))


def map_short(at: int) -> bool:
    """A run of instructions on at most `WIDTH` float32s each, which are dense or a single number.

    The first one's length spans them all. An input with a row stride is the result before, which stays in registers.
    """
    result = splat(np.float32, 0)
    for each in range(at, at + word(at, LENGTH), SHORT_LENGTH):
        a, b, c = _short_input(each, 1, result), _short_input(each, 2, result), _short_input(each, 3, result)
        result = _of_float32(np.float32, word(each, VARIANT), a, b, c)
        store(operand(each, 0)[0], 4, word(each, COLUMNS), result)
    return True

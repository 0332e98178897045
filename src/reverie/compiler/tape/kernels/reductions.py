"""Kernels that run along each row of a tile: sums, extremes, and running totals."""

import math
from enum import IntEnum, auto
from typing import Any

import numpy as np

from reverie.compiler.tape.kernels.instruction import (
    COLUMNS,
    EXTRA,
    FLOAT32,
    INT64,
    ROWS,
    VARIANT,
    get,
    operand,
    place,
    put,
    read,
    word,
)
from reverie.compiler.tape.kernels.lanes import (
    WIDTH,
    convert,
    fma,
    highest,
    leading,
    load,
    lowest,
    peek,
    poke,
    select,
    splat,
    store,
    total,
)
from reverie.compiler.tape.kernels.pointwise import maximum, minimum
from reverie.maths.jit import inline


class Reduce(IntEnum):
    """How a row's elements are combined."""

    SUM = 0
    MAXIMUM = auto()
    MINIMUM = auto()


class Scan(IntEnum):
    """The first two give a value for each element, and the others an index for each row."""

    SUM = 0
    PRODUCT = auto()
    ARGMAX = auto()
    ARGMIN = auto()


@inline
def _combine(function: int, a: Any, b: Any) -> Any:
    if function == Reduce.SUM:
        return a + b
    return maximum(a, b) if function == Reduce.MAXIMUM else minimum(a, b)


def _reduce_kernel(dtype: Any) -> Any:
    @inline
    def fold(function: int, lanes: Any) -> Any:
        if function == Reduce.SUM or total(convert(lanes != lanes, np.int32)):  # a sum passes NaN on
            return total(lanes)
        return highest(lanes) if function == Reduce.MAXIMUM else lowest(lanes)

    def reduce_rows(at: int) -> bool:
        """With `EXTRA` set, each lane takes a row of its own. Otherwise the lanes share one."""
        function, rows, columns = word(at, VARIANT), word(at, ROWS), word(at, COLUMNS)
        out, source = operand(at, 0), operand(at, 1)
        if word(at, EXTRA):
            for row in range(0, rows, WIDTH):
                lanes = load(dtype, place(source, row, 0), source[1], rows - row)
                for column in range(1, columns):
                    lanes = _combine(function, lanes, load(dtype, place(source, row, column), source[1], rows - row))
                store(place(out, row, 0), out[1], rows - row, lanes)
            return True
        for row in range(rows):
            lanes = splat(dtype, 0) if function == Reduce.SUM else splat(dtype, peek(dtype, place(source, row, 0)))
            for column in range(0, columns, WIDTH):
                more = load(dtype, place(source, row, column), source[2], columns - column)
                lanes = select(leading(columns - column), _combine(function, lanes, more), lanes)
            poke(place(out, row, 0), fold(function, lanes))
        return True

    reduce_rows.__qualname__ = f"reduce_{dtype.__name__}"
    return reduce_rows


reduce_float32, reduce_float64, reduce_int64 = map(_reduce_kernel, (np.float32, np.float64, np.int64))


def scan(at: int) -> bool:
    """Totals are in int64 or float64, as PyTorch's are. The first NaN, or else the first extreme, is picked."""
    function, columns, out, source = word(at, VARIANT), word(at, COLUMNS), operand(at, 0), operand(at, 1)
    for row in range(word(at, ROWS)):
        if function == Scan.SUM and source[3] == out[3] == FLOAT32:
            running = 0.0
            for column in range(columns):
                running += peek(np.float32, place(source, row, column))
                poke(place(out, row, column), np.float32(running))
        elif function <= Scan.PRODUCT and out[3] == INT64:
            whole = 0 if function == Scan.SUM else 1
            for column in range(columns):
                term = peek(np.int64, place(source, row, column))
                whole = whole + term if function == Scan.SUM else whole * term
                poke(place(out, row, column), whole)
        elif source[3] == INT64 and function > Scan.PRODUCT:
            index = 0
            for column in range(columns):
                term, leader = peek(np.int64, place(source, row, column)), peek(np.int64, place(source, row, index))
                index = column if (term > leader if function == Scan.ARGMAX else term < leader) else index
            poke(place(out, row, 0), index)
        elif function <= Scan.PRODUCT:
            running = 0.0 if function == Scan.SUM else 1.0
            for column in range(columns):
                value = get(source, row, column)
                running = running + value if function == Scan.SUM else running * value
                put(out, row, column, running)
        else:
            sign = 1.0 if function == Scan.ARGMAX else -1.0
            best, index = -math.inf, 0
            for column in range(columns):
                value = sign * get(source, row, column)
                is_better = (best == best) & (not value <= best)
                best = value if is_better else best
                index = column if is_better else index
            poke(place(out, row, 0), index)
    return True


def norm(at: int) -> bool:
    """The Euclidean norm of one dense row of float32."""
    out, source, columns = operand(at, 0), operand(at, 1), word(at, COLUMNS)
    even, odd = splat(np.float32, 0), splat(np.float32, 0)  # two sums, so that neither waits for the other
    for column in range(0, columns, WIDTH):
        values = select(leading(columns - column), read(source, 0, column, columns), 0)
        even, odd = odd, fma(values, values, even)
    poke(out[0], np.float32(math.sqrt(total(even + odd))))
    return True


def require(at: int) -> bool:
    """Fails unless its one flag is set."""
    return peek(np.uint8, operand(at, 0)[0]) != 0

"""Kernels behind gather, scatter and indexing. Indices first become byte offsets, which is where they are checked."""

from enum import IntEnum, auto

import numpy as np

from reverie.compiler.tape.kernels.instruction import (
    COLUMNS,
    EXTRA,
    FLOAT32,
    FLOAT64,
    INT64,
    ROWS,
    VARIANT,
    get,
    operand,
    place,
    put,
    read,
    word,
    write,
)
from reverie.compiler.tape.kernels.lanes import WIDTH, load, peek, poke, store
from reverie.maths.jit import inline


class Move(IntEnum):
    """`TAKE` reads at the offsets, and the others write there."""

    TAKE = 0
    PUT = auto()
    ADD = auto()


def locate(at: int) -> bool:
    """out = before + index × stride, or False for an index outside an axis of size `EXTRA`.

    Operands: out, index, before, stride. In variant 1, a negative index counts from the end.
    """
    out, indices, before, stride = operand(at, 0), operand(at, 1), operand(at, 2), operand(at, 3)
    size, step = word(at, EXTRA), peek(np.int64, stride[0])
    wrap = size * word(at, VARIANT)
    for row in range(word(at, ROWS)):
        for column in range(word(at, COLUMNS)):
            index = peek(np.int64, place(indices, row, column))
            index += wrap if index < 0 else 0
            if not 0 <= index < size:
                return False
            poke(place(out, row, column), peek(np.int64, place(before, row, column)) + index * step)
    return True


@inline
def _copy_element(dtype: int, target: int, source: int) -> None:
    if dtype == FLOAT32:
        poke(target, peek(np.int32, source))
    elif dtype == FLOAT64 or dtype == INT64:  # noqa: SIM109  numba would loop over a tuple.
        poke(target, peek(np.int64, source))
    else:
        poke(target, peek(np.uint8, source))


def move(at: int) -> bool:
    """Operands: the target, the source, and the offsets. With `EXTRA` set, a row is dense and has a single offset."""
    function, columns, dtype = word(at, VARIANT), word(at, COLUMNS), operand(at, 0)[3]
    target, source, offsets = operand(at, 0), operand(at, 1), operand(at, 2)
    elements = 1 if word(at, EXTRA) else columns
    for row in range(word(at, ROWS)):
        for column in range(elements):
            offset = peek(np.int64, place(offsets, row, column))
            to = (place(target, row, column) + (0 if function == Move.TAKE else offset), 0, 0, dtype)
            of = (place(source, row, column) + (offset if function == Move.TAKE else 0), 0, 0, dtype)
            if elements == columns and function == Move.ADD:
                put(to, 0, 0, get(to, 0, 0) + get(of, 0, 0))
            elif elements == columns:
                _copy_element(dtype, to[0], of[0])
            elif dtype == FLOAT32:
                for start in range(0, columns, WIDTH):
                    lanes = read(of, 0, start, columns)
                    write(to, 0, start, columns, lanes + read(to, 0, start, columns) if function == Move.ADD else lanes)
            else:
                length = columns * target[2]
                for start in range(0, length, WIDTH):
                    store(to[0] + start, 1, length - start, load(np.uint8, of[0] + start, 1, length - start))
    return True

"""How an instruction lies in the table, as 64-bit words.

    the kernel's address, variant, length, rows, columns, extra, operands, loops
    for each operand:  address, row stride, column stride, dtype
    for each loop:     size, counter, and each operand's stride

A kernel works on one tile of rows and columns, and the player's loops move that tile over any further axes. Strides and
lengths are in bytes. The first operand is the one that is written.
"""

from enum import IntEnum, auto
from typing import Any

import numpy as np

from reverie.compiler.tape.kernels.lanes import convert, load, peek, poke, store
from reverie.maths.jit import inline, routine

KERNEL, VARIANT, LENGTH, ROWS, COLUMNS, EXTRA, OPERANDS, LOOPS, HEADER_WORDS = range(9)
OPERAND_WORDS = 4
FLOAT32, FLOAT64, INT64, UINT8, BOOL = range(5)

Operand = tuple[int, int, int, int]


class Kernel(IntEnum):
    """Where there are three, they compute in float32, float64 and int64."""

    MAP_DENSE = 0
    MAP_SHORT = auto()
    MAP = auto()
    MAP_FLOAT64 = auto()
    MAP_INT64 = auto()
    REDUCE = auto()
    REDUCE_FLOAT64 = auto()
    REDUCE_INT64 = auto()
    SCALAR = auto()
    SCAN = auto()
    BLAS = auto()
    LARGE_BLOCKS = auto()
    SMALL_BLOCKS = auto()
    ROWS = auto()
    DOTS = auto()
    TRANSPOSE = auto()
    SOFTMAX = auto()
    SOFTMAX_BACKWARD = auto()
    LAYER_NORM = auto()
    LAYER_NORM_BACKWARD = auto()
    LOCATE = auto()
    MOVE = auto()
    REQUIRE = auto()
    NORM = auto()
    ADAM = auto()
    SPREAD = auto()
    CHOSEN_LINEAR = auto()


@inline
def word(at: int, index: int) -> int:
    """Of the instruction at this address."""
    return peek(np.int64, at + 8 * index)


@inline
def operand(at: int, index: int) -> Operand:
    """Its address, row stride, column stride and dtype."""
    first = HEADER_WORDS + OPERAND_WORDS * index
    return word(at, first), word(at, first + 1), word(at, first + 2), word(at, first + 3)


@inline
def place(tile: Operand, row: int, column: int) -> int:
    """An element's address."""
    return tile[0] + row * tile[1] + column * tile[2]


@inline
def get(tile: Operand, row: int, column: int) -> float:
    """One element of any dtype, as a float64."""
    address, dtype = place(tile, row, column), tile[3]
    if dtype == FLOAT32:
        return np.float64(peek(np.float32, address))
    if dtype == FLOAT64:
        return peek(np.float64, address)
    if dtype == INT64:
        return np.float64(peek(np.int64, address))
    return np.float64(peek(np.uint8, address))


@inline
def put(tile: Operand, row: int, column: int, value: float) -> None:
    """Writes one element, in the tile's dtype."""
    address, dtype = place(tile, row, column), tile[3]
    if dtype == FLOAT32:
        poke(address, np.float32(value))
    elif dtype == FLOAT64:
        poke(address, np.float64(value))
    elif dtype == INT64:
        poke(address, np.int64(value))
    elif dtype == UINT8:
        poke(address, np.uint8(value))
    else:
        poke(address, np.uint8(value != 0))


@routine
def load_as(wanted: Any, dtype: int, address: int, stride: int, count: int) -> Any:
    """Lanes of the `wanted` type, from memory of any dtype."""
    if dtype == FLOAT32:
        return convert(load(np.float32, address, stride, count), wanted)
    if dtype == FLOAT64:
        return convert(load(np.float64, address, stride, count), wanted)
    if dtype == INT64:
        return convert(load(np.int64, address, stride, count), wanted)
    return convert(load(np.uint8, address, stride, count), wanted)


@routine
def store_as(dtype: int, address: int, stride: int, count: int, lanes: Any) -> None:
    """Writes lanes to memory of any dtype."""
    if dtype == FLOAT32:
        store(address, stride, count, convert(lanes, np.float32))
    elif dtype == FLOAT64:
        store(address, stride, count, convert(lanes, np.float64))
    elif dtype == INT64:
        store(address, stride, count, convert(lanes, np.int64))
    elif dtype == UINT8:
        store(address, stride, count, convert(lanes, np.uint8))
    else:
        store(address, stride, count, convert(lanes != 0, np.uint8))


@inline
def read(tile: Operand, row: int, column: int, columns: int) -> Any:
    """The lanes from this column on, of a float32 tile whose columns lie side by side."""
    return load(np.float32, tile[0] + row * tile[1] + 4 * column, 4, columns - column)


@inline
def write(tile: Operand, row: int, column: int, columns: int, lanes: Any) -> None:
    """The reverse of `read`."""
    store(tile[0] + row * tile[1] + 4 * column, 4, columns - column, lanes)

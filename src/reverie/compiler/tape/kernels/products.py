"""Matrix products. BLAS takes the large ones: on small ones, its packing and set-up cost a third of the time.

Each computes out = left × right + start, where `left` has `EXTRA` columns. Its operands are those four and a gate.
"""

from enum import IntEnum, auto
from typing import Any

import numpy as np

from reverie.compiler.tape.kernels.blocks import (
    DOTS_AT_ONCE,
    TRANSPOSED_AT_ONCE,
    block_product,
    dot_products,
    transpose_block,
)
from reverie.compiler.tape.kernels.instruction import (
    COLUMNS,
    EXTRA,
    ROWS,
    VARIANT,
    Operand,
    operand,
    place,
    read,
    word,
    write,
)
from reverie.compiler.tape.kernels.lanes import (
    WIDTH,
    call_with_pointers,
    fma,
    leading,
    load,
    peek,
    select,
    store,
)
from reverie.maths.jit import inline

SGEMM_ROWS, SGEMM_K = 20, 24  # where those two sizes lie among sgemm's arguments, in bytes


class Gate(IntEnum):
    """The variants: where a result becomes 0. The last two stand for a ReLU that follows, and for its gradient."""

    NOWHERE = 0
    UP_TO_ZERO = auto()
    GATE_UP_TO_ZERO = auto()


@inline
def sgemm(arguments: int, left: int, right: int, out: int) -> None:
    """`arguments` points at the function's address, then at int32s: two transpositions, m, n, k, three leading
    dimensions, and as float32s alpha and beta. Fortran's matrices are transposed, so `right` comes first.
    """
    a = arguments + 8
    pointers = (a, a + 4, a + 8, a + 12, a + 16, a + 32, right, a + 20, left, a + 24, a + 36, out, a + 28)
    call_with_pointers(peek(np.int64, arguments), pointers)


def by_blas(at: int) -> bool:
    """`start` holds sgemm's address and its plain arguments instead, and there is no gate."""
    sgemm(operand(at, 3)[0], operand(at, 1)[0], operand(at, 2)[0], operand(at, 0)[0])
    return True


@inline
def _from(tile: Operand, row: int, column: int) -> Operand:
    return place(tile, row, column), tile[1], tile[2], tile[3]


@inline
def _block(at: int, row: int, column: int) -> Any:
    """What a `block_product` takes, from this element on."""
    out, start, gate = operand(at, 0), operand(at, 3), operand(at, 4)
    factors = _from(operand(at, 1), row, 0), _from(operand(at, 2), 0, column)
    tiles = _from(out, row, column), factors[0], factors[1], _from(start, row, column), _from(gate, row, column)
    return tiles, (word(at, ROWS) - row, word(at, COLUMNS) - column, word(at, EXTRA), word(at, VARIANT))


_wide, _middling, _narrow = block_product(4, 4), block_product(8, 2), block_product(8, 1)
_six_whole, _four_whole, _four = (
    block_product(6, 1, is_whole=True),
    block_product(4, 1, is_whole=True),
    block_product(4, 1),
)
_one_whole = block_product(1, 4, is_whole=True)


def by_large_blocks(at: int) -> bool:
    """For 32 registers of 16 floats. All but `left` have dense rows. A panel of `right` stays in the cache."""
    column, columns = 0, word(at, COLUMNS)
    while column < columns:
        rest = columns - column
        vectors = 4 if rest > 3 * WIDTH else 2 if rest > WIDTH else 1
        for row in range(0, word(at, ROWS), 4 if vectors == 4 else 8):
            tiles, sizes = _block(at, row, column)
            if vectors == 4:
                _wide(tiles, sizes)
            elif vectors == 2:
                _middling(tiles, sizes)
            else:
                _narrow(tiles, sizes)
        column += vectors * WIDTH
    return True


def by_small_blocks(at: int) -> bool:
    """For 16 registers of 8 floats. All but `left` have dense rows. The whole of `right` should stay in the cache."""
    row, rows, columns = 0, word(at, ROWS), word(at, COLUMNS)
    whole = columns - columns % WIDTH
    while row < rows and whole:
        tiles, sizes = _block(at, row, 0)
        if rows - row > 4 and rows - row != 8:
            _six_whole(tiles, sizes)
            row += 6
        else:
            _four_whole(tiles, sizes)
            row += 4
    for row in range(0, rows if whole < columns else 0, 4):
        tiles, sizes = _block(at, row, whole)
        _four(tiles, sizes)
    return True


@inline
def _gated(at: int, sums: Any, row: int, column: int) -> Any:
    if word(at, VARIANT) == Gate.NOWHERE:
        return sums
    gate = operand(at, 4)
    if word(at, VARIANT) == Gate.UP_TO_ZERO:
        return select(sums <= 0, 0, sums)
    return select(load(np.float32, place(gate, row, column), gate[2], word(at, COLUMNS) - column) <= 0, 0, sums)


def by_rows(at: int) -> bool:
    """For one row. All but `left` have dense rows."""
    out, left, right, start = operand(at, 0), operand(at, 1), operand(at, 2), operand(at, 3)
    columns = word(at, COLUMNS)
    whole = columns - columns % (4 * WIDTH)
    if whole:
        tiles, sizes = _block(at, 0, 0)
        _one_whole(tiles, sizes)
    for column in range(whole, columns, WIDTH):
        sums = read(start, 0, column, columns)
        for k in range(word(at, EXTRA)):
            sums = fma(peek(np.float32, place(left, 0, k)), read(right, k, column, columns), sums)
        write(out, 0, column, columns, _gated(at, sums, 0, column))
    return True


def by_dots(at: int) -> bool:
    """The rows of `left` and the columns of `right` are dense, as in a layer's forward pass."""
    out, left, right, start = operand(at, 0), operand(at, 1), operand(at, 2), operand(at, 3)
    columns, depth = word(at, COLUMNS), word(at, EXTRA)
    for column in range(0, columns, WIDTH):
        count = columns - column
        for row in range(word(at, ROWS)):
            sums = dot_products(place(left, row, 0), place(right, 0, column), right[2], count, depth)
            if count > DOTS_AT_ONCE:
                later = place(right, 0, column + DOTS_AT_ONCE)
                more = dot_products(place(left, row, 0), later, right[2], count - DOTS_AT_ONCE, depth)
                sums = select(leading(DOTS_AT_ONCE), sums, more)
            sums = sums + load(np.float32, place(start, row, column), start[2], count)
            store(place(out, row, column), out[2], count, _gated(at, sums, row, column))
    return True


def transpose(at: int) -> bool:
    """Operands: out and its source, both with dense rows. The rows and columns are the source's."""
    out, source, rows, columns = operand(at, 0), operand(at, 1), word(at, ROWS), word(at, COLUMNS)
    for column in range(0, columns, TRANSPOSED_AT_ONCE):
        for row in range(0, rows, TRANSPOSED_AT_ONCE):
            transpose_block(_from(out, column, row), _from(source, row, column), rows - row, columns - column)
    return True

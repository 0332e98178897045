"""Matrix products. BLAS takes the large ones: on small ones, its packing and set-up cost a third of the time."""

from enum import IntEnum, auto

import numpy as np

from reverie.compiler.tape.kernels.blocks import block_product, transpose_block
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
    poke,
    select,
    splat,
    total,
)
from reverie.maths.jit import inline, routine

SGEMM_ROWS, SGEMM_K = 20, 24  # where those two sizes lie among sgemm's arguments, in bytes


class Product(IntEnum):
    """How out = left × right + start is computed. `left` has `EXTRA` columns."""

    BLAS = 0  # `start` holds sgemm's address and its plain arguments instead
    BLOCKS = auto()  # all but `left` have dense rows
    DOTS = auto()  # left's rows and right's columns are dense
    ROWS = auto()  # right's rows and out's are dense


@inline
def sgemm(arguments: int, left: int, right: int, out: int) -> None:
    """`arguments` points at the function's address, then at int32s: two transpositions, m, n, k, three leading
    dimensions, and as float32s alpha and beta. Fortran's matrices are transposed, so `right` comes first.
    """
    a = arguments + 8
    pointers = (a, a + 4, a + 8, a + 12, a + 16, a + 32, right, a + 20, left, a + 24, a + 36, out, a + 28)
    call_with_pointers(peek(np.int64, arguments), pointers)


_wide, _middling, _narrow = block_product(4, 4), block_product(8, 2), block_product(8, 1)


@inline
def _from(tile: Operand, row: int, column: int) -> Operand:
    return place(tile, row, column), tile[1], tile[2], tile[3]


@routine
def _by_blocks(
    out: Operand, left: Operand, right: Operand, start: Operand, rows: int, columns: int, depth: int
) -> None:
    """A panel of `right` stays in the cache while all rows pass."""
    column = 0
    while column < columns:
        rest = columns - column
        vectors = 4 if rest > 3 * WIDTH else 2 if rest > WIDTH else 1
        panel = _from(right, 0, column)
        for row in range(0, rows, 4 if vectors == 4 else 8):
            target, factors, first = _from(out, row, column), _from(left, row, 0), _from(start, row, column)
            if vectors == 4:
                _wide(target, factors, panel, first, rows - row, rest, depth)
            elif vectors == 2:
                _middling(target, factors, panel, first, rows - row, rest, depth)
            else:
                _narrow(target, factors, panel, first, rows - row, rest, depth)
        column += vectors * WIDTH


@routine
def transpose(at: int) -> None:
    """Operands: out and its source, both with dense rows. The rows and columns are the source's."""
    out, source, rows, columns = operand(at, 0), operand(at, 1), word(at, ROWS), word(at, COLUMNS)
    for column in range(0, columns, WIDTH):
        for row in range(0, rows, WIDTH):
            transpose_block(_from(out, column, row), _from(source, row, column), rows - row, columns - column)


@routine
def product(at: int) -> None:
    """Operands: out, left, right, start."""
    method, rows, columns, depth = word(at, VARIANT), word(at, ROWS), word(at, COLUMNS), word(at, EXTRA)
    out, left, right, start = operand(at, 0), operand(at, 1), operand(at, 2), operand(at, 3)
    if method == Product.BLAS:
        sgemm(start[0], left[0], right[0], out[0])
    elif method == Product.BLOCKS:
        _by_blocks(out, left, right, start, rows, columns, depth)
    elif method == Product.DOTS:
        transposed = (right[0], right[2], right[1], right[3])
        for row in range(rows):
            for column in range(columns):
                sums = splat(np.float32, 0)
                for k in range(0, depth, WIDTH):
                    more = fma(read(left, row, k, depth), read(transposed, column, k, depth), sums)
                    sums = select(leading(depth - k), more, sums)
                poke(place(out, row, column), total(sums) + peek(np.float32, place(start, row, column)))
    else:
        for row in range(rows):
            for column in range(0, columns, WIDTH):
                sums = load(np.float32, place(start, row, column), start[2], columns - column)
                for k in range(depth):
                    sums = fma(peek(np.float32, place(left, row, k)), read(right, k, column, columns), sums)
                write(out, row, column, columns, sums)

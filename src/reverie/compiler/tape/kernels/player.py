"""The loop that plays a table. It calls each kernel through its address, so only those in use are ever compiled."""

import numpy as np

from reverie.compiler.tape.kernels import indexing, layers, operations, pointwise, products, reductions, scalars
from reverie.compiler.tape.kernels.instruction import (
    HEADER_WORDS,
    KERNEL,
    LENGTH,
    LOOPS,
    OPERAND_WORDS,
    OPERANDS,
    Kernel,
    word,
)
from reverie.compiler.tape.kernels.lanes import HAS_WIDE_REGISTERS, call, copy_bytes, peek, poke
from reverie.maths.jit import address_of, inline, kernel

FEED_WORDS = 5  # the target's and the source's address, the length, and how far each of the two moves at a repeat

# Each takes its instruction's address, works on one tile, and returns whether all was well.
KERNELS = {
    Kernel.MAP_DENSE: pointwise.map_dense,
    Kernel.MAP_SHORT: pointwise.map_short,
    Kernel.MAP: pointwise.map_float32,
    Kernel.MAP_FLOAT64: pointwise.map_float64,
    Kernel.MAP_INT64: pointwise.map_int64,
    Kernel.REDUCE: reductions.reduce_float32,
    Kernel.REDUCE_FLOAT64: reductions.reduce_float64,
    Kernel.REDUCE_INT64: reductions.reduce_int64,
    Kernel.SCALAR: scalars.map_scalars,
    Kernel.SCAN: reductions.scan,
    Kernel.BLAS: products.by_blas,
    Kernel.LARGE_BLOCKS: products.by_large_blocks,
    Kernel.SMALL_BLOCKS: products.by_small_blocks,
    Kernel.ROWS: products.by_rows,
    Kernel.DOTS: products.by_dots,
    Kernel.TRANSPOSE: products.transpose,
    Kernel.SOFTMAX: layers.softmax,
    Kernel.SOFTMAX_BACKWARD: layers.softmax_backward,
    Kernel.LAYER_NORM: layers.layer_norm,
    Kernel.LAYER_NORM_BACKWARD: layers.layer_norm_backward,
    Kernel.LOCATE: indexing.locate,
    Kernel.MOVE: indexing.move,
    Kernel.REQUIRE: reductions.require,
    Kernel.NORM: reductions.norm,
    Kernel.ADAM: operations.adam,
    Kernel.SPREAD: operations.spread,
    Kernel.CHOSEN_LINEAR: operations.chosen_linear,
}


def load_kernels() -> None:
    """Compiles or loads every one that this processor could need."""
    play(0, 0, 0, 0, 0, 0)
    for name, function in KERNELS.items():
        if name != (Kernel.SMALL_BLOCKS if HAS_WIDE_REGISTERS else Kernel.LARGE_BLOCKS):
            address_of(function)


@inline
def _move_to_next_tile(at: int) -> bool:
    """Counts like an odometer. After the last tile it returns False, with every address back where it began."""
    operands = word(at, OPERANDS)
    loop = at + 8 * (HEADER_WORDS + OPERAND_WORDS * operands)
    for _ in range(word(at, LOOPS)):
        counter = word(loop, 1) + 1
        is_over = counter == word(loop, 0)
        poke(loop + 8, 0 if is_over else counter)
        for index in range(operands):
            field = at + 8 * (HEADER_WORDS + OPERAND_WORDS * index)
            poke(field, word(field, 0) + word(loop, 2 + index) * (1 - counter if is_over else 1))
        if not is_over:
            return True
        loop += 8 * (2 + operands)
    return False


@inline
def feed(feeds: int, count: int, repeat: int) -> None:
    """Makes so many copies, each of which `FEED_WORDS` describe."""
    for index in range(count):
        at = feeds + 8 * FEED_WORDS * index
        copy_bytes(word(at, 0) + repeat * word(at, 3), word(at, 1) + repeat * word(at, 4), word(at, 2))


@inline
def play_once(start: int, stop: int) -> int:
    """Plays the instructions between two addresses. Returns the address of one that failed, or else 0."""
    at = start
    while at < stop:
        is_sound, has_more = True, True
        while has_more:
            is_sound &= call(peek(np.int64, at + 8 * KERNEL), at) != 0
            has_more = _move_to_next_tile(at)
        if not is_sound:
            return at
        at += word(at, LENGTH)
    return 0


@kernel
def play(start: int, stop: int, repeats: int, feeds: int, inputs: int, outputs: int) -> int:
    """`play_once`, so many times. Before each it copies the first `inputs` feeds, and after it the `outputs` others."""
    for repeat in range(repeats):
        feed(feeds, inputs, repeat)
        failed = play_once(start, stop)
        if failed != 0:
            return failed
        feed(feeds + 8 * FEED_WORDS * inputs, outputs, repeat)
    return 0

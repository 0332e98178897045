"""The loop that plays a table."""

import numpy as np

from reverie.compiler.tape.kernels import indexing, layers, operations, pointwise, products, reductions
from reverie.compiler.tape.kernels.instruction import (
    HEADER_WORDS,
    KERNEL,
    LENGTH,
    LOOPS,
    OPERAND_WORDS,
    OPERANDS,
    Kernel,
    operand,
    word,
)
from reverie.compiler.tape.kernels.lanes import WIDTH, load, peek, poke, store
from reverie.maths.jit import inline, kernel

FEED_WORDS = 5  # the target's and the source's address, the length, and how far each of the two moves at a repeat


@inline
def _play_tile(at: int) -> bool:
    code = word(at, KERNEL)
    if code == Kernel.MAP_DENSE:
        pointwise.map_dense(at)
    elif code == Kernel.MAP:
        pointwise.map_float32(at)
    elif code == Kernel.MAP_FLOAT64:
        pointwise.map_float64(at)
    elif code == Kernel.MAP_INT64:
        pointwise.map_int64(at)
    elif code == Kernel.REDUCE:
        reductions.reduce_float32(at)
    elif code == Kernel.REDUCE_FLOAT64:
        reductions.reduce_float64(at)
    elif code == Kernel.REDUCE_INT64:
        reductions.reduce_int64(at)
    elif code == Kernel.SCALAR:
        return pointwise.map_scalars(at)
    elif code == Kernel.SCAN:
        reductions.scan(at)
    elif code == Kernel.PRODUCT:
        products.product(at)
    elif code == Kernel.TRANSPOSE:
        products.transpose(at)
    elif code == Kernel.SOFTMAX:
        layers.softmax(at)
    elif code == Kernel.SOFTMAX_BACKWARD:
        layers.softmax_backward(at)
    elif code == Kernel.LAYER_NORM:
        layers.layer_norm(at)
    elif code == Kernel.LAYER_NORM_BACKWARD:
        layers.layer_norm_backward(at)
    elif code == Kernel.LOCATE:
        return indexing.locate(at)
    elif code == Kernel.MOVE:
        indexing.move(at)
    elif code == Kernel.REQUIRE:
        return peek(np.uint8, operand(at, 0)[0]) != 0
    elif code == Kernel.NORM:
        reductions.norm(at)
    elif code == Kernel.ADAM:
        operations.adam(at)
    elif code == Kernel.SPREAD:
        operations.spread(at)
    elif code == Kernel.CHOSEN_LINEAR:
        return operations.chosen_linear(at)
    return True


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
def _feed(feeds: int, count: int, repeat: int) -> None:
    for index in range(count):
        feed = feeds + 8 * FEED_WORDS * index
        target, source = word(feed, 0) + repeat * word(feed, 3), word(feed, 1) + repeat * word(feed, 4)
        length = word(feed, 2)
        for start in range(0, length, WIDTH):
            store(target + start, 1, length - start, load(np.uint8, source + start, 1, length - start))


@kernel
def play(start: int, stop: int, repeats: int, feeds: int, inputs: int, outputs: int) -> int:
    """Plays the instructions between two addresses. Returns the address of one that failed, or else 0.

    Before each repeat it copies the first `inputs` feeds, and after it the `outputs` feeds that follow them.
    """
    for repeat in range(repeats):
        _feed(feeds, inputs, repeat)
        at = start
        while at < stop:
            is_sound, has_more = True, True
            while has_more:
                is_sound &= _play_tile(at)
                has_more = _move_to_next_tile(at)
            if not is_sound:
                return at
            at += word(at, LENGTH)
        _feed(feeds + 8 * FEED_WORDS * inputs, outputs, repeat)
    return 0

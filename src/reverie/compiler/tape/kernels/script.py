"""The loop that plays several tapes in turn, with copies and calls of other compiled code between them."""

import math
from enum import IntEnum, auto

import numpy as np

from reverie.compiler.tape.kernels.instruction import word
from reverie.compiler.tape.kernels.lanes import call, peek, poke
from reverie.compiler.tape.kernels.player import FEED_WORDS, feed, play_once
from reverie.maths.jit import inline, kernel

TASK_WORDS = 1 + FEED_WORDS


class Task(IntEnum):
    """A task is its number, and then the words that are given here."""

    COPY = 0  # a feed
    PLAY = auto()  # a tape's start and stop, and where to note the address of an instruction that fails
    REQUIRE_FINITE = auto()  # the address of a float, and its size
    REQUIRE_UNMOVED = auto()  # the start and stop of a table of addresses, each with the word that it must hold
    END_UNLESS_ZERO = auto()  # the address of a float32
    CALL = auto()  # a C function, its argument, and where its answer is kept
    CLEAR_ROWS = auto()  # an array, the length of a row, the number of rows, and a flag for each


@inline
def _do(at: int, row: int) -> int:
    """One task. Returns a call's answer, -1 for a failure, or else 0."""
    task = word(at, 0)
    if task == Task.COPY:
        feed(at + 8, 1, row)
    elif task == Task.PLAY:
        failed = play_once(word(at, 1), word(at, 2))
        poke(word(at, 3), failed)
        return -1 if failed != 0 else 0
    elif task == Task.REQUIRE_FINITE:
        number = peek(np.float64, word(at, 1)) if word(at, 2) == 8 else np.float64(peek(np.float32, word(at, 1)))
        return 0 if math.isfinite(number) else -1
    elif task == Task.REQUIRE_UNMOVED:
        for entry in range(word(at, 1), word(at, 2), 16):
            if peek(np.int64, word(entry, 0)) != word(entry, 1):
                return -1
    elif task == Task.END_UNLESS_ZERO:
        return 1 if peek(np.float32, word(at, 1)) != 0 else 0
    elif task == Task.CALL:
        answer = call(word(at, 1), word(at, 2))
        poke(word(at, 3), answer)
        return answer
    else:
        for index in range(word(at, 3)):
            for byte in range(word(at, 2) if peek(np.uint8, word(at, 4) + index) else 0):
                poke(word(at, 1) + index * word(at, 2) + byte, np.uint8(0))
    return 0


@kernel
def play_script(script: int, first: int, last: int) -> int:
    """Does its lines from `first` up to `last`, and returns how far it got. A line has the start and the stop of some
    tasks, and the row that their copies go to or come from.

    A failure or a negative answer ends it within that line, and a positive answer after it.
    """
    for index in range(first, last):
        line, is_last = script + 24 * index, False
        for at in range(word(line, 0), word(line, 1), 8 * TASK_WORDS):
            answer = _do(at, word(line, 2))
            if answer < 0:
                return index
            is_last |= answer > 0
        if is_last:
            return index + 1
    return last

"""The loop that repeats several tapes, with copies and calls of other compiled code between them."""

import math
from enum import IntEnum, auto

import numpy as np

from reverie.compiler.tape.kernels.instruction import word
from reverie.compiler.tape.kernels.lanes import call, peek, poke
from reverie.compiler.tape.kernels.player import FEED_WORDS, feed, play_once
from reverie.maths.jit import kernel

TASK_WORDS = 1 + FEED_WORDS


class Task(IntEnum):
    """A task is its number, and then the words that are given here."""

    COPY = 0  # a feed
    PLAY = auto()  # a tape's start and stop
    REQUIRE_FINITE = auto()  # the address of a float32
    REQUIRE_UNMOVED = auto()  # the start and stop of a table of addresses, each with the word that it must hold
    CALL = auto()  # a C function, its argument, and where its answer is kept
    CLEAR_ROWS = auto()  # an array, the length of a row, the number of rows, and a flag for each


@kernel
def repeat_tasks(start: int, stop: int, first: int, last: int) -> int:
    """Does the tasks between two addresses for each repeat from `first` up to `last`. Returns how far it got.

    A tape that fails, a requirement that is not met and a call's negative answer each end it within that repeat. A
    positive answer ends it after that repeat.
    """
    for repeat in range(first, last):
        answer = 0
        for at in range(start, stop, 8 * TASK_WORDS):
            task = word(at, 0)
            if task == Task.COPY:
                feed(at + 8, 1, repeat)
            elif task == Task.PLAY:
                if play_once(word(at, 1), word(at, 2)) != 0:
                    return repeat
            elif task == Task.REQUIRE_FINITE:
                if not math.isfinite(peek(np.float32, word(at, 1))):
                    return repeat
            elif task == Task.REQUIRE_UNMOVED:
                for entry in range(word(at, 1), word(at, 2), 16):
                    if peek(np.int64, word(entry, 0)) != word(entry, 1):
                        return repeat
            elif task == Task.CALL:
                answer = call(word(at, 1), word(at, 2))
                poke(word(at, 3), answer)
                if answer < 0:
                    return repeat
            else:
                for row in range(word(at, 3)):
                    for byte in range(word(at, 2) if peek(np.uint8, word(at, 4) + row) else 0):
                        poke(word(at, 1) + row * word(at, 2) + byte, np.uint8(0))
        if answer > 0:
            return repeat + 1
    return last

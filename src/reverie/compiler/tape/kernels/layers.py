"""Kernels that keep a layer whole. Their tiles are float32, with dense rows."""

import math
from enum import IntEnum, auto
from typing import Any

import numpy as np

from reverie.compiler.tape.kernels.functions import exp
from reverie.compiler.tape.kernels.instruction import COLUMNS, ROWS, VARIANT, operand, place, read, word, write
from reverie.compiler.tape.kernels.lanes import WIDTH, fma, highest, leading, peek, poke, select, splat, total
from reverie.maths.jit import inline

_ROWS_AT_ONCE = 8  # each pass takes several rows, so that one row's long chain of steps overlaps with the next's


class Softmax(IntEnum):
    """The variants of the softmax kernels."""

    PLAIN = 0
    LOG = auto()
    SAFE = auto()  # attention's, which gives zeros for a row that is all -inf


@inline
def _real(lanes: Any, count: int) -> Any:
    return select(leading(count), lanes, 0)


def softmax(at: int) -> bool:
    """Operands: the result, the logits, and a number for each row to work in."""
    is_log, is_safe = word(at, VARIANT) == Softmax.LOG, word(at, VARIANT) == Softmax.SAFE
    rows, columns = word(at, ROWS), word(at, COLUMNS)
    out, logits, notes = operand(at, 0), operand(at, 1), operand(at, 2)
    for start in range(0, rows, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, rows)
        for row in range(start, stop):
            top = splat(np.float32, -math.inf)
            for column in range(0, columns, WIDTH):
                values = read(logits, row, column, columns)
                top = select(leading(columns - column) & (values > top), values, top)
            largest = highest(top)
            poke(place(notes, row, 0), np.float32(0) if is_safe and largest == -math.inf else largest)
        for row in range(start, stop):
            largest, sums = peek(np.float32, place(notes, row, 0)), splat(np.float32, 0)
            for column in range(0, columns, WIDTH):
                shifted = read(logits, row, column, columns) - largest
                weights = exp(shifted)
                sums = sums + _real(weights, columns - column)
                write(out, row, column, columns, shifted if is_log else weights)
            poke(place(notes, row, 0), total(sums))
        for row in range(start, stop):
            normaliser = peek(np.float32, place(notes, row, 0))
            change = np.log(normaliser) if is_log else np.float32(0) if normaliser == 0 else np.float32(1) / normaliser
            for column in range(0, columns, WIDTH):
                values = read(out, row, column, columns)
                write(out, row, column, columns, values - change if is_log else values * change)
    return True


def softmax_backward(at: int) -> bool:
    """Operands: the logits' gradient, the result's gradient, and the result."""
    is_log, columns = word(at, VARIANT) == Softmax.LOG, word(at, COLUMNS)
    out, gradient, result = operand(at, 0), operand(at, 1), operand(at, 2)
    for row in range(word(at, ROWS)):
        sums = splat(np.float32, 0)
        for column in range(0, columns, WIDTH):
            slope = read(gradient, row, column, columns)
            sums = sums + _real(slope if is_log else slope * read(result, row, column, columns), columns - column)
        shared = total(sums)
        for column in range(0, columns, WIDTH):
            slope, values = read(gradient, row, column, columns), read(result, row, column, columns)
            write(out, row, column, columns, slope - exp(values) * shared if is_log else values * (slope - shared))
    return True


def layer_norm(at: int) -> bool:
    """Operands: the result, each row's mean and 1 / std, the input, the gain, the shift, and epsilon."""
    out, means, scales, source = operand(at, 0), operand(at, 1), operand(at, 2), operand(at, 3)
    gain, shift, eps = operand(at, 4), operand(at, 5), peek(np.float32, operand(at, 6)[0])
    rows, columns = word(at, ROWS), word(at, COLUMNS)
    share = np.float32(1 / columns)
    for start in range(0, rows, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, rows)
        for row in range(start, stop):
            sums = splat(np.float32, 0)
            for column in range(0, columns, WIDTH):
                sums = sums + _real(read(source, row, column, columns), columns - column)
            poke(place(means, row, 0), total(sums) * share)
        for row in range(start, stop):
            mean, sums = peek(np.float32, place(means, row, 0)), splat(np.float32, 0)
            for column in range(0, columns, WIDTH):
                centred = _real(read(source, row, column, columns) - mean, columns - column)
                sums = fma(centred, centred, sums)
            poke(place(scales, row, 0), np.float32(1) / np.sqrt(total(sums) * share + eps))
        for row in range(start, stop):
            mean, scale = peek(np.float32, place(means, row, 0)), peek(np.float32, place(scales, row, 0))
            for column in range(0, columns, WIDTH):
                standard = (read(source, row, column, columns) - mean) * scale
                result = fma(standard, read(gain, 0, column, columns), read(shift, 0, column, columns))
                write(out, row, column, columns, result)
    return True


def layer_norm_backward(at: int) -> bool:
    """Operands: the input's gradient; the gain's and the shift's, which are added to; the result's gradient; the input;
    each row's mean and 1 / std; and the gain.
    """
    out, gain_gradient, shift_gradient, gradient = operand(at, 0), operand(at, 1), operand(at, 2), operand(at, 3)
    source, means, scales, gain = operand(at, 4), operand(at, 5), operand(at, 6), operand(at, 7)
    columns = word(at, COLUMNS)
    share = np.float32(1 / columns)
    for row in range(word(at, ROWS)):
        mean, scale = peek(np.float32, place(means, row, 0)), peek(np.float32, place(scales, row, 0))
        sums, aligned = splat(np.float32, 0), splat(np.float32, 0)
        for column in range(0, columns, WIDTH):
            slope, standard = read(gradient, row, column, columns), (read(source, row, column, columns) - mean) * scale
            write(gain_gradient, 0, column, columns, fma(slope, standard, read(gain_gradient, 0, column, columns)))
            write(shift_gradient, 0, column, columns, slope + read(shift_gradient, 0, column, columns))
            gained = slope * read(gain, 0, column, columns)
            sums = sums + _real(gained, columns - column)
            aligned = aligned + _real(gained * standard, columns - column)
        offset, tilt = total(sums) * share, total(aligned) * share
        for column in range(0, columns, WIDTH):
            gained = read(gradient, row, column, columns) * read(gain, 0, column, columns)
            standard = (read(source, row, column, columns) - mean) * scale
            write(out, row, column, columns, (gained - offset - standard * tilt) * scale)
    return True

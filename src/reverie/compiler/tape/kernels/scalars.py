"""The kernel for rarer functions, which works on one element at a time."""

import math
from enum import IntEnum, auto

import numpy as np

from reverie.compiler.tape.kernels.instruction import COLUMNS, EXTRA, ROWS, VARIANT, get, operand, place, put, word
from reverie.compiler.tape.kernels.lanes import peek, poke
from reverie.maths.jit import inline


class Scalar(IntEnum):
    """Functions of a and b, which the C library computes one at a time, in float64."""

    EXP = 0
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    TANH = auto()
    SIGMOID = auto()
    SIN = auto()
    COS = auto()
    ERF = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATANH = auto()
    SINH = auto()
    COSH = auto()
    LGAMMA = auto()
    ATAN2 = auto()
    POW = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()


@inline
def _scalar(function: int, a: float, b: float) -> float:
    if function == Scalar.EXP:
        return math.exp(a)
    if function == Scalar.EXPM1:
        return math.expm1(a)
    if function == Scalar.LOG:
        return math.log(a)
    if function == Scalar.LOG1P:
        return math.log1p(a)
    if function == Scalar.TANH:
        return math.tanh(a)
    if function == Scalar.SIGMOID:
        return 1 / (1 + math.exp(-a))
    if function == Scalar.SIN:
        return math.sin(a)
    if function == Scalar.COS:
        return math.cos(a)
    if function == Scalar.ERF:
        return math.erf(a)
    if function == Scalar.TAN:
        return math.tan(a)
    if function == Scalar.ASIN:
        return math.asin(a)
    if function == Scalar.ACOS:
        return math.acos(a)
    if function == Scalar.ATAN:
        return math.atan(a)
    if function == Scalar.ATANH:
        return math.atanh(a)
    if function == Scalar.SINH:
        return math.sinh(a)
    if function == Scalar.COSH:
        return math.cosh(a)
    if function == Scalar.LGAMMA:
        return math.lgamma(a)
    if function == Scalar.ATAN2:
        return math.atan2(a, b)
    if function == Scalar.POW:
        return math.pow(a, b)
    return a // b if function == Scalar.FLOOR_DIVIDE else a % b


def map_scalars(at: int) -> bool:
    """With `EXTRA` set, it divides int64 tiles exactly, and fails on a divisor of 0."""
    function, out, first, second = word(at, VARIANT), operand(at, 0), operand(at, 1), operand(at, 2)
    for row in range(word(at, ROWS)):
        for column in range(word(at, COLUMNS)):
            if word(at, EXTRA):
                a, b = peek(np.int64, place(first, row, column)), peek(np.int64, place(second, row, column))
                if b == 0:
                    return False
                poke(place(out, row, column), a // b if function == Scalar.FLOOR_DIVIDE else a % b)
            else:
                put(out, row, column, _scalar(function, get(first, row, column), get(second, row, column)))
    return True

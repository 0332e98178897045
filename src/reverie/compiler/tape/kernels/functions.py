"""Transcendental functions on float32 lanes, as polynomials. They treat NaN and infinity as PyTorch does."""

import math
from typing import Any

import numpy as np

from reverie.compiler.tape.kernels.lanes import (
    WIDTH,
    convert,
    floor,
    fma,
    load,
    magnitude,
    peek,
    poke,
    reinterpret,
    rint,
    scratch,
    select,
    store,
    total,
)
from reverie.maths.jit import inline, routine

# ln 2 in two parts, the first with so few bits that multiplying it by an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float32's lowest bits
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -86.5, 89.0
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_LARGEST_ANGLE = 1e8  # beyond it, a float64 has too few digits of π
_LOG2_E = 1 / math.log(2)
_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)


@inline
def clamped(x: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""
    raised = select(x < low, low, x)
    return select(raised > high, high, raised)


@inline
def _split_exp(x: Any) -> tuple[Any, Any]:
    """h and p, with eˣ = 2h (1 + p). It is half the power of two, as the whole one may overflow before eˣ does."""
    rounded = fma(x, _LOG2_E, _ROUNDER)
    power = rounded - _ROUNDER
    r = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    series = fma(fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5)
    return reinterpret((reinterpret(rounded, np.int32) + 126) << 23, np.float32), fma(series, r * r, r)


@inline
def exp(x: Any) -> Any:
    """Results under 3e-38 become 0, as some processors are very slow on denormal numbers."""
    half, rest = _split_exp(clamped(x, _LOWEST_EXPONENT, _HIGHEST_EXPONENT))
    return select(x < _LOWEST_EXPONENT, 0, fma(rest, 2, 2) * half)


@inline
def expm1(x: Any) -> Any:
    """eˣ - 1, also for tiny x."""
    half, rest = _split_exp(clamped(x, _LOWEST_EXPONENT, _HIGHEST_EXPONENT))
    return fma(half, rest, half - 0.5) * 2


@inline
def tanh(x: Any) -> Any:
    """(e²ˣ - 1) / (e²ˣ + 1), which never passes ±1."""
    half, rest = _split_exp(clamped(x + x, -20, 20))
    top = fma(half, rest, half - 0.5)
    return top / (top + 1)


@inline
def sigmoid(x: Any) -> Any:
    """1 / (1 + e⁻ˣ)."""
    return 1 / (1 + exp(0 - x))


@inline
def log(x: Any) -> Any:
    """For x = 2ⁿ m with m in [√½, √2), it is n ln 2 + 2 artanh((m - 1) / (m + 1))."""
    is_denormal = x < 2.0**-126
    bits = reinterpret(select(is_denormal, x * 2.0**23, x), np.int32)
    power = (bits - _ROOT_HALF_BITS) >> 23
    mantissa = reinterpret(bits - (power << 23), np.float32)
    n = convert(power, np.float32) - convert(is_denormal, np.float32) * 23
    s = (mantissa - 1) / (mantissa + 1)
    square = s * s
    series = fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2)
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, s * series))
    result = select(x < math.inf, result, x)
    return select(x > 0, result, select(x == 0, -math.inf, x * math.nan))


@inline
def log1p(x: Any) -> Any:
    """ln(1 + x), with the rounding of that sum divided out."""
    rounded = x + 1
    return select((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


@inline
def erf(x: Any) -> Any:
    """Its Taylor series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun (1964)."""
    square = x * x
    series = fma(
        fma(fma(fma(fma(square, -1 / 1320, 1 / 216), square, -1 / 42), square, 0.1), square, -1 / 3), square, 1
    )
    t = 1 / fma(magnitude(x), 0.3275911, 1)
    tail = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592) * t
    far = 1 - tail * exp(0 - square)
    return select(square < 0.25, x * series * _TWO_OVER_ROOT_PI, select(x < 0, 0 - far, far))


@routine
def _exact_sine(x: Any, half_turns: float) -> Any:
    room = scratch()
    store(room, 4, WIDTH, x)
    for lane in range(WIDTH):
        angle = np.float64(peek(np.float32, room + 4 * lane))
        poke(room + 4 * lane, np.float32(math.cos(angle) if half_turns else math.sin(angle)))
    return load(np.float32, room, 4, WIDTH)


@inline
def sine(x: Any, half_turns: float) -> Any:
    """sin(x + π × `half_turns`), which is 0 or ½. Whole half turns come off in float64."""
    if total(convert(magnitude(x) > _LARGEST_ANGLE, np.int32)):
        return _exact_sine(x, half_turns)
    wide = convert(x, np.float64)
    turns = rint(fma(wide, 1 / math.pi, half_turns))
    r = convert(fma(turns - half_turns, -math.pi, wide), np.float32)
    square = r * r
    series = fma(fma(fma(square, 1 / 6227020800, -1 / 39916800), square, 1 / 362880), square, -1 / 5040)
    value = clamped(fma(fma(fma(series, square, 1 / 120), square, -1 / 6) * square, r, r), -1, 1)
    return select(floor(turns * 0.5) * 2 == turns, value, 0 - value)

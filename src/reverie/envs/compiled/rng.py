"""The generator that a compiled environment draws from, in plain Python. `native_rng` gives the same numbers.

It is SplitMix64 (Steele, Lea and Flood, 2014), whose whole state is one number.
"""

import math
import operator

from reverie.core.seeds import derive_seed

STRIDE = 0x9E3779B97F4A7C15
FIRST_FACTOR = 0xBF58476D1CE4E5B9
SECOND_FACTOR = 0x94D049BB133111EB
ALL_BITS = 2**64 - 1
UNIT = 2.0**-53


def mix(bits: int) -> int:
    """Scrambles 64 bits, one to one."""
    bits = (bits ^ bits >> 30) * FIRST_FACTOR & ALL_BITS
    bits = (bits ^ bits >> 27) * SECOND_FACTOR & ALL_BITS
    return bits ^ bits >> 31


def stream_of(seed: int, row: int) -> int:
    """The key from which the seeds of one environment of a run follow."""
    return mix(derive_seed(seed, "episode") << 32 | row) >> 1


def episode_seed(stream: int, number: int) -> int:
    """The 31-bit seed of a stream's episode."""
    return mix(stream + (number + 1) * STRIDE & ALL_BITS) >> 33


class Rng:
    """NumPy's `random`, `uniform`, `normal` and `integers`, for one number at a time."""

    __slots__ = ("state",)

    def __init__(self, state: int) -> None:
        self.state = state

    def _bits(self) -> int:
        self.state = self.state + STRIDE & ALL_BITS
        return mix(self.state)

    def random(self) -> float:
        """From 0 up to, but not including, 1."""
        return (self._bits() >> 11) * UNIT

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        """From `low` up to `high`."""
        return float(low) + (float(high) - float(low)) * self.random()

    def normal(self, loc: float = 0.0, scale: float = 1.0) -> float:
        """With mean `loc` and standard deviation `scale`, by the Box-Muller transform."""
        if scale < 0:
            raise ValueError("scale < 0")
        radius = math.sqrt(-2.0 * math.log(1.0 - self.random()))
        return float(loc) + float(scale) * (radius * math.cos(math.tau * self.random()))

    def integers(self, low: int, high: int | None = None, endpoint: bool = False) -> int:
        """From `low` up to, but not including, `high`; or from 0 up to `low`."""
        first, end = (0, operator.index(low)) if high is None else (operator.index(low), operator.index(high))
        if end + endpoint <= first:
            raise ValueError("low >= high")
        return first + (self._bits() >> 1) % (end + endpoint - first)

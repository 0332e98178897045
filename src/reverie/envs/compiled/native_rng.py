"""The generator of `rng.py` for compiled code, where it is the address of a row's state."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core.datamodel import models
from numba.extending import register_model

from reverie.envs.compiled.memory import WORD, get_bits, intrinsic, overload_method, put_bits
from reverie.envs.compiled.rng import FIRST_FACTOR, SECOND_FACTOR, STRIDE, UNIT
from reverie.maths.jit import routine

_STRIDE, _FIRST, _SECOND = np.uint64(STRIDE), np.uint64(FIRST_FACTOR), np.uint64(SECOND_FACTOR)
_TAU = math.tau
_REAL = (types.Integer, types.Float, types.Omitted, float)


class Address(types.Type):
    """A type whose values are addresses."""


class RngType(Address):
    """The type of `rng`."""


class AddressModel(models.PrimitiveModel):
    """An address is one 64-bit integer."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, WORD)


register_model(RngType)(AddressModel)


def caster(target: Any) -> Any:
    """A function that gives an address this type."""

    @intrinsic
    def cast(typing: Any, address: Any) -> Any:
        return target(address), lambda context, builder, signature, arguments: arguments[0]

    return cast


as_rng = caster(RngType("rng"))
_address = caster(types.int64)


@routine
def mix(bits: Any) -> Any:
    """Scrambles 64 bits, one to one."""
    bits = (bits ^ bits >> np.uint64(30)) * _FIRST
    bits = (bits ^ bits >> np.uint64(27)) * _SECOND
    return bits ^ bits >> np.uint64(31)


@routine
def episode_seed(stream: int, number: int) -> Any:
    """The 31-bit seed of a stream's episode."""
    return np.int64(mix(np.uint64(stream) + np.uint64(number + 1) * _STRIDE) >> np.uint64(33))


@routine
def _bits(rng: Any) -> Any:
    state = get_bits(_address(rng), 0) + _STRIDE
    put_bits(_address(rng), 0, state)
    return mix(state)


@routine
def _unit(rng: Any) -> Any:
    return np.int64(_bits(rng) >> np.uint64(11)) * UNIT


@overload_method(RngType, "random")
def _random(rng: Any) -> Any:
    return lambda rng: _unit(rng)


@overload_method(RngType, "uniform")
def _uniform(rng: Any, low: Any = 0.0, high: Any = 1.0) -> Any:
    if isinstance(low, _REAL) and isinstance(high, _REAL):
        return lambda rng, low=0.0, high=1.0: np.float64(low) + (np.float64(high) - np.float64(low)) * _unit(rng)
    return None


@overload_method(RngType, "normal")
def _normal(rng: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    def draw(rng: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        if scale < 0:
            raise ValueError("scale < 0")
        radius = math.sqrt(-2.0 * math.log(1.0 - _unit(rng)))
        return np.float64(loc) + np.float64(scale) * (radius * math.cos(_TAU * _unit(rng)))

    return draw if isinstance(loc, _REAL) and isinstance(scale, _REAL) else None


@routine
def _between(rng: Any, first: Any, end: Any) -> Any:
    if end <= first:
        raise ValueError("low >= high")
    return first + np.int64(_bits(rng) >> np.uint64(1)) % (end - first)


@overload_method(RngType, "integers")
def _integers(rng: Any, low: Any, high: Any = None, endpoint: Any = False) -> Any:
    if isinstance(low, types.Integer) and isinstance(high, types.Integer):
        return lambda rng, low, high=None, endpoint=False: _between(rng, np.int64(low), np.int64(high) + endpoint)
    if isinstance(low, types.Integer) and (high is None or isinstance(high, types.NoneType | types.Omitted)):
        return lambda rng, low, high=None, endpoint=False: _between(rng, np.int64(0), np.int64(low) + endpoint)
    return None

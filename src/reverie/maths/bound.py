"""A kernel with fixed arguments, as a C function that another kernel can call."""

import functools
import hashlib
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from reverie.maths.jit import address_of


class Call(NamedTuple):
    """`function(argument)` takes and gives an int64."""

    function: int
    argument: int
    held: Any = None  # what the argument points at

    def number(self, index: int) -> np.ndarray:
        """Where that argument of `bind`, a float, lies. What is written there holds from the next call."""
        words, arguments = self.held
        start = sum(len(_words(each)) for each in arguments[:index])
        return words[start : start + 1].view(np.float64)  # type: ignore[no-any-return]


def _words(value: Any) -> list[int]:
    """As numba lays it out. An array has no owner, so numba counts no references to it."""
    if isinstance(value, np.ndarray):
        return [0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides]
    return [*struct.unpack("q", struct.pack("d", value))] if isinstance(value, float) else [int(value)]


@functools.cache
def _caller(kernel: Any, kinds: Any) -> Callable[[int], bool]:
    @numba.extending.intrinsic
    def arguments_at(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return context.unpack_value(
                builder, kinds, builder.inttoptr(values[0], context.get_data_type(kinds).as_pointer())
            )

        return kinds(numba.int64), generate

    def call(address: int) -> bool:
        kernel(*arguments_at(address))  # type: ignore[call-arg]
        return False

    call.__qualname__ = f"{kernel.__name__}_{hashlib.sha256(str(kinds).encode()).hexdigest()[:12]}"
    call.beside = kernel.py_func  # type: ignore[attr-defined]
    return call


def bind(kernel: Any, *arguments: np.ndarray | int | float) -> Call:
    """The arrays must stay where they are. The call gives 0."""
    kinds = numba.types.Tuple([numba.typeof(each) for each in arguments])
    words = np.array([word for each in arguments for word in _words(each)], np.int64)
    return Call(address_of(_caller(kernel, kinds)), words.ctypes.data, (words, arguments))

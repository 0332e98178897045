"""Reads, writes and calls at plain addresses. Without arrays to count references to, a row's step costs nanoseconds."""

import ctypes
import functools
from typing import Any, cast

import llvmlite.binding
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic
# Unless it is told not to, numba requires an implementation to repeat the annotations of its overload.
overload: Any = functools.partial(extending.overload, strict=False)
overload_method: Any = functools.partial(cast(Any, extending.overload_method), strict=False)

WORD = ir.IntType(64)
BYTES = ir.IntType(8).as_pointer()
OWNER = types.MemInfoPointer(types.voidptr)
_FLAG_SYMBOL = "reverie_interrupt_environment"

interruption = ctypes.c_int64(0)  # while it is set, every loop in an environment's code raises
llvmlite.binding.add_symbol(_FLAG_SYMBOL, ctypes.addressof(interruption))


def pointer(builder: Any, address: Any, offset: int, item: Any) -> Any:
    """An LLVM pointer to an `item` so many bytes past an address."""
    return builder.inttoptr(builder.add(address, WORD(offset)), item.as_pointer())


def _item(context: Any, builder: Any, address: Any, index: Any, dtype: Any) -> Any:
    return builder.gep(builder.inttoptr(address, context.get_data_type(dtype).as_pointer()), [index])


def reader(dtype: Any) -> Any:
    """A function `(address, index)` that reads an item of this type."""

    @intrinsic
    def read(typing: Any, address: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(_item(context, builder, arguments[0], arguments[1], dtype))

        return dtype(types.int64, types.int64), generate

    return read


def writer(dtype: Any, *, is_volatile: bool = False) -> Any:
    """A function `(address, index, value)` that writes one. Another thread can watch a volatile one."""

    @intrinsic
    def write(typing: Any, address: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            item = _item(context, builder, arguments[0], arguments[1], dtype)
            converted = context.cast(builder, arguments[2], value, dtype)
            builder.store_atomic(converted, item, "monotonic", 8) if is_volatile else builder.store(converted, item)
            return context.get_dummy_value()

        return types.none(types.int64, types.int64, value), generate

    return write


get, put = reader(types.int64), writer(types.int64)
get_bits, put_bits = reader(types.uint64), writer(types.uint64)
get_double, put_double = reader(types.float64), writer(types.float64)
get_float, put_float = reader(types.float32), writer(types.float32)
get_byte, put_byte = reader(types.uint8), writer(types.uint8)
publish = writer(types.int64, is_volatile=True)


@intrinsic
def copy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """Copies so many bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin = (builder.inttoptr(each, BYTES) for each in arguments[:2])
        cgutils.raw_memcpy(builder, to, origin, arguments[2], 1)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), generate


@intrinsic
def clear(typing: Any, target: Any, size: Any) -> Any:
    """Sets so many bytes to zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cgutils.memset(builder, builder.inttoptr(arguments[0], BYTES), arguments[1], 0)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), generate


@intrinsic
def release(typing: Any, owner: Any) -> Any:
    """Gives up a reference to an array that numba has allocated."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        context.nrt.decref(builder, OWNER, builder.inttoptr(arguments[0], BYTES))
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic
def call_at(typing: Any, function: Any, exception: Any, request: Any, row: Any, exchange: Any) -> Any:
    """Calls a numba function of three integers, and returns whether it raised. It leaves what at `exception`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [WORD.as_pointer(), WORD.as_pointer(), WORD, WORD, WORD])
        outputs = [cgutils.alloca_once(builder, WORD), pointer(builder, arguments[1], 0, WORD)]
        status = builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), [*outputs, *arguments[2:]])
        return builder.icmp_signed("!=", status, status.type(0))

    return types.boolean(*[types.int64] * 5), generate


def interruption_at(place: Any) -> Any:
    """A function that raises, as from that place in the user's code, if `interruption` is set."""

    @intrinsic
    def check(typing: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            flag = builder.module.globals.get(_FLAG_SYMBOL) or ir.GlobalVariable(builder.module, WORD, _FLAG_SYMBOL)
            is_set = builder.icmp_signed("!=", builder.load_atomic(flag, "monotonic", 8), WORD(0))
            with builder.if_then(is_set, likely=False):
                context.call_conv.return_user_exc(builder, InterruptedError, (), loc=place, func_name="loop")
            return context.get_dummy_value()

        return types.none(), generate

    return check

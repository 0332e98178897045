"""Sixteen numbers as one value in numba, with the usual operators, and raw memory to load them from.

LLVM maps them to whatever vector registers the processor has. Left to vectorise plain loops, it would run short rows
one number at a time, and could not speed up a sum without fastmath.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 16
HAS_WIDE_REGISTERS = bool(binding.get_host_cpu_features().get("avx512f"))  # one of them holds all the lanes
intrinsic: Any = extending.intrinsic  # its callers leave out the first parameter, which mypy cannot know
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Lanes(types.Type):
    """The numba type of `WIDTH` numbers of one dtype. A comparison gives lanes of booleans."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), WIDTH))


def indices(values: Any) -> ir.Constant:
    """A constant vector of int32s, for a shuffle."""
    values = list(values)
    return ir.Constant(ir.VectorType(_I32, len(values)), values)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, width: int = WIDTH) -> ir.Value:
    """Emits one number in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, width), None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, _I32(0)), empty, indices([0] * width))


def _as_lanes(context: Any, builder: ir.IRBuilder, value: ir.Value, given: types.Type, lanes: Lanes) -> ir.Value:
    """A plain number takes the dtype of the lanes that it meets."""
    return value if isinstance(given, Lanes) else broadcast(builder, context.cast(builder, value, given, lanes.dtype))


def _lanes_among(*given: types.Type) -> Any:
    found = {each for each in given if isinstance(each, Lanes)}
    return found.pop() if len(found) == 1 else None


def call_llvm(builder: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emits a call of one of LLVM's own functions."""
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _suffix(dtype: Any) -> str:
    return f"v{WIDTH}{'f' if isinstance(dtype, types.Float) else 'i'}{dtype.bitwidth}"


def _define_operator(function: Callable[..., Any], on_floats: str, on_integers: str, symbol: str = "") -> None:
    @type_callable(function)
    def infer(context: Any) -> Any:
        def typer(first, second):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  numba reads the signature.
            lanes = _lanes_among(first, second)
            return lanes and (Lanes(types.boolean) if symbol else lanes)

        return typer

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        lanes = _lanes_among(*signature.args)
        operands = [_as_lanes(context, builder, *pair, lanes) for pair in zip(values, signature.args, strict=True)]
        emit = getattr(builder, on_floats if isinstance(lanes.dtype, types.Float) else on_integers)
        return emit(symbol, *operands) if symbol else emit(*operands)

    for pair in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *pair)(generate)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "")
_define_operator(operator.and_, "", "and_")
_define_operator(operator.or_, "", "or_")
_define_operator(operator.lshift, "", "shl")
_define_operator(operator.rshift, "", "ashr")
_define_operator(operator.lt, "fcmp_ordered", "icmp_signed", "<")
_define_operator(operator.le, "fcmp_ordered", "icmp_signed", "<=")
_define_operator(operator.gt, "fcmp_ordered", "icmp_signed", ">")
_define_operator(operator.ge, "fcmp_ordered", "icmp_signed", ">=")
_define_operator(operator.eq, "fcmp_ordered", "icmp_signed", "==")
_define_operator(operator.ne, "fcmp_unordered", "icmp_signed", "!=")


def _llvm_function(name: str) -> Any:
    @intrinsic
    def function(typing: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            return call_llvm(builder, f"llvm.{name}.{_suffix(lanes.dtype)}", values[0].type, *values)

        return lanes(lanes), generate

    return function


sqrt, floor, rint, magnitude = map(_llvm_function, ("sqrt", "floor", "rint", "fabs"))


@intrinsic
def fma(typing: Any, first: Any, second: Any, third: Any) -> Any:
    """first × second + third, in one instruction where the processor has one."""
    lanes = _lanes_among(first, second, third)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        operands = [_as_lanes(context, builder, *pair, lanes) for pair in zip(values, signature.args, strict=True)]
        return call_llvm(builder, f"llvm.fmuladd.{_suffix(lanes.dtype)}", operands[0].type, *operands)

    return lanes(first, second, third), generate


@intrinsic
def select(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the lanes where `mask` holds. One of the two may be a plain number."""
    lanes = _lanes_among(chosen, otherwise)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(_as_lanes(context, builder, *pair, lanes) for pair in pairs))

    return lanes(mask, chosen, otherwise), generate


@intrinsic
def splat(typing: Any, dtype: Any, number: Any) -> Any:
    """The number in every lane."""
    lanes = Lanes(dtype.instance_type)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return _as_lanes(context, builder, values[1], number, lanes)

    return lanes(dtype, number), generate


def leading_mask(builder: ir.IRBuilder, count: ir.Value, width: int = WIDTH) -> ir.Value:
    """Emits the mask of the first `count` lanes."""
    capped = builder.select(builder.icmp_signed("<", count, _I64(WIDTH)), count, _I64(WIDTH))
    return builder.icmp_signed("<", indices(range(width)), broadcast(builder, builder.trunc(capped, _I32), width))


@intrinsic
def leading(typing: Any, count: Any) -> Any:
    """The mask of the first `count` lanes."""
    return Lanes(types.boolean)(types.int64), lambda context, builder, signature, values: leading_mask(builder, *values)


@intrinsic
def convert(typing: Any, lanes: Any, dtype: Any) -> Any:
    """As a C cast would. A float that no int64 holds becomes the lowest one, as in PyTorch."""
    source, target = lanes.dtype, dtype.instance_type

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        value, result = values[0], context.get_value_type(Lanes(target))
        if source == target:
            return value
        is_signed = getattr(source, "signed", False)
        if isinstance(target, types.Float):
            if isinstance(source, types.Float):
                return (builder.fpext if target.bitwidth > source.bitwidth else builder.fptrunc)(value, result)
            return (builder.sitofp if is_signed else builder.uitofp)(value, result)
        if isinstance(source, types.Float):
            size = call_llvm(builder, f"llvm.fabs.{_suffix(source)}", value.type, value)
            fits = builder.fcmp_ordered("<", size, broadcast(builder, value.type.element(2.0**63)))
            whole = builder.fptosi(value, ir.VectorType(_I64, WIDTH))
            value = builder.select(fits, whole, broadcast(builder, _I64(-(2**63))))
        if value.type.element.width < target.bitwidth:
            return (builder.sext if is_signed else builder.zext)(value, result)
        return builder.trunc(value, result)

    return Lanes(target)(lanes, dtype), generate


@intrinsic
def reinterpret(typing: Any, lanes: Any, dtype: Any) -> Any:
    """The same bits, as another dtype of the same size."""
    result = Lanes(dtype.instance_type)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(lanes, dtype), generate


def _fold(symbol: str) -> Any:
    """All lanes to one number, by halves, and so in a fixed order."""

    @intrinsic
    def fold(typing: Any, lanes: Any) -> Any:
        is_float = isinstance(lanes.dtype, types.Float)

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            value = values[0]
            while half := value.type.count // 2:
                low, high = (builder.shuffle_vector(value, value, indices(range(n, n + half))) for n in (0, half))
                if symbol == "+":
                    value = (builder.fadd if is_float else builder.add)(low, high)
                else:
                    wins = (builder.fcmp_ordered if is_float else builder.icmp_signed)(symbol, low, high)
                    value = builder.select(wins, low, high)
            return builder.extract_element(value, _I32(0))

        return lanes.dtype(lanes), generate

    return fold


total, highest, lowest = map(_fold, "+><")  # the last two may pass over a NaN


def pointer(builder: ir.IRBuilder, address: ir.Value, to: ir.Type) -> ir.Value:
    """Emits an address as a pointer."""
    return builder.inttoptr(address, to.as_pointer())


def _lane_pointers(builder: ir.IRBuilder, values: Any, element: ir.Type) -> list[ir.Value]:
    """Lanes past `count` point at the last real element, which needs no branch and touches no other memory."""
    address, stride, count = values[:3]
    last = builder.sub(count, _I64(1))
    places = [builder.select(builder.icmp_signed("<", _I64(n), last), _I64(n), last) for n in range(WIDTH)]
    return [pointer(builder, builder.add(address, builder.mul(place, stride)), element) for place in places]


@intrinsic
def load(typing: Any, dtype: Any, address: Any, stride: Any, count: Any) -> Any:
    """Up to `count` numbers that lie `stride` bytes apart. The lanes after them hold anything."""
    number = dtype.instance_type

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        _, address, stride, count = values
        vector, size = context.get_value_type(Lanes(number)), number.bitwidth // 8
        result = cgutils.alloca_once(builder, vector)
        with builder.if_else(builder.icmp_signed("==", stride, _I64(size)), likely=True) as (dense, sparse):
            with dense, builder.if_else(builder.icmp_signed(">=", count, _I64(WIDTH))) as (whole, part):
                with whole:
                    builder.store(builder.load(pointer(builder, address, vector), align=size), result)
                with part:
                    arguments = (
                        pointer(builder, address, vector),
                        _I32(size),
                        leading_mask(builder, count),
                        vector(None),
                    )
                    builder.store(
                        call_llvm(builder, f"llvm.masked.load.{_suffix(number)}.p0", vector, *arguments), result
                    )
            with sparse, builder.if_else(builder.icmp_signed("==", stride, _I64(0))) as (same, spread):
                with same:
                    builder.store(broadcast(builder, builder.load(pointer(builder, address, vector.element))), result)
                with spread:
                    lanes = vector(None)
                    for lane, place in enumerate(_lane_pointers(builder, values[1:], vector.element)):
                        lanes = builder.insert_element(lanes, builder.load(place), _I32(lane))
                    builder.store(lanes, result)
        return builder.load(result)

    return Lanes(number)(dtype, types.int64, types.int64, types.int64), generate


def store_leading(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, lanes: ir.Value, element: str) -> None:
    """Emits a store of up to `count` lanes, whose type LLVM calls `element`, such as f32."""
    width, size = lanes.type.count, int(element[1:]) // 8
    if HAS_WIDE_REGISTERS:
        arguments = (lanes, pointer(builder, address, lanes.type), _I32(size), leading_mask(builder, count, width))
        call_llvm(builder, f"llvm.masked.store.v{width}{element}.p0", ir.VoidType(), *arguments)
        return
    # Elsewhere a masked store can cost as much as forty plain ones. So each bit of the count stores its share.
    count = builder.select(builder.icmp_signed("<", count, _I64(width)), count, _I64(width))
    rest, place = cgutils.alloca_once_value(builder, lanes), cgutils.alloca_once_value(builder, address)
    for share in (width >> shift for shift in range(width.bit_length())):
        with builder.if_then(builder.icmp_signed("!=", builder.and_(count, _I64(share)), _I64(0))):
            values, target = builder.load(rest), builder.load(place)
            first = builder.shuffle_vector(values, values, indices(range(share)))
            builder.store(first, pointer(builder, target, first.type), align=size)
            builder.store(builder.shuffle_vector(values, values, indices(range(share, share + width))), rest)
            builder.store(builder.add(target, _I64(share * size)), place)


@intrinsic
def store(typing: Any, address: Any, stride: Any, count: Any, lanes: Any) -> Any:
    """Writes up to `count` lanes, `stride` bytes apart."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        address, stride, count, value = values
        size = lanes.dtype.bitwidth // 8
        with builder.if_else(builder.icmp_signed("==", stride, _I64(size)), likely=True) as (dense, sparse):
            with dense, builder.if_else(builder.icmp_signed(">=", count, _I64(WIDTH))) as (whole, part):
                with whole:
                    builder.store(value, pointer(builder, address, value.type), align=size)
                with part:
                    store_leading(builder, address, count, value, _suffix(lanes.dtype).removeprefix(f"v{WIDTH}"))
            with sparse:
                pointers = _lane_pointers(builder, values, value.type.element)
                for lane in reversed(range(WIDTH)):  # so that the last real lane overwrites those after it
                    builder.store(builder.extract_element(value, _I32(lane)), pointers[lane])

    return types.void(types.int64, types.int64, types.int64, lanes), generate


@intrinsic
def peek(typing: Any, dtype: Any, address: Any) -> Any:
    """The one number at an address."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load(pointer(builder, values[1], context.get_value_type(dtype.instance_type)))

    return dtype.instance_type(dtype, types.int64), generate


@intrinsic
def poke(typing: Any, address: Any, number: Any) -> Any:
    """Writes one number, in its own dtype."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.store(values[1], pointer(builder, values[0], values[1].type))

    return types.void(types.int64, number), generate


@intrinsic
def scratch(typing: Any) -> Any:
    """The address of room for three sets of float32 lanes, which lasts until the calling routine returns."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.VectorType(ir.FloatType(), WIDTH), size=3), _I64)

    return types.int64(), generate


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, length: Any) -> Any:
    """The two may overlap."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        to, of = (pointer(builder, each, ir.IntType(8)) for each in values[:2])
        cgutils.raw_memmove(builder, to, of, values[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def call(typing: Any, function: Any, argument: Any) -> Any:
    """Calls the C function at an address, which takes and gives an int64."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.call(pointer(builder, values[0], ir.FunctionType(_I64, [_I64])), values[1:])

    return types.int64(types.int64, types.int64), generate


@intrinsic
def call_with_pointers(typing: Any, function: Any, addresses: Any) -> Any:
    """Calls the C function at an address, as Fortran's BLAS wants it: every argument by reference."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        pointers = [pointer(builder, each, ir.IntType(8)) for each in cgutils.unpack_tuple(builder, values[1])]
        prototype = ir.FunctionType(ir.VoidType(), [each.type for each in pointers])
        builder.call(pointer(builder, values[0], prototype), pointers)

    return types.void(types.int64, addresses), generate

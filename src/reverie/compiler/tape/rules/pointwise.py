"""Rules for operations that work element by element. Each writes its result last, so it may also be an input."""

import functools
import math
from typing import Any

import torch

from reverie.compiler.tape.kernels.instruction import Kernel
from reverie.compiler.tape.kernels.pointwise import Map
from reverie.compiler.tape.kernels.scalars import Scalar
from reverie.compiler.tape.rules.registry import in_float32, rule
from reverie.compiler.tape.table import NoKernel, Operand, Table
from reverie.compiler.tracing.trace import View


def _scalar(function: Scalar, table: Table, out: View, first: Operand, second: Operand = 0) -> None:
    table.over_elements(Kernel.SCALAR, function, out, table.view(first, out.dtype), table.view(second, out.dtype))


def _direct(function: Map, table: Table, out: View, *operands: Operand) -> None:
    if function >= Map.EXP and out.dtype != torch.float32:
        _scalar(Scalar[function.name], table, out, *operands)
    elif function >= Map.DIVIDE and not out.dtype.is_floating_point:  # rounding a whole number
        table.copy(out, operands[0])
    else:
        table.write(out, function, *operands)


_DIRECT = {name: Map[name.upper()] for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "erf")}
_DIRECT |= {name: Map[name.upper()] for name in ("sqrt", "rsqrt", "floor", "abs", "sign", "maximum", "minimum", "lerp")}
_DIRECT |= {"mul": Map.MULTIPLY, "sgn": Map.SIGN, "round.default": Map.ROUND, "where.self": Map.WHERE}
_DIRECT |= {"clamp_min": Map.MAXIMUM, "clamp_max": Map.MINIMUM, "threshold_backward": Map.ZERO_UP_TO}
_DIRECT |= {"tanh_backward": Map.TANH_SLOPE, "sigmoid_backward": Map.SIGMOID_SLOPE}
for _name, _function in _DIRECT.items():
    rule(_name)(functools.partial(_direct, _function))
for _name, _function in {"silu": Map.SILU, "silu_backward": Map.SILU_SLOPE}.items():
    rule(_name, when=in_float32)(functools.partial(_direct, _function))
for _name in ("tan", "asin", "acos", "atan", "atanh", "sinh", "cosh", "lgamma", "atan2"):
    rule(_name)(functools.partial(_scalar, Scalar[_name.upper()]))


@rule("add")
def _add(table: Table, out: View, first: Operand, second: Operand, alpha: float = 1) -> None:
    if alpha == 1:
        table.write(out, Map.ADD, first, second)
    else:
        table.write(out, Map.MULTIPLY_ADD, second, alpha, first)


@rule("sub")
def _subtract(table: Table, out: View, first: Operand, second: Operand, alpha: float = 1) -> None:
    if alpha == 1:
        table.write(out, Map.SUBTRACT, first, second)
    else:
        _add(table, out, first, second, -alpha)


@rule("rsub")
def _subtract_from(table: Table, out: View, first: Operand, second: Operand, alpha: float = 1) -> None:
    _subtract(table, out, second, first, alpha)


@rule("neg")
def _negate(table: Table, out: View, source: View) -> None:
    table.write(out, Map.MULTIPLY, source, -1)


@rule("reciprocal")
def _reciprocal(table: Table, out: View, source: View) -> None:
    table.write(out, Map.DIVIDE, 1, source)


def _whole_division(function: Scalar, table: Table, out: View, first: Operand, second: Operand) -> None:
    if out.dtype.is_floating_point:
        _scalar(function, table, out, first, second)
    elif out.dtype == torch.int64:
        operands = (table.dense(table.view(each, out.dtype), out.dtype) for each in (first, second))
        table.over_elements(Kernel.SCALAR, function, out, *operands).extra = 1
    else:
        raise NoKernel


rule("floor_divide")(functools.partial(_whole_division, Scalar.FLOOR_DIVIDE))
rule("remainder")(functools.partial(_whole_division, Scalar.REMAINDER))


@rule("div", when=lambda *_, rounding_mode=None: rounding_mode != "trunc")
def _divide(table: Table, out: View, first: Operand, second: Operand, rounding_mode: str | None = None) -> None:
    if rounding_mode:
        _whole_division(Scalar.FLOOR_DIVIDE, table, out, first, second)
    else:
        table.write(out, Map.DIVIDE, first, second)


@rule("pow")
def _power(table: Table, out: View, base: Operand, exponent: Operand) -> None:
    if exponent in (0, 1):
        table.copy(out, base if exponent else 1)
    elif exponent in (2, 3):
        table.write(out, Map.MULTIPLY, base, base if exponent == 2 else table.compute(out, Map.MULTIPLY, base, base))
    elif not out.dtype.is_floating_point:
        raise NoKernel
    elif exponent in (0.5, -0.5):
        table.write(out, Map.SQRT if exponent == 0.5 else Map.RSQRT, base)
    elif exponent in (-1, -2):
        table.write(out, Map.DIVIDE, 1, base if exponent == -1 else table.compute(out, Map.MULTIPLY, base, base))
    else:
        _scalar(Scalar.POW, table, out, base, exponent)


@rule("log2")
def _logarithm(table: Table, out: View, source: View, base: float = 2) -> None:
    natural = View.new(out.shape, out.dtype)
    _direct(Map.LOG, table, natural, source)
    table.write(out, Map.DIVIDE, natural, math.log(base))


rule("log10")(functools.partial(_logarithm, base=10))


@rule("ceil", when=lambda source: source.dtype.is_floating_point)
def _ceil(table: Table, out: View, source: View) -> None:
    _negate(table, out, table.compute(out, Map.FLOOR, table.compute(out, Map.MULTIPLY, source, -1)))


@rule("trunc", when=lambda source: source.dtype.is_floating_point)
def _truncate(table: Table, out: View, source: View) -> None:
    size = table.compute(out, Map.FLOOR, table.compute(out, Map.ABS, source))
    table.write(out, Map.MULTIPLY, size, table.compute(out, Map.SIGN, source))


@rule("addcmul")
def _add_product(table: Table, out: View, start: View, first: View, second: View, value: float = 1) -> None:
    scaled = first if value == 1 else table.compute(out, Map.MULTIPLY, first, value)
    table.write(out, Map.MULTIPLY_ADD, scaled, second, start)


@rule("addcdiv")
def _add_quotient(table: Table, out: View, start: View, first: View, second: View, value: float = 1) -> None:
    scaled = first if value == 1 else table.compute(out, Map.MULTIPLY, first, value)
    table.write(out, Map.ADD, start, table.compute(out, Map.DIVIDE, scaled, second))


@rule("clamp")
def _clamp(table: Table, out: View, source: View, min: Operand | None = None, max: Operand | None = None) -> None:
    if min is not None and max is not None:
        table.write(out, Map.CLAMP, source, min, max)
    elif min is not None:
        table.write(out, Map.MAXIMUM, source, min)
    elif max is not None:
        table.write(out, Map.MINIMUM, source, max)


@rule("hardtanh")
def _hardtanh(table: Table, out: View, source: View, min_val: float = -1, max_val: float = 1) -> None:
    table.write(out, Map.CLAMP, source, min_val, max_val)


@rule("relu")
def _relu(table: Table, out: View, source: View) -> None:
    table.write(out, Map.MAXIMUM, source, 0)


@rule("elu", when=lambda source, alpha=1, *scales: in_float32(source) and all(scale == 1 for scale in scales))
def _elu(table: Table, out: View, source: View, alpha: float = 1, *_: float) -> None:
    table.write(out, Map.ELU, source, alpha)


@rule("elu_backward", when=lambda gradient, _, *options: in_float32(gradient) and options[:3] == (1, 1, False))
def _elu_backward(table: Table, out: View, gradient: View, alpha: float, *others: Any) -> None:
    table.write(out, Map.ELU_SLOPE, gradient, others[-1], alpha)


@rule("gelu", "gelu_backward", when=lambda *views, approximate="none": in_float32(*views) and approximate == "none")
def _gelu(table: Table, out: View, *operands: View, approximate: str = "none") -> None:
    table.write(out, Map.GELU if len(operands) == 1 else Map.GELU_SLOPE, *operands)


@rule("masked_fill")
def _masked_fill(table: Table, out: View, source: View, mask: View, value: Operand) -> None:
    table.write(out, Map.WHERE, mask, value, source)


@rule("nan_to_num", when=lambda source, *_, **__: source.dtype.is_floating_point)
def _nan_to_num(table: Table, out: View, source: View, nan: Any = None, posinf: Any = None, neginf: Any = None) -> None:
    if posinf is not None or neginf is not None:
        raise NoKernel
    largest = torch.finfo(out.dtype).max
    finite = table.compute(out, Map.CLAMP, source, -largest, largest)
    table.write(out, Map.WHERE, table.compute(out, Map.EQUAL, source, source), finite, nan or 0)


@rule("xlogy", when=in_float32)
def _xlogy(table: Table, out: View, first: Operand, second: Operand) -> None:
    product = table.compute(out, Map.MULTIPLY, first, table.compute(out, Map.LOG, second))
    zero = table.compute(out, Map.WHERE, table.compute(out, Map.EQUAL, second, second), 0, math.nan)
    table.write(out, Map.WHERE, first, product, zero)


def _common_dtype(first: View, second: Operand) -> torch.dtype:
    """By PyTorch's rules, in which a number or a tensor without axes counts for less."""
    if isinstance(second, View) and first.dtype == second.dtype:
        return first.dtype
    like: list[Any] = [
        torch.empty((0,) * bool(each.shape), dtype=each.dtype) if isinstance(each, View) else each
        for each in (first, second)
    ]
    return torch.result_type(*like)


def _compare(function: Map, is_swapped: bool, table: Table, out: View, first: View, second: Operand) -> None:
    operands = (second, first) if is_swapped else (first, second)
    table.write(out, function, *operands, dtype=_common_dtype(first, second))


for _name, _function in {"lt": Map.LESS, "le": Map.AT_MOST, "eq": Map.EQUAL, "ne": Map.UNEQUAL}.items():
    rule(_name)(functools.partial(_compare, _function, False))
for _name, _function in {"gt": Map.LESS, "ge": Map.AT_MOST}.items():
    rule(_name)(functools.partial(_compare, _function, True))


@rule("isnan")
def _is_nan(table: Table, out: View, source: View) -> None:
    _compare(Map.UNEQUAL, False, table, out, source, source)


def _are_flags(*operands: Any) -> bool:
    return all(getattr(each, "dtype", None) == torch.bool for each in operands)


for _name, _function in {"and": Map.MINIMUM, "or": Map.MAXIMUM, "xor": Map.UNEQUAL}.items():
    rule(f"logical_{_name}", f"bitwise_{_name}", when=_are_flags)(functools.partial(_direct, _function))


@rule("logical_not", "bitwise_not", when=_are_flags)
def _not(table: Table, out: View, source: View) -> None:
    table.write(out, Map.EQUAL, source, 0)

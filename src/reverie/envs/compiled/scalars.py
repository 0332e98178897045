"""Arithmetic on single numbers. numba does it alike for NumPy's and Python's own, and lets both wrap around."""

import operator
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core import ir
from numba.core.ir_utils import build_definitions
from numba.core.lowering import Lower
from numba.np.numpy_support import as_dtype

from reverie.envs.compiled import integers
from reverie.envs.compiled.refusal import Refusal
from reverie.envs.compiled.stand_ins import NUMBERS


class ScalarLower(Lower):
    """Generates a function's machine code, once its types are known."""

    def init(self) -> None:
        """A hook of numba's."""
        super().init()
        self._definitions = build_definitions(self.blocks)
        self._from_numpy: dict[str, Any] = {}

    def _numpy_type(self, variable: Any) -> Any:
        """Its type in plain Python, if it is certain to be one of NumPy's numbers there. Otherwise None."""
        name = variable.name
        if name not in self._from_numpy:
            self._from_numpy[name] = None
            kind, values = self.typeof(name), self._definitions.get(name, ())
            if isinstance(kind, types.Integer) and as_dtype(kind).itemsize < 8:
                self._from_numpy[name] = kind
            elif isinstance(kind, NUMBERS) and len(values) == 1:
                self._from_numpy[name] = self._numpy_result(values[0], kind)
        return self._from_numpy[name]

    def _numpy_result(self, value: Any, kind: Any) -> Any:
        if not isinstance(value, ir.Expr):
            return self._numpy_type(value) if isinstance(value, ir.Var) else None
        if value.op in ("getitem", "static_getitem"):
            return kind if isinstance(self.typeof(value.value.name), types.Array) else None
        if value.op == "call":
            function: Any = self.typeof(value.func.name)
            module = getattr(getattr(function, "typing_key", None), "__module__", None) or ""
            is_numpys = isinstance(getattr(function, "this", None), types.Array) or module.startswith("numpy")
            return kind if is_numpys or isinstance(getattr(function, "typing_key", None), np.ufunc) else None
        if value.op not in ("binop", "inplace_binop") or value.fn in (operator.contains, operator.is_, operator.is_not):
            return None
        sides = [value.lhs, value.rhs]
        found = [each for each in map(self._numpy_type, sides) if each]
        written_out = sum(isinstance(self.typeof(side.name), types.IntegerLiteral) for side in sides)
        if isinstance(kind, types.Integer) and found and len(found) + written_out == 2:
            return from_dtype(np.result_type(*map(as_dtype, found), *[0] * written_out))
        return kind if found else None

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        """Follows NumPy in a division by zero, raises where that would overflow, and refuses what is ambiguous."""
        is_inversion = expr.op == "unary" and expr.fn is operator.invert
        if is_inversion and isinstance(resty, types.Boolean) and not self._numpy_type(expr.value):
            raise Refusal.at(expr.loc, "in Python, ~True is -2. Write 'not'")
        if expr.op == "unary" and expr.fn is operator.neg and self._are_whole(resty, expr.value):
            return self._checked(operator.sub, expr, self.context.get_constant(resty, 0), self._whole(expr.value))
        if expr.op not in ("binop", "inplace_binop") or not isinstance(resty, types.Integer | types.Float):
            return super().lower_expr(resty, expr)
        kind = self._numpy_result(expr, resty)
        are_flags = all(isinstance(self.typeof(side.name), types.Boolean) for side in (expr.lhs, expr.rhs))
        if kind and are_flags and expr.fn in (operator.add, operator.iadd, operator.sub, operator.isub):
            raise Refusal.at(expr.loc, "NumPy does not count with its own True and False. Put int() around each")
        if kind and expr.fn in (operator.truediv, operator.itruediv):
            sides = (expr.lhs.name, expr.rhs.name)
            return self.builder.fdiv(
                *(self.context.cast(self.builder, self.loadvar(side), self.typeof(side), resty) for side in sides)
            )
        function = expr.immutable_fn if expr.op == "inplace_binop" else expr.fn
        if function in integers.OPERATORS and self._are_whole(resty, expr.lhs, expr.rhs):
            result = self._checked(function, expr, self._whole(expr.lhs), self._whole(expr.rhs))
        else:
            result = super().lower_expr(resty, expr)
        if isinstance(kind, types.Integer) and as_dtype(kind).itemsize < as_dtype(resty).itemsize:
            kept = self.context.cast(self.builder, self.context.cast(self.builder, result, resty, kind), kind, resty)
            with self.builder.if_then(self.builder.icmp_signed("!=", kept, result), likely=False):
                problem = f"the result does not fit into {kind}, so NumPy would wrap it around. Use int() first"
                self.return_exception(OverflowError, (problem,), loc=expr.loc)
        return result

    def _are_whole(self, resty: Any, *variables: Any) -> bool:
        """Whether these and the result are int64, or fit into it. A uint64 wraps around in plain Python too."""
        kinds = [types.unliteral(self.typeof(each.name)) for each in variables]
        are_integers = all(isinstance(each, types.Integer | types.Boolean) for each in kinds)
        return bool(resty == types.int64 and are_integers and types.uint64 not in kinds)

    def _whole(self, variable: Any) -> Any:
        return self.context.cast(self.builder, self.loadvar(variable.name), self.typeof(variable.name), types.int64)

    def _checked(self, function: Any, expr: Any, *sides: Any) -> Any:
        result, has_overflowed = integers.apply(self.context, self.builder, function, *sides)
        with self.builder.if_then(has_overflowed, likely=False):
            self.return_exception(OverflowError, (integers.TOO_LARGE,), loc=expr.loc)
        return result

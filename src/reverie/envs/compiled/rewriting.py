"""Rewrites numba's form of one of the user's functions, so that ordinary Python on `self` compiles.

It works from the loaded bytecode. So it needs no source file, and never compiles a text that was edited after import.
"""

import functools
import operator
from collections.abc import Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
from numba.core import ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.ir_utils import build_definitions
from numba.core.postproc import PostProcessor
from numba.core.registry import cpu_target

from reverie.envs.compiled import access, stand_ins, writing
from reverie.envs.compiled.assignments import Assignment
from reverie.envs.compiled.callees import numba_knows, objection_to, title_of
from reverie.envs.compiled.memory import interruption_at
from reverie.envs.compiled.raising import blocks_that_raise, plain_raise_for, statements_before
from reverie.envs.compiled.reads import frozen, is_data
from reverie.envs.compiled.refusal import Refusal
from reverie.envs.compiled.resolving import (
    ENV,
    FIELD,
    INDIRECT_SELF,
    METHOD,
    PROPERTY,
    SUPER,
    VALUE,
    Known,
    Resolver,
    is_users,
)
from reverie.envs.compiled.unbound import guard_unbound

if TYPE_CHECKING:
    from reverie.envs.compiled.build import Build

_UNCHECKED = ("flat", "ctypes", "itemset")  # numba does not check their indices
_IN_PLACE = ("sort", "fill", "put", "partition")


class Rewriter:
    """Use it once."""

    def __init__(self, build: "Build", function: Known, code: Any, arguments: Any) -> None:
        self._build = build
        self._code = code
        self._function = function
        self._resolve = Resolver(build, function, code.blocks, arguments)
        self._body: list[Any] = []
        self._scope: Any = None
        self._place: Any = None
        self._self: Any = None

    def rewrite(self) -> None:
        """Leaves out the branches that a constant rules out, since they may hold what cannot be compiled."""
        blocks = self._code.blocks
        raising = blocks_that_raise(blocks)
        tuples = self._lists_that_can_be_tuples()
        waiting, reached = [min(blocks)], {}
        while waiting:
            if (label := waiting.pop()) in reached:
                continue
            block = reached[label] = blocks[label]
            self._body, self._scope, self._resolve.place = [], block.scope, block.loc
            plain_raise = plain_raise_for(raising[label], self._resolve) if label in raising else None
            for statement in statements_before(plain_raise, block.body) if plain_raise else block.body:
                self._place = self._resolve.place = statement.loc
                self._statement(statement, tuples)
            block.body = self._body + [plain_raise] * bool(plain_raise)
            waiting += block.terminator.get_targets()
        for header in compute_cfg_from_blocks(reached).loops():
            block = reached[header]
            self._body, self._scope, self._place = block.body[:-1], block.scope, block.terminator.loc
            self._emit(self._call(interruption_at(self._place)))
            block.body = [*self._body, block.terminator]
        guard_unbound(reached)
        self._code.blocks = reached
        self._code._definitions = build_definitions(reached)
        PostProcessor(self._code).run()
        cpu_target.typing_context.refresh()  # so that it knows the functions that were just made

    def _emit(self, value: Any) -> Any:
        variable = self._scope.make_temp(self._place)
        self._body.append(ir.Assign(value, variable, self._place))
        return variable

    def _call(self, function: Any, *arguments: Any) -> Any:
        return ir.Expr.call(self._emit(ir.Global("call", function, self._place)), list(arguments), (), self._place)

    def _refuse(self, reason: str) -> Refusal:
        return Refusal.at(self._place, reason)

    def _lists_that_can_be_tuples(self) -> set[str]:
        """Those that are only written out to be copied into an array."""
        found: set[str] = set()
        waiting: list[Any] = []
        for statement in (statement for block in self._code.blocks.values() for statement in block.body):
            value = getattr(statement, "value", None)
            if isinstance(statement, ir.SetItem):
                waiting.append(value)
            elif isinstance(value, ir.Expr) and value.op == "call" and value.args:
                name = _name_of(self._resolve.definition(value.func))
                waiting += value.args[:1] * any(name == each.__name__ for each in stand_ins.TAKE_TUPLES)
        for variable in waiting:
            made = self._resolve.definition(variable)
            is_written_out = isinstance(made, ir.Expr) and made.op in ("build_list", "build_tuple") and made.items
            if variable.is_temp and is_written_out:
                found.add(variable.name)
                waiting += made.items
        return found

    def _statement(self, statement: Any, tuples: set[str]) -> None:
        if isinstance(statement, ir.SetAttr):
            self._emit(self._assignment(statement))
            return
        if isinstance(statement, ir.SetItem):
            index = self._index(statement.target, statement.index)
            self._emit(self._call(writing.require_fitting_numbers, statement.target, statement.value))
            self._emit(self._call(writing.setitem, statement.target, index, statement.value))
            return
        if isinstance(statement, ir.Assign) and statement.target.name in tuples:
            written: Any = statement.value
            items = self._emit(ir.Expr.build_tuple(written.items, self._place))
            statement = ir.Assign(self._call(stand_ins.alike, items), statement.target, self._place)
        elif isinstance(statement, ir.Assign):
            statement = ir.Assign(self._value(statement.value, statement.target), statement.target, self._place)
        elif isinstance(statement, ir.Branch) and (known := self._resolve(statement.cond)) and known.role == VALUE:
            statement = ir.Jump(statement.truebr if known.value else statement.falsebr, self._place)
        self._body.append(statement)

    def _assignment(self, statement: Any) -> Any:
        build, name = self._build, statement.attr
        owner = self._resolve(statement.target)
        if not (owner and owner.role == ENV):
            raise self._refuse(f"only self's own attributes can be assigned. Keep '{name}' on self")
        if name == "max_episode_steps":
            raise self._refuse("max_episode_steps is set by the constructor or a curriculum, not during an episode")
        if kind := build.layout.kinds.get(name):
            role = self._role_of_whole(statement.value)
            sources = None if role == VALUE else self._function.value.__code__.co_names
            assignment = Assignment(name, self._place, sources, self._is_new(statement.value), role == FIELD)
            note = functools.partial(build.note_assignment, assignment)
            assign = access.setter(name, kind, build.layout.offsets[name], self._place, note)
            return self._call(assign, statement.target, statement.value)
        member = self._resolve.read(owner, ("member", name))
        if isinstance(member.value, property) and member.value.fset:
            assign = build.compiled(self._resolve.read(member, ("attribute", "fset")))
            return self._call(assign, statement.target, statement.value)
        raise self._refuse(build.about_missing(name))

    def _role_of_whole(self, variable: Any) -> int | None:
        """That of the variable, or of what it is an item or a slice of."""
        made, known = self._resolve.definition(variable), self._resolve(variable)
        is_item = isinstance(made, ir.Expr) and made.op == "getitem"
        return self._role_of_whole(made.value) if is_item else known.role if known else None

    def _is_new(self, variable: Any) -> bool:
        """Whether it is certain to be the result of a computation, and no view."""
        made = self._resolve.definition(variable)
        if isinstance(made, ir.Expr) and made.op == "call" and (callee := self._resolve(made.func)):
            return isinstance(callee.value, np.ufunc) or getattr(callee.value, "__module__", "") == "numpy.linalg"
        return isinstance(made, ir.Expr) and made.op in ("binop", "unary")

    def _index(self, array: Any, index: Any) -> Any:
        """A constant list picks items, where the tuple that it has become would name one."""
        known, made = self._resolve(index), self._resolve.definition(index)
        if known and isinstance(known.value, list):
            index = self._emit(ir.Global("index", self._build.keep(np.array(known.value)), self._place))
        if not isinstance(made, ir.Const):
            self._emit(self._call(writing.require_fitting_masks, array, index))
        return index

    def _value(self, value: Any, target: Any) -> Any:
        known = self._resolve(value)
        if known and known.role == ENV:
            self._self = self._self or target
            return value
        if isinstance(value, ir.Arg | ir.Const | ir.Var):
            return value
        if known:
            return self._settled(known, value)
        if not isinstance(value, ir.Expr):
            return value
        if value.op == "call":
            return self._called(value)
        if value.op == "make_function":
            return self._inner_function(value)
        if value.op == "getattr" and value.attr in _UNCHECKED:
            raise self._refuse(f"'{value.attr}' is not checked in compiled code. Index the array, or its ravel()")
        if value.op == "getattr" and value.attr in _IN_PLACE:
            self._emit(self._call(writing.changing(self._place), value.value))
        if value.op == "getitem":
            value = ir.Expr.getitem(value.value, self._index(value.value, value.index), self._place)
        if value.op in ("getitem", "getiter") and (table := self._resolve(value.value)) and table.role == VALUE:
            return self._indexed(value, table.value)
        if value.op == "inplace_binop":
            return self._in_place(value)
        return self._operation(value) if value.op == "binop" else value

    def _inner_function(self, made: Any) -> Any:
        """A lambda that is passed on. One that is only called has been pasted in. It has its maker's globals."""
        if made.code.co_freevars or made.defaults:
            raise self._refuse("a function that is passed on cannot use self, the variables around it, or defaults")
        function = self._build.keep(FunctionType(made.code, self._function.value.__globals__))
        return ir.Global("inner", self._build.compiled(self._function._replace(value=function)), self._place)

    def _in_place(self, operation: Any) -> Any:
        target, plain = operation.lhs, operation.immutable_fn
        if (plain, 2) in stand_ins.STAND_INS:
            result = self._emit(self._operation(ir.Expr.binop(plain, target, operation.rhs, self._place)))
            return self._call(writing.into(self._place), result, target)
        operand = self._emit(self._call(writing.operand(self._place), operation.rhs, target))
        return ir.Expr.inplace_binop(operation.fn, plain, target, operand, self._place)

    def _owner(self, owner: Known) -> Any:
        """The first argument of a method or a property."""
        if owner.role == ENV and self._self is None:
            raise self._refuse(INDIRECT_SELF)
        return self._self if owner.role == ENV else self._emit(self._constant(owner, "object"))

    def _settled(self, known: Known, value: Any) -> Any:
        if known.role == FIELD:
            layout, is_read_only = self._build.layout, known.value in self._build.read_only
            get = access.getter(layout.kinds[known.value], layout.offsets[known.value], is_read_only=is_read_only)
            return self._call(get, value.value)
        if known.role == PROPERTY and known.owner:
            return self._call(self._build.compiled(known), self._owner(known.owner))
        if known.role in (METHOD, SUPER):  # whatever uses it is rewritten
            return ir.Const(None, self._place)
        return self._constant(known, _name_of(value))

    def _constant(self, known: Known, name: str) -> Any:
        value = known.value
        if is_data(value):
            value = frozen(value)
            is_simple = value is None or type(value) in (bool, int, float, str)
            return ir.Const(value, self._place) if is_simple else ir.Global(name, self._build.keep(value), self._place)
        if reason := callable(value) and known.route is not None and objection_to(known):
            raise self._refuse(reason)
        if value is print:
            self._build.can_be_stored = False  # it needs Python objects of this process
        elif is_users(value):
            value = self._build.compiled(known)
        elif not numba_knows(value):
            value = self._build.object_type(known, name).constant
        return ir.Global(name, value, self._place)

    def _indexed(self, expression: Any, table: Any) -> Any:
        if expression.op == "getitem" and isinstance(table, Mapping) and is_data(list(table.items())):
            columns = (frozen(list(column), is_indexed=True) for column in (table.keys(), table.values()))
            constants = [self._emit(ir.Global("table", self._build.keep(column), self._place)) for column in columns]
            return self._call(stand_ins.look_up, *constants, expression.index)
        is_fixed = expression.op == "getitem" and (index := self._resolve(expression.index)) and index.role == VALUE
        if isinstance(table, tuple | list) and is_data(table) and not is_fixed:
            items = self._emit(ir.Global("table", self._build.keep(frozen(table, is_indexed=True)), self._place))
            if expression.op == "getiter":
                return ir.Expr.getiter(items, self._place)
            return ir.Expr.getitem(items, expression.index, self._place)
        return expression

    def _operation(self, operation: Any) -> Any:
        stand_in = stand_ins.STAND_INS.get((operation.fn, 2))
        if operation.fn is operator.pow:
            made, known = self._resolve.definition(operation.rhs), self._resolve(operation.rhs)
            fixed = known.value if known and known.role == VALUE and isinstance(known.value, int | float) else None
            is_negated = isinstance(made, ir.Expr) and made.op == "unary" and made.fn is operator.neg
            if is_negated or fixed is not None:
                stand_in = stand_ins.NEGATIVE_POWER if is_negated or (fixed or 0) < 0 else None
        return self._call(stand_in, operation.lhs, operation.rhs) if stand_in else operation

    def _called(self, call: Any) -> Any:
        callee = self._resolve(call.func)
        function, arguments = call.func, list(call.args)
        if callee and callee.role in (VALUE, METHOD):
            if reason := callee.route is not None and objection_to(callee):
                raise self._refuse(reason)
            has_stand_in = any(callee.value is each and count == len(arguments) for each, count in stand_ins.STAND_INS)
            if not (has_stand_in or is_users(callee.value) or (callee.role == VALUE and numba_knows(callee.value))):
                raise self._refuse(f"numba cannot compile a call to {title_of(callee.value)}()")
        if callee and callee.owner:
            function = self._emit(ir.Global("method", self._build.compiled(callee), self._place))
            arguments.insert(0, self._owner(callee.owner))
        elif callee and callee.role == VALUE and is_users(callee.value):
            return call
        elif not (callee and callee.value is isinstance):
            if callee and callee.route and any((each := self._resolve(a)) and each.role == ENV for a in arguments):
                raise self._refuse("self can be given only to functions of your own")
            return self._library_call(call, callee.value if callee and callee.role == VALUE else None)
        return ir.Expr.call(function, arguments, call.kws, self._place, call.vararg, call.varkwarg)

    def _library_call(self, call: Any, function: Any) -> Any:
        place = writing.place_of_out(function or _name_of(self._resolve.definition(call.func)))
        arguments, keywords = list(call.args), dict(call.kws)
        if place is not None and call.vararg:
            raise self._refuse("write these arguments out, without *")
        if function is np.nan_to_num and (len(arguments) > 1 or "copy" in keywords or call.vararg):
            raise self._refuse("leave out nan_to_num()'s copy, and assign its result")
        if any(function is each for each in writing.WRITERS):
            if not arguments:
                raise self._refuse(f"give {function.__name__}() its array first, without a keyword or *")
            self._emit(self._call(writing.changing(self._place), arguments[0]))
        out = arguments.pop() if place is not None and len(arguments) == place + 1 else keywords.pop("out", None)
        if out is None:
            return self._new_result(call, function)
        without = ir.Expr.call(call.func, arguments, list(keywords.items()), self._place)
        return self._call(writing.into(self._place), self._emit(self._new_result(without, function)), out)

    def _new_result(self, call: Any, function: Any) -> Any:
        arguments = [self._as_dtype(argument) for argument in call.args]
        keywords = [(name, self._as_dtype(argument)) for name, argument in call.kws]
        if not (keywords or call.vararg):
            if stand_in := stand_ins.STAND_INS.get((function, len(arguments))):
                return self._call(stand_in, *arguments)
            if len(arguments) == 1 and (guard := stand_ins.GUARDS.get(function)):
                arguments = [self._emit(self._call(guard, *arguments))]
        written: Any = self._resolve.definition(arguments[0]) if arguments and function in stand_ins.JOIN else None
        if isinstance(written, ir.Expr) and written.op in ("build_list", "build_tuple"):
            pieces = [self._emit(self._call(stand_ins.as_array, piece)) for piece in written.items]
            arguments[0] = self._emit(ir.Expr.build_tuple(pieces, self._place))
        elif arguments and (function is np.array or function is np.asarray):
            arguments[0] = self._emit(self._call(stand_ins.stacked, arguments[0]))
            if function is np.array and {name for name, _ in keywords} <= {"dtype"} and not call.vararg:
                return self._call(stand_ins.ARRAY, *arguments, *(dtype for _, dtype in keywords))
        elif arguments and any(function is each for each in stand_ins.TAKE_TUPLES):
            arguments[0] = self._emit(self._call(stand_ins.alike, arguments[0]))
        return ir.Expr.call(call.func, arguments, keywords, self._place, call.vararg, call.varkwarg)

    def _as_dtype(self, argument: Any) -> Any:
        known = self._resolve(argument)
        if known and known.role == VALUE and isinstance(known.value, type) and known.value in stand_ins.DTYPES:
            return self._emit(ir.Global("dtype", stand_ins.DTYPES[known.value], self._place))
        return argument


def _name_of(value: Any) -> str:
    if isinstance(value, ir.Global | ir.FreeVar):
        return str(value.name)
    return value.attr if isinstance(value, ir.Expr) and value.op == "getattr" else "constant"

"""Works out, while a function is compiled, what its names stand for: the environment, a method, a constant."""

import functools
import inspect
import operator
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from numba.core import ir
from numba.core.dispatcher import Dispatcher
from numba.core.ir_utils import build_definitions

from reverie.core.user_files import users_file
from reverie.envs.compiled.access import SELF, ObjectType, as_self
from reverie.envs.compiled.bytecode import INHERITED
from reverie.envs.compiled.reads import MISSING, Route, Step, digest, is_data, sharer_of, take
from reverie.envs.compiled.refusal import Refusal

if TYPE_CHECKING:
    from reverie.envs.compiled.build import Build

# What a `Known` is.
VALUE, ENV, SUPER, METHOD, PROPERTY, FIELD = range(6)
_COMPARISONS = (operator.is_, operator.is_not, operator.eq, operator.ne)
_LIBRARIES = {"numpy", "scipy", "numba", "torch", "gymnasium", "reverie", *sys.stdlib_module_names}
INDIRECT_SELF = (
    "this reaches the environment through a closure or another object, where its state cannot be followed. "
    "Use a method, or pass self as an argument"
)


class Known(NamedTuple):
    """Something that is settled before the code runs. For a `FIELD`, only the name is."""

    role: int
    value: Any
    route: Route | None = None
    owner: "Known | None" = None  # what a method or a property is bound to


class Resolver:
    """For one function, in numba's form of it."""

    def __init__(self, build: "Build", function: Known, blocks: Any, arguments: Any) -> None:
        self._build = build
        self._function = function
        self._arguments = arguments
        self._definitions = {name: list(values) for name, values in build_definitions(blocks).items()}
        self._known: dict[str, Known | None] = {}
        self.environment = Known(ENV, build.env, ())
        self.place: Any = None  # of the statement that is being rewritten

    def definition(self, variable: Any) -> Any:
        """The one expression that gives a variable its value, or None."""
        values = self._definitions.get(variable.name, ())
        return values[0] if len(values) == 1 else None

    def __call__(self, value: Any) -> Known | None:
        """What a variable or an expression stands for, if that is settled."""
        if isinstance(value, ir.Var):
            if value.name not in self._known:
                self._known[value.name] = None
                self._known[value.name] = self(self.definition(value))
            return self._known[value.name]
        if isinstance(value, ir.Const):
            return Known(VALUE, value.value)
        if isinstance(value, ir.Arg):
            kind = self._arguments[value.index]
            return self.environment if kind == SELF else kind.known if isinstance(kind, ObjectType) else None
        if isinstance(value, ir.Global) and value.name.startswith(INHERITED):
            parent = Known(SUPER, take(self._function.value, ("cell", "__class__")))
            return self.attribute(parent, value.name.removeprefix(INHERITED), value.loc)
        if isinstance(value, ir.Global | ir.FreeVar):
            step = ("global" if isinstance(value, ir.Global) else "cell", value.name)
            if value.value is ir.UNDEFINED:
                raise Refusal.at(value.loc, f"the name '{value.name}' is not defined")
            is_users = self._function.route is not None and take(self._function.value, step) is value.value
            return self._unwrapped(self.read(self._function, step)) if is_users else Known(VALUE, value.value)
        return self._expression(value) if isinstance(value, ir.Expr) else None

    def read(self, owner: Known, step: Step) -> Known:
        """Takes a step, and notes that the compiled code depends on what it finds."""
        value = take(owner.value, step)
        if owner.route is None:
            return Known(VALUE, value)
        route = (*owner.route, step)
        if route not in self._build.reads:
            if name := sharer_of(value, self._build.arrays):
                problem = f"'{step[1]}' is a constant, but shares its memory with self.{name}, which is state"
                raise Refusal.at(self.place, f"{problem}. Use self.{name} itself, or give one of them a copy()")
            self._build.reads[route] = digest(value)
        return Known(VALUE, value, route)

    def _unwrapped(self, known: Known) -> Known:
        """A function that the user has given to numba is compiled again, with checks of its indices."""
        return self.read(known, ("attribute", "py_func")) if isinstance(known.value, Dispatcher) else known

    def _expression(self, expression: Any) -> Known | None:
        if expression.op == "getattr":
            owner = self(expression.value)
            return self.attribute(owner, expression.attr, expression.loc) if owner else None
        if expression.op == "getitem":
            table, key = self(expression.value), self(expression.index)
            if table and key and table.role == key.role == VALUE and isinstance(key.value, str | int):
                is_opaque = isinstance(table.value, Mapping | list | tuple) and not is_data(table.value)
                found = self.read(table, ("item", key.value)) if is_opaque else None
                return self._unwrapped(found) if found and found.value is not MISSING else None
        if expression.op == "binop" and expression.fn in _COMPARISONS:
            return self._comparison(expression)
        if expression.op == "binop" and expression.fn is operator.contains:
            table, key = self(expression.lhs), self(expression.rhs)
            if table and key and isinstance(table.value, Mapping) and _is_simple(key):
                return Known(VALUE, key.value in table.value)
        if expression.op == "unary" and expression.fn is operator.not_:
            operand = self(expression.value)
            return Known(VALUE, not operand.value) if operand and _has_fixed_truth(operand) else None
        return self._call(expression) if expression.op == "call" else None

    def _comparison(self, expression: Any) -> Known | None:
        left, right = self(expression.lhs), self(expression.rhs)
        if not (left and right):
            return None
        if left.role == FIELD and left.value in self._build.late and right.role == VALUE and right.value is None:
            raise Refusal.at(expression.loc, f"self.{left.value} is state, so it cannot be None. Keep a flag beside it")
        is_settled = (_is_simple(left) and _is_simple(right)) or (
            left.role == right.role == VALUE and right.value is None and expression.fn in _COMPARISONS[:2]
        )
        return Known(VALUE, expression.fn(left.value, right.value)) if is_settled else None

    def _call(self, call: Any) -> Known | None:
        callee = self(call.func)
        if not (callee and callee.role == VALUE):
            return None
        first = self(call.args[0]) if call.args else None
        if callee.value is as_self:
            return self.environment
        if callee.value is super:
            base = first.value if first else take(self._function.value, ("cell", "__class__"))
            return Known(SUPER, base) if base in type(self._build.env).__mro__ else None
        if callee.value is type and first and first.role == ENV:
            return self.read(first, ("attribute", "__class__"))
        if callee.value is isinstance and len(call.args) == 2:
            return self._is_instance(first, self._classes(call.args[1]), call.loc)
        if callee.value is len and first and isinstance(first.value, Mapping):
            return Known(VALUE, len(first.value))
        return Known(VALUE, bool(first.value)) if callee.value is bool and first and _has_fixed_truth(first) else None

    def _classes(self, variable: Any) -> list[Any]:
        made = self.definition(variable)
        if isinstance(made, ir.Expr) and made.op in ("build_tuple", "binop"):
            return [each for part in made.list_vars() for each in self._classes(part)]
        value = known.value if (known := self(variable)) else None
        return list(value) if isinstance(value, tuple) else [value]

    def _is_instance(self, known: Known | None, classes: list[Any], place: Any) -> Known | None:
        if known and known.role in (VALUE, ENV) and all(isinstance(each, type) for each in classes):
            return Known(VALUE, isinstance(known.value, tuple(classes)))
        if any(each is kind for each in classes for kind in (list, tuple, set, frozenset)):
            raise Refusal.at(place, "compiled code holds lists and sets as tuples, so it cannot tell them apart here")
        return None

    def attribute(self, owner: Known, name: str, place: Any) -> Known | None:
        """What `owner.name` stands for."""
        if owner.role == ENV and name in self._build.layout.kinds:
            return Known(FIELD, name)
        if owner.role == SUPER:
            found = self.read(self.environment, ("inherited", (owner.value.__qualname__, name)))
            owner = self.environment
        elif owner.role == ENV and name != "__class__":
            found = self.read(owner, ("member", name))
        elif owner.role in (ENV, VALUE) and not is_data(owner.value):
            is_method = self._runs_code(owner, name, place)
            found = self.read(owner, ("member" if is_method else "attribute", name))
            if inspect.ismethod(found.value):
                bound_to = self.read(found, ("attribute", "__self__"))
                is_env = bound_to.value is self._build.env
                function = self.read(found, ("attribute", "__func__"))
                return function._replace(role=METHOD, owner=self.environment if is_env else bound_to)
            if not is_method and found.value is not MISSING:
                return self._unwrapped(found)
        else:
            return None
        if found.value is MISSING:
            raise Refusal.at(place, self._build.about_missing(name) if owner.role == ENV else f"there is no '{name}'")
        return self._bound(found, owner, name, place)

    def _runs_code(self, owner: Known, name: str, place: Any) -> bool:
        """Whether an object's attribute is a method, or a property of the user's. Refuses what else could vary."""
        cls = type(owner.value)
        if owner.role == VALUE and cls is type(self._build.env):
            raise Refusal.at(place, INDIRECT_SELF)
        member = inspect.getattr_static(cls, name, None)
        if inspect.isfunction(member) or (isinstance(member, property) and is_users(member.fget)):
            return True
        is_absent = take(owner.value, ("member", name)) is MISSING and not isinstance(owner.value, Mapping)
        hook = getattr(cls, "__getattr__", None) if is_absent else getattr(type(member), "__get__", None)
        if inspect.isfunction(hook) and users_file(hook.__code__.co_filename):
            raise Refusal.at(place, f"'{name}' comes from {hook.__qualname__}(). Make it an attribute or a property")
        return False

    def _bound(self, member: Known, owner: Known, name: str, place: Any) -> Known:
        value = member.value
        if name == "np_random" and owner.role == ENV:
            raise Refusal.at(place, "draw from the rng that start() and advance() are given, not from self.np_random")
        if inspect.ismethod(value) and value.__self__ is self._build.env:
            return self.read(member, ("attribute", "__func__"))._replace(role=METHOD, owner=self.environment)
        if getattr(owner.value, "__dict__", {}).get(name, MISSING) is value:
            return self._unwrapped(member)
        if isinstance(value, property | functools.cached_property):
            getter = self.read(member, ("attribute", "fget" if isinstance(value, property) else "func"))
            if isinstance(value, functools.cached_property):
                raise Refusal.at(place, f"self.{name} is a cached_property. Work it out in the constructor")
            return getter._replace(role=PROPERTY, owner=owner)
        if isinstance(value, staticmethod | classmethod):
            function = self._unwrapped(self.read(member, ("attribute", "__func__")))
            cls = self.read(owner, ("attribute", "__class__"))
            return function if isinstance(value, staticmethod) else function._replace(role=METHOD, owner=cls)
        return member._replace(role=METHOD, owner=owner) if inspect.isfunction(value) else self._unwrapped(member)


def is_users(value: Any) -> bool:
    """Whether it is a Python function that is compiled from its own code, even if numba has been given another."""
    if not inspect.isfunction(value):
        return False
    return (value.__module__ or "").partition(".")[0] not in _LIBRARIES or bool(users_file(value.__code__.co_filename))


def _has_fixed_truth(known: Known) -> bool:
    is_sized = hasattr(type(known.value), "__len__") or hasattr(type(known.value), "__bool__")
    is_container = isinstance(known.value, Mapping | list | tuple | set | frozenset)
    return _is_simple(known) or (known.role == VALUE and (is_container or not is_sized))


def _is_simple(known: Known) -> bool:
    return known.role == VALUE and (known.value is None or isinstance(known.value, str | int | float))

"""One attempt to compile an environment's methods, for one layout of its row."""

import inspect
import uuid
import warnings
from collections.abc import Collection
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.compiler import CompilerBase
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import ForceLiteralArg, NumbaWarning

from reverie.core.errors import describe
from reverie.envs.compiled import access, exchange
from reverie.envs.compiled.assignments import Assignment
from reverie.envs.compiled.base import WRONG_RESULT, CompiledEnv
from reverie.envs.compiled.bytecode import acceptable
from reverie.envs.compiled.exchange import Exchange
from reverie.envs.compiled.memory import intrinsic, overload, put, put_double
from reverie.envs.compiled.native_rng import as_rng
from reverie.envs.compiled.passes import passes_for
from reverie.envs.compiled.reads import MISSING, Route, digest, take
from reverie.envs.compiled.refusal import Refusal
from reverie.envs.compiled.resolving import VALUE, Known
from reverie.envs.compiled.rows import CELL, Kind, RowLayout
from reverie.envs.compiled.stand_ins import alike, as_number
from reverie.envs.compiled.store import Code

_OPTIONS: dict[str, Any] = {"boundscheck": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class Build:
    """Compiles each function that the environment's methods reach, and notes all that it `reads` on the way."""

    def __init__(
        self,
        env: CompiledEnv,
        layout: RowLayout,
        late: Collection[str],
        trouble: Exception | None,
        borrowers: dict[str, set[str]],
    ) -> None:
        """`late` attributes are not set by the constructor. `trouble` is what stopped a look for them.

        `borrowers` are the attributes that are known to be given a constant or a part of a table, which may only be
        read. Each comes with the likely tables.
        """
        self.env = env
        self.layout = layout
        self.late = late
        self.reads: dict[Route, str] = {}
        self.wider: dict[str, Kind] = {}  # what the layout should have been
        self.borrowers = dict(borrowers)
        self.objection: Refusal | None = None  # it stands only if the layout does
        self.arrays = layout.arrays_of(env)
        self._tables = set(layout.tables)
        self.read_only = self._tables | borrowers.keys()
        self.can_be_stored = True
        self._routes: dict[int, Route] = {}  # the first way to each function and object
        self._trouble = trouble
        self._functions: dict[int, Any] = {}
        self._objects: dict[int, access.ObjectType] = {}
        self._kept: list[Any] = []
        self._mark = uuid.uuid4().hex[:12]  # symbols must differ from those of code that was stored by any process

    def keep(self, constant: Any) -> Any:
        """The code points at a large array, where it would copy a small one."""
        constant = constant.copy() if isinstance(constant, np.ndarray) else constant
        self._kept.append(constant)
        return constant

    def note_assignment(self, assignment: Assignment, kind: Kind, given: Any) -> None:
        """Notes that an attribute is given a value of that type, which this kind would hold."""
        name, sources = assignment.name, assignment.sources
        if isinstance(given, types.Array):
            self.objection = self.objection or assignment.objection(kind, given)
            if not given.mutable:
                tables = set() if sources is None else self._tables & set(sources) or self._tables
                self.borrowers[name] = self.borrowers.get(name, set()) | tables
        if kind != self.layout.kinds[name]:
            self.wider[name] = self.wider.get(name, kind).widened(kind.dtypes)

    def object_type(self, known: Known, name: str) -> access.ObjectType:
        """The type that stands for a Python object."""
        self._note_identity(known)
        label = f"{name} ({type(known.value).__name__} {len(self._objects)})"
        return self._objects.setdefault(id(known.value), access.ObjectType(label, known))

    def _note_identity(self, known: Known) -> None:
        """What is reached in two ways is compiled once, so the code is good only while both lead to one object."""
        if known.route is not None and (first := self._routes.setdefault(id(known.value), known.route)) != known.route:
            self.reads[(*known.route, ("same", first))] = digest(True)

    def about_missing(self, name: str) -> str:
        """Why an attribute is no part of the state."""
        value = take(self.env, ("member", name))
        if value is not MISSING and value is not None:
            return f"self.{name} is a {type(value).__name__}, but only numbers and NumPy arrays on self can change"
        trouble = f" (a first step in plain Python raised {describe(self._trouble)})" if self._trouble else ""
        return f"self.{name} has no value{trouble}. Give it a number or a NumPy array in the constructor"

    def compiled(self, known: Known) -> Any:
        """numba's dispatcher for one of the user's functions."""
        function = known.value
        self._note_identity(known)
        if id(function) not in self._functions:
            code = acceptable(function.__code__)
            copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
            copy.__kwdefaults__ = function.__kwdefaults__
            copy.__qualname__ = f"{function.__name__}_{self._mark}_{len(self._functions)}"
            self._functions[id(function)] = numba.njit(copy, pipeline_class=self._pipeline(known), **_OPTIONS)
        return self._functions[id(function)]

    def _pipeline(self, known: Known) -> type:
        build = self

        class Pipeline(CompilerBase):
            def define_pipelines(self) -> list[Any]:
                self.state.origin = build, known._replace(role=VALUE, owner=None)
                return [passes_for(self.state)]

            def compile_extra(self, function: Any) -> Any:
                try:
                    return super().compile_extra(function)
                except ForceLiteralArg:
                    raise
                except (Exception, Refusal) as error:
                    refusal = error if isinstance(error, Refusal) else Refusal.of(error, function)
                    refusal.names = refusal.names or function.__code__.co_names
                    raise refusal from refusal.__cause__ or (None if refusal is error else error)

        return Pipeline

    def code(self, shared: Exchange) -> Code:
        """The function `(method, row, exchange)` that the loop over rows calls."""
        methods, lines = self._methods(shared)
        made = self.compiled(Known(VALUE, methods))
        before = numba.config.BOUNDSCHECK  # type: ignore[attr-defined]
        with global_compiler_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", NumbaWarning)
            numba.config.BOUNDSCHECK = 1  # type: ignore[attr-defined]  # also in numba's own functions
            try:
                made.compile("int64(int64, int64, int64)")
            except Refusal as refusal:
                if refusal.file == methods.__code__.co_filename:
                    raise self._about_a_call(refusal, *lines[refusal.line - 3]) from refusal
                raise
            finally:
                numba.config.BOUNDSCHECK = before  # type: ignore[attr-defined]
        result: Any = made.overloads[made.signatures[0]]
        return Code(result.library, result.fndesc.llvm_func_name, needs=(made, self._kept))

    def _methods(self, shared: Exchange) -> tuple[Any, list[tuple[str, str]]]:
        """A function with a line for each call; and for each line, the member that it uses and what that must do."""
        calls = [
            (exchange.START, "env.start(rng)", "start", "take (self, rng)"),
            (
                exchange.ADVANCE,
                "put_result(buffer, env.advance(action(buffer), rng))",
                "advance",
                "take (self, action, rng), and return (reward, terminated)",
            ),
            (
                exchange.OBSERVE,
                "fill(out(buffer), env.observe(out(buffer)))",
                "observe",
                "take (self, out), and fill it",
            ),
        ]
        for cell, name in enumerate(shared.reported, shared.reported_at // CELL):
            value = f"env.{name}{'()' * inspect.isfunction(take(self.env, ('member', name)))}"
            calls.append((exchange.REPORT, f"put_double(buffer, {cell}, as_number({value}))", name, "give one number"))
        if shared.asks_for_mask:
            call = f"put_mask(buffer, {shared.mask_at // CELL}, {shared.mask_size}, alike(env.action_masks()))"
            calls.append((exchange.MASK_OF, call, "action_masks", "take (self), and return an array of flags"))
        names = {"action": access.viewer(shared.action), "out": access.viewer(shared.observation), "fill": access.fill}
        names |= {"put_result": _put_result, "put_mask": _put_mask, "put_double": put_double, "alike": alike}
        names |= {"as_number": as_number, "as_self": access.as_self, "as_rng": as_rng, "__name__": __name__}
        text = "".join(f"\n    if method == {method}: {call}" for method, call, _, _ in calls)
        text = f"def methods(method, row, buffer):\n    env, rng = as_self(row), as_rng(row){text}\n    return 0"
        exec(compile(text, "<methods>", "exec"), names)
        return names["methods"], [call[2:] for call in calls]

    def _about_a_call(self, refusal: Refusal, name: str, duty: str) -> Refusal:
        member = take(self.env, ("member", name))
        if member is MISSING:
            return Refusal(self.about_missing(name))
        code = getattr(getattr(member, "fget", member), "__code__", None)
        place = (code.co_filename, code.co_firstlineno) if code else ("", 0)
        return Refusal(f"{name} must {duty}", *place)


def _put_result(buffer: int, result: Any) -> None:
    raise NotImplementedError


@intrinsic
def _present(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        context.nrt.incref(builder, value.type, arguments[0])
        return arguments[0]

    return value.type(value.type), generate


@overload(_put_result)
def _result(buffer: Any, result: Any) -> Any:
    def both(buffer: Any, result: Any) -> Any:
        put_double(buffer, exchange.REWARD, as_number(result[0]))
        put_double(buffer, exchange.TERMINATED, as_number(result[1]))

    def nothing(buffer: Any, result: Any) -> Any:
        raise TypeError(WRONG_RESULT)

    if isinstance(result, types.Optional):
        return lambda buffer, result: (
            _put_result(buffer, None) if result is None else _put_result(buffer, _present(result))
        )
    if isinstance(result, types.NoneType):  # as it also is for a method that always raises
        return nothing
    return both if isinstance(result, types.BaseTuple) and len(result) == 2 else None


def _put_mask(buffer: int, first: int, size: int, flags: Any) -> None:
    raise NotImplementedError


@overload(_put_mask)
def _mask(buffer: Any, first: Any, size: Any, flags: Any) -> Any:
    def flat(buffer: Any, first: Any, size: Any, flags: Any) -> Any:
        put(buffer, exchange.MASK_SIZE, len(flags))
        for place in range(min(size, len(flags))):
            put_double(buffer, first + place, as_number(flags[place]))

    if isinstance(flags, types.Array) and flags.ndim != 1:
        return lambda buffer, first, size, flags: _put_mask(buffer, first, size, flags.ravel())
    if isinstance(flags, types.BaseTuple) and all(
        isinstance(item, types.Array) for item in getattr(flags, "types", ())
    ):
        return lambda buffer, first, size, flags: _put_mask(buffer, first, size, np.concatenate(flags))
    is_flat = isinstance(flags, types.Array | types.List | types.UniTuple) and not isinstance(flags.dtype, types.Array)
    return flat if is_flat else None

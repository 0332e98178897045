"""Follows a function's code as it runs, and tells the watcher of each global, closure, import and name in it."""

import builtins
import collections
import contextlib
import dis
import functools
import gc
import importlib
import importlib.util
import signal
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from reverie.compiler.tracing import purity
from reverie.compiler.tracing.places import FUNCTION_FIELDS, Fields
from reverie.compiler.tracing.purity import Origin
from reverie.compiler.tracing.trace import CannotWait, Untraceable
from reverie.compiler.tracing.watcher import ANY_NAME, Watcher, is_definition

_BY_COMPUTED_NAME = frozenset({"getattr", "hasattr", "setattr", "vars", "dir", "__dict__", "attrgetter"})
_SETS_BY_COMPUTED_NAME = frozenset({"setattr", "delattr", "vars", "__dict__", "__setattr__"})
_PAST_THE_HOOKS = frozenset({"__getattribute__", "__setattr__"})
_GENERATOR_STATE = frozenset({"manual_seed", "manual_seed_all", "set_rng_state", "get_rng_state", "fork_rng"})
_GENERATOR_STATE |= {"initial_seed", "set_state", "get_state"}


class _Line(NamedTuple):
    """The names in one line of code."""

    globals: list[str]
    cells: list[str]
    attributes: list[str]
    texts: list[str]
    stored: list[str]  # the names that it sets or deletes, with "[]" for an item
    imports: list[tuple[str, int, tuple[str, ...]]]  # the module, its leading dots, and what is taken from it
    forced: list[tuple[str, str]]  # the variable and the name, of each object.__setattr__(variable, "name", ...)


def _forced(following: list[dis.Instruction]) -> tuple[str, str] | None:
    """The first two arguments of a call, if they are a variable and a constant name, and a constant value follows."""
    if [each.opname for each in following[:3]] == ["LOAD_FAST", "LOAD_CONST", "LOAD_CONST"]:
        return following[0].argval, following[1].argval
    return None


@functools.cache
def _lines_of(code: types.CodeType) -> dict[int | None, _Line]:
    lines: dict[int | None, _Line] = collections.defaultdict(lambda: _Line([], [], [], [], [], [], []))
    constants: list[Any] = []
    before = None
    instructions = list(dis.get_instructions(code))
    for index, each in enumerate(instructions):
        line = lines[each.positions and each.positions.lineno]
        if each.argval == "__setattr__" and before == "object" and (forced := _forced(instructions[index + 1 :])):
            line.forced.append(forced)
            line.stored.append(forced[1])
            continue
        if each.opname.startswith(("STORE_", "DELETE_")) and "FAST" not in each.opname:
            line.stored.append(each.argval if isinstance(each.argval, str) else "[]")
        if before == "type" and each.argval == "self":
            line.globals.pop()  # which is never a stand-in
        before = each.argval if each.opname == "LOAD_GLOBAL" else None
        if each.opname.endswith(("_GLOBAL", "_NAME")) and each.opname != "IMPORT_NAME":
            line.globals.append(each.argval)
        elif each.opcode in dis.hasfree:
            line.cells.append(each.argval)
        elif each.opname == "IMPORT_NAME":
            line.imports.append((each.argval, constants[-2], constants[-1] or ()))
        elif each.opcode in dis.hasname:
            line.attributes.append(each.argval)
        elif each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(each.argval)
            if isinstance(each.argval, str):
                line.texts.append(each.argval)
    return dict(lines)


class Frames:
    """PyTorch's code is taken a function at a time. All other code is taken a line at a time, just before it runs."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._functions: dict[types.CodeType, list[types.FunctionType]] = collections.defaultdict(list)
        self._entered: dict[types.CodeType, Origin] = {}
        self._cells: dict[types.CodeType, set[str]] = collections.defaultdict(set)  # that its lines have used
        self._inner: set[types.CodeType] = set()  # of functions that are made during the call
        self._standard: set[types.CodeType] = set()  # of the standard library, which counts as whoever calls it
        self._lines: set[tuple[types.CodeType, int]] = set()
        self._signal_handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.valid_signals()}
        watcher.on_function = self._on_function

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Inside, call the function."""
        tracer = sys.gettrace()
        self.watcher.is_busy = False
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(tracer)
            self.watcher.is_busy = True

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        code, watcher = frame.f_code, self.watcher
        origin = self._entered.get(code)
        if watcher.is_busy or (origin is not None and code not in self._standard):
            return self._on_line if origin is Origin.OTHER and not watcher.is_busy else None
        module = str(frame.f_globals.get("__name__"))
        # What an import sets up is no effect of the call's, and neither is what interrupts it.
        is_clean_up = code.co_name == "__del__" or ("weakref" in module and code.co_name.endswith("remove"))
        if module.startswith(("importlib", "_frozen_importlib")) or code in self._signal_handlers or is_clean_up:
            watcher.is_busy = True
            return self._until_it_returns
        watcher.is_busy = True
        origin, is_users = purity.origin_of(module), purity.origin_of_frame(frame) is Origin.OTHER
        watcher.is_busy = False
        if origin is Origin.PYTHON and not is_users:
            return None
        if origin is Origin.PYTHON:
            origin = Origin.OTHER
            self._standard.add(code)
        if code not in self._entered:
            self._entered[code] = origin
            with watcher.busy():
                self._enter(frame, origin)
        return self._on_line if origin is Origin.OTHER else None

    def _until_it_returns(self, frame: types.FrameType, event: str, result: Any) -> Any:
        if event == "return" and isinstance(result, types.ModuleType):
            self.watcher.follow(result, result.__name__)
        self.watcher.is_busy = event != "return"
        return self._until_it_returns

    def _enter(self, frame: types.FrameType, origin: Origin) -> None:
        if origin is Origin.TRACER:
            return
        code, watcher = frame.f_code, self.watcher
        self._inner.update(each for each in code.co_consts if isinstance(each, types.CodeType))
        # Its own name covers a method that an operator calls.
        watcher.mention([code.co_name, *code.co_names * (origin is Origin.TORCH)], Origin.TORCH)
        if origin is Origin.TORCH:
            self._cells[code].update(code.co_freevars)
            scope = watcher.attributes_of(frame.f_globals, "")
            for name in code.co_names:
                if name in ("max", "min") or is_definition(name, frame.f_globals.get(name)):
                    watcher.note(scope, name, origin)
        elif code not in self._functions and code not in self._inner:
            # Only C holds it, as it does a hook on a node of the graph.
            for holder in gc.get_referrers(code) if set(code.co_freevars) - {"__class__"} else ():
                if isinstance(holder, types.FunctionType):
                    watcher.follow(holder, code.co_name)
        for function in list(self._functions.get(code, ())):
            self._note_function(function)

    def _on_function(self, function: types.FunctionType) -> None:
        self._functions[function.__code__].append(function)
        if purity.origin_of(str(function.__module__)) is Origin.OTHER:
            self.watcher.follow_whole(self.watcher.attributes_of(vars(function), function.__name__))
        if function.__code__ in self._entered:
            self._note_function(function)

    def _note_function(self, function: types.FunctionType) -> None:
        code, watcher = function.__code__, self.watcher
        if self._entered[code] is Origin.OTHER:
            for name in FUNCTION_FIELDS:
                watcher.note(watcher.scope(function, Fields, function.__name__), name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name in self._cells[code] or self._entered[code] is Origin.TRACER:
                watcher.note(watcher.scope(cell, Fields, name), "cell_contents", self._entered[code])

    def _on_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        key = (frame.f_code, frame.f_lineno)
        if event == "line" and not self.watcher.is_busy:
            self.watcher.is_busy = True
            line = _lines_of(frame.f_code).get(frame.f_lineno)
            self.watcher.is_busy = False
            self.watcher.line_needs_order = bool(line and (line.stored or "lr" in line.texts))
            if self.watcher.is_waiting and self.watcher.line_needs_order:
                raise CannotWait
        if event == "line" and key not in self._lines and not self.watcher.is_busy:
            with self.watcher.busy():
                if not (line and self._note_line(frame, line)):
                    self._lines.add(key)
        return self._on_line

    def _note_line(self, frame: types.FrameType, line: _Line) -> bool:
        """Returns whether what the line reads depends on more than its code."""
        watcher, code = self.watcher, frame.f_code
        names = {*line.globals, *line.attributes}
        watcher.stored.update(line.stored, [ANY_NAME] * bool(names & _SETS_BY_COMPUTED_NAME))
        if names & _GENERATOR_STATE:
            raise Untraceable(
                f"calls {min(names & _GENERATOR_STATE)}", "seed generators outside it, and checkpoint no activations"
            )
        if "print" in line.globals and "print" not in frame.f_globals:
            raise Untraceable("prints", "return the values, and print them outside the function")
        if "type" in line.globals and purity.origin_of(str(frame.f_globals.get("__name__"))) is Origin.OTHER:
            watcher.asks_for_types = True
        watcher.mention([*line.attributes, *line.texts * bool(names & _BY_COMPUTED_NAME)], Origin.OTHER)
        for name in line.globals:
            watcher.note(watcher.attributes_of(frame.f_globals, ""), name)
            if name not in frame.f_globals:
                watcher.note(watcher.attributes_of(vars(builtins), ""), name)
        if not self._cells[code].issuperset(line.cells):
            self._cells[code].update(line.cells)
            for function in list(self._functions.get(code, ())):
                self._note_function(function)
        for name, dots, taken in line.imports:
            self._note_import(importlib.util.resolve_name("." * dots + name, frame.f_globals.get("__package__")), taken)
        for variable, name in line.forced:
            if id(owner := frame.f_locals.get(variable)) in watcher.seen:
                watcher.note_attribute(owner, name)
        if names.isdisjoint(_BY_COMPUTED_NAME | _PAST_THE_HOOKS):
            return bool(line.forced)
        values = list(frame.f_locals.values())
        texts = [*line.texts, *(each for each in values if type(each) is str)]
        watcher.mention_any(frozenset(filter(str.isidentifier, texts)))
        for each in values if names & _PAST_THE_HOOKS else ():
            if id(each) in watcher.seen and isinstance(own := getattr(each, "__dict__", None), dict):
                watcher.follow_whole(watcher.attributes_of(own, type(each).__name__))
        return True

    def _note_import(self, name: str, taken: tuple[str, ...]) -> None:
        with contextlib.suppress(ImportError):  # the line itself then raises it
            module = importlib.import_module(name)
            self.watcher.follow(module, name)
            if not taken:
                self.watcher.follow(sys.modules[name.partition(".")[0]], name)

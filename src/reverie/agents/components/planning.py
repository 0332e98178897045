"""Finds what an agent's `learn` would do, without doing it, where that depends only on its counts and its config."""

import builtins
import dis
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from reverie.agents.components.batch import PlannedBatch
from reverie.agents.components.component import Component

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

_PLAIN_BUILTINS = ("abs", "bool", "float", "int", "max", "min", "range", "round")
_MARKING = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_", "MAKE_FUNCTION")
_PLAIN = (bool, int, float, str, type(None))


class CannotPlan(BaseException):
    """`learn` has asked for something that only a real update has. No `try` of its own swallows that."""


class Traced(NamedTuple):
    """A call of `Algorithm.traced`."""

    method: Callable[..., Any]
    batch: PlannedBatch
    switches: tuple[Hashable, ...]


Event = PlannedBatch | Traced  # a batch is drawn, or a method is run


def has_twin(owner: Any, name: str, twin: str) -> bool:
    """Whether each class that defines the method, as it is now, has that other one beside it."""
    tables = [vars(kind) for kind in type(owner).__mro__ if name in vars(kind) and kind is not Component]
    files = [
        [getattr(getattr(table.get(each), "__code__", None), "co_filename", None) for each in (name, twin)]
        for table in tables
    ]
    return all(own and own == other for own, other in files) and name not in vars(owner)


@functools.cache
def _globals_read(code: Any) -> list[str] | None:
    """None if it could change anything but its own variables, or reach anything but `self` and those."""
    steps = list(dis.get_instructions(code))
    if code.co_freevars or code.co_argcount != 1 or any(step.opname.startswith(_MARKING) for step in steps):
        return None
    return [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]


def can_plan(agent: "Algorithm") -> bool:
    """Whether `learn` could be run on a stand-in with no effect."""
    function = getattr(agent.learn, "__func__", None)
    if not inspect.isfunction(function) or (names := _globals_read(function.__code__)) is None:
        return False
    found = [function.__globals__.get(name, vars(builtins).get(name, ...)) for name in names]
    return all(type(each) in _PLAIN or any(each is vars(builtins)[n] for n in _PLAIN_BUILTINS) for each in found)


class _Opaque:
    """What `learn` may pass on, but not look into."""

    __slots__ = ("_inner",)

    def __init__(self, inner: Any) -> None:
        object.__setattr__(self, "_inner", inner)

    def __getattribute__(self, name: str) -> Any:
        raise CannotPlan

    def __bool__(self) -> bool:
        raise CannotPlan


def _opened(thing: Any, kind: Any) -> Any:
    if type(thing) is not _Opaque or not isinstance(inner := object.__getattribute__(thing, "_inner"), kind):
        raise CannotPlan
    return inner


class _StandIn:
    __slots__ = ("_get",)

    def __init__(self, get: Callable[[str], Any]) -> None:
        object.__setattr__(self, "_get", get)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "_get")(name)


class Planner:
    """It keeps the batches that it has planned, so make a new one when the config changes."""

    def __init__(self, agent: "Algorithm") -> None:
        self.agent = agent
        self._events: list[Event] = []
        self._batches: dict[Hashable, PlannedBatch] = {}
        self._self = _StandIn(self._attribute)
        self._latest: _Opaque | None = None  # no earlier batch will do, as it may share its arrays with this one
        self._known: dict[str, Any] = {}

    def events(self) -> list[Event]:
        """Those of the next update. Raises `CannotPlan`, also where the real one is to raise its own error."""
        self._events = []
        try:
            self.agent.learn.__func__(self._self)  # type: ignore[attr-defined]
        except Exception:
            raise CannotPlan from None
        return self._events

    def forget(self) -> None:
        """Other code has run since, and may have changed the agent's attributes."""
        self._known = {"traced": self._traced}

    def _attribute(self, name: str) -> Any:
        if name in self._known:
            return self._known[name]
        if name in ("steps", "updates", "progress"):
            return getattr(self.agent, name)
        value = inspect.getattr_static(self.agent, name)
        if inspect.isfunction(value):
            value = _Opaque(getattr(self.agent, name))
        elif isinstance(value, Component):
            value = _StandIn(functools.cache(functools.partial(self._twin, value)))
        elif name == "config":
            value = _StandIn(vars(value).__getitem__)
        elif type(value) not in _PLAIN:
            raise CannotPlan
        self._known[name] = value
        return value

    def _twin(self, component: Component, name: str) -> Callable[..., _Opaque]:
        """Only a class's own twin will do, as a subclass may have changed what the method calls."""
        if f"_plan_{name}" not in vars(type(component)) or not has_twin(component, name, f"_plan_{name}"):
            raise CannotPlan

        def call(*passed: Any) -> _Opaque:
            given = tuple(each if type(each) in _PLAIN else _opened(each, PlannedBatch) for each in passed)
            key = (component, name, *given)
            batch = self._batches.get(key) or self._batches.setdefault(key, getattr(component, f"_plan_{name}")(*given))
            if not any(isinstance(each, PlannedBatch) for each in given):
                self._events.append(batch)
            elif any(each is self._latest for each in passed) and self._events[-1] is given[0]:  # it adds to that batch
                self._events[-1] = batch
            else:
                raise CannotPlan
            self._latest = _Opaque(batch)
            return self._latest

        return call

    def _traced(self, method: Any, batch: Any, *switches: Any) -> _Opaque:
        rows = _opened(batch, PlannedBatch)
        if batch is not self._latest or not all(type(each) in _PLAIN for each in switches):
            raise CannotPlan
        self._events.append(Traced(_opened(method, object), rows, switches))
        return _Opaque(None)

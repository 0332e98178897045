"""Finds what an agent's `learn` would do, without doing it, where that depends only on its counts and its config."""

import builtins
import dis
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from reverie.agents.components.component import Component
from reverie.agents.components.plans import CannotPlan, PlannedBatch, Reaction
from reverie.agents.protocol import Agent
from reverie.core.state import is_ours

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

_PLAIN_BUILTINS = ("abs", "bool", "float", "int", "max", "min", "range", "round")
_MARKING = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_", "MAKE_FUNCTION")
_PLAIN = (bool, int, float, str, type(None))


class Drawing(NamedTuple):
    """A call of `Replay.sample`."""

    batch: PlannedBatch
    beta: float


class Traced(NamedTuple):
    """A call of `Algorithm.traced`."""

    method: Callable[..., Any]
    batch: PlannedBatch
    switches: tuple[Hashable, ...]
    # The twins of the methods that are given its results, each with the name of one, or with None for all.
    reacting: tuple[tuple[Callable[[Any, PlannedBatch], Reaction], str | None], ...] = ()


class _Results(NamedTuple):
    place: int  # of the call among the events
    name: str | None = None


def has_twin(owner: Any, name: str, twin: str) -> bool:
    """Whether each class that defines the method, as it is now, has that other one beside it."""
    tables = [vars(kind) for kind in type(owner).__mro__ if name in vars(kind) and kind not in (Agent, Component)]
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

    def __getitem__(self, name: str) -> "_Opaque":
        results = _opened(self, _Results)
        if results.name is not None or type(name) is not str:
            raise CannotPlan
        return _Opaque(results._replace(name=name))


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
        self._events: list[Drawing | Traced] = []
        self._batches: dict[Hashable, PlannedBatch] = {}
        self._self = _StandIn(self._attribute)
        self._latest: _Opaque | None = None  # no earlier batch will do, as it may share its arrays with this one
        self._known: dict[str, Any] = {}

    def events(self) -> list[Drawing | Traced]:
        """Those of the next update. Raises `CannotPlan`, also where the real one is to raise its own error."""
        self._events = []
        try:
            self.agent.learn.__func__(self._self)  # type: ignore[attr-defined]
        except Exception:
            raise CannotPlan from None
        # A reaction may end the stretch, which must not happen within an update.
        if any(isinstance(each, Traced) and each.reacting for each in self._events[:-1]):
            raise CannotPlan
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
            twin = getattr(self.agent, f"_plan_{name}", None)
            value = twin if twin and has_twin(self.agent, name, f"_plan_{name}") else _Opaque(getattr(self.agent, name))
        elif isinstance(value, Component):
            value = _StandIn(functools.cache(functools.partial(self._twin, value)))
        elif name == "config":
            value = _StandIn(vars(value).__getitem__)
        elif type(value) not in _PLAIN:
            raise CannotPlan
        self._known[name] = value
        return value

    def _twin(self, component: Component, name: str) -> Callable[..., _Opaque | None]:
        """No user's subclass will do, as it may have changed what the method calls."""
        if not (is_ours(component) and has_twin(component, name, f"_plan_{name}")):
            raise CannotPlan
        twin = getattr(component, f"_plan_{name}")

        def call(*given: Any, beta: float = 0.0) -> _Opaque | None:
            if all(type(each) in _PLAIN for each in given):
                self._events.append(Drawing(self._planned(twin, *given), float(beta)))
                return self._hand_out()
            (only,) = given
            if only is self._latest:
                return self._add_to_the_batch(twin)
            self._react(twin, _opened(only, _Results))
            return None

        return call

    def _planned(self, twin: Callable[..., Any], *given: Any) -> Any:
        if (twin, *given) not in self._batches:
            self._batches[twin, *given] = twin(*given)
        return self._batches[twin, *given]

    def _hand_out(self) -> _Opaque:
        self._latest = _Opaque(self._events[-1].batch)
        return self._latest

    def _add_to_the_batch(self, twin: Callable[..., Any]) -> _Opaque | None:
        drawing = self._events[-1]
        if not isinstance(drawing, Drawing):
            raise CannotPlan
        if not (batch := self._planned(twin, drawing.batch)):
            return None
        self._events[-1] = drawing._replace(batch=batch)
        return self._hand_out()

    def _react(self, twin: Callable[..., Any], results: _Results) -> None:
        traced = self._events[-1]
        if not isinstance(traced, Traced) or results.place != len(self._events) - 1:
            raise CannotPlan
        self._events[-1] = traced._replace(reacting=(*traced.reacting, (twin, results.name)))

    def _traced(self, method: Any, batch: Any, *switches: Any) -> _Opaque:
        if batch is not self._latest or not all(type(each) in _PLAIN for each in switches):
            raise CannotPlan
        self._events.append(Traced(_opened(method, object), _opened(batch, PlannedBatch), switches))
        return _Opaque(_Results(len(self._events) - 1))

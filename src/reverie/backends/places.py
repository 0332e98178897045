"""The places where a function found Python values, and a quick test that they still hold the same."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

MISSING: Any = object()
_COMPARED_BY_VALUE = (int, float, str)


def is_same(first: Any, second: Any) -> bool:
    """The same object, or an equal number or text."""
    if first is second:
        return True
    return type(first) is type(second) and isinstance(first, _COMPARED_BY_VALUE) and bool(first == second)


@dataclass(eq=False)
class Place:
    """An item of a dict or list, or else an attribute, with the value that the function found there."""

    owner: Any
    key: Any
    is_item: bool
    label: str  # how a message names it
    value: Any = MISSING

    @property
    def identity(self) -> Hashable:
        """The same for this place in every trace."""
        return id(self.owner), self.key

    def get(self) -> Any:
        """What it holds now."""
        try:
            return self.owner[self.key] if self.is_item else getattr(self.owner, self.key)
        except (LookupError, AttributeError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        """Puts a value there, or with `MISSING` empties it."""
        if value is MISSING:
            with contextlib.suppress(LookupError, AttributeError, ValueError):
                (operator.delitem if self.is_item else delattr)(self.owner, self.key)
        elif self.is_item:
            self.owner[self.key] = value
        elif dataclasses.is_dataclass(self.owner) and not isinstance(self.owner, type):  # a config is frozen
            object.__setattr__(self.owner, self.key, value)
        else:
            setattr(self.owner, self.key, value)

    @property
    def has_changed(self) -> bool:
        """Whether it no longer holds `value`."""
        return not is_same(self.get(), self.value)


@dataclass(eq=False)
class Probe:
    """A fact about an object that `measure` reads, such as an array's bytes."""

    measure: Callable[[], Any]
    value: Any
    label: str

    @property
    def has_changed(self) -> bool:
        """Whether it now measures something else."""
        return bool(self.measure() != self.value)


def one_test(places: Iterable[Place], sized: list[Any], probes: Iterable[Probe]) -> Callable[[], bool]:
    """Whether all are unchanged, and the containers in `sized` are as long as now.

    It runs before every acting step, so it is written out as one expression, which is three times as quick as a loop.
    """
    filled = [each for each in sized if each]
    names: dict[str, Any] = {"empty": tuple(each for each in sized if not each), "filled": filled}
    names |= {"lengths": list(map(len, filled)), "same": is_same}
    terms = ["not any(empty)", "[*map(len, filled)] == lengths"]
    for n, place in enumerate(places):
        if place.value is MISSING or not isinstance(place.key, int | str):
            names[f"p{n}"] = place
            terms.append(f"not p{n}.has_changed")
            continue
        names |= {f"o{n}": place.owner, f"v{n}": place.value}
        key = repr(int(place.key) if isinstance(place.key, int) else str.__str__(place.key))
        found = f"o{n}[{key}]" if place.is_item else f"getattr(o{n}, {key})"
        is_compared = isinstance(place.value, _COMPARED_BY_VALUE) and not isinstance(place.value, bool)
        terms.append(f"({found} is v{n} or same({found}, v{n}))" if is_compared else f"{found} is v{n}")
    for n, probe in enumerate(probes):
        names |= {f"m{n}": probe.measure, f"w{n}": probe.value}
        terms.append(f"m{n}() == w{n}")
    exec(f"def holds():\n try: return {' and '.join(terms)}\n except Exception: return False", names)
    holds: Callable[[], bool] = names["holds"]
    return holds

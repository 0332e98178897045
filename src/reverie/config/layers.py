"""A run's settings as an ordered list of layers, in which each value knows its origin."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from reverie.config.conditions import each_of, first_unmet, holds, in_words, is_on, names_in
from reverie.config.fields import Condition, Config, Field
from reverie.core.errors import InputError


class Level(enum.IntEnum):
    """Each overrides those before it."""

    DEFAULT = enum.auto()  # the field's own, or its `default_when`
    PRESET = enum.auto()
    AGENT = enum.auto()  # the `defaults` of a user's agent
    STORED = enum.auto()  # the config of a run that is trained again. It lists every setting
    IMPLIED = enum.auto()  # by the command, the environment, the hardware, or a field's `when`
    PARENT = enum.auto()  # the run that `init_from` names
    FILE = enum.auto()  # a config file that the user wrote
    GIVEN = enum.auto()  # flags and keywords


GIVEN_LEVELS = (Level.FILE, Level.GIVEN)
USERS_LEVELS = (Level.STORED, *GIVEN_LEVELS)


@dataclass(frozen=True)
class Layer:
    """Values that have one origin."""

    level: Level
    origin: str  # with a leading space, it follows a value in a sentence, as in " in mine.toml"
    values: Mapping[str, Any]
    fixed: Mapping[str, str] = dataclasses.field(default_factory=dict)  # why the user may not change each, and the fix
    filled_in: frozenset[str] = frozenset()  # the values that its file lacks, as it is older than those settings


class Unused(NamedTuple):
    """What to tell the user of a setting of theirs that has no effect."""

    message: str  # empty if the setting only repeats the layers beneath it
    is_refused: bool  # otherwise the message is a warning


class Settings:
    """What some layers come to. `settings[name]` is the value of a setting, or one of the `facts` about the run."""

    def __init__(self, fields: Mapping[str, Field], facts: Mapping[str, Any], layers: Iterable[Layer] = ()) -> None:
        """A fact that is costly to find out is given as a function."""
        self.fields = fields
        self.facts = facts
        self.layers = sorted(layers, key=lambda layer: layer.level)
        self.values: dict[str, Any] = {}  # those that any layer has
        self._origins: dict[str, Layer] = {}
        highest = {name: layer for layer in self.layers for name in layer.values}
        for layer in self.layers:
            in_force = [name for name in layer.values if highest[name] is layer and name in fields]
            for each in (*self._implied_by(layer, in_force), layer):
                for name, value in each.values.items():
                    is_table = isinstance(value, dict) and isinstance(self.values.get(name), dict)
                    self.values[name] = self.values[name] | value if is_table else value
                    self._origins[name] = each

    def __getitem__(self, name: str) -> Any:
        if name in self.fields:
            return self.values.get(name, self.fields[name].default)
        return self.facts[name]() if callable(self.facts[name]) else self.facts[name]

    def origin(self, name: str) -> str:
        """Words for where a value comes from. There are none for a flag or a keyword."""
        return self._origins[name].origin if name in self._origins else " by default"

    def plus(self, *layers: Layer, **facts: Any) -> "Settings":
        """With more layers, each in its place, or more facts."""
        return Settings(self.fields, {**self.facts, **facts}, [*self.layers, *layers])

    def only(self, levels: Iterable[Level]) -> "Settings":
        """With the layers of these levels alone."""
        kept = set(levels)
        return Settings(self.fields, self.facts, [layer for layer in self.layers if layer.level in kept])

    def _implied_by(self, layer: Layer, names: list[str]) -> list[Layer]:
        """What those of its values change in the layers beneath it."""
        implied = []
        for name in names:
            rule = self.fields[name].rule
            if not ((rule.implies or rule.replaced_by or rule.excludes) and is_on(layer.values[name])):
                continue
            values = {other: self._value(each) for other, each in (rule.implies or {}).items()}
            values |= {other: self.fields[other].off for other in (rule.replaced_by, rule.excludes) if other}
            if changes := {other: value for other, value in values.items() if self[other] != value}:
                implied.append(Layer(Level.IMPLIED, f" because of {name}{layer.origin}", changes))
        return implied

    def _value(self, declared: Any) -> Any:
        return declared(self) if callable(declared) else declared

    def adapted(self) -> "Settings":
        """With each field's `default_when` and `when`, in the order of the fields."""
        settings = self
        stored = self.only([Level.STORED])
        for name, field in self.fields.items():
            for level, table in ((Level.DEFAULT, field.rule.default_when), (Level.IMPLIED, field.rule.when)):
                for key, declared in (table or {}).items():
                    if all(holds(condition, settings) for condition in each_of(key)):
                        # A stored run has the last word on what already held for it.
                        is_settled = stored.layers and all(holds(condition, stored) for condition in each_of(key))
                        place = min(level, Level.AGENT) if is_settled else level
                        origin = f" with {' and '.join(map(in_words, each_of(key)))}"
                        settings = settings.plus(Layer(place, origin, {name: settings._value(declared)}))
        return settings

    def require_consistent(self) -> None:
        """Refuses a value of the user's that contradicts a fixed one, and pairs that exclude each other."""
        asked = self.only(GIVEN_LEVELS)
        for layer in self.layers:
            for name, reason in layer.fixed.items():
                if asked.values.get(name, layer.values[name]) != layer.values[name]:
                    raise InputError(f"{asked._stated(name)}, but {reason}.")
        for name, field in self.fields.items():
            if not ((other := field.rule.excludes) and is_on(self[name]) and is_on(self[other])):
                continue
            if not first_unmet(self.fields[other], self.fields, self):  # or else it is refused as unused
                raise InputError(
                    f"{self._stated(name)} and {self._stated(other)}, but these exclude each other. Turn one off."
                )

    def unused(self, among: Iterable[str] = ()) -> dict[str, Unused]:
        """The user's settings that have no effect. By default it looks among all."""
        beneath = {level: self.only(set(Level) - {level, *GIVEN_LEVELS}) for level in USERS_LEVELS}
        found = {}
        for name in among or self.fields:
            field, layer = self.fields[name], self._origins.get(name)
            if not layer or layer.level not in USERS_LEVELS:
                continue
            is_off = not is_on(self[name]) and (field.rule.zero_is_off or self[name] == field.default)
            is_harmless = is_off or name in layer.filled_in or self[name] == beneath[layer.level][name]
            if condition := first_unmet(field, self.fields, self):
                # A flag may turn off a switch of the file's, and a stored run lists what it never used.
                switches = [each for each in names_in(condition) if each in layer.values]
                is_excused = layer.level is Level.STORED or any(self._origins[each] is not layer for each in switches)
                message = "" if is_harmless else self._why_unused(field, condition)
                found[name] = Unused(message, not (is_harmless or is_excused))
        return found

    def _why_unused(self, field: Field, condition: Condition) -> str:
        switches = [name for name in names_in(condition) if name in self.fields]
        stated = [self._stated(name) for name in switches if self[name] or self._is_turned_off(name)]
        now = f"but {', and '.join(stated)}" if stated else "and has no effect here"
        fix = field.rule.hint or ("Change that, or leave it out." if switches else "Leave it out.")
        return f"{field.name}{self.origin(field.name)} needs {in_words(condition)}, {now}. {fix}"

    def _is_turned_off(self, name: str) -> bool:
        return name in self._origins and self._origins[name].level is not Level.STORED and self[name] not in ("", ())

    def _stated(self, name: str) -> str:
        return f"{name} is {list(self[name]) if isinstance(self[name], tuple) else self[name]}{self.origin(name)}"


def after_changes(
    fields: Mapping[str, Field], facts: Mapping[str, Any], config: Config, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """A running config's values, with these changes and what they imply. One that would have no effect is refused."""
    layers = [Layer(Level.PARENT, " in this run", vars(config)), Layer(Level.GIVEN, "", changes)]
    settings = Settings(fields, facts, layers)
    refuse_unused(settings.unused())
    return settings.values


def refuse_unused(unused: Mapping[str, Unused]) -> None:
    """Raises an `InputError` for the first of them that is refused."""
    for each in unused.values():
        if each.is_refused:
            raise InputError(each.message)

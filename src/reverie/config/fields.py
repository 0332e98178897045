"""Frozen dataclasses whose fields declare their own help, their range and what they depend on.

Flags, config files and Python arguments all pass through `coerce`, so they accept the same spellings.
"""

import dataclasses
import enum
import functools
import inspect
import math
import operator
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from reverie.config.spellings import misfit, parse_count, parse_seconds, split_numbers
from reverie.core.errors import InputError, suggest

MAX_COUNT = 10**15
_RANGE = ("low", "high", "above")
_LONGEST_LISTS = {int: 16, float: 4096, str: 256}
_WANTED = {bool: "true or false", float: "a finite number", str: "text", dict[str, Any]: "a table of names and values"}

Condition = str | Callable[[Any], Any]  # as config/conditions.py reads it
Conditions = Condition | tuple[Condition, ...]  # all of which must hold


@dataclass(frozen=True)
class Rule:
    """What a field means, which values it takes, and how it goes with the other settings.

    A value in `implies`, `when` or `default_when` may be a function of the settings.
    """

    help: str = ""
    low: float | None = None
    high: float | None = None
    above: float | None = None
    zero_is_off: bool = False
    is_duration: bool = False  # in seconds, which may be written as 90m, 2h or 1:30:00
    flag: str = ""  # for a list or table that is given one item at a time, as in --wrapper
    can_change: bool = False  # a callback may set it during the run
    on_resume: bool = False  # a resume may change it, as it does not alter the state that was saved
    needs: Conditions = ()  # without which it has no effect
    hint: str = ""  # what to use instead, where it has none
    replaced_by: str = ""  # a setting that takes its place, and that giving this one turns off
    excludes: str = ""  # a setting that must be off while this one is on, and that this one turns off
    implies: Mapping[str, Any] | None = None  # the values that it sets for other settings, unless it is off
    when: Mapping[Conditions, Any] | None = None  # its value under each condition, whatever the preset says
    default_when: Mapping[Conditions, Any] | None = None  # likewise, unless the preset has one

    def allows(self, value: float) -> bool:
        """Whether a number lies in the range."""
        return (
            (self.low is None or value >= self.low)
            and (self.above is None or value > self.above)
            and (self.high is None or value <= self.high)
        )

    def range_text(self) -> str:
        """The range in words, or nothing if there is none."""
        if self.low is None and self.above is None:
            return "" if self.high is None else f"at most {self.high}"
        if self.high is None:
            return f"at least {self.low}" if self.above is None else f"greater than {self.above}"
        return f"in [{self.low}, {self.high}]" if self.above is None else f"in ({self.above}, {self.high}]"


def setting(default: Any, help: str = "", **limits: Any) -> Any:
    """Declares a config field with its default, its help text, its range and what it depends on.

    Without a help text, it amends the field of that name which the class inherits.
    """
    metadata = {"rule": Rule(help, **limits), "limits": limits}
    if isinstance(default, dict | list | set):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Field:
    """One setting of a config class."""

    name: str
    kind: Any  # the annotation, less any `| None`
    default: Any
    rule: Rule
    is_optional: bool = False  # it takes None, even if that is not its default

    @property
    def choices(self) -> dict[str, Any]:
        """The values of a `Literal` or an enum, each by the word for it."""
        return _choices(self.kind)

    @functools.cached_property
    def item(self) -> Any:
        """The type of a list's items, or None if the field is no list of one type."""
        kinds = set(typing.get_args(self.kind)) - {...}
        is_list = typing.get_origin(self.kind) in (tuple, list, Sequence)
        return kinds.pop() if is_list and len(kinds) == 1 else None

    @property
    def is_list(self) -> bool:
        """Whether the field holds several values of one type."""
        return self.item is not None

    @property
    def is_table(self) -> bool:
        """Whether the field holds a table of names and values."""
        return dict in (self.kind, typing.get_origin(self.kind))

    @property
    def flag(self) -> str:
        """A table is filled one item at a time, so its flag is singular."""
        name = self.name.removesuffix("s") if self.is_table else self.name
        return "--" + (self.rule.flag or name.replace("_", "-"))

    @property
    def shown_default(self) -> str:
        """Its default as a user would type it, or nothing if that is empty."""
        if self.default in (None, dataclasses.MISSING, {}):
            return ""
        items = self.default if self.is_list else [self.default]
        return " ".join(str(item).lower() if isinstance(item, bool) else str(plain(item)) for item in items)

    @property
    def off(self) -> Any:
        """The value that turns it off."""
        return None if self.is_optional else "none" if self.choices else self.kind()


def fields_of(config_class: type) -> dict[str, Field]:
    """A config class's fields by name, inherited ones included."""
    return dict(_read_fields(config_class))


@functools.cache
def _read_fields(config_class: type) -> dict[str, Field]:
    hints = typing.get_type_hints(config_class, include_extras=True)
    found = {}
    for field in dataclasses.fields(config_class):
        hint = hints[field.name]
        kinds = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
        kind = functools.reduce(operator.or_, (each for each in kinds if each is not types.NoneType))
        default = field.default_factory() if callable(field.default_factory) else field.default
        found[field.name] = Field(
            field.name, kind, default, _rule_of(config_class, field.name), types.NoneType in kinds
        )
    return found


def _rule_of(config_class: type, name: str) -> Rule:
    """A subclass that only changes the default keeps its parent's rule. A new rule without a range keeps the range."""
    rule = Rule()
    for each in reversed(config_class.__mro__):
        if name in inspect.get_annotations(each) and name in vars(each).get("__dataclass_fields__", ()):
            declared = vars(each)["__dataclass_fields__"][name].metadata
            limits = declared.get("limits", {})
            if "rule" in declared and declared["rule"].help:
                kept = {} if limits.keys() & _RANGE else {end: getattr(rule, end) for end in _RANGE}
                rule = dataclasses.replace(declared["rule"], **kept)
            else:
                rule = dataclasses.replace(rule, **limits)
    return rule


@dataclass(frozen=True, kw_only=True)
class Config:
    """The base of frozen dataclasses of settings. Each field is converted and checked on construction."""

    network_fields: ClassVar[tuple[str, ...]] = ()  # what a run must share with one that it starts from
    critic_fields: ClassVar[tuple[str, ...]] = ()  # and these too, if it takes over the critic
    acting_fields: ClassVar[tuple[str, ...]] = ()  # what it takes from that one only as defaults
    usually_keeps_critic: ClassVar[bool] = True
    can_pretrain: ClassVar[bool] = False  # so a run of no steps makes sense
    learns_offline: ClassVar[bool] = False
    usual_held_out: ClassVar[float] = 0.1  # the share of its data that an offline run does not learn from
    keeps_demos_apart: ClassVar[bool] = True  # in a memory of their own
    uses_torch_compile: ClassVar[bool] = False  # its agent calls `Setup.compiled`
    uses_bfloat16: ClassVar[bool] = False  # for more than its convolutions

    def __post_init__(self) -> None:
        for name, field in fields_of(type(self)).items():
            object.__setattr__(self, name, coerce(field, getattr(self, name)))

    def to_dict(self) -> dict[str, Any]:
        """The fields as TOML can hold them. It has no None, so that is left out where it is the default."""
        return {
            name: "none" if value is None else plain(value)
            for name, field in fields_of(type(self)).items()
            if (value := getattr(self, name)) is not None or field.default is not None
        }


def built(config_class: Any, values: Mapping[str, Any]) -> Any:
    """A config from those of the values that are its own."""
    fields = fields_of(config_class)
    return config_class(**{name: values.get(name, field.default) for name, field in fields.items()})


def plain(value: Any) -> Any:
    """With enums as their values, paths as text, and so on. A table may hold dates, which TOML has too."""
    if type(value) in (bool, int, float, str) or type(value).__module__ == "datetime":
        return value
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)


def coerce(field: Field, value: Any) -> Any:
    """`value` as the field's type, or an `InputError` that says what the field takes."""
    if value is dataclasses.MISSING:
        raise InputError(f"{field.name} has no default. Give it a value.")
    is_word = (field.kind is str and not field.is_optional) or "none" in field.choices
    if value is None or (isinstance(value, str) and value.lower() == "none" and not is_word):
        if field.is_optional or field.default is None:
            return None
        if field.rule.zero_is_off or field.default == "":
            return field.kind()
    if not field.is_list:
        return _one(field, field.kind, value)
    items = list(value) if isinstance(value, list | tuple) else [value]
    if field.item in (int, float):
        items = split_numbers(items)
    elif field.item is str and (value is None or (isinstance(value, str) and not value)):
        items = []
    if len(items) > (most := _LONGEST_LISTS.get(field.item, math.inf)):
        raise InputError(f"{field.name} takes at most {most} items, got {len(items)}.")
    items = [_one(field, field.item, item) for item in items]
    if "" in items:
        raise misfit(field.name, "a list of names", value)
    return tuple(items) if ... in typing.get_args(field.kind) else _validated(field, field.kind, items)


def _one(field: Field, kind: Any, value: Any) -> Any:
    """Our own spellings come first, then pydantic, then the range."""
    name, rule = field.name, field.rule
    if choices := _choices(kind):
        return _choice(name, choices, value)
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if rule.is_duration and isinstance(value, str):
        value = parse_seconds(name, value)
    value = parse_count(name, value) if kind is int else _validated(field, kind, value)
    if isinstance(value, int | float) and not rule.allows(value):
        raise misfit(name, rule.range_text(), value)
    if kind is int and rule.high is None and value > MAX_COUNT:
        raise misfit(name, f"at most {MAX_COUNT:.0e}", value)
    return value


def _choices(kind: Any) -> dict[str, Any]:
    if isinstance(kind, enum.EnumType):
        members: Mapping[str, Any] = kind.__members__
        return {name.lower(): each for name, each in members.items()}
    return {str(each): each for each in typing.get_args(kind)} if typing.get_origin(kind) is Literal else {}


def _choice(name: str, choices: dict[str, Any], value: Any) -> Any:
    def folded(each: Any) -> str:
        return str(plain(each) if isinstance(each, enum.Enum) else each).strip().lower().replace("-", "_")

    if str(value) in choices:
        return choices[str(value)]
    for word, choice in choices.items():
        if folded(value) in (folded(word), folded(choice)):
            return choice
    hint = suggest(folded(value), choices)
    raise misfit(name, f"one of {', '.join(choices)}", value, hint if "Did you mean" in hint else "")


def _validated(field: Field, kind: Any, value: Any) -> Any:
    validator = _validator(kind)
    try:
        # pydantic would take true for 1.0.
        return validator.validate_python(str(value) if kind is float and isinstance(value, bool) else value)
    except ValueError as error:
        wanted = _WANTED.get(kind, f"of type {kind.__name__ if isinstance(kind, type) else kind}")
        detail = "" if kind in _WANTED else f" {error.errors()[0]['msg']}."  # type: ignore[attr-defined]
        raise misfit(field.name, f"{wanted} {field.rule.range_text()}".strip(), value, detail) from None


@functools.cache
def _validator(kind: Any) -> Any:
    """The stock settings need only pydantic's core, which is imported in a third of the time."""
    from pydantic_core import SchemaValidator, core_schema

    schemas = {
        bool: core_schema.bool_schema(),
        float: core_schema.float_schema(allow_inf_nan=False),
        str: core_schema.str_schema(),
        dict[str, Any]: core_schema.dict_schema(core_schema.str_schema()),
    }
    if kind in schemas:
        return SchemaValidator(schemas[kind])
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(kind)
        adapter.json_schema()  # only what can be written down has one
    except pydantic.PydanticUserError:
        raise InputError(f"A setting cannot be a {kind}, as config.toml could not hold it. Use a Literal.") from None
    return adapter

"""Frozen dataclasses whose fields carry their own help and range, and are checked when made.

Flags, config files and Python arguments all pass through `coerce`, so they accept the same spellings.
"""

import dataclasses
import functools
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar, Literal

from reverie.core.errors import InputError, suggest

MAX_COUNT = 10**15
MAX_LIST_LENGTH = 16
MAX_NAMES = 256
MAX_REALS = 4096
_COUNT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)([km]?)")
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True}
_SWITCH_WORDS |= {"false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Rule:
    """What a field means and which values it takes."""

    help: str
    low: float | None = None
    high: float | None = None
    above: float | None = None
    zero_is_off: bool = False
    is_duration: bool = False  # in seconds, which may be written as 90m, 2h or 1:30:00
    flag: str = ""  # for a list or table that is given one item at a time, as in --wrapper
    can_change: bool = False  # a callback may set it during the run

    def allows(self, value: float) -> bool:
        """Whether a number lies in the range."""
        return (
            (self.low is None or value >= self.low)
            and (self.above is None or value > self.above)
            and (self.high is None or value <= self.high)
        )

    def range_text(self) -> str:
        """The range in words, for an error message."""
        if self.high is None:
            return f"at least {self.low}" if self.above is None else f"greater than {self.above}"
        return f"in [{self.low}, {self.high}]" if self.above is None else f"in ({self.above}, {self.high}]"


def setting(default: Any, help: str, **limits: Any) -> Any:
    """Declares a config field with its default, its help text and the limits of `Rule`."""
    metadata = {"rule": Rule(help, **limits)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Field:
    """One setting of a config class."""

    name: str
    kind: Any  # the annotation, less any `| None`
    default: Any
    rule: Rule

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that the field takes, or none if it is not a `Literal`."""
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    @property
    def is_list(self) -> bool:
        """Whether the field holds several numbers, or several names."""
        return typing.get_origin(self.kind) is tuple

    @property
    def holds_names(self) -> bool:
        """Whether the field is a list of texts."""
        return self.is_list and typing.get_args(self.kind)[0] is str

    @property
    def holds_reals(self) -> bool:
        """Whether the field is a list of numbers that need not be whole."""
        return self.is_list and typing.get_args(self.kind)[0] is float

    @property
    def is_table(self) -> bool:
        """Whether the field holds a table of names and values."""
        return typing.get_origin(self.kind) is dict


def fields_of(config_class: type) -> dict[str, Field]:
    """A config class's fields by name, inherited ones included."""
    return dict(_read_fields(config_class))


@functools.cache
def _read_fields(config_class: type) -> dict[str, Field]:
    hints = typing.get_type_hints(config_class)
    found = {}
    for field in dataclasses.fields(config_class):
        kind = hints[field.name]
        if isinstance(kind, types.UnionType):
            kind = typing.get_args(kind)[0]
        default = {} if field.default is dataclasses.MISSING else field.default
        found[field.name] = Field(field.name, kind, default, _rule_of(config_class, field.name))
    return found


def _rule_of(config_class: type, name: str) -> Rule:
    """A field's rule. A subclass that only changes the default keeps its parent's, and a plain field has no limits."""
    for each in config_class.__mro__:
        field = vars(each).get("__dataclass_fields__", {}).get(name)
        if field and "rule" in field.metadata:
            return field.metadata["rule"]
    return Rule("")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The base of frozen dataclasses of settings. Each field is converted and checked on construction."""

    network_fields: ClassVar[tuple[str, ...]] = ()  # what a run must share with one that it starts from
    critic_fields: ClassVar[tuple[str, ...]] = ()  # and these too, if it takes over the critic
    usually_keeps_critic: ClassVar[bool] = True
    can_pretrain: ClassVar[bool] = False  # so a run of no steps makes sense

    def __post_init__(self) -> None:
        for name, field in fields_of(type(self)).items():
            object.__setattr__(self, name, coerce(field, getattr(self, name)))

    @classmethod
    def fitted(cls, preset: dict[str, Any], given: Mapping[str, Any], count: int) -> dict[str, Any]:
        """A preset's values, adjusted to what the user has `given`, and to a `count` of environments; 0 is its own."""
        return preset

    @classmethod
    def offline_settings(
        cls, given: Mapping[str, Any], *, updates: int | None, held_out: float, frames: int
    ) -> dict[str, Any] | None:
        """What is `given`, with all that learning from so many frames alone implies. None if its agent cannot."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """The fields that have a value; TOML has no way to write None."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


def coerce(field: Field, value: Any) -> Any:
    """`value` as the field's type, or an `InputError` that says what the field takes."""
    if value is None or (isinstance(value, str) and value.lower() == "none" and field.kind is not str):
        if field.default is None:
            return None
        if field.rule.zero_is_off or field.default == "":
            return field.kind()
    if field.choices:
        return _choice(field, value)
    if field.holds_names:
        return _names(field, value)
    if field.is_list:
        return _numbers(field, value)
    if field.is_table:
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return dict(value)
        raise InputError(f"{field.name} must be a table of names and values, got {_shown(value)}.")
    if field.kind is bool:
        if str(value).lower() in _SWITCH_WORDS:
            return _SWITCH_WORDS[str(value).lower()]
        raise InputError(f"{field.name} must be true or false, got {_shown(value)}.")
    if field.kind is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        raise InputError(f"{field.name} must be text, got {_shown(value)}.")
    if field.rule.is_duration and isinstance(value, str):
        value = _seconds(field, value)
    return _in_range(field, parse_count(field.name, value) if field.kind is int else _real(field, value))


def parse_count(name: str, value: Any) -> int:
    """A whole number, written as 100000, 100_000, 1e5, 100k or 0.1M."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    text = str(value).strip().lower().replace("_", "") if is_number or isinstance(value, str) else ""
    if match := _COUNT.fullmatch(text):
        count = Decimal(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]]
        if count == count.to_integral_value():
            return int(count)
    raise InputError(f"{name} must be a whole number, such as 100000, 1e5 or 100k, got {_shown(value)}.")


def _seconds(field: Field, text: str) -> float:
    if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text.strip()):
        return 3600.0 * float(match[1]) + 60 * int(match[2]) + int(match[3])
    if match := re.fullmatch(r"(\d*\.?\d+(?:e\d)?) ?([smhd]?)", text.strip().lower()):
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}[match[2]]
    raise InputError(f"{field.name} must be a length of time, such as 600, 90m, 2h or 1:30:00, got {_shown(text)}.")


def _real(field: Field, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        rule = field.rule
        bounded = rule.low is not None or rule.above is not None
        wanted = f"a finite number {rule.range_text()}" if bounded else "a finite number"
        raise InputError(f"{field.name} must be {wanted}, got {_shown(value)}.")
    return number


def _in_range(field: Field, number: float) -> float:
    if not field.rule.allows(number):
        raise InputError(f"{field.name} must be {field.rule.range_text()}, got {_shown(number)}.")
    if isinstance(number, int) and field.rule.high is None and number > MAX_COUNT:
        raise InputError(f"{field.name} must be at most {MAX_COUNT:.0e}, got {_shown(number)}.")
    return number


def _choice(field: Field, value: Any) -> str:
    word = str(value).strip().lower().replace("-", "_")
    if word not in field.choices:
        hint = suggest(word, field.choices)
        raise InputError(
            f"{field.name} must be one of {', '.join(field.choices)}, got {_shown(value)}."
            + (hint if "Did you mean" in hint else "")
        )
    return word


def _names(field: Field, value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [] if value is None or value == "" else [value]
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
    if not all(isinstance(item, str) and item for item in items):
        raise InputError(f"{field.name} must be a list of names, got {_shown(value)}.")
    if len(items) > MAX_NAMES:
        raise InputError(f"{field.name} takes at most {MAX_NAMES} names, got {len(items)}.")
    return tuple(items)


def _numbers(field: Field, value: Any) -> tuple[float, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    words = [word for item in items for word in re.split(r"[\s,()\[\]]+", str(item)) if word]
    most = MAX_REALS if field.holds_reals else MAX_LIST_LENGTH
    if len(words) > most:
        raise InputError(f"{field.name} takes at most {most} numbers, got {len(words)}.")
    read = (_real(field, word) if field.holds_reals else parse_count(field.name, word) for word in words)
    return tuple(_in_range(field, number) for number in read)


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."

"""Reads counts, lengths of time and lists of numbers as people write them."""

import numbers
import re
from decimal import Decimal
from typing import Any

from reverie.core.errors import InputError

_COUNT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)([km]?)")


def parse_count(name: str, value: Any) -> int:
    """A whole number, written as 100000, 100_000, 1e5, 100k or 0.1M."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    text = str(value).strip().lower().replace("_", "") if is_number or isinstance(value, str) else ""
    if match := _COUNT.fullmatch(text):
        count = Decimal(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]]
        if count == count.to_integral_value():
            return int(count)
    raise misfit(name, "a whole number, such as 100000, 1e5 or 100k", value)


def parse_seconds(name: str, text: str) -> float:
    """A length of time, written as 600, 90m, 2h or 1:30:00."""
    if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text.strip()):
        return 3600.0 * float(match[1]) + 60 * int(match[2]) + int(match[3])
    if match := re.fullmatch(r"(\d*\.?\d+(?:e\d)?) ?([smhd]?)", text.strip().lower()):
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}[match[2]]
    raise misfit(name, "a length of time, such as 600, 90m, 2h or 1:30:00", text)


def split_numbers(items: list[Any]) -> list[str]:
    """The numbers in items such as 64, "64,64" or "[64, 64]"."""
    return [word for item in items for word in re.split(r"[\s,()\[\]]+", str(item)) if word]


def misfit(name: str, wanted: str, value: Any, hint: str = "") -> InputError:
    """The error for a value that a setting does not take."""
    text = repr(value)
    return InputError(f"{name} must be {wanted}, got {text if len(text) <= 60 else text[:57] + '...'}.{hint}")

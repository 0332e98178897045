"""Flags and their help, derived from the config dataclasses."""

import argparse
import re
import tomllib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from reverie.config.fields import Field
from reverie.core.errors import InputError, suggest

_NEGATIVE_NUMBER = re.compile(r"-(\d|\.\d|inf$)")


class Parser(argparse.ArgumentParser):
    """Reports mistakes as one `InputError`, and leaves out of the result the flags that were not given."""

    def __init__(self, prog: str, description: str | None, **options: Any) -> None:
        super().__init__(
            prog, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS, **options
        )
        self.add_argument("--debug", action="store_true", help="Show the traceback of an error.")
        self.add_argument("--plugin", metavar="FILE.py", help="Import this first, for your own encoders and agents.")

    def error(self, message: str) -> NoReturn:
        """Raises argparse's complaint as an `InputError`, instead of exiting."""
        raise InputError(f"{message[0].upper()}{message[1:]}. See: {self.prog} --help")

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        """Parses the words into the options that were given. Flags may be in any case, and have underscores."""
        known = self._option_string_actions
        cleaned: list[str] = []
        for word in words:
            flag, equals, value = word.partition("=")
            if word.startswith("--") and len(word) > 2:
                flag = flag.lower().replace("_", "-")
                if flag not in known:
                    raise InputError(f"Unknown flag '{flag}'.{suggest(flag, known)} See: {self.prog} --help")
                word = flag + equals + value
            # argparse would take -1e-3 for a flag.
            if _NEGATIVE_NUMBER.match(word) and cleaned and cleaned[-1] in known:
                cleaned[-1] += f"={word}"
            else:
                cleaned.append(word)
        options = vars(self.parse_intermixed_args(cleaned))
        options.pop("debug", None)
        return {name: value for name, value in options.items() if value is not None}

    def add_fields(self, title: str, fields: Iterable[Field], *, defaults: bool = True) -> None:
        """Adds a group with a flag for each config field."""
        group = self.add_argument_group(title)
        for field in fields:
            flag = "--" + (field.rule.flag or field.name.replace("_", "-"))
            text = field.rule.help.replace("%", "%%")
            if defaults and field.default not in (None, {}, "", ()):
                shown = " ".join(map(str, field.default)) if field.is_list else str(field.default).lower()
                text += f" [{shown}]"
            if field.is_table:
                single = flag if field.rule.flag else flag[:-1]
                group.add_argument(single, dest=field.name, action=_KeyValue, metavar="KEY=VALUE", help=text)
            elif field.holds_names and field.rule.flag:
                group.add_argument(flag, dest=field.name, action="append", metavar="NAME", help=text)
            elif field.holds_names:
                group.add_argument(flag, action="extend", nargs="+", metavar="NAME", help=text)
            elif field.kind is bool:
                group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
            elif field.is_list:
                group.add_argument(flag, nargs="*", metavar="X" if field.holds_reals else "N", help=text)
            else:
                metavar = "|".join(field.choices) or {int: "N", float: "X"}.get(field.kind, "TEXT")
                group.add_argument(flag, metavar="TIME" if field.rule.is_duration else metavar, help=text)


class _KeyValue(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        key, equals, text = values.partition("=")
        if not (key and equals):
            raise InputError(f"{option_string} takes KEY=VALUE, as in {option_string} size=8, got '{values}'.")
        vars(namespace).setdefault(self.dest, {})[key] = _literal(text)


def _literal(text: str) -> Any:
    """A number, switch, list or table where the text reads as one in TOML; otherwise the text."""
    spelled = text.lower() if text in ("True", "False") else re.sub(r"^(-?)\.(?=\d+$)", r"\g<1>0.", text)
    try:
        (value,) = tomllib.loads(f"value = {spelled}").values()
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, int | float | str | list | dict) and "#" not in text and value == value else text

"""Flags and their help, derived from the config dataclasses."""

import argparse
import re
import tomllib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

from reverie.config.fields import Field
from reverie.core.errors import InputError, suggest

_NEGATIVE_NUMBER = re.compile(r"-(\d|\.\d|inf$)")


class Parser(argparse.ArgumentParser):
    """Reports mistakes as one `InputError`, and leaves out of the result the flags that were not given."""

    def __init__(self, prog: str, description: str | None, *, has_quiet: bool = True, **options: Any) -> None:
        super().__init__(
            prog, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS, **options
        )
        if has_quiet:
            self.add_argument("--quiet", action="store_true", help="Print only warnings and errors.")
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

    def add_fields(
        self, title: str, fields: Iterable[Field], *, defaults: bool = True, hidden: Collection[str] = ()
    ) -> None:
        """Adds a group with a flag for each config field. Those that are `hidden` stay out of the help."""
        group = self.add_argument_group(title)
        for field in fields:
            text = field.rule.help + (f" [{field.shown_default}]" if defaults and field.shown_default else "")
            shown = argparse.SUPPRESS if field.name in hidden else text.replace("%", "%%")
            group.add_argument(field.flag, dest=field.name, help=shown, **_how_to_read(field))


def _how_to_read(field: Field) -> dict[str, Any]:
    if field.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if field.is_table:
        named = re.match(r"[A-Z]+=[A-Z]+", field.rule.help)
        return {"action": _KeyValue, "metavar": named[0] if named else "KEY=VALUE"}
    if field.item is str:
        return {"metavar": "NAME"} | ({"action": "append"} if field.rule.flag else {"action": "extend", "nargs": "+"})
    metavar = "|".join(field.choices) or {int: "N", float: "X"}.get(field.item or field.kind, "TEXT")
    return {"metavar": "TIME" if field.rule.is_duration else metavar, "nargs": "*" if field.is_list else None}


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

"""The errors that users see. Each message names the cause and the fix."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any

from reverie.core.extras import add_extra


class ReverieError(Exception):
    """Base of every error that reverie raises on purpose."""


class InputError(ReverieError, ValueError):
    """Something that the user gave is wrong; nothing was trained. Exit status 2."""


class Halt(Exception):
    """For an environment to raise, as after a protective stop. The run or sweep stops, whatever `max_faults` allows."""


def halt_within(error: BaseException) -> Halt | None:
    """The `Halt` that an exception is, was raised from or during, or holds in a group. A driver may wrap one."""
    found = [error]
    for each in found:
        if isinstance(each, Halt):
            return each
        linked = (each.__cause__, each.__context__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()))
        found += [other for other in linked if other is not None and not any(other is seen for seen in found)]
    return None


class RunError(ReverieError, RuntimeError):
    """A run stopped part-way; its last checkpoint stays usable. Exit status 1."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, naming the closest of `known`, or all of them if they are few."""
    by_folded = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower()[:200], by_folded, n=1, cutoff=0.6)
    if close:
        return f" Did you mean '{by_folded[close[0]]}'?"
    if 0 < len(by_folded) <= 12:
        return f" Choose from: {', '.join(by_folded.values())}."
    return ""


def describe(error: BaseException) -> str:
    """Someone else's exception as `Type: message`."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


class Halted(RunError):
    """An environment has raised `Halt`."""


def diverged(what: str) -> RunError:
    """The error for a value that training has made NaN or infinite."""
    return RunError(
        f"Training diverged: {what} is not finite (NaN or infinity). "
        "Lower learning_rate, or turn on the agent's normalisation of observations and returns."
    )


def import_extra(module: str, extra: str, needed_by: str = "This") -> Any:
    """Imports an optional module, or raises an `InputError` that names the extra to install.

    In the virtual environment that `run.py` made, and nowhere else, a missing extra is installed first.
    """
    add_extra(extra)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{needed_by} needs the '{extra}' extra ({error}). "
            f"Install reverie[{extra}]: in the project's folder, run pip install '.[{extra}]'"
        ) from error

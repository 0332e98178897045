"""What every public function does first about the user's code."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from reverie.core import readings
from reverie.core.plugins import reload_plugins
from reverie.core.script_guard import is_importing, refuse_during_import

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_running: list[object] = []


def command(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a public function. It reads edited files again, unless it is called within another, as by a callback."""

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        refuse_during_import(function.__name__)
        _running.append(function)
        try:
            if len(_running) == 1 and not is_importing():
                readings.look_again()
                reload_plugins()
            return function(*args, **kwargs)
        finally:
            _running.remove(function)

    return run

"""Names the user's functions and classes as text, and imports them again by those names.

A name is `/path/file.py:Name` or `module:Name`. What no other process could import, such as a lambda or a class in
a notebook, gets a name that starts with `<python>:`.
"""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from reverie.core import readings
from reverie.core.errors import InputError, describe, suggest
from reverie.core.script_guard import guarding
from reverie.core.user_files import file_of, users_file

UNNAMED = "<python>:"
_FILE_PREFIX = "_reverie_env_"

_folders: list[str] = []  # those that were put on `sys.path` for a file's neighbours, the latest first


def overrides(thing: Any, base: type, *names: str) -> bool:
    """Whether its class has any of these attributes other than as `base` has it."""
    return any(getattr(type(thing), name) is not getattr(base, name) for name in names)


def importable_name(thing: Any) -> str | None:
    """The name by which another process can import a function or a class, or None if there is none.

    For the rest of the command, that name gives this very code, even if its file has been edited.
    """
    name = getattr(thing, "__qualname__", "")
    module = sys.modules.get(getattr(thing, "__module__", ""))
    file = _file_of(module)
    if not (module and file and getattr(module, name, None) is thing):
        return None
    readings.keep(module.__name__)
    if module.__name__ != "__main__":
        return f"{module.__name__ if module.__package__ else file}:{name}"
    # Importing a script without the usual guard would run it again.
    has_guard = file.is_file() and re.search(rb"(?m)^if\s+__name__\s*==", file.read_bytes())
    return f"{file}:{name}" if has_guard else None


def absolute_name(name: str) -> str:
    """`file.py:Name` with the file's absolute path. Any other name is returned as it is."""
    where, _, attribute = name.rpartition(":")
    return f"{_absolute(where)}:{attribute}" if where.endswith(".py") else name


def short_name(name: str) -> str:
    """A name without its file, its module and any enclosing scopes."""
    return name.rpartition(":")[2].rpartition(".")[2] if ":" in name else name


def is_same_code(stored: str, given: str) -> bool:
    """Whether `given` can be taken for the code that a run stored: the same, moved or copied, or never named."""
    if stored == given or stored.startswith(UNNAMED):
        return True
    old_place, _, old_name = stored.rpartition(":")
    new_place, _, new_name = given.rpartition(":")
    if old_name != new_name:
        return False
    try:
        return not old_place.endswith(".py") or Path(old_place).read_bytes() == _absolute(new_place).read_bytes()
    except OSError:
        return not Path(old_place).exists()


def import_code(where: str, *, if_missing: str = "") -> ModuleType:
    """Imports `file.py` or a module by its name, unless it is loaded and was not edited before this command.

    `if_missing` is advice for the error about a file that does not exist.
    """
    is_file = where.endswith(".py")
    if is_file and not (path := _absolute(where)).is_file():
        hint = suggest(path.name, [other.name for other in path.parent.glob("*.py")])
        raise InputError(f"There is no file {path}.{hint} {if_missing}".rstrip())
    name, file = _locate(where)
    if name not in sys.modules:
        try:
            with guarding(file):
                if is_file and name.startswith(_FILE_PREFIX):
                    _run_file(name, path)
                importlib.import_module(name)
        except Exception as error:
            if name.startswith(_FILE_PREFIX):
                readings.forget(name)
            what = path if is_file else f"the module '{where}'"
            problem = error if isinstance(error, InputError) else describe(error)
            raise InputError(f"Could not import {what}: {problem}") from error
        readings.keep(name)
    return sys.modules[name]


def digests_of(where: str) -> readings.Digests:
    """Those of the user's files that `import_code` has run for `where`, or would."""
    name, file = _locate(where)
    return readings.settle(name, file) if file and file.is_file() else {}


def find_function(name: str) -> Callable[..., Any]:
    """The function or class that `file.py:Name` or `module:Name` names."""
    where, _, attribute = name.rpartition(":")
    module = import_code(where)
    if not callable(getattr(module, attribute, None)):
        raise no_such_function(module, where, attribute)
    return getattr(module, attribute)


def no_such_function(module: ModuleType, where: str, name: str) -> InputError:
    """The error for a name that a module lacks, with the closest one that it has."""
    functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    return InputError(f"{where} has no function or class '{name}'.{suggest(name, functions)}")


def _absolute(file: str) -> Path:
    return Path(file).expanduser().resolve()


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if file and file.endswith(".py") else None


def _locate(where: str) -> tuple[str, Path | None]:
    """The name of the module, and its file if that is the user's. One that has been edited is unloaded."""
    if where.endswith(".py"):
        path = _absolute(where)
        _look_first_in(path.parent)
        own_name = _FILE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12]
        # A file that is already running, the user's script above all, must not run a second time.
        running = [name for name in (own_name, path.stem, "__main__") if _file_of(sys.modules.get(name)) == path]
        name = [*running, own_name][0]
        file = users_file(str(path))
    else:
        # `python -m reverie` looks in the current folder; the `reverie` script should too.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        file = file_of(where)
        name = "__main__" if file and where not in sys.modules and file == file_of("__main__") else where
    if file:
        readings.forget_edited(name, file)
        readings.settle(name, file)
    return name, file


def _look_first_in(folder: Path) -> None:
    """Lets a file import its own neighbours, and not their namesakes beside a file that was named earlier."""
    entry = str(folder)
    if entry in sys.path and entry not in _folders[1:]:
        return
    for name, file in readings.names_read().items():
        is_elsewhere = str(file.parents[file.name == "__init__.py"]) in set(_folders) - {entry}
        if is_elsewhere and "." not in name and (spec := PathFinder.find_spec(name, [entry])) and spec.origin:
            readings.forget(name)
    others = [each for each in _folders if each != entry and each in sys.path]
    _folders[:] = [entry, *others]
    sys.path[:] = [*(each for each in sys.path if each not in _folders), *_folders]


def _run_file(name: str, path: Path) -> None:
    spec = readings.Loader(name, str(path)).spec()
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # a worker could not import it by this name

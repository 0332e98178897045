"""Names the user's functions and classes as text, and imports them again by those names.

A name is `/path/file.py:Name` or `module:Name`. What no other process could import, such as a lambda or a class in
a notebook, gets a name that starts with `<python>:`.
"""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from reverie.core.errors import InputError, describe, suggest

UNNAMED = "<python>:"
_TRAINING_CALLS = ("train", "resume", "online", "sweep")


def importable_name(thing: Any) -> str | None:
    """The name by which another process can import a function or a class, or None if there is none."""
    name = getattr(thing, "__qualname__", "")
    module = sys.modules.get(getattr(thing, "__module__", ""))
    file = _file_of(module)
    if not (module and file and getattr(module, name, None) is thing):
        return None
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


def import_code(where: str, *, if_missing: str = "", refuse_scripts: bool = False) -> ModuleType:
    """Imports `file.py` or a module by its name, unless it is already loaded.

    `if_missing` is advice for the error about a file that does not exist. With `refuse_scripts`, a file that
    would start training as it is imported is refused before any of it runs.
    """
    if where.endswith(".py"):
        return _import_file(_absolute(where), if_missing, refuse_scripts)
    return _import_module(where, refuse_scripts)


def find_function(name: str, *, refuse_scripts: bool = False) -> Callable[..., Any]:
    """The function or class that `file.py:Name` or `module:Name` names."""
    where, _, attribute = name.rpartition(":")
    module = import_code(where, refuse_scripts=refuse_scripts)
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


def _import_module(name: str, refuse_scripts: bool) -> ModuleType:
    # `python -m reverie` looks in the current folder; the `reverie` script should too.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        spec = importlib.util.find_spec(name) if refuse_scripts and name not in sys.modules else None
        if spec and spec.origin and spec.origin.endswith(".py"):
            script = sys.modules.get("__main__")
            if script and _file_of(script) == _absolute(spec.origin):
                return script
            _refuse_a_script(Path(spec.origin))
        return importlib.import_module(name)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Could not import the module '{name}': {describe(error)}") from error


def _import_file(path: Path, if_missing: str, refuse_scripts: bool) -> ModuleType:
    if not path.is_file():
        hint = suggest(path.name, [other.name for other in path.parent.glob("*.py")])
        raise InputError(f"There is no file {path}.{hint} {if_missing}".rstrip())
    # A file that is already running, the user's script above all, must not run a second time.
    name = "_reverie_env_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    for candidate in (name, path.stem, "__main__"):
        module = sys.modules.get(candidate)
        if module and _file_of(module) == path:
            return module
    if refuse_scripts:
        _refuse_a_script(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise InputError(f"Could not import {path}: {describe(error)}") from error
    cloudpickle.register_pickle_by_value(module)  # a worker could not import it by this name
    return module


def _refuse_a_script(path: Path) -> None:
    """Raises if the file's top level calls reverie to train, directly or through the file's own functions."""
    tree = ast.Module([], [])
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # the import itself reports these
        tree = ast.parse(path.read_bytes())
    training = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            packages = [alias.asname or alias.name for alias in node.names if alias.name == "reverie"]
            training |= {f"{package}.{call}" for package in packages for call in _TRAINING_CALLS}
        elif isinstance(node, ast.ImportFrom) and node.module == "reverie":
            training |= {alias.asname or alias.name for alias in node.names if alias.name in _TRAINING_CALLS}
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    pending = list(_calls_in(tree))
    while pending:
        called = pending.pop()
        if called in training:
            raise InputError(
                f"{path} calls {called}() when it is imported, so importing it would train again. "
                'Put that part of the script under: if __name__ == "__main__":'
            )
        if called in functions:
            pending += _calls_in(functions.pop(called))


def _calls_in(node: ast.AST) -> Iterator[str]:
    """What a block calls, leaving out the functions that it only defines and whatever tests `__name__`."""
    for child in ast.iter_child_nodes(node):
        is_guard = isinstance(child, ast.If) and "__name__" in ast.unparse(child.test)
        if is_guard or isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            continue
        if isinstance(child, ast.Call):
            yield ast.unparse(child.func)
        yield from _calls_in(child)

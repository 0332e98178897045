"""Refuses to import a script that trains as it is imported.

Its text is searched first, so that none of it runs. A call that the search misses is stopped when it is made.
"""

import ast
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from reverie.core.errors import InputError
from reverie.core.user_files import text_of, tree_of

# Every other function of reverie's is refused, so that a new one is guarded from the start.
_HARMLESS = ("compile", "dream", "evaluate", "export", "load", "make_env", "report", "results")
_importing: ContextVar[Path | None] = ContextVar("importing", default=None)


@contextlib.contextmanager
def guarding(file: Path | None) -> Iterator[None]:
    """For the block that imports a file of the user's."""
    for function in _functions_called(tree_of(text_of(file))) if file else ():
        _refuse(function, file, "")
    token = _importing.set(file or _importing.get())
    try:
        yield
    finally:
        _importing.reset(token)


def is_importing() -> bool:
    """Whether a file of the user's is being imported."""
    return _importing.get() is not None


def refuse_during_import(function: str) -> None:
    """Raises if reverie's function of that name would train or record because a file is being imported."""
    _refuse(function, _importing.get(), ", itself or through a file that it imports")


def _refuse(function: str, file: Path | None, how: str) -> None:
    if file and function not in _HARMLESS:
        raise InputError(
            f"{file} calls reverie.{function}() when it is imported{how}, so importing it would do that again. "
            'Put that part of the script under: if __name__ == "__main__":'
        )


def _functions_called(tree: ast.Module) -> Iterator[str]:
    """Those of reverie's that the top level calls, directly or through the file's own functions."""
    imported = {"reverie": "reverie"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    own = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    pending = list(_calls_in(tree))
    while pending:
        called = pending.pop()
        first, dot, rest = called.partition(".")
        module, _, function = (imported.get(first, "") + dot + rest).rpartition(".")
        if called in own:
            pending += _calls_in(own.pop(called))
        elif module == "reverie" and function.isidentifier() and function.islower():
            yield function


def _calls_in(node: ast.AST) -> Iterator[str]:
    """What a block calls, leaving out the functions that it only defines and whatever tests `__name__`."""
    for child in ast.iter_child_nodes(node):
        is_guard = isinstance(child, ast.If) and "__name__" in ast.unparse(child.test)
        if is_guard or isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            continue
        if isinstance(child, ast.Call):
            yield ast.unparse(child.func)
        yield from _calls_in(child)

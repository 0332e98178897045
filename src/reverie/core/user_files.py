"""Tells the user's files from installed ones, and follows their imports without running them."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_INSTALLED = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parent.parent)
_ENTRY_POINT = re.compile(r"\A(\w+(?:\.\w+)*):\w+\Z")  # as gymnasium.register takes one


def users_file(origin: str | None) -> Path | None:
    """The absolute path of a module's source, unless it has none or is part of Python or an installed package."""
    if not (origin and origin.endswith(".py")):
        return None
    file = Path(origin).resolve()
    is_installed = {"site-packages", "dist-packages"} & set(file.parts) or any(map(file.is_relative_to, _INSTALLED))
    return None if is_installed else file


def file_of(name: str) -> Path | None:
    """The user's file that importing this name gives, if it is one. Nothing is imported to find out."""
    if name in sys.modules:
        return users_file(getattr(sys.modules[name], "__file__", None))
    spec = _spec_of(name)
    return users_file(spec.origin) if spec else None


def _spec_of(name: str) -> importlib.machinery.ModuleSpec | None:
    package = name.rpartition(".")[0]
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not package:
        return importlib.util.find_spec(name) if name else None
    parent = _spec_of(package)
    if not (parent and parent.submodule_search_locations):
        return None
    # By its last part alone, since a namespace package's full name would be looked up in the parent module.
    return importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], list(parent.submodule_search_locations))


def text_of(file: Path) -> str:
    """A source file's text, whatever its encoding and line ends. It is empty if the file cannot be read."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # importing it reports these
        return importlib.util.decode_source(file.read_bytes())
    return ""


def digest_of(text: str) -> str:
    """The SHA-256 of a text."""
    return hashlib.sha256(text.encode()).hexdigest()


def tree_of(text: str) -> ast.Module:
    """A source text's syntax tree. It is empty if the text is no Python."""
    with contextlib.suppress(SyntaxError, ValueError):  # importing it reports these
        return ast.parse(text)
    return ast.Module([], [])


def imported_by(name: str, file: Path, text: str) -> dict[str, Path]:
    """The user's modules that a module imports, in a function too, with the packages that hold it and them."""
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    names = {package, *_names_in(text, package)}
    names |= {each[: dot.start()] for each in names for dot in re.finditer(r"\.", each)}
    return {each: found for each in sorted(names - {"__main__"}) if (found := file_of(each))}


@functools.lru_cache(4096)
def _names_in(text: str, package: str) -> frozenset[str]:
    return frozenset(name for node in ast.walk(tree_of(text)) for name in _names_of(node, package))


def _names_of(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield from _ENTRY_POINT.findall(node.value)

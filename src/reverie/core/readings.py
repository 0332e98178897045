"""Remembers the text that each of the user's modules was loaded from, and forgets a module once that is edited.

A module is compared with its file once in a command, so an edit never reaches a run that is going.
"""

import contextlib
import functools
import importlib.util
import struct
import sys
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType

import psutil

from reverie.core.user_files import digest_of, file_of, imported_by, text_of

Digests = dict[str, str]  # of each file's text, by its path
Texts = dict[str, tuple[Path, str]]  # each module's file and text, by its name

_LOST = "an earlier text"  # the digest of one that was edited before it could be read


@dataclass(eq=False)
class Reading:
    """One of the user's modules, as this process has loaded it or is about to."""

    name: str
    file: Path
    text: str
    digest: str
    spec: ModuleSpec | None  # `importlib.reload` gives the module a new one
    imports: list["Reading"] = field(default_factory=list)

    def with_imports(self) -> list["Reading"]:
        """It and all that it imports, directly or not."""
        found = [self]
        seen = {self}
        for reading in found:
            found += [each for each in reading.imports if each not in seen]
            seen.update(reading.imports)
        return found

    def digests(self) -> Digests:
        """Those of its file and of all that it imports."""
        return {str(each.file): each.digest for each in self.with_imports()}


_readings: dict[str, Reading] = {}
_served: Texts = {}
_settled: set[str] = set()  # the modules that stay as they are until the next command


def look_again() -> None:
    """Lets each module be compared with its file once more."""
    _settled.clear()
    _text_at_start.cache_clear()
    digest_on_disk.cache_clear()
    importlib.invalidate_caches()


@functools.cache
def _text_at_start(file: Path) -> str:
    return text_of(file)


@functools.cache
def digest_on_disk(file: str | Path) -> str:
    """That of a file's text, as this command first found it."""
    return digest_of(_text_at_start(Path(file)))


def _reading_of(name: str, file: Path) -> Reading:
    """A module's reading, with those of all that it imports."""
    new: list[Reading] = []
    root = _own_reading(name, file, new)
    for reading in new:
        imports = imported_by(reading.name, reading.file, reading.text)
        reading.imports = [_own_reading(each, path, new) for each, path in imports.items()]
    return root


def _own_reading(name: str, file: Path, new: list[Reading]) -> Reading:
    """It is taken now, and added to `new`, if there is none or if the user has since reloaded the module."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    known = _readings.get(name)
    if known and known.file == file and (known.spec is None or known.spec is spec):
        known.spec = spec
        return known
    digest = _LOST if _was_edited_unseen(spec, file) else digest_on_disk(file)
    _readings[name] = Reading(name, file, _text_at_start(file), digest, spec)
    new.append(_readings[name])
    return _readings[name]


def _was_edited_unseen(spec: ModuleSpec | None, file: Path) -> bool:
    """Whether a module that the user imported has been edited since, as its cached bytecode's header shows."""
    with contextlib.suppress(OSError, struct.error):
        stat = file.stat()
        if spec and spec.cached and not sys.dont_write_bytecode and stat.st_mtime > psutil.Process().create_time():
            is_hash_based, *stamp = struct.unpack_from("<4x3I", Path(spec.cached).read_bytes())
            return not is_hash_based and stamp != [int(stat.st_mtime), stat.st_size]
    return False


def names_read() -> dict[str, Path]:
    """The file of each module that has a reading."""
    return {name: reading.file for name, reading in _readings.items()}


def keep(name: str) -> Digests:
    """Leaves a module as it is for this command, since something of it is in use. Returns its digests."""
    file = file_of(name)
    return settle(name, file) if file else {}


def settle(name: str, file: Path) -> Digests:
    """`keep`, for a module whose file is known."""
    reading = _reading_of(name, file)
    for each in reading.with_imports():
        _settled.add(each.name)
        if _readings.get(each.name) is each:
            _reading_of(each.name, each.file)  # ties it to the module, if that has been loaded since
    return reading.digests()


def forget_edited(name: str, file: Path) -> None:
    """Unloads those of a module and its imports that rest on an edited file, so that importing reads them again."""
    modules = {name: file}
    names = [name]
    for each in names:
        imports = {} if each in _settled else imported_by(each, modules[each], _text_at_start(modules[each]))
        names += [other for other in imports if other not in modules]
        modules = imports | modules
    readings = [_reading_of(each, modules[each]) for each in names if each not in _settled and each != "__main__"]
    for reading in readings:
        if any(each.digest != digest_on_disk(each.file) for each in reading.with_imports()):
            forget(reading.name)
            with contextlib.suppress(OSError):  # it would pass for the text of an edit made within the same second
                Path(importlib.util.cache_from_source(str(reading.file))).unlink()


def forget(name: str) -> None:
    """Unloads a module, and those within it. Whoever holds one of its classes keeps the old code."""
    package, _, attribute = name.rpartition(".")
    if package in sys.modules:
        vars(sys.modules[package]).pop(attribute, None)
    for each in [each for each in (*sys.modules, *_readings) if f"{each}.".startswith(f"{name}.")]:
        sys.modules.pop(each, None)
        _readings.pop(each, None)
        _settled.discard(each)


def texts() -> Texts:
    """What another process needs to run the same code as this command, whatever is edited meanwhile."""
    return {name: (each.file, each.text) for name, each in _readings.items() if name in _settled}


def serve(given: Texts) -> None:
    """Makes this process import those texts in place of their files."""
    _served.update(given)
    sys.meta_path.insert(0, Loader)


class Loader(SourceFileLoader):
    """Runs a module's file, or the text that is served for it, and never its cached bytecode."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        """Finds the modules that are served."""
        return cls(name, str(_served[name][0])).spec() if name in _served else None

    def spec(self) -> ModuleSpec | None:
        """What `importlib` makes its module from."""
        return importlib.util.spec_from_file_location(self.name, loader=self)

    def get_code(self, fullname: str) -> CodeType:
        """Compiles the text."""
        text = dict(_served.values()).get(Path(self.path)) or self.get_data(self.path)
        return compile(text, self.path, "exec", dont_inherit=True)

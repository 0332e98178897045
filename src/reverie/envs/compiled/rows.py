"""Lays an environment's attributes out as one row of bytes, and copies them between that row and the plain object."""

import dis
import functools
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from reverie.core.errors import InputError
from reverie.envs.compiled.base import OWN_NAMES, CompiledEnv

CELL = 8  # bytes
# A row begins with these cells. SUCCESS and FINAL_SUCCESS are -1 until a step reports one.
RNG, LENGTH, TOTAL, SUCCESS, FINAL_SUCCESS, SEED, BEGUN, STREAM, LIMIT, IS_OVER, HAS_MOVED, HEADER = range(12)
NUMBER, TUPLE, ARRAY, TABLE = "number", "tuple", "array", "table"
_SMALLEST_TABLE = 4096  # bytes
_DTYPES = "?bBhHiIlLqQfd"


class Kind(NamedTuple):
    """What an attribute holds. A table is a large array that compiled code only reads, so it stays outside the row."""

    form: str
    dtypes: tuple[str, ...]  # one, or one for each item of a tuple
    shape: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        """Of an array's items."""
        return math.prod(self.shape) * np.dtype(self.dtypes[0]).itemsize

    def fits(self, other: "Kind") -> bool:
        """Whether they differ at most in their dtypes."""
        forms = {ARRAY if each.form == TABLE else each.form for each in (self, other)}
        return len(forms) == 1 and (self.shape, len(self.dtypes)) == (other.shape, len(other.dtypes))

    def widened(self, dtypes: Sequence[Any]) -> "Kind":
        """So that it holds values of these dtypes too."""
        joined = (np.promote_types(own, new).name for own, new in zip(self.dtypes, dtypes, strict=True))
        return self._replace(dtypes=tuple(joined))


def kind_of(value: Any) -> Kind | None:
    """None for what cannot be state."""
    if type(value) is np.ndarray and value.dtype.char in _DTYPES and value.dtype.isnative:
        return Kind(ARRAY, (value.dtype.name,), value.shape)
    dtypes = tuple(map(_number_dtype, value if type(value) is tuple else [value]))
    return Kind(TUPLE if type(value) is tuple else NUMBER, dtypes) if dtypes and all(dtypes) else None


def _number_dtype(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "bool"
    if isinstance(value, int | np.integer):
        return "int64" if -(2**63) <= int(value) < 2**63 else ""
    return "float64" if isinstance(value, float | np.floating) else ""


def assigned_names(cls: type) -> set[str]:
    """The attributes that any method but the constructor assigns."""
    names: set[str] = set()
    for base in cls.__mro__:
        for name, member in vars(base).items() if base not in CompiledEnv.__mro__ else ():
            for function in (member.fget, member.fset) if isinstance(member, property) else (member,):
                if inspect.isfunction(function) and name not in ("__init__", "__post_init__"):
                    names |= _assigned_in(inspect.unwrap(function).__code__)
    return names


@functools.lru_cache(4096)
def _assigned_in(code: CodeType) -> frozenset[str]:
    own = frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
    return own.union(*(_assigned_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def kinds_of(envs: Sequence[CompiledEnv], late: Mapping[str, Kind]) -> dict[str, Kind]:
    """The state of these copies. `late` has the attributes that get their first value after the constructor."""
    cls = type(envs[0])
    assigned = assigned_names(cls)
    inherited = {name: inspect.getattr_static(cls, name, None) for name in assigned}
    kinds = dict(late)
    for env in envs:
        for name, value in (inherited | vars(env)).items():
            kind = None if name in OWN_NAMES else kind_of(value)
            if kind is None or (kind.form == TUPLE and name not in assigned):
                continue
            if not kind.fits(kinds.setdefault(name, kind)):
                raise InputError(f"{cls.__name__}.{name} differs in shape between copies. Give it a fixed shape.")
            if kind != kinds[name]:
                kinds[name] = kinds[name].widened(kind.dtypes)
    shared = {name for pair in _overlaps(envs[0]) for name in pair}
    for name, kind in kinds.items():
        if kind.form == ARRAY and kind.nbytes >= _SMALLEST_TABLE and name not in assigned | shared:
            kinds[name] = kind._replace(form=TABLE)
    return dict(sorted(kinds.items()))


def _overlaps(env: CompiledEnv) -> Iterator[tuple[str, str]]:
    arrays = [(name, value) for name, value in vars(env).items() if isinstance(value, np.ndarray)]
    for place, (name, array) in enumerate(arrays):
        yield from ((name, other) for other, second in arrays[:place] if np.shares_memory(array, second))


class RowLayout:
    """Where each attribute lies in a row.

    An array has two cells: how far from the row's start its items are, and who owns them. Within a call, that may be
    anywhere, so an assignment binds a name as in Python. Between calls they are at the array's `home`, or inside
    another attribute of which it is a view.
    """

    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self.kinds = dict(kinds)
        self.offsets: dict[str, int] = {}
        self.homes: dict[str, int] = {}
        self.tables = [name for name, kind in kinds.items() if kind.form == TABLE]
        self.width = HEADER * CELL
        for name, kind in kinds.items():
            self.offsets[name] = self.width
            self.width += CELL * (2 if kind.form in (ARRAY, TABLE) else len(kind.dtypes))
        for name, kind in kinds.items():
            if kind.form == ARRAY:
                self.homes[name] = self.width
                self.width += max(-(-kind.nbytes // CELL), 1) * CELL

    def holds(self, kinds: Mapping[str, Kind]) -> bool:
        """Whether attributes of these kinds fit into it without loss."""
        return self.kinds.keys() == kinds.keys() and all(
            own.fits(kinds[name])
            and own == own.widened(kinds[name].dtypes)
            and (own.form, kinds[name].form) != (TABLE, ARRAY)
            for name, own in self.kinds.items()
        )

    def arrays_of(self, env: CompiledEnv) -> dict[str, np.ndarray]:
        """Those of its arrays that a row holds a copy of."""
        found = {name: inspect.getattr_static(env, name, None) for name in self.homes}
        return {name: value for name, value in found.items() if isinstance(value, np.ndarray)}

    def point_at(self, env: CompiledEnv, row: np.ndarray, tables: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Writes its numbers into the row, and points the row at its arrays. Keep those alive, which it returns.

        A table that equals the one in `tables` is shared.
        """
        arrays = []
        for name, kind in self.kinds.items():
            value, offset = getattr(env, name, None), self.offsets[name]
            if value is not None and not ((given := kind_of(value)) and given.fits(kind)):
                raise InputError(f"{type(env).__name__}.{name} has changed its shape or type, to {value!r:.40}.")
            if kind.form in (NUMBER, TUPLE):
                items = [0] * len(kind.dtypes) if value is None else value if kind.form == TUPLE else [value]
                for place, (item, dtype) in enumerate(zip(items, kind.dtypes, strict=True)):
                    np.ndarray((), dtype, row, offset + CELL * place)[()] = item
                continue
            array = np.asarray(np.zeros(kind.shape) if value is None else value, kind.dtypes[0], order="C")
            if array is not value and any(name in pair for pair in _overlaps(env)):
                raise InputError(
                    f"{type(env).__name__}.{name} shares its memory with another attribute, but has gaps or changes "
                    "its dtype, which compiled code cannot follow. Make it a copy, or a property."
                )
            if kind.form == TABLE and np.array_equal(tables.setdefault(name, array), array):
                array = tables[name]
            np.ndarray(2, np.int64, row, offset)[:] = array.ctypes.data - row.ctypes.data, 0
            arrays.append(array)
        return arrays

    def values(self, row: np.ndarray) -> dict[str, Any]:
        """The attributes in a row, without the tables. Arrays are views of one copy of it."""
        row = row.copy()
        found: dict[str, Any] = {}
        for name, kind in self.kinds.items():
            offset = self.offsets[name]
            if kind.form == ARRAY:
                found[name] = np.ndarray(kind.shape, kind.dtypes[0], row, int(np.ndarray((), np.int64, row, offset)))
            elif kind.form != TABLE:
                items = (np.ndarray((), dtype, row, offset + CELL * n).item() for n, dtype in enumerate(kind.dtypes))
                found[name] = tuple(items) if kind.form == TUPLE else next(items)
        return found

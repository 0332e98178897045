"""How compiled code reads and writes the attributes in a row, and the parts of an action or an observation."""

import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.datamodel import models
from numba.core.imputils import lower_constant
from numba.extending import register_model
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype

from reverie.envs.compiled.exchange import Part, Parts
from reverie.envs.compiled.memory import BYTES, OWNER, WORD, intrinsic, overload, pointer
from reverie.envs.compiled.native_rng import Address, AddressModel, caster
from reverie.envs.compiled.refusal import Refusal
from reverie.envs.compiled.rows import ARRAY, CELL, HAS_MOVED, NUMBER, TABLE, TUPLE, Kind
from reverie.envs.compiled.stand_ins import alike
from reverie.envs.compiled.writing import require_fitting_numbers, write_over

_NUMBERS = (types.Boolean, types.Integer, types.Float)


class SelfType(Address):
    """The type of the environment, whose value is the address of its row."""


class PartsType(Address):
    """The type of a Dict's or a Tuple's action or observation, whose value is the address of the exchange."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(f"parts{[key for key, _ in parts.items]}")
        self.parts = parts

    @property
    def key(self) -> Parts:
        """What tells two such types apart."""
        return self.parts


class ObjectType(types.Dummy):
    """The type of one Python object, such as a table of settings, which is only looked into while compiling."""

    def __init__(self, name: str, known: Any) -> None:
        super().__init__(name)
        self.known = known
        self.constant = SimpleNamespace(_numba_type_=self)  # a value of this type

    @property
    def key(self) -> int:
        """What tells two such types apart."""
        return id(self)


SELF = SelfType("self")
as_self = caster(SELF)
register_model(SelfType)(AddressModel)
register_model(PartsType)(AddressModel)
register_model(ObjectType)(models.OpaqueModel)
lower_constant(ObjectType)(lambda context, builder, kind, value: context.get_dummy_value())


def _type(dtype: str) -> Any:
    return from_dtype(np.dtype(dtype))


def _load(context: Any, builder: Any, address: Any, offset: int, dtype: str) -> Any:
    item = pointer(builder, address, offset, context.get_data_type(_type(dtype)))
    return context.unpack_value(builder, _type(dtype), item)


def _array_at(context: Any, builder: Any, kind: Any, address: Any, shape: tuple[int, ...], owner: Any = None) -> Any:
    array = context.make_array(kind)(context, builder)
    item = context.get_data_type(kind.dtype)
    size = context.get_abi_sizeof(item)
    strides = [WORD(size * int(np.prod(shape[axis + 1 :]))) for axis in range(len(shape))]
    data = pointer(builder, address, 0, item)
    populate_array(array, data, [WORD(side) for side in shape], strides, WORD(size), owner)
    return array._getvalue()


def getter(kind: Kind, offset: int, *, is_read_only: bool) -> Any:
    """A function `(self)` that gives an attribute."""
    items = [_type(dtype) for dtype in kind.dtypes]
    result = items[0] if kind.form == NUMBER else types.BaseTuple.from_types(items)
    if kind.form in (ARRAY, TABLE):
        result = types.Array(items[0], len(kind.shape), "C", readonly=is_read_only)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row = arguments[0]
        if kind.form in (ARRAY, TABLE):
            address = builder.add(row, builder.load(pointer(builder, row, offset, WORD)))
            owner = builder.load(pointer(builder, row, offset + CELL, BYTES))
            context.nrt.incref(builder, OWNER, owner)
            return _array_at(context, builder, result, address, kind.shape, owner)
        values = [_load(context, builder, row, offset + CELL * n, dtype) for n, dtype in enumerate(kind.dtypes)]
        return values[0] if kind.form == NUMBER else context.make_tuple(builder, result, values)

    return intrinsic(lambda typing, env: (result(env), generate))


def setter(name: str, kind: Kind, offset: int, place: Any, note: Callable[[Kind, Any], None]) -> Any:
    """A function `(self, value)` that assigns an attribute.

    It tells `note` the kind that would hold the value, and the value's type.
    """

    @intrinsic
    def assign(typing: Any, env: Any, value: Any) -> Any:
        given: Any = types.unliteral(value)
        items: Any = list(cast(Any, given)) if kind.form == TUPLE and isinstance(given, types.BaseTuple) else [given]
        if kind.form == ARRAY:
            is_array = isinstance(given, types.Array) and given.ndim == len(kind.shape)
            items = [given.dtype] if is_array else []
        is_tuple = isinstance(given, types.BaseTuple)
        fits = len(items) == len(kind.dtypes) and is_tuple == (kind.form == TUPLE)
        if not (fits and all(isinstance(item, _NUMBERS) for item in items)):
            held = {NUMBER: "one number", TUPLE: f"{len(kind.dtypes)} numbers"}.get(kind.form)
            held = held or f"an array of shape {kind.shape}"
            raise Refusal.at(place, f"self.{name} holds {held}, so it cannot be given a value of type {given}")
        dtypes: list[Any] = [as_dtype(item) for item in items]
        if kind.form != ARRAY:
            dtypes = [{"b": "bool", "f": "float64"}.get(dtype.kind, "int64") for dtype in dtypes]
        note(kind.widened(dtypes), given)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            row, new = arguments
            if kind.form == ARRAY:
                _bind(context, builder, row, offset, _fitted(context, builder, name, kind, given, new, place))
                return context.get_dummy_value()
            values = cgutils.unpack_tuple(builder, new) if is_tuple else [new]
            for n, (each, item, dtype) in enumerate(zip(values, items, map(_type, kind.dtypes), strict=True)):
                target = pointer(builder, row, offset + CELL * n, context.get_data_type(dtype))
                context.pack_value(builder, dtype, context.cast(builder, each, item, dtype), target)
            return context.get_dummy_value()

        return types.none(env, given), generate

    return assign


def _fitted(context: Any, builder: Any, name: str, kind: Kind, given: Any, value: Any, place: Any) -> Any:
    """A new reference to the array, or to a copy where its items could not be the attribute's own."""
    sides = cgutils.unpack_tuple(builder, context.make_array(given)(context, builder, value).shape)
    for side, wanted in zip(sides, kind.shape, strict=True):
        with builder.if_then(builder.icmp_signed("!=", side, WORD(wanted)), likely=False):
            problem = f"self.{name} must keep its shape, {kind.shape}"
            context.call_conv.return_user_exc(builder, ValueError, (problem,), loc=place, func_name=name)
    own = types.Array(_type(kind.dtypes[0]), given.ndim, "C")
    if given.copy(readonly=False) == own:  # an attribute that is given a constant is itself only read
        context.nrt.incref(builder, own, value)
    else:
        dtype = np.dtype(kind.dtypes[0]).type
        copy = (lambda array: array.copy()) if given.dtype == own.dtype else (lambda array: array.astype(dtype).copy())
        value = context.compile_internal(builder, copy, own(given), [value])
    return context.make_array(own)(context, builder, value)


def _bind(context: Any, builder: Any, row: Any, offset: int, array: Any) -> None:
    slot, owner = pointer(builder, row, offset, WORD), pointer(builder, row, offset + CELL, BYTES)
    distance = builder.sub(builder.ptrtoint(array.data, WORD), row)
    with builder.if_then(builder.icmp_signed("!=", distance, builder.load(slot))):
        builder.store(WORD(1), pointer(builder, row, CELL * HAS_MOVED, WORD))
    earlier = builder.load(owner)
    builder.store(distance, slot)
    builder.store(array.meminfo, owner)
    context.nrt.decref(builder, OWNER, earlier)


def _viewed(part: Part | Parts) -> tuple[Any, Any]:
    """The type of a part of the exchange, and what generates it from the exchange's address."""
    if isinstance(part, Parts):
        return PartsType(part), lambda context, builder, signature, arguments: arguments[0]
    kind = types.Array(_type(part.dtype), len(part.shape), "C") if part.shape else _type(part.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not part.shape:
            return _load(context, builder, arguments[0], part.offset, part.dtype)
        return _array_at(context, builder, kind, builder.add(arguments[0], WORD(part.offset)), part.shape)

    return kind, generate


def viewer(part: Part | Parts) -> Any:
    """A function `(exchange)` that gives a part of it."""
    kind, generate = _viewed(part)
    return intrinsic(lambda typing, exchange: (kind(exchange), generate))


@intrinsic(prefer_literal=True)
def _part(typing: Any, parts: Any, key: Any) -> Any:
    if isinstance(key, types.Literal) and (part := dict(parts.parts.items).get(key.literal_value)) is not None:
        kind, generate = _viewed(part)
        return kind(parts, key), generate
    return None


def fill(out: Any, value: Any) -> None:
    """Writes a value over a part of the observation. It does nothing with None, or with the whole of a Dict."""
    raise NotImplementedError


@overload(fill)
def _fill(out: Any, value: Any) -> Any:
    def items(out: Any, value: Any) -> Any:
        require_fitting_numbers(out, value)
        write_over(out, alike(value))

    if value in (types.none, out) and not isinstance(value, types.Array):
        return lambda out, value: None
    return items if isinstance(out, types.Array) else None


@overload(operator.getitem, prefer_literal=True)
def _get_part(parts: Any, key: Any) -> Any:
    return (lambda parts, key: _part(parts, key)) if isinstance(parts, PartsType) else None


@overload(operator.setitem, prefer_literal=True)
def _set_part(parts: Any, key: Any, value: Any) -> Any:
    return (lambda parts, key, value: fill(_part(parts, key), value)) if isinstance(parts, PartsType) else None

"""Snapshots of an environment's plain attributes, without pickle.

Only what changed since construction is kept, so a constant that the user corrects before resuming
stays corrected. A snapshot is complete if every attribute was plain data; a simulator's is not.
"""

import hashlib
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

Snapshot = dict[str, Any]

MAX_ATTRIBUTE_BYTES = 2**20
_ITEM_BYTES = 100  # so that a long list is given up on as quickly as a large array
_STORABLE = "?bBhHiIlLqQefd"  # the dtypes that safetensors holds
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_CONSTANTS = (gym.Space, EnvSpec)
_CONSTRUCTION_RECORDS = ("_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "_cached_spec")


class _NotPlain(Exception):
    pass


class Snapshotter:
    """Takes and applies snapshots of one environment and its wrappers."""

    def __init__(self, env: Any) -> None:
        self._layers = layers_of(env)
        self._initial = [dict(_attributes(layer)) for layer in self._layers]

    def take(self) -> Snapshot:
        """The attributes that have changed since construction, and whether they are the whole state."""
        layers = []
        complete = True
        for layer, initial in zip(self._layers, self._initial, strict=True):
            now = dict(_attributes(layer))
            complete = complete and hasattr(layer, "__dict__") and all(now.values())
            # None is kept too: it says that the attribute no longer has its initial value.
            layers.append({name: data for name, data in now.items() if not (data and _same(data, initial.get(name)))})
        return {"layers": layers, "complete": complete}

    def apply(self, snapshot: Snapshot) -> bool:
        """Restores a snapshot, and returns whether the environment's whole state came back."""
        if len(snapshot["layers"]) != len(self._layers):
            return False
        for layer, initial, saved in zip(self._layers, self._initial, snapshot["layers"], strict=True):
            now = dict(_attributes(layer))
            for name, data in (initial | saved).items():
                if data and not _same(data, now.get(name)):
                    vars(layer)[name] = _decode(data, vars(layer).get(name))
        return bool(snapshot["complete"])

    def constants(self) -> dict[str, str]:
        """A digest of each numeric attribute that still has the value that the constructor gave it."""
        found = {}
        for layer, initial in zip(self._layers, self._initial, strict=True):
            for name, data in _attributes(layer):
                if data and _is_numeric(data) and _same(data, initial.get(name)):
                    found[f"{type(layer).__name__}.{name}"] = _digest(data)
        return found


def differing(constants: list[dict[str, str]]) -> list[str]:
    """The attributes that all copies have among their `constants`, but with different values."""
    shared = [name for name in constants[0] if all(name in each for each in constants)]
    return [name for name in shared if any(each[name] != constants[0][name] for each in constants)]


def layers_of(env: Any) -> list[Any]:
    """An environment's wrappers from the outside in, and then the environment itself."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def attribute_of(env: Any, name: str) -> Any:
    """The outermost value that an environment or its wrappers have under that name, or None."""
    return next((value for layer in layers_of(env) if (value := getattr(layer, name, None)) is not None), None)


def digest_of(value: Any) -> str | None:
    """A digest that is the same for equal values in any process, or None if the value is not plain data."""
    try:
        return _digest(_encode(value, [MAX_ATTRIBUTE_BYTES]))
    except (_NotPlain, RecursionError):
        return None


def _digest(data: Any) -> str:
    if isinstance(data, np.ndarray):
        return hashlib.sha256(data.tobytes()).hexdigest()
    if not isinstance(data, list):
        return repr(data)
    is_set = len(data) == 2 and isinstance(data[0], str) and data[0] == "set"
    parts = sorted(map(_digest, data[1])) if is_set else map(_digest, data)
    return hashlib.sha256(" ".join(parts).encode(errors="replace")).hexdigest()


def _is_numeric(data: list[Any]) -> bool:
    """Text, such as a temporary folder's name, and generators may differ between copies that behave alike."""
    return not (isinstance(data[1], str) or data[0] in ("generator", "random_state", "random"))


def _attributes(layer: Any) -> Iterator[tuple[str, list[Any] | None]]:
    """Each attribute's encoding, or None where it is not plain data."""
    for name, value in list(getattr(layer, "__dict__", {}).items()):
        is_next_layer = name == "env" and isinstance(layer, gym.Wrapper)
        if not (is_next_layer or isinstance(value, _CONSTANTS) or name in _CONSTRUCTION_RECORDS):
            try:
                yield name, _encode(value, [MAX_ATTRIBUTE_BYTES])
            except (_NotPlain, RecursionError):
                yield name, None


def _encode(value: Any, budget: list[int]) -> list[Any]:
    """`value` as `[tag, contents...]`, holding only JSON values and fresh arrays."""
    kind = type(value)
    budget[0] -= _ITEM_BYTES + (value.nbytes if kind is np.ndarray else len(value) if kind is str else 0)
    if budget[0] < 0:
        raise _NotPlain
    if kind in (bool, int, float, str, type(None)):
        return ["plain", value]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.char in _STORABLE:
        return ["array" if kind is np.ndarray else "scalar", np.array(value)]
    if kind in _SEQUENCES.values():
        return [kind.__name__, [_encode(item, budget) for item in value]]
    if kind is deque:
        return ["deque", [_encode(item, budget) for item in value], value.maxlen]
    if kind is dict:
        return ["dict", [_encode(item, budget) for item in value.items()]]
    if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
        return ["generator", _encode(value.bit_generator.state, budget)]
    if kind is np.random.RandomState:
        return ["random_state", _encode(value.get_state(), budget)]
    if kind is random.Random:
        return ["random", _encode(value.getstate(), budget)]
    raise _NotPlain


def _decode(data: list[Any], current: Any = None) -> Any:
    """The value again; arrays and generators are written in place, as others may share them."""
    tag, contents = data[:2]
    if tag == "plain":
        return contents
    if tag == "scalar":
        return contents[()]
    if tag == "array":
        fits = type(current) is np.ndarray and (current.shape, current.dtype) == (
            contents.shape,
            contents.dtype,
        )
        if not (fits and current.flags.writeable):
            return contents.copy()
        current[...] = contents
    elif tag == "generator":
        current = current if type(current) is np.random.Generator else np.random.default_rng(0)
        current.bit_generator.state = _decode(contents)
    elif tag == "random_state":
        current = current if type(current) is np.random.RandomState else np.random.RandomState(0)
        current.set_state(_decode(contents))
    elif tag == "random":
        current = current if type(current) is random.Random else random.Random(0)
        current.setstate(_decode(contents))
    else:
        items = [_decode(item) for item in contents]
        return deque(items, data[2]) if tag == "deque" else {**_SEQUENCES, "dict": dict}[tag](items)
    return current


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes())
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second)

"""Action masks, in the one form that agents see: a flag for each option of each choice, true where it is allowed."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from reverie.core.arrays import to_host
from reverie.core.errors import InputError
from reverie.core.spaces import Group, Space, leaves, map_leaves

if TYPE_CHECKING:
    from reverie.core.actions import ActionLayout

MASK = "action_mask"  # its key among an agent's observations, and in an environment's own observation or info


class BadMask(ValueError):
    """A mask does not fit the action space. `row` says where, in a batch."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(f"the action mask {problem}")
        self.row = row


class MaskLayout:
    """The options of an action's choices, end to end.

    Agents have a Dict's choices in sorted order. A flat mask, which is what users give and get, has the space's own.
    """

    def __init__(self, actions: "ActionLayout", observed: Space | None = None) -> None:
        """`observed` is the mask's part of the observation space, if it has one."""
        if not actions.choices:
            raise InputError("action_mask needs discrete actions, but these are all continuous. Leave it out.")
        self.choices = actions.choices
        self.size = sum(self.choices)
        self.starts = np.cumsum([0, *self.choices[:-1]])
        self.is_in_observation = observed is not None
        self._actions = actions.space
        self._observed = observed
        edges = np.cumsum([0, *self.choices])
        options = {
            path: np.arange(edges[first], edges[first + leaf.size])
            for path, leaf in leaves(actions.space)
            if (first := actions.starts[path]) + leaf.size <= len(self.choices)  # a row's continuous parts come last
        }
        self._to_flat = np.concatenate(list(_arrays_in(map_leaves(actions.space, options.get), actions.space)))
        self._from_flat = np.argsort(self._to_flat)

    def flat(self, masks: np.ndarray) -> np.ndarray:
        """A copy of agents' masks, in the order that users have."""
        return masks[..., self._to_flat]

    def columns(self) -> np.ndarray:
        """Where each of an agent's options lies in a flat mask, or in the observation's mask leaves side by side."""
        if self._observed is None:
            return self._from_flat
        sizes = {path: leaf.size for path, leaf in leaves(self._observed)}
        places = dict(zip(sizes, np.split(np.arange(self.size), np.cumsum(list(sizes.values()))), strict=False))
        return np.concatenate(list(_arrays_in(map_leaves(self._observed, places.get), self._actions)))[self._from_flat]

    def read(self, given: Any, *, is_final: bool = False) -> np.ndarray:
        """One environment's mask, checked. Where an episode has ended, it may forbid everything, or be None."""
        if given is None and not is_final:
            raise BadMask("is missing")
        if given is None:
            return np.ones(self.size, bool)
        # The commonest case skips NumPy's reductions, which cost a microsecond each.
        if type(given) is np.ndarray and given.shape == (self.choices[0],) == (self.size,) and self.size <= 64:
            flags = given.tolist()
            if 1 in flags and flags.count(1) + flags.count(0) == self.size:
                return given
        return self._checked([part.reshape(1, -1) for part in _arrays_in(given, self._actions)], is_final)[0]

    def read_batch(self, given: Any, count: int, is_final: np.ndarray | bool = False) -> np.ndarray:
        """The same for [count, ...] arrays, or for a sequence of `count` masks."""
        if isinstance(given, list) or (isinstance(given, np.ndarray) and given.dtype == object):
            parts = [np.concatenate([part.ravel() for mask in given for part in _arrays_in(mask, self._actions)])]
            lengths = {len(given)}
        else:
            parts = list(_arrays_in(given, self._actions))
            lengths = {len(part) if part.ndim else 0 for part in parts}
        if lengths != {count} or any(part.size % count for part in parts):
            raise BadMask(f"must have a row of {self.size} for each of the {count} environments")
        return self._checked([part.reshape(count, -1) for part in parts], is_final)

    def _checked(self, parts: list[np.ndarray], is_final: np.ndarray | bool) -> np.ndarray:
        size = sum(part.shape[1] for part in parts)
        if size != self.size:
            raise BadMask(f"has {size} entries, but must have {self.size}: one for each option, 1 where it is allowed")
        flags = np.concatenate(parts, axis=1)[:, self._from_flat]
        allowed = flags == 1
        if (is_odd := ~(allowed | (flags == 0))).any():
            raise BadMask(f"holds {flags[is_odd][0]}, but must hold only 0 and 1", int(is_odd.any(1).argmax()))
        is_empty = ~np.logical_or.reduceat(allowed, self.starts, axis=1).all(1)
        if (is_stuck := is_empty & ~np.asarray(is_final)).any():
            raise BadMask("allows nothing, though the episode goes on", int(is_stuck.argmax()))
        allowed[is_empty] = True
        return allowed

    def forbids(self, masks: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """For each action row, whether its mask forbids one of its choices."""
        columns = self.starts + actions[:, : len(self.choices)].astype(np.int64)
        return np.logical_not(np.take_along_axis(masks, columns, axis=1).all(1))


def draw_allowed(generator: np.random.Generator, allowed: np.ndarray) -> np.ndarray:
    """For each row of flags, the place of one of the true ones, uniformly."""
    passed = generator.integers(allowed.sum(1))
    return (allowed.cumsum(1) <= passed[:, None]).sum(1)


def _arrays_in(mask: Any, space: Space | None) -> Iterator[np.ndarray]:
    """In the action space's own order. Gymnasium's form nests like it, with None for a part that is continuous."""
    parts = {key: space.parts[key] for key in space.own_keys} if isinstance(space, Group) else {}
    if isinstance(mask, Mapping):
        if parts.keys().isdisjoint(mask):
            raise BadMask(f"has the keys {list(mask)}, which the action lacks. Use its keys, or join the masks in one")
        for key, part in parts.items():
            yield from _arrays_in(mask.get(key), part)
    elif isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        spaces = list(parts.values()) if len(parts) == len(mask) else [None] * len(mask)
        for each, its_space in zip(mask, spaces, strict=True):
            yield from _arrays_in(each, its_space)
    elif mask is not None:
        array = np.asarray(to_host(mask))
        if array.dtype.kind not in "biuf":
            raise BadMask(f"is not an array of flags but {type(mask).__name__} {str(mask)[:40]!r}")
        yield array

"""Action masks, in the one form that agents see: a flag for each option of each choice, true where it is allowed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from reverie.core.arrays import to_host
from reverie.core.errors import InputError

MASK = "action_mask"  # its key among an agent's observations, and in an environment's own observation or info


class BadMask(ValueError):
    """A mask does not fit the action space. `row` says where, in a batch."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(f"the action mask {problem}")
        self.row = row


class MaskLayout:
    """The options of an action's choices, end to end."""

    def __init__(self, choices: Sequence[int], *, is_in_observation: bool) -> None:
        if not choices:
            raise InputError("action_mask needs discrete actions, but these are all continuous. Leave it out.")
        self.choices = list(choices)
        self.size = sum(choices)
        self.starts = np.cumsum([0, *choices[:-1]])
        self.is_in_observation = is_in_observation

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
        return self._checked([part.reshape(1, -1) for part in _arrays_in(given)], is_final)[0]

    def read_batch(self, given: Any, count: int, is_final: np.ndarray | bool = False) -> np.ndarray:
        """The same for [count, ...] arrays, or for a sequence of `count` masks."""
        if isinstance(given, list) or (isinstance(given, np.ndarray) and given.dtype == object):
            parts = [np.concatenate([part.ravel() for mask in given for part in _arrays_in(mask)])]
            lengths = {len(given)}
        else:
            parts = list(_arrays_in(given))
            lengths = {len(part) if part.ndim else 0 for part in parts}
        if lengths != {count} or any(part.size % count for part in parts):
            raise BadMask(f"must have a row of {self.size} for each of the {count} environments")
        return self._checked([part.reshape(count, -1) for part in parts], is_final)

    def _checked(self, parts: list[np.ndarray], is_final: np.ndarray | bool) -> np.ndarray:
        size = sum(part.shape[1] for part in parts)
        if size != self.size:
            raise BadMask(f"has {size} entries, but must have {self.size}: one for each option, 1 where it is allowed")
        flags = np.concatenate(parts, axis=1)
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


def _arrays_in(mask: Any) -> Iterator[np.ndarray]:
    """Gymnasium's form nests like the action space, with None for a part that is continuous."""
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask, key=str)]
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        for part in mask:
            yield from _arrays_in(part)
    elif mask is not None:
        array = np.asarray(to_host(mask))
        if array.dtype.kind not in "biuf":
            raise BadMask(f"is not an array of flags but {type(mask).__name__} {str(mask)[:40]!r}")
        yield array

"""Checks the observations and masks that a user hands to a policy or a learner, and converts them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from reverie.core.arrays import to_host
from reverie.core.errors import InputError
from reverie.core.masks import MASK, BadMask
from reverie.core.observations import BadObservation, ObservationLayout, Observations, part_at, rows_of
from reverie.core.spaces import Leaf, Path


@dataclass(frozen=True)
class Reader:
    """`user` begins the sentence of an error. Without `needs_mask`, a mask that is left out allows everything."""

    layout: ObservationLayout
    user: str
    optional: frozenset[Path] = frozenset()  # parts that may be missing
    needs_mask: bool = True

    def one(self, observation: Any, mask: Any = None, *, is_final: bool = False) -> Observations:
        """One observation, as a batch of one."""
        batch = self.layout.zeros(1)
        with self._explaining("Pass one observation that fits the space, as reverie.make_env(run) gives them."):
            self._write(observation, rows_of(batch, 1)[0])
            given = self._given_mask([observation], mask)
            if self.layout.mask:
                batch[MASK][0] = True if given is None else self.layout.mask.read(given, is_final=is_final)
        return batch

    def many(self, observations: Any, mask: Any = None) -> Observations:
        """A vector environment's nest of arrays, or a list of observations."""
        count = self._rows_in_nest(observations)
        with self._explaining("Pass a vector environment's observations, or a list of single ones."):
            if count is None and not (isinstance(observations, list | tuple) and observations):
                raise BadObservation("it is not a batch, with a first axis before each part's own shape")
            batch = self.layout.zeros(count or len(observations))
            if count:
                self.layout.write_any(observations, batch, (count,), self.optional)
            else:
                for observation, row in zip(observations, rows_of(batch, len(observations)), strict=True):
                    self._write(observation, row)
            given = self._given_mask([observations] if count else observations, mask)
            if self.layout.mask and given is not None:
                # A row whose episode has just ended may be waiting for its reset.
                batch[MASK][...] = self.layout.mask.read_batch(given, len(batch[MASK]), is_final=True)
            elif self.layout.mask:
                batch[MASK][...] = True
        return batch

    def _write(self, observation: Any, out: Observations) -> None:
        if self.optional:
            self.layout.write_any(observation, out, optional=self.optional)
        else:
            self.layout.write(observation, out)

    def is_batch(self, given: Any) -> bool:
        """Whether it is several observations, rather than one."""
        with contextlib.suppress(BadObservation):
            self.layout.write_any(given, self.layout.zeros())
            return False
        is_list = isinstance(given, list | tuple) and not isinstance(self.layout.space, Leaf)
        return bool(is_list or self._rows_in_nest(given))

    def _rows_in_nest(self, given: Any) -> int | None:
        """A list is never a Tuple's nest: it could not be told from a list of observations."""
        if isinstance(given, list) and not isinstance(self.layout.space, Leaf):
            return None
        counts = set()
        for part in self.layout.parts:
            if part.path not in self.optional:
                try:
                    shape = np.shape(to_host(part_at(given, part.path)))
                except (TypeError, ValueError, RuntimeError):
                    return None
                counts.add(shape[0] if shape and shape[1:] == part.leaf.shape else 0)
        return (counts.pop() or None) if len(counts) == 1 else None

    def _given_mask(self, observations: list[Any], mask: Any) -> Any:
        layout = self.layout.mask
        if layout is None and mask is not None:
            raise InputError(f"{self.user} has no use for action_mask. Train with action_mask on, or leave it out.")
        if layout and mask is None and layout.is_in_observation:
            masks = [part_at(observation, (MASK,)) for observation in observations]
            return masks[0] if len(masks) == 1 else masks
        if layout and mask is None and self.needs_mask:
            raise InputError(f"{self.user} needs action_mask=, with a flag for each of the {layout.size} options.")
        return mask

    @contextlib.contextmanager
    def _explaining(self, fix: str) -> Iterator[None]:
        try:
            yield
        except BadObservation as error:
            raise InputError(f"{self.user} cannot use this: {error}. {fix}") from None
        except BadMask as error:
            raise InputError(f"{self.user} cannot use this: {error}.") from None

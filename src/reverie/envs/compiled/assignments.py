"""Where an array on self could not stay what it is in Python: another name for the same memory."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numba.np.numpy_support import as_dtype

from reverie.envs.compiled.base import CompiledEnv
from reverie.envs.compiled.refusal import ONLY_STATE_CHANGES, Refusal
from reverie.envs.compiled.rows import Kind


class Assignment(NamedTuple):
    """A statement `self.name = value`."""

    name: str
    place: Any
    sources: Collection[str] | None  # the names that the value may have come from; None for a constant
    is_new: bool  # the value is certain to be no view
    is_state: bool  # it is certain to be an attribute, or to be taken from one

    def objection(self, kind: Kind, given: Any) -> Refusal | None:
        """To an array of that type, if the attribute would get a copy where a write should show through both."""
        if self.is_new or not given.mutable:
            return None
        if given.layout != "C":
            problem = "a view that may have gaps or be transposed, which compiled code cannot keep as a view"
        elif self.is_state and as_dtype(given.dtype) != kind.dtypes[0]:
            problem = f"state of {given.dtype}, but holds {kind.dtypes[0]}, so the two cannot be one array"
        else:
            return None
        return Refusal.at(self.place, f"self.{self.name} is given {problem}. Assign a copy(), or make it a property")


def shared_arrays(env: CompiledEnv, other: CompiledEnv, names: Collection[str]) -> frozenset[str]:
    """Those of these attributes that two copies have in common: from the class, a module or an argument."""
    arrays = {name: value for name in names if isinstance(value := getattr(env, name, None), np.ndarray)}
    theirs = [value for name in names if isinstance(value := getattr(other, name, None), np.ndarray)]
    return frozenset(name for name, array in arrays.items() if any(np.shares_memory(array, each) for each in theirs))


def explained(refusal: Refusal, borrowed: Collection[str]) -> Refusal:
    """Names the attribute, if what is refused could be a write to one of these, whose arrays are not their own."""
    if not (borrowed and ONLY_STATE_CHANGES in refusal.reason):
        return refusal
    names = " or ".join(f"self.{name}" for name in sorted({*borrowed} & {*refusal.names} or borrowed))
    reason = (
        f"this writes into an array that is a constant, or that all copies share. {names} is given such an array, "
        "from the class, a module or an argument. Give it a copy() instead"
    )
    return Refusal(reason, refusal.file, refusal.line)

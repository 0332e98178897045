"""Finds observations that a run has seen, in its latest checkpoint."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout, Observations
from reverie.core.state import Page
from reverie.storage.checkpoints import CheckpointStore
from reverie.storage.folder import RunFolder


def seen_observations(folder: RunFolder, layout: ObservationLayout, most: int) -> Observations | None:
    """From its memories and demonstrations, or else the ones that its environments were at. None if it has none."""
    try:
        state = CheckpointStore(folder.checkpoints).load_latest(lambda _: None) or {}
    except InputError:  # the policy is whole all the same
        return None
    for arrays in (page.read() for page in _pages_in(state)):
        if layout.seen.keys() <= arrays.keys() and len(rows := np.flatnonzero(arrays["ages"])[-most:]):
            return {key: arrays[key][rows] for key in layout.seen}
    latest = state.get("envs", {}).get("observations")
    return {key: latest[key][:most] for key in layout.seen} if latest else None


def _pages_in(state: Any) -> Iterator[Page]:
    if isinstance(state, Page):
        yield state
    for part in state.values() if isinstance(state, dict) else state if isinstance(state, list) else ():
        yield from _pages_in(part)

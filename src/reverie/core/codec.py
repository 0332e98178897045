"""Converts whole batches between a vector environment's own form and the agents'."""

from typing import Any, Protocol

import numpy as np

from reverie.core.actions import ActionLayout
from reverie.core.observations import ObservationLayout, Observations


class Codec(Protocol):
    """`HostCodec` works in NumPy arrays, and `nn.raw.DeviceCodec` in tensors that stay on their device."""

    def observations(self, raw: Any, count: int) -> Observations:
        """A checked copy of a nest of [count, ...] arrays, without any mask. Raises `BadObservation`."""

    def actions(self, rows: Any) -> Any:
        """The nest of arrays that these action rows stand for."""

    def adopt(self, array: np.ndarray) -> Any:
        """An array of the host's, as the kind that `observations` gives."""


class HostCodec:
    """See `Codec`."""

    def __init__(self, observations: ObservationLayout, actions: ActionLayout) -> None:
        self._layout = observations
        self.actions = actions.decode_batch

    def observations(self, raw: Any, count: int) -> Observations:
        """See `Codec`."""
        batch = {key: np.empty((count, *shape), dtype) for key, (shape, dtype) in self._layout.seen.items()}
        self._layout.write_any(raw, batch, (count,))
        return batch

    def adopt(self, array: np.ndarray) -> np.ndarray:
        """See `Codec`."""
        return array

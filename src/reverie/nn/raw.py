"""The layouts' work in tensor operations: for exported models, and for simulators whose tensors stay on a GPU."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.core.actions import ActionLayout, is_discrete, scaling
from reverie.core.codec import HostCodec
from reverie.core.observations import VECTOR, ObservationLayout, part_at
from reverie.core.spaces import Leaf, Path, leaves, map_leaves
from reverie.nn.encoders import Tensors


class RawObservations:
    """From a batch of each leaf of an observation to the form that agents see."""

    def __init__(self, layout: ObservationLayout, device: torch.device | str = "cpu") -> None:
        self.layout = layout
        self.one_hots: dict[Path, tuple[Tensor, Tensor]] = {}  # each column's element, and the value that it marks
        for part in (part for part in layout.vectors if part.one_hot_starts is not None):
            counts = part.leaf.counts
            lows = part.leaf.low.reshape(-1).tolist()
            codes = np.concatenate([np.arange(low, low + count) for low, count in zip(lows, counts, strict=True)])
            elements = np.repeat(np.arange(len(counts)), counts)
            self.one_hots[part.path] = (torch.tensor(elements, device=device), torch.tensor(codes, device=device))

    def __call__(self, raw: Mapping[Path, Tensor]) -> Tensors:
        """Nothing is checked."""
        columns = []
        observations = {}
        for part in self.layout.vectors:
            values = raw[part.path].reshape(-1, part.leaf.size)
            if part.path in self.one_hots:
                elements, codes = self.one_hots[part.path]
                values = values.long().index_select(1, elements) == codes
            columns.append(values.float())
        if columns:
            observations[VECTOR] = torch.cat(columns, 1)
        for image in self.layout.images:
            values = raw[image.path].to(torch.uint8 if image.dtype == np.uint8 else torch.float32)
            values = values.movedim(-1, -3) if image.channels_last else values
            observations[image.key] = values.reshape(-1, *image.shape)
        return observations


class RawActions:
    """From action rows to a batch of each leaf of the action: float32 within its bounds, or int64."""

    def __init__(self, layout: ActionLayout, device: torch.device | str = "cpu") -> None:
        self.layout = layout
        self.constants: dict[Path, list[Tensor]] = {}
        for path, leaf in leaves(layout.space):
            if is_discrete(leaf):
                arrays = [leaf.low.reshape(-1).astype(np.int64)]
            else:
                bounds = _inner_bounds(layout.held_to(path, leaf))
                arrays = [array.astype(np.float32) for array in (*scaling(leaf)[:2], *bounds)]
            self.constants[path] = [torch.tensor(array, device=device) for array in arrays]

    def __call__(self, rows: Tensor) -> dict[Path, Tensor]:
        """The results share no memory with the rows."""
        actions = {}
        for path, leaf in leaves(self.layout.space):
            start = self.layout.starts[path]
            values = rows[:, start : start + leaf.size]
            if is_discrete(leaf):
                values = values.long() + self.constants[path][0]
            else:
                centre, scale, low, high = self.constants[path]
                values = (values * scale + centre).maximum(low).minimum(high)
                values = values if leaf.dtype.kind == "f" else values.round().long()
            actions[path] = values.reshape(-1, *leaf.shape)
        return actions


def _inner_bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """The nearest float32 bounds that do not lie outside the true ones."""
    low, high = (bound.reshape(-1).astype(np.float64).clip(-3e38, 3e38) for bound in (leaf.low, leaf.high))
    near_low = low.astype(np.float32)
    near_high = high.astype(np.float32)
    return (
        np.where(near_low < low, np.nextafter(near_low, near_high), near_low),
        np.where(near_high > high, np.nextafter(near_high, near_low), near_high),
    )


class DeviceCodec:
    """A `core.codec.Codec` whose observations and actions never come to the host."""

    def __init__(self, observations: ObservationLayout, actions: ActionLayout, device: torch.device) -> None:
        self._device = device
        self._observations = RawObservations(observations, device)
        self._actions = RawActions(actions, device)
        self._host = HostCodec(observations, actions)
        self._parts = observations.parts

    def observations(self, raw: Any, count: int) -> Any:
        """Converted on the device. Anything unusual is left to the host, which can say what is wrong."""
        given = {part.path: part_at(raw, part.path) for part in self._parts}
        if all(_is_usual(given[part.path], part.leaf, count) for part in self._parts):
            given = {path: tensor.detach().to(self._device) for path, tensor in given.items()}
            batch = self._observations(given)
            if self._is_sound(batch):
                return {key: tensor if key == VECTOR else tensor.clone() for key, tensor in batch.items()}
        return {key: self.adopt(array) for key, array in self._host.observations(raw, count).items()}

    def _is_sound(self, batch: Tensors) -> bool:
        verdicts = [tensor.isfinite().all() for tensor in batch.values() if tensor.is_floating_point()]
        for part in self._observations.layout.vectors:
            if part.one_hot_starts is not None:
                verdicts.append((batch[VECTOR][:, part.span].sum(1) == part.leaf.size).all())
        return not verdicts or bool(torch.stack(verdicts).all())

    def actions(self, rows: Any) -> Any:
        """The rows in the space's own form and units, as tensors."""
        return map_leaves(self._actions.layout.space, self._actions(torch.as_tensor(rows, device=self._device)).get)

    def adopt(self, array: np.ndarray) -> Tensor:
        """A tensor on its device."""
        return torch.as_tensor(array, device=self._device)


def _is_usual(value: Any, leaf: Leaf, count: int) -> bool:
    """Whether it is a tensor of the right shape, which no cast could spoil."""
    if not isinstance(value, Tensor) or value.shape != (count, *leaf.shape):
        return False
    if leaf.dtype in (np.uint8, np.bool_):
        return value.dtype in (torch.uint8, torch.bool)
    return leaf.dtype.kind == "f" or not value.is_floating_point()

"""Brings a picture's values to about [0, 1]."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reverie.core.actions import PLACEHOLDER_BOUND
from reverie.core.observations import ImagePart
from reverie.core.state import Stateful, keys
from reverie.maths.two_hot import symlog
from reverie.nn.normalizers import Share

FAINT_SHARE = 0.25  # of its declared range; a picture that uses less is stretched


def _is_bounded(image: ImagePart) -> bool:
    return -PLACEHOLDER_BOUND < image.bounds[0] < image.bounds[1] < PLACEHOLDER_BOUND


def _declared_range(image: ImagePart) -> tuple[float, float]:
    return image.bounds if _is_bounded(image) else (0.0, 1.0)


def scale_image(image: ImagePart, values: Tensor) -> Tensor:
    """To [0, 1] by its space's bounds, or where it has none, to its symlog."""
    if not _is_bounded(image):
        return symlog(values.float())
    low, high = image.bounds
    return (values.float() - low) / (high - low) if low else values / high


class PixelScale(nn.Module):
    """`scale_image`, until `PixelRanges` finds that the picture is faint. If `centred`, the result is ±0.5."""

    gain: Tensor
    offset: Tensor

    def __init__(self, image: ImagePart, *, centred: bool = False) -> None:
        super().__init__()
        self.key = image.key
        self.is_bounded = _is_bounded(image)
        self.lowest = -0.5 if centred and self.is_bounded else 0.0
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("offset", torch.zeros(()))
        self.span(*_declared_range(image))

    def span(self, low: float, high: float) -> None:
        """Makes these the values that become the darkest and the brightest."""
        self.gain.fill_(1 / (high - low))
        self.offset.fill_(self.lowest - low / (high - low))

    def forward(self, values: Tensor) -> Tensor:
        """In float32."""
        return torch.addcmul(self.offset, values.float() if self.is_bounded else symlog(values.float()), self.gain)


class PixelRanges(Stateful):
    """Follows the darkest and the brightest value of each picture, for as long as they lie close together.

    Small codes in bytes, or depths near one distance, would otherwise reach the network all but blank.
    """

    stored_keys = keys("seen", "is_settled")

    def __init__(self, images: Iterable[ImagePart]) -> None:
        self.images = list(images)
        self.seen = {image.key: [torch.inf, -torch.inf] for image in self.images}
        self.is_settled = dict.fromkeys(self.seen, False)  # on its declared range, for good

    def fit(self, observations: Mapping[str, Any], networks: Iterable[nn.Module], share: Share) -> None:
        """Takes in a batch of arrays or tensors, and sets every `PixelScale` in the networks."""
        for image in (image for image in self.images if not self.is_settled[image.key]):
            frames, seen = observations[image.key], self.seen[image.key]
            own = torch.tensor([float(frames.min()), float(frames.max())], dtype=torch.float64)
            ends = torch.cat(share(own if _is_bounded(image) else symlog(own))).tolist()
            low, high = widened = [min(seen[0], *ends), max(seen[1], *ends)]
            if widened != seen and low < high:
                declared = _declared_range(image)
                self.is_settled[image.key] = high - low >= FAINT_SHARE * (declared[1] - declared[0])
                for layer in (layer for network in networks for layer in network.modules()):
                    if isinstance(layer, PixelScale) and layer.key == image.key:
                        layer.span(*(declared if self.is_settled[image.key] else widened))
            self.seen[image.key] = widened

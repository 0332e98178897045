"""From a dict of observations to one row of features."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.core.actions import PLACEHOLDER_BOUND
from reverie.core.errors import InputError
from reverie.core.observations import VECTOR, ImagePart, ObservationLayout, Observations
from reverie.core.spaces import path_name
from reverie.maths.two_hot import symlog
from reverie.nn.cnns import ARCHITECTURES, pick_architecture

Tensors = dict[str, Tensor]


def to_tensors(observations: Observations, device: torch.device) -> Tensors:
    return {key: torch.from_numpy(array).to(device) for key, array in observations.items()}


def scale_image(image: ImagePart, values: Tensor) -> Tensor:
    """To [0, 1] by its space's bounds, or where it has none, to its symlog."""
    low, high = image.bounds
    if not -PLACEHOLDER_BOUND < low < high < PLACEHOLDER_BOUND:
        return symlog(values.float())
    return (values.float() - low) / (high - low) if low else values / high


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class ImageEncoder(nn.Module):
    """Scales an image by its space's bounds, runs a CNN, and projects to `features` (0: does not)."""

    def __init__(
        self,
        image: ImagePart,
        name: str,
        *,
        stack: int,
        crop: int = 0,
        features: int = 0,
        scaled: bool = True,
        centred: bool = False,
        cnn_options: dict[str, int] | None = None,
    ) -> None:
        super().__init__()
        channels, height, width = image.shape
        where = f"{path_name('observation', image.path)} is {height}x{width}"
        if crop > min(height, width):
            raise InputError(f"crop_size is {crop}, but {where}. Lower crop_size, or set it to 0.")
        if crop:
            height = width = crop
            where += f", cropped to {crop}"
        self.name = pick_architecture(height, width) if name == "auto" else name
        architecture = ARCHITECTURES[self.name]
        if min(height, width) < architecture.smallest_side:
            raise InputError(
                f"The {self.name} encoder needs images of at least {architecture.smallest_side} pixels a side, "
                f"but {where}. Set image_encoder to auto."
            )
        self.pooling = [math.ceil(side / architecture.largest_side) for side in (height, width)]
        low, high = image.bounds if scaled else (0, 1)
        self.is_bounded = -PLACEHOLDER_BOUND < low < high < PLACEHOLDER_BOUND
        self.low, self.range = (low + high) / 2 if centred else low, high - low
        self.cnn = architecture.build(channels * stack, **(cnn_options or {}))
        with torch.no_grad():
            self.size = self._convolve(torch.zeros(1, channels * stack, height, width)).shape[1]
        self.projection = nn.Sequential()
        if features and self.name != "flatten":
            squash = [nn.LayerNorm(features), nn.Tanh()] if self.name == "robot" else [nn.ReLU()]
            self.projection = nn.Sequential(nn.Linear(self.size, features), *squash)
            self.size = features

    def _convolve(self, pixels: Tensor) -> Tensor:
        if self.pooling != [1, 1]:
            pixels = nn.functional.avg_pool2d(pixels, self.pooling)
        # Flattened in memory order, which needs no copy.
        return self.cnn(pixels).permute(0, 2, 3, 1).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.to(torch.float32, memory_format=torch.channels_last, copy=True)
        if not self.is_bounded:
            pixels = symlog(pixels)
        elif (self.low, self.range) != (0, 1):
            pixels = (pixels.sub_(self.low) if self.low else pixels).div_(self.range)
        return self.projection(self._convolve(pixels))


class Encoder(nn.Module):
    """The vector as it is, followed by each image's features from a CNN of its own."""

    def __init__(self, layout: ObservationLayout, image_encoder: str, *, stack: int, **image_options: Any) -> None:
        super().__init__()
        self.layout = layout
        self.encoders = {
            image.key: ImageEncoder(image, image_encoder, stack=stack, **image_options) for image in layout.images
        }
        self.images = nn.ModuleDict(self.encoders)
        sizes = (layout.vector_size * stack, sum(encoder.size for encoder in self.encoders.values()))
        self.part_sizes = [size for size in sizes if size]
        self.size = sum(sizes)

    def parts(self, observations: Tensors) -> list[Tensor]:
        """The vector, if there is one; then all images' features together, if there are any."""
        images = [encoder(observations[key]) for key, encoder in self.encoders.items()]
        return ([observations[VECTOR]] if self.layout.vectors else []) + ([_joined(images)] if images else [])

    def forward(self, observations: Tensors) -> Tensor:
        return _joined(self.parts(observations))

    def describe(self) -> list[str]:
        """Which encoder each key of the observation has."""
        lines = [
            f"{path_name('observation', part.path)}: {part.leaf} -> "
            + ("MLP" if part.one_hot_starts is None else "one-hot, MLP")
            for part in self.layout.vectors
        ]
        for image in self.layout.images:
            encoder = self.encoders[image.key]
            steps = [f"channels {'last' if image.channels_last else 'first'}"]
            if np.prod(encoder.pooling) > 1:
                steps.append("averaged over {}x{} pixels".format(*encoder.pooling))
            steps.append("flattened, MLP" if encoder.name == "flatten" else f"{encoder.name} CNN")
            lines.append(f"{path_name('observation', image.path)}: {image.leaf} -> {', '.join(steps)}")
        return lines

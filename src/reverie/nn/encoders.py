"""From a dict of observations to one row of features."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.core.errors import InputError
from reverie.core.observations import VECTOR, ImagePart, ObservationLayout
from reverie.core.spaces import path_name
from reverie.nn.cnns import ARCHITECTURES, pick_architecture
from reverie.nn.pixels import PixelScale
from reverie.nn.precision import autocast

Tensors = dict[str, Tensor]

_CACHED_FEATURES = 400_000  # a batch whose feature maps are no larger stays in a CPU's cache between layers


def to_tensors(arrays: Mapping[str, np.ndarray | Tensor], device: torch.device) -> Tensors:
    """On the CPU they share the arrays' memory."""
    return {
        key: (array if isinstance(array, Tensor) else torch.from_numpy(array)).to(device)
        for key, array in arrays.items()
    }


def join_batches(batches: Sequence[Mapping[str, Any]], device: torch.device) -> dict[str, Any]:
    """Their rows, one after the other: on the device, where some of them are already."""
    if len(batches) == 1:
        return dict(batches[0])
    if not any(isinstance(array, Tensor) for batch in batches for array in batch.values()):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    parts = [to_tensors(batch, device) for batch in batches]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class ImageEncoder(nn.Module):
    """Scales an image by its space's bounds, runs a CNN, and projects to `features` (0: does not)."""

    transient = ("uses_bfloat16",)  # each run decides that anew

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
        self.pixel_scale = PixelScale(image, centred=centred) if scaled else nn.Identity()
        side = min(height // self.pooling[0], width // self.pooling[1])
        shape = {"stack": stack, "side": side} if architecture.takes_shape else {}
        self.cnn = architecture.build(channels * stack, **shape, **(cnn_options or {}))
        self.uses_bfloat16 = False
        with torch.no_grad():
            self.size = self._convolve(torch.zeros(1, channels * stack, height, width)).shape[1]
        # Impala's spectral norms take a step at every call, so it must see a batch whole.
        self.rows_at_once = 0 if self.name in ("impala", "flatten") else max(_CACHED_FEATURES // self.size, 1)
        self.projection = nn.Sequential()
        if features and self.name != "flatten":
            squash = [nn.LayerNorm(features), architecture.squash()] if architecture.squash else [nn.ReLU()]
            self.projection = nn.Sequential(nn.Linear(self.size, features), *squash)
            self.size = features

    def _convolve(self, pixels: Tensor) -> Tensor:
        if self.pooling != [1, 1]:
            pixels = nn.functional.avg_pool2d(pixels, self.pooling)
        if self.uses_bfloat16:
            with autocast(pixels.device, True):
                maps = self.cnn(pixels).float()
        else:
            maps = self.cnn(pixels)
        return maps.permute(0, 2, 3, 1).flatten(1)  # in memory order, which needs no copy

    def features(self, images: Tensor) -> Tensor:
        """The CNN's flat output, before the projection."""
        return self._convolve(self.pixel_scale(images.to(torch.float32, memory_format=torch.channels_last)))

    def forward(self, images: Tensor) -> Tensor:
        """[batch, features]."""
        if images.is_cpu and not torch.compiler.is_exporting() and 0 < self.rows_at_once < len(images):
            return self.projection(torch.cat([self.features(part) for part in images.split(self.rows_at_once)]))
        return self.projection(self.features(images))


def convolve_in_bfloat16(*modules: nn.Module) -> None:
    """Heads stay in float32, as small differences between Q-values or log-probabilities matter."""
    for module in modules:
        for part in module.modules():
            if isinstance(part, ImageEncoder):
                part.uses_bfloat16 = True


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
        """All parts side by side."""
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

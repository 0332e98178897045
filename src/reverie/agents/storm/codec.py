"""From one observation to its latent's logits, and from a latent back to the observation."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.layers import Latents, blocks
from reverie.core.observations import VECTOR, ImagePart, ObservationLayout
from reverie.core.spaces import path_name
from reverie.nn.encoders import Tensors
from reverie.nn.normalizers import ObservationNormalizer
from reverie.nn.pixels import PixelScale

_SMALLEST_MAP = 4
_CACHED_FRAMES = 32  # so few pictures' feature maps stay in a CPU's cache from one layer to the next


def is_binary(image: ImagePart) -> bool:
    """Whether its cells are only ever 0 or 1."""
    return image.dtype.kind == "u" and image.bounds == (0, 1)


def _folded(convolution: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that does what both do in evaluation mode."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return convolution.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale


class PictureCodec(nn.Module):
    """Stride-2 convolutions down to 4x4, and their mirror image."""

    down_rows: Tensor
    down_columns: Tensor

    def __init__(self, config: STORMConfig, image: ImagePart) -> None:
        super().__init__()
        side = config.image_size
        self.pixel_scale = PixelScale(image)
        self.is_resized = image.shape[1:] != (side, side)
        for name, length in zip(("down_rows", "down_columns"), image.shape[1:], strict=True):
            self.register_buffer(name, nn.functional.adaptive_avg_pool1d(torch.eye(length), side), persistent=False)
        widths = [config.cnn_channels * 2**n for n in range(int(math.log2(side // _SMALLEST_MAP)))]
        self.size = widths[-1] * _SMALLEST_MAP**2
        self.convolutions = nn.ModuleList(
            nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False)
            for inputs, outputs in zip([image.shape[0], *widths], widths, strict=False)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)
        self.expansion = nn.Linear(Latents(config).size, self.size, bias=False)
        self.decoder = nn.Sequential()
        for inputs, outputs in zip(widths[::-1], [*widths[-2::-1], 0], strict=True):
            growth = nn.ConvTranspose2d(inputs, outputs or image.shape[0], 4, 2, 1, bias=not outputs)
            self.decoder.extend(nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), growth))

    def prepare(self, frames: Tensor) -> Tensor:
        """Scaled to [0, 1], and resized."""
        if self.is_resized:
            return (self.down_rows.T @ self.pixel_scale(frames) @ self.down_columns).float()
        return self.pixel_scale(frames)

    def encode(self, pixels: Tensor) -> Tensor:
        """Flat features of prepared pictures."""
        maps = pixels.contiguous(memory_format=torch.channels_last)
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            maps = norm(convolution(maps)).relu_()
        return maps.permute(0, 2, 3, 1).flatten(1)

    def encode_frozen(self, frames: Tensor) -> Tensor:
        """`encode(prepare(frames))` in evaluation mode, with each norm folded into its convolution."""
        layers = [_folded(*pair) for pair in zip(self.convolutions, self.norms, strict=True)]
        features = []
        for part in frames.split(_CACHED_FRAMES if frames.is_cpu else len(frames)):
            maps = self.prepare(part).contiguous(memory_format=torch.channels_last)
            for weight, bias in layers:
                maps = nn.functional.conv2d(maps, weight, bias, 2, 1).relu_()
            features.append(maps.permute(0, 2, 3, 1).flatten(1))
        return torch.cat(features)

    def decode(self, latent: Tensor) -> Tensor:
        """Prepared pictures, from latents."""
        maps = self.expansion(latent).unflatten(1, (_SMALLEST_MAP, _SMALLEST_MAP, -1))
        return self.decoder(maps.permute(0, 3, 1, 2))


class Codec(nn.Module):
    """Vectors and grids share one MLP each way; each picture has CNNs of its own. Rows are single frames."""

    def __init__(self, config: STORMConfig, layout: ObservationLayout) -> None:
        super().__init__()
        self.layout, self.vector_weight, latent_size = layout, config.vector_weight, Latents(config).size
        self.grids = {image.key: image for image in layout.images if image.is_grid}
        self.pictures = {
            image.key: PictureCodec(config, image) for image in layout.images if image.key not in self.grids
        }
        self.pixel_scale = nn.ModuleDict({key: PixelScale(image) for key, image in self.grids.items()})
        self.picture_codecs = nn.ModuleDict(self.pictures)
        self.normalizer = ObservationNormalizer(layout.vector_size, enabled=config.normalize_observations)
        self.flat_shapes = {key: shape for key, (shape, _) in layout.seen.items() if key not in self.pictures}
        features = sum(picture.size for picture in self.pictures.values())
        if flat_size := sum(map(math.prod, self.flat_shapes.values())):
            sizes = config.codec_sizes
            # Without a bias, the norm after the first layer would hide a vector's length.
            self.flat_encoder = blocks(flat_size, sizes, bias=True)
            self.flat_decoder = nn.Sequential(*blocks(latent_size, sizes[::-1]), nn.Linear(sizes[0], flat_size))
            features += sizes[-1]
        self.posterior = nn.Linear(features, latent_size)

    def _prepare_flat(self, observations: Tensors) -> Tensors:
        return {
            key: self.normalizer(observations[key]) if key == VECTOR else self.pixel_scale[key](observations[key])
            for key in self.flat_shapes
        }

    def prepare(self, observations: Tensors) -> Tensors:
        """What the encoder reads, and what the decoder should give back."""
        pictures = {key: picture.prepare(observations[key]) for key, picture in self.pictures.items()}
        return self._prepare_flat(observations) | pictures

    def _logits(self, prepared: Tensors, features: list[Tensor]) -> Tensor:
        if self.flat_shapes:
            features = [
                *features,
                self.flat_encoder(torch.cat([prepared[key].flatten(1) for key in self.flat_shapes], 1)),
            ]
        return self.posterior(features[0] if len(features) == 1 else torch.cat(features, 1))

    def encode(self, prepared: Tensors) -> Tensor:
        """The posterior's logits."""
        return self._logits(prepared, [picture.encode(prepared[key]) for key, picture in self.pictures.items()])

    def encode_frozen(self, observations: Tensors) -> Tensor:
        """`encode(prepare(observations))` in evaluation mode, for many rows and no gradient."""
        features = [picture.encode_frozen(observations[key]) for key, picture in self.pictures.items()]
        return self._logits(self._prepare_flat(observations), features)

    def decode(self, latent: Tensor) -> Tensors:
        """Like `prepare`'s result, except that a binary grid comes as logits."""
        decoded = {key: picture.decode(latent).float() for key, picture in self.pictures.items()}
        if self.flat_shapes:
            parts = (
                self.flat_decoder(latent).float().split([math.prod(shape) for shape in self.flat_shapes.values()], 1)
            )
            decoded |= {
                key: part.unflatten(1, self.flat_shapes[key]) for key, part in zip(self.flat_shapes, parts, strict=True)
            }
        return decoded

    def reconstruction_loss(self, latent: Tensor, prepared: Tensors) -> Tensor:
        """Summed over each observation, and averaged over the rows."""
        total = latent.new_zeros(())
        for key, decoded in self.decode(latent).items():
            if key in self.grids and is_binary(self.grids[key]):
                error = nn.functional.binary_cross_entropy_with_logits(decoded, prepared[key], reduction="sum")
            else:
                error = nn.functional.mse_loss(decoded, prepared[key], reduction="sum")
            total = total + error * (self.vector_weight if key == VECTOR else 1)
        return total / len(latent)

    def expected(self, latent: Tensor) -> Tensors:
        """The decoder's best guess of `prepare`'s result."""
        decoded = self.decode(latent)
        return decoded | {key: decoded[key].sigmoid() for key, grid in self.grids.items() if is_binary(grid)}

    def describe(self) -> list[str]:
        """A line for each key of the observation, with the way that it is encoded."""

        def route(image: ImagePart) -> str:
            if image.key in self.grids:
                return "flattened, MLP"
            side = self.pictures[image.key].down_rows.shape[1]
            return f"resized to {side}x{side}, CNN" if self.pictures[image.key].is_resized else "CNN"

        lines = [f"{path_name('observation', part.path)}: {part.leaf} -> MLP" for part in self.layout.vectors]
        return lines + [
            f"{path_name('observation', image.path)}: {image.leaf} -> {route(image)}" for image in self.layout.images
        ]

"""The convolutional stacks that turn an image into a flat row of features."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from reverie.nn.precision import autocast

_MOTION_GAIN = 8.0
_SIDE_FOR_LONG_STRIDES = 48


@dataclass(frozen=True)
class Architecture:
    """A CNN, and the sizes of image that it suits."""

    build: Callable[..., nn.Module]  # from the number of input channels, and any options of its own
    smallest_side: int
    largest_side: int = 128  # larger images are averaged down first, to bound the layer that follows
    takes_shape: bool = False  # `build` also takes how many frames are stacked, and the image's shorter side
    squash: type[nn.Module] | None = None  # after a layer norm, it ends the projection in place of a plain ReLU


def _convolutions(*layers: tuple[int, int, int]) -> Callable[[int], nn.Module]:
    """Unpadded (channels, kernel, stride) layers, each followed by a ReLU."""

    def build(channels: int) -> nn.Module:
        stack: list[nn.Module] = []
        for outputs, kernel, stride in layers:
            stack += [nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU(inplace=True)]
            channels = outputs
        return nn.Sequential(*stack)

    return build


class _PixelNorm(nn.LayerNorm):
    """Over each pixel's channels, which with channels last needs no copy."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _map_norm(channels: int) -> nn.Module:
    """Over a whole feature map."""
    return nn.GroupNorm(1, channels)


def _normalised(
    norm: Callable[[int], nn.Module], *layers: tuple[int, int, int, int], activation: type[nn.Module] = nn.SiLU
) -> Callable[[int], nn.Module]:
    """(channels, kernel, stride, padding) layers, each followed by `norm` and the activation."""

    def build(channels: int) -> nn.Module:
        stack: list[nn.Module] = []
        for outputs, kernel, stride, padding in layers:
            stack += [nn.Conv2d(channels, outputs, kernel, stride, padding), norm(outputs), activation()]
            channels = outputs
        return nn.Sequential(*stack)

    return build


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (spectral_norm(nn.Conv2d(channels, channels, 3, padding=1)) for _ in range(2))

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.second(self.first(maps.relu()).relu())


class Impala(nn.Module):
    """Espeholt et al. (2018), arXiv:1802.01561, with spectrally normalised residual blocks."""

    def __init__(self, channels: int, width: int, largest_side: int) -> None:
        super().__init__()
        self.largest_side = largest_side
        self.stages = nn.Sequential()
        for outputs in (16 * width, 32 * width, 32 * width):
            entry = (nn.Conv2d(channels, outputs, 3, padding=1), nn.MaxPool2d(3, 2, padding=1))
            self.stages.append(nn.Sequential(*entry, _Residual(outputs), _Residual(outputs)))
            channels = outputs

    def forward(self, pixels: Tensor) -> Tensor:
        """Feature maps, pooled down to `largest_side`."""
        maps = self.stages(pixels).relu()
        if not self.largest_side:
            return maps
        sides = [min(side, self.largest_side) for side in maps.shape[2:]]
        if not torch.compiler.is_exporting():
            return nn.functional.adaptive_max_pool2d(maps, sides)
        for axis, count in enumerate(sides, 2):  # ONNX has no adaptive pooling
            side = maps.shape[axis]
            spans = [(n * side // count, math.ceil((n + 1) * side / count)) for n in range(count)]
            maps = torch.stack([maps.narrow(axis, start, stop - start).amax(axis) for start, stop in spans], axis)
        return maps


class MotionConvolution(nn.Conv2d):
    """Reads a stack as the magnified changes from frame to frame, and then the newest frame.

    Beside a still background, what moves is too faint to be learned soon. The weights are mixed, not the pixels.
    """

    mixture: Tensor

    def __init__(self, channels: int, stack: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__(channels, outputs, kernel, stride, padding=stride // 2)
        mixture = _MOTION_GAIN * (torch.eye(stack).roll(1, 1) - torch.eye(stack))
        mixture[-1] = torch.eye(stack)[-1]
        self.register_buffer("mixture", torch.kron(mixture, torch.eye(channels // stack)), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        """As a plain convolution of those would. In bfloat16, a still background would not cancel."""
        with autocast(input.device, False):
            weight = (self.weight.permute(0, 2, 3, 1) @ self.mixture).permute(0, 3, 1, 2)
            return nn.functional.conv2d(input.to(weight.dtype), weight, self.bias, self.stride, self.padding)


def _for_motion(channels: int, stack: int, side: int) -> nn.Module:
    """It has no norms, which would hide how much has moved."""
    is_large = side >= _SIDE_FOR_LONG_STRIDES
    layers = [
        MotionConvolution(channels, stack, 16, *((8, 4) if is_large else (4, 2))),
        nn.Conv2d(16, 32, 4 if is_large else 3, 2, padding=1),
        nn.Conv2d(32, 32, 3) if is_large else nn.Conv2d(32, 32, 3, 2, padding=1),
    ]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU(inplace=True))))


ARCHITECTURES = {
    # Mnih et al. (2015)
    "nature": Architecture(_convolutions((32, 8, 4), (64, 4, 2), (64, 3, 1)), 36),
    # van Hasselt et al. (2019), arXiv:1906.05243
    "data_efficient": Architecture(_convolutions((32, 5, 5), (64, 5, 5)), 25),
    "impala": Architecture(Impala, 3),
    # Yarats et al. (2019), arXiv:1910.01741
    "robot": Architecture(_convolutions((32, 3, 2), (32, 3, 1), (32, 3, 1), (32, 3, 1)), 15, squash=nn.Tanh),
    "small": Architecture(_convolutions((16, 3, 2), (32, 3, 2)), 7, 64),
    # Juliani et al. (2022), arXiv:2206.03312
    "conv32": Architecture(
        _normalised(_map_norm, *[(n, 4, 2, 1) for n in (16, 32, 64)], activation=nn.GELU), 8, 32, squash=nn.GELU
    ),
    "conv64": Architecture(
        _normalised(_map_norm, *[(n, 4, 2, 1) for n in (32, 64, 128, 128)], activation=nn.GELU), 16, 64, squash=nn.GELU
    ),
    # Young and Tian (2019), arXiv:1903.03176
    "grid": Architecture(_convolutions((16, 3, 1)), 3, 32),
    # Seo et al. (2024), arXiv:2407.07787; and two smaller ones of our own, for a CPU
    "cqn_control": Architecture(_normalised(_map_norm, (32, 3, 2, 0), *[(32, 3, 1, 0)] * 3), 15),
    "cqn_manipulation": Architecture(_normalised(_PixelNorm, *[(n, 4, 2, 1) for n in (32, 64, 128, 256)]), 16),
    "cqn_auto": Architecture(_normalised(_PixelNorm, (16, 4, 2, 1), (32, 3, 2, 1), (32, 3, 2, 1)), 2, 96),
    "cqn_motion": Architecture(_for_motion, 2, 96, takes_shape=True, squash=nn.Tanh),
    "flatten": Architecture(lambda channels: nn.Identity(), 1, 10**6),
}


def pick_architecture(height: int, width: int) -> str:
    """The name of the usual one for an image of that size."""
    side = min(height, width)
    return "nature" if side >= 36 else "small" if side >= 16 else "grid"


def initialise_centre_taps(cnn: nn.Module) -> None:
    """Each convolution starts as an orthogonal map of its centre pixel (Xiao et al., 2018)."""
    for layer in cnn.modules():
        if isinstance(layer, nn.Conv2d):
            centre = layer.kernel_size[0] // 2
            taps = nn.init.orthogonal_(layer.weight.new_empty(layer.weight.shape[:2]), math.sqrt(2))
            layer.weight.data.zero_()[:, :, centre, centre] = taps

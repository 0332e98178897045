"""Crops and shifts of [batch, channels, height, width] images."""

import torch
from torch import Tensor

from reverie.core.observations import ObservationLayout


def centre_crop(images: Tensor, size: int) -> Tensor:
    """The middle square of that side."""
    top, left = (images.shape[2] - size) // 2, (images.shape[3] - size) // 2
    return images[:, :, top : top + size, left : left + size]


def random_crop(images: Tensor, size: int, uniform: Tensor) -> Tensor:
    """Crops each image at the place that its row of `uniform` ([batch, 2], in [0, 1)) picks."""
    return _windows_at(images, size, size, uniform)


def random_shift(images: Tensor, pixels: int, uniform: Tensor) -> Tensor:
    """Moves each image by up to `pixels` each way, repeating its border (Kostrikov et al., arXiv:2004.13649)."""
    padded = torch.nn.functional.pad(images, (pixels,) * 4, mode="replicate")
    return _windows_at(padded, images.shape[2], images.shape[3], uniform)


def shifted_images(observations: dict[str, Tensor], layout: ObservationLayout, pixels: int) -> dict[str, Tensor]:
    """Each image of each row moves by its own random amount, which its stacked frames share."""
    shifted = dict(observations)
    for image in layout.images if pixels else ():
        frames = observations[image.key]
        # On a small grid, the usual 4 pixels would push most of the picture out.
        reach = min(pixels, min(image.shape[1:]) // 12)
        shifted[image.key] = random_shift(frames, reach, torch.rand(len(frames), 2, device=frames.device))
    return shifted


def _windows_at(images: Tensor, height: int, width: int, uniform: Tensor) -> Tensor:
    windows = images.unfold(2, height, 1).unfold(3, width, 1)
    top, left = ((uniform[:, axis] * n).long().clamp(max=n - 1) for axis, n in enumerate(windows.shape[2:4]))
    return windows[torch.arange(len(images), device=images.device), :, top, left]

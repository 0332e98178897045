"""Encoders that users bring."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from reverie.core.errors import InputError, describe, suggest
from reverie.core.observations import ObservationLayout
from reverie.nn.encoders import Encoder, Tensors, to_tensors
from reverie.nn.pixels import scale_image

EncoderFactory = Callable[[dict[str, tuple[int, ...]]], nn.Module]
FACTORIES: dict[str, EncoderFactory] = {}


class CustomEncoder(nn.Module):
    """Stands in for `Encoder`. Its weights start as its factory made them."""

    keeps_its_weights = True

    def __init__(self, name: str, layout: ObservationLayout, *, stack: int, crop: int = 0) -> None:
        super().__init__()
        if name not in FACTORIES:
            raise InputError(
                f"Unknown encoder '{name}'.{suggest(name, FACTORIES)} Import the file that registers it, "
                "or pass that file with --plugin."
            )
        self.name, self.layout = name, layout
        blank = to_tensors(layout.zeros(2, stack=stack), torch.device("cpu"))
        blank = {key: blank[key] for key in layout.seen}
        blank |= {image.key: blank[image.key][..., :crop, :crop] for image in layout.images if crop}
        try:
            self.module = FACTORIES[name]({key: tuple(rows.shape[1:]) for key, rows in blank.items()}).eval()
            with torch.no_grad():
                shape = tuple(self(blank).shape)
        except Exception as error:
            raise InputError(f"The encoder '{name}' failed on blank observations: {describe(error)}") from error
        if len(shape) != 2 or shape[0] != 2:
            raise InputError(f"The encoder '{name}' must return [batch, features], but gave {shape} for a batch of 2.")
        self.size, self.part_sizes = shape[1], [shape[1]]

    def train(self, mode: bool = True) -> "CustomEncoder":
        """Dropout and batch statistics would make PPO's ratios and a resumed run differ."""
        return super().train(False)

    def forward(self, observations: Tensors) -> Tensor:
        """[batch, features]. Images are scaled first."""
        seen = {key: observations[key] for key in self.layout.seen}
        return self.module(seen | {image.key: scale_image(image, seen[image.key]) for image in self.layout.images})

    def parts(self, observations: Tensors) -> list[Tensor]:
        """Its features, as the only part."""
        return [self(observations)]

    def describe(self) -> list[str]:
        """One line for the run's first message."""
        return [f"observation -> your encoder '{self.name}', {self.size} features"]


def make_encoder(
    config: Any, layout: ObservationLayout, image_encoder: str = "auto", **options: Any
) -> "Encoder | CustomEncoder":
    """From a dict of observations to `size` features: the vector, then a CNN's for each picture.

    It follows the config's `frame_stack`, and is the registered one if the config's `encoder` names that.
    """
    stack = getattr(config, "frame_stack", 1)
    if name := getattr(config, "encoder", ""):
        return CustomEncoder(name, layout, stack=stack, crop=options.get("crop", 0))
    return Encoder(layout, image_encoder, stack=stack, **options)

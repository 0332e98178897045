"""One projection of all cameras' features, so that they cannot drown the state (Yarats et al., arXiv:1910.01741)."""

from typing import Any

import torch
from torch import Tensor, nn

from reverie.core.observations import ObservationLayout
from reverie.nn.custom import CustomEncoder
from reverie.nn.encoders import Encoder, Tensors


def make_projection(
    config: Any, layout: ObservationLayout, encoder: Encoder | CustomEncoder, *last: nn.Module
) -> tuple[nn.Module | None, int]:
    """It, and how many features there then are. There is none without images, or for a user's encoder."""
    if not layout.images or config.encoder:
        return None, encoder.size
    inputs, width = encoder.part_sizes[-1], config.image_features
    return nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width), *last), encoder.size - inputs + width


def projected(encoder: Encoder | CustomEncoder, projection: nn.Module | None, observations: Tensors) -> Tensor:
    """The encoder's features, with those of the pictures through any projection."""
    if projection is None:
        return encoder(observations)
    *state, pictures = encoder.parts(observations)
    return torch.cat([*state, projection(pictures)], 1)

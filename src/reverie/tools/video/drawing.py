"""Observations as pictures: images as they are, the channels of a grid as colours, and a vector as bars."""

import colorsys

import numpy as np

from reverie.core.errors import import_extra
from reverie.core.observations import VECTOR, Observations

SIDE = 256
MAX_BARS = 32
_BAR_REACH = 3.0


def draw_observation(observation: Observations) -> np.ndarray:
    """Draws one observation's parts, top to bottom. Images should lie in [0, 1]; bars end at ±3."""
    return np.concatenate([_bars(part) if key == VECTOR else _picture(part) for key, part in observation.items()])


def _picture(channels: np.ndarray) -> np.ndarray:
    count = len(channels)
    hues = [colorsys.hsv_to_rgb(channel / count, 0.7, 1) for channel in range(count)]
    palette = np.ones((1, 3)) if count == 1 else np.eye(3) if count == 3 else np.array(hues)
    colours = (channels.clip(0, 1)[..., None] * palette[:, None, None]).max(0)
    rows, columns = (np.arange(SIDE) * length // SIDE for length in colours.shape[:2])
    return (255 * colours[rows][:, columns]).round().astype(np.uint8)


def _bars(vector: np.ndarray) -> np.ndarray:
    ends = vector[:MAX_BARS, None] / _BAR_REACH
    places = np.linspace(-1, 1, SIDE)
    filled = (np.minimum(ends, 0) - 1 / SIDE <= places) & (places <= np.maximum(ends, 0) + 1 / SIDE)
    height = max(SIDE // 2 // len(ends), 6)
    lit = np.repeat(filled, height, axis=0) & (np.arange(len(ends) * height) % height > 1)[:, None]
    return np.where(lit[..., None], [90, 170, 255], 24).astype(np.uint8)


def captioned(picture: np.ndarray, lines: list[str]) -> np.ndarray:
    """The picture with lines of text above it and a border around it."""
    images, drawing, fonts = (
        import_extra(f"PIL.{name}", "video", "A video") for name in ("Image", "ImageDraw", "ImageFont")
    )
    band = images.new("RGB", (picture.shape[1], 18 * len(lines) + 8))
    drawing.Draw(band).multiline_text((6, 3), "\n".join(lines), fill="white", font=fonts.load_default(14))
    return np.pad(np.concatenate([np.asarray(band), picture]), ((2, 2), (2, 2), (0, 0)), constant_values=96)

"""Frames to an MP4 or a GIF, with no display. The file appears whole, or not at all."""

import contextlib
import io
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.errors import import_extra
from reverie.storage.files import require_suffix, write_atomically

MAX_GIF_FRAMES = 1500  # a GIF is held in memory until it is written
SMALLEST_SIDE = 160


@contextlib.contextmanager
def video_writer(path: Path, fps: float, warn: Callable[[str], None]) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that takes each [height, width, 3] frame of bytes. All are scaled to the first one's size."""
    suffix = require_suffix(path, ".mp4", ".gif")
    images = import_extra("PIL.Image", "video", "A video")
    file = io.BytesIO()
    encoder = _MP4(file, fps) if suffix == ".mp4" else _GIF(file, fps, warn)
    size: list[int] = []

    def add(frame: np.ndarray) -> None:
        picture = images.fromarray(frame)
        if not size:
            zoom = max(SMALLEST_SIDE // min(picture.size), 1)
            size.extend(side * zoom + side * zoom % 2 for side in picture.size)  # H.264 needs even sides
        encoder.add(picture.resize(size, images.Resampling.NEAREST))

    yield add
    encoder.finish()
    write_atomically(path, file.getvalue())


class _MP4:
    def __init__(self, file: io.BytesIO, fps: float) -> None:
        self.av = import_extra("av", "video", "An MP4 video")
        self.container = self.av.open(file, "w", format="mp4")
        self.stream = self.container.add_stream("libx264", Fraction(fps).limit_denominator(100), {"preset": "veryfast"})
        self.stream.pix_fmt = "yuv420p"
        self.has_size = False

    def add(self, picture: Any) -> None:
        if not self.has_size:
            self.stream.width, self.stream.height = picture.size
            self.has_size = True
        self.container.mux(self.stream.encode(self.av.VideoFrame.from_image(picture)))

    def finish(self) -> None:
        self.container.mux(self.stream.encode())
        self.container.close()


class _GIF:
    def __init__(self, file: io.BytesIO, fps: float, warn: Callable[[str], None]) -> None:
        self.file = file
        self.fps = fps
        self.warn = warn
        self.frames: list[Any] = []
        self.offered = 0

    def add(self, picture: Any) -> None:
        self.offered += 1
        if self.offered <= MAX_GIF_FRAMES:
            self.frames.append(picture.quantize(method=2))  # the fast octree

    def finish(self) -> None:
        if self.offered > MAX_GIF_FRAMES:
            self.warn(
                f"A GIF holds the first {MAX_GIF_FRAMES:,} of {self.offered:,} frames. For all of them, use .mp4."
            )
        milliseconds = max(round(1000 / self.fps, -1), 20)  # what GIF viewers can keep to
        self.frames[0].save(
            self.file, "GIF", save_all=True, append_images=self.frames[1:], duration=milliseconds, loop=0
        )

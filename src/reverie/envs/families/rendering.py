"""MuJoCo's cameras as observations, with no display."""

import atexit
import ctypes.util
import functools
import importlib
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from reverie.core.errors import InputError, describe, suggest

MAX_IMAGE_SIZE = 2048
_INSTALL = (
    "On Debian or Ubuntu, run: apt-get install libosmesa6 (or, for EGL: libegl1 libegl-mesa0 libgl1-mesa-dri). "
    "MUJOCO_GL=osmesa or MUJOCO_GL=egl picks one."
)


def choose_backend() -> None:
    """Sets MUJOCO_GL on a Linux machine without a display, unless the user has."""
    if sys.platform == "linux" and not (os.environ.get("MUJOCO_GL") or os.environ.get("DISPLAY")):
        libraries = {"osmesa": "OSMesa", "egl": "EGL"}
        order = ["egl", "osmesa"] if shutil.which("nvidia-smi") else ["osmesa", "egl"]
        os.environ["MUJOCO_GL"] = next((name for name in order if ctypes.util.find_library(libraries[name])), "off")


def draw_without_a_display() -> None:
    """Gives pygame a dummy display where there is none, as it would otherwise print an error."""
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


@functools.cache
def _context() -> Any:
    """One for the process. It is made here because `mujoco.Renderer` fixes its backend when first imported."""
    choose_backend()
    backend = os.environ.get("MUJOCO_GL", "").lower()
    if backend in ("off", "disable", "disabled", "false", "0"):
        raise RuntimeError("no OpenGL backend is available")
    module = f"mujoco.{backend}" if backend in ("osmesa", "egl") else "mujoco"
    context = importlib.import_module(module).GLContext(8, 8)  # each model draws into a buffer of its own
    atexit.register(_context.cache_clear)  # it frees itself, which must happen while OpenGL is still loaded
    return context


class Cameras:
    """Renders some of a MuJoCo model's cameras, off screen, as square images.

    Without `shadows`, reflections and multisampling are off too, for speed.
    """

    def __init__(self, model: Any, cameras: str | int | Sequence[str | int], size: int, shadows: bool = False) -> None:
        import mujoco

        if not (isinstance(size, int) and 8 <= size <= MAX_IMAGE_SIZE):
            raise InputError(f"image_size must be a whole number in [8, {MAX_IMAGE_SIZE}], got {size!r}.")
        if not isinstance(shadows, bool):
            raise InputError(f"shadows must be true or false, got {shadows!r}.")
        known = [model.camera(index).name or f"camera{index}" for index in range(model.ncam)]
        self.indices: dict[str, int] = {}
        for name in str(cameras).split(",") if isinstance(cameras, str | int) else map(str, cameras):
            name = known[int(name)] if name.strip().isdigit() and int(name) < len(known) else name.strip()
            if name not in known:
                raise InputError(f"Unknown camera '{name}'.{suggest(name, known)}")
            self.indices[name] = known.index(name)
        self.spaces: dict[str, gym.Space] = {
            name: gym.spaces.Box(0, 255, (size, size, 3), np.uint8) for name in self.indices
        }
        self._size = size
        if not shadows:
            model.vis.quality.offsamples = 0
            model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = size
        model.vis.global_.offheight = size
        try:
            _context().make_current()
            self._buffers = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        except Exception as error:
            raise InputError(f"Cameras need OpenGL, which is not available ({describe(error)}). {_INSTALL}") from error
        self._scene = mujoco.MjvScene(model, 10_000)
        self._options = mujoco.MjvOption()
        self._view = mujoco.MjvCamera()
        self._view.type = mujoco.mjtCamera.mjCAMERA_FIXED
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._scene.flags[effect] = shadows
        if shadows:  # as DeepMind Control renders
            self._options.flags[mujoco.mjtVisFlag.mjVIS_RANGEFINDER] = False

    def look(self, model: Any, data: Any) -> dict[str, np.ndarray]:
        """Each camera's current image, as [size, size, 3] bytes."""
        import mujoco

        _context().make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._buffers)
        viewport = mujoco.MjrRect(0, 0, self._size, self._size)
        images = {}
        for name, index in self.indices.items():
            self._view.fixedcamid = index
            mujoco.mjv_updateScene(
                model, data, self._options, None, self._view, mujoco.mjtCatBit.mjCAT_ALL, self._scene
            )
            mujoco.mjr_render(viewport, self._scene, self._buffers)
            bottom_up = np.empty((self._size, self._size, 3), np.uint8)
            mujoco.mjr_readPixels(bottom_up, None, viewport, self._buffers)
            images[name] = bottom_up[::-1]
        return images

    def close(self) -> None:
        """Frees the OpenGL buffers."""
        _context().make_current()
        self._buffers.free()

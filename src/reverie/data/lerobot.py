"""Reads the folders that LeRobot writes, in its formats 2 and 3."""

import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.errors import InputError, import_extra
from reverie.data.images import decode_picture
from reverie.data.stored import Episodes, Misfit, Name, Pictures, StoredEpisode, columns_of

_INFO = "meta/info.json"
_LARGEST_DEPTH_CODE = 2**12 - 1


def recognises(path: Path) -> bool:
    """Whether a folder is laid out as LeRobot's are."""
    return (path / _INFO).is_file()


def find(name: str) -> Path | None:
    """The folder of a dataset that LeRobot has recorded or downloaded under this id."""
    cache = Path(os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"))
    home = Path(os.environ.get("HF_LEROBOT_HOME") or cache / "lerobot").expanduser()
    if recognises(home / name):
        return home / name
    snapshots = home / "hub" / f"datasets--{name.replace('/', '--')}" / "snapshots"
    revisions = sorted(filter(recognises, snapshots.glob("*")))
    if len(revisions) > 1:
        raise InputError(f"LeRobot has several revisions of {name}. Give one: {', '.join(map(str, revisions))}")
    return next(iter(revisions), None)


class Dataset:
    """Format 2 has files for each episode. Format 3 has episodes end to end, and a table that says where each lies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._info = json.loads((folder / _INFO).read_bytes())
        version = str(self._info["codebase_version"])
        if not version.startswith(("v2.", "v3.")):
            raise InputError(f"{folder} is a LeRobot dataset of format {version}. Convert it to v2.1 or v3.0.")
        self._shares_files = version.startswith("v3.")
        self._parquet = import_extra("pyarrow.parquet", "demos")
        self._table = functools.lru_cache(1)(self._parquet.read_table)

    def episodes(self) -> Episodes:
        """In the order of their numbers."""
        entries = sorted(self._entries(), key=lambda entry: entry["episode_index"])
        if len(entries) < self._info["total_episodes"]:
            raise Misfit(f"it holds {len(entries)} of the {self._info['total_episodes']} episodes that it lists")
        for entry in entries:
            yield f"episode {entry['episode_index']}", functools.partial(self._open, entry)

    def _entries(self) -> list[dict[str, Any]]:
        if not self._shares_files:
            lines = (self._folder / "meta/episodes.jsonl").read_bytes().splitlines()
            return [json.loads(line) for line in lines if line.strip()]
        tables = map(self._parquet.read_table, self._folder.glob("meta/episodes/*/[!.]*.parquet"))
        return [entry for table in tables for entry in table.to_pylist()]

    def _file(self, entry: dict[str, Any], camera: str = "") -> Path:
        """The file of an episode's rows, or of one of its videos."""
        if self._shares_files:
            prefix = f"videos/{camera}" if camera else "data"
            fields = {name: entry[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        else:
            index = entry["episode_index"]
            fields = {"episode_index": index, "episode_chunk": index // self._info["chunks_size"]}
        name = self._info["video_path" if camera else "data_path"].format(video_key=camera, **fields)
        if not (self._folder / name).is_file():
            raise Misfit(f"{name} is missing")
        return self._folder / name

    def _open(self, entry: dict[str, Any]) -> StoredEpisode:
        table = self._table(self._file(entry))
        table = table.filter(table["episode_index"].to_numpy() == entry["episode_index"]).sort_by("frame_index")
        if len(table) != entry["length"]:
            raise Misfit(f"it has {len(table)} of the {entry['length']} rows that it lists")
        columns: dict[Name, Any] = {}
        labels: dict[Name, tuple[str, ...]] = {}
        for key, feature in self._info["features"].items():
            shape = (len(table), *feature["shape"])
            depth = _depth_info(feature)
            if feature["dtype"] == "video":
                times = table["timestamp"].to_numpy().astype(np.float64)
                times += entry[f"videos/{key}/from_timestamp"] if self._shares_files else 0
                convert = _colours if depth is None else functools.partial(_depths, depth)
                decode = functools.partial(self._video, entry, key, times, convert)
                columns[(key,)] = Pictures(shape, decode, is_depth=depth is not None)
            elif feature["dtype"] == "image":
                columns[(key,)] = Pictures(shape, functools.partial(_embedded, table[key]), is_depth=depth is not None)
            elif feature["dtype"] not in ("string", "language") and key in table.column_names:
                columns |= columns_of(table[key].to_pylist(), (key,))
                # A feature of shape [1] is stored as a scalar.
                if shape[1:] == (1,) and isinstance(rows := columns.get((key,)), np.ndarray) and rows.ndim == 1:
                    columns[(key,)] = rows.reshape(shape)
                if len(names := _flat_names(feature.get("names"))) == math.prod(shape[1:]):
                    labels[(key,)] = names
        return StoredEpisode(columns, fps=float(self._info["fps"]), labels=labels)

    def _video(
        self, entry: dict[str, Any], camera: str, times: np.ndarray, convert: Callable[[Any], np.ndarray]
    ) -> Iterator[np.ndarray]:
        """The frame nearest to each time. It seeks once, and then decodes in order."""
        av = import_extra("av", "demos")
        half_frame = 0.5 / self._info["fps"]
        step = 0
        with self._file(entry, camera).open("rb") as file, av.open(file, format="mp4") as container:
            stream = container.streams.video[0]
            container.seek(int(times[0] / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                while step < len(times) and abs(frame.time - times[step]) <= half_frame:
                    yield convert(frame)
                    step += 1
                if step == len(times) or frame.time > times[step]:
                    break
        if step < len(times):
            raise Misfit(f"the video of {camera} has no frame for step {step}, at {times[step]:.3f} s")


def _embedded(cells: Any) -> Iterator[np.ndarray]:
    return (decode_picture(cell["bytes"].as_py()) for cell in cells)


def _colours(frame: Any) -> np.ndarray:
    return np.asarray(frame.to_ndarray(format="rgb24"))


def _depth_info(feature: dict[str, Any]) -> dict[str, Any] | None:
    """None unless it holds distances. Older datasets also flag an ordinary video that only shows them."""
    info = (feature.get("video_info") or {}) | (feature.get("info") or {})
    is_flagged = info.get("is_depth_map") or info.get("video.is_depth_map")
    return info if is_flagged and "12" in info.get("video.pix_fmt", "gray12le") else None


def _depths(info: dict[str, Any], frame: Any) -> np.ndarray:
    """Undoes LeRobot's 12-bit quantisation, to the unit that the camera gave. The defaults are LeRobot's."""
    plane = frame.planes[0]  # as it is: a change of pixel format may rescale the codes
    share = np.frombuffer(plane, "<u2").reshape(plane.height, -1)[:, : plane.width] / _LARGEST_DEPTH_CODE
    near = info.get("video.depth_min", 0.01)
    far = info.get("video.depth_max", 10.0)
    shift = info.get("video.shift", 3.5)
    if info.get("video.use_log", True):
        metres = (near + shift) * ((far + shift) / (near + shift)) ** share - shift
    else:
        metres = near + (far - near) * share
    return np.asarray(np.rint(1000 * metres) if info.get("depth_unit") == "mm" else metres, np.float32)


def _flat_names(names: Any) -> tuple[str, ...]:
    """They may be a list, lists by group as in {"motors": [...]}, or a table of positions."""
    if isinstance(names, dict):
        is_positions = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if is_positions else list(names.values())
    if isinstance(names, list):
        return tuple(name for part in names for name in _flat_names(part))
    return () if names is None else (str(names),)

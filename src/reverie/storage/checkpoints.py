"""A checkpoint is a manifest over immutable, checksummed segments.

Segments are written first and the manifest last, each atomically, so a kill at any moment leaves
the checkpoint before it whole. A segment is named by its SHA-256 and deleted only when no manifest
needs it; the pages of a large memory that have not changed are shared between checkpoints.
"""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from reverie.core.errors import InputError
from reverie.core.state import Page, State
from reverie.storage.files import FORMAT_VERSION, PARTIAL_SUFFIX, check_version, write_atomically, writing

KEPT = 3
_SEGMENT_SUFFIX = ".safetensors"


class _Damaged(Exception):
    pass


class CheckpointStore:
    """One folder of checkpoints. It keeps the latest few."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pages: dict[str, tuple[int, str]] = {}  # place in the state -> revision, segment
        self.loaded = -1  # the number of the manifest that `load_latest` chose
        self.loaded_version = FORMAT_VERSION  # and its format

    def manifests(self) -> list[Path]:
        """The paths of the checkpoints' manifests, oldest first."""
        return sorted(path for path in self.folder.glob("step-*.json") if re.fullmatch(r"step-\d+", path.stem))

    def newest(self) -> int:
        """The highest number of a manifest, or -1 if there is none."""
        return max(map(_number, self.manifests()), default=-1)

    def drop_after(self, number: int) -> None:
        """Deletes the manifests with a higher number, such as those that another rank never completed."""
        with writing(self.folder):
            for path in self.manifests():
                if _number(path) > number:
                    path.unlink()

    def save(self, step: int, state: State, *, number: int | None = None) -> None:
        """Writes a checkpoint and deletes the oldest ones.

        `number` orders the manifests. It is the step by default; give it where the state can change without a step.
        """
        with writing(self.folder):
            if self.folder.name.startswith("rank-"):
                self.folder.parent.mkdir(exist_ok=True)
            self.folder.mkdir(exist_ok=True)
        arrays: dict[str, np.ndarray] = {}
        pages: dict[str, tuple[int, str]] = {}

        def pack(value: Any, place: str) -> Any:
            if isinstance(value, dict):
                return {key: pack(item, f"{place}/{key}") for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [pack(item, f"{place}/{index}") for index, item in enumerate(value)]
            if isinstance(value, np.ndarray):
                arrays[place] = value
                return {"$array": place}
            if isinstance(value, Page):
                revision, segment = self._pages.get(place, (None, ""))
                if revision != value.revision or not self._segment_path(segment).exists():
                    segment = self._write_segment(value.read(), place)
                pages[place] = (value.revision, segment)
                return {"$page": place}
            return value

        tree = pack(state, "")
        body = {
            "step": step,
            "segment": self._write_segment(arrays, f"step {step}"),
            "pages": pages,
            "state": tree,
        }
        manifest = {"format_version": FORMAT_VERSION, "sha256": _checksum(body), "body": body}
        write_atomically(
            self.folder / f"step-{step if number is None else number:016d}.json",
            json.dumps(manifest).encode(),
            make_folders=False,
        )
        self._pages = pages
        self._prune()

    def load_latest(self, warn: Callable[[str], None], at_most: int | None = None) -> State | None:
        """The newest whole checkpoint whose number is `at_most`, or None if there never was one.

        Damage to a page that all checkpoints share costs that page, not the run.
        """
        problem = functools.cache(self._problem)
        damaged: dict[Path, str] = {}
        usable: list[tuple[Path, dict[str, Any]]] = []  # whole, but perhaps for pages
        self.loaded = -1
        for path in reversed(self.manifests()):
            if at_most is not None and _number(path) > at_most:
                continue
            try:
                body = _read_manifest(path)
            except _Damaged as error:
                damaged[path] = str(error)
                continue
            if why := next(filter(None, map(problem, _segments_of(body))), ""):
                damaged[path] = why
            else:
                usable = [(path, body)]
                break
            if not problem(body["segment"]):
                usable.append((path, body))
        if damaged and not usable:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged (the newest: {next(iter(damaged.values()))}). "
                "Nothing was changed. Restore that folder from a copy, or train again from the run's config.toml."
            )
        if not usable:
            return None
        chosen, body = usable[0]
        self.loaded = _number(chosen)
        self.loaded_version = body["format_version"]
        for path, why in damaged.items():
            if path > chosen:
                warn(f"Checkpoint {path} is damaged ({why}); falling back to the one at step {body['step']}.")
                with writing(path):
                    path.replace(path.with_suffix(".damaged"))
        self._pages = {place: tuple(page) for place, page in body["pages"].items() if not problem(page[1])}
        if lost := len(body["pages"]) - len(self._pages):
            warn(
                f"{lost} of the memory's {len(body['pages'])} pages are damaged in every checkpoint. "
                "The run goes on without their rows, so this resume is not exact."
            )
        return self._unpack(body)

    def _segment_path(self, segment: str) -> Path:
        return self.folder / (segment + _SEGMENT_SUFFIX)

    def _write_segment(self, arrays: dict[str, np.ndarray], label: str) -> str:
        # The label keeps two checkpoints from sharing a segment, and so its damage, by coincidence.
        data = safetensors.numpy.save(contiguous(arrays), {"label": label})
        segment = hashlib.sha256(data).hexdigest()
        write_atomically(self._segment_path(segment), data, make_folders=False)
        return segment

    def _read_segment(self, segment: str) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self._segment_path(segment).read_bytes())

    def _problem(self, segment: str) -> str:
        try:
            with self._segment_path(segment).open("rb") as file:
                whole = hashlib.file_digest(file, "sha256").hexdigest() == segment
        except OSError as error:
            return f"segment {segment[:12]}: {error.strerror}"
        return "" if whole else f"segment {segment[:12]} does not match its checksum"

    def _unpack(self, body: dict[str, Any]) -> State:
        arrays = self._read_segment(body["segment"])

        def unpack(value: Any) -> Any:
            if isinstance(value, list):
                return [unpack(item) for item in value]
            if not isinstance(value, dict):
                return value
            if "$array" in value:
                return arrays[value["$array"]]
            if "$page" in value:
                revision, segment = body["pages"][value["$page"]]
                whole = value["$page"] in self._pages
                return Page(revision, functools.partial(self._read_segment, segment) if whole else dict)
            return {key: unpack(item) for key, item in value.items()}

        state: State = unpack(body["state"])
        return state

    def _prune(self) -> None:
        manifests = self.manifests()
        needed = set()
        for path in manifests[-KEPT:]:
            with contextlib.suppress(_Damaged):
                needed |= {self._segment_path(segment) for segment in _segments_of(_read_manifest(path))}
        segments = {path for path in self.folder.glob("*" + _SEGMENT_SUFFIX) if _is_digest(path.stem)}
        with writing(self.folder):
            for path in [*manifests[:-KEPT], *(segments - needed), *self.folder.glob("*" + PARTIAL_SUFFIX)]:
                path.unlink(missing_ok=True)


def contiguous(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays in C order, because safetensors copies an array's memory whatever its strides."""
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}


def _number(manifest: Path) -> int:
    return int(manifest.stem.removeprefix("step-"))


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


def _is_digest(name: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", name) is not None


def _segments_of(body: dict[str, Any]) -> list[str]:
    return [body["segment"], *(segment for _, segment in body["pages"].values())]


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
        body: dict[str, Any] = manifest["body"]
        whole = manifest["sha256"] == _checksum(body) and all(map(_is_digest, _segments_of(body)))
        whole = whole and "format_version" in manifest
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _Damaged("its manifest cannot be read") from error
    if not whole:
        raise _Damaged("its manifest does not match its checksum")
    check_version(manifest, path)
    return body | {"format_version": manifest["format_version"]}

"""Reads episodes that are plain arrays: `.npz` files, and dicts in memory."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.limits import require_memory
from reverie.data.keys import ROOTS
from reverie.data.stored import Episodes, Misfit, StoredEpisode, columns_of, in_natural_order


def npz_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder. Hidden ones, which macOS adds to copies, are left out."""
    names = in_natural_order(each.name for each in path.iterdir() if each.name[0] != ".") if path.is_dir() else None
    files = [path] if names is None else [path / name for name in names]
    return [file for file in files if file.suffix.lower() == ".npz"]


def episodes_in_files(files: Sequence[Path]) -> Episodes:
    """One in each file."""
    for file in files:
        yield file.name, functools.partial(_open_file, file)


def _open_file(file: Path) -> StoredEpisode:
    columns = {}
    with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        assert archive.zip
        require_memory(str(file), sum(each.file_size for each in archive.zip.infolist()), "Use shorter episodes.")
        for name in archive:
            try:
                columns[name] = archive[name]
            except ValueError as error:
                if "pickle" not in str(error):
                    raise
                if any(name in roots for roots in ROOTS.values()):
                    raise Misfit(
                        f"{name} holds pickled Python objects, which are never loaded. Save an array for each key, "
                        f"named as in {name}.state"
                    ) from None
    return StoredEpisode(columns_of(columns))


def episodes_in_memory(episodes: Sequence[Mapping[str, Any]]) -> Episodes:
    """Each is a dict of columns."""

    def open_episode(episode: Mapping[str, Any]) -> StoredEpisode:
        return StoredEpisode(columns_of(episode))

    for index, episode in enumerate(episodes):
        yield f"episode {index}", functools.partial(open_episode, episode)

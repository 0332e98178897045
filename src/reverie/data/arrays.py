"""Reads episodes that are plain arrays: `.npz` files, and dicts in memory."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.limits import require_memory
from reverie.data.stored import Episodes, Name, StoredEpisode, Unreadable, columns_of, flat_episodes, in_natural_order


def npz_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder. Hidden ones, which macOS adds to copies, are left out."""
    names = in_natural_order(each.name for each in path.iterdir() if each.name[0] != ".") if path.is_dir() else None
    files = [path] if names is None else [path / name for name in names]
    return [file for file in files if file.suffix.lower() == ".npz"]


def episodes_in_files(files: Sequence[Path]) -> Episodes:
    """One in each file, or several end to end."""
    for file in files:
        yield file.name, functools.partial(_open_file, file)


def _open_file(file: Path) -> StoredEpisode:
    columns: dict[Name, Any] = {}
    with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        assert archive.zip
        require_memory(str(file), sum(each.file_size for each in archive.zip.infolist()), "Use shorter episodes.")
        for name in archive:
            try:
                columns[(name,)] = np.asarray(archive[name])
            except ValueError as error:
                if "pickle" not in str(error):
                    raise
                columns[(name,)] = Unreadable.pickled()
    return flat_episodes(columns, {})


def episodes_in_memory(episodes: Sequence[Mapping[str, Any]]) -> Episodes:
    """Each is a dict of columns."""

    def open_episode(episode: Mapping[str, Any]) -> StoredEpisode:
        return flat_episodes(columns_of(episode), {})

    for index, episode in enumerate(episodes):
        yield f"episode {index}", functools.partial(open_episode, episode)

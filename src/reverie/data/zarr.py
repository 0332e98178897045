"""Reads Zarr stores, in which Diffusion Policy keeps its episodes end to end."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reverie.core.errors import describe, import_extra
from reverie.data.stored import Episodes, Name, Unreadable, flat_episodes

_GROUP_FILES = (".zgroup", "zarr.json")  # in formats 2 and 3


def recognises(path: Path) -> bool:
    """Whether a folder or a zip file is a Zarr group."""
    root = zipfile.Path(path) if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path) else path
    return any((root / name).is_file() for name in _GROUP_FILES)


def episodes_in_store(path: Path) -> Episodes:
    """All of them as one."""
    zarr = import_extra("zarr", "zarr", "A Zarr dataset")
    store = zarr.storage.LocalStore(path, read_only=True) if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
    with contextlib.closing(store):
        root = zarr.open_group(store, mode="r", use_consolidated=False)
        columns = dict(_arrays(zarr, root, path if path.is_dir() else zipfile.Path(path)))
        yield path.name, lambda: flat_episodes(columns, root.attrs)


def _arrays(zarr: Any, group: Any, folder: Path | zipfile.Path, name: Name = ()) -> Iterator[tuple[Name, Any]]:
    """Each is opened by itself, since zarr's own listing fails as a whole on one that it cannot read."""
    for child in sorted((each for each in folder.iterdir() if each.is_dir()), key=lambda each: each.name):
        if not any((child / file).is_file() for file in (".zarray", *_GROUP_FILES)):
            continue
        try:
            node = group[child.name]
        except (ValueError, TypeError, KeyError) as error:
            yield (*name, child.name), Unreadable(f"cannot be opened by zarr ({describe(error)})")
            continue
        if isinstance(node, zarr.Group):
            yield from _arrays(zarr, node, child, (*name, child.name))
        else:
            codecs = node.metadata.to_dict() | {"attributes": None, "dimension_names": None}
            yield (*name, child.name), Unreadable.pickled() if "pickle" in str(codecs).lower() else node

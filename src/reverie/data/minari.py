"""Reads Minari datasets, and the HDF5 files of robomimic and D4RL.

HDF5 is opened directly, because Minari's own loader may import and run the environment that a dataset names.
"""

import contextlib
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reverie.core.errors import InputError, import_extra
from reverie.data.stored import Episodes, Misfit, StoredEpisode, columns_of, flat_episodes, numbered_episodes

FORMAT_KEY = "reverie_format_version"
FORMAT_VERSION = 1
ORDER_KEY = "reverie_action_order"  # the paths of its leaves as declared, as the stored space is sorted
_DATA_FILE = "main_data.hdf5"
_METADATA_FILE = "metadata.json"


def data_folder(path: Path) -> Path | None:
    """The folder that holds a dataset's metadata, given the dataset or a file of it. None for anything else."""
    folder = path.parent if path.name in (_DATA_FILE, _METADATA_FILE) else path
    holders = (
        each for each in (folder / "data", folder) for name in (_DATA_FILE, _METADATA_FILE) if (each / name).exists()
    )
    return next(holders, None)


def read_metadata(folder: Path) -> dict[str, Any]:
    """That of a data folder. One that a later release recorded is refused."""
    metadata: dict[str, Any] = json.loads((folder / _METADATA_FILE).read_bytes())
    if metadata.get(FORMAT_KEY, 0) > FORMAT_VERSION:
        raise InputError(f"{folder} was recorded by a newer reverie. Upgrade reverie.")
    return metadata


def episodes_in_folder(folder: Path) -> Episodes:
    """Those in a dataset's data folder."""
    metadata = read_metadata(folder)
    if metadata.get("data_format", "hdf5") == "hdf5":
        listed = metadata.get("total_episodes", 0)
        yield from episodes_in_file(
            folder / _DATA_FILE, listed, metadata.get("fps"), has_sorted_masks=FORMAT_KEY in metadata
        )
        return
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise Misfit("its metadata does not give the spaces")
    import_extra("pyarrow", "demos")
    for episode in import_extra("minari", "demos").MinariDataset(folder).iterate_episodes():
        yield f"episode_{episode.id}", functools.partial(StoredEpisode, columns_of(vars(episode)), True)


def episodes_in_file(path: Path, listed: int = 0, fps: float | None = None, **facts: Any) -> Episodes:
    """Those in an HDF5 file, of which there must be as many as are `listed`. `facts` hold for each.

    robomimic's lie under `data`. A file with no group for each episode, such as D4RL's, has them end to end.
    """
    with import_extra("h5py", "demos").File(path, "r") as file:
        group = file["data"] if isinstance(file.get("data"), Mapping) else file
        facts |= {"has_last_observation": group is file, "fps": fps or _control_rate(group)}
        episodes = list(numbered_episodes(group, **facts))
        if len(episodes) < listed:
            raise Misfit(f"it holds {len(episodes)} of the {listed} episodes that it lists")
        if not episodes and len(group):
            yield path.name, lambda: flat_episodes(columns_of(file), file.attrs)
        yield from episodes


def _control_rate(group: Any) -> float | None:
    """robomimic stores the arguments of the simulator."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return float(json.loads(group.attrs["env_args"])["env_kwargs"]["control_freq"])
    return None

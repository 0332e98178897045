"""Reads Minari datasets.

HDF5 is opened directly, because Minari's own loader may import and run the environment that a dataset names.
"""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError, import_extra
from reverie.core.masks import MASK
from reverie.data.fields import Reader, episode_labels, find_array, read_steps, steps_to_first_end
from reverie.data.fit import Episode, Fitter, Misfit, read_field, require_rows

FORMAT_KEY = "reverie_format_version"
FORMAT_VERSION = 1
_DATA_FILE = "main_data.hdf5"
_METADATA_FILE = "metadata.json"


def data_folder(path: Path) -> Path | None:
    """The folder that holds a dataset's metadata, given the dataset or a file of it. None for any other file."""
    folder = path.parent if path.name in (_DATA_FILE, _METADATA_FILE) else path
    if (folder / "data").is_dir():
        return folder / "data"
    return folder if folder.is_dir() else None


def episodes_in_folder(folder: Path) -> Iterator[tuple[str, Reader]]:
    """The label and the reader of each episode in a dataset's data folder."""
    metadata = json.loads((folder / _METADATA_FILE).read_bytes())
    if metadata.get(FORMAT_KEY, 0) > FORMAT_VERSION:
        raise InputError(f"{folder} was recorded by a newer reverie. Upgrade reverie.")
    if metadata.get("data_format", "hdf5") != "hdf5":
        yield from _arrow_episodes(folder, metadata)
        return
    with import_extra("h5py", "demos").File(folder / _DATA_FILE, "r") as file:
        found = len(episode_labels(file))
        if found < metadata.get("total_episodes", 0):
            raise Misfit(f"it holds {found} of the {metadata['total_episodes']} episodes that it lists")
        yield from episodes_in_file(file)


def episodes_in_file(file: Any) -> Iterator[tuple[str, Reader]]:
    """The label and the reader of each episode in an open HDF5 file."""
    for label in episode_labels(file):
        yield label, functools.partial(_read_episode, file[label])


def _arrow_episodes(folder: Path, metadata: dict[str, Any]) -> Iterator[tuple[str, Reader]]:
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise Misfit("its metadata does not give the spaces")
    import_extra("pyarrow", "demos")
    for episode in import_extra("minari", "demos").MinariDataset(folder).iterate_episodes():
        yield f"episode_{episode.id}", functools.partial(_read_episode, vars(episode))


def _read_episode(group: Any, fitter: Fitter) -> Demonstration:
    actions, rewards, (terminations, truncations) = read_steps(group, fitter, ("terminations", "truncations"))
    root = group.get("observations")
    space = fitter.observations.space
    observations = fitter.read_observations(lambda path, _: find_array(root, space, path), "observations")
    for rows in observations.values():
        require_rows(rows, "observations", len(rewards) + 1, f"{len(rewards)} steps need {len(rewards) + 1}")
    steps = steps_to_first_end(terminations | truncations)
    masks = None
    if (layout := fitter.observations.mask) and MASK in (group.get("infos") or ()):
        masks = read_field(group["infos"][MASK], f"infos['{MASK}']", (layout.size,))
        require_rows(masks, f"infos['{MASK}']", len(rewards) + 1, f"{len(rewards)} steps need {len(rewards) + 1}")
    return fitter.convert(Episode(observations, actions, rewards, bool(terminations[:steps].any()), masks), steps)

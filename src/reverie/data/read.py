"""Reads demonstrations, with the reader that fits each source's format."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError, describe
from reverie.data import arrays, lerobot, minari, zarr
from reverie.data.fit import Fitter
from reverie.data.keys import with_slices
from reverie.data.stored import Episodes, Misfit, StoredEpisode

IN_MEMORY = "<episodes in memory>"  # stands for them in a run's settings
FORMATS = "a Minari, LeRobot or Zarr dataset, an HDF5 file, or .npz files"

InMemory = Sequence[Mapping[str, Any]]


def read_demonstrations(sources: Sequence[str], fitter: Fitter, in_memory: InMemory = ()) -> list[Demonstration]:
    """Reads every episode of every source. An error names the episode."""
    for source in sources:
        visit_episodes(source, fitter.wishes.keys, in_memory, fitter.add)
    return fitter.finish()


def visit_episodes(
    name: str,
    keys: Mapping[str, Any],
    in_memory: InMemory,
    visit: Callable[[StoredEpisode], None],
    limit: int | None = None,
) -> None:
    """Opens each episode of a source in turn, as it is stored. Whatever goes wrong is bad input, and names it."""
    where = source = locate(name, in_memory)
    count = 0
    try:
        episodes = arrays.episodes_in_memory(in_memory) if source == IN_MEMORY else _episodes(source)
        for label, open_episode in itertools.islice(episodes, limit):
            where = source if source.endswith(label) else f"{source}, {label}"
            visit(with_slices(open_episode(), keys))
            count += 1
    except InputError:
        raise
    except Misfit as error:
        problem = str(error)
        fix = (
            ""
            if error.has_fix or "demo-" in problem or "demo_keys" in problem
            else ". Mend that episode, or check that it fits this environment."
        )
        raise InputError(f"{where}: {problem}{fix}") from None
    except Exception as error:  # h5py, pyarrow, PyAV and Pillow each have their own ways to meet a broken file
        raise InputError(
            f"Cannot read {where} ({describe(error)}). It is cut off or damaged, or is not {FORMATS}."
        ) from error
    if not count:
        raise InputError(f"{name} holds no episodes. Give {FORMATS}.")


def locate(name: str, in_memory: InMemory = ()) -> str:
    """The absolute path of a dataset, given as a file, a folder, or an id in Minari's or LeRobot's own folder."""
    if name == IN_MEMORY:
        if not in_memory:
            raise InputError("These settings name demonstrations that were in memory. Train again, and give demos.")
        return name
    in_minari = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets") / name
    path = next((each for each in (Path(name).expanduser(), in_minari) if each.exists()), None) or lerobot.find(name)
    if not path:
        raise InputError(f"There are no demonstrations at {name}. To make some, see: reverie record --help")
    return str(path.resolve())


def split_sources(demos: Any) -> tuple[Any, InMemory]:
    """From what a user gave as `demos`: the value to store, and the episodes that it has in place of paths."""
    items = demos if isinstance(demos, list | tuple) else [demos]
    episodes = [item for item in items if isinstance(item, Mapping)]
    others = [item for item in items if not isinstance(item, Mapping)]
    return ([*others, IN_MEMORY], episodes) if episodes else (demos, ())


def _episodes(source: str) -> Episodes:
    path = Path(source)
    if lerobot.recognises(path):
        return lerobot.Dataset(path).episodes()
    if folder := minari.data_folder(path):
        return minari.episodes_in_folder(folder)
    if zarr.recognises(path):
        return zarr.episodes_in_store(path)
    if (files := arrays.npz_files(path)) or path.is_dir():
        return arrays.episodes_in_files(files)
    return minari.episodes_in_file(path)

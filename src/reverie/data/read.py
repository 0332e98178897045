"""Reads demonstrations, with the reader that fits their format."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from reverie.core.actions import ActionLayout
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError, describe, import_extra
from reverie.core.limits import require_memory
from reverie.core.observations import ObservationLayout
from reverie.data import minari, robomimic
from reverie.data.fields import Reader
from reverie.data.fit import Fitter, Misfit


def read_demonstrations(
    name: str, observations: ObservationLayout, actions: ActionLayout, warn: Callable[[str], None]
) -> list[Demonstration]:
    """Reads every episode of a dataset, checked against these spaces. An error names the episode."""
    path = locate(name)
    fitter = Fitter(observations, actions)
    demonstrations = []
    frames = 0
    where = ""
    try:
        for label, read in _episodes(path):
            where = f", {label}"
            demonstrations.append(read(fitter))
            frames += len(demonstrations[-1].rewards) + 1
            require_memory("Holding the demonstrations", 3 * frames * observations.nbytes, "Use fewer episodes.")
    except InputError:
        raise
    except Misfit as error:
        raise InputError(
            f"{path}{where}: {error}. Mend that episode, or record again with this environment and its arguments."
        ) from None
    except Exception as error:  # h5py, pyarrow and Pillow each have their own ways to meet a broken file
        raise InputError(
            f"Cannot read {path}{where} ({describe(error)}). It is cut off or damaged, or is neither a Minari "
            "dataset nor a robomimic file."
        ) from error
    if not demonstrations:
        raise InputError(f"{path} holds no episodes. Give a Minari dataset or a robomimic file.")
    for field in sorted(fitter.out_of_bounds):
        warn(f"The demonstrations' {field} leave the environment's bounds. Check that the units are the same.")
    if fitter.lacks_masks:
        warn("The demonstrations have no action masks, so all actions count as allowed. Record with --action-mask.")
    return demonstrations


def locate(name: str) -> Path:
    """The absolute path of a dataset, given as a file, a folder, or an id in Minari's own folder."""
    path = Path(name).expanduser()
    in_minari = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets") / name
    if not (path.exists() or in_minari.exists()):
        raise InputError(f"There are no demonstrations at {name}. To make some, see: reverie record --help")
    return (path if path.exists() else in_minari).resolve()


def _episodes(path: Path) -> Iterator[tuple[str, Reader]]:
    if folder := minari.data_folder(path):
        yield from minari.episodes_in_folder(folder)
        return
    with import_extra("h5py", "demos").File(path, "r") as file:
        reader = robomimic if robomimic.recognises(file) else minari
        yield from reader.episodes_in_file(file)

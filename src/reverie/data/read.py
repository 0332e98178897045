"""Reads Minari datasets and robomimic files.

HDF5 is opened directly, for both: Minari's own loader may import and run the environment that a dataset names.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.actions import ActionLayout
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError, describe, import_extra
from reverie.core.limits import require_memory
from reverie.core.observations import ObservationLayout
from reverie.core.spaces import Group, Key, Leaf, Space
from reverie.core.spaces import Path as FieldPath
from reverie.data.fit import Episode, Fitter, Misfit, read_field, require_rows

FORMAT_KEY, FORMAT_VERSION = "reverie_format_version", 1
_MINARI_FILE, _MINARI_METADATA = "main_data.hdf5", "metadata.json"

Reader = Callable[[Fitter], Demonstration]


def read_demonstrations(
    name: str, observations: ObservationLayout, actions: ActionLayout, warn: Callable[[str], None]
) -> list[Demonstration]:
    path, fitter = locate(name), Fitter(observations, actions)
    demonstrations, frames, where = [], 0, ""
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
    return demonstrations


def locate(name: str) -> Path:
    """A file, a folder, or the id of a dataset in Minari's own folder."""
    path = Path(name).expanduser()
    in_minari = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets") / name
    if not (path.exists() or in_minari.exists()):
        raise InputError(f"There are no demonstrations at {name}. To make some, see: reverie record --help")
    return (path if path.exists() else in_minari).resolve()


def _episodes(path: Path) -> Iterator[tuple[str, Reader]]:
    folder = path.parent if path.name in (_MINARI_FILE, _MINARI_METADATA) else path
    folder = folder / "data" if (folder / "data").is_dir() else folder
    metadata = json.loads((folder / _MINARI_METADATA).read_bytes()) if folder.is_dir() else {}
    if metadata.get(FORMAT_KEY, 0) > FORMAT_VERSION:
        raise InputError(f"{path} was recorded by a newer reverie. Upgrade reverie.")
    if metadata.get("data_format", "hdf5") != "hdf5":
        yield from _arrow_episodes(folder, metadata)
        return
    with import_extra("h5py", "demos").File(folder / _MINARI_FILE if folder.is_dir() else path, "r") as file:
        group, read = (file["data"], _read_robomimic) if "data" in file else (file, _read_minari)
        labels = [label for label in group if re.fullmatch(r"(episode|demo)_\d+", label)]
        if len(labels) < metadata.get("total_episodes", 0):
            raise Misfit(f"it holds {len(labels)} of the {metadata['total_episodes']} episodes that it lists")
        for label in sorted(labels, key=lambda label: int(label.rpartition("_")[2])):
            yield label, functools.partial(read, group[label])


def _arrow_episodes(folder: Path, metadata: dict[str, Any]) -> Iterator[tuple[str, Reader]]:
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise Misfit("its metadata does not give the spaces")
    import_extra("pyarrow", "demos")
    for episode in import_extra("minari", "demos").MinariDataset(folder).iterate_episodes():
        yield f"episode_{episode.id}", functools.partial(_read_minari, vars(episode))


def stored_name(group: Group, key: Key) -> str:
    """Minari's name for a Tuple's part, or a Dict's key with what HDF5 would take for a path escaped."""
    if group.kind == "Tuple":
        return f"_index_{key}"
    name = str(key).replace("%", "%25").replace("/", "%2F")
    return {"": "%", ".": "%2E"}.get(name, name)


def _find(node: Any, space: Space, path: FieldPath) -> Any:
    """The array at `path`, or None."""
    for key in path:
        assert isinstance(space, Group)
        if isinstance(node, tuple | list):
            node = node[key] if isinstance(key, int) and key < len(node) else None
        else:
            node = (
                next((node[name] for name in (stored_name(space, key), str(key)) if name and name in node), None)
                if hasattr(node, "keys")
                else None
            )
        space = space.parts[key]
    return node


def _first_end(ends: np.ndarray) -> int:
    """How many steps there are up to the first one that ends the episode."""
    return int(np.argmax(ends)) + 1 if ends.any() else len(ends)


def _read_steps(group: Any, fitter: Fitter, flags: tuple[str, ...]) -> tuple[Any, np.ndarray, list[np.ndarray]]:
    """The actions, the rewards and the named flags, all of one length."""
    rewards = read_field(group.get("rewards"), "rewards", ())
    columns = [read_field(group.get(name), name, ()) != 0 for name in flags]
    for name, column in zip(flags, columns, strict=True):
        require_rows(column, name, len(rewards), f"there are {len(rewards)} rewards")
    actions = fitter.read_actions(functools.partial(_find, group.get("actions"), fitter.actions.space), len(rewards))
    return actions, rewards, columns


def _read_minari(group: Any, fitter: Fitter) -> Demonstration:
    actions, rewards, (terminations, truncations) = _read_steps(group, fitter, ("terminations", "truncations"))
    root, space = group.get("observations"), fitter.observations.space
    observations = fitter.read_observations(lambda path, _: _find(root, space, path), "observations")
    for rows in observations.values():
        require_rows(rows, "observations", len(rewards) + 1, f"{len(rewards)} steps need {len(rewards) + 1}")
    steps = _first_end(terminations | truncations)
    return fitter.convert(Episode(observations, actions, rewards, bool(terminations[:steps].any())), steps)


def _read_robomimic(group: Any, fitter: Fitter) -> Demonstration:
    """`dones` may mean success or the end of the recording: it counts as termination where it is rewarded."""
    actions, rewards, flags = _read_steps(group, fitter, ("dones",) if "dones" in group else ())
    dones = flags[0] if flags else np.zeros(len(rewards), bool)
    steps = _first_end(dones)
    terminated = bool(steps and dones[steps - 1] and rewards[steps - 1] > 0)

    def read(root: str) -> dict[FieldPath, np.ndarray]:
        found = fitter.read_observations(
            functools.partial(_find_named, group.get(root), fitter.observations.space), root
        )
        for rows in found.values():
            require_rows(rows, root, len(rewards), f"there are {len(rewards)} rewards")
        return found

    before = read("obs")
    # Without the last observation, the last step is of use only if nothing follows it.
    after = read("next_obs") if "next_obs" in group else before
    if after is before and steps == len(rewards) and not terminated:
        steps -= 1
    observations = {path: np.concatenate([rows, after[path][-1:]]) for path, rows in before.items()}
    return fitter.convert(Episode(observations, actions, rewards, terminated), steps)


def _find_named(node: Any, space: Space, path: FieldPath, leaf: Leaf) -> Any:
    """robomimic names every observation, so one without a name is the only key that can be it."""
    if path or not hasattr(node, "keys"):
        return _find(node, space, path)
    fitting = [
        key for key in node if len(node) == 1 or sorted(getattr(node[key], "shape", ())[1:]) == sorted(leaf.shape)
    ]
    if len(fitting) != 1:
        raise Misfit(f"of the keys {list(node)} in obs, exactly one must have the environment's shape {leaf.shape}")
    return node[fitting[0]]

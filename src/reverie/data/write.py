"""Writes a Minari dataset, losslessly, one episode at a time."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from reverie.core.errors import InputError, describe, import_extra
from reverie.core.masks import MASK
from reverie.core.observations import checked_leaf
from reverie.core.spaces import Leaf, Space, leaves
from reverie.core.spaces import Path as FieldPath
from reverie.data.keys import stored_path
from reverie.data.minari import FORMAT_KEY, FORMAT_VERSION, ORDER_KEY, read_metadata
from reverie.data.stored import stored_name

Parts = dict[FieldPath, np.ndarray]  # an array for each leaf of a space


class Recording:
    """An episode so far, in the environment's own spaces. It has one more observation and mask than it has steps."""

    def __init__(self, observation: Parts, mask: np.ndarray | None, seed: int | None = None) -> None:
        self.seed = seed
        self.observations = [observation]
        self.masks = [] if mask is None else [mask.copy()]
        self.actions: list[Parts] = []
        self.rewards: list[float] = []
        self.terminated = False

    def add(self, action: Parts, reward: float, observation: Parts, mask: np.ndarray | None, terminated: bool) -> None:
        """One step, with the observation that it led to."""
        self.actions.append(action)
        self.rewards.append(reward)
        self.observations.append(observation)
        self.masks += [] if mask is None else [mask.copy()]
        self.terminated = terminated


def copy_parts(space: Space, value: Any) -> Parts:
    """In the space's dtypes, unless that would hide a fraction or an overflow from the checks."""
    copies = {}
    for path, leaf in leaves(space):
        given = checked_leaf(value, path, leaf)
        cast = given.astype(leaf.dtype)
        copies[path] = cast if leaf.dtype.kind == "f" or np.array_equal(cast, given) else given.copy()
    return copies


def require_writable(folder: Path, *, append: bool) -> None:
    """Refuses, before anything moves, a missing extra or a folder that is taken."""
    for module in ("h5py", "PIL", "minari"):
        import_extra(module, "demos")
    if not append and _is_taken(folder):
        raise InputError(f"{folder} already exists. Choose another, or append: recordings are never overwritten.")


def _is_taken(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


class DatasetWriter:
    """Adds episodes to the dataset in a folder. If there is none, the first episode creates it."""

    def __init__(
        self, folder: Path, observation_space: Space, action_space: Space, origin: str, period: float | None = None
    ) -> None:
        """`period` is the time between the steps, where one is kept."""
        self._fps = 1 / period if period else None
        self.folder = folder.resolve()  # Minari cannot measure a dataset at a relative path
        self._observation_space = observation_space
        self._action_space = action_space
        self._spaces = _gymnasium_space(observation_space), _gymnasium_space(action_space)
        self._origin = origin
        self._storage = self._open() if _is_taken(folder) else None

    def seeds(self) -> set[int | None]:
        """Those of the episodes that the dataset holds."""
        if self._storage is None:
            return set()
        return {each.get("seed") for each in self._storage.get_episode_metadata(range(self._storage.total_episodes))}

    def _open(self) -> Any:
        from minari.dataset.minari_storage import MinariStorage

        try:
            # Only our own: for another, Minari may run the environment that it names, or compress the pictures.
            metadata = read_metadata(self.folder / "data")
            if not {FORMAT_KEY, "observation_space", "action_space"} <= metadata.keys():
                raise ValueError("another program wrote it")
            storage = MinariStorage.read(self.folder / "data")
            list(storage.get_episode_metadata(range(storage.total_episodes)))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"Cannot append to {self.folder}, as it is no whole recording of reverie's ({describe(error)}). "
                "Record into another folder, and give both as demos."
            ) from error
        if (found := (storage.observation_space, storage.action_space)) != self._spaces:
            raise InputError(
                f"{self.folder} holds episodes with the spaces {found}, but these have {self._spaces}. "
                "Record into another folder."
            )
        if (fps := metadata.get("fps")) and self._fps != fps:
            raise InputError(
                f"{self.folder} holds episodes with a period of {1 / fps:.4g} s. "
                "Give that control_period, or record into another folder."
            )
        return storage

    def _create(self) -> Any:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        self.folder.mkdir(parents=True, exist_ok=True)
        storage = MinariStorage.new(self.folder / "data", *self._spaces, jpeg_encoding=False)
        name = re.sub(r"[^\w-]+", "-", self.folder.name)
        order = [stored_path(self._action_space, path) for path, _ in leaves(self._action_space, as_declared=True)]
        storage.update_metadata(
            {
                "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
                "minari_version": minari.__version__,
                "algorithm_name": self._origin,
                FORMAT_KEY: FORMAT_VERSION,
            }
            | ({"fps": self._fps} if self._fps else {})
            | ({ORDER_KEY: order} if len(order) > 1 else {})
        )
        return storage

    def add(self, episode: Recording) -> None:
        """Writes one episode to disk. An episode that did not terminate is marked as truncated."""
        from minari.data_collector import EpisodeBuffer

        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        buffer = EpisodeBuffer(
            seed=episode.seed,
            observations=_nested(self._observation_space, episode.observations),
            actions=_nested(self._action_space, episode.actions),
            rewards=episode.rewards,
            terminations=(is_last & episode.terminated).tolist(),
            truncations=(is_last & (not episode.terminated)).tolist(),
            infos={MASK: np.array(episode.masks)} if episode.masks else {},
        )
        if self._storage is None:
            self._storage = self._create()
        if self._origin not in (origins := self._storage.metadata["algorithm_name"]):
            self._storage.update_metadata({"algorithm_name": f"{origins}; {self._origin}"})
        self._storage.update_episodes([buffer])


def _nested(space: Space, steps: list[Parts], path: FieldPath = ()) -> Any:
    if isinstance(space, Leaf):
        return np.stack([step[path] for step in steps])
    return {stored_name(space, key): _nested(part, steps, (*path, key)) for key, part in space.parts.items()}


def _gymnasium_space(space: Space) -> spaces.Space:
    if not isinstance(space, Leaf):
        parts = {stored_name(space, key): _gymnasium_space(part) for key, part in space.parts.items()}
        return spaces.Tuple(parts.values()) if space.is_whole_tuple else spaces.Dict(parts)
    if space.kind == "Discrete":
        return spaces.Discrete(space.counts[0], start=int(space.low))
    if space.kind == "MultiDiscrete":
        return spaces.MultiDiscrete(np.reshape(space.counts, space.shape), start=np.array(space.low))
    if space.kind == "MultiBinary":
        return spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else list(space.shape))
    return spaces.Box(np.array(space.low), np.array(space.high), space.shape, space.dtype.type)

"""Writes a Minari dataset, losslessly, one episode at a time."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from reverie.core.errors import import_extra
from reverie.core.masks import MASK
from reverie.core.spaces import Leaf, Space
from reverie.core.spaces import Path as FieldPath
from reverie.data.fields import stored_name
from reverie.data.fit import Episode
from reverie.data.minari import FORMAT_KEY, FORMAT_VERSION


def require_writer() -> None:
    """Imports what writing a dataset needs, or says which extra to install."""
    for module in ("h5py", "PIL", "minari"):
        import_extra(module, "demos")


class DatasetWriter:
    """Creates a Minari dataset in a folder, and adds episodes to it."""

    def __init__(self, folder: Path, observation_space: Space, action_space: Space, origin: str) -> None:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        self._observation_space = observation_space
        self._action_space = action_space
        folder.mkdir(parents=True, exist_ok=True)
        both = _gymnasium_space(observation_space), _gymnasium_space(action_space)
        # Minari cannot measure a dataset at a relative path.
        self._storage = MinariStorage.new(folder.resolve() / "data", *both, jpeg_encoding=False)
        name = re.sub(r"[^\w-]+", "-", folder.name)
        self._storage.update_metadata(
            {
                "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
                "minari_version": minari.__version__,
                "algorithm_name": origin,
                FORMAT_KEY: FORMAT_VERSION,
            }
        )

    def add(self, episode: Episode, seed: int) -> None:
        """Writes one episode to disk. An episode that did not terminate is marked as truncated."""
        from minari.data_collector import EpisodeBuffer

        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        buffer = EpisodeBuffer(
            seed=seed,
            observations=_nested(self._observation_space, episode.observations),
            actions=_nested(self._action_space, episode.actions),
            rewards=episode.rewards.tolist(),
            terminations=(is_last & episode.terminated).tolist(),
            truncations=(is_last & (not episode.terminated)).tolist(),
            infos={} if episode.masks is None else {MASK: episode.masks},
        )
        self._storage.update_episodes([buffer])


def _nested(space: Space, arrays: dict[FieldPath, np.ndarray], path: FieldPath = ()) -> Any:
    if isinstance(space, Leaf):
        return arrays[path]
    return {stored_name(space, key): _nested(part, arrays, (*path, key)) for key, part in space.parts.items()}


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

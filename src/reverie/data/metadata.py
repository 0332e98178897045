"""What a dataset says about itself beside its steps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reverie.data.keys import column_called, dotted, listed
from reverie.data.read import InMemory, visit_episodes
from reverie.data.stored import StoredEpisode
from reverie.data.survey import columns_for, keys_for


class Metadata(NamedTuple):
    """Each is None or empty where the dataset does not say."""

    fps: float | None  # steps a second
    action_names: dict[str, tuple[str, ...]]  # of the dimensions of "action", or of each part, such as "action.arm"


def read_metadata(source: str, keys: Mapping[str, Any], in_memory: InMemory = ()) -> Metadata:
    """The rate of one source of demonstrations, and the names of its joints. `keys` are the run's `demo_keys`."""
    found = []
    visit_episodes(source, keys, in_memory, lambda stored: found.append(_metadata(stored, keys)), limit=1)
    return found[0]


def _metadata(stored: StoredEpisode, keys: Mapping[str, Any]) -> Metadata:
    # A key may be meant for another of the run's sources.
    own_keys = {
        ours: theirs
        for ours, theirs in keys_for("action", keys).items()
        if all(column_called(stored, each) for each in listed(theirs))
    }
    action_names = {
        dotted("action", *path): tuple(label for name in names for label in stored.labels[name])
        for path, names in columns_for("action", stored, own_keys).items()
        if all(name in stored.labels for name in names)
    }
    return Metadata(stored.fps, action_names)

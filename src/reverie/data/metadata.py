"""What a dataset says about itself beside its steps."""

from collections.abc import Mapping
from typing import Any

from reverie.data.read import InMemory, visit_episodes


def read_rate(source: str, keys: Mapping[str, Any], in_memory: InMemory = ()) -> float | None:
    """The steps a second of one source of demonstrations, if it says. `keys` are the run's `demo_keys`."""
    found = []
    visit_episodes(source, keys, in_memory, lambda stored: found.append(stored.fps), limit=1)
    return found[0]

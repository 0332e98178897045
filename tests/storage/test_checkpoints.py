"""A checkpoint store shares what has not changed."""

from pathlib import Path

import numpy as np
import pytest

from reverie.core.state import Page
from reverie.storage.checkpoints import CheckpointStore


def test_unchanged_pages_are_written_once_and_unneeded_segments_are_deleted():
    store, reads = CheckpointStore(Path("store")), []

    def page(name, revision):
        return Page(revision, lambda: reads.append(name) or {"rows": np.full(3, revision)})

    for step in range(6):
        store.save(step, {"pages": [page("still", 7), page("busy", step)]})
    assert (reads.count("still"), reads.count("busy")) == (1, 6)
    assert len(list(store.folder.iterdir())) == 3 * 3 + 1  # a manifest, its state and its busy page; the still page
    loaded = CheckpointStore(store.folder).load_latest(pytest.fail)
    assert [page.read()["rows"][0] for page in loaded["pages"]] == [7, 5]

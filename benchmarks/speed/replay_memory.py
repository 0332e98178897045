"""Fills a replay memory with a million Atari-sized frames, and measures RAM and checkpoints.

python3 run.py benchmark replay_memory        # needs 8 GB of RAM, and as much free disk here
"""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from reverie.core.observations import ObservationLayout
from reverie.core.spaces import space_from_json
from reverie.core.transition import Transition
from reverie.memory.replay import ReplayMemory
from reverie.storage.checkpoints import CheckpointStore

FRAMES, ENVS = 1_000_000, 8


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    layout = ObservationLayout(
        space_from_json({"kind": "Box", "shape": [84, 84], "dtype": "uint8", "low": 0, "high": 255})
    )
    frames, no = layout.zeros(ENVS), np.zeros(ENVS, bool)
    step = Transition(frames, np.zeros((ENVS, 1), np.float32), np.zeros(ENVS), frames, no, no)
    replay = ReplayMemory(layout, action_size=1, capacity=FRAMES, envs=ENVS, stack=4, n_steps=3, gamma=0.99, alpha=0.5)
    print(f"Empty: the process has peaked at {peak_gb():.2f} GB")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        store, generator, total = CheckpointStore(Path(folder)), np.random.default_rng(0), 0
        for added in (FRAMES, 10_000):
            for _ in range(added // ENVS):
                frames["image0"][...] = generator.integers(256)
                replay.add(step, step.action, step.reward)
            total += added
            filled, before, started = peak_gb(), set(store.folder.iterdir()), time.perf_counter()
            store.save(total, replay.get_state())
            written = sum(path.stat().st_size for path in set(store.folder.iterdir()) - before)
            print(
                f"{added:,} frames added: peak {filled:.2f} GB. The checkpoint wrote {written / 1e6:,.0f} MB "
                f"in {time.perf_counter() - started:.1f} s, with a peak of {peak_gb():.2f} GB"
            )


if __name__ == "__main__":
    main()

"""Reads datasets that LeRobot itself wrote, in formats 2.1 and 3.0, and measures the reader's memory.

Each release of LeRobot is installed in an environment of its own, of several GB.
"""

import argparse
import os
import subprocess
import tempfile
import tracemalloc
import venv
from pathlib import Path

import numpy as np

RELEASES = ("0.3.3", "0.4.4")  # they write formats 2.1 and 3.0
LENGTHS = (40, 25, 33, 20)
STORED_SHAPE = (480, 640, 3)
READ_SHAPE = (84, 84, 3)
BASE = 11
LEVEL = 25
CAMERAS = {"top": "video", "wrist": "image"}


def picture(number: int) -> np.ndarray:
    """Each half's brightness is a digit of the number, which lossy video keeps."""
    halves = np.uint8(divmod(number, BASE)) * LEVEL
    return np.broadcast_to(halves.repeat(STORED_SHAPE[1] // 2)[:, None], STORED_SHAPE).copy()


def numbers_in(frames: np.ndarray) -> list[float]:
    return (np.rint(frames[:, 0, 0, [0, -1]] / LEVEL) @ [BASE, 1]).tolist()


def write(folder: Path) -> None:
    """Runs in LeRobot's environment."""
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    features = {
        f"observation.images.{name}": {"dtype": kind, "shape": STORED_SHAPE, "names": ["height", "width", "channels"]}
        for name, kind in CAMERAS.items()
    }
    for name, size in {"observation.state": 2, "action": 1, "next.reward": 1}.items():
        features[name] = {"dtype": "float32", "shape": (size,), "names": None}
    dataset = LeRobotDataset.create("local/digits", fps=30, features=features, root=folder)
    shares_files = CODEBASE_VERSION.startswith("v3")
    number = 0
    for index, length in enumerate(LENGTHS):
        for step in range(length):
            frame = {f"observation.images.{name}": picture(number) for name in CAMERAS}
            frame["observation.state"] = np.float32([number, index])
            frame["action"] = np.float32([number])
            frame["next.reward"] = np.float32([step == length - 1])
            if shares_files:
                dataset.add_frame(frame | {"task": "count"})
            else:
                dataset.add_frame(frame, "count")
            number += 1
        if shares_files:  # the third episode starts new files
            room = 1e-6 if index == 2 else 100
            dataset.meta.update_chunk_settings(data_files_size_in_mb=room, video_files_size_in_mb=room)
        dataset.save_episode()
    if shares_files:
        dataset.finalize()
    print(CODEBASE_VERSION)


def check(folder: Path) -> str:
    from gymnasium import spaces

    from reverie.core.actions import ActionLayout
    from reverie.core.observations import ObservationLayout
    from reverie.data.fit import Fitter, Wishes
    from reverie.data.read import read_demonstrations
    from reverie.envs.spaces import describe_env

    class Robot:
        observation_space = spaces.Dict(
            {"state": spaces.Box(0, 255, (2,))} | dict.fromkeys(CAMERAS, spaces.Box(0, 255, READ_SHAPE, np.uint8))
        )
        action_space = spaces.Box(0, 255, (1,))

    info = describe_env(Robot)
    fitter = Fitter(ObservationLayout(info.observation_space), ActionLayout(info.action_space), Wishes())
    read_demonstrations([str(folder)], fitter)  # so that imports are not counted below
    tracemalloc.start()
    episodes = read_demonstrations([str(folder)], fitter)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for episode, numbers in zip(episodes, np.split(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS)[:-1]), strict=True):
        seen = {key: rows[:-1] for key, rows in episode.observations.items()}
        actions = np.rint(fitter.actions.decode_batch(episode.actions)[:, 0]).tolist()
        for found in (numbers_in(seen["image0"]), numbers_in(seen["image1"]), seen["vector"][:, 0].tolist(), actions):
            assert found == numbers.tolist(), found
        assert episode.terminated
    held = sum(rows.nbytes for episode in episodes for rows in episode.observations.values())
    stored = sum(LENGTHS) * len(CAMERAS) * np.prod(STORED_SHAPE)
    videos = len(list(folder.rglob("*.mp4")))
    return (
        f"all {sum(LENGTHS)} frames line up, over {videos} video files. They are {stored / 1e6:.0f} MB at full size "
        f"and {held / 1e6:.1f} MB resized; arrays peaked at {peak / 1e6:.1f} MB"
    )


def install(release: str) -> Path:
    folder = Path(__file__).resolve().parents[2] / f".venv-lerobot-{release}"
    if not folder.exists():
        venv.create(folder, with_pip=True)
    packages = [f"lerobot=={release}", "numpy<2.3"]  # with a later NumPy, it cannot store features of shape [1]
    subprocess.check_call([folder / "bin/python", "-m", "pip", "install", "--quiet", *packages])
    return folder / "bin/python"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pythons", nargs="+", type=Path, help="interpreters that already have LeRobot")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write(options.write)
        return
    for python in options.pythons or map(install, RELEASES):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "digits"
            words = [python, __file__, "--write", folder]
            version = subprocess.check_output(words, env=os.environ | {"HF_HUB_OFFLINE": "1"}, text=True).split()[-1]
            print(f"Format {version}: {check(folder)}.")


if __name__ == "__main__":
    main()

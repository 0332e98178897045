"""LeRobot folders, in both layouts. The benchmark `lerobot_data` reads ones that LeRobot itself wrote."""

import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import read_demos

import reverie
from reverie.cli.main import main
from reverie.data.metadata import read_rate
from reverie.data.survey import survey

av = pytest.importorskip("av")
arrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
Image = pytest.importorskip("PIL.Image")

FPS = 30
EPISODES = [range(0, 5), range(5, 12), range(12, 16)]  # each frame's number, which its pictures show
CAMERA = spaces.Box(0, 255, (16, 24, 3), np.uint8)
SEEN = spaces.Dict(state=spaces.Box(0, 99, (2,)), top=CAMERA, wrist=CAMERA)
ARM = spaces.Box(0, 20, (1,))
TOP = "observation.images.top"


def picture(number):
    return np.full((32, 48, 3), 15 * number, np.uint8)


def png(number):
    Image.fromarray(picture(number)).save(data := io.BytesIO(), "PNG")
    return {"bytes": data.getvalue(), "path": f"{number}.png"}


def made(name):
    (path := Path("set") / name).parent.mkdir(parents=True, exist_ok=True)
    return str(path)


def write_rows(name, indices):
    rows = [
        {
            "observation.state": [number, index],
            "observation.wrist": png(number),
            "action": float(number),
            "next.success": index == 1 and number == EPISODES[index][-1],
            "timestamp": np.float32(frame / FPS),
            "frame_index": frame,
            "episode_index": index,
        }
        for index in indices
        for frame, number in enumerate(EPISODES[index])
    ]
    parquet.write_table(arrow.Table.from_pylist(rows), made(name))


def write_video(name, numbers):
    with av.open(made(name), "w") as container:
        stream = container.add_stream("libx264", FPS, {"g": "4", "crf": "1"}, width=48, height=32)
        for number in numbers:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number))))
        container.mux(stream.encode())


def write_dataset(version):
    entries = [{"episode_index": index, "length": len(numbers)} for index, numbers in enumerate(EPISODES)]
    if version == "v2.1":
        paths = ("rows/{episode_chunk}/{episode_index}.parquet", "{video_key}/{episode_chunk}/{episode_index}.mp4")
        for index, numbers in enumerate(EPISODES):
            write_rows(f"rows/{index // 2}/{index}.parquet", [index])
            write_video(f"{TOP}/{index // 2}/{index}.mp4", numbers)
        Path(made("meta/episodes.jsonl")).write_text("\r\n".join(map(json.dumps, entries)), "utf-8-sig")
    else:  # rows and videos start new files at different episodes
        paths = ("rows/{chunk_index}/{file_index}.parquet", "{video_key}/{chunk_index}/{file_index}.mp4")
        for file, (indices, numbers) in enumerate([([0, 1], range(5)), ([2], range(5, 16))]):
            write_rows(f"rows/0/{file}.parquet", indices)
            write_video(f"{TOP}/0/{file}.mp4", numbers)
        for entry, (rows, video, start) in zip(entries, [(0, 0, 0), (0, 1, 0), (1, 1, 7)], strict=True):
            entry |= {"data/chunk_index": 0, "data/file_index": rows, f"videos/{TOP}/chunk_index": 0}
            entry |= {f"videos/{TOP}/file_index": video, f"videos/{TOP}/from_timestamp": start / FPS}
        parquet.write_table(arrow.Table.from_pylist(entries), made("meta/episodes/chunk-000/file-000.parquet"))
    features = {
        TOP: {"dtype": "video", "shape": [3, 32, 48]},
        "observation.wrist": {"dtype": "image", "shape": [32, 48, 3]},
        "observation.state": {"dtype": "float32", "shape": [2]},
        "action": {"dtype": "float32", "shape": [1]},
        "next.success": {"dtype": "bool", "shape": [1]},
    }
    info = {"codebase_version": version, "fps": FPS, "total_episodes": 3, "chunks_size": 2, "features": features}
    Path("set/meta/info.json").write_text(json.dumps(info | {"data_path": paths[0], "video_path": paths[1]}))


def read():
    return read_demos("set", SEEN, ARM, needs_rewards=False)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_every_frame_lines_up_with_its_row(version):
    write_dataset(version)
    for index, (episode, numbers) in enumerate(zip(read(), EPISODES, strict=True)):
        assert episode.terminated == (index == 1)
        seen = np.array([*numbers, numbers[-1]] if episode.terminated else numbers)
        assert episode.observations["vector"].tolist() == [[number, index] for number in seen]
        assert episode.actions[:, 0] == pytest.approx(seen[:-1] / 10 - 1)
        assert episode.observations["image0"].mean((1, 2, 3)) == pytest.approx(15 * seen, abs=3)
        assert episode.observations["image1"].mean((1, 2, 3)).tolist() == list(15 * seen)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: write_video(f"{TOP}/0/1.mp4", range(5, 15)), "episode 2: the video of .*top has no frame for step 3"),
        (lambda: Path(f"set/{TOP}/0/1.mp4").unlink(), "episode 1: .*1.mp4 is missing"),
        (lambda: write_rows("rows/0/0.parquet", [0]), "episode 1: it has 0 of the 7 rows"),
        (lambda: os.truncate(f"set/{TOP}/0/0.mp4", 100), "episode 0 .* cut off or damaged"),
        (lambda: Path("set/meta/info.json").write_text('{"codebase_version": "v1.6"}'), "Convert it to v2.1 or v3.0"),
    ],
)
def test_a_damaged_dataset_is_refused_by_episode(damage, message):
    write_dataset("v3.0")
    damage()
    with pytest.raises(reverie.InputError, match=message):
        read()


def add_feature(key, feature, cell=None):
    """To a dataset of format 2. A video has no cells."""
    info = json.loads(Path("set/meta/info.json").read_text())
    info["features"][key] = feature
    Path("set/meta/info.json").write_text(json.dumps(info))
    for path in Path("set/rows").rglob("*.parquet") if cell else ():
        table = parquet.read_table(path)
        parquet.write_table(table.append_column(key, arrow.array(map(cell, range(len(table))))), path)


METRES = np.repeat([0.5, 1.0, 1.5], 34 * 12).reshape(36, 34)


def add_depth_video(**info):
    near, far, shift = 0.2, 4.0, 1.0
    share = np.log((METRES + shift) / (near + shift)) / np.log((far + shift) / (near + shift))
    share = share if info.get("video.use_log", True) else (METRES - near) / (far - near)
    frame = av.VideoFrame.from_ndarray(np.rint(4095 * share).astype(np.uint16), "gray12le")
    options = {"x265-params": "lossless=1:log-level=none:pools=none"}
    for index, numbers in enumerate(EPISODES):
        with av.open(made(f"observation.depth/{index // 2}/{index}.mp4"), "w") as container:
            stream = container.add_stream("libx265", FPS, options, width=34, height=36, pix_fmt="gray12le")
            for frame.pts in range(len(numbers)):
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    info |= {"is_depth_map": True, "video.depth_min": near, "video.depth_max": far, "video.shift": shift}
    add_feature("observation.depth", {"dtype": "video", "shape": [36, 34, 1], "info": info})


def add_depth_pictures(depths):
    Image.fromarray(depths).save(data := io.BytesIO(), "TIFF")
    feature = {"dtype": "image", "shape": [36, 34, 1], "info": {"is_depth_map": True}}
    add_feature("observation.depth", feature, lambda _: {"bytes": data.getvalue(), "path": "depth.tiff"})


@pytest.mark.parametrize(
    ("add", "unit"),
    [
        (lambda: add_depth_video(depth_unit="m"), 1),
        (lambda: add_depth_video(depth_unit="mm", **{"video.use_log": False}), 1000),
        (lambda: add_depth_pictures(np.float32(METRES)), 1),
        (lambda: add_depth_pictures(np.uint16(1000 * METRES)), 1000),
    ],
)
def test_depths_arrive_in_the_cameras_own_unit(add, unit):
    write_dataset("v2.1")
    add()

    def depths(space):
        return read_demos("set", spaces.Dict(depth=space), ARM, needs_rewards=False)[2].observations["image0"][-1, 0]

    in_metres, in_millimetres = spaces.Box(0, 5, (36, 34, 1)), spaces.Box(0, 5000, (36, 34, 1), np.uint16)
    right, wrong = (in_metres, in_millimetres) if unit == 1 else (in_millimetres, in_metres)
    assert depths(right) == pytest.approx(unit * METRES, abs=unit * 1e-3)
    with pytest.raises(reverie.InputError, match="same unit"):
        depths(wrong)
    found = survey(["set"], {}, (), None).observation_space["observation.depth"]
    assert depths(found) == pytest.approx(unit * METRES, abs=unit * 1e-3)


@pytest.mark.parametrize("dtype", ["language", "float32"])
def test_a_column_that_is_not_used_may_hold_anything(dtype):
    write_dataset("v2.1")
    add_feature("language_events", {"dtype": dtype, "shape": [1]}, lambda frame: [{"role": "user"}] * frame)
    assert [len(episode.actions) for episode in read()] == [4, 7, 3]


@pytest.mark.parametrize("place", ["me/pick", "hub/datasets--me--pick/snapshots/0a1b"])
@pytest.mark.parametrize(("variable", "below"), [("HF_LEROBOT_HOME", ""), ("HF_HOME", "lerobot")])
def test_a_dataset_is_found_by_its_id(place, variable, below, monkeypatch):
    write_dataset("v2.1")
    os.renames("set", Path("home", below, place))
    monkeypatch.delenv("HF_LEROBOT_HOME", raising=False)
    monkeypatch.setenv(variable, str(Path("home").absolute()))
    assert len(read_demos("me/pick", SEEN, ARM, needs_rewards=False)) == 3


@pytest.mark.parametrize("names", [["hip", "knee"], {"motors": ["hip", "knee"]}, {"knee": 1, "hip": 0}])
def test_the_rate_and_the_names_of_the_joints_are_given(names):
    write_dataset("v2.1")
    assert (read_rate("set", {}), machine_of("set").action_names) == (FPS, ())
    name_joints(["jaw"], names)
    machine = machine_of("set")
    assert (machine.action_names, machine.reading_names) == (("jaw",), ("hip", "knee"))
    assert machine_of("set", action="state[1:],action").action_names == ("knee", "jaw")


def name_joints(action, state):
    add_feature("action", {"dtype": "float32", "shape": [1], "names": action})
    add_feature("observation.state", {"dtype": "float32", "shape": [2], "names": state})


def clone(demos, keys=None, **settings):
    keys = {"observation": "observation.state"} | (keys or {})
    return reverie.offline("ppo", demos, demo_keys=keys, updates=1, compiled=False, quiet=True, **settings)


def machine_of(demos, **keys):
    return reverie.load(clone(demos, keys)).module.machine


@pytest.mark.parametrize(
    ("action", "state", "message"),
    [
        (["wrist"], ["hip", "knee"], r"action holds \[wrist\], but {} \[jaw\]"),
        (["jaw"], ["knee", "hip"], r"state holds \[knee, hip\], but {} \[hip, knee\]"),
    ],
)
def test_joints_with_other_names_are_never_mixed_by_position(action, state, message):
    write_dataset("v2.1")
    shutil.copytree("set", "unnamed")
    name_joints(["jaw"], ["hip", "knee"])
    shutil.copytree("set", "first")
    name_joints(action, state)
    with pytest.raises(reverie.InputError, match=message.format("earlier demonstrations have")):
        clone(["first", "set"])
    run = clone("unnamed", init_from=clone(["first", "unnamed", "first"]))
    with pytest.raises(reverie.InputError, match=message.format("the policy to start from has")):
        clone("set", init_from=run)


MY_ARM = """
import gymnasium as gym
from gymnasium.spaces import Box, Dict

class Arm(gym.Env):
    camera = Box(0, 255, (32, 48, 3), "uint8")
    observation_space = Dict(state=Box(0, 99, (2,)), top=camera, wrist=camera)
    action_space = Box(-90, 90, (1,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert -2 < action[0] < 17
        return self.observation_space.sample(), 0.0, False, False, {}

make = Arm
"""


@pytest.mark.slow
def test_the_offline_page_takes_a_folder_to_an_exported_policy_and_onto_the_robot():
    runtime = pytest.importorskip("onnxruntime")
    write_dataset("v3.0")
    Path("set").rename("pick_cube")
    Path("my_arm.py").write_text(MY_ARM)
    page = (Path(__file__).parents[2] / "docs/offline.md").read_text()
    commands = [re.sub(r"\d+k", "5", line).split() for line in re.findall(r"(?m)^reverie ([^#\n]*)", page)]
    offline = next(words for words in commands if words[0] == "offline")
    offline += ["--flow-steps", "2", "--depth", "1", "--chunk", "4"]  # a shorter export
    assert [main(words) for words in commands] == [0] * 4
    inputs = {TOP: picture(1)[None], "observation.wrist": picture(1)[None], "observation.state": np.float32([[1, 0]])}
    model = runtime.InferenceSession("pick.onnx")
    dtypes = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    carried = [each for each in model.get_inputs() if each.name.startswith("memory.")]
    memory = {each.name: np.zeros((1, *each.shape[1:]), dtypes[each.type]) for each in carried}
    (action,) = model.run(["action"], inputs | memory)
    expected = reverie.load("runs/pick")({key: array[0] for key, array in inputs.items()})
    assert action[0] == pytest.approx(expected, abs=1e-4)

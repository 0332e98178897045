"""Episodes that lie end to end: in memory, and in .npz, HDF5 and Zarr."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import read_demos

import reverie
from reverie.data.metadata import read_rate
from reverie.data.read import IN_MEMORY
from reverie.data.survey import survey

SEEN = spaces.Box(-99, 99, (1,))
ARM = spaces.Box(-1, 1, (1,))
ROWS = np.arange(9.0)  # three episodes, of 3, 2 and 4 steps
IS_LAST = np.isin(ROWS, [2, 4, 8])
FLAT = {"observations": ROWS[:, None], "actions": ROWS[:, None] / 8, "rewards": ROWS + 1}
TIMED_OUT = [([0, 1, 2], False), ([3, 4], False), ([5, 6, 7, 8], False)]
TERMINATED = [([0, 1, 2, 2], True), ([3, 4, 4], True), ([5, 6, 7, 8, 8], True)]
REACHED = (ROWS + np.where(IS_LAST, 0.5, 1))[:, None]
WHOLE = [([0, 1, 2, 2.5], False), ([3, 4, 4.5], False), ([5, 6, 7, 8, 8.5], False)]


def read(source, warn=pytest.fail, **wishes):
    """Each episode's observations, and whether it terminates. Its actions must be those of its rows."""
    episodes = read_demos([source], SEEN, ARM, warn, **wishes)
    for episode in episodes:
        assert (8 * episode.actions).tolist() == episode.observations["vector"][:-1].tolist()
    return [(episode.observations["vector"][:, 0].tolist(), episode.terminated) for episode in episodes]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"timeouts": IS_LAST, "terminals": 0 * IS_LAST}, TIMED_OUT),
        ({"timeouts": ROWS == 2, "terminals": ROWS == 4}, [TIMED_OUT[0], TERMINATED[1], TIMED_OUT[2]]),
        *(({name: IS_LAST}, TERMINATED) for name in ("terminals", "terminal", "is_terminal", "dones")),
        ({"episode_ends": [3, 5, 9]}, TIMED_OUT),
        ({"episode_ends": IS_LAST}, TIMED_OUT),
        ({"episode_starts": [0, 3, 5]}, TIMED_OUT),
        ({"episode_starts": np.roll(IS_LAST, 1).astype(float)}, TIMED_OUT),
        ({"episode_lengths": [3, 2, 4]}, TIMED_OUT),
        ({"episode_id": list("aaabbaaaa")}, TIMED_OUT),
        ({"episode_ends": [5, 9], "timeouts": ROWS == 2}, TIMED_OUT),
        ({"episode_ends": [3, 5, 9], "success": [0, 1, 0]}, [TIMED_OUT[0], TERMINATED[1], TIMED_OUT[2]]),
        ({"episode_ends": [3, 5, 9], "observations": np.insert(ROWS, [3, 5, 9], [2.5, 4.5, 8.5])}, WHOLE),
        ({"timeouts": IS_LAST, "observations": np.append(ROWS, 8.5)}, [*TIMED_OUT[:2], WHOLE[2]]),
        ({"next_observations": REACHED, "timeouts": IS_LAST}, WHOLE),
        ({"next_observations": REACHED, "terminals": 0 * IS_LAST}, WHOLE),
        ({"dones": ROWS >= 2, "episode_index": 7}, [([0, 1, 2, 3], True)]),
    ],
)
def test_every_way_to_mark_the_episodes_is_read(columns, expected):
    assert read(FLAT | columns) == expected
    assert survey([IN_MEMORY], {}, [FLAT | columns], None).episodes == len(expected)


def test_the_marks_may_have_other_names():
    assert read(FLAT | {"cuts": [3, 5, 9]}, keys={"episode_ends": "cuts"}) == TIMED_OUT
    assert read(FLAT | {"over": IS_LAST}, keys={"terminated": "over"}) == TERMINATED


def test_shuffled_steps_keep_what_they_led_to_and_do_not_terminate():
    backwards = {name: rows[::-1] for name, rows in (FLAT | {"next_observations": ROWS + 1}).items()}
    assert read(backwards) == [([row, row + 1], False) for row in ROWS[::-1]]


def test_a_final_reward_is_paid_at_each_end_but_not_at_a_gap_within_an_episode():
    def rewards(**marks):
        columns = FLAT | {"next_observations": REACHED} | marks
        return [each.rewards.tolist() for each in read_demos([columns], SEEN, ARM, pays_at_the_end=True)]

    assert rewards() == [[0, 0, 1], [0, 1], [0, 0, 0, 1]]
    assert rewards(episode_ends=[5, 9]) == [[0, 0, 0], [0, 1], [0, 0, 0, 1]]


def test_an_episode_with_no_complete_step_is_counted():
    warnings = []
    assert read(FLAT | {"episode_ends": [3, 4, 5, 9], "rewards": -ROWS}, warnings.append) == TIMED_OUT[::2]
    assert "Left out 2 episodes of one step" in warnings[0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"episode_ends": [2, 4, 8]}, r"is \[2 4 8\], but must hold the row after each episode's last"),
        ({"episode_ends": [5, 3, 9]}, "in order"),
        ({"episode_starts": [3, 5]}, "each episode's first row"),
        ({"episode_starts": IS_LAST[:7]}, "episode_starts has 7 rows, but there are 9 actions"),
        ({"timeouts": IS_LAST, "rewards": ROWS[:7]}, "rewards has 7 rows, but there are 9 actions in 3 episodes"),
        ({"timeouts": IS_LAST, "actions": ROWS / 4}, "starts at row 5, actions holds 1.25 at step 0"),
        ({"timeouts": ROWS >= 0}, "no complete step"),
    ],
)
def test_marks_that_do_not_fit_are_refused(columns, message):
    with pytest.raises(reverie.InputError, match=message):
        read(FLAT | columns)


def test_d4rl_is_read_from_hdf5_and_from_npz():
    h5py = pytest.importorskip("h5py")
    columns = FLAT | {"timeouts": IS_LAST, "next_observations": REACHED, "metadata/algorithm": "SAC", "fps": 50}
    np.savez("set", **columns)
    with h5py.File("set.hdf5", "w") as file:
        file.update(columns | {"metadata/policy/weight": np.ones((4, 4))})
    for name in ("set.npz", "set.hdf5"):
        assert (read(name), read_rate(name, {})) == (WHOLE, 50)


def write_zarr(version):
    group = pytest.importorskip("zarr").open_group("set.zarr", mode="w", zarr_format=version)
    pictures = np.broadcast_to(np.uint8(ROWS + 20)[:, None, None, None], (9, 24, 24, 3))
    for name, rows in {"state": FLAT["observations"], "action": FLAT["actions"], "img": pictures}.items():
        group.create_array(f"data/{name}", data=rows, chunks=(4, *rows.shape[1:]))
    group.create_array("meta/episode_ends", data=np.array([3, 5, 9]))


@pytest.mark.parametrize("version", [2, 3])
def test_diffusion_policys_zarr_is_read_from_a_folder_and_from_a_zip_file(version):
    write_zarr(version)
    for name, state in (("set.zarr", "state"), (shutil.make_archive("set.zarr", "zip", "set.zarr"), "data/state")):
        assert read(name, keys={"observation": state}, needs_rewards=False) == TIMED_OUT
        episodes = read_demos(
            name, spaces.Dict(img=spaces.Box(0, 255, (24, 24, 3), np.uint8)), ARM, needs_rewards=False
        )
        assert episodes[2].observations["image0"].mean((1, 2, 3)).tolist() == [25, 26, 27, 28]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compressor": {"id": "pickle"}}, "state .*pickle"),
        ({"dtype": "|O", "filters": [{"id": "vlen-utf8"}], "compressor": {"id": "pickle"}}, "state holds pickled"),
        ({"dtype": "|O", "filters": [{"id": "pickle"}]}, "state cannot be opened"),
        ({"compressor": {"id": "imagecodecs_jpegxl"}}, "state cannot be opened.*jpegxl"),
    ],
)
def test_a_zarr_array_that_cannot_be_read_safely_matters_only_if_it_is_used(changes, message):
    write_zarr(2)
    described = Path("set.zarr/data/state/.zarray")
    described.write_text(json.dumps(json.loads(described.read_text()) | changes))
    described.with_name("0.0").write_bytes(pickle.dumps(FLAT["observations"][:4]))
    assert survey(["set.zarr"], {"observation": "img"}, (), None).episodes == 3
    with pytest.raises(reverie.InputError, match=message):
        read("set.zarr", keys={"observation": "state"}, needs_rewards=False)

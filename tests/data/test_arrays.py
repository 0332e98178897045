"""Episodes as plain arrays, and what every format shares: keys, endings, rewards, bounds and pixels."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import cli, read_demos, train
from toy_envs import Sampled

import reverie
from reverie.data.read import IN_MEMORY
from reverie.data.survey import survey

JOINTS = spaces.Box(-9, 9, (2,), np.float32)
ARM = spaces.Box(-1, 1, (1,), np.float32)
STATES = np.arange(8.0).reshape(4, 2)
EPISODE = {"observations": STATES, "actions": [[0.5], [-1], [1]], "rewards": [0, 0, 1]}


def read_one(changes, seen=JOINTS, warn=pytest.fail, **wishes):
    episode = {name: rows for name, rows in (EPISODE | changes).items() if rows is not None}
    return read_demos([episode], seen, ARM, warn, **wishes)[0]


def test_files_folders_and_memory_are_read_together_and_in_order():
    Path("folder").mkdir()
    for name, first in (("folder/take 10", 2), ("folder/take 9", 1), ("alone", 0)):
        np.savez(name, **EPISODE | {"observations": STATES + first / 2})
    Path("folder/._take 9.npz").write_bytes(b"\0\5")
    episodes = read_demos(["alone.npz", "folder", EPISODE | {"observations": list(STATES + 1.5)}], JOINTS, ARM)
    assert [episode.observations["vector"][0, 0] for episode in episodes] == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize(
    "columns",
    [
        {"observations": {"a": STATES[:, 0], "b": STATES[:, 1:]}},
        {"observations": [{"a": a, "b": [b]} for a, b in STATES]},
        {"obs/a": STATES[:, 0], "obs/b": STATES[:, 1]},
        {"observation.a": STATES[:, 0], "b": STATES[:, 1]},
    ],
)
def test_keys_are_found_however_they_are_nested(columns):
    seen = spaces.Dict(a=spaces.Box(0, 9, ()), b=spaces.Box(0, 9, (1,)))
    assert read_one({"observations": None} | columns, seen).observations["vector"].tolist() == STATES.tolist()


def test_an_observation_is_never_taken_from_the_actions():
    with pytest.raises(reverie.InputError, match=r"observation\.actions is missing"):
        read_one({}, spaces.Dict(actions=ARM))


def test_keys_are_mapped_and_joined_in_the_sources_that_have_them():
    other = {"obs": {"x": STATES[:, 1], "y": STATES[:, :1]}, "torque": EPISODE["actions"], "pay": [0, 0, 1]}
    keys = {"observation": "y, obs.x", "action": "torque", "reward": "pay"}
    usual, mapped = read_demos([EPISODE, other], JOINTS, ARM, keys=keys)
    assert np.array_equal(usual.observations["vector"], mapped.observations["vector"])
    assert (mapped.actions.tolist(), mapped.rewards.tolist()) == (EPISODE["actions"], [0, 0, 1])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"acton": "actions"}, "no such part. Did you mean 'action'"),
        ({"reward": "rewrds"}, "have no 'rewrds'. Did you mean 'rewards'"),
        ({"observation": "observations,rewards"}, "rewards has 3 rows, but observations has 4"),
    ],
)
def test_a_mapping_that_cannot_be_used_is_refused(keys, message):
    with pytest.raises(reverie.InputError, match=message):
        read_one({}, keys=keys)


@pytest.mark.parametrize(
    ("changes", "steps", "terminated"),
    [
        ({}, 3, True),
        ({"rewards": [1, 1, 1]}, 3, False),
        ({"rewards": [1, 1, 1], "observations": STATES[:3]}, 2, False),
        ({"rewards": [1, 1, 1], "observations": STATES[:3], "next_observations": STATES[1:]}, 3, False),
        ({"rewards": [-1, -1, -1], "terminated": True}, 3, True),
        ({"rewards": [-1, -1, -1], "success": [0, 0, 1]}, 3, True),
        ({"terminations": [0, 0, 0]}, 3, False),
        ({"done": [0, 0, 1], "truncated": [0, 0, 1]}, 3, False),
    ],
)
def test_where_an_episode_ends(changes, steps, terminated):
    episode = read_one(changes)
    assert (len(episode.actions), episode.terminated) == (steps, terminated)
    assert len(episode.observations["vector"]) == steps + 1


def test_rewards_that_are_all_zero_are_refused_like_missing_ones():
    unpaid = EPISODE | {"rewards": [0, 0, 0]}
    with pytest.raises(reverie.InputError, match=r"all zero.*--demo-rewards final"):
        read_demos([unpaid, unpaid], JOINTS, ARM)
    assert [each.rewards.sum() for each in read_demos([unpaid, EPISODE], JOINTS, ARM)] == [0, 1]
    assert read_one(unpaid, pays_at_the_end=True).rewards.tolist() == [0, 0, 1]
    assert read_one(unpaid, needs_rewards=False).rewards.tolist() == [0, 0, 0]


def test_rewards_are_needed_only_by_the_agents_that_learn_from_them():
    def arm():
        return Sampled(JOINTS, ARM)

    unpaid = {"observations": STATES[:3], "actions": EPISODE["actions"]}
    run = train(arm, "clone", demos=[unpaid], steps=0, bc_epochs=1)
    with pytest.raises(reverie.InputError, match="were in memory"):
        reverie.train(env=arm, config=run.path / "config.toml")
    with pytest.raises(reverie.InputError, match="--demo-rewards final"):
        train(arm, "run", "sac", demos=[unpaid])
    (episode,) = read_demos([unpaid], JOINTS, ARM, pays_at_the_end=True)
    assert (episode.rewards.tolist(), episode.terminated) == ([0, 0, 1], True)


def test_actions_just_past_their_bounds_are_clipped_and_counted():
    warnings = []
    assert read_one({"actions": [1.02, -1.1 + 1e-9, 1]}, warn=warnings.append).actions.tolist() == [[1], [-1], [1]]
    assert "Clipped 2 action values" in warnings[0]
    with pytest.raises(reverie.InputError, match=r"holds 1\.2 at step 1.*--clip-demo-actions"):
        read_one({"actions": [0, 1.2, 0]})
    clipped = read_one({"actions": [0.5, 1.2, -7]}, warn=warnings.append, clips_actions=True)
    assert (clipped.actions.tolist(), "Clipped 2 action values" in warnings[1]) == ([[0.5], [1], [-1]], True)


@pytest.mark.parametrize(
    ("stored", "box", "expected"),
    [
        (np.uint8(51), (0, 1, np.float32), 0.2),
        (np.float32(51), (-1, 1, np.float32), -0.6),
        (np.float64(0.2), (0, 255, np.uint8), 51),
        (np.float32(0.2), (0, 255, np.float32), 51),
        (np.float32(50.5), (0, 1, np.float32), None),
        (np.float32(-0.5), (0, 255, np.uint8), None),
        (np.uint16(4000), (0, 255, np.uint8), None),
    ],
)
def test_pixels_on_another_scale_are_converted_or_refused(stored, box, expected):
    warnings = []
    changes, seen = {"observations": np.full((4, 24, 24, 3), stored)}, spaces.Box(*box[:2], (24, 24, 3), box[2])
    if expected is None:
        with pytest.raises(reverie.InputError, match="runs from"):
            read_one(changes, seen)
    else:
        assert read_one(changes, seen, warnings.append).observations["image0"] == pytest.approx(expected)
        assert ["are scaled" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("shape", [(12, 16, 3), (3, 12, 16), (24, 32)])
@pytest.mark.parametrize("channel_axis", [1, 3])
def test_pictures_are_resized_to_the_environments(shape, channel_axis):
    pictures = np.zeros((4, 48, 64, 3), np.uint8)
    pictures[:, :24, :, 0] = 200  # red above, black below
    seen = spaces.Box(0, 255, shape, np.uint8)
    frame = read_one({"observations": np.moveaxis(pictures, 3, channel_axis)}, seen).observations["image0"][0]
    assert frame[:, 0, -1].tolist() == ([200, 0, 0] if len(shape) == 3 else [60])
    assert not frame[:, -1].any()


def test_a_grid_of_another_size_is_refused():
    with pytest.raises(reverie.InputError, match="has rows of shape"):
        read_one({"observations": np.ones((4, 9, 9, 3), np.uint8)}, spaces.Box(0, 255, (7, 7, 3), np.uint8))


def test_pickled_arrays_are_never_loaded():
    np.savez("extra", **EPISODE, info=np.array([{}]))
    assert len(read_demos("extra.npz", JOINTS, ARM)) == 1
    np.savez("needed", **EPISODE | {"observations": np.array([{}])})
    with pytest.raises(reverie.InputError, match="pickled Python objects"):
        read_demos("needed.npz", JOINTS, ARM)


@pytest.mark.parametrize("name", ["observation.effort", "terminals", "episode_ends"])
def test_a_pickled_column_that_matters_is_refused_and_not_passed_over(name):
    np.savez("set", **{"observation.state": STATES, "actions": EPISODE["actions"], name: np.zeros(3, object)})
    with pytest.raises(reverie.InputError, match=f"{name} holds pickled Python objects"):
        reverie.offline("ppo", "set.npz")


def test_numbers_in_an_object_array_are_read_and_only_text_is_left_out():
    cells = np.empty(4, object)
    cells[:] = list(STATES)
    episode = EPISODE | {"observations": {"cells": cells, "task": np.array(["lift"] * 4, object)}}
    found = survey([IN_MEMORY], {}, [episode], None).observation_space
    assert found == spaces.Dict(cells=spaces.Box(-np.inf, np.inf, (2,)))
    assert read_one(episode, found).observations["vector"].tolist() == STATES.tolist()
    cells[0] = [0.0]
    with pytest.raises(reverie.InputError, match=r"observations\.cells has rows of several shapes"):
        survey([IN_MEMORY], {}, [episode], None)


def test_an_action_in_parts_is_a_dict_or_is_joined_as_the_user_says():
    episode = {"observations": STATES, "action.arm": STATES[:3] / 8, "action.gripper": [[-1.0], [0], [1]]}
    policy = reverie.load(reverie.offline("ppo", [episode], bc_epochs=1, compiled=False, quiet=True))
    assert {key: part.shape for key, part in policy(STATES[0]).items()} == {"arm": (2,), "gripper": (1,)}
    for size in (2, 3):  # the arm alone would fit the first
        with pytest.raises(reverie.InputError, match=r"--demo-key action=action\.arm,action\.gripper"):
            read_demos([episode], JOINTS, spaces.Box(-1, 1, (size,)))
    wishes = {"keys": {"action": "gripper,arm"}, "needs_rewards": False}
    assert read_demos([episode], JOINTS, spaces.Box(-1, 1, (3,)), **wishes)[0].actions[0].tolist() == [-1, 0, 0.125]


def test_a_key_may_take_some_of_a_columns_numbers():
    changes = {"observations": None, "state": STATES[:3], "next_state": STATES[1:], "rewards": [1, 1, 1]}
    episode = read_one(changes, keys={"observation": "state[1:],state[:1]"})
    assert episode.observations["vector"].tolist() == STATES[:, ::-1].tolist()


def test_the_flags_repeat_and_the_stored_config_trains_again(capsys):
    for name in "ab":
        np.savez(name, angle=STATES[:, :1], rest=STATES / 9, actions=EPISODE["actions"])
    words = ("--demos", "a.npz", "--demos", "b.npz", "--demo-key", "observation=angle,rest", "--bc-epochs", 1)
    status, printed, _ = cli(capsys, "train", "ppo", "Pendulum-v1", *words, "--steps", 0, "--out", "run")
    assert (status, "Read 2 demonstrations, 6 steps" in printed) == (0, True)
    assert len(tomllib.loads(Path("run/config.toml").read_text())["demos"]) == 2
    assert cli(capsys, "train", "--config", "run/config.toml", "--out", "again")[0] == 0
    assert Path("run/policy.safetensors").read_bytes() == Path("again/policy.safetensors").read_bytes()

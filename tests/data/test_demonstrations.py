"""Recording, reading and refusing demonstrations, and learning from them."""

import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_run, cli, drop_checkpoints_after, read_demos, table, toy, train
from toy_envs import Match, Reach, Sampled, Toy, reach_expert

import reverie
from reverie.data.metadata import read_rate

h5py = pytest.importorskip("h5py")
minari = pytest.importorskip("minari")

SEEN = spaces.Dict(camera=spaces.Box(0, 255, (32, 40, 3), np.uint8), joints=spaces.Box(-5, 5, (2,), np.float32))
ARM = spaces.Box(np.float32([0, -2]), np.float32([4, 2]))
FRAMES = np.broadcast_to(np.arange(0, 200, 50, dtype=np.uint8)[:, None, None, None], (4, 32, 40, 3)) + np.uint8(
    [0, 5, 9]
)
JOINTS = np.arange(8.0).reshape(4, 2) / 2
ACTIONS = np.array([[0.0, -2], [4, 2], [3, 1]])


def arm():
    return Sampled(SEEN["joints"], ARM)


def read(path, seen=SEEN, warn=pytest.fail):
    return read_demos(path, seen, ARM, warn)


def write_minari(monkeypatch, **options):
    """By Minari's own writer."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("sets").absolute()))
    observations = {"camera": FRAMES, "joints": JOINTS.astype(np.float32)}
    ends = {"terminations": [False, False, True], "truncations": [False] * 3}
    episode = minari.data_collector.EpisodeBuffer(
        observations=observations, actions=ACTIONS.astype(np.float32), rewards=[0.0, 0, 1], infos={}, **ends
    )
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers("arm-v0", [episode] * 2, observation_space=SEEN, action_space=ARM, **options)
    return Path("sets/arm-v0")


def write_robomimic(**changes):
    fields = {"actions": ACTIONS, "rewards": [0, 0, 1], "dones": [0, 0, 1], "states": np.zeros((3, 9))}
    for root, rows in (("obs", slice(3)), ("next_obs", slice(1, 4))):
        fields |= {f"{root}/camera": FRAMES[rows], f"{root}/joints": JOINTS[rows], f"{root}/extra": np.ones((3, 7))}
    with h5py.File("demos.hdf5", "w") as file:
        for label, episode in (("demo_10", fields | changes), ("demo_2", fields)):
            for name, rows in episode.items():
                if rows is not None:
                    file[f"data/{label}/{name}"] = rows
    return "demos.hdf5"


def assert_is_the_episode(episode, pixel_error=0):
    assert np.abs(episode.observations["image0"].astype(int) - FRAMES.transpose(0, 3, 1, 2)).max() <= pixel_error
    assert episode.observations["vector"].tolist() == JOINTS.tolist()
    assert episode.actions.tolist() == [[-1, -1], [1, 1], [0.5, 0.5]]
    assert (episode.rewards.tolist(), episode.terminated) == ([0, 0, 1], True)


@pytest.mark.parametrize(
    ("options", "pixel_error"), [({"jpeg_encoding": False}, 0), ({}, 3), ({"data_format": "arrow"}, 3)]
)
def test_minaris_datasets_are_read(options, pixel_error, monkeypatch):
    folder = write_minari(monkeypatch, **options)
    for name in (folder, folder / "data", folder / "data/metadata.json", "arm-v0"):
        assert_is_the_episode(read(name)[1], pixel_error)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"obs/camera": FRAMES[:3].transpose(0, 3, 1, 2), "next_obs/camera": FRAMES[1:].astype(np.float64)},
        {"rewards": [[0.0], [0], [1]], "dones": [False, False, True]},
    ],
    ids=["plain", "other channel order and floats", "columns"],
)
def test_robomimic_files_are_read(changes):
    for episode in read(write_robomimic(**changes)):
        assert_is_the_episode(episode)


@pytest.mark.parametrize(
    ("changes", "steps", "terminated"),
    [
        ({"rewards": [0, 1, 1], "dones": [0, 1, 1]}, 2, True),
        ({"rewards": [0, 0, 0]}, 3, False),
        ({f"next_obs/{key}": None for key in ("camera", "joints", "extra")}, 3, True),
        ({f"next_obs/{key}": None for key in ("camera", "joints", "extra")} | {"dones": None}, 3, True),
        (
            {f"next_obs/{key}": None for key in ("camera", "joints", "extra")} | {"dones": None, "rewards": [1, 1, 1]},
            2,
            False,
        ),
    ],
)
def test_where_a_robomimic_episode_ends(changes, steps, terminated):
    episode = read(write_robomimic(**changes))[1]  # demo_10 comes after demo_2
    assert (len(episode.actions), len(episode.observations["vector"]), episode.terminated) == (
        steps,
        steps + 1,
        terminated,
    )


def test_steps_after_the_end_of_a_robomimic_episode_are_not_dropped_in_silence():
    warnings = []
    assert len(read(write_robomimic(dones=[1, 0, 0]), warn=warnings.append)[1].actions) == 1
    assert "Left out 2 steps" in warnings[0]


def test_a_robomimic_file_gives_its_rate():
    assert read_rate(write_robomimic(), {}) is None
    with h5py.File("demos.hdf5", "r+") as file:
        file["data"].attrs["env_args"] = '{"env_kwargs": {"control_freq": 20}}'
    assert read_rate("demos.hdf5", {}) == 20


def test_an_unnamed_observation_is_the_one_key_that_fits():
    assert read(write_robomimic(), SEEN["joints"])[0].observations["vector"].tolist() == JOINTS.tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs/joints": None}, "observation.joints is missing from actions, dones"),
        (
            {"obs/joints": np.zeros((3, 3))},
            "obs.joints has rows of shape (3,), but the environment's have shape (2,)",
        ),
        ({"obs/camera": np.zeros((3, 40, 32, 3), np.uint8)}, "obs.camera has rows of shape (40, 32, 3)"),
        ({"obs/camera": FRAMES[:3] / 64 - 1}, "obs.camera runs from -1 to"),
        ({"obs/joints": [[0, 0], [np.nan, 0], [0, 0]]}, "obs.joints holds NaN or infinity at step 1"),
        ({"actions": ACTIONS[:2]}, "rewards has 3 rows, but there are 2 actions"),
        ({"actions": ACTIONS * [1, 1.5]}, "actions holds -3 at step 0, outside its space"),
        ({"rewards": None}, "rewards is missing"),
        ({"rewards": [b"a", b"b", b"c"]}, "rewards holds object, not numbers"),
    ],
)
def test_a_misfit_is_refused_before_training_by_episode_and_field(changes, message):
    with pytest.raises(reverie.InputError) as caught:
        train(lambda: Sampled(SEEN, ARM), "run", "cqn", demos=write_robomimic(**changes))
    assert f"demo_10: {message}" in str(caught.value)
    assert not Path("run").exists()


def test_observations_beyond_their_bounds_are_only_warned_of():
    warnings = []
    read(write_robomimic(**{"obs/joints": JOINTS[:3] * 10}), warn=warnings.append)
    assert len(warnings) == 1
    assert "observations['joints']" in warnings[0]


def test_a_cut_off_or_foreign_file_is_refused(monkeypatch):
    data = write_minari(monkeypatch) / "data/main_data.hdf5"
    Path("pickled.pkl").write_bytes(b"\x80\x04N.")
    for path in (data, Path(write_robomimic())):
        os.truncate(path, path.stat().st_size // 2)
    for path in (data, "demos.hdf5", "pickled.pkl"):
        with pytest.raises(reverie.InputError, match="cut off or damaged"):
            read(path)
    with pytest.raises(reverie.InputError, match="holds no episodes"):
        read("sets")


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        ("ppo", {"bc_epochs": 0}, "no use for demos"),
        ("cqn", {"demos": None, "demo_rewards": "final"}, "demo_rewards needs demonstrations"),
        ("cqn", {"demos": None, "pretrain_updates": 5, "learning_starts": 0}, "pretrain_updates needs demonstrations"),
        ("cqn", {"pretrain_updates": 5, "learning_starts": 5}, "exclude each other"),
        ("cqn", {"demos": "nowhere"}, "no demonstrations at nowhere"),
        ("cqn", {"demo_buffer_size": 8, "n_steps": 1}, "demo_buffer_size must be at least 9"),
    ],
)
def test_demonstrations_that_cannot_be_used_are_refused(agent, settings, message):
    with pytest.raises(reverie.InputError, match=message):
        train(lambda: Sampled(SEEN, ARM), "run", agent, **({"demos": write_robomimic()} | settings))


def test_a_recording_is_a_lossless_minari_dataset(capsys):
    status, printed, _ = cli(
        capsys, "record", toy("reach_expert"), "--env", toy("Reach"), "--episodes", 3, "--out", "a b"
    )
    assert (status, "3 successes" in printed) == (0, True)
    dataset, env = minari.MinariDataset("a b/data"), Reach()
    for episode, about in zip(dataset.iterate_episodes(), dataset.storage.get_episode_metadata(range(3)), strict=True):
        hands = [env.reset(seed=about["seed"])[0]["hand"], *(env.step(action)[0]["hand"] for action in episode.actions)]
        assert np.array_equal(episode.observations["hand"], hands)
        assert episode.terminations[-1]
    assert cli(capsys, "record", toy("reach_expert"), "--env", toy("Reach"), "--out", "a b")[0] == 2


def test_appending_gives_the_episodes_of_one_longer_recording(capsys):
    words = ("record", toy("reach_expert"), "--env", toy("Reach"), "--append", "--out")
    for out, episodes in (("whole", 3), ("parts", 2), ("parts", 1)):
        assert cli(capsys, *words, out, "--episodes", episodes)[0] == 0
    whole, parts = (
        [each.actions.tolist() for each in minari.MinariDataset(f"{out}/data")] for out in ("whole", "parts")
    )
    assert whole == parts
    with pytest.raises(reverie.InputError, match="holds episodes with the spaces"):
        reverie.record(lambda _: 1, env=Match, out="parts", append=True)
    with pytest.raises(reverie.InputError, match="no whole recording"):
        reverie.record(lambda _: 1, env=Match, out=".", append=True)


def test_a_learner_records_the_actions_that_were_executed():
    learner = reverie.online("sac", SEEN, ARM, compiled=False)
    learner.record("demos")
    seen = [{"camera": frame, "joints": joints} for frame, joints in zip(FRAMES, JOINTS, strict=True)]
    for steps in (3, 2):
        for t in range(steps):
            learner.act(seen[t])
            learner.observe(float(t == 2), seen[t + 1], terminated=t == 2, action=ACTIONS[t])
        learner.reset()
    whole, abandoned = read("demos")
    assert_is_the_episode(whole)
    assert (len(abandoned.actions), abandoned.terminated) == (2, False)
    with pytest.raises(reverie.InputError, match="already exists"):
        learner.record("demos")


def test_minigrids_codes_go_through_its_adapter():
    pytest.importorskip("minigrid")
    name = "MiniGrid-Empty-5x5-v0"
    plays = []
    for env in (gym.make(name), reverie.make_env(name)):
        seen = [env.reset(seed=0)[0], *(env.step(action)[0] for action in (2, 1, 2))]
        plays.append([{"observations": seen, "actions": [2, 1, 2]}])
    assert plays[0][0]["observations"][0]["image"].shape != plays[1][0]["observations"][0]["image"].shape
    settings = {"steps": 0, "bc_epochs": 2, "compiled": False, "eval_every": 0, "quiet": True}
    raw, adapted = (reverie.train("ppo", name, demos=play, **settings).path / "policy.safetensors" for play in plays)
    assert raw.read_bytes() == adapted.read_bytes()


def test_recorded_images_are_not_compressed():
    reverie.record(lambda _: ACTIONS[2], env=lambda: Sampled(SEEN, ARM), episodes=1, out="demos")
    dataset = minari.MinariDataset("demos/data")
    first, _ = Sampled(SEEN, ARM).reset(seed=next(iter(dataset.storage.get_episode_metadata([0])))["seed"])
    assert np.array_equal(dataset[0].observations["camera"][0], first["camera"])


def test_a_run_is_recorded_and_failures_can_be_left_out():
    run = train(Match, "run", steps=32)
    for only, expected in ((False, {0, 1}), (True, {1})):
        dataset = minari.MinariDataset(
            reverie.record(lambda _: 1, env=Match, episodes=12, successes_only=only, out=f"only{only}") / "data"
        )
        assert ({episode.rewards[0] for episode in dataset}, len(dataset)) == (expected, 12)
    policy = reverie.load(run)
    assert all(
        policy(episode.observations[0]) == episode.actions[0]
        for episode in minari.MinariDataset(reverie.record(run, out="own") / "data")
    )


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda _: 7, {}, "step 0.*but 7 does not"),
        (lambda _: [0, 1], {}, r"but \[0, 1\] does not"),
        (lambda _: 1 / 0, {}, "the policy raised ZeroDivisionError"),
        (lambda _: 0, {"successes_only": True}, "Only 0 of 20 episodes succeeded"),
        ("expert", {}, "has no scripted expert"),
        (toy("reach_exprt"), {}, "Did you mean 'reach_expert'"),
    ],
)
def test_a_recording_that_fails_says_why(policy, options, message):
    with pytest.raises(reverie.ReverieError, match=message):
        reverie.record(policy, env=Toy, episodes=1, out="demos", **options)
    assert not Path("demos").exists()


@pytest.mark.slow
def test_cqn_solves_a_sparse_task_only_with_demonstrations():
    reverie.record(reach_expert, env=Reach, episodes=60, out="demos")
    small = {"steps": 600, "hidden_sizes": (64,), "feature_size": 32, "batch_size": 32}
    small |= {"learning_rate": 3e-3, "preset": "demos", "eval_every": 0, "quiet": True}
    taught = reverie.train(
        "cqn", Reach, demos="demos", demo_batch_size=32, pretrain_updates=500, checkpoint_every=1000, **small
    )
    alone = reverie.train("cqn", Reach, **small)
    assert float(table(taught)[0]["episode_return"]) >= 0.7  # from its first episodes
    assert reverie.evaluate(taught, episodes=20).mean_return >= 0.8
    assert reverie.evaluate(alone, episodes=20).mean_return <= 0.2
    assert 0.5 < float(table(taught)[-1]["demo_share"]) < 1


def test_rainbow_replays_demonstrations_and_sizes_its_support_by_them():
    class Treasure(Match):
        """Only the scripted episodes ever find the reward."""

        def outcome(self, action):
            return 40.0 * (self.scale and action == 1), True, False

    reverie.record(lambda _: 1, env=lambda: Treasure(1), episodes=40, out="demos")
    run = train(lambda: Treasure(0), "run", "rainbow", demos="demos", steps=100, buffer_size=1000)
    assert float(table(run)[-1]["v_max"]) == 44


@pytest.mark.slow
def test_cqn_resumes_exactly_from_the_middle_of_its_pretraining():
    settings = {"demos": write_robomimic(), "steps": 20, "learning_starts": 0, "pretrain_updates": 120}
    whole = train(arm, "whole", "cqn", **settings)
    assert not train(arm, "broken", "cqn", time_limit=1e-3, **settings).finished
    assert_same_run(whole, reverie.resume("broken", env=arm, time_limit=None, quiet=True))


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["cqn", "rainbow"])
def test_a_run_resumes_exactly_without_its_demonstration_file(agent):
    action = np.float32([1]) if agent == "cqn" else 1
    reverie.record(lambda _: action, env=Match, env_args={"continuous": agent == "cqn"}, episodes=5, out="demos")
    run = train(Match, "whole", agent, demos="demos", checkpoint_every=150)
    shutil.rmtree("demos")
    shutil.copytree(run, "broken")
    drop_checkpoints_after("broken", 150)
    assert_same_run(run, reverie.resume("broken", quiet=True))

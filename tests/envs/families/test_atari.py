"""The two quick ways to play Atari, against Gymnasium's own wrappers."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_run, drop_checkpoints_after, table, train

import reverie
from reverie.envs.pool import EnvPool
from reverie.envs.source import find_env

pytest.importorskip("ale_py")
pytest.importorskip("cv2")
PLAIN = {"repeat_action_probability": 0.0, "max_num_frames_per_episode": 700}


def assert_same_games(game, args, seeds, *, noop_max=30, **ours):
    name = f"ALE/{game}-v5"
    found = find_env(name, args | ours | {"noop_max": noop_max}).make()
    is_grey = args.get("obs_type") != "rgb"
    expected = gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1, **args), noop_max, grayscale_obs=is_grey)
    generator = np.random.default_rng(0)
    for seed in seeds:
        np.testing.assert_array_equal(found.reset(seed=seed)[0], expected.reset(seed=seed)[0])
        while True:
            action = int(generator.integers(expected.action_space.n))
            (frame, *outcome, info), (wanted, *due, wanted_info) = found.step(action), expected.step(action)
            assert (outcome, info["lives"]) == (due, wanted_info["lives"])
            assert "native" in ours or info.items() > wanted_info.items()
            if any(due[1:]):
                break
            np.testing.assert_array_equal(frame, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "args"),
    [
        ("Breakout", PLAIN),
        ("Qbert", PLAIN | {"full_action_space": True, "obs_type": "rgb"}),
        ("Pong", PLAIN | {"mode": 1, "difficulty": 2}),
        ("Breakout", PLAIN | {"repeat_action_probability": 0.25}),
    ],
)
def test_the_bare_emulator_plays_the_same_games(game, args):
    assert_same_games(game, args, [5, 6, 5])


@pytest.mark.slow
@pytest.mark.parametrize("args", [PLAIN, PLAIN | {"obs_type": "rgb", "full_action_space": True}])
def test_the_native_environment_plays_the_same_games(args):
    assert_same_games("Breakout", args, [5, 6], noop_max=0, native=True)


@pytest.mark.slow
def test_native_environments_step_side_by_side_as_they_do_in_turn():
    pools = [EnvPool(find_env("ALE/Breakout-v5", {"native": True}), 2, life_loss_ends=True) for _ in range(2)]
    assert len(pools[0]._native) == 2
    for pool, index in [(pool, index) for pool in pools for index in range(2)]:
        pool.reset(index)
    endings = 0
    for actions in np.random.default_rng(0).integers(4, size=(300, 2, 1)).astype(np.float32):
        together, in_turn = pools[0].step(actions), pools[1].step(actions, only=[0, 1])
        np.testing.assert_equal(together.next_observation, in_turn.next_observation)
        endings += together.terminated.sum()
        for pool in pools:
            pool.reset_finished()
    assert endings >= 10  # each has lost its five lives


@pytest.mark.slow
@pytest.mark.parametrize(("native", "steps"), [(False, 400), (True, 150)])  # the first goes into a second game
def test_only_a_native_environment_gives_up_exact_resume(native, steps, capsys):
    settings = {"steps": steps, "num_envs": 1, "n_epochs": 1, "n_steps": 128, "checkpoint_every": steps - 50}
    settings["env_args"] = {"native": native, "screen_size": 36}
    whole = train("ALE/Breakout-v5", "whole", **settings)
    broken = train("ALE/Breakout-v5", "broken", **settings) if native else shutil.copytree(whole, "broken")
    assert_same_run(whole, broken)
    drop_checkpoints_after(broken, steps - 50)
    assert reverie.resume(broken).finished
    assert ("could not be restored" in capsys.readouterr().err) == native
    if not native:
        assert_same_run(whole, broken)
        assert int(table(whole)[-1]["episodes"]) >= 1


@pytest.mark.parametrize("args", [{"mode": 0}, {"obs_type": "ram"}])
def test_what_the_native_environment_lacks_is_refused(args):
    with pytest.raises(reverie.InputError, match="native environment"):
        train("ALE/Breakout-v5", "run", env_args={"native": True, **args})


def test_a_game_without_a_no_op_starts_without_any():
    pytest.importorskip("ale_py")
    with find_env("ALE/Backgammon-v5").make() as env:
        assert env.observation_space.contains(env.reset(seed=0)[0])

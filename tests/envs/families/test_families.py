"""Real simulators: each gets its preset and its wrappers, and resumes exactly in mid-episode."""

import ctypes.util
import os
import shutil
import sys
import tomllib

import numpy as np
import pytest
from forks import forked
from helpers import assert_same_run, drop_checkpoints_after, train

import reverie
from reverie.envs.pool import EnvPool
from reverie.envs.source import find_env


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env", "preset", "module"),
    [
        ("ppo", "Pendulum-v1", "classic-continuous", "gymnasium"),
        ("ppo", "Blackjack-v1", "one-hot", "gymnasium"),
        ("ppo", "LunarLander-v3", "box2d", "Box2D"),
        ("ppo", "Ant-v5", "mujoco", "mujoco"),
        ("ppo", "ALE/Breakout-v5", "atari", "ale_py"),
        ("ppo", "MinAtar/Breakout-v1", "grid", "minatar"),
        ("ppo", "MiniGrid-DoorKey-5x5-v0", "grid", "minigrid"),
        ("rainbow", "ALE/Breakout-v5", "atari", "ale_py"),
        ("rainbow", "MinAtar/Breakout-v1", "grid", "minatar"),
        ("rainbow", "MiniGrid-DoorKey-5x5-v0", "minigrid", "minigrid"),
        ("cqn", "dm_control/walker-walk-v0", "vector", "dm_control"),
        ("cqn", "metaworld/button-press-v3", "demos", "metaworld"),
    ],
)
def test_a_family_trains_and_resumes_exactly(agent, env, preset, module, capsys):
    pytest.importorskip(module)
    sticky = {"repeat_action_probability": 0.25} if module == "ale_py" else {}
    run = train(env, "whole", agent, steps=240, checkpoint_every=150, env_args=sticky)
    assert tomllib.loads((run.path / "config.toml").read_text())["preset"] == preset
    shutil.copytree(run, "broken")
    drop_checkpoints_after("broken", 150)
    assert_same_run(run, reverie.resume("broken", quiet=True))
    assert "could not be restored" not in capsys.readouterr().err
    raw = reverie.make_env(run)
    assert raw.action_space.contains(reverie.load(run)(raw.reset(seed=0)[0]))


def test_a_lost_life_terminates_in_training_while_the_game_and_its_score_go_on():
    pytest.importorskip("ale_py")
    with EnvPool(find_env("ALE/Breakout-v5"), 1, life_loss_ends=True) as pool:
        pool.reset(0)
        assert pool.observations["image0"].shape == (1, 1, 84, 84)
        fire, terminations = np.ones((1, 1), np.float32), 0
        while not pool.finished:
            terminations += pool.step(fire).terminated[0]
    assert terminations == 5


@pytest.fixture
def opengl():
    if not (ctypes.util.find_library("OSMesa") or ctypes.util.find_library("EGL")):
        pytest.skip("needs OSMesa or EGL")


@pytest.mark.slow
def test_two_cameras_record_train_and_resume_exactly(opengl):
    pytest.importorskip("metaworld")
    env, args = "metaworld/button-press-v3", {"cameras": "topview,gripperPOV", "image_size": 24}
    reverie.record("expert", env=env, env_args=args, episodes=1, max_episode_steps=8, out="demos")
    start = {"learning_starts": 0, "pretrain_updates": 2, "demo_rewards": "final"}
    run = train(env, "whole", "cqn", steps=16, checkpoint_every=8, env_args=args, demos="demos", **start)
    shutil.copytree(run, "broken")
    drop_checkpoints_after("broken", 8)
    assert_same_run(run, reverie.resume("broken", quiet=True))
    raw = reverie.make_env(run)
    first, again, other = (raw.reset(seed=seed)[0] for seed in (0, 0, 1))
    assert {key: value.shape for key, value in first.items()} == {
        "topview": (24, 24, 3),
        "gripperPOV": (24, 24, 3),
        "proprioception": (4,),
    }
    assert np.array_equal(first["topview"], again["topview"])
    assert not np.array_equal(first["topview"], other["topview"])


def test_deepmind_control_repeats_actions_and_shows_its_camera(opengl):
    pytest.importorskip("dm_control")
    env = find_env("dm_control/cartpole-balance-v0", {"cameras": 0, "image_size": 32, "action_repeat": 4}).make()
    assert env.reset(seed=0)[0]["fixed"].std() > 10
    assert env.step(np.zeros(1))[1] == pytest.approx(4, abs=0.2)  # the pole starts upright, which pays 1 a frame
    with pytest.raises(reverie.InputError, match="Did you mean 'fixed'"):
        find_env("dm_control/cartpole-balance-v0", {"cameras": "fixd"}).make()


def test_with_shadows_a_camera_shows_what_deepmind_control_renders(opengl):
    pytest.importorskip("dm_control")
    pictures = []
    for arguments in ({"cameras": 2, "shadows": True}, {"cameras": 2}, {}):
        with find_env("dm_control/quadruped-walk-v0", arguments).make() as env:
            seen = env.reset(seed=0)[0]
            pictures.append(next(iter(seen.values())) if arguments else env.unwrapped.physics.render(84, 84, 2))
    shadowed, plain, theirs = pictures
    np.testing.assert_array_equal(shadowed, theirs)
    assert not np.array_equal(plain, theirs)


def test_a_camera_follows_a_task_that_builds_a_new_model_for_each_episode(opengl):
    pytest.importorskip("dm_control")
    with find_env("dm_control/reach_site_features-v0", {"cameras": 0, "image_size": 32}).make() as env:
        first, other, again = (next(iter(env.reset(seed=seed)[0].values())) for seed in (0, 1, 0))
        env.step(env.action_space.sample())
    assert (np.array_equal(first, again), np.array_equal(first, other)) == (True, False)


@pytest.mark.slow
def test_without_opengl_the_message_says_what_to_install():
    pytest.importorskip("metaworld")
    result = forked("check", "metaworld/reach-v3", "--env-arg", "cameras=corner", env=os.environ | {"MUJOCO_GL": "off"})
    assert (result.returncode, "apt-get install libosmesa6" in result.stderr) == (2, True)


def test_a_missing_family_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(reverie.InputError, match=r"reverie\[atari\]"):
        train("ALE/Pong-v5", "run")

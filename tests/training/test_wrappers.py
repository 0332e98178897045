"""Environment objects, wrappers, a separate environment for evaluation, and logged info."""

import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import cli, table
from real_habits import Bonus, Doubled, Script
from toy_envs import Constant

import reverie
from reverie.envs import source
from reverie.storage.plan import plan_new_run

QUICK = {"steps": 64, "n_steps": 16, "n_epochs": 1, "compiled": False, "quiet": True}
FLAGS = ("--steps", 64, "--num-envs", 2, "--n-steps", 16, "--n-epochs", 1, "--no-compiled", "--out", "run")


def stored(run):
    return tomllib.loads((Path(run) / "config.toml").read_text())


def returns(run):
    return float(table(run)[-1]["episode_return"]), float(table(run, "evaluations.csv")[-1]["mean_return"])


def test_an_object_is_itself_trained_on_and_is_left_open():
    class Counting(gym.Wrapper):
        steps, is_closed = 0, False

        def step(self, action):
            self.steps += 1
            return super().step(action)

        def close(self):
            self.is_closed = True

    env = Counting(gym.make("CartPole-v1"))
    run = reverie.train("ppo", env, steps=100, compiled=False, quiet=True)
    assert (env.steps, env.is_closed) == (100, False)
    assert [stored(run)[key] for key in ("preset", "num_envs", "n_steps", "eval_every")] == ["classic", 1, 64, 0]
    assert len(reverie.evaluate(run, episodes=2).returns) == 2
    source._unnamed.clear()  # as in another process
    with pytest.raises(reverie.InputError, match="Give it again"):
        reverie.resume(run, steps=120)
    assert reverie.resume(run, steps=120, env=gym.make("CartPole-v1"), quiet=True).steps == 120


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_envs": 4}, "give a function"),
        ({"workers": 1}, "Leave out workers"),
        ({"env_args": {"length": 3}}, "already made"),
        ({"eval_every": 32}, "Give another as eval_env"),
        ({"wrappers": ["Bonus"]}, "file.py:Name"),
        ({"wrappers": [gym.wrappers.TimeLimit]}, "TimeLimit failed.*write a function"),
        ({"wrappers": [lambda env: None]}, "returned a NoneType"),
        ({"eval_env": "CartPole-v1"}, "same spaces"),
        ({"eval_env": "CartPol-v1"}, "Did you mean"),
        (
            {"eval_env": Constant, "train_wrappers": [lambda env: gym.wrappers.FrameStackObservation(env, 2)]},
            "same spaces",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(settings, message):
    with pytest.raises(reverie.InputError, match=message):
        reverie.train("ppo", Constant(), out="run", **QUICK | settings)
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_training_wrappers_stay_out_of_every_evaluation(workers, capsys):
    wrappers = ("--train-wrapper", "real_habits:Bonus", "--wrapper", "real_habits:Doubled", "--workers", workers)
    assert cli(capsys, "train", "ppo", "toy_envs:Constant", *FLAGS, *wrappers)[0] == 0
    assert returns("run") == (5 * 102, 5 * 2)
    assert reverie.evaluate("run", episodes=1).returns == [10]
    assert reverie.evaluate("run", episodes=1, wrappers=[]).returns == [5]
    assert type(reverie.make_env("run")) is Doubled
    assert returns(reverie.resume("run", steps=128, quiet=True)) == (5 * 102, 5 * 2)


def test_wrappers_without_a_name_are_given_again():
    wrappers = [lambda env: Doubled(env), Bonus]
    run = reverie.train("ppo", Constant, wrappers=wrappers, num_envs=2, **QUICK)
    source._unnamed.clear()
    with pytest.raises(reverie.InputError, match="wrappers again"):
        reverie.resume(run, steps=128)
    assert returns(reverie.resume(run, steps=128, wrappers=wrappers, quiet=True)) == (510, 510)


def test_evaluation_has_an_environment_or_arguments_of_its_own(capsys):
    words = ("--env-arg", "length=4", "--env-arg", "reward=3", "--eval-env-arg", "length=7")
    assert cli(capsys, "train", "ppo", "toy_envs:Constant", *FLAGS, *words)[0] == 0
    assert (*returns("run"), reverie.evaluate("run").mean_return) == (12, 21, 21)
    other = Constant(length=9)
    run = reverie.train("ppo", Constant(), eval_env=other, wrappers=[Doubled], **QUICK)
    assert (*returns(run), reverie.evaluate(run).mean_return) == (10, 18, 18)
    run = reverie.train("ppo", Constant, eval_env=lambda length: Constant(length), eval_env_args={"length": 7}, **QUICK)
    assert [reverie.evaluate(run, env=env).mean_return for env in (None, Constant)] == [7, 5]


def test_a_wrapped_environment_keeps_its_familys_adapter_and_preset():
    pytest.importorskip("minigrid")
    name = "MiniGrid-Empty-5x5-v0"

    def planned(env, **settings):
        plan, made, _ = plan_new_run("rainbow", env, None, settings)
        return plan.preset, made.make().observation_space["image"].shape[-1]

    assert planned(name, wrappers=[gym.Wrapper]) == ("minigrid", 20)
    assert planned(lambda: gym.Wrapper(reverie.make_env(name))) == ("minigrid", 20)
    assert planned(lambda: gym.make(name)) == ("grid", 3)


def test_a_users_wrapper_that_changes_the_observations_gets_a_general_preset():
    def preset(wrap):
        return plan_new_run("ppo", lambda: wrap(gym.make("Pendulum-v1")), None, {})[0].preset

    assert preset(gym.Wrapper) == "classic-continuous"
    assert preset(lambda env: gym.wrappers.RescaleObservation(env, np.float32(0), np.float32(900))) == "vector"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_logged_info_is_the_mean_over_the_steps_that_report_it(workers, capsys):
    keys = ["costs.time", "success", "cost"]
    run = reverie.train("ppo", Script, log_info=keys, num_envs=1, workers=workers, log_every=5, **QUICK)
    # The first episodes last 2 and 3 steps, and only the first terminates.
    assert [table(run)[0][f"info_{key}"] for key in keys] == [str((1 + 2 + 1 + 2 + 3) / 5), "0.2", ""]
    assert capsys.readouterr().err.count("under 'cost'") == 1


def test_check_lists_keys_and_methods_and_tries_the_evaluations_environment(capsys):
    status, printed, _ = cli(capsys, "check", "real_habits:Script", "--steps", 20, "--log-info", "costs.tme")
    assert (status, "has: costs.time, success" in printed, "Did you mean 'costs.time'" in printed) == (0, True, True)
    assert "raise_level" in cli(capsys, "check", "real_habits:Levels", "--steps", 20)[1]
    status, _, errors = cli(capsys, "check", "real_habits:Script", "--steps", 20, "--eval-env", "CartPole-v1")
    assert (status, "same spaces" in errors) == (1, True)

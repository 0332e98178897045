"""Wrappers with running statistics are refused wherever an environment is opened."""

from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics
from helpers import cli, table, train
from toy_envs import Constant, Toy

import reverie
from reverie.envs.statistics import statistics_keepers


def frozen(wrapper):
    wrapper.update_running_mean = False
    return wrapper


@pytest.mark.parametrize(
    ("name", "flag"), [("NormalizeObservation", "--normalize-observations"), ("NormalizeReward", "--normalize-rewards")]
)
@pytest.mark.parametrize(
    "words",
    [
        "train ppo CartPole-v1 --out run --wrapper",
        "train sac Pendulum-v1 --out run --workers 1 --train-wrapper",
        "check CartPole-v1 --wrapper",
        "record builtins:len --env CartPole-v1 --out run --wrapper",
    ],
)
def test_a_command_names_the_wrapper_and_the_flag_to_use(words, name, flag, capsys):
    status, _, error = cli(capsys, *words.split(), f"gymnasium.wrappers:{name}")
    assert (status, f"{name} keeps running statistics" in error, flag in error) == (2, True, True)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "make",
    [
        lambda: RecordEpisodeStatistics(NormalizeReward(Toy())),
        lambda: gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Toy] * 2)),
        lambda: gym.wrappers.vector.NormalizeReward(SyncVectorEnv([Toy] * 2)),
        lambda: SyncVectorEnv([lambda: NormalizeObservation(Toy())] * 2),
        lambda: AsyncVectorEnv([lambda: NormalizeReward(Toy())] * 2),
    ],
)
def test_they_are_found_below_other_wrappers_and_in_batches(make):
    for settings in ({"env": make}, {"env": Toy, "eval_env": make, "eval_every": 8}):
        with pytest.raises(reverie.InputError, match="keeps running statistics"):
            train(out="run", steps=8, **settings)


def test_frozen_statistics_are_harmless():
    def make():
        return frozen(NormalizeReward(frozen(NormalizeObservation(Constant()))))

    assert reverie.evaluate(train(make, "run", steps=8), episodes=2).returns == pytest.approx([5, 5])
    batch = AsyncVectorEnv([make])
    assert statistics_keepers(batch) == {}
    batch.close()


def test_a_run_that_was_stored_with_one_resumes_and_opens_but_is_not_evaluated(monkeypatch, capsys):
    with monkeypatch.context() as older:
        older.setattr("reverie.envs.spaces.statistics_keepers", lambda env: {})
        run = train(Constant, "run", wrappers=[NormalizeObservation], steps=32, eval_every=32)
    assert reverie.resume(run, steps=64, quiet=True).steps == 64
    assert "is not evaluated" in capsys.readouterr().err
    assert [row["step"] for row in table(run, "evaluations.csv")] == ["32"]
    assert reverie.load(run)(reverie.make_env(run).reset()[0]) in (0, 1)
    for use in (reverie.evaluate, lambda run: reverie.export(run, out="model.onnx")):
        with pytest.raises(reverie.InputError, match="NormalizeObservation keeps running statistics"):
            use(run)

import json
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import CONTINUOUS, assert_same_run, cli, drop_checkpoints_after, table, train
from real_habits import Levels, vector
from toy_envs import Toy

import reverie

SETTINGS = {
    "ppo": "ent_coef",
    "rainbow": "learning_rate",
    "cqn": "noise_std_end",
    "sac": "entropy_per_dimension",
    "storm": "ent_coef",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "workers"), [("ppo", 0), ("ppo", 2), ("rainbow", 0), ("cqn", 0), ("sac", 0), ("storm", 0)]
)
def test_calls_and_settings_in_mid_episode_survive_a_resume_exactly(agent, workers, capsys):
    answers, name = {}, SETTINGS[agent]

    def teach(row, curriculum):
        answers[row["step"]] = curriculum.call("raise_level", by=2)
        curriculum.set(**{name: row["step"] / 30_000})

    settings = {"log_every": 20, "checkpoint_every": 130, "on_metrics": teach, "workers": workers, "steps": 240}
    settings |= {"env_args": {"continuous": True}} if agent in CONTINUOUS else {}
    is_compiled = agent in ("ppo", "rainbow", "sac") and not workers
    whole = train(Levels, "whole", agent, compiled=is_compiled, **settings)
    broken = shutil.copytree(whole, Path("broken"))
    assert (answers[20], answers[240]) == ([3, 3], [25, 25])
    drop_checkpoints_after(broken, 130)
    assert_same_run(whole, reverie.resume(broken, on_metrics=teach, quiet=True))
    assert not capsys.readouterr().err
    record = json.loads((broken / "run.json").read_text())
    assert (record["backend"], len(record["curriculum"])) == ("tape" if is_compiled else "eager", 24)
    assert record["curriculum"][:2] == [
        {"step": 20, "call": "raise_level", "arguments": [], "keywords": {"by": 2}},
        {"step": 20, "setting": name, "to": 20 / 30_000},
    ]


@pytest.mark.slow
def test_a_changed_setting_reaches_a_traced_update():
    def entropies(compiled, on_metrics):
        run = train(
            Levels, f"{compiled}-{bool(on_metrics)}", on_metrics=on_metrics, compiled=compiled, learning_rate=0.03
        )
        return [float(row["entropy"]) for row in table(run)]

    def encourage(row, curriculum):
        curriculum.set(ent_coef=10 if row["step"] >= 64 else 0)

    assert entropies(True, encourage) == pytest.approx(entropies(False, encourage), abs=1e-3)
    assert entropies(True, None)[-1] < 0.5 < 0.65 < float(table("True-True")[-1]["entropy"])


@pytest.mark.parametrize("make", [Levels, lambda: vector("SAME_STEP", Levels, count=2)], ids=["pool", "batch"])
def test_new_episodes_after_a_resume_have_had_every_call(make):
    answers = []

    def teach(row, curriculum):
        answers.append(curriculum.call("raise_level"))

    run = train(make, "run", steps=64, on_metrics=teach, compiled=False)
    reverie.resume(run, steps=96, restore_env="reset", on_metrics=teach, quiet=True)
    assert answers == [[2, 2], [3, 3], [4, 4]]


def test_evaluation_gets_no_call_and_a_callbacks_own_default_is_left_alone():
    seen = []
    run = train(
        Levels,
        "run",
        eval_every=128,
        compiled=False,
        on_evaluation=lambda row, curriculum: curriculum.call("raise_level", 1000),
        on_metrics=lambda row, into=seen: into.append(row["episode_return"]),
    )
    assert seen[-1] > 1000
    assert float(table(run, "evaluations.csv")[-1]["mean_return"]) <= 23


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda curriculum: curriculum.call("raise_levl"), "Did you mean 'raise_level'"),
        (lambda curriculum: curriculum.call("raise_level", object()), "cannot be recorded"),
        (lambda curriculum: curriculum.call("raise_level", "much"), "raised TypeError"),
        (lambda curriculum: curriculum.set(n_steps=4), "cannot set 'n_steps'. It can set: .*learning_rate"),
        (lambda curriculum: curriculum.set(ent_coef=1, learning_rate=-1), "greater than 0"),
    ],
)
def test_a_bad_change_stops_the_run_with_a_checkpoint_and_is_not_recorded(change, message):
    with pytest.raises(reverie.InputError, match=message):
        train(Levels, "run", on_metrics=lambda row, curriculum: change(curriculum), compiled=False)
    run = reverie.resume("run", steps=64, quiet=True)
    assert json.loads((run.path / "run.json").read_text())["curriculum"] == []


def test_a_fault_that_a_call_caused_is_replayed_with_it(capsys):
    with pytest.raises(reverie.RunError, match="infinity") as caught:
        train(
            "real_habits:Levels",
            "run",
            on_metrics=lambda row, curriculum: curriculum.call("raise_level", -2),
            wrappers=["real_habits:Doubled"],
            compiled=False,
        )
    command = str(caught.value).partition("episode: reverie ")[2].splitlines()[0]
    status, _, errors = cli(capsys, *shlex.split(command))
    assert (status, "Reproduced the fault on step 17" in errors, "--wrapper" in command) == (1, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("agent", SETTINGS)
def test_a_callback_reaches_the_current_policy_and_changes_nothing_by_using_it(agent):
    values = []

    def look(row, curriculum):
        curriculum.policy([0.5, 0.5], greedy=False)
        curriculum.policy.reset()
        values.append(curriculum.policy.inspect([0.5, 0.5]).value)

    run = train(Toy, "watched", agent, steps=128, log_every=64, on_metrics=look)
    assert values[0] != values[-1] == pytest.approx(reverie.load(run).inspect([0.5, 0.5]).value)
    assert_same_run(run, train(Toy, "alone", agent, steps=128, log_every=64))

"""Edited code is read again and recorded, and a script that trains is never imported."""

import importlib
import json
import py_compile
import shutil
import sys
from pathlib import Path

import pytest
from helpers import SMALL, cli, table, train

import reverie
from reverie import api
from reverie.core import plugins, readings
from reverie.core.user_code import import_code

TASK = """
import gymnasium as gym
import numpy as np

from prize import PRIZE


class Task(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), PRIZE * 1.0, True, False, {}
"""
OTHERS = """
import gymnasium as gym

from reverie.extend import PPO


def bonus(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward + 10)


class Mine(PPO):
    def take_metrics(self):
        return {"mine": 20}


def script(observation):
    open("acted", "w").write("30")
    return 0
"""
QUICK = SMALL["ppo"] | {"steps": 32, "num_envs": 2, "eval_every": 0, "compiled": False}


@pytest.fixture(autouse=True)
def project(monkeypatch, tmp_path):
    Path("task.py").write_text(TASK)
    Path("prize.py").write_text("PRIZE = 1\n")
    Path("others.py").write_text(OTHERS)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    plugins.LOADED.clear()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            readings.forget(name)


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def trained(out, env="task.py:Task", **settings):
    return train(env, out, **{"steps": 32} | settings)


def record_of(run):
    return json.loads(Path(run, "run.json").read_text())


def files_of(run):
    return [Path(path).name for path in record_of(run)["code"]["files"]]


def hash_of(run):
    return record_of(run)["code"]["hash"]


def settings_in(report):
    return sorted(line.split("  ")[0] for line in report.split("\n\n")[0].splitlines()[1:])


@pytest.mark.parametrize("env", ["task.py:Task", "task:Task"])
@pytest.mark.parametrize(("file", "old", "new"), [("task.py", "* 1.0", "* 2.0"), ("prize.py", "1", "2")])
def test_an_edited_environment_is_read_again_and_its_runs_are_kept_apart(env, file, old, new, capsys):
    before = trained("runs/before", env)
    edit(file, old, new)
    after = trained("runs/after", env)
    assert (before.episode_return, after.episode_return) == (1, 2)
    assert files_of(after) == ["prize.py", "task.py"]
    report = reverie.report("runs", quiet=True)
    assert settings_in(report) == sorted(f"ppo, code={hash_of(run)}" for run in (before, after))
    assert f"{file} was edited" in report
    assert f"From the oldest, it is {hash_of(before)}, {hash_of(after)}." in report
    assert settings_in(reverie.report("runs", ignore_edits=True, quiet=True)) == ["ppo"]
    pytest.importorskip("pandas")
    means = reverie.results("runs").groupby("code_hash").episode_return.mean()
    assert means.to_dict() == {hash_of(before): 1, hash_of(after): 2}
    assert "Group the rows by code_hash" in capsys.readouterr().err


def test_a_wrapper_a_subclass_and_a_scripted_policy_are_read_again():
    pytest.importorskip("minari")
    found = []
    for out in "ab":
        run = reverie.train("others.py:Mine", "task.py:Task", wrappers="others.py:bonus", out=out, quiet=True, **QUICK)
        reverie.record("others.py:script", env="task.py:Task", out=f"{out}-demos", episodes=1, quiet=True)
        found.append((run.episode_return, float(table(run)[-1]["mine"]), Path("acted").read_text()))
        for number in (10, 20, 30):
            Path("others.py").write_text(Path("others.py").read_text().replace(str(number), str(number + 1)))
    assert found == [(11, 20, "30"), (12, 21, "31")]
    assert files_of("b") == ["others.py", "prize.py", "task.py"]
    edit("others.py", "class Mine", "klass Mine")
    with pytest.raises(reverie.InputError, match="SyntaxError"):
        reverie.resume("b", steps=64, wrappers=[])


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_a_plugin_and_the_module_of_an_id_that_it_registers_are_read_again():
    Path("plugin.py").write_text("import gymnasium\ngymnasium.register('Prized-v0', 'task:Task', kwargs={})\n")
    plugins.load_plugin("plugin.py")
    assert trained("a", "Prized-v0").episode_return == 1
    edit("prize.py", "1", "2")
    assert trained("b", "Prized-v0").episode_return == 2
    assert files_of("b") == ["plugin.py", "prize.py", "task.py"]


def test_a_package_is_read_again_through_its_relative_imports():
    Path("my_robots/parts").mkdir(parents=True)
    Path("my_robots/__init__.py").write_text("from .arm import Task\n")
    Path("my_robots/arm.py").write_text(
        TASK.replace("from prize import PRIZE", "from .parts import prize\nPRIZE = prize.PRIZE")
    )
    Path("my_robots/unused.py").touch()
    shutil.move("prize.py", "my_robots/parts")
    assert trained("a", "my_robots:Task").episode_return == 1
    edit("my_robots/parts/prize.py", "1", "2")
    assert trained("b", "my_robots:Task").episode_return == 2
    assert files_of("b") == ["__init__.py", "arm.py", "prize.py"]


def test_an_unedited_module_keeps_what_the_user_has_set_in_it():
    import_code("prize").PRIZE = 5
    assert trained("a").episode_return == 5
    edit("task.py", "* 1.0", "* 2.0")
    assert trained("b").episode_return == 10


def test_a_copy_has_the_same_hash_until_its_own_neighbour_is_edited():
    for folder in ("first", "copy"):
        Path(folder).mkdir()
        shutil.copy("prize.py", folder)
    Path("first/task.py").write_text(TASK)
    Path("copy/task.py").write_bytes(TASK.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("prize.py").unlink()
    assert hash_of(trained("a", "first/task.py:Task")) == hash_of(trained("b", "copy/task.py:Task"))
    edit("copy/prize.py", "1", "2")
    assert [trained(f"{each}/run", f"{each}/task.py:Task").episode_return for each in ("copy", "first")] == [2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_an_edit_never_reaches_a_run_that_is_going(workers):
    def meddle(row):
        Path("prize.py").write_text("PRIZE = 22\n")
        returns.append(reverie.evaluate(lambda _: 0, env="task.py:Task", episodes=1).mean_return)

    returns = []
    run = trained("run", steps=64, eval_every=64, eval_episodes=1, on_metrics=meddle, workers=workers)
    assert {*returns, float(table(run, "evaluations.csv")[-1]["mean_return"])} == {1}
    assert reverie.evaluate(run, episodes=1).mean_return == 22


def test_a_class_that_is_given_stays_as_it_was_imported_and_is_recorded_so(capsys):
    task = import_code("task")
    first = trained("a", task.Task)
    edit("task.py", "* 1.0", "* 22.0")
    second = trained("b", task.Task)
    assert (second.episode_return, hash_of(second)) == (1, hash_of(first))
    assert "task.py as it was imported, before it was edited" in capsys.readouterr().err
    third = trained("c", importlib.reload(task).Task)
    assert (third.episode_return, hash_of(third) == hash_of(first), capsys.readouterr().err) == (22, False, "")


def test_a_file_that_was_imported_and_edited_before_any_command_is_read_again(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    py_compile.compile("task.py")
    importlib.import_module("task")
    edit("task.py", "* 1.0", "* 22.0")
    assert trained("run").episode_return == 22


def test_a_resume_notes_an_edit_but_not_a_move(capsys):
    run = trained("run")
    first = hash_of(run)
    Path("task.py").rename("moved.py")
    reverie.resume(run, steps=64, env="moved.py:Task", quiet=True)
    assert (hash_of(run), [change["setting"] for change in record_of(run)["changes"]]) == (first, ["env", "steps"])
    edit("prize.py", "1", "2")
    assert reverie.resume(run, steps=96, quiet=True).episode_return == 2
    both = f"{first}+{hash_of(trained('fresh', 'moved.py:Task'))}"
    files = [str(Path("prize.py").resolve())]
    assert record_of(run)["changes"][-1] == {"step": 64, "setting": "code", "from": first, "to": both, "files": files}
    assert "goes on with edited code" in capsys.readouterr().err
    assert settings_in(reverie.report(run, quiet=True)) == [f"ppo, code={both}"]


def test_a_run_without_a_hash_groups_as_before_until_there_are_two_kinds_of_code():
    record = record_of(trained("runs/old", seed=1))
    del record["code"]
    Path("runs/old/run.json").write_text(json.dumps(record))
    trained("runs/new", seed=2)
    assert "code" not in record_of(reverie.resume("runs/old", quiet=True))
    assert settings_in(reverie.report("runs", quiet=True)) == ["ppo"]
    edit("prize.py", "1", "2")
    trained("runs/edited", seed=3)
    assert settings_in(reverie.report("runs", quiet=True))[2] == "ppo, code=unknown"


def test_another_wrapper_is_no_edit_and_installed_packages_have_no_hash():
    trained("runs/plain")
    trained("runs/wrapped", wrappers="others.py:bonus")
    assert "code" not in reverie.report("runs", quiet=True).replace(str(Path.cwd()), "")
    stock = trained("stock", "CartPole-v1", wrappers="gymnasium.wrappers:TimeAwareObservation")
    assert (hash_of(stock), files_of(stock)) == ("", [])


@pytest.mark.slow
def test_a_sweep_does_not_mix_runs_from_before_and_after_an_edit():
    edit(
        "task.py",
        "    def step(self, action):\n",
        "    def step(self, action):\n        open('prize.py', 'w').write('PRIZE = 2')\n",
    )
    sweep = QUICK | {"agent": "ppo", "env": "task.py:Task", "out": "out", "grid": {"seed": [1, 2]}}
    result = reverie.sweep(sweep, jobs=1, quiet=True)
    assert result.finished == [Path("out/seed=1")]
    assert "prize.py was edited after the sweep began" in result.failed[Path("out/seed=2")]
    with pytest.raises(reverie.InputError, match=r"seed=1 was run before an edit to .*prize\.py"):
        reverie.sweep(sweep, quiet=True)
    assert len(reverie.sweep(sweep | {"ignore_edits": True}, quiet=True).finished) == 2
    assert len(settings_in(reverie.report("out", quiet=True))) == 2


@pytest.mark.slow
def test_a_sweeps_failed_run_goes_on_once_its_code_is_mended():
    edit("task.py", "* 1.0", "/ 0")
    sweep = QUICK | {"agent": "ppo", "env": "task.py:Task", "out": "out", "grid": {"seed": [1]}}
    assert reverie.sweep(sweep, quiet=True).failed
    edit("task.py", "/ 0", "* 3")
    (run,) = reverie.sweep(sweep, quiet=True).finished
    assert (table(run)[-1]["episode_return"], record_of(run)["changes"][0]["setting"]) == ("3.0", "code")


@pytest.mark.parametrize("function", ["train", "resume", "offline", "online", "sweep", "reproduce", "record", "future"])
@pytest.mark.parametrize("words", ["train script.py:Mine X", "train ppo script:make", "presets --plugin script.py"])
def test_a_script_that_trains_is_refused_before_any_of_it_runs(function, words, capsys):
    Path("script.py").write_text(f"import reverie.extend\nopen('ran', 'w')\nreverie.{function}()\n")
    status, _, errors = cli(capsys, *words.split())
    assert (status, f"calls reverie.{function}()" in errors, Path("ran").exists()) == (2, True, False)


@pytest.mark.parametrize(
    "script",
    [
        "from reverie import *\noffline('ppo', 'demos')",
        "import reverie\ngetattr(reverie, 'offline')('ppo', 'demos')",
        "import launcher\nlauncher.go()",
    ],
)
def test_a_call_that_the_text_does_not_show_is_stopped_when_it_is_made(script, capsys):
    Path("launcher.py").write_text("import reverie\ndef go():\n    reverie.offline('ppo', 'demos')\n")
    Path("script.py").write_text(script)
    status, _, errors = cli(capsys, "train", "script.py:Mine", "X")
    assert (status, "script.py calls reverie.offline()" in errors) == (2, True)


def test_a_file_may_load_a_policy_as_it_is_imported_and_train_under_its_guard():
    trained("run")
    Path("duel.py").write_text(
        TASK + "import reverie\nreverie.load('run')\nif __name__ == '__main__':\n    reverie.train()"
    )
    assert trained("duel", "duel.py:Task").finished


def test_every_public_function_is_a_command():
    functions = [getattr(api, name) for name in api.__all__ if name.islower()] + [reverie.Learner.load]
    assert {Path(function.__code__.co_filename).name for function in functions} == {"entry.py"}

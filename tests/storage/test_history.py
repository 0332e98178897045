"""What a run has written is not overwritten, split or given another past."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import assert_same_run, cli, train
from toy_envs import Toy

import reverie


def edit(run, old, new):
    config = Path(run, "config.toml")
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


def contents(run):
    return {path: path.read_bytes() for path in Path(run).rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("old", "new", "message", "has_record"),
    [
        ("gamma = 0.9", "gamma = 0.5", "gamma is 0.5, but was 0.9", True),
        ("gamma = 0.9", "gamma = 0.5", "gamma is 0.5, but was 0.9", False),
        ("seed = 0", "seed = 1", "seed is 1, but was 0", True),
        ("[env_args]", "[env_args]\ncontinuous = false", "env_args is", True),
    ],
)
def test_an_edited_config_is_refused_by_name(old, new, message, has_record):
    run = train(Toy, "run", steps=32, gamma=0.9)
    if not has_record:
        Path("run/run.json").unlink()
    edit(run, old, new)
    before = contents(run)
    with pytest.raises(reverie.InputError, match=message):
        reverie.resume(run, steps=64)
    assert contents(run) == before


def test_a_change_that_resume_allows_is_recorded_with_its_step():
    run = train(Toy, "run", steps=32)
    edit(run, "\nsteps = 32", "\nsteps = 64")
    assert reverie.resume(run, quiet=True).steps == 64
    changes = json.loads(Path("run/run.json").read_text())["changes"]
    assert changes == [{"step": 32, "setting": "steps", "from": 32, "to": 64}]


@pytest.mark.parametrize("keeps_best", [True, False])
def test_a_folder_without_checkpoints_is_not_trained_over(keeps_best, capsys):
    run = train(Toy, "my run", steps=32, eval_every=32).path
    (run / "policy.safetensors").unlink()
    assert "reverie resume 'my run'" in cli(capsys, "evaluate", run)[2]
    shutil.rmtree(run / "checkpoints")
    if not keeps_best:
        (run / "best.safetensors").unlink()
    before = contents(run)
    error = cli(capsys, "evaluate", run)[2]
    assert ("--best" in error, "resume" in error) == (keeps_best, False)
    status, _, error = cli(capsys, "resume", run)
    assert (status, "--config 'my run/config.toml'" in error) == (2, True)
    assert contents(run) == before


def test_a_renamed_folder_stops_the_run_with_a_checkpoint_there(capsys):
    def rename(row):
        if row["step"] == 64:
            Path("run").rename("new")

    settings = {"steps": 256, "log_every": 32, "eval_every": 64}
    train(Toy, "whole", **settings)
    assert not train(Toy, "run", on_metrics=rename, **settings | {"quiet": False}).finished
    assert "its folder was moved to" in "".join(capsys.readouterr())
    assert not Path("run").exists()
    assert_same_run("whole", reverie.resume("new", quiet=True))


def test_a_change_of_the_working_folder_changes_nothing(tmp_path):
    settings = {"steps": 128, "checkpoint_every": 32, "eval_every": 64}
    train(Toy, "whole", **settings)
    run = train(Toy, "run", on_metrics=lambda row: row["step"] == 64 and os.chdir("whole"), **settings)
    assert run.path == tmp_path / "run"
    assert_same_run(tmp_path / "whole", run)


def test_a_deleted_folder_stops_the_run_and_is_not_made_again():
    with pytest.raises(reverie.RunError, match="deleted or moved"):
        train(Toy, "run", on_metrics=lambda row: shutil.rmtree("run"))
    assert not Path("run").exists()

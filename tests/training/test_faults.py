"""An environment or an update that goes wrong stops the run clearly, and loses nothing."""

import json
import re
import shlex
from pathlib import Path

import pytest
from helpers import SMALL, assert_same_run, cli, flags, toy, train
from toy_envs import Toy

import reverie

CAUSES = {
    "nan": "observation contains NaN",
    "infinite": "observation contains infinity",
    "huge": "too large for float32",
    "broadcast": "has shape (1,), but its space has shape (2,)",
    "extra axis": "has shape (1, 2)",
    "none": "is not an array of numbers",
    "nan reward": "the reward is NaN",
    "infinite reward": "the reward is inf",
    "two rewards": "the reward must be one number",
    "flag": "terminated must be True or False",
    "four": "four-tuple",
    "raise": "OSError: the motor is on fire",
    "die": "worker process died (exit status 3)",
}
# The fault comes at step 979, and the checkpoint before it in mid-episode.
SETTINGS = SMALL["ppo"] | {"steps": 1200, "num_envs": 3, "checkpoint_every": 270, "eval_every": 0, "seed": 1}


def break_a_run(capsys, fault, workers):
    words = ["--env-arg", f"fault={fault}", "--workers", workers, *flags(SETTINGS), "--out", "run"]
    status, _, error = cli(capsys, "train", "ppo", toy("Faulty"), *words)
    assert status == 1
    assert CAUSES[fault] in error
    assert "Traceback" not in error
    return error


@pytest.mark.slow
@pytest.mark.parametrize("fault", [name for name in CAUSES if name != "die"])
def test_a_fault_names_the_step_the_environment_and_the_cause(fault, capsys):
    error = break_a_run(capsys, fault, workers=0)
    (path,) = Path("run/faults").iterdir()
    saved = json.loads(path.read_text())
    assert (saved["seed"] % 20, len(saved["actions"])) == (0, 7)
    assert (saved["step"] - 1) % 3 == saved["env_index"]
    assert f"At step {saved['step']}, environment {saved['env_index']} failed on step 7 of its episode" in error
    assert reverie.load("run")([0, 0]) in (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "workers"), [("nan", 0), ("raise", 2), ("die", 1)])
def test_a_fault_replays_and_once_fixed_the_run_resumes_exactly(fault, workers, capsys):
    replay = shlex.split(re.search(r"reverie (check .*)", break_a_run(capsys, fault, workers))[1])
    status, _, error = cli(capsys, *replay)
    assert (status, "Reproduced the fault on step 7" in error, CAUSES[fault] in error) == (1, True, True)
    Path("fixed").touch()
    status, printed, _ = cli(capsys, *replay)
    assert (status, "did not happen again" in printed) == (0, True)
    whole = train(toy("Faulty"), "whole", env_args={"fault": fault}, compiled=True, **SETTINGS)
    assert_same_run(whole, reverie.resume("run", workers=0, quiet=True))


def test_a_fault_in_evaluation_is_named_so_and_keeps_the_training():
    made = []

    class BreaksLater(Toy):
        def __init__(self):
            made.append(self)

        def observe(self):
            return None if len(made) > 2 and self is made[-1] else super().observe()

    with pytest.raises(reverie.RunError, match=r"(?s)evaluation environment.*checkpoint at step 100 is intact"):
        train(BreaksLater, "run", eval_every=100, preset="vector")


@pytest.mark.slow
@pytest.mark.parametrize("agent", SMALL)
@pytest.mark.parametrize("compiled", [True, False])
def test_a_non_finite_loss_stops_the_run_with_finite_weights_on_disk(agent, compiled):
    with pytest.raises(reverie.RunError, match=r"(?s)not finite.*is intact"):
        train(Toy, "run", agent, learning_rate=1e38, compiled=compiled)
    assert abs(reverie.load("run").inspect([0, 0]).value) < 1e6


@pytest.mark.parametrize(
    ("env", "verdict"), [("CartPole-v1", "will be exact"), (toy("Unrepeatable"), "will not be exact")]
)
def test_check_passes_a_sound_environment_and_says_whether_it_resumes_exactly(env, verdict, capsys):
    status, printed, _ = cli(capsys, "check", env)
    assert (status, verdict in printed, "is fit to train on" in printed) == (0, True, True)


def test_check_fails_a_faulty_environment(capsys):
    status, _, error = cli(capsys, "check", toy("Faulty"), "--env-arg", "fault=nan", "--steps", "3k")
    assert (status, "not fit to train on" in error, "NaN" in error) == (1, True, True)


def test_check_warns_of_an_observation_outside_its_bounds(capsys):
    assert "observation leaves the bounds" in cli(capsys, "check", toy("Overshoot"))[1]
    assert "Warning" not in cli(capsys, "check", toy("Toy"))[1]


def test_evaluation_never_takes_over_the_training_environment():
    only_one = Toy()
    with pytest.raises(reverie.RunError, match=r"(?s)--eval-every 0.*same environment twice.*step 100 is intact"):
        train(lambda: only_one, "run", num_envs=1, eval_every=100)
    assert reverie.resume("run", eval_every=0, quiet=True).steps == 256

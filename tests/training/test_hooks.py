import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from forks import forked
from helpers import SMALL, assert_same_run, cli, drop_checkpoints_after, flags, table, toy, train
from toy_envs import Match, Toy

import reverie
from reverie.extend import register_encoder
from reverie.nn import custom

PLUGIN = Path(__file__).parents[2] / "examples/own_parts.py"
PERIODS = {"log_every": 32, "eval_every": 64}


def test_callbacks_get_every_row_and_can_stop_a_run_that_then_resumes_exactly():
    metrics, evaluations = [], []
    whole = train(Toy, "whole", on_metrics=metrics.append, on_evaluation=evaluations.append, **PERIODS)
    assert [str(row["policy_loss"]) for row in metrics] == [row["policy_loss"] for row in table(whole)]
    assert [row["step"] for row in evaluations] == [64, 128, 192, 256]
    stopped = train(Toy, "stopped", on_evaluation=lambda row: np.float64(row["step"]) >= 128, **PERIODS)
    assert (stopped.steps, stopped.finished, whole.finished) == (128, False, True)
    assert_same_run(whole, reverie.resume(stopped, quiet=True))


def test_an_error_in_a_callback_is_raised_after_a_checkpoint(capsys):
    with pytest.raises(ZeroDivisionError):
        train(Toy, "run", on_metrics=lambda row: 1 / (row["step"] - 96), **PERIODS)
    reverie.resume("run")
    assert "Resuming from step 96\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("eval_every", "name", "column"), [(64, "evaluations.csv", "mean_return"), (0, "metrics.csv", "episode_return")]
)
def test_a_run_finishes_at_its_return_and_stays_finished(eval_every, name, column):
    run = train(Match, "run", steps=5000, learning_rate=0.01, stop_at_return=0.9, eval_every=eval_every)
    *before, last = (float(row[column]) for row in table(run, name))
    assert max(before, default=0) < 0.9 <= last
    assert run.finished
    assert reverie.resume(run, quiet=True).steps == run.steps < 5000
    assert reverie.resume(run, stop_at_return=None, steps=run.steps + 64, quiet=True).steps == run.steps + 64


@pytest.mark.slow
def test_a_time_limit_checkpoints_and_any_limit_gets_there_in_the_end(capsys):
    settings = SMALL["ppo"] | PERIODS | {"steps": 256, "num_envs": 2}
    status, printed, _ = cli(
        capsys, "train", "ppo", toy("Toy"), *flags(settings), "--time-limit", "0.0001m", "--out", "run", "--no-compiled"
    )
    assert (status, "Stopped by the time limit" in printed, "Done" in printed) == (0, True, False)
    assert any(reverie.resume("run", quiet=True).finished for _ in range(256))
    assert_same_run("run", train(toy("Toy"), "whole", **PERIODS))
    for text, seconds in [("1:30:00", 5400), ("90m", 5400), ("1.5H", 5400), ("45", 45)]:
        reverie.resume("run", time_limit=text, quiet=True)
        assert f"time_limit = {seconds}.0" in Path("run/config.toml").read_text()
    assert "length of time" in cli(capsys, "resume", "run", "--time-limit", "soon")[2]


@pytest.mark.slow
def test_weights_and_biases_gets_the_rows_offline(monkeypatch, tmp_path):
    pytest.importorskip("wandb")
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    done = forked(
        "train", "ppo", toy("Toy"), *flags(SMALL["ppo"] | PERIODS), "--steps", 256, "--wandb", "trial", "--out", "run"
    )
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    (record,) = Path("run/wandb").glob("offline-run-*/run-*.wandb")
    assert all(
        word in record.read_bytes() for word in (b"trial", b"policy_loss", b"evaluation/mean_return", b"gae_lambda")
    )


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "rainbow", "cqn"])
def test_an_own_encoder_trains_resumes_and_keeps_its_frozen_weights(agent, monkeypatch):
    class Mine(torch.nn.Module):
        def __init__(self, shapes):
            super().__init__()
            assert shapes == {"image0": (2, 6, 6)}
            self.frozen, self.free = torch.nn.Linear(72, 5).requires_grad_(False), torch.nn.Linear(5, 4)
            torch.nn.init.constant_(self.frozen.weight, 0.01), torch.nn.init.constant_(self.free.weight, 0.25)
            self.dropout = torch.nn.Dropout(0.5)

        def forward(self, inputs):
            assert inputs["image0"].max() <= 1
            return self.dropout(self.free(self.frozen(inputs["image0"].flatten(1))))

    register_encoder("mine", Mine)
    decay = {"weight_decay": 0.5} if agent == "cqn" else {}
    run = train(
        Match,
        "whole",
        agent,
        encoder="mine",
        env_args={"image": [6, 6, 2]},
        checkpoint_every=100,
        frame_stack=1,
        **decay,
    )
    drop_checkpoints_after(shutil.copytree(run, "broken"), 100)
    assert_same_run(run, reverie.resume("broken", quiet=True))
    mine = next(module for module in reverie.load(run)._module.modules() if isinstance(module, Mine))
    assert (mine.frozen.weight == 0.01).all()
    assert 0 < (mine.free.weight - 0.25).abs().max() < 0.1
    monkeypatch.delitem(custom.FACTORIES, "mine")
    with pytest.raises(reverie.InputError, match="--plugin"):
        reverie.load(run)


def test_the_example_plugins_agent_learns_and_is_found_only_through_the_flag():
    done = forked(
        "train", "reinforce", toy("Match"), "--plugin", PLUGIN, "--steps", 2000, "--learning-rate", 0.1, "--out", "run"
    )
    assert done.returncode == 0, done.stderr
    assert "Evaluation at step 2,000: 1 " in done.stdout
    assert "--plugin" in forked("evaluate", "run").stderr
    assert (
        "your encoder 'waves'"
        in forked("train", "ppo", toy("Toy"), f"--plugin={PLUGIN}", "--encoder", "waves", "--steps", 8).stdout
    )


def test_weights_and_biases_gets_an_offline_runs_epochs(monkeypatch):
    wandb = mock.MagicMock(run=None)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    demos = [{"obs": np.zeros((9, 2)), "actions": np.zeros(8, int)}] * 3
    reverie.offline("ppo", demos, bc_epochs=2, wandb="trial", compiled=False, quiet=True)
    rows = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    assert [(row["epoch"], "loss" in row) for row in rows] == [(1, True), (2, True)]

"""Exact resume, and checkpoints that survive damage."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import SMALL, SMALL_DREAMS, assert_same_run, drop_checkpoints_after, table, toy, train, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Toy

import reverie
from reverie.core.state import Stateful
from reverie.envs import episode
from reverie.storage.checkpoints import CheckpointStore

EVERYTHING = {
    "ppo": {"frame_stack": 2, "normalize_rewards": True, "lr_schedule": "linear", "actor_update_every": 3, "rnd": True},
    "cqn": {"frame_stack": 2, "act_with_target": True, "weight_decay": 0.1},
    "sac": {"frame_stack": 2, "n_steps": 2, "norm": "batch"},
    "storm": {"dropout": 0.1},
    "rainbow": {"frame_stack": 2, "exploration": "mirl", "lr_schedule": "linear", "rnd": True},
    "flow": {"chunk": 9, "play": 7},  # so the checkpoint falls in mid-chunk
}
every_agent = pytest.mark.parametrize("agent", SMALL)


def broken_copy(env, agent="ppo", **settings):
    """A whole run, and a copy as if killed at step 180: in mid-episode, and between updates."""
    usual = {"steps": 260, "checkpoint_every": 90, "eval_every": 100, "eval_max_steps": 20, "log_every": 50}
    run = train(env, "whole", agent, **(usual | settings))
    shutil.copytree(run, "broken")
    drop_checkpoints_after("broken", 180)
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        *((agent, "Toy", {"compiled": True}) for agent in SMALL),
        *((agent, "Endless", {}) for agent in SMALL),
        *((agent, "Match", {"env_args": {"image": [10, 10, 2]}}) for agent in SMALL),
        # How an environment comes back depends on the kind of action, but not on the agent.
        ("cqn", "Opaque", {"workers": 2, "eval_every": 0}),
        *((agent, env, {}) for agent in ("ppo", "cqn") for env in ("Curriculum", "Remote")),
    ],
)
def test_resume_is_exact(agent, env, settings, capsys):
    if agent == "ppo" and env == "Match":
        settings = settings | {"crop_size": 8}
    if agent == "storm" and env == "Match":
        settings = {"env_args": {"image": [24, 30, 3]}} | SMALL_DREAMS
    if agent == "rainbow" and env == "Match":
        settings = settings | {"image_encoder": "impala", "impala_width": 1}
    run = broken_copy(toy(env), agent, **EVERYTHING[agent], **settings)
    assert_same_run(run, reverie.resume("broken"))
    printed = capsys.readouterr()
    assert "Resuming from step 180\n" in printed.out
    assert "could not be restored" not in printed.err
    steps = [event.step for event in EventAccumulator("broken").Reload().Scalars("episodes")]
    assert steps == [50, 100, 150, 200, 250, 260]


@pytest.mark.slow
@pytest.mark.parametrize(("env", "exact"), [("Endless", True), ("Opaque", False), ("Remote", False)])
def test_past_the_action_logs_cap_only_a_snapshot_restores(env, exact, monkeypatch, capsys):
    monkeypatch.setattr(episode, "MAX_LOG_BYTES", 4)
    monkeypatch.setattr(episode, "MIN_LOG_STEPS", 3)
    run = broken_copy(toy(env))
    assert (weights(run) == weights(reverie.resume("broken"))) == exact
    assert ("could not be restored" not in capsys.readouterr().err) == exact


@pytest.mark.slow
@every_agent
def test_an_environment_that_cannot_come_back_starts_anew_with_a_warning(agent, capsys):
    broken_copy(toy("Unrepeatable"), agent)
    assert reverie.resume("broken").steps == 260
    assert "Environments [0, 1] could not be restored" in capsys.readouterr().err


def test_restoring_by_reset_replays_nothing():
    steps = []

    class Robot(Toy):
        def outcome(self, action):
            steps.append(self.t)
            return super().outcome(action)

    broken_copy(Robot, num_envs=1, eval_every=0, checkpoint_every=170, steps=200)
    steps.clear()
    reverie.resume("broken", restore_env="reset", quiet=True)
    assert steps == [*range(1, 21), *range(1, 11)]


@pytest.mark.slow
@every_agent
def test_extending_a_run_without_schedules_equals_the_longer_run(agent):
    unscheduled = {"log_every": 64} | {
        "ppo": {"lr_schedule": "constant"},
        "rainbow": {"lr_schedule": "constant", "priority_beta": 1},
        "cqn": {"lr_schedule": "constant", "noise_fraction": 0},
        "sac": {"lr_schedule": "constant"},
        "storm": {"lr_schedule": "constant"},
        "flow": {"lr_schedule": "constant"},
    }[agent]
    train(Toy, "extended", agent, steps=192, **unscheduled)
    assert_same_run(
        train(Toy, "long", agent, steps=320, **unscheduled), reverie.resume("extended", steps=320, quiet=True)
    )


def test_schedules_stretch_to_the_new_total():
    train(Toy, "run", steps=64, learning_rate=0.008, lr_schedule="linear")
    reverie.resume("run", steps=128, quiet=True)
    assert [float(row["learning_rate"]) for row in table("run")] == pytest.approx([0.008, 0.004, 0.004, 0.002])
    assert reverie.resume("run", quiet=True).steps == 128
    with pytest.raises(reverie.InputError, match="at least 128"):
        reverie.resume("run", steps=100)


def newest(run):
    store = CheckpointStore(Path(run) / "checkpoints")
    manifest = store.manifests()[-1]
    return manifest, next(path for path in store.folder.glob("*.safetensors") if path.stem in manifest.read_text())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("part", [0, 1], ids=["manifest", "segment"])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 50), lambda path: os.truncate(path, 0)])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(part, damage, capsys):
    run = broken_copy(Toy)
    damage(newest("broken")[part])
    assert_same_run(run, reverie.resume("broken"))
    printed = capsys.readouterr()
    assert "is damaged" in printed.err
    assert "Resuming from step 90\n" in printed.out


@pytest.mark.parametrize("pattern", ["*.safetensors", "*"])
def test_with_no_whole_checkpoint_nothing_is_touched(pattern):
    rows = table(train(Toy, "run"))
    for path in Path("run/checkpoints").glob(pattern):
        path.unlink()
    with pytest.raises(reverie.InputError, match="Nothing was changed"):
        reverie.resume("run")
    assert table("run") == rows


def test_a_run_killed_before_its_first_checkpoint_starts_over():
    run = train(Toy, "whole")
    Path("early").mkdir()
    shutil.copy("whole/config.toml", "early")
    assert_same_run(run, reverie.resume("early", quiet=True))


def test_metrics_saved_by_a_spreadsheet_or_cut_in_mid_row_still_resume():
    run = broken_copy(Toy)
    path = Path("broken/metrics.csv")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n")[:-25])
    assert_same_run(run, reverie.resume("broken", quiet=True))


@pytest.mark.parametrize("change", [("    16,", "    17,"), ("num_envs = 2", "num_envs = 3")])
def test_a_config_edited_into_another_shape_is_refused(change):
    config = train(Toy, "run").path / "config.toml"
    config.write_text(config.read_text().replace(*change))
    with pytest.raises(reverie.InputError, match="does not fit"):
        reverie.resume("run", steps=512)


def test_state_that_cannot_be_saved_is_an_error_not_an_omission():
    class Holder(Stateful):
        def __init__(self):
            self.handle = object()

    with pytest.raises(reverie.InputError, match="handle"):
        Holder().get_state()

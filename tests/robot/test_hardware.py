"""A real machine gets one connection, no replayed command and no move after a stop, and a fault loses no step."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from arm import CALLS, Arm
from helpers import SMALL, cli, suited, table

import reverie
from reverie.agents.registry import BUILT_IN
from reverie.extend import SAC, Rainbow
from reverie.storage.checkpoints import CheckpointStore
from reverie.training import fault_budget

ARM = "arm:Arm"
both_loops = pytest.mark.parametrize("real_time", [False, True])


@pytest.fixture(autouse=True)
def no_calls_yet(monkeypatch):
    CALLS.clear()
    monkeypatch.setattr(fault_budget, "RESET_PAUSE_SECONDS", 0)


def train(agent="rainbow", steps=20, env_args=None, **settings):
    env_args = suited(agent)[1] | (env_args or {})
    return reverie.train(agent, ARM, out="run", steps=steps, env_args=env_args, quiet=True, **SMALL[agent] | settings)


def checkpoint():
    return CheckpointStore(Path("run/checkpoints")).load_latest(pytest.fail)


def stored_steps():
    return np.count_nonzero(checkpoint()["agent"]["replay"]["memory"]["priorities"])


@both_loops
@pytest.mark.parametrize("switch", [{"hardware": True, "env_args": {"declares": False}}, {}], ids=["flag", "metadata"])
def test_one_connection_and_no_move_after_the_last_step(switch, real_time):
    train(steps=10, real_time=real_time, **switch)
    assert ["connect", *(["reset", *["step"] * 5] * 2), "close"] == CALLS


def test_a_resume_replays_nothing_and_an_evaluation_connects_once():
    train(steps=8, hardware=True, env_args={"declares": False})
    CALLS.clear()
    assert reverie.resume("run", steps=10, quiet=True).steps == 10
    assert CALLS == ["connect", "reset", "step", "step", "close"]
    CALLS.clear()
    reverie.evaluate("run", episodes=2)
    assert ["connect", *(["reset", *["step"] * 5] * 2), "close"] == CALLS


@both_loops
def test_ctrl_c_on_an_episodes_last_step_starts_no_homing_move(real_time):
    with pytest.raises(KeyboardInterrupt):
        train(real_time=real_time, env_args={"stop_at": 5})
    assert ["connect", "reset", *["step"] * 5, "close"] == CALLS
    assert checkpoint()["tally"]["step"] == 5


@pytest.mark.slow
@both_loops
@pytest.mark.parametrize("way", ["end", "signal", "fault", "callback", "time"])
def test_the_machine_is_closed_before_the_last_checkpoint(way, real_time, monkeypatch):
    save = CheckpointStore.save
    monkeypatch.setattr(CheckpointStore, "save", lambda *given, **named: (CALLS.append("save"), save(*given, **named)))
    settings = {
        "end": {"steps": 7},
        "signal": {"env_args": {"stop_at": 7}},
        "fault": {"env_args": {"faults": [7]}},
        "callback": {"on_metrics": lambda row: 1 / 0, "log_every": 7, "env_args": {"pause": 0.002}},
        "time": {"time_limit": 0.001, "env_args": {"pause": 0.002}},
    }[way]
    try:
        train(**{"steps": 100_000, "real_time": real_time} | settings)
    except (KeyboardInterrupt, reverie.RunError, ZeroDivisionError):
        assert way in ("signal", "fault", "callback")
    assert set(CALLS[CALLS.index("close") + 1 :]) == {"save"}
    assert CALLS[CALLS.index("close") - 1] != "save"
    assert checkpoint()["tally"]["step"] == CALLS.count("step") - (way == "fault")


def test_nothing_moves_while_the_agent_learns_from_its_demonstrations():
    class Telling(SAC):
        def pretrain(self):
            CALLS.append("pretrain")
            return super().pretrain()

    demos = [{"observations": np.zeros((9, 2)), "actions": np.zeros((8, 1)), "rewards": np.ones(8)}]
    settings = SMALL["sac"] | {"learning_starts": 0, "pretrain_updates": 101}
    reverie.train(Telling, Arm(continuous=True), demos=demos, steps=1, quiet=True, **settings)
    assert CALLS == ["connect", "pretrain", "pretrain", "reset", "step", "close"]


@pytest.mark.parametrize(
    "settings", [{"num_envs": 2}, {"eval_every": 10}, {"restore_env": "replay"}, {"eval_env": ARM}], ids=str
)
def test_a_setting_that_would_need_a_second_copy_or_a_replay_is_refused(settings):
    with pytest.raises(reverie.InputError, match=next(iter(settings))):
        train(**settings)
    assert CALLS == ["connect", "close"]


def test_a_resume_cannot_turn_replay_on():
    train(steps=3)
    CALLS.clear()
    with pytest.raises(reverie.InputError, match="no command is ever replayed"):
        reverie.resume("run", steps=9, restore_env="replay")
    assert CALLS == ["connect", "close"]


@pytest.mark.parametrize("switch", ["hardware", "real_time", "max_faults"])
def test_a_batch_is_refused(switch):
    with pytest.raises(reverie.InputError, match=f"{switch} needs a single environment"):
        reverie.train("ppo", gym.make_vec("CartPole-v1", 2), **{switch: 1})


def test_a_sweep_gives_the_machine_to_one_run_at_a_time():
    Path("sweep.toml").write_text(f'agent = "ppo"\nenv = "{ARM}"\n[grid]\nseed = [1, 2]')
    with pytest.raises(reverie.InputError, match="share one piece of hardware"):
        reverie.sweep("sweep.toml", jobs=2, quiet=True)


def test_check_moves_hardware_only_when_asked_and_never_replays(capsys):
    assert cli(capsys, "check", ARM)[0] == 0
    assert CALLS == ["connect", "close"]
    CALLS.clear()
    assert cli(capsys, "check", ARM, "--steps", 5)[0] == 0
    assert ["connect", "reset", *["step"] * 5, "close"] == CALLS
    with pytest.raises(reverie.RunError) as raised:
        train(env_args={"faults": [3]})
    assert "--replay" not in str(raised.value)
    CALLS.clear()
    status, _, errors = cli(capsys, "check", ARM, "--replay", *Path("run/faults").iterdir())
    assert (status, "never replayed" in errors, CALLS) == (2, True, [])


@both_loops
@pytest.mark.parametrize("command", [7, 8], ids=["exception", "dropped frame"])
def test_a_fault_first_checkpoints_every_finished_step(command, real_time):
    with pytest.raises(reverie.RunError, match=f"checkpoint at step {command - 1} is intact"):
        train(real_time=real_time, n_steps=1, env_args={"faults": [command]})
    assert stored_steps() == command - 1


@pytest.mark.slow
@both_loops
def test_survived_faults_lose_no_finished_step(real_time, capsys):
    faults = list(range(3, 63, 3))
    run = train(steps=70, max_faults=22, real_time=real_time, env_args={"faults": faults, "bad_resets": [4, 5]})
    assert run.finished
    assert capsys.readouterr().err.count("Going on with a new episode") == 22
    assert stored_steps() == 70 - len(faults)
    last = table("run")[-1]
    assert (last["faults"], last["episodes"], last["episode_return"]) == ("22", "2", "5.0")


@pytest.mark.slow
@pytest.mark.parametrize("agent", BUILT_IN)
def test_every_agent_goes_on_after_faults_among_several_simulators(agent):
    env_args = {"faults": [3, 24], "declares": False}
    assert train(agent, steps=96, num_envs=2, eval_every=0, max_faults=4, env_args=env_args).finished
    assert table("run")[-1]["faults"] == "4"


def test_one_fault_too_many_ends_the_run_and_a_step_timeout_counts_as_one():
    class Stuck(Arm):
        def report(self, action):
            time.sleep(60 * (self.commands % 4 == 0))
            return {}

    with pytest.raises(reverie.RunError, match="one more than max_faults, 2"):
        reverie.train("rainbow", Stuck, out="run", max_faults=2, step_timeout=0.2, n_steps=1, quiet=True)
    assert (CALLS.count("step"), stored_steps()) == (12, 9)


def test_the_period_is_held_and_logged_and_overruns_are_warned_of(capsys):
    class Slow(Rainbow):
        def update(self):
            time.sleep(0.3 * (self.steps == 12))

    reverie.train(Slow, ARM, out="run", steps=20, log_every=10, control_period=0.02, quiet=True)
    before, after = table("run")
    assert float(before["period_mean"]) >= 0.02
    assert float(after["period_max"]) >= 0.3
    assert int(after["overruns"]) >= 1
    assert "--real-time learns beside" in capsys.readouterr().err

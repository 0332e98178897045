"""One period, fresh observations, and a stop that the environment asks for."""

import time

import arm
import gymnasium as gym
import numpy as np
import pytest
from arm import CALLS, Arm
from helpers import SMALL, table

import reverie
from reverie.robot import pace

PERIOD = 0.02
TIMES = []  # of each command, with the age of the observation before it


class Timed(Arm):
    def observe(self):
        self.observed_at = time.monotonic()
        return super().observe()

    def step(self, action):
        TIMES.append((time.monotonic(), time.monotonic() - self.observed_at, self.t))
        return super().step(action)


class Sensing(Timed):
    def sense(self):
        return self.observe() + np.float32([0, 0.5])


@pytest.fixture(autouse=True)
def fresh_records():
    CALLS.clear()
    TIMES.clear()


def train(env=Timed, agent="rainbow", **settings):
    return reverie.train(agent, env, **SMALL[agent] | {"steps": 15, "compiled": False, "quiet": True} | settings)


def take_periods():
    times, _, steps = np.array(TIMES).T
    TIMES.clear()
    return np.diff(times)[steps[1:] > 0]


def test_evaluate_and_record_keep_the_runs_period_unless_they_are_given_another():
    pytest.importorskip("minari")
    run = train(control_period=PERIOD)
    take_periods()
    for play in (
        lambda: reverie.evaluate(run, env=Timed, episodes=2),
        lambda: reverie.evaluate(run.path / "policy.safetensors", env=Timed, episodes=2),
        lambda: reverie.record(run, env=Timed, episodes=2, out="demos", quiet=True),
        lambda: reverie.record(lambda _: 0, env=Timed, episodes=1, out="more", control_period=PERIOD, quiet=True),
    ):
        play()
        assert take_periods().min() > 0.9 * PERIOD
    reverie.evaluate(run, env=Timed, episodes=1, control_period=2 * PERIOD)
    assert take_periods().min() > 1.8 * PERIOD


def demos_at(fps):
    steps = {"observations": np.zeros((6, 2)), "actions": np.zeros(5, int), "rewards": np.ones(5)}
    np.savez("demos.npz", fps=fps, **steps)
    return {"demos": "demos.npz", "learning_starts": 0, "pretrain_updates": 1}


def test_a_datasets_rate_is_the_period_on_hardware_and_must_agree_with_one_that_is_given():
    train(**demos_at(1 / PERIOD))
    assert take_periods().min() > 0.9 * PERIOD
    with pytest.raises(reverie.InputError, match=r"30 steps a second.*control_period is 0\.02 s"):
        train(control_period=PERIOD, **demos_at(30))
    assert not TIMES


def test_a_policy_brings_the_period_of_its_data_to_hardware_and_a_recording_keeps_it():
    pytest.importorskip("minari")
    demos = demos_at(1 / PERIOD)["demos"]
    clone = reverie.offline("ppo", demos, demo_keys={}, bc_epochs=1, compiled=False, quiet=True)
    simulated = reverie.resume(train(env_args={"declares": False}, **demos_at(1 / PERIOD)), steps=20, quiet=True)
    assert [reverie.load(run).module.machine.control_period for run in (clone, simulated)] == [PERIOD] * 2
    TIMES.clear()
    run = train(init_from=simulated, learning_starts=0)
    assert take_periods().min() > 0.9 * PERIOD
    reverie.record(run, env=Timed, episodes=1, out="recorded", quiet=True)
    with pytest.raises(reverie.InputError, match="recorded has 50 steps a second"):
        train(demos="recorded", control_period=3 * PERIOD)
    with pytest.raises(reverie.InputError, match=r"period of 0\.02 s"):
        reverie.record(run, env=Timed, episodes=1, out="recorded", append=True, control_period=3 * PERIOD)
    with pytest.raises(reverie.InputError, match=r"the policy to start from has 0\.02 s"):
        train(init_from=simulated, **demos_at(30))


@pytest.mark.parametrize("real_time", [False, True])
def test_an_environment_that_can_sense_again_does_so_after_the_wait(real_time):
    seen = []

    class Noting(reverie.extend.Rainbow):
        def store(self, step):
            seen.append((step.inputs["vector"][0, 1], step.transition.next_observation["vector"][0, 1]))
            super().store(step)

    settings = {"control_period": 0.05, "real_time": real_time, "steps": 5, "compiled": False, "quiet": True}
    run = reverie.train(
        Noting,
        Sensing,
        wrappers=[lambda env: gym.wrappers.TransformObservation(env, lambda x: 2 * x, None)],
        **settings,
    )
    assert np.median(np.array(TIMES)[:, 1]) < 0.025
    assert seen == [(0, 3), (3, 5), (5, 7), (7, 9), (9, 10)]  # what it acts on is what it stores
    assert reverie.load(run).module.machine.observation_delay < 0.025


def test_without_that_the_delay_is_recorded():
    run = train(control_period=0.03)
    assert reverie.load(run).module.machine.observation_delay == pytest.approx(0.03, abs=0.008)
    assert float(table(run)[-1]["observation_delay"]) == pytest.approx(0.03, abs=0.008)


def test_a_wrapper_that_sensing_would_pass_by_is_refused():
    with pytest.raises(
        reverie.InputError, match=r"FrameStackObservation may change observations.*sense\(\) of its own"
    ):
        train(Sensing, control_period=PERIOD, wrappers=[lambda env: gym.wrappers.FrameStackObservation(env, 2)])


@pytest.mark.parametrize("agent", ["ppo", "rainbow"])
@pytest.mark.parametrize("env", [Timed, Sensing])
def test_after_a_pause_no_command_follows_from_an_observation_before_it(agent, env, monkeypatch, capsys):
    monkeypatch.setattr(pace, "LONGEST_PAUSE", 0.3)
    pausing = lambda row: time.sleep(0.5 * (row["step"] == 2))  # noqa: E731
    run = train(env, agent, steps=7, log_every=1, on_metrics=pausing)
    _, ages, steps = np.array(TIMES).T
    assert (run.steps, ages.max() < 0.4) == (7, True)
    assert steps.tolist() == ([0, 1, 2, 3, 4, 0, 1] if env is Sensing else [0, 1, 0, 1, 2, 3, 4])
    assert ("held up for" in capsys.readouterr().err) == (env is Timed)


@pytest.mark.parametrize("settings", [{}, {"real_time": True}, {"workers": 1}])
def test_a_halt_stops_the_run_whatever_faults_it_may_survive(settings):
    with pytest.raises(reverie.RunError, match=r"(?s)Halt: protective stop.*checkpoint at step 3 is intact"):
        train(f"{arm.__file__}:Guarded", max_faults=10, **settings)
    assert "workers" in settings or CALLS == ["connect", "reset", "step", "step", "step", "close"]


@pytest.mark.slow
def test_a_halt_stops_a_sweep_too(tmp_path):
    sweep = {"agent": "ppo", "env": f"{arm.__file__}:Guarded", "grid": {"seed": [1, 2]}, "steps": 10, "compiled": False}
    with pytest.raises(reverie.RunError, match="the sweep has stopped"):
        reverie.sweep(sweep, out="sweep", quiet=True)
    assert len(list(tmp_path.glob("sweep/**/faults"))) == 1

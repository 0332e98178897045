"""One period, fresh observations, and a stop that the environment asks for."""

import functools
import math
import time
from unittest import mock

import arm
import gymnasium as gym
import numpy as np
import pytest
from arm import CALLS, Arm
from gymnasium import spaces
from helpers import SMALL, table

import reverie
import reverie.extend
from reverie.core.errors import Halted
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


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "rainbow"])
@pytest.mark.parametrize("env", [Timed, Sensing])
def test_after_a_pause_no_command_follows_from_an_observation_before_it(agent, env, monkeypatch, capsys):
    monkeypatch.setattr(pace, "LONGEST_PAUSE", 0.3)
    pausing = lambda row: time.sleep(0.5 * (row["step"] == 2))  # noqa: E731
    run = train(env, agent, steps=7, log_every=1, on_metrics=pausing, max_faults=1)
    _, ages, steps = np.array(TIMES).T
    assert (run.steps, ages.max() < 0.4) == (7, True)
    assert steps.tolist() == ([0, 1, 2, 3, 4, 0, 1] if env is Sensing else [0, 1, 0, 1, 2, 3, 4])
    assert ("held up for" in capsys.readouterr().err) == (env is Timed)


def test_a_pause_is_a_fault_unless_the_run_spent_it_on_computing(monkeypatch, capsys):
    monkeypatch.setattr(pace, "LONGEST_PAUSE", 0.15)
    settings = {"steps": 4, "log_every": 1, "on_metrics": lambda row: time.sleep(0.25 * (row["step"] == 2))}
    with pytest.raises(reverie.RunError, match=r"(?s)held up for.*checkpoint at step 2 is intact"):
        train(**settings)
    assert CALLS == ["connect", "reset", "step", "step", "close"]
    monkeypatch.setattr(pace, "_cpu_seconds", time.monotonic)
    assert train(**settings).steps == 4
    assert "own computing ends the episode" in capsys.readouterr().err


class Drifting(gym.Env):
    """It goes on moving after a step."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(-9, 9, (1,))))

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def sense(self):
        self.at += 0.1
        return {"achieved_goal": np.float32([self.at]), "desired_goal": np.zeros(1, np.float32)}

    def reset(self, *, seed=None, options=None):
        self.at = 0.0
        return self.sense(), {}

    def step(self, action):
        return self.sense(), -self.at, False, False, {}


def test_hindsight_judges_a_reward_by_the_steps_own_observation():
    assert train(Drifting, "sac", hindsight=True, control_period=PERIOD, steps=8, eval_every=0).steps == 8


class Halting(Arm):
    def __init__(self, where):
        super().__init__()
        self.where = where
        self.halt_in("__init__")

    def halt_in(self, method):
        if self.where == method:
            raise reverie.Halt("protective stop")

    def action_masks(self):
        self.halt_in("action_masks" if self.commands == 1 else "")
        return np.ones(3, bool)


@pytest.mark.parametrize("where", ["__init__", "action_masks"])
def test_a_halt_is_one_wherever_it_is_raised(where):
    with pytest.raises(Halted, match="protective stop"):
        train(Halting, env_args={"where": where}, action_mask=True, max_faults=5)
    assert CALLS.count("step") == (where == "action_masks")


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


@pytest.mark.parametrize("eval_env", [Timed, functools.partial(Timed, pause=0)])
def test_the_hardwares_own_code_is_not_opened_for_evaluation_whatever_its_arguments(eval_env):
    with pytest.raises(reverie.InputError, match="write a second function"):
        train(eval_env=eval_env, eval_env_args={"declares": False})
    assert CALLS.count("connect") == 1


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 1e-9


def ticking(monkeypatch, tick, works):
    """The commands' delays, and how many ticks had none, where `step` waits for the next tick."""
    clock = Clock()
    monkeypatch.setattr(pace, "time", clock)
    step = lambda _: clock.sleep(math.ceil(clock.now / tick) * tick - clock.now)  # noqa: E731
    paced = pace.Pace(mock.Mock(can_sense=lambda: False, finished=[], step=step), None, lambda: False, None)
    paced.begin_episode()
    delays = [paced.step(lambda _, work=work: clock.sleep(work)).delay for work in works]
    return delays, round(clock.now / tick) - len(works)


@pytest.mark.parametrize(("slowest", "held"), [(0.002, 0.002), (0.005, 0.005), (0.1, 0.007)])
def test_where_the_environment_sets_the_pace_a_quick_command_waits_as_long_as_a_slow_one(slowest, held, monkeypatch):
    delays, _ = ticking(monkeypatch, 0.05, [0.002] * 10 + [slowest] + [0.002] * 15)
    assert delays[11:] == pytest.approx([held] * 14 + [0.002], abs=1e-6)


@pytest.mark.parametrize(("tick", "usual"), [(0.001, 0.0002), (0.005, 0.001), (0.02, 0.016)])
def test_one_late_command_does_not_make_the_next_ones_miss_their_ticks(tick, usual, monkeypatch):
    _, missed = ticking(monkeypatch, tick, [usual] * 20 + [1.5 * tick] + [usual] * 20)
    assert missed == 1

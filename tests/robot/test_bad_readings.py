"""Sensors that glitch or stall, servos that lag, and drivers that wrap a stop."""

import json
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from position_arm import MOVES, STRIDE, PositionArm, scripted, take_moves

import reverie
from reverie.agents.components.command_limits import limits_in_units
from reverie.agents.components.servos import find_servos
from reverie.core.errors import Halted
from reverie.robot import pace
from reverie.tools.export.graph import DeployedPolicy
from reverie.tools.export.metadata import metadata_of

TINY = {"compiled": False, "hidden_sizes": [8]}
QUIET = TINY | {"quiet": True}
LIMITED = {"relative_to": "joints", "max_change": 0.01}
BOX = spaces.Box(-3, 3, (1,))


@pytest.fixture(autouse=True)
def no_earlier_moves():
    MOVES.clear()


class Glitching(PositionArm):
    def seen(self):
        return super().seen() | ({"joints": np.zeros(2, np.float32)} if self.steps == self.t == 3 else {})


@pytest.mark.parametrize("real_time", [False, True])
def test_a_command_that_follows_a_bad_reading_is_not_sent(real_time, capsys):
    run = reverie.train("ppo", Glitching, steps=6, max_faults=1, real_time=real_time, **LIMITED, **QUIET)
    assert "observation['joints'][0] reads 0, " in capsys.readouterr().err
    with pytest.raises(reverie.RunError, match="It was not sent"):
        reverie.evaluate(run, env=Glitching, episodes=1)
    commands, poses, _ = take_moves()
    assert len(commands) == 6 + 3
    assert np.abs(commands - poses).max() <= 0.01001


def test_a_learner_refuses_it_and_counts_from_a_correction():
    learner = reverie.online("ppo", BOX, BOX, relative_to="observation", max_change=0.01, **TINY)
    learner.act([1.0])
    learner.observe(0, [0.0])
    with pytest.raises(reverie.InputError, match=r"observation\[0\] reads 0, "):
        learner.act([0.0])
    learner.act([1.0])
    learner.observe(0, [1.7], action=[2.0], is_correction=True)
    assert learner.act([1.7]) == pytest.approx([1.7], abs=0.011)
    learner.observe(0, [1.7], truncated=True)
    assert learner.act([-1.0]) == pytest.approx([-1], abs=0.011)
    learner.observe(0, [-1.0])
    learner.feed([-1.0], [-1.0], 0, [2.0])
    learner.feed([2.0], [2.0], 0, [2.0])  # its own command goes nowhere


def test_the_exports_example_refuses_it_too(monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    actions = spaces.Dict([("wrist", BOX), ("base", BOX)])
    learner = reverie.online("ppo", actions, actions, relative_to="observation", max_change=[0.01, 0.1], **TINY)
    metadata = metadata_of(DeployedPolicy(reverie.load(learner.save("run")).module), {})
    assert json.loads(metadata["command_limits"])["outputs"] == ["action.wrist", "action.base"]
    session = SimpleNamespace(
        get_modelmeta=lambda: SimpleNamespace(custom_metadata_map=metadata),
        get_inputs=list,
        get_outputs=lambda: [SimpleNamespace(name=name) for name in ("action.base", "action.wrist")],
        run=lambda _, given: [np.float32([[given[key]]]) for key in ("base", "wrist")],
    )
    monkeypatch.setattr(runtime, "InferenceSession", lambda *_, **__: session)
    controller = runpy.run_path(str(Path(__file__).parents[2] / "examples/run_onnx.py"))["Controller"]("")
    controller({"base": 0, "wrist": 0})
    controller({"base": 0.4, "wrist": 0.04})
    with pytest.raises(ValueError, match="jumps"):
        controller({"base": 0.4, "wrist": 0.1})
    controller.reset()
    controller({"base": 2, "wrist": 2})


def servo_demos(share=0.5, dead_time=0, offset=0.0):
    generator, episodes = np.random.default_rng(0), []
    for _ in range(8):
        joints = generator.uniform(-3, 3, 2)
        goal, seen, sent = generator.uniform(-20, 20, 2), [joints], [joints] * dead_time
        for _ in range(30):
            sent.append(joints + (goal - joints).clip(-4, 4))
            joints = joints + share * (sent[-1 - dead_time] - joints)
            seen.append(joints)
        observations = {"goal": np.tile(goal, (31, 1)), "joints": np.add(seen, [offset, 0])}
        episodes.append({"observations": observations, "actions": np.array(sent[dead_time:])})
    return episodes


@pytest.mark.parametrize("servo", [{"share": 0.05}, {"share": 0.1, "dead_time": 3}, {"offset": -6}])
def test_the_pose_of_a_real_servo_is_found(servo):
    commands = reverie.load(reverie.offline("ppo", servo_demos(**servo), updates=1, **QUIET)).module.commands
    assert (commands.has_pose.tolist(), commands.pose_column.tolist()) == ([True, True], [-2, -1])


def test_a_sum_an_echo_and_a_goal_are_no_servos():
    commands = np.random.default_rng(0).normal(size=(201, 1))
    seen = np.hstack([0.05 * (commands.cumsum(0) - commands), np.roll(commands, 2, 0), commands + 0.001])
    assert not find_servos([commands[:-1]], [seen]).any()


def test_a_joint_without_a_pose_is_named(capsys):
    demos = scripted()
    for episode in demos:
        episode["observations"]["joints"][:, 1] = 0
    reverie.offline("ppo", demos, updates=1, **TINY)
    printed = capsys.readouterr().out
    assert "no pose for action[1], so an episode's first command is not held near the machine" in printed
    assert "--relative-to" in printed


class SlowSensing(PositionArm):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def sense(self):
        seen = self.seen()
        time.sleep(self.seconds)
        return seen


def test_the_time_of_sensing_is_part_of_the_period_and_of_the_age(monkeypatch):
    clock, times = SimpleNamespace(now=1.0), []

    def sleep(seconds):
        clock.now += max(seconds, 1e-6)

    fake = SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(pace, "time", fake)
    monkeypatch.setitem(globals(), "time", fake)

    def play(seconds):
        env = SlowSensing(seconds)
        env.step = lambda action: times.append(clock.now) or PositionArm.step(env, action)
        reverie.evaluate(lambda seen: seen["joints"], env=env, episodes=1, max_episode_steps=5, control_period=0.05)

    play(0.02)
    assert np.diff(times)[1:] == pytest.approx([0.05] * 3, abs=1e-4)
    times.clear()
    with pytest.raises(reverie.RunError, match=r"1\.6 s old even after sensing again"):
        play(1.6)
    assert len(times) == 1


def test_a_policy_from_demonstrations_keeps_its_period_on_hardware():
    run = reverie.train("ppo", PositionArm, demos=scripted(), bc_epochs=1, control_period=0.01, steps=1, **QUIET)
    refusal = r"period of 0\.01 s, but control_period is 0\.002 s"
    with pytest.raises(reverie.InputError, match=refusal):
        reverie.train("ppo", PositionArm, init_from=run, control_period=0.002, steps=1, **QUIET)
    with pytest.raises(reverie.InputError, match=refusal):
        reverie.resume(run, steps=2, control_period=0.002, quiet=True)
    assert len(MOVES) == 1
    assert reverie.resume(run, steps=2, quiet=True).steps == 2


class Wrapping(PositionArm):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        error = RuntimeError("driver")
        if self.how == "group":
            raise ExceptionGroup("tasks", [error, reverie.Halt("protective stop")])
        setattr(error, self.how, reverie.Halt("protective stop"))
        raise error


@pytest.mark.parametrize("how", ["__cause__", "__context__", "group"])
def test_a_halt_within_another_exception_halts(how):
    with pytest.raises(Halted, match="protective stop"):
        reverie.train("ppo", Wrapping, env_args={"how": how}, steps=3, max_faults=5, **QUIET)


@pytest.mark.parametrize(("given", "wanted"), [({"max_change": 0.01}, 0.01), ({}, 3 * STRIDE)])
def test_a_correction_leaves_a_given_change_and_tells_once_of_another(given, wanted, capsys, monkeypatch):
    monkeypatch.setattr("reverie.agents.components.update_clock.UpdateClock.catch_up", lambda _: None)
    settings = {"demos": scripted(), "pretrain_updates": 1, "batch_size": 8, "buffer_size": 1000, "steps": 8}
    run = reverie.train("sac", PositionArm, env_args={"helped_steps": [2, 5]}, **given, **settings, **QUIET)
    module = reverie.load(run).module
    assert limits_in_units(module.commands, module.action_layout)["max_change"] == pytest.approx([wanted] * 2, abs=1e-5)
    told = capsys.readouterr().err
    assert told.count("A correction has widened") == told.count("within [0.09, 0.09]") == (not given)

"""Command limits hold on every way that a policy comes to a machine."""

from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL
from position_arm import STRIDE, PositionArm, scripted, take_moves

import reverie
from reverie.agents.components.command_limits import limits_in_units
from reverie.agents.components.commands import Commands
from reverie.tools.export import agreement, onnx_file
from reverie.tools.export.graph import DeployedPolicy

TINY = {"compiled": False, "hidden_sizes": [8]}
QUIET = TINY | {"quiet": True}
SAC = QUIET | {"pretrain_updates": 1, "batch_size": 8, "buffer_size": 1000}
BOX = spaces.Box(-3, 3, (1,))


def limits_of(run):
    module = reverie.load(run).module
    return limits_in_units(module.commands, module.action_layout)


class FarArm(PositionArm):
    def __init__(self, top=2.0):
        super().__init__(length=2)
        self.action_space = spaces.Box(-2, top, (2,))

    def reset(self, **options):
        super().reset(**options)
        self.joints = np.full(2, 1.5)
        return self.seen(), {}


def test_an_offline_policy_returns_slowly_from_outside_its_datas_range():
    run = reverie.offline("ppo", scripted(), updates=1, **QUIET)
    wanted = pytest.approx([1.5 - 1.5 * STRIDE] * 2, abs=1e-5)
    policy, seen = reverie.load(run), FarArm().reset()[0]
    assert policy(seen) == wanted
    deployed = DeployedPolicy(policy.module)
    assert deployed([policy.module.commands.low.new_tensor(seen[key][None]) for key in seen])[0][0].tolist() == wanted
    for top, first in ((2.0, wanted), (1.25, [1.25, 1.25])):
        reverie.evaluate(run, env=FarArm, env_args={"top": top}, episodes=1)
        assert take_moves()[0][0].tolist() == first
    child = reverie.train("ppo", FarArm, env_args={"top": 1.25}, init_from=run, steps=1, **QUIET)
    assert reverie.load(child)(seen).tolist() == [1.25, 1.25]


@pytest.mark.parametrize("is_flat", [True, False])
def test_the_pose_and_the_change_follow_a_dict_actions_declared_order(is_flat):
    actions = spaces.Dict([("wrist", BOX), ("base", BOX)])
    space = spaces.Box(-3, 3, (2,)) if is_flat else actions
    pose = np.float32([2, -2]) if is_flat else {"wrist": np.float32([2]), "base": np.float32([-2])}
    learner = reverie.online("ppo", space, actions, relative_to="observation", max_change=[0.01, 0.5], **TINY)
    action = learner.act(pose)
    assert abs(action["wrist"][0] - 2) <= 0.01001
    assert abs(action["base"][0] + 2) <= 0.50001
    learner.reset()
    assert limits_of(learner.save("run"))["max_change"] == pytest.approx([0.01, 0.5])


@pytest.mark.parametrize(
    ("change", "message"), [(lambda joints: joints[:, ::-1], "another order"), (lambda joints: -joints, "neither lies")]
)
def test_a_named_pose_that_the_data_contradicts_is_refused(change, message):
    demos = scripted()
    for episode in demos:
        episode["observations"]["joints"] = change(episode["observations"]["joints"])
    with pytest.raises(reverie.InputError, match=message):
        reverie.offline("ppo", demos, relative_to="joints", updates=1, **QUIET)


@pytest.fixture
def simulated():
    """A run whose limits are only known."""
    settings = {"env_args": {"is_hardware": False}, "relative_to": "none", "num_envs": 1, "eval_every": 0}
    run = reverie.train("sac", PositionArm, demos=scripted(), steps=2, out="sim", **settings, **SAC)
    take_moves()
    return run


def test_a_simulators_run_that_resumes_on_hardware_keeps_its_limits_and_period():
    settings = {"demos": scripted(), "num_envs": 1, "eval_every": 0, "relative_to": "none", "hardware": False}
    paced = reverie.train(
        "sac",
        PositionArm,
        env_args={"is_hardware": False},
        control_period=0.02,
        steps=1,
        **SAC | {"demos": scripted(), "relative_to": "none"},
    )
    settings |= {"env_args": {"is_hardware": False}, "init_from": paced, "out": "child"}
    run = reverie.train("sac", PositionArm, steps=1, **settings, **SAC)
    take_moves()
    reverie.resume(run, steps=9, hardware=True, quiet=True)
    commands, _, before = take_moves()
    assert 0 < np.nanmax(np.abs(commands - before)) <= max(limits_of(run)["max_change"]) + 1e-5
    assert reverie.load(run).module.commands.is_limited
    assert "control_period = 0.02" in (run.path / "config.toml").read_text()


def test_a_run_that_knows_no_limits_warns_when_it_resumes_on_hardware(simulated, monkeypatch, capsys):
    monkeypatch.setattr(Commands, "knows_a_range", False)
    reverie.resume(simulated, steps=3, hardware=True, quiet=True)
    take_moves()
    assert "--demos PATH" in capsys.readouterr().err


def test_evaluating_on_hardware_leaves_a_loaded_policy_as_it_was(simulated):
    policy, seen = reverie.load(simulated), FarArm().reset()[0]
    action = policy(seen)
    reverie.evaluate(policy, hardware=True, episodes=1)
    commands, _, before = take_moves()
    assert np.nanmax(np.abs(commands - before)) <= max(limits_of(simulated)["max_change"]) + 1e-5
    assert policy(seen).tolist() == action.tolist()


def noisy(actions):
    observations = np.random.default_rng(0).uniform(-1, 1, (len(actions) + 1, 1))
    return [{"observations": observations, "actions": np.float32(actions), "rewards": np.arange(len(actions)) == 9}]


def test_a_correction_can_make_a_limit_bind_that_did_not():
    demos = noisy([[0.1], [0.2]] * 5)
    learner = reverie.online("sac", BOX, BOX, demos=demos, hardware=True, pretrain_updates=1, batch_size=4, **TINY)
    learner._agent.replay.clock.catch_up = lambda: None
    seen = np.zeros(1, np.float32)
    for command in (0.3, 0.4, 0.5, 0.6):
        learner.act(seen)
        learner.observe(0, seen, action=[command], is_correction=True)
    for _ in range(4):
        before, command = command, learner.act(seen)[0]
        learner.observe(0, seen)
        assert abs(command - before) <= 0.15001
    clone = reverie.load(reverie.offline("ppo", demos, updates=1, **QUIET))
    clone.module.commands.seal()  # as an export does
    assert not DeployedPolicy(clone.module).memory_names


def test_a_correction_of_a_joint_that_never_moved_leaves_ppos_numbers_in_range():
    settings = {"demos": noisy([[0.1]] * 10), "bc_epochs": 1, "n_steps": 4, "batch_size": 4, "n_epochs": 1}
    learner, seen = reverie.online("ppo", BOX, BOX, hardware=True, **settings, **TINY), np.zeros(1, np.float32)
    for _ in range(4):
        learner.act(seen)
        row = learner.observe(0, seen, action=[1.0], is_correction=True)
    assert row["approx_kl"] < 1e3


def test_shuffled_steps_show_no_largest_change():
    seen, reached = np.random.default_rng(0).uniform(-1, 1, (2, 50, 3))
    reached[7] = seen[8]  # by chance
    np.savez("steps.npz", observations=seen, next_observations=reached, actions=seen[:, :1] / 2)
    assert limits_of(reverie.offline("ppo", "steps.npz", updates=1, **QUIET))["max_change"] == [None]


def test_a_change_that_the_user_gave_stays_until_they_give_another():
    run = reverie.offline("ppo", scripted(), updates=1, max_change=0.01, **QUIET)
    for given, wanted in (({}, 0.01), ({"max_change": 0.02}, 0.02)):
        child = reverie.train(
            "ppo", PositionArm, init_from=run, demos=scripted(), bc_epochs=1, steps=1, **given, **QUIET
        )
        assert limits_of(child)["max_change"] == pytest.approx([wanted] * 2)
    take_moves()


@pytest.mark.parametrize("real_time", [False, True])
def test_freezing_and_unfreezing_keep_the_command_before(real_time):
    seen, commands = np.zeros(1, np.float32), [2.0]
    with reverie.online("ppo", BOX, BOX, max_change=0.01, real_time=real_time, **TINY) as learner:
        learner.act(seen)
        learner.observe(0, seen, action=commands)
        for switch in (learner.freeze, learner.unfreeze) * 2:
            switch()
            for _ in range(2):
                commands.append(learner.act(seen)[0])
                learner.observe(0, seen)
    assert np.diff(commands) == pytest.approx(-0.01, abs=1e-5)


@pytest.mark.parametrize("agent", ["ppo", "storm"])
def test_exploration_is_sized_to_the_change_without_a_pose(agent):
    settings = TINY | (SMALL["storm"] if agent == "storm" else {})
    policy = reverie.load(reverie.online(agent, BOX, BOX, max_change=0.03, **settings).save("run"), seed=0)
    assert 0.01 < policy.batch(np.zeros((64, 1), np.float32), greedy=False).std() < 0.1


def test_an_export_counts_distinct_observations_and_says_that_it_has_no_limits(simulated, monkeypatch, capsys):
    runtime = pytest.importorskip("onnxruntime")
    session = mock.Mock(get_inputs=list, get_outputs=list, run=lambda *_: [0])
    monkeypatch.setattr(runtime, "InferenceSession", lambda *_, **__: session)
    monkeypatch.setattr(onnx_file, "import_extra", lambda *_: runtime)
    monkeypatch.setattr(onnx_file, "_convert", lambda *_: b"")
    monkeypatch.setattr(agreement, "_play", lambda deployed, _, __, verdict: verdict.rows.append(deployed.input_names))
    monkeypatch.setattr("reverie.api.policies.seen_observations", lambda _, layout, most: layout.zeros(3))
    reverie.export(simulated, out="arm.onnx")
    printed = capsys.readouterr().out
    assert ", 1 of them on the run's own observations" in printed
    assert "no command limits" in printed

"""A policy that comes from demonstrations keeps to their range and their pace, wherever it moves a machine."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, assert_same_run, drop_checkpoints_after
from position_arm import MOVES, STRIDE, PositionArm, scripted, take_moves

import reverie

TD3 = f"{Path(__file__).parents[2] / 'examples/td3.py'}:TD3"
LIMIT = 1.5 * STRIDE + 1e-5
QUICK = {
    name: {key: each for key, each in SMALL[name].items() if key not in ("learning_starts", "buffer_size")}
    for name in SMALL
}
QUICK = {"ppo": QUICK["ppo"] | {"bc_epochs": 1}} | {
    name: QUICK.get(name, {"batch_size": 8}) | {"pretrain_updates": 3, "buffer_size": 1000}
    for name in ("sac", "cqn", "storm", "flow", TD3)
}
every_agent = pytest.mark.parametrize("agent", QUICK, ids=lambda name: name.rpartition(":")[2])


def train(agent, env_args=None, **settings):
    demos = scripted(hides_pose=(env_args or {}).get("hides_pose", False))
    usual = {"demos": demos, "steps": 40, "compiled": False, "quiet": True} | QUICK[agent]
    return reverie.train(agent, "position_arm:PositionArm", env_args=env_args or {}, **usual | settings)


def assert_within_limits(limit=LIMIT):
    commands, poses, _ = take_moves()
    shown = np.concatenate([episode["actions"] for episode in scripted()])
    assert 0 < np.abs(commands - poses).max() <= limit
    assert (commands >= shown.min(0) - 1e-5).all()
    assert (commands <= shown.max(0) + 1e-5).all()


@pytest.mark.slow
@every_agent
def test_commands_stay_near_the_pose_in_training_evaluation_and_a_run_that_goes_on(agent):
    run = train(agent)
    assert_within_limits()
    reverie.evaluate(run, episodes=1)
    assert_within_limits()
    train(agent, init_from=run, demos=(), steps=30, **{"bc_epochs" if agent == "ppo" else "pretrain_updates": 0})
    assert_within_limits()


@pytest.mark.slow
@every_agent
def test_without_a_pose_they_stay_near_the_command_before(agent):
    shown = scripted(hides_pose=True)
    largest = max(np.abs(np.diff(each["actions"], axis=0)).max(initial=0) for each in shown)
    run = train(agent, {"hides_pose": True})
    reverie.evaluate(reverie.resume(run, steps=50, quiet=True), episodes=2)
    commands, _, before = take_moves()
    assert 0 < np.nanmax(np.abs(commands - before)) <= 1.5 * largest + 1e-5
    firsts = np.stack([each["actions"][0] for each in shown])
    assert np.abs(commands[np.isnan(before[:, 0])] - 0.5).max() <= np.abs(firsts - 0.5).max() + 1.5 * largest + 1e-5


@pytest.mark.parametrize("real_time", [False, True])
def test_a_random_warm_up_that_is_asked_for_keeps_to_them_too(real_time):
    train("sac", learning_starts=30, pretrain_updates=0, real_time=real_time, compiled=real_time)
    assert_within_limits()


def test_what_is_stored_is_what_was_executed():
    env = PositionArm(hides_pose=True)
    settings = {"max_change": 0.01, "learning_starts": 100, "compiled": False}
    learner = reverie.online("sac", env.observation_space, env.action_space, **settings)
    observation, _ = env.reset(seed=0)
    for _ in range(5):
        observation, *_ = env.step(learner.act(observation))
        learner.observe(0, observation)
    commands, _, before = take_moves()
    assert np.abs(commands - before)[1:] == pytest.approx(0.01, abs=1e-6)
    np.testing.assert_allclose(2 * learner._agent.replay.memory.arrays["actions"][:5], commands, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["sac", "cqn"])
def test_a_correction_widens_them_only_as_far_as_it_went(agent):
    run = train(agent, {"helped_steps": [5, 6]})
    assert_within_limits(3 * STRIDE + 1e-5)
    widened = 2 * reverie.load(run).module.commands.max_change
    assert widened.tolist() == pytest.approx([3 * STRIDE] * 2, abs=1e-5)


def test_the_flags_set_them_and_they_are_printed(capsys):
    train("sac", max_change=[0.01, 0.02], steady_clone=False, straightness=0, quiet=False)  # so that it roams
    commands, poses, _ = take_moves()
    assert np.abs(commands - poses).max(0) == pytest.approx([0.01, 0.02], rel=0.3)
    assert (np.abs(commands - poses).max(0) <= [0.01001, 0.02001]).all()
    assert "commands stay within [0.01, 0.02] of observation['joints']" in capsys.readouterr().out
    run = train("sac", relative_to="none", quiet=False)
    assert "of the command before" in capsys.readouterr().out
    assert not reverie.load(run).module.commands.is_relative
    train("sac", demos=(), pretrain_updates=0, relative_to="joints", max_change=0.02)
    commands, poses, _ = take_moves()
    assert 0.015 < np.abs(commands - poses)[-40:].max() <= 0.02001


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"relative_to": "joint"}, "Did you mean 'joints'"),
        ({"max_change": [1, 2, 3]}, "one for each of the 2"),
        ({"relative_to": "joints", "demos": (), "pretrain_updates": 0}, "Add --demos or --max-change"),
    ],
)
def test_flags_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(reverie.InputError, match=message):
        train("sac", **settings)


def test_a_goal_near_the_commands_is_not_taken_for_the_pose():
    demos = scripted()
    for episode in demos:
        episode["observations"]["goal"][:-1] = episode["actions"] + 0.001  # nearer than the joints, but it leads
    commands = reverie.load(train("sac", demos=demos)).module.commands
    assert commands.pose_column.tolist() == [-2, -1]


def test_a_run_with_relative_actions_resumes_exactly_on_a_simulator():
    settings = {"env_args": {"is_hardware": False}, "steps": 80, "num_envs": 2, "checkpoint_every": 40, "eval_every": 0}
    for out in ("whole", "cut"):
        train("sac", out=out, **settings)
    drop_checkpoints_after("cut", 40)
    assert_same_run("whole", reverie.resume("cut", quiet=True))
    assert reverie.load("cut").module.commands.is_relative


@pytest.mark.slow
@pytest.mark.parametrize("hides_pose", [False, True])
def test_an_exported_clone_keeps_them_and_does_the_task(hides_pose):
    runtime = pytest.importorskip("onnxruntime")
    run = reverie.offline("ppo", scripted(40, hides_pose=hides_pose), updates=1500, bc_learning_rate=0.005, quiet=True)
    session = runtime.InferenceSession(reverie.export(run, out="arm.onnx", quiet=True))
    limits = json.loads(session.get_modelmeta().custom_metadata_map["command_limits"])
    env, successes = PositionArm(hides_pose), 0
    for seed in range(100, 110):
        (observation, _), is_over = env.reset(seed=seed), False
        memory = (
            {"memory.length": np.zeros(1, np.int64), "memory.command": np.zeros((1, 2), np.float32)}
            if hides_pose
            else {}
        )
        while not is_over:
            action, *after = session.run(
                None, {f"observation.{key}": each[None] for key, each in observation.items()} | memory
            )
            memory = dict(zip(memory, after, strict=True))
            observation, reward, terminated, truncated, _ = env.step(action[0])
            successes, is_over = successes + reward, terminated or truncated
    commands, poses, before = take_moves()
    assert np.nanmax(np.abs(commands - (before if hides_pose else poses))) <= max(limits["max_change"]) + 1e-5 < 0.1
    assert hides_pose or successes >= 8


class WideArm(PositionArm):
    """Its observations and its actions go far beyond those of the demonstrations."""

    def seen(self):
        return {key: 20 * each for key, each in super().seen().items()}


@pytest.mark.parametrize("settings", [{"activation": "relu"}, {"distribution": "tanh"}])
def test_a_clone_never_leaves_its_datas_range(settings):
    MOVES.clear()
    walks = np.random.default_rng(0).uniform(-1, 1, (6, 51, 2))
    demos = [{"observations": {"to_goal": 0.05 * x}, "actions": 0.2 + 0.1 * x[:-1]} for x in walks]
    run = reverie.offline("ppo", demos, updates=50, compiled=False, quiet=True, **settings)
    env = {"env": WideArm, "env_args": {"hides_pose": True}}
    reverie.evaluate(run, episodes=2, **env)
    reverie.train("ppo", init_from=run, steps=40, compiled=False, quiet=True, **env)
    commands, *_ = take_moves()
    assert 0.1 <= commands.min() < commands.max() <= 0.3


@pytest.mark.parametrize("switch", ["hardware", "real_time"])
def test_a_step_by_step_learner_keeps_them_on_a_machine(switch):
    env, settings = PositionArm(), QUICK["sac"] | {"demos": scripted(), "compiled": False, switch: True}
    with reverie.online("sac", env.observation_space, env.action_space, **settings) as learner:
        observation, _ = env.reset(seed=0)
        for _ in range(20):
            observation, reward, *_ = env.step(learner.act(observation))
            learner.observe(reward, observation)
        assert learner._agent.policy.commands.is_limited
    assert_within_limits()


@pytest.fixture(scope="module")
def ramp_clone(tmp_path_factory):
    """Its commands rise from 0 by 0.02 in a step, and have no pose. So they may change by 0.03."""
    steps = np.arange(41, dtype=np.float32)[:, None]
    demos = [{"obs": 100 + 7 * steps, "actions": 0.02 * steps[:-1], "terminated": np.arange(40) == 39}] * 3
    sizes = {"width": 8, "depth": 1, "flow_steps": 1, "batch_size": 8, "compiled": False}
    return reverie.offline("flow", demos, updates=1, out=tmp_path_factory.mktemp("ramp") / "run", quiet=True, **sizes)


def test_a_loaded_policy_goes_on_from_the_action_that_was_executed(ramp_clone):
    policy, untold = reverie.load(ramp_clone), reverie.load(ramp_clone)
    for _ in range(10):
        policy.executed(action := policy([100]))
        assert action == pytest.approx(untold([100]), abs=1e-5)  # its own leaves the plan as it is
    for executed in (0.7, 0.1, 2.0):  # the last lies outside the data's range
        policy.executed([executed])
        assert policy._memory.arrays["left"] == 0
        assert policy([100]) == pytest.approx(executed, abs=0.0301)
    policy.reset()
    policy.executed([0.5])
    assert policy([100]) == pytest.approx(0.5, abs=0.0301)
    with pytest.raises(reverie.InputError, match="executed action must lie in the action space"):
        policy.executed([np.nan])


@pytest.mark.slow
def test_so_does_the_exports_example(ramp_clone):
    pytest.importorskip("onnxruntime")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/run_onnx.py"))
    controller = example["Controller"](str(reverie.export(ramp_clone, out="policy.onnx", quiet=True)))
    seen = {"observation": np.float32([[100]])}
    controller(seen)
    for executed in (0.7, 0.1):
        controller.executed({"action": np.float32([[executed]])})
        assert controller(seen)["action"][0] == pytest.approx(executed, abs=0.0301)


def with_a_still_joint():
    episodes = scripted(5)
    for episode in episodes:
        for array in (episode["actions"], *episode["observations"].values()):
            array[:, 1] = 0.5
    return episodes


@pytest.mark.parametrize("agent", ["ppo", "sac", "cqn", "flow"])
def test_new_demonstrations_widen_an_inherited_range_if_it_learns_them_before_it_acts(agent):
    parent = train(agent, demos=with_a_still_joint(), steps=2)
    policy = reverie.load(train(agent, init_from=parent, demos=scripted(5), steps=2)).module
    shown = np.concatenate([episode["actions"][:, 1] for episode in scripted(5)]) / 2  # the bounds are ±2
    assert policy.commands.own_low[1] <= shown.min() < shown.max() <= policy.commands.own_high[1]
    assert agent != "flow" or policy.spread[1] > 0.3
    cloning = "bc_epochs" if agent == "ppo" else "pretrain_updates"
    with pytest.raises(reverie.InputError, match=f"Give --{cloning.replace('_', '-')} N"):
        train(agent, init_from=parent, demos=scripted(5), **{cloning: 0}, **{"gail": True} if agent == "ppo" else {})
    MOVES.clear()

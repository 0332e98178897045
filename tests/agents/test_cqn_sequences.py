"""CQN with chunks: its settings, the range of its bins, and that it learns, resumes and exports."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, assert_same_run, collect, make_agent, shake, train
from position_arm import STRIDE, PositionArm, scripted, take_moves

import reverie
from reverie.agents.chunk_policy import LEFT, PENDING
from reverie.agents.cqn.algorithm import CQN
from reverie.agents.cqn.config import CQNConfig
from reverie.agents.cqn.networks import CQNPolicy
from reverie.core.demonstration import Demonstration
from reverie.maths import zoom
from reverie.storage.plan import plan_new_run

CHUNKS = {"chunk": 4, "play": 3, "learning_starts": 0}


def arm(**options):
    return lambda: PositionArm(is_hardware=False, **options)


def demonstrations():
    shown = [(np.hstack([*each["observations"].values()]), each) for each in scripted()]
    return [
        Demonstration({"vector": seen}, each["actions"] / 2, np.array(each["rewards"]), True) for seen, each in shown
    ]


def built(agent_class=CQN, env=None, compiled=False, **settings):
    config = CQNConfig(**SMALL["cqn"] | CHUNKS | {"buffer_size": 500} | settings)
    agent, pool = make_agent(agent_class, config, env or arm(), num_envs=1, compiled=compiled, has_demos=True)
    agent.learn_from(demonstrations())
    return agent, pool


def test_chunks_are_off_by_default_need_demonstrations_and_bring_defaults_of_their_own():
    def planned(**settings):
        config = plan_new_run("cqn", arm(), None, settings)[0].agent
        return config.chunk, config.play, config.n_atoms, config.margin

    assert planned(demos=scripted(2)) == (1, 1, 51, 0.01)
    assert planned(demos=scripted(2), chunk=8) == (8, 8, 11, 0.1)
    with pytest.raises(reverie.InputError, match="chunk needs demonstrations"):
        planned(chunk=8)
    with pytest.raises(reverie.InputError, match="play must be at most chunk"):
        planned(demos=scripted(2), play=4)


def test_the_bins_hold_every_demonstrated_chunk_though_it_goes_further_than_one_step():
    agent, _ = built()
    rows, reach = agent.replay.sample(256), agent.policy.reach
    assert rows.chunk.abs().max() > 2
    decoded = zoom.centres_along(agent.batch_of(rows).code, 5)[-1].view(-1, 4, 2) * reach
    assert ((decoded - rows.chunk).abs() <= reach / 125 + 1e-3).all()


def test_a_correction_that_keeps_up_a_higher_speed_widens_the_later_bins():
    agent, _ = built()
    before, steps = agent.policy.reach.clone(), np.arange(6, dtype=np.float32)[:, None]
    fast = Demonstration({"vector": np.tile(2 * STRIDE * steps, 4)}, np.ones((5, 2), np.float32), np.zeros(5), False)
    assert any(each.make_room_for(fast) for each in agent.components)
    assert torch.equal(agent.policy.reach[0], before[0])
    assert (agent.policy.reach[-1] > before[-1]).all()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_plays_a_noisy_plan_until_a_correction_and_a_subclass_of_its_policy_keeps_its_own_methods(compiled):
    class Still(CQNPolicy):
        def greedy(self, observations, tie_bins=None):
            return tuple(0 * each for each in super().greedy(observations, tie_bins))

    class Mine(CQN):
        policy_class = Still

    agent, pool = built(Mine, arm(helped_steps=(6,)), compiled)
    shake(agent.policy, 1)
    lefts = []
    for _ in range(7):
        collect(agent, pool, 1, learn=True)
        lefts.append(int(agent.acting.carried.arrays[LEFT][0]))
    assert lefts == [0, 2, 1, 0, 2, 0, 2]  # the first step is the warm-up
    assert np.ptp(agent.acting.carried.arrays[PENDING][0], axis=0).any()
    assert not agent.policy.first_action({"vector": torch.rand(3, 4)}).any()
    take_moves()


def imitated_actions(agent, rows):
    """For each row, which actions of its chunk the imitation losses have a gradient for."""
    along, logits = agent.policy.critic.along, []
    agent.policy.critic.along = lambda *given: logits.append(along(*given)) or logits[-1]
    terms = agent.loss(agent.batch_of(rows))
    (gradient,) = torch.autograd.grad(terms["dominance"] + terms["margin"], logits[-1])
    return gradient.abs().sum((0, 3, 4)).view_as(rows.chunk).any(2)


def test_a_correction_is_imitated_only_as_far_as_the_operator_went_and_a_demonstration_holds_its_last_action():
    agent, pool = built(env=lambda: Endless(helped_steps=(3, 4)), margin=10)
    collect(agent, pool, 10)
    rows = agent.replay.sample(2000, 2000)
    imitated = imitated_actions(agent, rows)
    is_corrected = (rows.observation["vector"][:, 0] < 0) & (rows.demonstrated > 0)  # by its goal
    for memory in (slice(2000), slice(2000, None)):
        assert {*imitated[memory][is_corrected[memory]].sum(1).tolist()} == {1, 2}
    assert imitated[rows.observation["vector"][:, 0] > 0].all()
    take_moves()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_critic_that_has_diverged_makes_no_move(compiled):
    agent, pool = built(compiled=compiled, play=1)
    collect(agent, pool, 4, learn=True)
    take_moves()
    agent.policy.actor.advantage.head.bias.data.fill_(torch.nan)
    with pytest.raises(reverie.RunError, match="the policy's output"):
        collect(agent, pool, 1)


def test_demonstrations_that_go_further_than_an_inherited_critics_bins_widen_them_or_are_refused():
    def walks(speed):
        """Each target leads the pose by as much, so only the later actions of a chunk differ."""
        poses = np.float32(speed * np.arange(9)[:, None].repeat(2, 1))
        return [{"observations": {"goal": 0 * poses, "joints": poses}, "actions": poses[:-1] + STRIDE}]

    def reach_of(run):
        return reverie.load(run).module.reach

    settings = {"demo_rewards": "final", "compiled": False, "quiet": True}
    first = SMALL["cqn"] | {"learning_starts": 0, "chunk": 8, "relative_to": "joints", "pretrain_updates": 1}
    slow = reverie.train("cqn", arm(), demos=walks(0.002), steps=2, **first | settings)
    settings |= {"init_from": slow, "demos": walks(STRIDE), "steps": 2}
    with pytest.raises(reverie.InputError, match="--pretrain-updates"):
        reverie.train("cqn", arm(), **settings)
    fast = reverie.train("cqn", arm(), pretrain_updates=1, **settings)
    assert torch.equal(reach_of(fast)[0], reach_of(slow)[0])
    assert reach_of(fast)[-1].tolist() == pytest.approx([8 / 1.5] * 2, rel=1e-3)
    take_moves()


class Endless(PositionArm):
    """Its goal is out of reach, so a plan's place follows from the step."""

    def __init__(self, helped_steps=(), **_):
        super().__init__(is_hardware=False, length=1000, helped_steps=helped_steps)

    def reset(self, **options):
        super().reset(**options)
        self.goal = self.goal - 1.5
        return self.seen(), {}


def test_a_run_that_is_resumed_in_mid_chunk_equals_an_unbroken_one():
    settings = CHUNKS | {"demos": scripted(5), "pretrain_updates": 3, "steps": 40, "num_envs": 1, "log_every": 10}
    whole = train(Endless, "whole", "cqn", **settings)
    assert train(Endless, "cut", "cqn", on_metrics=lambda row: row.get("step") == 20, **settings).steps == 20
    assert_same_run(whole, reverie.resume("cut", quiet=True))
    take_moves()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    settings = {"chunk": 3, "hidden_sizes": (32,), "feature_size": 16, "n_atoms": 3, "levels": 2, "learning_rate": 0.01}
    out = tmp_path_factory.mktemp("arm") / "clone"
    return reverie.offline("cqn", scripted(60), updates=500, out=out, threads=1, quiet=True, **settings)


@pytest.mark.slow
def test_a_clone_reaches_its_goals_and_a_run_that_starts_from_it_keeps_its_chunks_and_its_limits(clone):
    assert reverie.evaluate(clone, env=PositionArm, episodes=20).success_rate >= 0.7
    take_moves()
    settings = {"steps": 30, "demos": scripted(5), "compiled": False, "quiet": True}
    run = reverie.train("cqn", PositionArm, init_from=clone, real_time=True, **settings)
    commands, poses, _ = take_moves()
    assert np.abs(commands - poses).max() <= 1.5 * STRIDE + 1e-5
    before, after = (reverie.load(each).module for each in (clone, run))
    assert torch.equal(before.reach, after.reach)
    assert (after.config.chunk, after.config.play) == (3, 3)


@pytest.mark.slow
def test_an_export_carries_the_pending_commands(clone):
    pytest.importorskip("onnxruntime")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/run_onnx.py"))
    controller = example["Controller"](str(reverie.export(clone, out="policy.onnx", quiet=True)))
    policy, env = reverie.load(clone), PositionArm()
    seen = env.reset(seed=1)[0]
    for step in range(5):
        action = controller({f"observation.{key}": each[None] for key, each in seen.items()})["action"][0]
        np.testing.assert_allclose(action, policy(seen), atol=1e-4)
        assert controller.memory["memory.left"] == 2 - step % 3
        seen = env.step(action)[0]
    about = controller.session.get_modelmeta().custom_metadata_map
    assert json.loads(about["chunk"]) == {"planned": 3, "played": 3}
    assert policy.inspect(seen).q_values.shape == (2, 6, 5)
    take_moves()

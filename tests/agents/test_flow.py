"""The flow agent, and the blocks for chunks of actions."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, collect, flat_weights, make_agent, shake, table
from position_arm import STRIDE, PositionArm, scripted, take_moves
from toy_envs import Toy

import reverie
from reverie import extend
from reverie.agents.chunk_policy import LEFT, PENDING
from reverie.agents.components.carried import CarriedState
from reverie.agents.flow.config import FlowConfig
from reverie.core.demonstration import Demonstration
from reverie.storage.offline_plan import plan_offline
from reverie.storage.plan import plan_new_run

CLONE = {"width": 48, "depth": 2, "batch_size": 64, "learning_rate": 0.01}
QUICK = CLONE | {"hidden_sizes": (32,)}


class Counter(Toy):
    """Shows its step, and pays that."""

    observation_space = spaces.Box(0, 9, (1,))

    def __init__(self):
        super().__init__(continuous=True)

    def observe(self):
        return np.float32([self.t])

    def outcome(self, action):
        return float(self.t), self.t == 5, False


def built(env=Counter, *, num_envs=1, has_demos=False, inherits=False, compiled=False, **settings):
    config = FlowConfig(**SMALL["flow"] | {"learning_starts": 0, "gamma": 0.5, "batch_size": 64} | settings)
    facts = {"has_demos": has_demos, "inherits": inherits}
    return make_agent(extend.Flow, config, env, num_envs=num_envs, compiled=compiled, **facts)


def counted(first, steps=5, *, rewards=1.0):
    """Its actions count up from `first`, in hundredths."""
    actions = np.float32(first + np.arange(steps))[:, None] / 100
    seen = {"vector": np.float32(np.arange(steps + 1))[:, None]}
    return Demonstration(seen, actions, rewards * np.arange(1.0, steps + 1), True)


def one_step_episodes(actions, rewards=None):
    paid = [{} if rewards is None else {"rewards": [reward]} for reward in (actions if rewards is None else rewards)]
    return [
        {"obs": np.zeros((2, 1)), "actions": [[action]], "terminated": [1]} | more
        for action, more in zip(actions, paid, strict=True)
    ]


def first_actions(run, *, greedy, count=1000):
    return reverie.load(run, seed=0).batch(np.zeros((count, 1)), greedy=greedy)[:, 0]


# Replay


@pytest.mark.parametrize("chunk", [1, 4])
def test_neither_a_chunk_nor_its_return_crosses_an_episodes_end(chunk):
    agent, _ = built(has_demos=True, chunk=chunk, play=chunk, n_steps=chunk)
    agent.learn_from([counted(10), counted(50)])
    batch = agent.replay.sample()
    steps = batch.observation["vector"][:, -1].long()
    assert set(steps.tolist()) == {0, 1, 2, 3, 4}
    for row, step in enumerate(steps.tolist()):
        length = min(chunk, 5 - step)
        assert batch.known[row].tolist() == [1] * length + [0] * (chunk - length)
        ahead = 100 * (batch.chunk[row, :, 0] - batch.action[row, 0])
        assert ahead.tolist() == pytest.approx(np.minimum(np.arange(chunk), length - 1), abs=1e-4)
        assert batch.returns[row] == sum(0.5**k * (step + 1 + k) for k in range(length))
        assert batch.discounts[row] == (0 if step + chunk >= 5 else 0.5**chunk)


def test_a_chunk_ends_at_the_latest_step_also_in_a_ring_that_has_wrapped():
    agent, pool = built(num_envs=2, buffer_size=32, n_steps=1)
    collect(agent, pool, 23)
    batch = agent.replay.sample(256)
    lengths = {
        (int(step), int(n)) for step, n in zip(batch.observation["vector"][:, -1], batch.known.sum(1), strict=True)
    }
    assert lengths == {(step, 5 - step) for step in range(5)} | {(step, 3 - step) for step in range(3)}


def test_a_chunk_of_position_targets_is_relative_to_the_pose_at_its_start():
    agent, _ = built(PositionArm, has_demos=True, demo_buffer_size=1000)
    shown = scripted()
    vectors = [np.hstack([each["observations"][key] for key in ("goal", "joints")]) for each in shown]
    agent.learn_from(
        [
            Demonstration({"vector": vector}, each["actions"] / 2, np.array(each["rewards"]), True)
            for vector, each in zip(vectors, shown, strict=True)
        ]
    )
    assert agent.policy.commands.is_relative
    batch = agent.replay.sample()
    targets = 2 * agent.policy.commands.unlimited(batch.chunk.transpose(0, 1), batch.observation).transpose(0, 1)
    followers = {
        seen.tobytes(): each["actions"][step:]
        for vector, each in zip(vectors, shown, strict=True)
        for step, seen in enumerate(vector)
    }
    for seen, found in zip(batch.observation["vector"][:, -4:].numpy(), targets, strict=True):
        expected = followers[seen.tobytes()][:6]
        np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-5)


# Learning


def test_an_unknown_action_changes_neither_the_loss_nor_any_gradient():
    agent, _ = built(has_demos=True, improve=False)
    agent.learn_from([counted(10, steps=3)])
    found, head = [], agent.policy.velocity.head[2]
    for padding in (0.0, 9.0):
        rows = agent.replay.sample(8)
        rows.observation, rows.known = {"vector": torch.ones(8, 1)}, torch.tensor([1.0, 1, 0, 0, 0, 0]).expand(8, 6)
        chunk = torch.where(rows.known[..., None] > 0, 0.3, padding)
        noisy = {"noise": torch.ones_like(chunk), "time": torch.full((8, 1), 0.5), "imitation": torch.ones(8)}
        features = agent.policy.features(rows.observation)
        batch = extend.FlowBatch(rows=rows, observation={}, features=features, chunk=chunk, known=rows.known, **noisy)
        found.append(torch.autograd.grad(agent.loss(batch)["flow"], head.weight)[0])
    assert torch.equal(*found)
    assert found[0].any(1).tolist() == [True, True, False, False, False, False]


def test_the_critics_terms_by_hand():
    agent, _ = built()
    numbers = {"q_values": [[1.0, 0], [3, 0]], "value": [1.0, 2], "target": [2.0, 1]}
    rows = extend.Batch({}, torch.device("cpu"))
    terms = agent.critic_loss(extend.FlowCriticBatch(rows=rows, **{k: torch.tensor(v) for k, v in numbers.items()}))
    assert {name: float(term) for name, term in terms.items()} == pytest.approx(
        {"q": (1 + 1 + 1 + 1) / 4, "value": (1 + 1) / 2}
    )


def test_the_critics_target_bootstraps_through_a_time_limit_within_a_chunk_and_not_through_a_termination():
    agent, _ = built(has_demos=True)
    timed_out = Demonstration({"vector": np.float32([[6], [7], [8]])}, np.zeros((2, 1), np.float32), np.ones(2), False)
    agent.learn_from([counted(10), timed_out])
    agent.target.register_forward_hook(lambda _, __, values: values + 0.25)  # and the online value is 0
    found, critic_loss = {}, agent.critic_loss

    def noting(batch):
        found.update(zip(batch.rows.observation["vector"][:, 0].tolist(), batch.target.tolist(), strict=True))
        return critic_loss(batch)

    agent.critic_loss = noting
    agent.make_update(agent.learn)
    unit = 5 + 4 / 2 + 3 / 4 + 2 / 8 + 1 / 16
    returns = {0: 1 + 2 / 2 + 3 / 4, 1: 2 + 3 / 2 + 4 / 4, 2: 3 + 4 / 2 + 5 / 4, 3: 4 + 5 / 2, 4: 5, 6: 1 + 1 / 2, 7: 1}
    discounts = {0: 1 / 8, 1: 1 / 8, 6: 1 / 4, 7: 1 / 2}
    assert found == pytest.approx({at: total / unit + 0.25 * discounts.get(at, 0) for at, total in returns.items()})


@pytest.mark.parametrize(
    ("settings", "updates", "is_corrected", "share", "flow_steps"),
    [
        ({"pretrain_updates": 100}, 25, False, 0.75, 4),
        ({"pretrain_updates": 100}, 100, False, 0.5 * 0.02, 1),
        ({"pretrain_updates": 100}, 100, True, 0.5 * 0.1, 4),
        ({"pretrain_updates": 100, "online_rate_share": 0.5}, 100, True, 0.5, 4),
        ({"inherits": True}, 0, False, 0.5 * 0.02, 1),
        ({}, 100, False, 0.5, 4),
    ],
)
def test_only_a_clone_learns_slowly_and_less_so_after_a_correction(settings, updates, is_corrected, share, flow_steps):
    agent, _ = built(has_demos=True, **settings)
    agent.learn_from([counted(10)])
    agent.steps, agent.updates, agent.scales.is_corrected = agent.setup.total_steps // 2, updates, is_corrected
    assert agent.scheduled_share() == pytest.approx(share)
    with_flow = []
    agent.traced = lambda *arguments: with_flow.append(arguments[-1]) or {}
    for _ in range(4):
        agent.make_update(agent.learn)
    assert sum(with_flow) == flow_steps


def test_a_correction_on_one_rank_counts_for_all(monkeypatch):
    agent, _ = built(has_demos=True)
    agent.learn_from([counted(10)])
    monkeypatch.setattr(type(agent.setup.ranks), "gather", lambda _, own: [own, 1.0])
    agent.make_update(agent.learn)
    assert agent.scales.is_corrected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"demos": one_step_episodes([0.5]), "learning_starts": 20}, "pretrain_updates is 30000 .* exclude each other"),
        ({"improve": False}, "this run has neither"),
        ({"play": 4, "n_steps": 5}, "n_steps must be at most play"),
        ({"n_steps": 0}, r"n_steps must be in \[1, 1000\]"),
    ],
)
def test_settings_with_which_it_would_not_learn_are_refused(settings, message):
    with pytest.raises(reverie.InputError, match=message):
        reverie.train("flow", Counter, steps=1, quiet=True, **settings)


def test_a_run_that_starts_from_a_clone_acts_as_that_does_unless_it_is_told_otherwise():
    acting = {"play": 2, "temperature": 0.2, "flow_steps": 3, "candidates": 5}
    demos = [{"obs": np.zeros((4, 1)), "actions": [[action]] * 3} for action in (-0.8, 0.8)]
    run = reverie.offline("flow", demos, updates=1, compiled=False, quiet=True, **QUICK | acting)
    for given in ({}, {"temperature": 1.0, "play": 3}):
        settings = {"init_from": str(run.path), "init_critic": False} | given
        config = plan_new_run("flow", Counter, None, settings)[0].agent
        assert {name: getattr(config, name) for name in acting} == acting | given
        assert config.n_steps == config.play


def test_the_critics_do_not_change_the_flow_and_get_nothing_from_demonstrations_without_rewards():
    flows, critics = [], []
    for rewards in (0.0, 1.0, -3.0):
        agent, _ = built(has_demos=True, n_steps=1, play=1, pretrain_updates=5)
        agent.learn_from([counted(10, rewards=rewards)])
        before = flat_weights(agent.policy.critics)
        torch.manual_seed(0)
        for _ in range(5):
            agent.make_update(agent.learn)
        flows.append(flat_weights(agent.policy.velocity))
        critics.append(not torch.equal(before, flat_weights(agent.policy.critics)))
    assert critics == [False, True, True]
    assert all(torch.equal(flows[0], each) for each in flows)


def test_the_critics_see_no_padding_where_an_episode_ends():
    agent, _ = built(has_demos=True)
    agent.learn_from([counted(10)])
    rows = agent.replay.sample()
    played, stored, known = (
        agent._played(rows, 64)[:, :3],
        agent.policy.standardised(rows.chunk)[:, :3],
        rows.known[:, :3],
    )
    assert not known.all()
    assert torch.equal((played - stored)[..., 0].abs() < 1e-5, known > 0)


def test_until_the_critics_warm_up_ends_or_where_they_disagree_the_first_draw_is_played():
    policy = built()[0].policy
    shake(policy, 0.5)
    seen, noise = {"vector": torch.randn(200, 1)}, torch.randn(policy.noise_shape(200))
    first, situations = policy.best_chunks(seen, noise[:, :1]), policy.situations(seen, policy.features(seen))
    torch.testing.assert_close(policy.best_chunks(seen, noise), first)
    policy.critic_updates += 3
    gains = (policy.q_values(situations, policy.best_chunks(seen, noise)) - policy.q_values(situations, first)).amin(0)
    is_kept = gains.abs() < 1e-4
    assert 0 < is_kept.sum() < 200
    assert (gains[~is_kept] > policy.config.margin).all()


def test_the_lens_finds_the_median_and_the_median_distance_from_it():
    lens, rows = built()[0].policy.lens, torch.tensor([-9.0, 0.3, 0.4, 0.5, 0.6, 0.7, 5])[:, None]
    for _ in range(1500):
        lens.follow(rows, torch.tensor(0.03))
    assert (float(lens.centre), float(lens.spread)) == pytest.approx((0.5, 0.2), abs=0.01)


def test_demonstrated_vectors_are_whitened_and_a_direction_that_they_never_use_is_left_as_it_is():
    agent, _ = built(PositionArm, has_demos=True, least_spread=0.02)
    first, second = np.random.default_rng(0).normal(size=(2, 2000)).astype(np.float32)
    vectors = np.stack([first, first + 0.3 * second, 0 * first, 0 * first], 1)
    agent.learn_from([Demonstration({"vector": vectors}, np.zeros((1999, 2), np.float32), np.zeros(1999), False)])
    prepared = agent.policy.prepare({"vector": torch.from_numpy(vectors)})["vector"]
    torch.testing.assert_close(prepared[:, :2].T.cov(), torch.eye(2), atol=0.05, rtol=0)
    torch.testing.assert_close(agent.policy.whitening[2:, 2:], torch.eye(2))


@pytest.mark.slow
def test_it_gives_both_modes_and_almost_nothing_between_them():
    run = reverie.offline("flow", one_step_episodes([-0.8, 0.8] * 50), updates=1000, quiet=True, chunk=4, **QUICK)
    actions = first_actions(run, greedy=False)
    assert min((actions < -0.6).mean(), (actions > 0.6).mean()) > 0.35
    assert (np.abs(actions) < 0.4).mean() < 0.04
    assert reverie.load(run).module.draws == 1


@pytest.mark.slow
def test_with_rewards_it_prefers_the_better_mode_offline():
    demos = one_step_episodes([-0.8, 0.8] * 50, [0, 1] * 50)
    run = reverie.offline("flow", demos, updates=400, critic_warmup=100, quiet=True, chunk=1, **QUICK)
    assert (first_actions(run, greedy=False) > 0.6).mean() > 0.95
    assert reverie.load(run).inspect([0]).value == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_online_it_comes_to_prefer_the_route_that_pays_even_with_one_candidate():
    class Fork(Counter):
        def outcome(self, action):
            return float(action == 1), True, False

    settings = {"pretrain_updates": 300, "steps": 600, "train_freq": 1, "critic_warmup": 50, "candidates": 1}
    settings["online_rate_share"] = 0.5
    demos = one_step_episodes([-0.8, 0.8] * 50)
    run = reverie.train("flow", Fork, demos=demos, chunk=1, eval_every=0, log_every=50, quiet=True, **QUICK | settings)
    returns = [float(row["episode_return"]) for row in table(run)]
    assert 0.3 < returns[0] < 0.7
    assert np.mean(returns[-4:]) > 0.75


# Acting


def test_it_plays_a_plan_open_loop_until_a_correction_or_a_reset():
    policy = built()[0].policy
    memory, seen, lefts = CarriedState(policy, 3), {"vector": np.zeros((3, 1), np.float32)}, []
    for step in range(4):
        memory.push({"vector": seen["vector"] + step})
        with torch.no_grad():
            commands = memory.command().copy()
        if step == 0:
            first_plan = memory.inputs[PENDING].copy()
        if step < 3:
            assert commands[0] == first_plan[0, step]
        if step == 1:
            assert (commands[1:] != first_plan[1:, step]).all()
        commands[1] += 0.1 * (step == 0)
        memory.record(commands)
        if step == 0:
            memory.restart(2)
        lefts.append(memory.arrays[LEFT].tolist())
    assert lefts == [[2, 0, 0], [1, 2, 2], [0, 1, 1], [2, 0, 0]]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_plans_only_when_due_unless_it_keeps_a_pace_and_acts_alike_either_way(compiled):
    actions, plans = [], []
    for is_paced in (False, True):
        agent, pool = built(compiled=compiled)
        agent.acting.is_warming_up, agent.acting.carried.is_paced = False, is_paced
        calls = []
        if not compiled:
            agent.policy.velocity.state.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        torch.manual_seed(0)
        collect(agent, pool, 10)
        actions.append(agent.replay.memory.arrays["actions"].copy())
        plans.append(len(calls))
    np.testing.assert_allclose(*actions, atol=1e-5)
    assert compiled or plans == [4, 10]  # at steps 0 and 3 of two episodes


def test_a_choose_that_drops_the_plan_is_refused():
    class Forgetful(extend.Flow):
        def choose(self, observation, noise):
            return super().choose(observation, noise)[0]

    with pytest.raises(reverie.InputError, match=r"must return the notes that policy\.follow gives"):
        reverie.train(Forgetful, Counter, steps=50, compiled=False, quiet=True, **SMALL["flow"])


def test_an_agent_of_ones_own_learns_and_plays_chunks():
    class Planner(extend.ChunkPolicy):
        def __init__(self, config, observations, actions):
            super().__init__(config, observations, actions)
            self.chunk = torch.nn.Parameter(torch.zeros(config.chunk, actions.size))

        def plan(self, observations, noise):
            return self.chunk.expand_as(noise[:, 0])

    class Copier(extend.Algorithm):
        config_class, policy_class = extend.ChunkConfig, Planner

        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.optimiser = torch.optim.SGD(self.policy.parameters(), 0.5)
            self.replay = extend.ChunkReplay(self)

        def choose(self, observation, noise):
            return self.policy.follow(observation, noise.normal(*self.policy.noise_shape(self.setup.num_envs)))

        def learn(self):
            rows = self.replay.sample()
            whole = rows.chunk[(rows.known[:, -1] * rows.demonstrated) > 0]
            self.minimise({"copy": (self.policy.chunk - whole.mean(0)).square().sum()}, rows)

    demos = [{"obs": np.zeros((4, 1)), "actions": [[0.1], [0.5], [0.9]], "rewards": [0, 0, 1], "terminated": [0, 0, 1]}]
    settings = {"chunk": 3, "play": 2, "pretrain_updates": 2, "steps": 6, "num_envs": 1, "eval_every": 0}
    policy = reverie.load(reverie.train(Copier, Counter, demos=demos, compiled=False, quiet=True, **settings))
    assert [policy([0])[0] for _ in range(4)] == pytest.approx([0.1, 0.5, 0.1, 0.5], abs=1e-5)


def test_play_is_half_the_chunk_by_default_and_never_more_than_it():
    config = plan_new_run("flow", "Pendulum-v1", None, {"chunk": 6})[0].agent
    assert (config.play, config.n_steps) == (3, 3)
    with pytest.raises(reverie.InputError, match="play must be at most chunk, got 7 and 6"):
        plan_new_run("flow", "Pendulum-v1", None, {"chunk": 6, "play": 7})


def test_a_wider_range_leaves_its_plans_the_same_commands():
    policy = built()[0].policy
    inputs, noise = {"vector": torch.ones(1, 1)}, torch.randn(policy.noise_shape(1))
    policy.spread.fill_(0.02)
    before = policy.plan(inputs, noise)
    policy.follow_range(np.float32([0.5]), np.float32([0.2]))
    torch.testing.assert_close(policy.plan(inputs, noise), 0.5 * before + 0.2)


@pytest.fixture(scope="module")
def arm_clone(tmp_path_factory):
    out = tmp_path_factory.mktemp("arm") / "clone"
    return reverie.offline("flow", scripted(60), updates=1000, improve=False, chunk=8, out=out, quiet=True, **CLONE)


@pytest.mark.slow
def test_a_clone_of_position_targets_reaches_its_goals_and_keeps_its_inputs_scale_online(arm_clone):
    assert reverie.evaluate(arm_clone, env=PositionArm, episodes=20).success_rate >= 0.7
    take_moves()
    settings = {"steps": 60, "demos": scripted(5), "compiled": False, "quiet": True, "batch_size": 8}
    run = reverie.train("flow", PositionArm, init_from=arm_clone, real_time=True, **settings)
    commands, poses, _ = take_moves()
    assert np.abs(commands - poses).max() <= 1.5 * STRIDE + 1e-5
    before, after = (reverie.load(each).module for each in (arm_clone, run))
    assert torch.equal(before.normalizer.shift, after.normalizer.shift)
    assert (after.config.chunk, after.config.play) == (8, 4)


@pytest.mark.slow
def test_an_export_carries_the_pending_commands_and_the_noise(arm_clone):
    pytest.importorskip("onnxruntime")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/run_onnx.py"))
    controller = example["Controller"](str(reverie.export(arm_clone, out="policy.onnx", quiet=True)))
    policy, env = reverie.load(arm_clone), PositionArm()
    seen = start = env.reset(seed=1)[0]

    def exported(seen):
        return controller({f"observation.{key}": each[None] for key, each in seen.items()})["action"][0]

    for step in range(6):
        action = exported(seen)
        np.testing.assert_allclose(action, policy(seen), atol=1e-4)
        assert (controller.memory["memory.left"], controller.memory["memory.plans"]) == (3 - step % 4, 1 + step // 4)
        seen = env.step(action)[0]
    controller.executed({"action": seen["joints"]})
    exported(seen)
    assert controller.memory["memory.plans"] == 3
    plans = []
    for noise in (0, 5):
        controller.reset(noise)
        exported(start)
        plans.append(controller.memory["memory.pending"])
    assert not np.array_equal(*plans)
    about = controller.session.get_modelmeta().custom_metadata_map
    assert json.loads(about["chunk"]) == {"planned": 8, "played": 4}
    take_moves()


def test_clips_that_are_shorter_than_a_played_chunk_are_refused():
    agent, _ = built(has_demos=True, chunk=16, play=8, n_steps=8)
    with pytest.raises(reverie.InputError, match="--chunk 4 --play 4"):
        agent.learn_from([replace(counted(10, steps=steps), terminated=False) for steps in [4] * 100 + [9]])
    agent.learn_from([counted(10, steps=4)] * 10)


@pytest.mark.parametrize("setting", [{"gamma": 0.9}, {"critic_warmup": 4}, {"critic_learning_rate": 0.01}])
def test_the_critics_settings_need_rewards_offline(setting, tmp_path):
    usual = {"chunk": 1, "updates": 1, "width": 8, "quiet": True} | setting
    with pytest.raises(reverie.InputError, match="needs rewards in the data"):
        reverie.offline("flow", one_step_episodes([0.1, 0.2] * 5), out=tmp_path / "none", **usual)
    reverie.offline("flow", one_step_episodes([0.1, 0.2] * 5, [1, 0] * 5), out=tmp_path / "paid", **usual)


@pytest.mark.parametrize(("loss", "jitter"), [(0.25, 0.4), (0.05, 0.1)])
def test_jitter_fades_once_the_observation_settles_the_chunk(loss, jitter):
    class Settled(extend.Flow):
        def loss(self, batch):
            return {"flow": 0 * super().loss(batch)["flow"] + loss}

    config = FlowConfig(**SMALL["flow"] | {"learning_starts": 0, "improve": False})
    agent, _ = make_agent(Settled, config, Counter, has_demos=True, compiled=False)
    agent.learn_from([counted(10)])
    agent.make_update(agent.learn)
    assert agent.scales.error == pytest.approx(0.99 + 0.01 * loss)
    for _ in range(2000):
        agent.scales.follow_error(loss)
    assert agent.scales.jitter == pytest.approx(jitter)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("loss", "jitter"), [(0.25, 0.4), (0.01, 0.02)])
def test_an_inherited_flow_gets_the_jitter_that_suits_its_loss_at_once(loss, jitter, compiled):
    class Settled(extend.Flow):
        def gradient_step(self, rows, *switches):
            super().gradient_step(rows, *switches)
            rows.metrics["loss_flow"] = 0 * rows.metrics["loss_flow"] + loss

        def _jitter(self, observation, own, most):
            self.policy.return_unit.copy_(most)  # unused without critics
            return super()._jitter(observation, own, most)

    config = FlowConfig(**SMALL["flow"] | {"learning_starts": 0, "improve": False})
    agent, _ = make_agent(Settled, config, Counter, has_demos=True, inherits=True, compiled=compiled)
    agent.learn_from([counted(10)])
    used = []
    for _ in range(4):
        agent.make_update(agent.learn)
        used.append(float(agent.policy.return_unit))
    assert used == pytest.approx([0, jitter, jitter, jitter])


def test_updates_without_demonstrations_do_not_fade_the_jitter_of_later_corrections():
    agent, pool = built()
    collect(agent, pool, 20)
    agent.make_update(agent.learn)
    assert agent.scales.error == 1


@pytest.mark.parametrize(("steps", "updates"), [(10, 5000), (2559, 10_000), (9000, 30_000)])
def test_an_offline_runs_length_follows_its_data(steps, updates):
    demos = [{"obs": np.zeros((steps + 1, 1)), "actions": np.linspace(-1, 1, steps)[:, None]}]
    plan, _ = plan_offline("flow", {"demos": demos}, updates=None, held_out=0, image_size=None)
    assert plan.agent.pretrain_updates == updates

"""CQN's action code, losses and memories against hand-computed values, and what it learns on known environments."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from cqn_by_levels import ByLevels
from gymnasium import spaces
from helpers import assert_same_next_update, collect, make_agent, needs_gpu, shake, table, train
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Bandit, Constant, Corridor, Handover, Match, Sampled, Toy

import reverie
from reverie.agents.cqn.algorithm import CQN, imitation_losses
from reverie.agents.cqn.config import CQNConfig
from reverie.core.demonstration import Demonstration
from reverie.extend import Batch
from reverie.maths import zoom
from reverie.nn.augmentation import random_shift
from reverie.storage.plan import plan_new_run

ZERO = np.zeros(2, np.float32)
ARM = spaces.Box(-1, 1, (3,))
CAMERAS = spaces.Dict(
    front=spaces.Box(0, 255, (24, 30, 3), np.uint8), wrist=spaces.Box(0, 255, (3, 16, 16), np.uint8), joints=ARM
)
TINY = {"learning_starts": 12, "batch_size": 8, "demo_batch_size": 4, "hidden_sizes": (16, 16), "feature_size": 8}
TINY |= {"buffer_size": 200, "demo_buffer_size": 200}


@given(st.lists(st.floats(-1, 1, width=32), min_size=1), st.integers(1, 4), st.integers(2, 9))
def test_actions_round_trip_within_half_the_finest_bin_through_nested_intervals(values, levels, bins):
    actions = torch.tensor([values])
    code = zoom.encode(actions, levels, bins)
    for level, centres in enumerate(zoom.centres_along(code, bins)):
        assert (centres - actions).abs().max() <= bins**-level + 1e-6
    assert torch.equal(zoom.encode(zoom.snap(actions, levels, bins), levels, bins), code)


def test_the_action_code_by_hand():
    code = zoom.encode(torch.tensor([[-1.0, 1.0, 0.3, 7]]), 3, 5)
    assert code[:, 0].T.tolist() == [[0, 0, 0], [4, 4, 4], [3, 1, 1], [4, 4, 4]]
    assert zoom.centres_along(code, 5)[:, 0, 2].tolist() == pytest.approx([0, 0.4, 0.32, 0.304])


def test_the_demonstration_losses_by_hand():
    probabilities = torch.tensor([[0.5, 0.5, 0], [0.2, 0.3, 0.5], [0.5, 0.5, 0], [0.9, 0, 0.1]])
    dominance, margin = imitation_losses(probabilities, torch.tensor(0), torch.tensor([0.0, 1, 2]), 0.1)
    # F* = (.5, 1, 1), against (.2, .5, 1), itself, and (.9, .9, 1); Q* = .5, against 1.3, .5 and .2.
    assert dominance.item() == pytest.approx((0.3 + 0.5 + 0 + 0.1) / 4)
    assert margin.item() == pytest.approx((0.9 + 0.1 + 0) / 4)


def test_a_shift_moves_whole_pixels_and_repeats_the_border():
    images = torch.arange(12, dtype=torch.uint8).reshape(1, 1, 3, 4).repeat(2, 2, 1, 1)
    shifted = random_shift(images, 1, torch.tensor([[0.5, 0.5], [0.0, 0.99]]))
    assert torch.equal(shifted[0], images[0])
    assert shifted[1].tolist() == [[[1, 2, 3, 3], [1, 2, 3, 3], [5, 6, 7, 7]]] * 2


def agent_for(env, *, demos=(), device="cpu", kind=CQN, compiled=False, **settings):
    facts = {"has_demos": bool(demos), "device": device, "compiled": compiled}
    agent, pool = make_agent(kind, CQNConfig(**(TINY | settings)), env, **facts)
    if demos:
        layout = pool.observation_layout
        episodes = [
            Demonstration(layout.zeros(len(rows) + 1), np.array(rows, np.float32), np.ones(len(rows)), True)
            for rows in demos
        ]
        agent.learn_from(episodes)
    return agent, pool


def next_batch(agent):
    return agent.batch_of(agent.replay.sample(agent.config.batch_size, agent.config.demo_batch_size))


def gradients_of(agent, loss):
    trained = [parameter for parameter in agent.policy.parameters() if parameter.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained, retain_graph=True)])


def test_the_losses_start_at_their_known_values():
    agent, pool = agent_for(lambda: Sampled(CAMERAS, ARM), demos=[[[0.5, 0, 0]]], v_min=0, v_max=10, train_freq=1000)
    collect(agent, pool, 8, learn=True)
    terms = agent.loss(batch := next_batch(agent))
    assert [term.item() for term in terms.values()] == pytest.approx([math.log(51), 0, 0.01 * 4 / 5], abs=1e-6)
    assert [batch.metrics[f"q_level_{level}"].item() for level in range(3)] == pytest.approx([5] * 3)
    assert not any(each.any() for each in torch.autograd.grad(sum(terms.values()), agent.policy.encoder.parameters()))
    greedy = [agent.act(pool.observations)[:, 0] for _ in range(30)]
    assert np.std(greedy) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seen", "demos", "settings"),
    [
        (ARM, (), {}),
        (ARM, (), {"batch_size": 128, "hidden_sizes": (64,), "n_atoms": 51}),  # enough work to be grouped by their bins
        (ARM, [[[0.5, -0.2, 0.9]] * 4], {"levels": 2, "bins": 4, "n_steps": 1}),
        (CAMERAS, [[[0.5, -0.2, 0.9]] * 4], {"frame_stack": 2, "image_encoder": "manipulation"}),
        (CAMERAS["front"], (), {"image_encoder": "control", "v_min": -0.1, "v_max": 0.1}),
    ],
)
def test_batched_levels_equal_level_by_level_in_losses_and_gradients(seen, demos, settings):
    agent, pool = agent_for(lambda: Sampled(seen, ARM), demos=demos, **settings)
    collect(agent, pool, 8, learn=True)
    shake(agent.policy, 0.1)
    batch = next_batch(agent)
    twin = dataclasses.replace(batch, rows=Batch({}, "cpu"))
    fast, plain = agent.loss(batch), ByLevels.loss(agent, twin)
    torch.testing.assert_close((fast, batch.metrics), (plain, twin.metrics), rtol=1e-4, atol=1e-6)
    for name in plain if demos else ["td"]:
        expected = gradients_of(agent, plain[name])
        assert expected.any()
        torch.testing.assert_close(
            gradients_of(agent, fast[name]), expected, rtol=1e-3, atol=1e-5 * float(expected.abs().max())
        )
    if demos:
        unflagged = agent.loss(dataclasses.replace(batch, demonstrated=torch.zeros(12)))
        assert not gradients_of(agent, unflagged["dominance"] + unflagged["margin"]).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("demos", "settings"),
    [
        ((), {}),
        (
            (),
            {
                "batch_size": 1,
                "levels": 1,
                "bins": 2,
                "n_atoms": 2,
                "hidden_sizes": (5,),
                "normalize_observations": False,
            },
        ),
        ((), {"batch_size": 70, "v_min": -0.1, "v_max": 0.1, "frame_stack": 2, "hidden_sizes": (9, 20, 7)}),
        ((), {"batch_size": 128, "hidden_sizes": (64,), "seen": CAMERAS}),
        ([[[0.5, -0.2, 0.9]] * 4], {"dominance_weight": 0, "margin": 0.3, "weight_decay": 10, "act_with_target": True}),
        ([[[0.5, -0.2, 0.9]] * 4], {"td_weight": 0, "margin_weight": 0, "dominance_weight": 3, "bins": 4}),
        ([[[0.5, -0.2, 0.9]] * 4], {"relative_margin": True, "v_min": -900, "v_max": 100}),
    ],
)
def test_the_tape_acts_and_learns_as_level_by_level_does(demos, settings):
    seen = settings.pop("seen", ARM)
    (agent, pool), (plain, _) = (
        agent_for(lambda: Sampled(seen, ARM), demos=demos, kind=kind, compiled=kind is CQN, **settings)
        for kind in (CQN, ByLevels)
    )
    collect(agent, pool, 8, learn=True)
    shake(agent.policy, 0.1)
    assert_same_next_update(agent, plain)
    plain.policy.load_state_dict(agent.policy.state_dict())  # their acting has the same state since that update
    np.testing.assert_allclose(*(each.act(pool.observations) for each in (agent, plain)), atol=1e-6)
    assert agent.setup.backend.name == "tape"


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.filterwarnings("error")
def test_weights_that_are_not_finite_stop_acting_and_learning(compiled):
    agent, pool = make_agent(CQN, CQNConfig(**TINY), lambda: Sampled(ARM, ARM), compiled=compiled)
    collect(agent, pool, 8, learn=True)
    agent.policy.critic.value.head.weight.data[-1] = math.inf
    for call in (lambda: agent.act(pool.observations), agent.learn):
        with pytest.raises(reverie.RunError, match="finite"):
            call()


def test_the_target_follows_by_polyak_averaging_and_only_matrices_decay():
    agent, pool = agent_for(lambda: Sampled(ARM, ARM), tau=0.25, weight_decay=100, td_weight=0, train_freq=3)
    policy = agent.policy
    before = {name: tensor.clone() for name, tensor in policy.critic.named_parameters()}
    collect(agent, pool, 5, learn=True)
    assert agent.updates == 1
    for name, old in before.items():
        new = old * (1 - 100 * 5e-4) if old.ndim > 1 else old
        torch.testing.assert_close(policy.critic.get_parameter(name).data, new)
        torch.testing.assert_close(policy.target.get_parameter(name).data, 0.75 * old + 0.25 * new)


def test_actions_are_scaled_to_the_demonstrations_and_snapped():
    agent, pool = agent_for(lambda: Sampled(ARM, ARM), demos=[[[-0.5, 0.0, 1.0], [0.25, 0.0, 0.5]]])
    assert agent.policy.commands.own_low.tolist() == pytest.approx([-0.6, -0.05, 0.4])
    assert agent.policy.commands.own_high.tolist() == pytest.approx([0.3, 0.05, 1.0])
    cells = (agent.act(pool.observations) - [-0.6, -0.05, 0.4]) / [0.9, 0.1, 0.6] * 125
    np.testing.assert_allclose(cells % 1, 0.5, atol=1e-3)


@pytest.mark.parametrize("always_bootstrap", [False, True])
def test_a_success_joins_the_demonstrations_whole_with_its_termination(always_bootstrap):
    agent, pool = agent_for(
        lambda: Corridor(continuous=True), demos=[[[0.5]]], n_steps=1, gamma=0.5, always_bootstrap=always_bootstrap
    )
    collect(agent, pool, 5)  # one success of three steps in each environment, and two steps more
    demos = agent.replay.demos.sample(np.full(10, 0.5), 0.0)
    assert (agent.successes.added, agent.replay.demos.tree[1]) == (3, 10)
    assert demos.observations["vector"][1:4].argmax(1).tolist() == [0, 1, 2]
    assert demos.discounts[:4].tolist() == ([0.5] * 4 if always_bootstrap else [0, 0.5, 0.5, 0])
    assert demos.actions[:, -1].all()
    assert agent.replay.memory.sample(np.full(16, 0.5), 0.0).actions[:, -1].sum() == 10


def test_a_failure_does_not_join_them():
    agent, pool = agent_for(lambda: Constant(continuous=True), demos=[[[0.5]]])
    collect(agent, pool, 12)
    assert agent.replay.demos.tree[1] == 1


def learn(env, steps=1200, **settings):
    usual = {"learning_starts": 100, "learning_rate": 5e-3, "hidden_sizes": (32,), "feature_size": 16, "tau": 0.1}
    fixed = {"steps": steps, "out": "run", "eval_every": 0, "threads": 1, "quiet": True, "batch_size": 32}
    return reverie.load(reverie.train("cqn", env, **fixed, **(usual | settings)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "gamma", "states", "values"),
    [
        (lambda: Constant(continuous=True), 0.8, [ZERO], [5]),
        (lambda: Constant(length=1, ending="terminated", continuous=True), 0.8, [ZERO], [1]),
        (lambda: Handover(continuous=True), 0.5, [0, 1], [1, 2]),
        (lambda: Corridor(continuous=True), 0.5, [0, 1, 2], [0.25, 0.5, 1]),
    ],
    ids=["time limit", "termination", "true last observation", "discounting"],
)
def test_known_values(env, gamma, states, values):
    policy = learn(env, gamma=gamma)
    assert [policy.inspect(state).value for state in states] == pytest.approx(values, rel=0.04, abs=0.02)


@pytest.mark.slow
def test_the_greedy_action_approaches_a_bandits_best():
    policy = learn(Bandit, steps=2000, noise_std_end=0.2)
    assert np.abs((policy(ZERO) - Bandit.best) / [4, 0.5]).max() < 0.12
    assert policy.inspect(ZERO).q_values.shape == (3, 2, 5)


@pytest.mark.slow
def test_learns_from_a_camera():
    policy = learn(lambda: Match(image=(24, 24, 3), continuous=True), steps=400, learning_rate=2e-3, frame_stack=1)
    assert [policy(Match(image=(24, 24, 3)).show(cue))[0] > 0 for cue in (0, 1)] == [False, True]


@pytest.mark.slow
def test_a_hundred_action_dimensions_work():
    class Wide(Toy):
        action_space = spaces.Box(-1, 1, (100,))

        def outcome(self, action):
            return float(action[37] > 0.2), True, False

    policy = learn(lambda: Wide(), steps=600, n_atoms=11, noise_std_end=0.5)
    assert policy(ZERO).shape == (100,)
    assert policy(ZERO)[37] > 0.2


def test_each_loss_and_level_is_logged():
    row = table(train(Toy, "run", "cqn", levels=2))[-1]
    assert all(
        row[name] for name in ("td_loss", "dominance_loss", "margin_loss", "q_level_0", "q_level_1", "demo_share")
    )


def test_discrete_actions_are_refused_with_a_pointer():
    with pytest.raises(reverie.InputError, match=r"needs continuous actions.*rainbow"):
        train("CartPole-v1", "run", "cqn")


@needs_gpu
def test_cuda_agrees_with_the_cpu():
    results = []
    for device in ("cpu", "cuda"):
        agent, pool = agent_for(lambda: Sampled(CAMERAS, ARM), demos=[[[0.5, 0, 0]]], device=device, compiled=True)
        collect(agent, pool, 6, learn=True)
        results.append(agent.take_metrics()["td_loss"])
    assert results[1] == pytest.approx(results[0], rel=1e-2)


def test_without_a_warm_up_the_normaliser_catches_up_quickly():
    agent, pool = agent_for(lambda: Toy(continuous=True), learning_starts=0, train_freq=1000)
    collect(agent, pool, 33, learn=True)
    assert agent.policy.normalizer.moments.count == 72  # 9 rows when the first window is whole, then doubled thrice
    assert agent.policy.normalizer.scale.tolist() == pytest.approx([3**0.5] * 2, rel=0.2)  # of U(-1, 1)


@pytest.mark.parametrize(
    ("joints", "given", "atoms"),
    [(8, {}, 51), (28, {}, 15), (60, {}, 11), (28, {"n_atoms": 51}, 51), (28, {"preset": "control"}, 51)],
)
def test_with_many_joints_it_has_fewer_atoms_by_default(joints, given, atoms):
    box = spaces.Box(-1, 1, (joints,))
    assert plan_new_run("cqn", lambda: Sampled(box, box), None, given)[0].agent.n_atoms == atoms


def shown(rewards, terminated=False):
    """An episode of a `Bandit`'s shape that holds one action."""
    actions = np.full((len(rewards), 2), -0.8, np.float32)
    return Demonstration({"vector": np.zeros((len(rewards) + 1, 2), np.float32)}, actions, rewards, terminated)


@pytest.mark.parametrize(
    ("episode", "fraction", "goes_on"),
    [
        (shown(-np.arange(9.0)), 0.5, False),
        (shown(-np.arange(9.0), terminated=True), 0.5, False),
        (shown(-np.arange(9.0)), 1.0, True),
        (shown(np.arange(9.0), terminated=True), 0.5, True),
        (shown(np.eye(9)[4] - 1), 0.5, True),
    ],
    ids=["dense", "a fall", "all the run", "a final prize", "sparse"],
)
def test_imitation_ends_only_where_the_rewards_can_guide_it(episode, fraction, goes_on):
    config = CQNConfig(**TINY, imitation_fraction=fraction)
    agent, pool = make_agent(CQN, config, Bandit, has_demos=True, compiled=False, total_steps=48)
    agent.learn_from([episode])
    collect(agent, pool, 8, learn=True)
    assert agent.take_metrics()["demo_share"] > 0
    collect(agent, pool, 10, learn=True)
    metrics = agent.take_metrics()
    assert bool(metrics["demo_share"]) == bool(metrics["dominance_loss"] or metrics["margin_loss"]) == goes_on


def test_a_final_prize_prolongs_imitation_with_a_warning_even_if_it_always_bootstraps():
    config, warnings = CQNConfig(**TINY, imitation_fraction=0.0, always_bootstrap=True), []
    agent, pool = make_agent(CQN, config, Bandit, has_demos=True, compiled=False, warn=warnings.append)
    agent.learn_from([shown(np.arange(9.0), terminated=True)])
    collect(agent, pool, 1)
    assert not agent.imitation.is_over
    assert sum("imitation_fraction" in each for each in warnings) == 1


def test_the_end_of_imitation_is_followed_on_the_tape_and_after_a_resume():
    config = CQNConfig(**TINY, imitation_fraction=0.5)
    (tape, pool), (eager, _) = (
        make_agent(CQN, config, Bandit, has_demos=True, compiled=compiled, total_steps=48) for compiled in (True, False)
    )
    tape.learn_from([shown(-np.arange(9.0))])
    collect(tape, pool, 12, learn=True)
    assert_same_next_update(tape, eager)
    assert (tape.setup.backend.name, eager.imitation.is_over) == ("tape", True)


def test_demonstrations_take_nothing_from_classic_control():
    clone = train("Pendulum-v1", "run", "cqn", steps=16, learning_starts=12)
    reverie.record(clone, episodes=1, out="demos", quiet=True)
    alone, helped = (plan_new_run("cqn", "Pendulum-v1", None, given)[0] for given in ({}, {"demos": "demos"}))
    assert helped.agent == dataclasses.replace(alone.agent, train_freq=1, imitation_fraction=0.3)

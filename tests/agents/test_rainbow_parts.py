"""Rainbow's maths, networks, exploration, support and RND, against hand-computed values and invariants."""

import copy
import dataclasses
import math
import types

import numpy as np
import pytest
import torch
from explorations import chosen_by, strategy
from gymnasium import spaces
from helpers import collect, flat_weights, layout_of, make_agent, table, train
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Constant, Match, Sampled, Toy

import reverie
from reverie.agents.components.support_range import RewardSurvey
from reverie.agents.rainbow.algorithm import Rainbow, RainbowBatch
from reverie.agents.rainbow.config import RainbowConfig
from reverie.agents.rainbow.exploration import soft_policy
from reverie.agents.rainbow.networks import QNetwork
from reverie.extend import Batch
from reverie.maths.categorical import project
from reverie.memory.replay_kernels import TRUNCATED
from reverie.nn.noisy import NoisyLinear

SUPPORT = torch.linspace(-2, 2, 5)
QUICK = {"learning_starts": 12, "batch_size": 8, "hidden_sizes": (16,)}


def test_projection_by_hand():
    probabilities = torch.tensor([[0.0, 0, 0.5, 0, 0.5]]).repeat(4, 1)
    projected = project(probabilities, torch.tensor([0.0, 0.25, 0.25, 9]), torch.tensor([1.0, 0.5, 0, 1]), SUPPORT)
    assert projected.tolist() == [
        [0, 0, 0.5, 0, 0.5],  # every atom lands on an atom
        [0, 0, 0.375, 0.5, 0.125],  # 0 -> 0.25 and 2 -> 1.25, each split 3:1
        [0, 0, 0.75, 0.25, 0],  # terminal: all at 0.25
        [0, 0, 0, 0, 1],  # clipped
    ]


@given(st.integers(0, 1000), st.floats(-1, 1), st.floats(0, 0.5))
def test_projection_is_a_distribution_that_keeps_the_mean(seed, reward, discount):
    probabilities = torch.randn(1, 5, generator=torch.Generator().manual_seed(seed)).softmax(1)
    projected = project(probabilities, torch.tensor([reward]), torch.tensor([discount]), SUPPORT)
    assert projected.min() >= 0
    assert projected.sum().item() == pytest.approx(1, abs=1e-6)
    assert (projected @ SUPPORT).item() == pytest.approx(reward + discount * (probabilities @ SUPPORT).item(), abs=1e-5)


def loss_of(config, **fields):
    agent, _ = make_agent(Rainbow, dataclasses.replace(config, n_atoms=5), Toy)
    agent.policy.support.copy_(SUPPORT)
    batch = RainbowBatch(rows=Batch({}, "cpu"), observation={}, next_observation={}, **fields)
    return agent.loss(batch)["td"], batch.priorities


def test_huber_loss_and_double_q_by_hand():
    loss, priorities = loss_of(
        RainbowConfig(distributional=False),
        outputs=torch.tensor([[9.0, 2.5], [0, 9]])[..., None],
        action=torch.tensor([1, 0]),
        returns=torch.tensor([1.0, 1]),
        discounts=torch.tensor([0.5, 0.25]),
        target_outputs=torch.tensor([[2.0, 100], [100, 8]])[..., None],
        next_policy=strategy("noisy").followed(torch.tensor([[5.0, 1], [0, 1]]), None, None)[0],  # the online choice
        weights=torch.tensor([1.0, 0.5]),
    )
    assert priorities.tolist() == [0.5, 3]  # |2.5 - (1 + 0.5*2)| and |0 - (1 + 0.25*8)|
    assert loss.item() == (0.125 + 0.5 * 2.5) / 2


def test_kl_and_cross_entropy_differ_by_the_targets_entropy_and_share_a_gradient():
    found = []
    for name in ("kl", "cross_entropy"):
        outputs = torch.zeros(1, 1, 5, requires_grad=True)
        terminal = {"returns": torch.tensor([0.5]), "discounts": torch.zeros(1), "target_outputs": torch.zeros(1, 1, 5)}
        only = {"action": torch.tensor([0]), "next_policy": torch.ones(1, 1), "weights": torch.ones(1)}
        loss, priorities = loss_of(RainbowConfig(priority_loss=name), outputs=outputs, **terminal, **only)
        loss.backward()
        found.append(priorities.item())
        assert outputs.grad.flatten().tolist() == pytest.approx([0.2, 0.2, -0.3, -0.3, 0.2])
    assert found == pytest.approx([math.log(5) - math.log(2), math.log(5)])


@pytest.mark.parametrize("beta", [0.001, 1.0, 100.0])
def test_mirls_policy_less_its_cost_is_the_soft_value(beta):
    q_values, prior = torch.tensor([[1.0, 0.5, -3]]), torch.tensor([0.2, 0.7, 0.1], dtype=torch.float64)
    policy, cost = soft_policy(q_values, prior, torch.tensor(beta, dtype=torch.float64))
    soft_value = math.log(sum(p * math.exp(beta * q) for p, q in zip(prior.tolist(), [1, 0.5, -3], strict=True))) / beta
    assert ((policy * q_values).sum() - cost).item() == pytest.approx(soft_value, abs=1e-6)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_noisy_layer_is_the_papers(rows):
    layer, inputs, noise = NoisyLinear(4, 2, 0.5), torch.randn(rows, 4), torch.randn(6)
    assert (layer.weight_sigma == 0.25).all()
    weight = layer.weight + layer.weight_sigma * torch.outer(noise[4:], noise[:4])
    torch.testing.assert_close(layer(inputs, noise), inputs @ weight.T + layer.bias + layer.bias_sigma * noise[4:])
    silent = NoisyLinear(4, 2, 0.0)
    assert torch.equal(silent(inputs, noise), silent(inputs))


def network_for(space, options=6, **settings):
    return QNetwork(RainbowConfig(**settings), layout_of(space), options)


@torch.no_grad()
def test_a_constant_added_to_every_advantage_changes_nothing():
    network, inputs = network_for(Toy.observation_space), {"vector": torch.randn(3, 2)}
    before = network(inputs)
    network.advantage.output.bias += torch.randn(51).repeat(6)
    torch.testing.assert_close(network(inputs), before)


@pytest.mark.parametrize(
    ("encoder", "d2rl", "count"),
    [
        ("nature", False, 6_868_842),
        ("impala", False, 9_145_962),
        ("nature", True, 13_897_066),
        ("impala", True, 18_140_266),
    ],
)
def test_the_atari_networks_have_the_references_sizes(encoder, d2rl, count):
    settings = {"image_encoder": encoder, "d2rl": d2rl, "hidden_sizes": (), "stream_sizes": (512,), "frame_stack": 4}
    network = network_for(spaces.Box(0, 255, (84, 84), np.uint8), **settings)
    assert sum(parameter.numel() for parameter in network.parameters()) == count


@pytest.mark.parametrize(
    "settings", [{}, {"image_encoder": "impala", "impala_width": 1, "d2rl": True, "d2rl_width": 8}]
)
def test_the_target_changes_only_when_copied_and_then_makes_double_moot(settings):
    config = RainbowConfig(**QUICK, **settings, noisy=False, target_update_interval=30)
    agent, pool = make_agent(Rainbow, config, lambda: Match(image=(8, 8, 1)), compiled=False)
    initial = {name: tensor.clone() for name, tensor in agent.target.state_dict().items()}
    collect(agent, pool, 9, learn=True)
    torch.testing.assert_close(agent.target.state_dict(), initial, rtol=0, atol=0)
    assert not torch.equal(flat_weights(agent.target), flat_weights(agent.policy.network))
    collect(agent, pool, 1, learn=True)
    torch.testing.assert_close(agent.target.state_dict(), agent.policy.network.state_dict(), rtol=0, atol=0)
    single, _ = make_agent(
        Rainbow, dataclasses.replace(config, double=False), lambda: Match(image=(8, 8, 1)), compiled=False
    )
    single.set_state(copy.deepcopy(agent.get_state()))
    for each in (agent, single):
        endings = each.replay.memory.arrays["endings"]
        endings[endings > 0] = TRUNCATED  # so that targets bootstrap
        each.take_metrics()
        each.learn()
    assert single.take_metrics()["loss"] == pytest.approx(agent.take_metrics()["loss"], rel=1e-4)


@pytest.mark.parametrize(("num_envs", "train_freq", "gradient_steps"), [(1, 4, 1), (3, 4, 1), (4, 3, 2)])
def test_the_replay_ratio_holds_for_any_number_of_environments(num_envs, train_freq, gradient_steps):
    config = RainbowConfig(**QUICK, train_freq=train_freq, gradient_steps=gradient_steps)
    agent, pool = make_agent(Rainbow, config, Match, num_envs=num_envs, compiled=False)
    collect(agent, pool, 132 // num_envs, learn=True)
    assert agent.updates == 120 * gradient_steps / train_freq


def test_with_tau_the_target_follows_at_each_update():
    agent, pool = make_agent(Rainbow, RainbowConfig(**QUICK, tau=0.25, layer_norm=True), Toy)
    collect(agent, pool, 12, learn=True)
    before = flat_weights(agent.target).clone()
    agent.learn()
    torch.testing.assert_close(flat_weights(agent.target), before.lerp(flat_weights(agent.policy.network), 0.25))
    assert agent.setup.backend.name == "tape"


@pytest.mark.parametrize(("side", "preset"), [(10, "grid"), (40, "image")])
def test_grids_and_pictures_get_presets_of_their_own(side, preset):
    run = train(lambda: Match(image=(side, side, 1)), "run", "rainbow", steps=8)
    assert f'preset = "{preset}"' in (run.path / "config.toml").read_text()


def test_epsilon_falls_on_time_and_sets_the_share_of_random_actions():
    epsilon = strategy("epsilon", exploration_final_eps=0.3)
    assert [epsilon.schedule(progress) for progress in (0, 0.05, 0.1, 1)] == pytest.approx([1, 0.65, 0.3, 0.3])
    chosen, _ = chosen_by(epsilon, np.tile([0.0, 1, 0], (30_000, 1)), 1.0)
    assert np.bincount(chosen) / 30_000 == pytest.approx([0.1, 0.8, 0.1], abs=0.01)


def test_softmax_has_two_stages_and_charges_each_row_its_own_log_ratio():
    softmax = strategy("softmax")
    betas = [softmax.schedule(progress) for progress in (0, 0.05, 0.1, 0.2, 0.31, 5)]
    assert betas == pytest.approx([0.001, 0.5005, 1, 50.5, 100, 100])
    _, penalties = chosen_by(softmax, np.full((30_000, 3), 7.0), 0.0)
    assert np.abs(penalties).max() < 1e-9
    chosen, penalties = chosen_by(softmax, np.tile([0.0, math.log(3), -1000], (30_000, 1)), 0.1)
    policy = np.array([1 / 3, 1, math.exp(-10)]) / (4 / 3 + math.exp(-10))
    assert np.bincount(chosen, minlength=3) / 30_000 == pytest.approx(policy, abs=0.01)
    np.testing.assert_allclose(penalties, np.log(3 * policy[chosen]))


def test_mirls_prior_follows_its_policy_and_rewards_pay_nothing():
    mirl = strategy("mirl", mirl_prior_rate=0.5)
    _, penalties = chosen_by(mirl, np.log([[1.0, 1, 4]]), 0.1)
    assert mirl.prior.tolist() == pytest.approx([0.25, 0.25, 0.5])  # halfway from thirds to (1/6, 1/6, 4/6)
    assert mirl.probabilities(torch.tensor([[2.0, 1, 1]]).log(), 1.0)[0].tolist() == pytest.approx([0.4, 0.2, 0.4])
    assert penalties is None


@pytest.mark.parametrize(
    ("rewards", "terminal", "bonus", "ends", "expected"),
    [
        ([1, 1], False, 0, (None, None), (-1.1, 12.1)),  # 1/(1 - 0.9) + 1, and a tenth
        ([0, -1e-6], False, 0, (None, None), (-12.1e-6, 1.1e-6)),
        ([0, 50], True, 0, (None, None), (-5, 55)),  # paid once
        ([0] * 99 + [1], False, 0, (None, None), (-0.2, 2.2)),  # 10 x 0.01 x 10 + 1
        ([0, 0], False, 0, (None, None), (-2, 2)),
        ([0] * 200 + [50], True, 0, (None, None), (-5, 100)),  # one poor success does not bound a good one
        ([0] * 200 + [0.05], True, 0, (None, None), (-0.005, 0.1)),
        ([1e-3, 1e-3], False, 0, (None, None), (-1.1e-3, 12.1e-3)),
        ([0, 0], False, 3, (None, None), (-3.3, 36.3)),
        ([1, 1], False, 0, (0, None), (0, 12.1)),
        ([0, 0], False, 0, (None, -10), (-14, -10)),
    ],
)
def test_the_support_is_derived_from_the_rewards_seen(rewards, terminal, bonus, ends, expected):
    survey, rewards = RewardSurvey(), np.array(rewards, float)
    survey.add(rewards + bonus, rewards, np.full(len(rewards), terminal))
    assert survey.support(0.9, *ends) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("ends", "warnings"), [({"v_min": -1, "v_max": 1}, 1), ({}, 0)])
def test_targets_beyond_the_support_are_warned_of_once(ends, warnings, capsys):
    run = train(Constant, "run", "rainbow", steps=1000, compiled=True, **ends)
    assert capsys.readouterr().err.count("piling up at an edge of the value support [-1, 1]") == warnings
    assert (float(table(run)[-1]["edge_share"]) > 0.5) == bool(warnings)


def test_rnd_scores_what_it_has_seen_below_what_it_has_not_and_never_changes_its_target():
    agent, _ = make_agent(Rainbow, RainbowConfig(rnd=True, rnd_learning_rate=1e-3), lambda: Match(image=(9, 9, 1)))
    rnd, images = (
        agent.reward_pipeline.models["rnd"],
        np.random.default_rng(0).integers(256, size=(8, 1, 9, 9), dtype=np.uint8),
    )
    target = {name: tensor.clone() for name, tensor in rnd.target.state_dict().items()}
    step = types.SimpleNamespace(next_observation={"image0": images[:4]})
    for _ in range(100):
        rnd.rewards(step, np.zeros(4))
    errors = rnd.errors({"image0": torch.from_numpy(images)})
    assert errors[:4].max() < errors[4:].min() / 10
    torch.testing.assert_close(rnd.input_moments["image0"].mean.numpy(), images[:4].mean(0))
    torch.testing.assert_close(rnd.target.state_dict(), target, rtol=0, atol=0)


def test_rnds_bonus_adds_to_the_clipped_reward_and_survives_softmax():
    class Loud(Toy):
        def outcome(self, action):
            return 7.0, True, False

    settings = {
        "rnd": True,
        "clip_rewards": True,
        "exploration": "softmax",
        "softmax_beta_start": 1e5,
        "softmax_beta_middle": 1e5,
        "softmax_beta_end": 1e5,
    }
    row = table(train(Loud, "run", "rainbow", train_freq=16, **settings))[-1]
    assert (float(row["episode_return"]), float(row["clipped_return"])) == (7, 1)
    assert float(row["rnd_bonus"]) > 0.1
    assert float(row["shaped_return"]) == pytest.approx(1 + float(row["rnd_bonus"]), abs=1e-4)
    assert float(row["action_0"]) + float(row["action_1"]) == 1


@pytest.mark.slow
def test_ppo_learns_from_rnds_bonus_but_logs_the_environments_return():
    class Unpaid(Toy):
        def outcome(self, action):
            return 0.0, False, True

    values = [reverie.load(train(Unpaid, f"run{rnd}", rnd=rnd)).inspect([0, 0]).value for rnd in (False, True)]
    assert abs(values[0]) < 1e-6 < 0.5 < values[1]
    assert {row["episode_return"] for row in table("runTrue")} == {"0.0"}


@pytest.mark.parametrize(
    ("actions", "settings", "message"),
    [
        (spaces.Box(-1, 1, (1,)), {}, "needs discrete actions.*sac or ppo"),
        (spaces.MultiBinary(13), {}, "more than 4,096"),
        (spaces.Discrete(2), {"noisy": False, "exploration": "noisy"}, "noisy is off"),
        (spaces.Discrete(2), {"v_min": 1, "v_max": 1}, "v_min must be less"),
        (spaces.Discrete(2), {"buffer_size": 5}, "buffer_size must be at least 28"),
    ],
)
def test_what_rainbow_cannot_do_is_refused(actions, settings, message):
    with pytest.raises(reverie.InputError, match=message):
        train(lambda: Sampled(Toy.observation_space, actions), "run", "rainbow", **settings)


@pytest.mark.parametrize(("sample_eps", "share"), [(None, 0), (0.4, 0.2)])
def test_a_sampled_noisy_policy_takes_random_actions_at_sample_eps(sample_eps, share):
    run = train("CartPole-v1", "run", "rainbow", steps=2, noisy_sigma=0, sample_eps=sample_eps)
    policy, observations = reverie.load(run, seed=0), np.zeros((2000, 4))
    assert (policy.batch(observations, greedy=False) != policy.batch(observations)).mean() == pytest.approx(
        share, abs=0.03
    )

"""SAC's density, targets and switches against the maths, and what it learns on known environments."""

import copy
import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    SMALL,
    assert_same_next_update,
    collect,
    flat_weights,
    kept_optimisers,
    make_agent,
    moments_of,
    shake,
    table,
    train,
)
from subclasses import assert_resumes_exactly, backend
from torch import distributions, nn
from toy_envs import Bandit, Constant, Corridor, Handover, Match, Sampled, Toy

import reverie
from reverie.agents.sac.algorithm import SAC, SACActorBatch, SACBatch
from reverie.agents.sac.cloning import bend, hold, telling_rewards
from reverie.agents.sac.config import SACConfig
from reverie.agents.sac.networks import squashed_sample
from reverie.core.demonstration import Demonstration
from reverie.core.generators import seeded_globals
from reverie.core.transition import Transition
from reverie.extend import Batch, Step
from reverie.nn.batch_norm import EPS, MOMENTUM, BatchNorm, Statistics
from reverie.storage.plan import plan_new_run

PLAIN = {"norm": "none", "unit_weights": False, "distributional": False, "reward_scaling": "none"}
RECIPES = {"default": {}, "batch": {"norm": "batch"}, "plain": PLAIN}
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
QUICK = {"batch_size": 32, "train_freq": 1, "n_atoms": 51, "tau": 0.1, "learning_rate": 5e-3, "final_rate_share": 0}


def quick(settings):
    return QUICK | settings | ({} if settings.get("distributional", True) else {"n_atoms": ...})


QUICK |= {"compiled": True}  # over so many updates, tracing pays


def built(settings=None, env=Bandit, kind=SAC, compiled=False, **facts):
    return make_agent(kind, SACConfig(**SMALL["sac"] | (settings or {})), env, compiled=compiled, **facts)


def test_the_density_is_a_squashed_gaussians_and_stays_finite_far_out():
    outputs, noise = torch.randn(2, 50, 6, generator=torch.Generator().manual_seed(0)).double() / 2
    action, log_prob = squashed_sample(outputs, noise[:, :3])
    gaussian = distributions.Normal(outputs[:, :3], outputs[:, 3:].exp())
    expected = distributions.TransformedDistribution(gaussian, distributions.TanhTransform()).log_prob(action)
    torch.testing.assert_close(log_prob, expected.sum(1))
    _, far = squashed_sample(torch.tensor([[30.0, 0], [-30, 0]]), torch.zeros(2, 1))
    assert far.tolist() == pytest.approx([60 - math.log(4) - 0.5 * math.log(2 * math.pi)] * 2)


def test_batch_norm_follows_pytorchs_and_moves_its_statistics_only_when_asked():
    ours, theirs = BatchNorm(3), nn.BatchNorm1d(3, EPS, MOMENTUM)
    shake(ours, 0.3)
    shake(theirs, 0.3)
    rows = (5 + 3 * torch.randn(400, 3, generator=torch.Generator().manual_seed(0))).requires_grad_()
    results = [ours(rows, Statistics.BATCH), theirs(rows)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), rows) for each in results))
    assert not ours.running_mean.any()
    ours(rows, Statistics.TRACKED)
    torch.testing.assert_close(ours(rows), theirs.eval()(rows), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("distributional", [True, False])
def test_the_target_is_the_soft_value_of_the_lower_critic(distributional):
    agent, _ = built({"distributional": distributional})
    if distributional:  # the atoms are -5 to 5
        ahead = [(nn.functional.one_hot(torch.tensor(atoms), 11) + 1e-12).log() for atoms in ([6, 8, 9], [7, 4, 9])]
    else:
        ahead = [torch.tensor(values)[:, None] for values in ([1.0, 3, 4], [2.0, -1, 4])]
    outputs = [torch.zeros_like(each, requires_grad=True) for each in ahead]
    batch = SACBatch(
        rows=Batch({}, "cpu"),
        observation={},
        action=torch.zeros(3, 2),
        returns=torch.tensor([0.5, 1, -2]),
        discounts=torch.tensor([0.9, 0.5, 0]),
        temperature=torch.tensor(0.1),
        outputs=outputs,
        target_outputs=ahead,
        next_log_prob=torch.tensor([2.0, -3, 7]),
    )
    for gradient in torch.autograd.grad(agent.loss(batch)["td"], outputs):
        # From outputs of 0, the gradient gives the target away.
        target = (1 / 11 - 3 * gradient) @ agent.policy.support if distributional else -3 * gradient[:, 0]
        assert target.tolist() == pytest.approx([0.5 + 0.9 * (1 - 0.2), 1 + 0.5 * (-1 + 0.3), -2], abs=1e-5)


@pytest.mark.parametrize(("entropy", "rises"), [(-1.1, True), (-0.9, False)])
def test_the_temperature_rises_while_the_entropy_is_below_its_aim(entropy, rises):
    agent, _ = built()
    rows = torch.zeros(1, 2)
    batch = SACActorBatch(
        rows=Batch({}, "cpu"),
        observation={},
        features=rows,
        stored_action=rows,
        demonstrated=None,
        greedy_action=rows,
        temperature=torch.tensor(0.5),
        action=rows,
        log_prob=torch.tensor([-entropy]),
        q_value=torch.tensor([2.0]),
    )
    terms = agent.actor_loss(batch)
    assert terms["policy"].item() == pytest.approx(-0.5 * entropy - 2)
    assert (torch.autograd.grad(terms["temperature"], agent.policy.log_temperature)[0] < 0) == rises


@pytest.mark.slow
@every_recipe
def test_the_tape_updates_as_pytorch_does(recipe):
    settings = RECIPES[recipe] | {"actor_update_every": 1}
    (tape, pool), (eager, _) = (built(settings, compiled=compiled) for compiled in (True, False))
    collect(tape, pool, 30, learn=True)
    assert tape.setup.backend.name == "tape"
    assert_same_next_update(tape, eager)


def test_weights_keep_length_1_and_acting_neither_mixes_rows_nor_moves_a_statistic():
    agent, pool = built({"norm": "batch", "learning_rate": 0.05})
    collect(agent, pool, 30, learn=True)
    layers = [each for each in agent.policy.modules() if isinstance(each, nn.Linear)]
    assert torch.cat([layer.weight.norm(dim=1) for layer in layers]).tolist() == pytest.approx([1] * 66, abs=1e-5)
    assert agent.policy.actor.norms[0].running_mean.any()
    before = copy.deepcopy(agent.policy.state_dict())
    collect(agent, pool, 3)
    rows = torch.tensor([[0.1, 0.2], [5, -3]])
    torch.testing.assert_close(agent.policy({"vector": rows})[:1], agent.policy({"vector": rows[:1]}))
    torch.testing.assert_close(agent.policy.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "returns"), [("std", [8, 12, 8, 8]), ("peak", [8, 12, 14, 8])])
def test_the_reward_scale_by_hand(kind, returns):
    scale = built({"gamma": 0.5, "reward_scaling": kind}, num_envs=1)[0].reward_scale
    assert scale.divisor == 1
    for ending in ("", "truncated", "terminated", ""):
        flags = [np.array([ending == name]) for name in ("terminated", "truncated")]
        transition = Transition({}, None, np.zeros(1), {}, *flags, any_ended=bool(ending))
        scale.store(Step({}, None, None, {}, transition=transition, reward=np.full(1, 8.0)))
    assert scale.divisor == pytest.approx(np.std(returns) if kind == "std" else 14 / 5)


def test_the_rewards_unit_changes_nothing():
    runs = [train(Match, f"run-{unit}", "sac", steps=120, env_args={"scale": unit}) for unit in (1, 1024)]
    small, large = (reverie.load(run).inspect([1, 0]).value for run in runs)
    assert large == pytest.approx(1024 * small, rel=1e-4)


def test_half_of_each_batch_is_demonstrated_however_long_the_run():
    agent, pool = built(has_demos=True)
    shown = Demonstration(
        {"vector": np.zeros((3, 2), np.float32)}, np.full((2, 2), 0.25, np.float32), np.full(2, 50.0), True
    )
    agent.learn_from([shown])
    assert agent.reward_scale.divisor == pytest.approx(24.75)
    collect(agent, pool, 100)
    assert (agent.replay.sample().action == 0.25).all(1).tolist() == [False] * 4 + [True] * 4


@pytest.mark.slow
@every_recipe
def test_it_finds_a_bandits_best_action(recipe):
    run = train(Bandit, "run", "sac", steps=3000, env_args={"continuous": False}, **quick(RECIPES[recipe]))
    assert reverie.load(run)([0, 0]) == pytest.approx(Bandit.best, rel=0.05, abs=0.1)
    assert float(table(run)[-1]["entropy"]) == pytest.approx(-1, abs=0.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings", "values"),
    [(Handover, {}, [1, 2]), (Handover, PLAIN, [1, 2]), (Corridor, {"n_steps": 2}, [0.25, 0.5, 1])],
)
def test_its_values_bootstrap_through_a_time_limit_and_stop_at_a_termination(env, settings, values):
    options = quick({"gamma": 0.5, "initial_temperature": 1e-6} | settings)
    policy = reverie.load(train(env, "run", "sac", steps=900, **options))
    assert [policy.inspect(state).value for state in range(len(values))] == pytest.approx(values, abs=0.08)


@pytest.mark.slow
def test_it_learns_from_a_camera():
    options = QUICK | {"frame_stack": 1, "batch_size": 16}
    run = train(Match, "run", "sac", steps=500, env_args={"image": [8, 8, 1]}, **options)
    assert reverie.evaluate(run, episodes=20).mean_return == 1


def test_an_inspections_distribution_has_its_value_as_the_mean():
    found = reverie.load(train(Constant, "run", "sac", steps=60, env_args={"reward": 30})).inspect([0, 0])
    assert found.return_probabilities @ found.support == pytest.approx(found.value, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_scaling": "none"}, "--no-distributional"),
        ({"norm": "none"}, "--no-unit-weights"),
        ({"actor_sizes": ()}, "at least one layer"),
        ({"env_args": {"continuous": False}}, "needs continuous actions"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(reverie.InputError, match=message):
        train(Toy, "run", "sac", **settings)


def test_an_unbounded_action_gets_a_warning():
    warnings = []
    built(env=lambda: Sampled(spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (2,))), warn=warnings.append)
    assert "unbounded action" in warnings[0]


def test_the_cloning_term_counts_only_demonstrated_rows():
    agent, _ = built({"bc_weight": 3})
    rows = torch.zeros(2, 2)
    batch = SACActorBatch(
        rows=Batch({}, "cpu"),
        observation={},
        features=rows,
        stored_action=torch.tensor([[1.0, 1], [0.5, 0]]),
        demonstrated=torch.tensor([0.0, 1]),
        temperature=torch.tensor(0.5),
        action=rows,
        greedy_action=rows,
        log_prob=torch.zeros(2),
        q_value=torch.tensor([-1.0, 3]),
    )
    assert agent.actor_loss(batch)["cloning"].item() == pytest.approx(3 * 2 * 0.125)


class OneMoreCritic(SAC.policy_class):
    def __init__(self, *facts):
        super().__init__(*facts)
        self.critics.append(copy.deepcopy(self.critics[0]))
        shake(self.critics[2], 0.1)


class ThreeCritics(SAC):
    policy_class = OneMoreCritic


@pytest.mark.parametrize(("kind", "setting", "count"), [(SAC, 1, 1), (SAC, 2, 2), (SAC, 5, 5), (ThreeCritics, 2, 3)])
def test_any_number_of_critics_is_trained_followed_and_valued(kind, setting, count):
    agent, pool = built({"n_critics": setting, "tau": 1.0, "learning_rate": 0.05}, kind=kind)
    policy, before = agent.policy, [*map(flat_weights, agent.policy.critics)]
    collect(agent, pool, 22, learn=True)
    assert len(agent.target) == count
    for old, critic, target in zip(before, policy.critics, agent.target, strict=True):
        assert (flat_weights(critic) - old).abs().max() > 0.05
        torch.testing.assert_close(flat_weights(target), flat_weights(critic))
    seen = {"vector": torch.tensor([[0.1, 0.2], [-0.5, 0.9]])}
    rows = torch.cat([policy.features(seen), policy(seen)], 1)
    values = torch.stack([critic(rows).softmax(1) @ policy.support for critic in policy.critics]) * policy.reward_scale
    found = policy.inspect(seen)
    torch.testing.assert_close(found["value"], values.amin(0) if count <= 2 else values.mean(0))
    torch.testing.assert_close(found["return_probabilities"] @ found["support"], found["value"])


@pytest.mark.parametrize(("count", "shares"), [(1, [1]), (2, [1, 0]), (5, [0.4, 0.3, 0.2, 0.1, 0])])
def test_the_target_takes_the_lower_of_a_random_pair(count, shares):
    """Of the ten pairs of five, the lowest is in four, the next is the lower in three, and so on."""
    policy = built(PLAIN | {"n_critics": count})[0].policy
    outputs = list(torch.arange(float(count)).view(count, 1, 1))
    with seeded_globals(0):
        lower = [int(policy.lower_outputs(*policy.random_pair(outputs))) for _ in range(1000)]
    assert np.bincount(lower, minlength=count) / 1000 == pytest.approx(shares, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "setting"), [(SAC, 1), (SAC, 5), (ThreeCritics, 2)])
def test_other_numbers_of_critics_run_on_the_tape_and_resume_exactly(kind, setting):
    whole = assert_resumes_exactly(kind, "sac", n_critics=setting, actor_update_every=1, compiled=True)
    assert backend(whole) == "tape"


@pytest.mark.parametrize("every", [1, 3])
def test_catching_up_with_a_wider_range_trains_the_actor_as_usual_and_costs_no_later_update(every, monkeypatch):
    monkeypatch.setattr("reverie.agents.components.update_clock.CATCH_UP_UPDATES", 12)
    agent, pool = built({"actor_update_every": every, "learning_starts": 8}, num_envs=1)
    agent.policy.commands.set(own_low=-0.2, own_high=0.2)

    def steps_of_critic_and_actor():
        steps = moments_of(kept_optimisers(agent)["optimiser"], "step")
        return [steps[f"{name}.head.bias"].item() for name in ("critics.0", "actor")]

    collect(agent, pool, 20, learn=True)  # an update after every fourth step
    assert steps_of_critic_and_actor() == [3, 3 / every]
    agent.act(pool.observations)
    agent.override(correction := np.float32([[0.9, 0]]))
    agent.observe(dataclasses.replace(pool.step(correction), corrected=(0,)))
    pool.reset_finished()
    assert agent.policy.commands.own_high[0] >= 0.9
    assert steps_of_critic_and_actor() == [15, 15 / every]
    collect(agent, pool, 11, learn=True)
    assert steps_of_critic_and_actor() == [18, 18 / every]


def taught(settings, steps=40, compiled=False):
    """With one episode, whose action is half its observation."""
    settings = {"learning_starts": 0, "pretrain_updates": 100, "bc_weight": 3, "learning_rate": 5e-3} | settings
    agent, pool = built(settings, has_demos=True, compiled=compiled)
    seen = np.random.default_rng(0).uniform(-1, 1, (steps + 1, 2)).astype(np.float32)
    agent.learn_from([Demonstration({"vector": seen}, seen[:-1] / 2, np.ones(steps), True)])
    return agent, pool


def test_the_bend_is_the_actors_second_difference(monkeypatch):
    policy, rows = built()[0].policy, Batch({"straightness": np.float32(0.5)}, "cpu")
    features = torch.tensor([[0.0, 0], [0, 30]])
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    monkeypatch.setattr(policy.actor, "forward", lambda seen: torch.cat([3 * seen, seen**3], 1))
    assert bend(policy, features, rows).item() == 0
    monkeypatch.setattr(policy.actor, "forward", lambda seen: torch.cat([seen**2, seen], 1))
    assert bend(policy, features, rows).item() == pytest.approx(0.5 * 2**2 * 3 / 2)  # one action is at its bound


@pytest.mark.parametrize(("steps", "weight"), [(40, 0.1), (4000, 0.025)])
def test_straightness_counts_for_less_as_the_demonstrations_grow(steps, weight):
    agent, _ = taught({"straightness": 0.1, "demo_buffer_size": 5000}, steps)
    agent.cloning_weights.add_to(rows := agent.replay.sample())
    assert rows.straightness.item() == pytest.approx(weight)


def test_demonstrations_neither_straighten_nor_hurry_an_inherited_actor():
    def planned(**given):
        config = plan_new_run("sac", "Pendulum-v1", None, {"demos": "demos"} | given)[0].agent
        return config.straightness, config.learning_rate

    reverie.record(train("Pendulum-v1", "bent", "sac", steps=16), episodes=1, out="demos", quiet=True)
    train("Pendulum-v1", "straight", "sac", steps=16, demos="demos", straightness=0.2)
    assert planned() == (0.1, 3e-3)
    assert planned(learning_starts=500) == (0.1, 1e-3)
    with pytest.raises(reverie.InputError, match="straightness needs"):
        planned(learning_starts=500, bc_weight=0, straightness=0.2)
    assert planned(init_from="bent") == (0, 1e-3)
    assert planned(init_from="straight") == (0.2, 1e-3)
    assert planned(init_from="bent", straightness=0.3) == (0.3, 1e-3)


@pytest.mark.parametrize(("given", "is_flat"), [({"pretrain_updates": 0}, True), ({"learning_starts": 500}, False)])
def test_the_quicker_rate_comes_only_with_a_flat_start(given, is_flat):
    reverie.record(train("Pendulum-v1", "teacher", "sac", steps=16), episodes=1, out="demos", quiet=True)
    before_any_update = {"steps": 1, "train_freq": 8, "eval_every": 0}
    run = reverie.train("sac", "Pendulum-v1", demos="demos", out="run", quiet=True, **before_any_update, **given)
    policy = reverie.load(run)
    actions = [policy(np.float32([np.cos(angle), np.sin(angle), 0]))[0] for angle in range(6)]
    assert (np.ptp(actions) < 0.3) == is_flat
    assert ("learning_rate = 0.003" in Path("run/config.toml").read_text()) == is_flat


def test_straightness_carries_a_few_demonstrations_to_new_states():
    errors, seen = [], torch.cartesian_prod(*[torch.linspace(-1, 1, 5)] * 2)
    for straightness in (0.0, 0.1):
        agent, _ = taught({"straightness": straightness, "learning_rate": 0.02}, steps=4)
        with seeded_globals(0):
            agent.pretrain()
        errors.append((agent.policy({"vector": seen}) - seen / 2).square().mean().item())
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize(
    ("returns", "steps", "factor"),
    [(np.arange(100), 0, 20), (np.arange(100), 2000, 1), (np.eye(100)[0], 20_000, 5), (np.eye(100)[0] - 1, 20_000, 5)],
)
def test_the_hold_on_a_clone_loosens_with_the_rewards_that_tell_something(returns, steps, factor):
    assert hold(telling_rewards(returns, steps)) == pytest.approx(factor)


@pytest.mark.slow
@pytest.mark.parametrize(("keeps_critic", "is_paid", "factor"), [(True, 1, 1), (False, 1, 20), (True, 0, 20)])
def test_the_hold_counts_the_steps_that_inherited_critics_have_learned_from(keeps_critic, is_paid, factor, tmp_path):
    holds = []

    class Watched(SAC):
        def learn(self):
            rows = Batch(
                {"returns": np.r_[is_paid * np.arange(50), 0:50], "demonstrated": np.repeat([0, 1], 50)}, "cpu"
            )
            self.cloning_weights.add_to(rows)
            holds.append(float(rows.hold))

    usual = {"env": "Pendulum-v1", "eval_every": 0, "quiet": True, "compiled": False}
    reverie.train("sac", steps=1100, learning_starts=1099, out=tmp_path / "parent", **usual)
    reverie.record(tmp_path / "parent", episodes=1, out=tmp_path / "demos", quiet=True)
    start = {"init_from": tmp_path / "parent", "init_critic": keeps_critic, "demos": tmp_path / "demos"}
    reverie.train(Watched, steps=3, steady_clone=True, out=tmp_path / "child", **start, **usual)
    reverie.resume(tmp_path / "child", steps=6, quiet=True)
    assert holds == [factor] * 5


@pytest.mark.parametrize("is_steady", [False, True])
def test_a_steady_clone_keeps_its_noise_and_its_standardising(is_steady):
    agent, pool = taught({"steady_clone": is_steady, "straightness": 0.1, "initial_temperature": 1.0})
    policy, seen = agent.policy, {"vector": torch.zeros(1, 2)}
    with seeded_globals(0):
        agent.pretrain()
    shift = policy.normalizer.shift.clone()
    collect(agent, pool, 60, learn=True)
    log_std = policy.actor(policy.features(seen))[0, 2:]
    assert torch.equal(policy.normalizer.shift, shift) == is_steady
    assert (policy.log_temperature.item() == 0) == is_steady
    assert bool((log_std + 2.5).abs().max() < 0.2) == is_steady


@pytest.mark.slow
def test_the_tape_keeps_a_clone_straight_and_steady_as_pytorch_does():
    settings = {"straightness": 0.1, "steady_clone": True, "actor_update_every": 1, "pretrain_updates": 5}
    (tape, pool), (eager, _) = (taught(settings, compiled=compiled) for compiled in (True, False))
    tape.pretrain()
    assert_same_next_update(tape, eager, lambda agent: agent.make_update(agent.learn_offline))
    collect(tape, pool, 5, learn=True)
    assert tape.setup.backend.name == "tape"
    assert_same_next_update(tape, eager)


@pytest.mark.parametrize(
    ("joints", "given", "sizes"),
    [(6, {}, (128, 128)), (7, {}, (256, 256)), (7, {"hidden_sizes": [32]}, (32,)), (7, {"preset": "xqc"}, (512,) * 4)],
)
def test_with_many_joints_its_critics_are_wider_by_default(joints, given, sizes):
    box = spaces.Box(-1, 1, (joints,))
    assert plan_new_run("sac", lambda: Sampled(box, box), None, given)[0].agent.hidden_sizes == sizes


@pytest.mark.parametrize(("settings", "peak"), [({}, 1), ({"keep_sparse_small": False}, 99**0.5)])
def test_a_feature_that_is_nearly_always_zero_stays_small(settings, peak):
    box = spaces.Box(-5, 5, (1,))
    normalizer = make_agent(SAC, SACConfig(**settings), lambda: Sampled(box, box))[0].policy.normalizer
    forces = torch.zeros(100, 1)
    forces[0] = 3
    normalizer.update(forces)
    assert normalizer(forces).max().item() == pytest.approx(peak, rel=0.02)

import dataclasses
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, assert_same_next_update, collect, kept_optimisers, make_agent, moments_of, shake, train
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Aim, Corridor, Sampled, Toy

import reverie
from reverie.agents.storm.actor_critic import _return_scale
from reverie.agents.storm.algorithm import STORM
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.imagination import Draws, Rollouts, imagine
from reverie.agents.storm.layers import Latents
from reverie.agents.storm.transformer import CachedPass, Transformer, context_positions
from reverie.agents.storm.world_losses import balanced_kl, recall_loss
from reverie.core.generators import seeded_globals
from reverie.distributed.ranks import ALONE
from reverie.extend import Batch
from reverie.maths import two_hot
from reverie.maths.returns import lambda_returns
from reverie.memory.sequences import draw_contexts, draw_windows
from reverie.nn.modes import evaluating

CONFIG = STORMConfig(**SMALL["storm"] | {"layers": 2})
EVERY_KIND = spaces.Dict(
    camera=spaces.Box(0, 255, (24, 30, 3), np.uint8),
    grid=spaces.MultiBinary((6, 6, 2)),
    joints=spaces.Box(-1, 1, (3,)),
    mode=spaces.Discrete(3),
)


@pytest.fixture(autouse=True)
def seeded():
    with seeded_globals(0):
        yield


def rows_of_contexts(agent):
    rows = Batch({"actor_factor": np.float32(1)}, "cpu")
    rows.contexts = agent.replay.contexts(agent.config.imagination_context, agent.config.imagination_batch_size, 0)
    return rows


def trained(env=lambda: Sampled(EVERY_KIND, Aim.action_space), steps=60, **changes):
    agent, pool = make_agent(STORM, dataclasses.replace(CONFIG, **changes), env, compiled=False)
    collect(agent, pool, steps, learn=True)
    return agent


@given(st.floats(-4e8, 4e8, width=32) | st.sampled_from([0.0, math.expm1(20), -math.expm1(20)]))
def test_two_hot_round_trips(value):
    places, weights = two_hot.encode(torch.tensor(value), 255)
    assert weights.min() >= 0
    assert float(weights.sum()) == pytest.approx(1)
    logits = torch.zeros(255).index_add(0, places, weights).log()
    assert float(two_hot.decode(logits)) == pytest.approx(value, rel=1e-4, abs=1e-5)


def test_two_hot_clamps_beyond_its_edges_and_scores_both_neighbours():
    places, weights = two_hot.encode(torch.tensor([-1e30, 1e30]), 255)
    assert (places.tolist(), weights.tolist()) == ([[0, 1], [253, 254]], [[1, 0], [0, 1]])
    # Three bins at -20, 0 and 20: a symlog of 5 is 3/4 of the middle one.
    loss = two_hot.cross_entropy(torch.tensor([0.2, 0.5, 0.3]).log(), torch.tensor([math.expm1(5)]))
    assert float(loss) == pytest.approx(-0.75 * math.log(0.5) - 0.25 * math.log(0.3))


@pytest.mark.parametrize(
    ("mix", "discounts", "expected"),
    [
        (0.0, [0.5, 0.5, 0.5], [1 + 0.5 * 4, 2 + 0.5 * 8, 3 + 0.5 * 16]),
        (1.0, [0.5, 0.5, 0.5], [1 + 0.5 * 2 + 0.25 * 3 + 0.125 * 16, 2 + 0.5 * 3 + 0.25 * 16, 11]),
        (0.25, [0.5, 0.5, 0.5], [1 + 0.5 * (0.75 * 4 + 0.25 * 6.375), 2 + 0.5 * (0.75 * 8 + 0.25 * 11), 11]),
        (0.25, [0.5, 0.0, 0.5], [1 + 0.5 * (0.75 * 4 + 0.25 * 2), 2, 11]),
    ],
)
def test_lambda_returns_mix_in_the_next_states_value(mix, discounts, expected):
    values = torch.tensor([1000.0, 4, 8, 16])  # the first is never used
    assert lambda_returns(torch.tensor([1.0, 2, 3]), torch.tensor(discounts), values, mix).tolist() == expected


def test_latents_are_one_hot_follow_their_probabilities_and_pass_gradients():
    latents, logits = Latents(CONFIG), torch.tensor([50.0, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 0], requires_grad=True)
    probabilities = latents.probabilities(logits)
    assert probabilities.min().item() == pytest.approx(0.01 / 4)
    samples = latents.straight_through(probabilities.expand(20_000, 3, 4), torch.rand(20_000, 3))
    assert set(samples.unique().tolist()) == {0, 1}
    assert (samples.unflatten(1, (3, 4)).sum(-1) == 1).all()
    torch.testing.assert_close(samples.mean(0), probabilities.flatten(), atol=0.015, rtol=0)
    through, direct = (
        torch.autograd.grad(x, logits, retain_graph=True)[0] for x in (samples[0, 5], probabilities[1, 1])
    )
    torch.testing.assert_close(through, direct)


def test_each_kl_term_trains_one_side():
    posterior, prior = (torch.tensor([[p]], requires_grad=True) for p in ([0.5, 0.5], [0.25, 0.75]))
    dynamics, representation = balanced_kl(posterior, prior, torch.ones(1))
    assert [dynamics.item(), representation.item()] == pytest.approx([0.5 * math.log(2) + 0.5 * math.log(2 / 3)] * 2)
    assert torch.autograd.grad(dynamics, posterior, allow_unused=True) == (None,)
    assert torch.autograd.grad(representation, prior, allow_unused=True) == (None,)


def test_a_summary_must_recall_the_mean_posterior_of_its_own_episode_so_far():
    posterior = torch.tensor([[0.9, 0.1], [0.1, 0.9], [0.2, 0.8]]).view(1, 3, 1, 2)
    means = torch.tensor([[0.9, 0.1], [0.5, 0.5], [0.2, 0.8]]).view(1, 3, 1, 2)
    positions = torch.tensor([[0, 1, 0]])  # the third step starts an episode
    assert recall_loss(posterior, means, positions).item() == pytest.approx(0, abs=1e-6)
    forgetful = 0.5 * math.log(0.5 / 0.1) + 0.5 * math.log(0.5 / 0.9)
    assert recall_loss(posterior, posterior, positions).item() == pytest.approx(forgetful / 3)


@pytest.mark.parametrize(("free_bits", "is_trained"), [(0.0, True), (100.0, False)])
def test_free_bits_stop_the_priors_gradient(free_bits, is_trained):
    agent = trained(Toy, free_bits=free_bits)
    assert bool(moments_of(kept_optimisers(agent)["world_optimiser"])["world.prior.weight"].any()) == is_trained


def test_a_token_changes_only_later_outputs_of_its_own_episode():
    transformer, tokens = Transformer(CONFIG).eval(), torch.randn(1, 5, 8)
    positions = torch.tensor([[0, 1, 2, 0, 1]])
    for changed, affected in enumerate([[0, 1, 2], [1, 2], [2], [3, 4], [4]]):
        other = tokens.clone()
        other[0, changed] = torch.randn(8)
        moved = (transformer(tokens, positions) != transformer(other, positions)).any(-1)[0]
        assert moved.nonzero().flatten().tolist() == affected


@torch.no_grad()
def test_the_cached_pass_equals_the_full_one():
    transformer, tokens, lengths = Transformer(CONFIG).eval(), torch.randn(3, 5, 8), torch.tensor([0, 1, 2])
    cached = CachedPass(transformer, lengths, 2, 3)
    stepwise = torch.stack([cached.extend(part) for part in tokens.split([2, 1, 1, 1], 1)], 1)
    torch.testing.assert_close(stepwise, transformer(tokens, context_positions(lengths + 3, 5))[:, 1:])
    for row, length in enumerate(lengths.tolist()):  # and padding changes nothing
        alone = transformer(tokens[row : row + 1, 2 - length :], torch.arange(length + 3)[None])
        torch.testing.assert_close(stepwise[row, 1:], alone[0, -3:])


@torch.no_grad()
def imagine_plainly(policy, contexts, noise):
    """Every step runs the transformer over the whole sequence so far."""
    world, taken = policy.world, contexts["actions"]
    latents, summary = policy.read(contexts, noise.context)
    summaries, actions = [summary], []
    for step, (latent_noise, action_noise) in enumerate(zip(noise.latents, noise.actions, strict=True), 1):
        actions.append(policy.actor(latents[:, -1], summaries[-1]).sample(action_noise))
        taken = torch.cat([taken, policy.actor.clip(actions[-1])[:, None]], 1)
        positions = context_positions(contexts["length"] + step, taken.shape[1])
        summaries.append(world.transformer(world.tokens(latents, taken), positions)[:, -1])
        following = world.latents.one_hot(world.latents.pick(world.prior(summaries[-1]), latent_noise))
        latents = torch.cat([latents, following[:, None]], 1)
    stacked = torch.stack(summaries)
    return Rollouts(
        latents[:, -len(summaries) :].transpose(0, 1), stacked, torch.stack(actions), *world.outcomes(stacked[1:])
    )


def agent_terms(agent, rollouts):
    agent.percentiles.zero_()
    batch = agent.imagined_batch(Batch({}, "cpu"), rollouts)
    return agent.loss(batch), batch.metrics


ADDITIONS = {"sharpness_weight": 0.1, "recall_weight": 0.1, "action_gain": 4.0}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [ADDITIONS, {"dropout": 0.1, "act_on": "prior", "soft_termination": False}])
@pytest.mark.parametrize("env", [Toy, lambda: Sampled(EVERY_KIND, Aim.action_space)])
def test_the_tape_and_eager_agree_on_an_update(env, settings):
    config = dataclasses.replace(CONFIG, **settings)
    (tape, pool), (eager, _) = (make_agent(STORM, config, env, compiled=flag) for flag in (True, False))
    collect(tape, pool, 22, learn=True)
    shake(tape.policy, 0.02)
    assert_same_next_update(tape, eager)
    assert tape.setup.backend.name == "tape"


@pytest.mark.slow
@pytest.mark.parametrize("act_on", ["posterior", "prior"])
@pytest.mark.parametrize("rows", [1, 40])
def test_fast_imagination_and_its_gradients_equal_the_reference(act_on, rows):
    agent = trained(act_on=act_on, imagination_batch_size=rows, learning_rate=0.01)
    policy, contexts = agent.policy, rows_of_contexts(agent).contexts
    noise, results = Draws.for_rollouts(policy, rows), []
    for function in (imagine, imagine_plainly):
        with evaluating(policy):
            rollouts = function(policy, contexts, noise)
        terms, metrics = agent_terms(agent, rollouts)
        trained_ones = [*policy.actor.body.parameters(), *policy.critic.parameters()]
        one_hot = policy.world.latents.one_hot(rollouts.latents) if function is imagine else rollouts.latents
        results.append([one_hot, *rollouts[1:], terms, metrics, torch.autograd.grad(sum(terms.values()), trained_ones)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_steps_after_an_imagined_end_have_no_weight():
    agent = trained(Toy)
    rollouts = imagine(agent.policy, rows_of_contexts(agent).contexts, Draws.for_rollouts(agent.policy, 4))
    rollouts.going_on[0] = 0
    other = rollouts._replace(rewards=torch.cat([rollouts.rewards[:1], rollouts.rewards[1:] + 50]))
    (first, metrics), (second, _) = (agent_terms(agent, each) for each in (rollouts, other))
    torch.testing.assert_close(first, second)
    assert metrics["imagined_return"].item() == pytest.approx(rollouts.rewards[0].mean().item())


def test_the_return_scale_tracks_the_5th_and_95th_percentiles():
    running = (torch.zeros(2), ALONE.average)
    assert _return_scale(torch.arange(101.0), *running).item() == pytest.approx(0.01 * 90)
    assert _return_scale(torch.tensor([7.0]), *running).item() == pytest.approx(0.99 * 0.9)


@pytest.mark.slow
def test_an_agent_update_leaves_the_world_model_alone_and_moves_the_slow_critic():
    agent = trained(dropout=0.1)
    before, slow = (
        {k: v.clone() for k, v in agent.policy.world.state_dict().items()},
        agent.slow_critic.head.bias.clone(),
    )
    agent.update_agent(rows_of_contexts(agent))
    torch.testing.assert_close(agent.policy.world.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(agent.slow_critic.head.bias, 0.98 * slow + 0.02 * agent.policy.critic.head.bias)


@pytest.mark.slow
def test_bfloat16_gives_nearly_the_same_losses():
    stats = []
    for precision in ("float32", "bfloat16"):
        agent, pool = make_agent(
            STORM, CONFIG, lambda: Sampled(EVERY_KIND, Aim.action_space), precision=precision, compiled=False
        )
        collect(agent, pool, 13)
        agent.learn()
        stats.append(
            torch.tensor([value for name, value in agent.take_metrics().items() if name in STORM.metric_names[:7]])
        )
    assert not torch.equal(*stats)
    torch.testing.assert_close(*stats, rtol=0.1, atol=0.05)


class Numbered(Toy):
    """Shows its episode's number and its step, and pays their sum. Odd episodes terminate."""

    def observe(self):
        self.number = self.number if self.t else int(self.np_random.integers(10**6))
        return np.array([self.number, self.t], np.float32)

    def outcome(self, action):
        over = self.t == 1 + self.number % 7
        return float(self.number + self.t), over and self.number % 2 == 1, over


@pytest.mark.parametrize("steps", [1, 7, 44, 130])  # the rings wrap near 40
def test_windows_and_contexts_never_join_steps_that_were_not_consecutive(steps):
    replay, uniform = (
        trained(Numbered, steps, learning_starts=10**6).replay.memory,
        np.random.default_rng(0).random(300),
    )
    windows = draw_windows(replay, uniform, 9)
    number, t = np.moveaxis(windows.observations["vector"], -1, 0)
    follows = (number[:, 1:] == number[:, :-1]) & (t[:, 1:] == t[:, :-1] + 1)
    assert number.all()  # no blank rows
    assert np.array_equal(windows.positions[:, 1:], np.where(follows, windows.positions[:, :-1] + 1, 0))
    assert np.array_equal(windows.has_step[:, :-1], follows)
    assert np.array_equal(windows.is_first, t == 0)
    assert np.array_equal(windows.rewards, (number + t + 1) * windows.has_step)
    assert np.array_equal(windows.terminated, (t == number % 7) & (number % 2 == 1) & windows.has_step)
    contexts = draw_contexts(replay, uniform, 3)
    stored = set(map(tuple, replay.frames["vector"].tolist()))
    for (number, t), length in zip(contexts["vector"].transpose(0, 2, 1), contexts["length"], strict=True):
        assert (number == number[-1]).all()
        assert t[3 - length :].tolist() == list(np.arange(t[-1] - length, t[-1] + 1))
        # It reaches back to its episode's start, or to the oldest step that the ring has not overwritten.
        assert length == sum((number[-1], t[-1] - back) in stored for back in (1, 2, 3))
    assert (contexts["length"] < contexts["vector"][:, -1, 1].clip(max=3)).any() == (steps > 40)


def test_a_policy_keeps_its_own_context_until_it_is_reset():
    run = train(Corridor, "run", "storm", steps=100)
    policy = reverie.load(run)
    fresh = policy.inspect(1).hidden
    policy(0)
    assert not np.allclose(policy.inspect(1).hidden, fresh)
    policy.reset()
    assert np.array_equal(policy.inspect(1).hidden, fresh)


@pytest.mark.parametrize("act_on", ["posterior", "prior"])
def test_only_the_posterior_sees_the_newest_observation(act_on):
    run = train(Corridor, "run", "storm", steps=100, act_on=act_on)
    hidden = reverie.load(run).inspect([0, 1, 2]).hidden
    assert np.allclose(hidden, hidden[0], atol=1e-6) == (act_on == "prior")


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"horizon": 4}, "horizon is 6"), ({"acting_context": 6}, "acting_context is 6"), ({"heads": 3}, "divide")],
)
def test_sizes_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(reverie.InputError, match=message):
        dataclasses.replace(CONFIG, **changes)


def test_a_model_too_large_for_the_machine_is_refused_before_it_is_built():
    with pytest.raises(reverie.InputError, match="GB of RAM"):
        reverie.train("storm", Toy, width=8192, layers=64, batch_size=65_536)

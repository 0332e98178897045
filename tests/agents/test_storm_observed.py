"""STORM's world model where it predicts the observations themselves."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    OBSERVED,
    SMALL,
    assert_same_next_update,
    assert_same_run,
    collect,
    drop_checkpoints_after,
    given,
    make_agent,
    shake,
    train,
)
from toy_envs import Aim, Corridor, Match, Sampled, Toy

import reverie
from reverie.agents.storm.algorithm import STORM
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.dreaming import predict
from reverie.agents.storm.imagination import Draws, imagine
from reverie.agents.storm.observed import NextVector, arrivals
from reverie.agents.storm.transformer import CachedPass, Transformer, context_positions
from reverie.core.generators import seeded_globals
from reverie.extend import Batch
from reverie.maths import two_hot
from reverie.nn.encoders import to_tensors
from reverie.storage.plan import plan_new_run

BOTH_KINDS = spaces.Dict(grid=spaces.MultiBinary((2, 6, 5)), joints=spaces.Box(-1, 1, (3,)))


def config(**changes):
    return STORMConfig(**given(SMALL["storm"] | OBSERVED | changes))


def both_kinds():
    return Sampled(BOTH_KINDS, Aim.action_space)


@pytest.fixture(autouse=True)
def seeded():
    with seeded_globals(0):
        yield


class Drifting(Toy):
    """The action moves one number by a hundredth of its range. A dot crosses a grid, a cell at a time."""

    observation_space = spaces.Dict(grid=spaces.MultiBinary((1, 6, 8)), place=spaces.Box(-2, 2, (1,)))

    def observe(self):
        if not self.t:
            self.place, self.row = self.np_random.uniform(-1, 1), self.np_random.integers(6)
        grid = np.zeros((1, 6, 8), np.int8)
        grid[0, self.row, self.t] = 1
        return {"grid": grid, "place": np.float32([self.place])}

    def outcome(self, action):
        self.place += 0.02 if action else -0.02
        return 0.0, False, self.t == 7


class Paying(Drifting):
    def outcome(self, action):
        return float(self.t == 5), *super().outcome(action)[1:]


@pytest.mark.slow
def test_it_predicts_a_slow_drift_and_a_moving_dot_six_steps_ahead():
    quick = {"train_freq": 2, "batch_size": 8, "width": 16, "learning_rate": 0.005, "buffer_size": 1000, "horizon": 1}
    agent, pool = make_agent(STORM, config(**quick), Drifting, compiled=False)
    collect(agent, pool, 150, learn=True)
    env = Drifting()
    seen = [env.reset(seed=1)[0], *(env.step(1)[0] for _ in range(6))]
    frames = {
        key: torch.tensor(np.array([each[part] for each in seen]))
        for key, part in (("vector", "place"), ("image0", "grid"))
    }
    dream = predict(agent.policy, frames, torch.ones(6, 1), horizon=6)
    assert torch.equal(dream.predicted["image0"], dream.real["image0"])
    step = (dream.real["vector"][1] - dream.real["vector"][0]).item()
    assert dream.predicted["vector"][-1].item() == pytest.approx(dream.real["vector"][-1].item(), abs=step)


def grid_with_chances(leaving, arriving):
    grid = make_agent(STORM, config(), both_kinds, compiled=False)[0].policy.world.grids["image0"]
    for layer, chance in ((grid.leaving, leaving), (grid.arriving, arriving)):
        torch.nn.init.zeros_(layer.weight)
        torch.nn.init.constant_(layer.bias, (5 + torch.tensor(chance).logit()) / 3)
    return grid


def test_cells_that_are_as_likely_to_clear_do_so_together():
    cells = torch.ones(400, 2, 6, 5)
    left = grid_with_chances(0.5, 0.5)(cells, torch.zeros(400, 8), torch.rand(400, 3)).mean((1, 2, 3))
    assert set(left.tolist()) == {0, 1}
    assert left.mean().item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("leaving", "arriving", "changes"), [(0.05, 0.015, False), (0.95, 0.9, True)])
def test_no_draw_makes_a_rare_change_happen_or_a_sure_one_fail(leaving, arriving, changes):
    cells = torch.rand(2, 2, 6, 5).round()
    following = grid_with_chances(leaving, arriving)(cells, torch.zeros(2, 8), torch.tensor([[0.0] * 3, [1] * 3]))
    assert ((following != cells) == changes).all()


@pytest.mark.parametrize(("leaving", "arriving", "unchecked"), [(0.95, 0.001, 0), (0.05, 0.03, 2)])
def test_a_channel_whose_count_has_never_changed_keeps_it(leaving, arriving, unchecked):
    grid, real = grid_with_chances(leaving, arriving), torch.zeros(2, 2, 6, 5)
    real[:, :, 0, 0] = real[1, 1, 0, 1] = 1
    grid.count(real)
    following = grid(real[:1].expand(50, -1, -1, -1), torch.zeros(50, 8), torch.rand(50, 3))
    assert following.sum((2, 3)).unique(dim=0).tolist() == [[1, unchecked]]


def test_the_counts_are_those_of_the_real_grids():
    agent, pool = make_agent(STORM, config(), Drifting, compiled=False)
    collect(agent, pool, 22, learn=True)
    grid = agent.policy.world.grids["image0"]
    assert (grid.fewest.tolist(), grid.most.tolist()) == ([1], [1])


def test_a_thing_with_several_places_to_go_takes_one_at_its_chance():
    chances = torch.tensor([[0.5, 0.99, 0.001, 0.2, 0.25], [0, 0.1, 0.9, 0, 0]]).expand(4000, 2, 5)
    arrived = arrivals(chances, torch.rand(4000, 2))
    assert (arrived.sum(2) == torch.tensor([2, 1])).all()
    assert arrived.mean(0).flatten().tolist() == pytest.approx([0.53, 1, 0, 0.21, 0.26, 0, 0, 1, 0, 0], abs=0.03)


def test_a_thing_that_is_sure_to_land_anywhere_does():
    arrived = arrivals(torch.full((2000, 1, 400), 1 / 400), torch.rand(2000, 2))
    assert (arrived.sum(2) == 1).all()
    assert arrived.any(0).sum() > 380


def test_a_rare_jump_is_predicted_whole():
    model, vector, summary = NextVector(config(), 1), torch.zeros(1, 1), torch.zeros(1, 8)
    model.changes.update(torch.eye(900, 1))
    torch.nn.init.constant_(model.head.bias, 10 + np.log1p(899**0.5 - 10))  # a jump of √899 standard deviations
    model.loss(vector, summary, vector + 1).sum().backward()
    assert model.head.bias.grad[0].item() == pytest.approx(0, abs=1e-5)
    assert model(vector, summary, None).item() == pytest.approx(1, abs=1e-4)


def test_a_doubtful_jump_is_never_imagined_much_larger_than_it_is():
    model, vector, summary = NextVector(config(), 1), torch.zeros(200, 1), torch.zeros(200, 8)
    model.changes.update(torch.eye(900, 1))
    model.head.bias.data = torch.tensor([11.7, 3.9])  # the fit of a jump of 1 that comes nine times in ten
    assert 0.5 < model(vector, summary, torch.linspace(0, 1, 200)[:, None]).max() < 1.1


def test_a_thing_that_slips_or_is_sent_back_is_neither_lost_nor_doubled():
    def in_columns(columns):
        return torch.nn.functional.one_hot(columns, 60).float().view(-1, 2, 6, 5)

    grid = make_agent(STORM, config(), both_kinds, compiled=False)[0].policy.world.grids["image0"]
    optimiser, blank = torch.optim.Adam(grid.parameters(), 0.003), torch.zeros(64, 8)
    for _ in range(300):
        places, luck = torch.randint(1, 6, (64,)) * 5 + 2, torch.rand(64)
        moved = torch.where(places == 27, 7, places + torch.where(luck < 0.25, 1, 5))
        optimiser.zero_grad()
        grid.loss(in_columns(places), blank, in_columns(torch.where(luck < 0.5, moved, places))).mean().backward()
        optimiser.step()
    following = grid(in_columns(places), blank, torch.linspace(0, 1, 64)[:, None].expand(64, 3))
    assert (following.sum((1, 2, 3)) == 1).all()
    assert 20 < (following != in_columns(places)).flatten(1).any(1).sum() < 44


class Meeting(Toy):
    """Two dots land at random in one row. The step pays if they land on the same cell."""

    observation_space = spaces.MultiBinary((2, 5, 5))

    def observe(self):
        grid = np.zeros((2, 5, 5), np.int8)
        grid[[0, 1], self.row, self.columns] = 1
        return grid

    row, columns = 0, (0, 1)

    def outcome(self, action):
        self.row, self.columns = self.np_random.integers(3), self.np_random.integers(3, size=2)
        return float(self.columns[0] == self.columns[1]), False, self.t == 20


@pytest.mark.slow
def test_a_reward_follows_from_the_next_grid_even_in_cells_where_it_was_never_seen():
    quick = {"train_freq": 2, "batch_size": 8, "width": 16, "learning_rate": 0.005, "buffer_size": 1000, "horizon": 1}
    agent, pool = make_agent(STORM, config(**quick), Meeting, compiled=False)
    collect(agent, pool, 150, learn=True)
    world, grids = agent.policy.world, torch.zeros(3, 2, 5, 5)
    grids[0, [0, 1], 0, [0, 1]] = grids[1, [0, 1], 3, [3, 3]] = grids[2, [0, 1], 3, [3, 1]] = 1
    before = grids[:1].flatten(1).expand(2, -1)
    with torch.no_grad():
        summary = world.transformer(world.tokens(before, torch.zeros(2, 1))[:, None], torch.zeros(2, 1).long())[:, 0]
        rewards, _ = world.outcomes(world.with_events(summary, before, grids[1:].flatten(1)))
    assert rewards.tolist() == pytest.approx([1, 0], abs=0.2)


@torch.no_grad()
def test_a_summary_tells_the_order_of_steps_but_not_how_many_came_before():
    transformer, positions = Transformer(config()).eval(), torch.arange(5)[None]
    alike = transformer(torch.randn(8).expand(1, 5, 8), positions)[0]
    torch.testing.assert_close(alike, alike[:1].expand(5, 8))
    tokens = torch.randn(1, 5, 8)
    last, swapped = (transformer(each, positions)[0, -1] for each in (tokens, tokens[:, [3, 1, 2, 0, 4]]))
    assert not torch.allclose(last, swapped, atol=0.01)


@torch.no_grad()
def test_the_cached_pass_equals_the_full_one_and_ignores_padding():
    transformer, tokens, lengths = Transformer(config(layers=2)).eval(), torch.randn(3, 5, 8), torch.tensor([0, 1, 2])
    cached = CachedPass(transformer, lengths, 2, 3)
    stepwise = torch.stack([cached.extend(part) for part in tokens.split([2, 1, 1, 1], 1)], 1)
    torch.testing.assert_close(stepwise, transformer(tokens, context_positions(lengths + 3, 5))[:, 1:])
    torch.testing.assert_close(stepwise[0, 1:], transformer(tokens[:1, 2:], torch.arange(3)[None])[0])


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["score", "pathwise"])
def test_the_tape_and_eager_agree_on_an_update(gradient):
    env, settings = both_kinds if gradient == "score" else Joints, config(actor_gradient=gradient)
    (tape, pool), (eager, _) = (make_agent(STORM, settings, env, compiled=flag) for flag in (True, False))
    collect(tape, pool, 22, learn=True)
    shake(tape.policy, 0.02)
    assert_same_next_update(tape, eager)
    assert tape.setup.backend.name == "tape"


@pytest.mark.slow
def test_resume_is_exact():
    run = train(Paying, "whole", "storm", steps=260, checkpoint_every=90, rewarded_share=0.5, **OBSERVED)
    shutil.copytree(run, "broken")
    drop_checkpoints_after("broken", 180)
    assert_same_run(run, reverie.resume("broken", quiet=True))


@pytest.mark.slow
def test_an_export_acts_like_its_policy():
    pytest.importorskip("onnxruntime")
    run, env = train(both_kinds, "run", "storm", steps=96, **OBSERVED), both_kinds()
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/run_onnx.py"))
    controller, policy = example["Controller"](str(reverie.export(run, out="a.onnx", quiet=True))), reverie.load(run)
    for seed in range(6):
        seen = env.reset(seed=seed)[0]
        outputs = controller({f"observation.{key}": part[None] for key, part in seen.items()})
        for key, part in policy(seen).items():
            assert np.allclose(outputs[f"action.{key}"][0], part, atol=1e-5)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Corridor, {}, "observation is Discrete.*--predicts latents"),
        (Match, {"env_args": {"image": [24, 24, 1]}}, "small binary grids.*--predicts latents"),
        (lambda: Sampled(spaces.MultiBinary((10, 10)), Aim.action_space), {}, "needs an axis of channels"),
        (lambda: Sampled(spaces.Box(0, 1, (4, 4, 3), np.uint8), Aim.action_space), {}, "sides of at least 5"),
        (Toy, {"act_on": "prior"}, "act_on prior needs predicts"),
        (Toy, {"free_bits": 0.5}, "free_bits needs predicts to be latents"),
    ],
)
def test_what_needs_latents_is_refused(env, settings, message):
    with pytest.raises(reverie.InputError, match=message):
        train(env, "run", "storm", **OBSERVED | settings)


class Joints(Toy):
    """A step pays for the first action, less the second."""

    observation_space = action_space = spaces.Box(-1, 1, (3,))

    def observe(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)

    def outcome(self, action):
        return float(action @ [1, -1, 0]), False, self.t == 9


def test_the_pathwise_gradient_is_that_of_a_step_of_the_model_and_the_slow_critic():
    agent, pool = make_agent(
        STORM, config(actor_gradient="pathwise", least_return_scale=5.0, layers=2), Joints, compiled=False
    )
    collect(agent, pool, 8, learn=False)
    shake(agent.policy, 0.1)
    shake(agent.slow_critic, 0.1)
    policy, world, rows = agent.policy, agent.policy.world, Batch({}, "cpu")
    draws, rows.contexts = Draws.for_rollouts(policy, 4), to_tensors(agent.replay.contexts(2, 4, 0), "cpu")
    rollouts = imagine(policy, rows.contexts, draws)
    loss = agent.loss(batch := agent.imagined_batch(rows, rollouts))["policy"]

    seen, before = rollouts.latents[:-1].flatten(0, 1), rollouts.summaries[:-1].flatten(0, 1)
    action = policy.actor.clip(policy.actor(seen, before).sample(draws.actions.flatten(0, 1)))
    tokens = world.tokens(seen, action).view(3, 4, -1).transpose(0, 1)
    past = torch.cat([world.tokens(policy.seen_in(rows.contexts, None)[:, :2], rows.contexts["actions"]), tokens], 1)
    summaries = []
    for step in range(3):
        known = torch.cat([past[:, : 2 + step].detach(), tokens[:, step, None]], 1)
        positions = context_positions(rows.contexts["length"] + step + 1, 3 + step)
        summaries.append(world.transformer(known, positions)[:, -1])
    summary = torch.cat(summaries)
    torch.testing.assert_close(summary, rollouts.summaries[1:].flatten(0, 1))
    mean = world.follow(seen, summary, None)
    reward, going_on = world.outcomes(summary)
    value = two_hot.decode(agent.slow_critic(mean + (rollouts.latents[1:].flatten(0, 1) - mean).detach(), summary))
    expected = -(batch.weights.flatten() * (reward + agent.config.gamma * going_on * value)).mean() / 5

    ours, by_hand = (torch.autograd.grad(each, policy.actor.head.linear.weight)[0] for each in (loss, expected))
    assert by_hand.any()
    torch.testing.assert_close(ours, by_hand)


@pytest.mark.slow
def test_a_pathwise_actor_learns_what_each_joint_is_for_on_the_tape():
    quick = {"train_freq": 1, "batch_size": 8, "learning_rate": 0.01, "actor_learning_rate": 0.01, "horizon": 2}
    agent, pool = make_agent(STORM, config(actor_gradient="pathwise", gamma=0.5, **quick), Joints)
    collect(agent, pool, 120, learn=True)
    action = agent.policy(to_tensors(agent.replay.contexts(3, 16, 0), "cpu")).mean(0)
    assert agent.setup.backend.name == "tape"
    assert action[:2].tolist() == pytest.approx([1, -1], abs=0.3)


@pytest.mark.parametrize(
    ("seen", "action", "gradient"),
    [
        (Joints.action_space, Joints.action_space, "pathwise"),
        (Joints.action_space, spaces.Box(-1, 1, (2,)), "score"),
        (Joints.action_space, spaces.Tuple([Joints.action_space, spaces.Discrete(2)]), "score"),
        (BOTH_KINDS, Joints.action_space, "score"),
    ],
)
def test_the_gradient_is_pathwise_only_for_many_joints_and_real_numbers(seen, action, gradient):
    agent, _ = make_agent(STORM, config(), lambda: Sampled(seen, action), compiled=False)
    assert agent.is_pathwise == (gradient == "pathwise")


def test_a_subclass_that_may_change_the_advantages_keeps_the_gradient_that_reads_them():
    class Own(STORM):
        def loss(self, batch):
            return super().loss(batch)

    assert not make_agent(Own, config(), Joints, compiled=False)[0].is_pathwise
    assert make_agent(Own, config(actor_gradient="pathwise"), Joints, compiled=False)[0].is_pathwise


def test_a_pathwise_gradient_through_a_grid_is_refused():
    with pytest.raises(reverie.InputError, match=r"all real numbers\. Set it to score"):
        make_agent(STORM, config(actor_gradient="pathwise"), both_kinds)


class Jackpot(Toy):
    """Only its fourth step pays, and each has a small, varying cost. The observation counts the steps."""

    observation_space = spaces.Box(0, 100, (1,))

    def observe(self):
        return np.float32([self.t])

    def outcome(self, action):
        return (self.t == 4) - 0.1 - 0.001 * self.np_random.random(), False, self.t == 90


class Prize(Jackpot):
    def outcome(self, action):
        return float(self.t == 4), False, self.t == 90


class Trapped(Jackpot):
    def outcome(self, action):
        return (self.t == 4) - 100 * (self.t == 50), False, self.t == 90


@pytest.mark.parametrize(("env", "share"), [(Jackpot, 1), (Trapped, 0.5), (Prize, 1)])
def test_the_rewarded_share_of_rollouts_starts_before_a_prize_of_its_own_episode(env, share):
    starts = []

    class Watched(STORM):
        def gradient_step(self, rows):
            starts.append(rows.contexts["vector"][:, -1, 0])

    settings = config(buffer_size=1000, rewarded_share=0.5, imagination_batch_size=200, learning_starts=0, train_freq=4)
    agent, pool = make_agent(Watched, settings, env, compiled=False)
    collect(agent, pool, 120, learn=True)
    assert set(starts[-1][:100].tolist()) >= {0, 1, 2, 3}
    assert (starts[-1][:100] <= 3).float().mean().item() == pytest.approx(share, abs=0.13)
    assert (starts[-1][100:] > 3).sum() > 70


@pytest.mark.parametrize(
    ("joints", "settings", "weight"),
    [(1, {}, 0.006), (6, {}, 0.001), (6, {"predicts": "latents"}, 3e-4), (6, {"ent_coef": 0.5}, 0.5)],
)
def test_the_entropys_weight_is_shared_among_the_joints(joints, settings, weight):
    box = spaces.Box(-1, 1, (joints,))
    plan = plan_new_run("storm", lambda: Sampled(box, box), None, {"preset": "control"} | settings)[0]
    assert plan.agent.ent_coef == weight


@pytest.mark.parametrize(
    ("settings", "horizon"), [({}, 14), ({"sequence_length": 12}, 10), ({"imagination_context": 4}, 12)]
)
def test_a_presets_horizon_yields_to_the_window_but_the_users_does_not(settings, horizon):
    assert plan_new_run("storm", both_kinds, None, {"preset": "minatar"} | settings)[0].agent.horizon == horizon
    with pytest.raises(reverie.InputError, match="learns only"):
        plan_new_run("storm", both_kinds, None, {"preset": "minatar", "horizon": 15} | settings)


def test_nor_does_that_of_their_agent_and_none_shrinks_below_the_context():
    class Far(STORM):
        defaults = {"horizon": 30}

    for agent, settings, needed in ((Far, {}, 32), ("storm", {"imagination_context": 15}, 29)):
        with pytest.raises(reverie.InputError, match=f"horizon is {needed}, but"):
            plan_new_run(agent, both_kinds, None, {"preset": "minatar"} | settings)

"""STORM's world model where it predicts the observations themselves."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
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
from reverie.agents.storm.transformer import CachedPass, Transformer, context_positions
from reverie.core.generators import seeded_globals

OBSERVED = {"predicts": "observations", **dict.fromkeys(("codec_sizes", "latent_variables", "latent_classes"), ...)}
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


@torch.no_grad()
def test_cells_that_are_as_likely_to_change_do_so_together():
    grid = make_agent(STORM, config(), both_kinds, compiled=False)[0].policy.world.grids["image0"]
    grid.exit.weight.zero_()
    grid.exit.bias.fill_(5 / 3)  # an even chance for every cell
    changed = grid(torch.zeros(400, 2, 6, 5), torch.zeros(400, 8), torch.rand(400, 1)).mean((1, 2, 3))
    assert set(changed.tolist()) == {0, 1}
    assert changed.mean().item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("chance", "changes"), [(0.05, 0), (0.95, 1)])
@torch.no_grad()
def test_no_draw_makes_a_rare_change_happen_or_a_sure_one_fail(chance, changes):
    grid = make_agent(STORM, config(), both_kinds, compiled=False)[0].policy.world.grids["image0"]
    grid.exit.weight.zero_()
    grid.exit.bias.fill_((5 + torch.tensor(chance).logit()) / 3)
    assert (grid(torch.zeros(2, 2, 6, 5), torch.zeros(2, 8), torch.tensor([[0.0], [1]])) == changes).all()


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
def test_the_tape_and_eager_agree_on_an_update():
    (tape, pool), (eager, _) = (make_agent(STORM, config(), both_kinds, compiled=flag) for flag in (True, False))
    collect(tape, pool, 22, learn=True)
    shake(tape.policy, 0.02)
    assert_same_next_update(tape, eager)
    assert tape.setup.backend.name == "tape"


@pytest.mark.slow
def test_resume_is_exact():
    run = train(Drifting, "whole", "storm", steps=260, checkpoint_every=90, **OBSERVED)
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
        (Toy, {"act_on": "prior"}, "act_on prior needs predicts"),
        (Toy, {"free_bits": 0.5}, "free_bits needs predicts to be latents"),
    ],
)
def test_what_needs_latents_is_refused(env, settings, message):
    with pytest.raises(reverie.InputError, match=message):
        train(env, "run", "storm", **OBSERVED | settings)

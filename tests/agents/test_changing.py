"""Agents as users change them."""

import collections
import copy
import random
import runpy
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, collect, flat_weights, make_agent, suited, table
from subclasses import HEADS, STOCK, assert_resumes_exactly, backend, built, every_agent, run
from torch import nn
from toy_envs import Match

import reverie
from reverie.agents.components.acting import Acting
from reverie.agents.registry import AGENTS
from reverie.extend import PPO, RewardModel
from reverie.nn import layers
from reverie.robot.mirror import Twin

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"), [*((name, "loss") for name in STOCK), ("sac", "actor_loss"), ("storm", "world_loss")]
)
def test_a_raise_in_a_loss_stops_training(name, method):
    after = 3 if name in ("ppo", "rainbow") else 0  # in a trace that has run, or in the first

    def loss(self, batch):
        if self.updates >= after:
            raise NotImplementedError(self.updates)
        return getattr(STOCK[name], method)(self, batch)

    with pytest.raises(NotImplementedError, match=str(after)):
        settings = {"actor_update_every": 1} if name == "sac" else {}
        run(type("Raising", (STOCK[name],), {method: loss}), name, compiled=True, **settings)


@pytest.mark.slow
@every_agent
def test_an_added_term_is_learned_from_and_logged_and_its_changing_weight_resumes_exactly(name, capsys):
    class Decayed(STOCK[name]):
        strength = 0.5

        def loss(self, batch):
            squares = sum(each.square().sum() for each in self.policy.parameters())
            batch.metrics["strength"] = self.strength
            return super().loss(batch) | {"decay": self.strength * squares, "jitter": torch.randn(()) * squares / 99}

        def update(self):
            super().update()
            self.strength *= 1.005

    whole = assert_resumes_exactly(Decayed, name, compiled=True)
    assert (backend(whole), "Warning" in capsys.readouterr().err) == ("tape", False)
    rows, eager = table(whole), table(run(Decayed, name, "eager"))
    assert float(rows[-1]["strength"]) > 0.65 > float(rows[2]["strength"])
    assert float(rows[-1]["loss_decay"]) == pytest.approx(float(eager[-1]["loss_decay"]), rel=1e-3)
    sizes = [flat_weights(reverie.load(each)._module).norm() for each in (whole, run(name, name, "plain"))]
    assert sizes[0] < sizes[1]


@every_agent
def test_a_subclass_that_changes_nothing_stores_what_its_parent_does(name):
    states = []
    for agent_class in (STOCK[name], type("Same", (STOCK[name],), {"__module__": __name__})):
        agent, pool = built(name, agent_class)
        collect(agent, pool, 22, learn=True)
        states.append(agent.get_state().keys())
    assert states[0] == states[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "cqn"])
def test_a_changed_activation_is_followed_by_every_back_end(name, monkeypatch):
    def trained(compiled):
        agent, pool = built(name, compiled=compiled)
        collect(agent, pool, 32, learn=True)
        assert agent.setup.backend.name == ("tape" if compiled else "eager")
        return flat_weights(agent.policy)

    stock = trained(True)
    monkeypatch.setitem(layers.ACTIVATIONS, "tanh", nn.functional.mish)
    monkeypatch.setattr(nn, "SiLU", nn.ReLU)
    tape = trained(True)
    torch.testing.assert_close(tape, trained(False), rtol=0, atol=2e-5)
    assert (tape - stock).abs().max() > 2e-4


class Doubled(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.gain = layer, nn.Parameter(torch.tensor(2.0))

    def forward(self, *inputs):
        return self.gain * self.layer(*inputs)


def replace_head(policy, name):
    owner, _, attribute = HEADS[name].rpartition(".")
    setattr(policy.get_submodule(owner), attribute, Doubled(policy.get_submodule(HEADS[name])))


@pytest.mark.slow
@every_agent
def test_a_replaced_network_is_trained_resumed_and_loaded(name):
    class MyPolicy(STOCK[name].policy_class):
        def __init__(self, *facts):
            super().__init__(*facts)
            replace_head(self, name)

    whole = assert_resumes_exactly(type("Mine", (STOCK[name],), {"policy_class": MyPolicy}), name, compiled=True)
    assert 0 < abs(reverie.load(whole)._module.get_submodule(HEADS[name]).gain - 2) < 0.2
    assert backend(whole) == "tape"


@every_agent
@pytest.mark.parametrize("change", [replace_head, lambda policy, _: setattr(policy, "frame_stack", 7)])
def test_a_policy_that_could_not_be_loaded_again_is_refused(name, change):
    class Mine(STOCK[name]):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            change(self.policy, name)

    with pytest.raises(reverie.InputError, match=r"Mine changes policy.*policy_class"):
        run(Mine, name)


@pytest.mark.slow
@every_agent
def test_a_network_that_the_agent_keeps_is_trained_by_its_term(name):
    class Mine(STOCK[name]):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.probe = nn.Linear(1, 1)

        def loss(self, batch):
            return super().loss(batch) | {"probe": (self.probe(torch.ones(1)) - 5).square()}

    rows = table(assert_resumes_exactly(Mine, name))
    assert float(rows[-1]["loss_probe"]) < float(rows[2]["loss_probe"])


class Flipped(RewardModel):
    def __init__(self):
        self.steps = collections.Counter()

    def rewards(self, transition, rewards):
        self.steps[int(transition.terminated.sum())] += 1
        return 1 - rewards

    def take_metrics(self):
        return {"flips": self.steps.total()}


@pytest.mark.slow
@every_agent
def test_a_reward_model_changes_what_is_stored_but_not_the_logged_return(name):
    mine = type("Mine", (STOCK[name],), {"reward_models": lambda self: {"flipped": Flipped()}})
    stored = []
    for agent_class in (STOCK[name], mine):
        agent, pool = built(name, agent_class)
        collect(agent, pool, 1)
        stored.append(agent.rollout.reward[0] if name == "ppo" else agent.replay.memory.arrays["rewards"][:3])
    assert stored[1] == pytest.approx(1 - stored[0])
    rows = table(assert_resumes_exactly(mine, name))
    assert (rows[0]["episode_return"], rows[-1]["flips"]) == (table(run(name, name))[0]["episode_return"], "80")


class PerRollout(RewardModel):
    def rollout_rewards(self, steps, rewards):
        return rewards


class Broken(RewardModel):
    def rewards(self, transition, rewards):
        return rewards * np.nan


@pytest.mark.parametrize(
    ("name", "members", "words"),
    [
        ("ppo", {"loss": lambda self, batch: batch.value.mean()}, "dict of named terms"),
        ("cqn", {"loss": lambda self, batch: {"mine": batch.returns}}, "'mine' must be one number"),
        ("rainbow", {"loss": lambda self, batch: {"td": batch.outputs.mean()}}, "batch.priorities"),
        ("rainbow", {"reward_models": lambda self: {"mine": PerRollout()}}, "only PPO has rollouts"),
        ("storm", {"reward_models": lambda self: {"mine": Broken()}}, "'mine' must return 2 finite rewards"),
    ],
)
def test_a_mistake_in_a_subclass_is_named(name, members, words):
    with pytest.raises(reverie.InputError, match=words):
        run(type("Mine", (STOCK[name],), members), name)


def test_a_loss_that_falls_back_says_so_once_and_still_resumes_exactly(capsys):
    class Branching(PPO):
        def loss(self, batch):
            is_early = self.updates == 1 and batch.value.mean() < 99
            return super().loss(batch) | ({"early": batch.value.mean()} if is_early else {})

    assert backend(assert_resumes_exactly(Branching, "ppo", compiled=True)) == "eager"
    assert capsys.readouterr().err.count("The update reads a tensor's value") == 2  # in the run, and in its resume


def test_optimisers_schedulers_and_containers_of_ones_own_resume_exactly():
    class Keeper(PPO):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.model = nn.Linear(2, 1)
            self.adam = torch.optim.Adam(self.model.parameters(), 0.1)
            self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.adam, [10, 70])
            self.visits, self.history, self.pair = {}, collections.deque(maxlen=3), (0, "a")
            self.chance, self.draws = random.Random(0), torch.Generator().manual_seed(0)
            self.last = None

        def observe(self, transition):
            super().observe(transition)
            self.adam.zero_grad()
            self.last = (self.model(torch.rand(2, generator=self.draws)) - self.chance.random()).square().sum()
            self.last.backward()
            self.adam.step()
            self.schedule.step()
            self.visits[int(transition.action[0, 0]), 1] = self.visits.get((int(transition.action[0, 0]), 1), 0) + 1
            self.history.append(np.float32(self.last.item()))
            self.first_set_here = getattr(self, "first_set_here", np.float32(1)) * np.float32(1.01)

        def take_metrics(self):
            mine = sum(self.history) + max(self.visits.values()) + self.first_set_here + self.last.item()
            return super().take_metrics() | {"mine": float(mine), "rate": self.schedule.get_last_lr()[0]}

    assert float(table(assert_resumes_exactly(Keeper, "ppo"))[-1]["rate"]) == pytest.approx(0.001)


@pytest.mark.slow
@every_agent
def test_acting_and_learning_can_run_on_different_threads(name):
    (agent, pool), steps = built(name, compiled=True), []
    acting = Acting(Twin(agent, copy.deepcopy(agent.policy)).agent)

    def act():
        for _ in range(32):
            step = acting.act(pool.observations)
            acting.observe(step, pool.step(step.command))
            steps.append(copy.deepcopy(step))
            pool.reset_finished()

    before, thread = flat_weights(agent.policy), threading.Thread(target=act)
    thread.start()
    thread.join()
    assert (agent.updates, torch.equal(flat_weights(agent.policy), before)) == (0, True)
    stored, steps = steps, []
    (thread := threading.Thread(target=act)).start()
    for step in stored:
        agent.store(step)
        agent.update()
    thread.join()
    assert (len(steps), agent.setup.backend.name) == (32, "tape")
    assert not torch.equal(flat_weights(agent.policy), before)


@every_agent
def test_every_parameter_starts_on_an_aligned_address(name):
    agent, _ = make_agent(
        STOCK[name], AGENTS[name].config_class(**SMALL[name]), lambda: Match((24, 24, 3), **suited(name)[1])
    )
    assert all(each.data_ptr() % 64 == 0 for each in agent.policy.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "agent", "settings", "column"),
    [
        ("adaptive_kl.py", "AdaptiveKL", {"learning_rate": 0.01, "n_steps": 16}, "loss_kl"),
        ("munchausen.py", "Munchausen", {"preset": "dqn", "learning_starts": 100, "learning_rate": 0.005}, "bonus"),
    ],
)
def test_the_examples_are_short_and_learn_on_the_tape(file, agent, settings, column):
    assert len((EXAMPLES / file).read_text().splitlines()) < 40
    trained = reverie.train(runpy.run_path(EXAMPLES / file)[agent], Match, steps=2000, quiet=True, **settings)
    assert (reverie.evaluate(trained).mean_return, backend(trained)) == (1, "tape")
    assert any(float(row[column] or 0) for row in table(trained))

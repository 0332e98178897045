"""What people write in an agent does what it says: optimisers, gradients, modes, generators, and changes in mid-run."""

import os
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import SMALL, assert_same_run, flat_weights, table
from subclasses import HEADS, STOCK, assert_resumes_exactly, backend, built, every_agent, learned, run
from torch import nn, optim

import reverie
from reverie.extend import PPO, SAC, Rainbow
from reverie.robot.split_agent import SplitAgent

LONGER = {"steps": 256, "compiled": True}


def assert_tape_gives_eagers_weights(name, agent_class, steps=44, tolerance=3e-5):
    tape, eager = (learned(name, agent_class, steps, compiled=choice) for choice in (True, False))
    assert tape.setup.backend.name == "tape"
    torch.testing.assert_close(flat_weights(tape.policy), flat_weights(eager.policy), rtol=0, atol=tolerance)
    return tape


def with_optimiser(name, make):
    class Replaced(STOCK[name]):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.optimiser = make([each for each in self.policy.parameters() if each.requires_grad])

    return Replaced


def muon(parameters):
    matrices, others = ([each for each in parameters if (each.ndim == 2) == wanted] for wanted in (True, False))
    return [optim.Muon(matrices, 0.001), optim.AdamW(others, 0.001)]


@pytest.mark.slow
@every_agent
def test_the_optimiser_is_pytorchs_and_one_that_replaces_it_is_used(name):
    stock = learned(name, None)
    assert isinstance(stock.optimiser, optim.AdamW)
    assert all(each.grad is not None for each in stock.policy.get_submodule(HEADS[name]).parameters())
    tape = assert_tape_gives_eagers_weights(name, with_optimiser(name, lambda p: optim.SGD(p, 0.001, momentum=0.9)))
    assert all("momentum_buffer" in each for each in tape.optimiser.state.values()) and tape.optimiser.state
    assert not torch.allclose(flat_weights(tape.policy), flat_weights(stock.policy))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "make"), [("ppo", muon), ("rainbow", optim.RMSprop), ("sac", optim.NAdam)])
def test_a_replaced_optimiser_stays_on_the_tape_and_resumes_exactly(name, make, capsys):
    whole = assert_resumes_exactly(with_optimiser(name, make), name, lr_schedule="linear", compiled=True)
    assert (backend(whole), capsys.readouterr().err) == ("tape", "")


@pytest.mark.slow
def test_a_scheduler_of_ones_own_sets_the_rate():
    class Scheduled(PPO):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimiser, 0.5)

        def update(self):
            before = self.updates
            super().update()
            if self.updates > before:
                self.scheduler.step()

    rows = table(assert_resumes_exactly(Scheduled, "ppo", learning_rate=0.01, lr_schedule="constant", **LONGER))
    assert [float(row["learning_rate"]) for row in rows[:3]] == pytest.approx([0.01, 0.005, 0.0025])
    assert float(rows[-1]["approx_kl"]) < float(rows[0]["approx_kl"]) / 100


@pytest.mark.slow
def test_an_optimiser_of_ones_own_gets_the_gradients_since_it_last_cleared_them():
    class Own(PPO):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.offset = nn.Parameter(torch.zeros(()))
            self.own_optimiser = optim.SGD([self.offset], lr=0.01)

        def loss(self, batch):
            return super().loss(batch) | {"offset": -self.offset}

        def update(self):
            before = self.updates
            super().update()
            if self.updates > before and self.updates % 2 == 0:
                self.own_optimiser.step()
                self.own_optimiser.zero_grad()

    # Two updates of two epochs of two minibatches, each with a gradient of -1.
    assert assert_tape_gives_eagers_weights("ppo", Own, 32).offset.item() == pytest.approx(0.08)
    assert_resumes_exactly(Own, "ppo", compiled=True)  # from between two of its steps


def hook_every_gradient(agent):
    for parameter in agent.policy.parameters():
        parameter.register_hook(lambda gradient: 0 * gradient)


def replace_a_layer(agent):
    agent.policy.critic_head = nn.Linear(16, 1)


CHANGES = {
    "gradient hook": hook_every_gradient,
    "class": lambda agent: setattr(type(agent), "strength", 5.0),
    "environment": lambda agent: os.environ.update(STRENGTH="5"),
    "layer": replace_a_layer,
    "frozen": lambda agent: agent.policy.torso.requires_grad_(False),
    "rate": lambda agent: agent.optimiser.param_groups[0].update(lr=0.02, betas=(0.5, 0.9)),
    "optimiser": lambda agent: setattr(agent, "optimiser", optim.SGD(agent.policy.parameters(), 0.1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_run_takes_effect_at_once(change, monkeypatch):
    class Parent(PPO):
        strength = 0.0

        def loss(self, batch):
            weight = self.strength + float(os.environ.get("STRENGTH", 0))
            return super().loss(batch) | {"mine": weight * batch.value.square().mean()}

        def update(self):
            before = self.updates
            super().update()
            if (before, self.updates) == (1, 2):
                CHANGES[change](self)

    weights = []
    for agent_class, compiled in ((PPO, False), (Parent, True), (Parent, False)):
        monkeypatch.setenv("STRENGTH", "0")
        weights.append(flat_weights(learned("ppo", type("Child", (agent_class,), {}), 48, compiled=compiled).policy))
    torch.testing.assert_close(weights[1], weights[2], rtol=0, atol=2e-5)
    assert (weights[1] - weights[0]).abs().max() > 1e-4


def test_an_edit_to_our_own_source_counts_as_a_users(monkeypatch):
    stock = PPO.loss
    names = {"stock": stock, "__name__": stock.__module__}
    edited = "lambda self, batch: stock(self, batch) | {'mine': float(self.updates >= 2) * batch.value.square().mean()}"
    monkeypatch.setattr(PPO, "loss", eval(edited, names))
    assert assert_tape_gives_eagers_weights("ppo", None, 48).metrics.latest["loss_mine"] > 0


def with_dropout(name, share):
    class Dropping(STOCK[name].policy_class):
        def __init__(self, *facts):
            super().__init__(*facts)
            self.dropout, self.pretrained = nn.Dropout(share), nn.Dropout(0.5).eval()
            head = self.get_submodule("actor_head.linear" if name == "ppo" else HEADS[name])
            head.dropout, head.pretrained = self.dropout, self.pretrained
            head.register_forward_pre_hook(lambda own, given: (own.pretrained(own.dropout(given[0])), *given[1:]))

    return type("Dropped", (STOCK[name],), {"policy_class": Dropping})


@pytest.mark.slow
@every_agent
def test_dropout_works_while_an_agent_learns_and_not_while_it_acts(name):
    dropped = assert_tape_gives_eagers_weights(name, with_dropout(name, 0.9), tolerance=2e-4)
    assert (dropped.policy.dropout.training, dropped.policy.pretrained.training) == (True, False)  # as they were made
    seen = dropped.acting.carried.peek(dropped.setup.observations.zeros(3))
    np.testing.assert_equal(*(dropped.acting.notes_at(seen) for _ in range(2)))
    without, stock = learned(name, with_dropout(name, 0.0)), learned(name, None)
    assert not torch.allclose(flat_weights(dropped.policy), flat_weights(without.policy))
    torch.testing.assert_close(flat_weights(without.policy), flat_weights(stock.policy))


def test_ppos_ratio_starts_at_one_under_dropout():
    rows = table(run(with_dropout("ppo", 0.9), "ppo", n_epochs=1, batch_size=32, learning_rate=0.05))
    assert max(abs(float(row["approx_kl"])) for row in rows) < 1e-6


def test_spectral_norm_holds_in_rainbow():
    class Spectral(Rainbow.policy_class):
        def __init__(self, *facts):
            super().__init__(*facts)
            nn.utils.parametrizations.spectral_norm(self.network.trunk.hidden[0])

    agent = type("Normed", (Rainbow,), {"policy_class": Spectral})
    trained = run(agent, "rainbow", preset="dqn", learning_rate=0.02, train_freq=1, **LONGER)
    weight = reverie.load(trained)._module.network.trunk.hidden[0].weight
    assert (backend(trained), torch.linalg.matrix_norm(weight, 2).item()) == ("tape", pytest.approx(1, abs=0.05))


class Resetting(SAC):
    def update(self):
        before = self.updates
        super().update()
        if self.updates > before and self.updates % 10 == 0:
            self.policy.critics[0].head.reset_parameters()
            self.policy.log_temperature.data += np.random.randn() / 10 + random.gauss() / 10


def global_states():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        (np.random.get_state()[1].tolist(), np.random.get_state()[2:]),
    )


def test_the_global_generators_follow_the_seed_resume_exactly_and_are_given_back():
    np.random.randn()  # which leaves a second number waiting
    before = global_states()
    whole = assert_resumes_exactly(Resetting, "sac", train_freq=4)
    assert global_states() == before
    torch.rand(1), np.random.rand(), random.random()
    drawing = lambda row: (torch.rand(1), np.random.rand(), random.random())  # noqa: E731
    assert_same_run(whole, run(Resetting, "sac", "again", train_freq=4, on_metrics=drawing))


def test_a_learner_gives_the_generators_back_after_each_call_and_saves_its_own():
    env = gym.make("Pendulum-v1")
    learner = reverie.online(Resetting, env.observation_space, env.action_space, **SMALL["sac"], compiled=False)

    def steps(learner, count):
        for _ in range(count):
            torch.rand(1), np.random.randn()
            before = global_states()
            action = learner.act(np.float32([1, 0, 0]))
            learner.observe(-1.0, np.float32([0, 1, 0]))
            assert global_states() == before
        return action

    steps(learner, 90)
    loaded = reverie.Learner.load(learner.save("saved"))
    assert steps(learner, 60) == steps(loaded, 60)


@pytest.mark.slow
@pytest.mark.parametrize("stopped_at", [96, 320])
def test_a_run_that_falls_back_to_eager_part_way_resumes_exactly(stopped_at, capsys):
    class Moving(PPO):
        power = 2.1

        def update(self):
            self.power = 2.1 + 0.01 * self.updates
            super().update()

        def loss(self, batch):
            return super().loss(batch) | {"mine": (batch.value.abs() ** self.power).mean()}

    whole = run(Moving, "ppo", "whole", steps=416, lr_schedule="constant", compiled=True)
    assert (backend(whole), "Moving.power, which keeps changing" in capsys.readouterr().err) == ("eager", True)
    run(Moving, "ppo", "broken", steps=stopped_at, lr_schedule="constant", compiled=True)
    assert_same_run(whole, reverie.resume("broken", steps=416, quiet=True))


def test_a_stale_trace_stops_the_run_before_a_checkpoint_and_the_resume_is_eager(capsys):
    class Hidden:
        weight = 0.0

    hidden = Hidden()
    hidden.weight = 0.0

    class Unseen(PPO):
        def update(self):
            super().update()
            if self.updates == 4:
                hidden.__dict__ = {"weight": 5.0}  # which no guard notices

        def loss(self, batch):
            return super().loss(batch) | {"mine": hidden.weight * batch.value.square().mean()}

    with pytest.raises(reverie.RunError, match=r"(?s)Updates 4 to [56] may be wrong.*checkpoint at step 96 is intact"):
        run(Unseen, "ppo", checkpoint_every=96, **LONGER)
    hidden.weight = 0.0
    rows = table(reverie.resume("run", quiet=True))
    assert [float(row["loss_mine"]) > 0 for row in rows] == [False] * 4 + [True] * 4
    assert (backend("run"), "changes unseen" in capsys.readouterr().err) == ("eager", True)


def test_a_discrete_ppo_has_no_empty_parameter_and_a_loss_that_is_nan_stops_it():
    assert all(each.numel() for each in built("ppo")[0].policy.parameters())
    loss = lambda self, batch: PPO.loss(self, batch) | {"mine": batch.value[:0].mean()}  # noqa: E731
    with pytest.raises(reverie.RunError, match="not finite"):
        run(type("Empty", (PPO,), {"loss": loss}), "ppo")


@pytest.mark.slow
def test_a_compiled_method_is_part_of_the_run():
    class Curious(PPO):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.model = nn.Linear(1, 1)
            self.model_optimiser = optim.Adam(self.model.parameters())

        @reverie.compile
        def fit(self, count):
            self.model_optimiser.zero_grad()
            (loss := (self.model(torch.randn(4, 1)) - count).square().mean()).backward()
            self.model_optimiser.step()
            return loss.item()

        def update(self):
            self.metrics.add({"fit": self.fit(self.updates), "is_eager": self.fit.backend == "eager"})
            super().update()

    assert table(assert_resumes_exactly(Curious, "ppo", compiled=True))[-1]["is_eager"] == "0.0"
    assert table(run(Curious, "ppo", "eager"))[-1]["is_eager"] == "1.0"


def test_in_real_time_a_changed_attribute_of_the_policy_reaches_the_acting_copy():
    class Scaled(SAC.policy_class):
        gain, limits = 1.0, None

    class Slowed(SAC):
        policy_class = Scaled

        def choose(self, observation, noise):
            policy = self.policy
            return policy.gain * super().choose(observation, noise) + (policy.limits["shift"] if policy.limits else 0)

    agent, pool = built("sac", Slowed, num_envs=1, compiled=True)
    agent.acting.is_warming_up = False
    split, policy = SplitAgent(agent), agent.policy
    assert split.act(pool.observations).any()
    for change, expected in [
        (lambda: setattr(policy, "gain", 0.0), 0),
        (lambda: setattr(policy, "limits", {"shift": torch.tensor(0.5)}), 0.5),
        (lambda: policy.limits["shift"].fill_(0.25), 0.25),
    ]:
        change()
        split._next_survey = 0
        split._publish(has_learned=True)
        assert split.act(pool.observations) == expected

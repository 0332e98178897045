"""Notes of `choose`, keys of the info and columns of one's own reach a batch, in the rows that they belong to."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from helpers import SMALL, collect, make_agent, table
from torch import nn
from toy_envs import Toy

import reverie
from reverie.extend import STORM, Algorithm, Demonstration, PolicyModule, Replay, Rollout, TransitionConfig


class Idle(PolicyModule):
    def __init__(self, *facts):
        super().__init__(*facts)
        self.layer = nn.Linear(2, 1)

    def forward(self, observations):
        return torch.zeros_like(observations["vector"][:, :1])


class Noting(Algorithm):
    """Every note follows from the observation, so a batch shows whether its rows belong together."""

    policy_class = Idle
    info_keys = ("cost",)
    transient = ("results",)

    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.results = []

    def notes(self, vector):
        return {"first": vector[:, 0], "doubled": 2 * vector}

    def choose(self, observation, noise):
        return self.policy(observation), self.notes(observation["vector"])

    def read(self, batch):
        columns = {name: getattr(batch, name) for name in ("first", "doubled", "cost", "mine")}
        return columns | {"vector": batch.observation["vector"]}


class OnPolicy(Noting):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.rollout = Rollout(self, 8, values=["first"])

    def learn(self):
        steps = self.rollout.take()
        steps.mine = steps.first - steps.cost
        for minibatches in self.rollout.minibatches(steps, 12):
            self.results.append(copy.deepcopy(self.traced(self.read, minibatches)))


class OffPolicy(Noting):
    kept = {"first": 0, "doubled": 2}

    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.replay = Replay(self, notes=self.kept)

    def learn(self):
        rows = self.replay.sample()
        rows.mine = rows.first - rows.cost
        self.results.append(copy.deepcopy(self.traced(self.read, rows)))


def built(kind, *, compiled=False, learning_starts=0, **facts):
    config = TransitionConfig(learning_starts=learning_starts, batch_size=8, buffer_size=100, n_steps=2, train_freq=6)
    agent, pool = make_agent(kind, config, Toy, compiled=compiled, **facts)
    agent.acting.is_warming_up = bool(learning_starts)
    return agent, pool


def play(agent, pool, steps):
    """A step costs the second number of the observation that it starts from."""
    with agent.setup.surroundings.entered():
        for _ in range(steps):
            transition = pool.step(agent.act(pool.observations))
            agent.observe(dataclasses.replace(transition, info={"cost": transition.observation["vector"][:, 1]}))
            pool.reset_finished()
            agent.update()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("kind", "updates"), [(OnPolicy, 3), (OffPolicy, 11)])
def test_each_column_comes_with_its_own_observation(kind, updates, compiled):
    agent, pool = built(kind, compiled=compiled)
    play(agent, pool, 24)
    assert (len(agent.results), agent.setup.backend.name) == (updates, "tape" if compiled else "eager")
    for found in agent.results:
        first, second = np.moveaxis(found["vector"], -1, 0)
        expected = {"first": first, "doubled": 2 * found["vector"], "cost": second, "mine": first - second}
        np.testing.assert_equal(found, expected | {"vector": found["vector"]})


@pytest.mark.parametrize("kind", [OnPolicy, OffPolicy])
def test_they_survive_a_checkpoint(kind):
    (agent, pool), (restored, _) = built(kind), built(kind)
    play(agent, pool, 13)
    restored.set_state(copy.deepcopy(agent.get_state()))
    agent.results.clear()
    environments = copy.deepcopy(pool.get_state())
    play(agent, pool, 4)
    pool.restore(environments, replay=True)
    play(restored, pool, 4)
    assert agent.results
    np.testing.assert_equal(restored.results, agent.results)


def test_a_rollout_has_a_bootstrapped_note_at_the_state_that_each_step_reached():
    class Keeping(OnPolicy):
        def observe(self, transition):
            self.results.append(transition.next_observation["vector"][:, 0].copy())
            super().observe(transition)

        def learn(self):
            self.steps_seen = copy.deepcopy(self.rollout.take())

    agent, pool = built(Keeping)
    play(agent, pool, 24)
    assert agent.steps_seen.truncated[3].all()
    np.testing.assert_array_equal(agent.steps_seen.next_first, agent.results[16:])


def test_a_column_that_only_an_earlier_rollout_had_is_gone():
    class Once(OnPolicy):
        def learn(self):
            steps = self.rollout.take()
            if not self.updates:
                steps.mine = steps.first
            self.traced(self.read, next(self.rollout.minibatches(steps, 12)))

    agent, pool = built(Once, compiled=True)
    play(agent, pool, 8)
    with pytest.raises(AttributeError, match="no column 'mine'"):
        play(agent, pool, 8)


def test_random_steps_and_demonstrations_have_zeros_for_notes():
    agent, pool = built(OffPolicy, learning_starts=100, has_demos=True)
    agent.learn_from([Demonstration({"vector": np.ones((4, 2), "f")}, np.ones((3, 1), "f"), np.ones(3), True)])
    play(agent, pool, 5)
    rows = agent.replay.sample()
    assert (rows.first.tolist(), rows.doubled.tolist()) == ([0] * 8, [[0, 0]] * 8)
    assert rows.demonstrated.tolist() == [0] * 4 + [1] * 4
    assert torch.equal(rows.cost, rows.observation["vector"][:, 1] * (1 - rows.demonstrated))


def noting(*names):
    return {"notes": lambda self, vector: dict.fromkeys(names, vector[:, 0])}


@pytest.mark.parametrize(
    ("kind", "members", "message"),
    [
        *((OnPolicy, noting("first", name), f"column called {name}") for name in ("action", "cost", "next_first")),
        (OnPolicy, noting("frist"), "bootstraps from 'first'.*Did you mean 'frist'"),
        *((OffPolicy, {"kept": [name]}, f"column called {name}") for name in ("action", "cost", "demonstrated")),
        (OffPolicy, noting("first"), "'doubled', which choose does not give"),
        (OffPolicy, noting(), "'first', which choose does not give"),
        (OffPolicy, noting("first", "doubled"), r"'doubled' with shape \(2,\).*gives \(\)"),
    ],
)
def test_a_column_that_would_be_lost_or_mixed_up_is_refused(kind, members, message):
    with pytest.raises(reverie.InputError, match=message):
        play(*built(type("Mine", (kind,), members), num_envs=2), 8)


class Costly(Toy):
    def step(self, action):
        return *super().step(action)[:4], {"cost": float(self.t)}


class Counting(OnPolicy):
    costs = []

    def learn(self):
        self.costs.append(self.rollout.take().cost.copy())


@pytest.mark.slow
@pytest.mark.parametrize("way", ["here", "workers", "batch", "online"])
def test_a_key_of_the_info_arrives_however_the_steps_are_collected(way):
    Counting.costs.clear()
    if way == "online":
        learner, env = reverie.online(Counting, Toy.observation_space, Toy.action_space), Costly()
        observation, _ = env.reset()
        for _ in range(8):
            observation, reward, _, _, info = env.step(learner.act(observation))
            learner.observe(reward, observation, info=info)
    elif way == "batch":
        reverie.train(Counting, lambda: SyncVectorEnv([Costly] * 2), steps=16, eval_every=0, quiet=True)
    else:
        workers = int(way == "workers")
        reverie.train(Counting, Costly, steps=16, num_envs=2, workers=workers, eval_every=0, quiet=True)
    assert (Counting.costs[0] == np.arange(1, 9)[:, None]).all()


def test_storms_world_loss_gets_it_beside_its_step():
    class Checking(STORM):
        info_keys = ("cost",)

        def world_loss(self, batch):
            is_first = batch.has_step & batch.windows["is_first"]
            batch.metrics["first_cost"] = (batch.cost * is_first).sum() - is_first.sum()
            batch.metrics["cost"] = batch.cost.mean()
            return super().world_loss(batch)

    run = reverie.train(Checking, Costly, steps=200, eval_every=0, compiled=False, quiet=True, **SMALL["storm"])
    assert (float(table(run)[-1]["first_cost"]), float(table(run)[-1]["cost"]) > 5) == (0, True)


def test_demonstrations_that_no_component_takes_are_refused():
    demos = [{"obs": np.zeros((4, 2)), "actions": np.zeros(3, int), "rewards": np.ones(3)}]
    with pytest.raises(reverie.InputError, match="OnPolicy has no use for demos"):
        reverie.train(OnPolicy, Costly, demos=demos, quiet=True)


def test_a_column_may_be_a_reversed_view():
    class Reversing(OnPolicy):
        def learn(self):
            steps = self.rollout.take()
            steps.mine = steps.cost[::-1].cumsum(0)[::-1]
            (minibatches,) = self.rollout.minibatches(steps, 8)
            assert self.traced(self.read, minibatches)["mine"].max() == 36

    assert reverie.train(Reversing, Costly, steps=8, num_envs=1, eval_every=0, compiled=False, quiet=True).finished


def test_a_replay_holds_an_action_as_the_environment_got_it():
    class Wild(OffPolicy):
        info_keys = ()

        def choose(self, observation, noise):
            action, notes = super().choose(observation, noise)
            return action + 3, notes

    config = TransitionConfig(learning_starts=0, buffer_size=100)
    agent, pool = make_agent(Wild, config, lambda: Toy(continuous=True), compiled=False)
    agent.acting.is_warming_up = False
    collect(agent, pool, 8)
    assert (agent.replay.sample().action == 1).all()

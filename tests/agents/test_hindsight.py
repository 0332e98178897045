"""Relabelled rows against episodes kept in lists, and goals that chance never reaches."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from goal_envs import Puck, Rover, Sprinter
from gymnasium import spaces
from helpers import CONTINUOUS, SMALL, assert_same_run, collect, drop_checkpoints_after, layout_of, make_agent, train
from subclasses import STOCK
from toy_envs import Toy

import reverie
from reverie.core.goals import Goals

every_agent = pytest.mark.parametrize("name", ["rainbow", "cqn", "sac", "flow"])
GOAL = spaces.Box(-1e6, 1e6, (1,), np.float32)


class Count(Toy):
    """Counts up from a number that names the episode. A goal pays 100 for being met, less the distance to it."""

    observation_space = spaces.Dict(achieved_goal=GOAL, desired_goal=GOAL)

    def observe(self):
        if not self.t:
            self.start, self.length = 100 * self.np_random.integers(1000), self.np_random.integers(1, 7)
        return {"achieved_goal": np.float32([self.start + self.t]), "desired_goal": np.float32([-1])}

    def outcome(self, action):
        is_over = self.t == self.length
        return -self.start - self.t - 1.0, is_over and self.length % 2 == 0, is_over and self.length % 2 == 1

    def compute_reward(self, achieved, desired, info):
        return (100 * (achieved == desired) - abs(achieved - desired))[..., 0]


class Plane(Toy):
    """A point that moves a cell at a time. Only the goal's own cell pays, and it is always in the far corner."""

    observation_space = spaces.Dict(achieved_goal=spaces.Box(0, 7, (2,)), desired_goal=spaces.Box(0, 7, (2,)))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1.5, 1.5, (2,)) if continuous else spaces.MultiDiscrete([3, 3], start=[-1, -1])

    def observe(self):
        self.at = self.at if self.t else np.zeros(2)
        return {"achieved_goal": np.float32(self.at), "desired_goal": np.float32([7, 7])}

    def step(self, action):
        self.t += 1
        self.at = np.clip(self.at + np.clip(np.rint(action), -1, 1), 0, 7)
        return self.observe(), float(self.compute_reward(self.at, 7, {})), False, self.t == 10, {}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) * 1.0


def with_hindsight(name, make_env, **settings):
    """Its judge is one more environment."""
    judge = make_env()
    goals = Goals(layout_of(judge.observation_space), judge.compute_reward, getattr(judge, "compute_terminated", None))
    config = STOCK[name].config_class(**SMALL[name] | {"hindsight": True} | settings)
    return make_agent(STOCK[name], config, make_env, num_envs=2, compiled=False, goals=goals)


@pytest.mark.parametrize(("n_steps", "stack"), [(1, 1), (3, 2)])
@pytest.mark.parametrize("ends_at_the_goal", [False, True])
def test_a_relabelled_row_is_the_step_that_its_goal_would_have_given(n_steps, stack, ends_at_the_goal):
    """No real step reaches its goal, so only `compute_terminated` can say that that ends an episode."""
    env = type("Ending", (Count,), {"compute_terminated": lambda _, a, b, info: a == b}) if ends_at_the_goal else Count
    settings = {"buffer_size": 40, "frame_stack": stack, "n_steps": n_steps, "gamma": 0.5, "hindsight_share": 0.8}
    (agent, pool), episodes = with_hindsight("rainbow", env, prioritized=False, **settings), {}
    for _ in range(61):
        agent.observe(step := pool.step(agent.act(pool.observations)))
        for reached, terminated in zip(step.next_observation["vector"][:, 0], step.terminated, strict=True):
            episodes[reached // 100] = (reached, terminated)
        pool.reset_finished()
    memory, seen = agent.replay.memory, set()
    batch = memory.sample(np.random.default_rng(0).random(600), 0)
    real_returns = batch.returns.copy()
    agent.replay.hindsight.relabel(batch, memory)
    now, after = (each["vector"].reshape(600, stack, 2) for each in (batch.observations, batch.next_observations))
    is_untouched = (now[:, :, 1] == -1).all(1)
    assert is_untouched.mean() == pytest.approx(0.2, abs=0.05)
    assert np.array_equal(batch.returns[is_untouched], real_returns[is_untouched])
    for row in np.flatnonzero(~is_untouched):
        here, goal = now[row, -1]
        last, terminated = episodes[here // 100]
        assert here < goal <= last
        assert {*now[row, :, 1], *after[row, :, 1]} == {goal}
        total, discount = 0, 1
        for reached in np.arange(here + 1, min(here + n_steps, last) + 1):
            total += discount * (100 * (reached == goal) - abs(reached - goal))
            discount *= 0 if (ends_at_the_goal and reached == goal) or (terminated and reached == last) else 0.5
        assert (batch.returns[row], batch.discounts[row]) == (total, discount)
        seen.add("next" if goal == here + 1 else "last" if goal == last else "between")
    assert len(seen) == 3


def relabelled(name, env):
    """After random steps: whether each drawn row reaches its goal, whether it ends, and where it gets to."""
    make_env = lambda: env(continuous=name in CONTINUOUS)  # noqa: E731
    agent, pool = with_hindsight(name, make_env, n_steps=1, buffer_size=1000, hindsight_share=1.0)
    collect(agent, pool, 150)
    rows = agent.replay.sample(1000)
    return (rows.returns > 0).numpy(), (rows.discounts == 0).numpy(), rows.next_observation["vector"][:, 0].numpy()


@every_agent
def test_real_steps_show_that_reaching_a_goal_ends_an_episode(name):
    reaches, ends, _ = relabelled(name, Puck)
    assert 0.1 < reaches.mean() < 0.9
    assert np.array_equal(ends, reaches)


@every_agent
def test_an_ending_that_came_from_the_info_is_kept(name):
    reaches, ends, place = relabelled(name, Sprinter)
    assert len({*zip(reaches, ends, strict=True)}) >= 3
    assert np.array_equal(ends, place > Sprinter.cliff)


def test_flows_unit_of_return_follows_rewards_that_only_hindsight_gives():
    agent, pool = with_hindsight("flow", lambda: Plane(continuous=True), batch_size=64)
    collect(agent, pool, 5)
    assert agent.scales.peak == 0
    agent.make_update(agent.learn)
    assert agent.policy.return_unit >= 1
    assert agent.metrics.take()["loss_q"] <= 1


def test_a_step_that_only_rounding_brings_within_its_goal_teaches_nothing_of_endings():
    agent, pool = with_hindsight("rainbow", Puck)
    collect(agent, pool, 150)
    step = pool.step(agent.act(pool.observations))
    step.next_observation["vector"][:, 0] = step.observation["vector"][:, 1]
    step.reward[:], step.terminated[:] = 0, False
    agent.observe(step)
    assert agent.replay.hindsight.at_a_goal() == (1, True)


@pytest.mark.slow
@every_agent
def test_a_judgement_that_changes_the_environment_gives_one_run_wherever_that_is(name):
    settings = {"hindsight": True, "num_envs": 1, "steps": 120, "train_freq": 8}
    here, in_a_worker = (train(Rover, f"workers-{n}", name, workers=n, **settings) for n in (0, 1))
    assert_same_run(here, in_a_worker)
    assert_same_run(here, train(Rover(continuous=name in CONTINUOUS), "object", name, **settings))


LEARNING = {
    "rainbow": {"train_freq": 1, "noisy": False, "exploration_final_eps": 0.2, "prioritized": False},
    "cqn": {"train_freq": 1, "levels": 1, "bins": 3, "feature_size": 16},
    "sac": {"train_freq": 1, "entropy_per_dimension": 0.0, "seed": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("agent", LEARNING)
def test_hindsight_leads_to_a_goal_that_is_otherwise_never_found(agent, capsys):
    settings = {"steps": 4000, "buffer_size": 5000, "batch_size": 32, "hidden_sizes": (32, 32), "n_atoms": 31}
    settings |= {"gamma": 0.8, "n_steps": 1, "learning_rate": 3e-3, "compiled": True} | LEARNING[agent]
    run = train(Plane, "run", agent, hindsight=True, **settings)
    assert reverie.evaluate(run, episodes=1).mean_return >= 3
    assert "compute_reward" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNING)
def test_with_an_ending_at_the_goal_values_stay_near_its_one_reward(name):
    settings = {"steps": 1500, "buffer_size": 2000, "batch_size": 32, "hidden_sizes": (32, 32), "n_atoms": 31}
    settings |= {"gamma": 0.9, "n_steps": 1, "learning_rate": 3e-3, "compiled": True} | LEARNING[name]
    run = train(Puck, "run", name, hindsight=True, **settings)
    beside_the_goal = {"achieved_goal": [0.1], "desired_goal": [0.3]}
    assert reverie.load(run).inspect(beside_the_goal).value == pytest.approx(1, abs=0.25)  # and not 1 / (1 - γ)
    assert reverie.evaluate(run, episodes=20).mean_return == 1


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "workers"), [("rainbow", 0), ("cqn", 0), ("sac", 1)])
def test_a_run_resumes_exactly(agent, workers):
    settings = {"hindsight": True, "train_freq": 8, "workers": workers, "env_args": {"continuous": agent in CONTINUOUS}}
    whole = train(f"{__file__}:Plane", "whole", agent, checkpoint_every=100, **settings)
    drop_checkpoints_after(shutil.copytree(whole, "broken"), 100)
    assert_same_run(whole, reverie.resume("broken", quiet=True))


def test_rewards_that_compute_reward_does_not_explain_are_refused():
    def batch():
        return gym.vector.SyncVectorEnv([lambda: gym.wrappers.TransformReward(Plane(), lambda r: r - 1)] * 2)

    with pytest.raises(reverie.InputError, match="other rewards than compute_reward"):
        train(batch, "run", "rainbow", hindsight=True, steps=50)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Toy, {}, "needs a method compute_reward"),
        (type("Flat", (Toy,), {"compute_reward": max}), {}, "'achieved_goal' and 'desired_goal'"),
        (type("Informed", (Count,), {"compute_reward": lambda s, a, b, info: info[0]["force"]}), {}, "empty info"),
        (type("Single", (Count,), {"compute_reward": lambda *_: -1.0}), {}, "a finite reward for each"),
        (Count, {"rnd": True}, "without rnd"),
        (Count, {"clip_rewards": True}, "without clip_rewards"),
    ],
)
def test_what_hindsight_cannot_do_is_refused(env, settings, message):
    with pytest.raises(reverie.InputError, match=message):
        train(env, "run", "rainbow", hindsight=True, **settings)


def test_a_learner_without_an_environment_refuses_it():
    with pytest.raises(reverie.InputError, match="only train has"):
        reverie.online("rainbow", Count.observation_space, Count.action_space, hindsight=True, **SMALL["rainbow"])

"""Relabelled rows against episodes kept in lists, and goals that chance never reaches."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import CONTINUOUS, SMALL, assert_same_run, drop_checkpoints_after, train
from toy_envs import Toy

import reverie
from reverie.core.goals import Goals
from reverie.envs.pool import EnvPool
from reverie.envs.source import find_env
from reverie.memory.hindsight import relabel
from reverie.memory.replay import Replay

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


@pytest.mark.parametrize(("n_steps", "stack"), [(1, 1), (3, 2)])
@pytest.mark.parametrize("ends_at_the_goal", [False, True])
def test_a_relabelled_row_is_the_step_that_its_goal_would_have_given(n_steps, stack, ends_at_the_goal):
    with EnvPool(find_env(Count), 2) as pool:
        layout, episodes = pool.observation_layout, {}
        replay = Replay(layout, action_size=1, capacity=40, envs=2, stack=stack, n_steps=n_steps, gamma=0.5, alpha=0)
        pool.reset_all()
        for _ in range(61):
            step = pool.step(np.zeros((2, 1), np.float32))
            replay.add(step, step.action, step.reward)
            for reached, terminated in zip(step.next_observation["vector"][:, 0], step.terminated, strict=True):
                episodes[reached // 100] = (reached, terminated)
            pool.reset_finished()
    goals = Goals(layout, Count().compute_reward, (lambda a, b, _: a == b) if ends_at_the_goal else None)
    generator, seen = np.random.default_rng(0), set()
    batch = replay.sample(generator.random(600), 0)
    untouched = batch.returns[500:].copy()
    relabel(batch, replay, goals, np.arange(500), generator.random(500))
    now, after = (each["vector"].reshape(600, stack, 2) for each in (batch.observations, batch.next_observations))
    assert (now[500:, :, 1] == -1).all()
    assert np.array_equal(batch.returns[500:], untouched)
    for row in range(500):
        here, goal = now[row, -1]
        last, terminated = episodes[here // 100]
        assert here < goal <= last
        assert {*now[row, :, 1], *after[row, :, 1]} == {goal}
        total, discount = 0, 1
        for reached in np.arange(here + 1, min(here + n_steps, last) + 1):
            total += discount * (100 * (reached == goal) - abs(reached - goal))
            discount *= 0 if (reached == goal if ends_at_the_goal else terminated and reached == last) else 0.5
        assert (batch.returns[row], batch.discounts[row]) == (total, discount)
        seen.add("next" if goal == here + 1 else "last" if goal == last else "between")
    assert len(seen) == 3


LEARNING = {
    "rainbow": {"train_freq": 1, "noisy": False, "exploration_final_eps": 0.2, "prioritized": False},
    "cqn": {"train_freq": 1, "levels": 1, "bins": 3, "feature_size": 16},
    "sac": {"train_freq": 1, "entropy_per_dimension": 0.0},
}


@pytest.mark.parametrize("agent", LEARNING)
def test_hindsight_leads_to_a_goal_that_is_otherwise_never_found(agent, capsys):
    settings = {"steps": 4000, "buffer_size": 5000, "batch_size": 32, "hidden_sizes": (32, 32), "n_atoms": 31}
    settings |= {"gamma": 0.8, "n_steps": 1, "learning_rate": 3e-3} | LEARNING[agent]
    run = train(Plane, "run", agent, hindsight=True, **settings)
    assert reverie.evaluate(run, episodes=1).mean_return >= 3
    assert "compute_reward" not in capsys.readouterr().err


@pytest.mark.parametrize(("agent", "workers"), [("rainbow", 0), ("cqn", 0), ("sac", 1)])
def test_a_run_resumes_exactly(agent, workers):
    settings = {"hindsight": True, "workers": workers, "env_args": {"continuous": agent in CONTINUOUS}}
    whole = train(f"{__file__}:Plane", "whole", agent, checkpoint_every=100, **settings)
    drop_checkpoints_after(shutil.copytree(whole, "broken"), 100)
    assert_same_run(whole, reverie.resume("broken", quiet=True))


def test_rewards_that_compute_reward_does_not_explain_get_a_warning(capsys):
    def batch():
        return gym.vector.SyncVectorEnv([lambda: gym.wrappers.TransformReward(Plane(), lambda r: r - 1)] * 2)

    train(batch, "run", "rainbow", hindsight=True, steps=50)
    assert capsys.readouterr().err.count("other rewards than compute_reward()") == 1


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
    with pytest.raises(reverie.InputError, match="only with train"):
        reverie.online("rainbow", Count.observation_space, Count.action_space, hindsight=True, **SMALL["rainbow"])

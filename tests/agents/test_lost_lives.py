"""A lost life ends the return, but with `life_loss_keeps_memory` not the frame stack or the context."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from helpers import SMALL, assert_same_run, collect, drop_checkpoints_after, make_agent, train

import reverie
from reverie.agents.registry import AGENTS
from reverie.envs.pool import EnvPool
from reverie.envs.source import find_env
from reverie.memory.sequences import draw_windows


class Lives(gym.Env):
    """It shows the step's number and pays 1. A life is lost on reaching 3, and the game on reaching 6."""

    observation_space = gym.spaces.Box(0, 6, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(1, self.time, np.float32), 1.0, self.time == 6, False, {"life_lost": self.time % 3 == 0}


def played(name, steps, keeps, **settings):
    kind = AGENTS[name]
    config = kind.config_class(**SMALL[name] | settings)
    agent, _ = make_agent(kind.agent_class(), config, Lives, num_envs=1, compiled=False)
    pool = EnvPool(find_env(Lives), 1, life_loss_ends=True, life_loss_keeps_memory=keeps)
    pool.reset(0)
    collect(agent, pool, steps)
    return agent, pool


@pytest.mark.parametrize(("keeps", "stack"), [(True, [2, 3]), (False, [3, 3])])
def test_rainbow_acts_and_learns_on_the_same_stack_after_a_lost_life(keeps, stack):
    agent, pool = played("rainbow", 3, keeps, frame_stack=2, n_steps=2, gamma=0.5)
    assert agent.acting.carried.peek(pool.observations)["vector"].tolist() == [stack]
    collect(agent, pool, 3)
    rows = agent.replay.memory.sample(np.full(6, 0.5), 0)
    assert rows.observations["vector"].tolist() == [[0, 0], [0, 1], [1, 2], stack, [3, 4], [4, 5]]
    assert (rows.returns.tolist(), rows.discounts.tolist()) == ([1.5, 1.5, 1] * 2, [0.25, 0, 0] * 2)
    assert agent.acting.carried.peek(pool.observations)["vector"].tolist() == [[0, 0]]


def test_storms_context_and_windows_go_on_past_a_lost_life():
    agent, _ = played("storm", 5, True)
    assert agent.acting.carried.arrays["length"].tolist() == [3]
    windows = draw_windows(agent.replay.memory, np.zeros(1), 5)
    assert (windows.positions.tolist(), windows.terminated.tolist()) == ([[0, 1, 2, 3, 4]], [[0, 0, 1, 0, 0]])


def test_an_episode_that_is_abandoned_at_a_lost_life_still_does_not_bootstrap():
    agent, pool = played("rainbow", 3, True, n_steps=1)
    agent.abandon(0, pool.observations)
    assert agent.replay.memory.sample(np.full(3, 0.5), 0).discounts.astype(bool).tolist() == [True, True, False]


def test_a_run_resumes_exactly_at_a_lost_life_and_ppo_refuses_the_setting():
    settings = {"life_loss_ends_episode": True, "life_loss_keeps_memory": True, "frame_stack": 2, "steps": 100}
    run = train(lambda: Lives(), "whole", "rainbow", checkpoint_every=90, **settings)
    drop_checkpoints_after(shutil.copytree(run, "broken"), 90)
    assert_same_run(run, reverie.resume("broken", quiet=True))
    with pytest.raises(reverie.InputError, match="Only rainbow and storm"):
        train(lambda: Lives(), "ppo", **settings)

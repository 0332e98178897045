"""What holds for every stock agent."""

import ast
import importlib
import inspect
import re

import numpy as np
import pytest
from helpers import SMALL, SMALL_DREAMS, table, train
from toy_envs import Match, Toy

import reverie
from reverie import extend


@pytest.mark.parametrize("agent", SMALL)
def test_a_batch_that_cannot_fit_is_refused_at_the_start(agent, monkeypatch):
    monkeypatch.setattr("reverie.core.limits.machine_memory", lambda: 10**9)
    settings = {"ppo": {"n_steps": 32_768}, "storm": SMALL_DREAMS}.get(agent, {})
    with pytest.raises(reverie.InputError, match="Lower batch_size"):
        train(Match, "run", agent, batch_size=65_536, env_args={"image": [40, 40, 3]}, **settings)


@pytest.mark.parametrize(
    ("agent", "settings"),
    [("rainbow", {"noisy_sigma": 9}), ("rainbow", {"noisy": False, "exploration_final_eps": 0.5}), ("cqn", {})],
)
def test_a_q_learners_policy_can_be_sampled(agent, settings):
    policy = reverie.load(train(Toy, "run", agent, steps=20, compiled=False, **settings), seed=0)
    greedy, sampled = (np.ravel([policy([0.1, 0.2], greedy=flag) for _ in range(40)]) for flag in (True, False))
    assert len(set(greedy)) == 1 < len(set(sampled))


@pytest.mark.parametrize("agent", SMALL)
def test_its_algorithm_imports_only_its_own_parts_and_the_public_blocks(agent):
    module = importlib.import_module(f"reverie.agents.{agent}.algorithm")
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.ImportFrom) and re.match(rf"reverie\.(?!agents\.{agent}\b)", node.module):
            assert {each.name for each in node.names} <= {*extend.__all__, *reverie.__all__}


def test_a_subclass_that_counts_in_the_agents_own_steps_is_refused():
    class Counting(extend.PPO):
        def update(self):
            self.steps += 1

    with pytest.raises(reverie.InputError, match=r"Counting sets self\.steps"):
        reverie.train(Counting, "CartPole-v1", steps=64, compiled=False, quiet=True)


def test_a_linear_schedule_ends_at_zero_where_the_last_steps_overshoot():
    run = train(
        "CartPole-v1", "run", "rainbow", steps=100, num_envs=16, buffer_size=999, log_every=16, lr_schedule="linear"
    )
    assert float(table(run)[-1]["learning_rate"]) == 0

"""What holds for every stock agent."""

import numpy as np
import pytest
from helpers import SMALL, SMALL_DREAMS, train
from toy_envs import Match, Toy

import reverie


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

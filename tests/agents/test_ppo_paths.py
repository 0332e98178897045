"""The compiled path against the PyTorch reference, and what must hold on both."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import collect, make_agent, needs_gpu
from toy_envs import Match, Sampled

from reverie.agents.ppo.agent import PPO
from reverie.agents.ppo.config import PPOConfig
from reverie.agents.ppo.fast import FastPath
from reverie.agents.ppo.reference import ReferencePath
from reverie.kernels import ppo as kernels

SEEN = spaces.Dict(x=spaces.Box(-30, 30, (5,)), k=spaces.Discrete(3))
BOX = spaces.Box(-2, 2, (3,))
MIXED = spaces.Tuple([spaces.MultiDiscrete([2, 5]), BOX, spaces.Box(-np.inf, np.inf, (1,))])
CASES = {
    "discrete": (spaces.Discrete(4), {"ent_coef": 0.1}),
    "gaussian": (BOX, {"clip_range_vf": 0.05, "normalize_rewards": True, "normalize_values": False}),
    "shared relu": (MIXED, {"shared_network": True, "activation": "relu", "ent_coef": 0.1, "max_grad_norm": 0}),
    "tanh elu": (MIXED, {"distribution": "tanh", "state_dependent_std": True, "activation": "elu", "ent_coef": 0.1}),
    "linear": (MIXED, {"hidden_sizes": (), "normalize_advantage": False, "normalize_observations": False}),
    "deep": (BOX, {"hidden_sizes": (7, 33, 5), "advantage_scope": "rollout", "frame_stack": 3}),
    "slow actor": (MIXED, {"actor_update_every": 2, "critic_learning_rate": 1e-2, "shared_network": True}),
    "last row alone": (spaces.MultiBinary(3), {"batch_size": 29, "lr_schedule": "linear", "clip_schedule": "linear"}),
}


def agent_for(actions, compiled, **settings):
    usual = {"n_steps": 10, "batch_size": 12, "n_epochs": 3, "hidden_sizes": (16, 16), "learning_rate": 3e-3}
    config = PPOConfig(**(usual | settings))
    agent, pool = make_agent(PPO, config, lambda: Sampled(SEEN, actions), compiled=compiled, total_steps=120)
    assert isinstance(agent.compute, FastPath if compiled else ReferencePath)
    agent.warm_up()
    return agent, pool


@pytest.mark.parametrize("case", CASES)
def test_paths_agree_on_losses_and_gradients(case):
    actions, settings = CASES[case]
    agent, pool = agent_for(actions, True, **settings)
    collect(agent, pool, 19, learn=True)
    collect(agent, pool, 1)
    fast, optimiser = agent.compute, agent.optimiser
    reference = ReferencePath(agent.policy, optimiser, agent.rollout, agent.setup)
    targets = agent.target_maker.make(agent.rollout, agent.policy.value_scale, fast.scan)
    fast.load(targets)
    reference.load(targets)
    # Away from the policy that acted, so that some ratios are clipped.
    optimiser.weights += 0.05 * torch.randn(len(optimiser.weights), generator=torch.Generator().manual_seed(0))
    rows, stats = np.arange(0, 24, 2), np.zeros(6)
    losses = reference.compute_gradients(torch.from_numpy(rows), 0.1, True)
    gradients = optimiser.gradients.clone()
    optimiser.gradients.fill_(np.nan)
    kernels.compute_gradients(*fast.adam[:2], fast.network, fast.batch, rows, fast.objective(0.1), True, stats)
    assert stats[kernels.CLIP_FRACTION] > 0
    np.testing.assert_allclose(stats[:5], losses, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(optimiser.gradients, gradients, rtol=1e-4, atol=1e-5 * float(gradients.abs().max()))


@pytest.mark.parametrize("case", CASES)
def test_paths_agree_on_actions_metrics_and_updated_weights(case):
    actions, settings = CASES[case]
    (fast, fast_pool), (reference, reference_pool) = (agent_for(actions, flag, **settings) for flag in (True, False))
    initial = fast.optimiser.weights.clone()
    collect(fast, fast_pool, 29, learn=True)
    collect(reference, reference_pool, 29, learn=True)
    for name in ("actions", "log_probs", "values"):
        np.testing.assert_allclose(getattr(fast.rollout, name), getattr(reference.rollout, name), rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(fast.act(fast_pool.observations), reference.act(fast_pool.observations), atol=1e-3)
    assert fast.take_metrics() == pytest.approx(reference.take_metrics(), rel=1e-3, abs=1e-4)
    assert (fast.optimiser.weights - initial).abs().max() > 0.01
    torch.testing.assert_close(fast.optimiser.weights, reference.optimiser.weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("compiled", [True, False])
def test_the_first_minibatch_has_ratio_one(compiled):
    agent, pool = agent_for(MIXED, compiled, n_epochs=1, batch_size=30, distribution="tanh")
    collect(agent, pool, 30, learn=True)
    metrics = agent.take_metrics()
    assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
    assert metrics["clip_fraction"] == 0


@pytest.mark.parametrize("rescore", [True, False])
def test_random_crops_start_at_ratio_one_only_if_rescored(rescore):
    config = PPOConfig(n_steps=8, n_epochs=1, crop_size=6, rescore_crops=rescore, clip_range=1e-5)
    agent, pool = make_agent(PPO, config, lambda: Match(image=(12, 12, 3)))
    collect(agent, pool, 16, learn=True)
    assert (agent.take_metrics()["clip_fraction"] == 0) == rescore


@pytest.mark.parametrize("compiled", [True, False])
def test_the_actor_steps_on_every_kth_minibatch_and_at_its_own_rate(compiled):
    agent, pool = agent_for(BOX, compiled, actor_update_every=4, learning_rate=1e-6, critic_learning_rate=1e-2)
    before = agent.optimiser.weights.clone()
    collect(agent, pool, 20, learn=True)
    assert agent.optimiser.steps.tolist() == [0, 4, 18]  # 2 updates x 3 epochs x 3 minibatches (12 + 12 + 6 rows)
    moved, (_, _, split, _) = (agent.optimiser.weights - before).abs(), agent.optimiser.bounds
    assert 0 < moved[:split].max() < 1e-5
    assert moved[split:].max() > 1e-2


def test_each_row_is_used_once_in_an_epoch():
    agent, _ = agent_for(BOX, True)
    assert sorted(agent._plan_epoch().order) == list(range(30))


def test_target_kl_skips_the_remaining_epochs():
    agent, pool = agent_for(BOX, True, target_kl=1e-9, n_epochs=10)
    collect(agent, pool, 10, learn=True)
    assert agent.optimiser.steps[2] == 3


def test_an_abandoned_episode_counts_as_truncated():
    agent, pool = agent_for(BOX, True)
    collect(agent, pool, 2)
    agent.abandon(1, pool.observations)
    assert agent.rollout.truncated[1].tolist() == [False, True, False]
    assert agent.rollout.next_values()[1, 1] == agent.compute.critic_outputs(pool.observations)[1] != 0


@needs_gpu
def test_cuda_agrees_with_the_cpu():
    config, results = PPOConfig(n_steps=10, batch_size=12, n_epochs=2), []
    for device in ("cpu", "cuda"):
        agent, pool = make_agent(PPO, config, lambda: Sampled(SEEN, MIXED), device=device)
        collect(agent, pool, 20, learn=True)
        results.append(agent.optimiser.weights.cpu())
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)

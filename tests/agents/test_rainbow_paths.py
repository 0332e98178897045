"""The compiled path against the PyTorch reference, under every combination of switches."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import collect, make_agent, needs_gpu
from toy_envs import Sampled

from reverie.agents.rainbow.agent import Rainbow
from reverie.agents.rainbow.config import RainbowConfig
from reverie.agents.rainbow.fast import FastPath
from reverie.agents.rainbow.reference import Draws, ReferencePath

VECTOR = spaces.Box(-3, 3, (5,))
SWITCHES = ("double", "dueling", "prioritized", "n_steps", "distributional", "noisy")
COMBINATIONS = [
    dict(zip(SWITCHES, on, strict=True)) | {"n_steps": 3 if on[3] else 1}
    for on in itertools.product([False, True], repeat=6)
]
TINY = {"learning_starts": 12, "batch_size": 9, "hidden_sizes": (12,), "n_atoms": 11, "buffer_size": 90}
TINY |= {"target_update_interval": 10, "learning_rate": 3e-3}


def agent_for(seen=VECTOR, *, compiled=True, num_envs=3, device="cpu", **settings):
    config = RainbowConfig(**(TINY | settings))
    options = {"compiled": compiled, "num_envs": num_envs, "total_steps": 100, "device": device}
    agent, pool = make_agent(Rainbow, config, lambda: Sampled(seen, spaces.MultiDiscrete([2, 2])), **options)
    agent.warm_up()
    return agent, pool


def assert_gradients_agree(agent, beta=0.0):
    fast, optimiser = agent.compute, agent.optimiser
    assert isinstance(fast, FastPath)
    optimiser.weights += 0.02 * torch.randn(len(optimiser.weights), generator=torch.Generator().manual_seed(0))
    batch = agent.replay.sample(np.random.default_rng(0).random(9), 0.7)
    draws = Draws(agent._noise(3), np.array([0.1, 0.2, 0.3, 0.4]), beta)
    expected = ReferencePath(agent.policy, agent.target, optimiser, agent.setup).compute_gradients(batch, draws)
    gradients = optimiser.gradients.clone()
    optimiser.gradients.fill_(np.nan)
    for found, wanted in zip(fast.compute_gradients(batch, draws), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(optimiser.gradients, gradients, rtol=1e-3, atol=1e-5 * float(gradients.abs().max()))


def name(switches):
    return "+".join(key for key, value in switches.items() if value is True or value == 3) or "dqn"


@pytest.mark.parametrize("switches", COMBINATIONS, ids=name)
def test_every_combination_trains_alike_on_both_paths(switches):
    (fast, fast_pool), (reference, reference_pool) = (agent_for(compiled=flag, **switches) for flag in (True, False))
    assert isinstance(reference.compute, ReferencePath)
    initial = fast.optimiser.weights.clone()
    collect(fast, fast_pool, 12, learn=True)
    collect(reference, reference_pool, 12, learn=True)
    assert fast.updates == 12  # (36 steps - 12 of warm-up) / 2
    assert (fast.optimiser.weights - initial).abs().max() > 0.01
    torch.testing.assert_close(fast.optimiser.weights, reference.optimiser.weights, rtol=0, atol=1e-4)
    assert fast.take_metrics() == pytest.approx(reference.take_metrics(), rel=1e-3, abs=1e-5)
    assert_gradients_agree(fast)


@pytest.mark.parametrize("exploration", ["noisy", "epsilon", "softmax", "mirl"])
@pytest.mark.parametrize("num_envs", [1, 5])
def test_every_combination_trains_with_every_exploration(exploration, num_envs):
    for switches in COMBINATIONS:
        if switches["noisy"] or exploration != "noisy":
            agent, pool = agent_for(exploration=exploration, num_envs=num_envs, **switches)
            collect(agent, pool, 20, learn=True)
            assert agent.take_metrics()["gradient_norm"] > 0


@pytest.mark.parametrize(("double", "distributional"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("beta", [0.001, 3.0, 100.0])
def test_paths_agree_on_soft_targets(double, distributional, beta):
    agent, pool = agent_for(double=double, distributional=distributional, priority_loss="cross_entropy")
    collect(agent, pool, 12, learn=True)
    assert_gradients_agree(agent, beta)


@pytest.mark.parametrize(
    ("seen", "settings"),
    [
        (VECTOR, {"hidden_sizes": (), "stream_sizes": (6, 7), "frame_stack": 2, "v_min": -0.1, "v_max": 0.1}),
        (spaces.Box(0, 1, (7, 9, 3), np.bool_), {"hidden_sizes": ()}),
        (spaces.Box(0, 255, (45, 38), np.uint8), {"frame_stack": 2}),
        (spaces.Box(0, 255, (55, 30), np.uint8), {"image_encoder": "data_efficient", "dueling": False}),
        (spaces.Tuple([spaces.Box(-1, 3, (2, 17, 20)), VECTOR, spaces.Box(0, 9, (5, 5, 2), np.uint8)]), {}),
    ],
    ids=["streams", "grid", "nature", "data-efficient", "two images and a vector"],
)
def test_paths_agree_on_other_networks(seen, settings):
    agent, pool = agent_for(seen, **settings)
    collect(agent, pool, 8, learn=True)
    assert_gradients_agree(agent)
    stacked, noise = agent.frames.preview(pool.observations), agent._noise(1)[0]
    expected = ReferencePath(agent.policy, agent.target, agent.optimiser, agent.setup).q_values(stacked, noise)
    np.testing.assert_allclose(agent.compute.q_values(stacked, noise), expected, rtol=1e-4, atol=1e-5)


@needs_gpu
def test_cuda_agrees_with_the_cpu():
    results = []
    for device in ("cpu", "cuda"):
        agent, pool = agent_for(device=device, rnd=True)
        collect(agent, pool, 12, learn=True)
        results.append(agent.optimiser.weights.cpu())
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)

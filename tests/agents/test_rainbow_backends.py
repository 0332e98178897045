"""The tape against eager PyTorch, under every combination of switches."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_next_update, collect, flat_weights, make_agent, needs_gpu, shake
from toy_envs import Sampled

from reverie.agents.rainbow.algorithm import Rainbow
from reverie.agents.rainbow.config import RainbowConfig

pytestmark = pytest.mark.slow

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
    return agent, pool


def assert_backends_agree(seen=VECTOR, steps=12, **settings):
    (tape, pool), (eager, eager_pool) = (agent_for(seen, compiled=flag, **settings) for flag in (True, False))
    initial = flat_weights(tape.policy)
    collect(tape, pool, steps, learn=True)
    collect(eager, eager_pool, steps, learn=True)
    assert (tape.setup.backend.name, tape.updates) == ("tape", (3 * steps - 12) // 2)
    assert (flat_weights(tape.policy) - initial).abs().max() > 0.005
    assert tape.take_metrics() == pytest.approx(eager.take_metrics(), rel=2e-3, abs=1e-5)
    shake(tape.policy, 0.02)
    assert_same_next_update(tape, eager)
    eager.policy.load_state_dict(tape.policy.state_dict())  # their acting has the same state since that update
    for agent in (tape, eager):
        agent.act(pool.observations)
    np.testing.assert_allclose(*(each.latest_step.notes["q_total"] for each in (tape, eager)), rtol=1e-3, atol=1e-4)
    np.testing.assert_array_equal(tape.latest_step.action, eager.latest_step.action)


def name(switches):
    return "+".join(key for key, value in switches.items() if value is True or value == 3) or "dqn"


# Any setting of three switches is among these.
@pytest.mark.parametrize(
    "switches",
    [each for n, each in enumerate(COMBINATIONS) if not ((n & 0b001111).bit_count() | (n & 0b111100).bit_count()) % 2],
    ids=name,
)
def test_combinations_train_alike_on_both(switches):
    assert_backends_agree(steps=8, **switches)


@pytest.mark.parametrize("exploration", ["noisy", "epsilon", "softmax", "mirl"])
def test_every_combination_trains_with_every_exploration(exploration):
    for number, switches in enumerate(COMBINATIONS):
        num_envs = 5 if number.bit_count() % 2 else 1  # so any setting of five switches meets both
        if switches["noisy"] or exploration != "noisy":
            agent, pool = agent_for(
                exploration=exploration, num_envs=num_envs, compiled=False, train_freq=5, **switches
            )
            collect(agent, pool, 3 + 15 // num_envs, learn=True)
            assert agent.take_metrics()["gradient_norm"] > 0


@pytest.mark.parametrize(("double", "distributional"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("beta", [0.001, 3.0, 100.0])
def test_both_agree_on_soft_targets(double, distributional, beta):
    betas = {f"softmax_beta_{stage}": beta for stage in ("start", "middle", "end")}
    soft = {"exploration": "mirl", "mirl_prior_rate": 0.1, "priority_loss": "cross_entropy", **betas}
    assert_backends_agree(double=double, distributional=distributional, **soft)


@pytest.mark.parametrize(
    ("seen", "settings"),
    [
        (VECTOR, {"hidden_sizes": (), "stream_sizes": (6, 7), "frame_stack": 2, "v_min": -0.1, "v_max": 0.1}),
        (spaces.Box(0, 1, (7, 9, 3), np.bool_), {"hidden_sizes": ()}),
        (spaces.Box(0, 255, (45, 38), np.uint8), {"frame_stack": 2}),
        (spaces.Box(0, 255, (55, 30), np.uint8), {"image_encoder": "data_efficient", "dueling": False}),
        (spaces.Tuple([spaces.Box(-1, 3, (2, 17, 20)), VECTOR, spaces.Box(0, 9, (5, 5, 2), np.uint8)]), {}),
        (spaces.Box(0, 255, (9, 9, 1), np.uint8), {"image_encoder": "impala", "impala_width": 1, "impala_pooling": 1}),
        (VECTOR, {"d2rl": True, "d2rl_width": 8, "rnd": True, "batch_size": 20}),
    ],
    ids=["streams", "grid", "nature", "data-efficient", "two images and a vector", "impala", "d2rl and rnd"],
)
def test_both_agree_on_other_networks(seen, settings):
    assert_backends_agree(seen, steps=8, **settings)


@needs_gpu
def test_cuda_agrees_with_the_cpu():
    results = []
    for device in ("cpu", "cuda"):
        agent, pool = agent_for(device=device, rnd=True)
        collect(agent, pool, 12, learn=True)
        results.append(flat_weights(agent.policy))
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)

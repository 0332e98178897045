"""CQN's encoder for motion, and the predictions that train it."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, assert_same_next_update, collect, make_agent
from toy_envs import Sampled

from reverie import InputError
from reverie.agents.cqn.algorithm import CQN
from reverie.agents.cqn.config import CQNConfig
from reverie.agents.cqn.networks import CQNPolicy, Critic
from reverie.agents.cqn.prediction import Predictor
from reverie.nn.cnns import MotionConvolution
from reverie.nn.custom import make_encoder

ARM = spaces.Box(-1, 1, (2,))


def agent_for(side, compiled=False, kind=CQN, **settings):
    seen = spaces.Dict(front=spaces.Box(0, 255, (side, side + 1, 3), np.uint8), joints=ARM)
    settings = SMALL["cqn"] | {"learning_starts": 12, "image_encoder": "motion", "frame_stack": 3} | settings
    return make_agent(kind, CQNConfig(**settings), lambda: Sampled(seen, ARM), compiled=compiled)


@pytest.mark.parametrize("stack", [1, 3])
def test_the_first_layer_reads_the_changes_and_then_the_newest_frame(stack):
    layer, frames = MotionConvolution(2 * stack, stack, 4, 4, 2), torch.rand(5, stack, 2, 8, 8)
    seen = torch.cat([8 * frames.diff(dim=1), frames[:, -1:]], 1).flatten(1, 2)
    expected = torch.nn.functional.conv2d(seen, layer.weight, layer.bias, stride=2, padding=1)
    torch.testing.assert_close(layer(frames.flatten(1, 2)), expected, atol=1e-5, rtol=0)


def test_it_keeps_float32_under_autocast():
    layer, frames = MotionConvolution(3, 3, 4, 4, 2), torch.rand(5, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer(frames)
    assert torch.equal(mixed, layer(frames))


@pytest.mark.parametrize("scale", [0.01, 100])
def test_the_predictions_loss_by_hand_at_any_scale_of_rewards(scale):
    predictor = Predictor(CQNConfig(gamma=0.5, n_steps=2), [2], 1)
    for parameter in predictor.layers[-1].parameters():
        torch.nn.init.zeros_(parameter)
    returns, support = scale * torch.tensor([1.5, -9.0]), scale * torch.tensor([-2.0, 6])  # in units of 3
    loss = predictor.loss([torch.rand(2, 2)], torch.rand(2, 1), returns, torch.full((2, 2), 0.5), support)
    assert loss.item() == pytest.approx(0.5**2 + (0.5**2 + (2 * 3 - 1)) / 2)


@pytest.mark.parametrize("side", [8, 47, 48, 100])
def test_predicting_trains_the_cameras_while_the_values_are_still_blank(side):
    agent, pool = agent_for(side, train_freq=1000)
    collect(agent, pool, 8, learn=True)
    terms = agent.loss(agent.batch_of(agent.replay.sample()))
    first = agent.policy.encoder.images["image0"].cnn[0].weight
    by_values, by_predictions = (
        torch.autograd.grad(terms[name], first, retain_graph=True)[0] for name in ("td", "prediction")
    )
    assert not by_values.any()
    assert by_predictions.any()


@pytest.mark.slow
def test_the_tape_learns_from_motion_as_pytorch_does():
    (tape, pool), (eager, _) = (agent_for(16, compiled) for compiled in (True, False))
    collect(tape, pool, 16, learn=True)
    assert tape.setup.backend.name == "tape"
    assert_same_next_update(tape, eager)


def test_a_policy_with_an_encoder_of_its_own_predicts_nothing():
    class Policy(CQNPolicy):
        def __init__(self, config, observations, actions):
            super().__init__(config, observations, actions)
            self.encoder = make_encoder(config, observations, "small")
            self.critic = Critic(config, self.encoder.part_sizes, actions.size)

    class Own(CQN):
        policy_class = Policy

    agent, pool = agent_for(16, kind=Own)
    collect(agent, pool, 8, learn=True)
    assert "prediction" not in agent.loss(agent.batch_of(agent.replay.sample()))
    with pytest.raises(InputError, match="prediction_weight would have no effect"):
        agent_for(16, kind=Own, prediction_weight=5)

"""STORM's actor-critic, on latents that come from elsewhere."""

import copy

import pytest
import torch
from gymnasium import spaces

import reverie
from reverie.extend import LatentActorCritic

SETTINGS = {"hidden_sizes": (32,), "actor_learning_rate": 1e-2, "gamma": 0.5, "tau": 0.2}


def rollouts(agent, pays, terminated=0.0):
    latents = torch.randn(4, 64, 3)
    actions = torch.stack([agent.act(each) for each in latents[:-1]])
    return latents, actions, pays(latents[:-1, :, 0], agent.clip(actions)[..., 0]), torch.full((3, 64), terminated)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "pays"),
    [
        (spaces.Discrete(2), lambda latent, action: (action == (latent > 0)).float()),
        (spaces.Box(-5, 5, (1,)), lambda latent, action: action * latent.sign()),
    ],
)
def test_it_learns_the_action_that_each_latent_calls_for(space, pays):
    torch.manual_seed(0)
    agent = LatentActorCritic(3, space, **SETTINGS)
    for _ in range(150):
        agent.update(*rollouts(agent, pays))
    latents = torch.randn(200, 3)
    greedy = agent.act(latents, greedy=True)
    assert pays(latents[:, 0], greedy[:, 0]).mean() > 0.85
    assert space.contains(agent.decode(greedy[0]))


@pytest.mark.slow
@pytest.mark.parametrize(("terminated", "value"), [(0.0, 2), (1.0, 1)])  # 1 / (1 - γ), or the one reward
def test_its_value_is_the_discounted_return(terminated, value):
    torch.manual_seed(0)
    agent = LatentActorCritic(3, spaces.Discrete(2), **SETTINGS)
    for _ in range(150):
        agent.update(*rollouts(agent, lambda latent, action: torch.ones_like(action), terminated))
    assert float(agent.value(torch.randn(100, 3)).mean()) == pytest.approx(value, rel=0.05)


def test_its_state_dict_brings_back_the_same_next_update_and_no_gradient_leaves():
    first, second = (LatentActorCritic(3, spaces.Discrete(2), **SETTINGS) for _ in range(2))
    latents, *others = rollouts(first, lambda latent, action: action)
    first.update(latents.requires_grad_(), *others)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for _ in range(2):
        assert first.update(latents, *others) == second.update(latents, *others)
    assert latents.grad is None


def test_bad_rollouts_and_settings_are_refused():
    agent = LatentActorCritic(3, spaces.Discrete(2))
    latents, actions, rewards, terminated = rollouts(agent, lambda latent, action: action)
    with pytest.raises(reverie.InputError, match=r"latents must have shape \(4, 64, 3\)"):
        agent.update(latents[:-1], actions, rewards, terminated)
    with pytest.raises(reverie.InputError, match="NaN"):
        agent.update(latents, actions, rewards * torch.nan, terminated)
    with pytest.raises(reverie.InputError, match="no setting 'width'"):
        LatentActorCritic(3, spaces.Discrete(2), width=8)

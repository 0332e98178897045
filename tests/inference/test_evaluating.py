"""`evaluate` on loaded policies and plain functions."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import TAXI, train

import reverie


def test_a_loaded_policy_scores_what_its_run_does():
    run = train("CartPole-v1", "run", frame_stack=2)
    expected = reverie.evaluate(run, episodes=3)
    policy = reverie.load(run)
    assert reverie.evaluate(policy, episodes=3) == expected
    assert reverie.evaluate(policy, env="CartPole-v1", episodes=3) == expected
    assert reverie.evaluate(run.path / "policy.safetensors", env="CartPole-v1", episodes=3) == expected

    def as_function(observation):
        return policy(observation)

    as_function.reset = policy.reset
    assert reverie.evaluate(as_function, env="CartPole-v1", episodes=3) == expected


def test_a_function_sees_raw_observations_and_acts_in_the_environments_units():
    torques = []

    def watched(env):
        return gym.wrappers.TransformAction(env, lambda action: torques.append(float(action[0])) or action, None)

    result = reverie.evaluate(
        lambda seen: [1.5], env="Pendulum-v1", wrappers=[watched], episodes=2, max_episode_steps=4
    )
    assert (result.lengths, torques) == ([4, 4], [1.5] * 8)
    assert reverie.evaluate(lambda seen: int(seen[2] + seen[3] > 0), env="CartPole-v1", episodes=2).mean_return > 200


def test_a_function_that_asks_for_the_mask_gets_it():
    result = reverie.evaluate(lambda seen, action_mask: np.flatnonzero(action_mask)[0], env=TAXI, episodes=1)
    assert result.returns == [-200]  # a forbidden pick-up would cost 10


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda seen: 0, {}, "name an environment"),
        (lambda seen: 7, {"env": "CartPole-v1"}, "The function's action"),
        (lambda seen: 0, {"env": "CartPole-v1", "sample": True}, "Leave it out"),
        (lambda seen: 0, {"env": lambda: gym.make_vec("CartPole-v1", 2)}, "is a batch"),
        (3, {}, "not a int"),
    ],
)
def test_what_cannot_be_evaluated_is_refused(policy, options, message):
    with pytest.raises(reverie.InputError, match=message):
        reverie.evaluate(policy, **options)

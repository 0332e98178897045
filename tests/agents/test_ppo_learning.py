"""PPO, with its default presets, on environments whose answers are known."""

import numpy as np
import pytest
from helpers import table
from toy_envs import Aim, Constant, Corridor, Handover, Match, Recall

import reverie

pytestmark = pytest.mark.slow

ZERO = np.zeros(2, np.float32)
SCALINGS = {
    "values": {},
    "rewards": {"normalize_values": False, "normalize_rewards": True},
    "none": {"normalize_values": False},
}


def learn(env, steps=16_000, **settings):
    usual = {"n_steps": 32, "learning_rate": 3e-3, "lr_schedule": "linear", "eval_every": 0, "threads": 1}
    return reverie.load(reverie.train("ppo", env, steps=steps, out="run", quiet=True, **(usual | settings)))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_time_limit_bootstraps(scaling):
    assert learn(Constant, gamma=0.8, **SCALINGS[scaling]).inspect(ZERO).value == pytest.approx(5, rel=0.02)


def test_termination_does_not_bootstrap():
    policy = learn(lambda: Constant(length=1, ending="terminated"), gamma=0.8)
    assert policy.inspect(ZERO).value == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_time_limit_bootstraps_from_the_true_last_observation(compiled):
    policy = learn(Handover, steps=8000, gamma=0.5, compiled=compiled)
    assert [policy.inspect(state).value for state in (0, 1)] == pytest.approx([1, 2], rel=0.03)


def test_values_are_discounted():
    policy = learn(Corridor, gamma=0.5)
    assert [policy.inspect(state).value for state in (0, 1, 2)] == pytest.approx([0.25, 0.5, 1], abs=0.02)


def test_clipped_rewards_change_the_values_but_not_the_logged_return():
    assert learn(lambda: Constant(reward=7.0), gamma=0.5, clip_rewards=True).inspect(ZERO).value == pytest.approx(
        2, 0.02
    )
    assert float(table("run")[-1]["episode_return"]) == 35


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e12, 1e30])
def test_the_rewards_scale_does_not_matter(scale):
    policy = learn(lambda: Match(scale), steps=8000)
    for cue in (0, 1):
        seen = policy.inspect(Match().show(cue))
        assert seen.probabilities[cue] > 0.95
        assert seen.value == pytest.approx(scale, rel=0.05)


@pytest.mark.parametrize("settings", [{}, {"distribution": "tanh", "state_dependent_std": True}])
def test_mixed_actions_with_uneven_bounds(settings):
    action = learn(Aim, **settings)(ZERO)
    assert action["gear"] == 7
    assert action["force"] == pytest.approx([12, -0.5], abs=0.2)


@pytest.mark.parametrize(("shape", "settings"), [((10, 10, 3), {}), ((3, 40, 40), {"crop_size": 36})])
def test_learns_from_images(shape, settings):
    policy = learn(lambda: Match(image=shape), steps=1280, learning_rate=5e-4, **settings)
    assert [policy(Match(image=shape).show(cue)) for cue in (0, 1)] == [0, 1]


def test_a_frame_stack_gives_memory_that_reset_clears_and_inspection_leaves_alone():
    policy = learn(Recall, frame_stack=2)
    for cue in (0, 1, 0):
        policy.reset()
        policy(Match().show(cue))
        policy.inspect(Match().show(1 - cue))
        assert policy(ZERO) == cue


def test_cartpole_is_solved_with_no_flags():
    run = reverie.train("ppo", "CartPole-v1", steps=50_000, eval_every=0, quiet=True)
    assert reverie.evaluate(run, episodes=5).mean_return >= 475

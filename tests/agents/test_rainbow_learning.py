"""Rainbow, with its default presets, on environments whose Q-values are known."""

import math
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import train
from toy_envs import Chain, Constant, Corridor, Handover, Match, Recall

import reverie

pytestmark = pytest.mark.slow

ZERO = np.zeros(2, np.float32)
# Q-values are read from the mean weights, which a noisy network fits only through its noise.
NOISY_ERROR = 0.04
both_losses = pytest.mark.parametrize("distributional", [True, False])
rainbow_and_dqn = pytest.mark.parametrize("preset", [None, "dqn"])


def learn(env, steps=4000, **settings):
    usual = {"learning_starts": 200, "target_update_interval": 50, "learning_rate": 3e-3, "hidden_sizes": (32, 32)}
    usual["layer_norm"] = False
    fixed = {"steps": steps, "out": "run", "eval_every": 0, "threads": 1, "quiet": True}
    return reverie.load(reverie.train("rainbow", env, **fixed, **(usual | settings)))


def q_table(policy, states):
    return np.array([policy.inspect(state).q_values for state in states])


@rainbow_and_dqn
def test_a_time_limit_bootstraps(preset):
    assert learn(Constant, gamma=0.8, preset=preset).inspect(ZERO).q_values == pytest.approx([5, 5], rel=0.03)


@rainbow_and_dqn
def test_termination_does_not_bootstrap(preset):
    policy = learn(lambda: Constant(length=1, ending="terminated"), gamma=0.8, preset=preset)
    assert policy.inspect(ZERO).q_values == pytest.approx([1, 1], rel=0.03)


@both_losses
def test_a_time_limit_bootstraps_from_the_true_last_observation(distributional):
    policy = learn(Handover, gamma=0.5, distributional=distributional, noisy=False)
    np.testing.assert_allclose(q_table(policy, (0, 1)), [[1, 1], [2, 2]], rtol=0.03)


@both_losses
@pytest.mark.parametrize("n_steps", [1, 2, 5])
def test_values_are_discounted_for_any_n(distributional, n_steps):
    policy = learn(Corridor, gamma=0.5, distributional=distributional, n_steps=n_steps)
    np.testing.assert_allclose(q_table(policy, (0, 1, 2)).T, [[0.25, 0.5, 1]] * 2, atol=NOISY_ERROR)


@both_losses
@pytest.mark.parametrize("exploration", ["noisy", "epsilon"])
def test_a_chain_reaches_the_exact_optimal_values(distributional, exploration):
    noisy = exploration == "noisy"
    policy = learn(Chain, gamma=0.5, n_steps=1, distributional=distributional, exploration=exploration, noisy=noisy)
    np.testing.assert_allclose(
        q_table(policy, (0, 1, 2)), [[0.1, 0.25], [0.1, 0.5], [0.1, 1]], atol=NOISY_ERROR if noisy else 0.01
    )


@both_losses
def test_mirl_reaches_the_soft_values(distributional):
    fixed_beta = {f"softmax_beta_{stage}": 2.0 for stage in ("start", "middle", "end")}
    policy = learn(
        Chain, gamma=0.5, n_steps=1, distributional=distributional, exploration="mirl", mirl_prior_rate=0, **fixed_beta
    )
    expected = [[0.1, 1.0]]
    for _ in range(2):
        expected.insert(0, [0.1, 0.5 * math.log(np.exp(2 * np.array(expected[0])).mean()) / 2])
    np.testing.assert_allclose(q_table(policy, (0, 1, 2)), expected, atol=NOISY_ERROR)


@both_losses
@pytest.mark.parametrize("exploration", ["softmax", "mirl"])
def test_soft_exploration_finds_the_best_policy(distributional, exploration):
    policy = learn(Chain, gamma=0.9, distributional=distributional, exploration=exploration)
    assert [policy(state) for state in (0, 1, 2)] == [1, 1, 1]


@pytest.mark.parametrize("scale", [1e-6, 1e12])
def test_the_rewards_scale_does_not_matter(scale):
    policy = learn(lambda: Match(scale), steps=2000)
    np.testing.assert_allclose(q_table(policy, map(Match().show, (0, 1))) / scale, np.eye(2), atol=0.05)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((10, 10, 3), {}),
        ((36, 36, 1), {}),
        ((8, 8, 1), {"image_encoder": "impala", "impala_width": 1, "d2rl": True, "d2rl_width": 32, "noisy": False}),
    ],
)
def test_learns_from_images(shape, settings):
    policy = learn(lambda: Match(image=shape), steps=800, learning_rate=1e-3, **settings)
    assert [policy(Match(image=shape).show(cue)) for cue in (0, 1)] == [0, 1]


def test_a_frame_stack_gives_memory():
    policy = learn(Recall, frame_stack=2)
    for cue in (0, 1):
        policy.reset()
        policy(Match().show(cue))
        assert policy(ZERO) == cue


def test_dqn_is_the_environments_own_preset_with_every_switch_off():
    train("CartPole-v1", "run", "rainbow", preset="dqn")
    config = tomllib.loads(Path("run/config.toml").read_text())
    assert not any(config[name] for name in ("double", "dueling", "prioritized", "distributional", "noisy"))
    assert (config["n_steps"], config["learning_rate"]) == (1, 1e-3)


@pytest.mark.parametrize(("reward", "first_update"), [(1.0, 1100), (0.0, 1500)])
def test_the_warm_up_waits_for_rewards_for_up_to_a_quarter_of_the_run(reward, first_update):
    rows = []

    def stop_at_an_update(row):
        rows.append(row)
        return "loss" in row

    settings = {"preset": "one-hot", "steps": 5800, "log_every": 100, "on_metrics": stop_at_an_update}
    reverie.train("rainbow", lambda: Constant(reward=reward), eval_every=0, quiet=True, **settings)
    assert rows[-1]["step"] == first_update

"""STORM on environments whose answers are known."""

import numpy as np
import pytest
from helpers import table, train
from toy_envs import Bandit, Chain, Constant, Corridor, Handover, Match, Recall

import reverie

pytestmark = pytest.mark.slow

QUICK = {
    "steps": 500,
    "num_envs": 4,
    "buffer_size": 2000,
    "learning_starts": 100,
    "train_freq": 2,
    "batch_size": 12,
    "sequence_length": 4,
    "imagination_context": 1,
    "acting_context": 1,
    "imagination_batch_size": 32,
    "width": 16,
    "heads": 2,
    "hidden_sizes": (32,),
    "codec_sizes": (32,),
    "latent_variables": 4,
    "free_bits": 0.1,
    "learning_rate": 0.01,
    "actor_learning_rate": 0.01,
    "ent_coef": 0.02,
    "tau": 0.2,
    "gamma": 0.5,
    "compiled": True,  # over so many updates, tracing pays
}


def learn(env, **settings):
    return train(env, "run", "storm", **QUICK | settings)


@pytest.mark.parametrize(("ending", "length", "value"), [("truncated", 5, 2), ("terminated", 1, 1)])
def test_values_bootstrap_at_a_time_limit_but_not_at_a_termination(ending, length, value):
    run = learn(Constant, env_args={"ending": ending, "length": length})
    assert reverie.load(run).inspect(np.zeros(2, np.float32)).value == pytest.approx(value, rel=0.05)


def test_values_are_discounted_along_a_corridor():
    policy = reverie.load(learn(Corridor))
    for state, value in enumerate([0.25, 0.5, 1]):
        assert policy.inspect(state).value == pytest.approx(value, abs=0.05)
        policy(state)


def test_a_cut_episode_is_modelled_by_its_true_last_observation():
    policy = reverie.load(learn(Handover, horizon=1))
    first = policy.inspect([0, 1]).value
    # Its last observation is followed by no step, so only the difference between the two starts is determined.
    assert first[1] - first[0] == pytest.approx(1, abs=0.15)


def test_it_walks_a_chain_instead_of_quitting():
    assert reverie.evaluate(learn(Chain, gamma=0.9), episodes=20).mean_return == 1


def test_it_solves_a_task_that_needs_memory():
    run = learn(Recall, steps=800, horizon=2, batch_size=48, width=32, latent_variables=2, learning_rate=0.005)
    assert reverie.evaluate(run, episodes=40).mean_return == 1
    assert {"kl", "entropy", "return_scale", "normalising_ratio", "reward_loss"} <= {
        k for k, v in table(run)[-1].items() if v
    }


def test_it_learns_from_pictures():
    gently = {"steps": 1000, "learning_rate": 0.003, "actor_learning_rate": 0.003}
    run = learn(Match, env_args={"image": [24, 24, 1]}, image_size=8, cnn_channels=4, codec_sizes=..., **gently)
    assert reverie.evaluate(run, episodes=20).mean_return == 1


def test_it_finds_the_best_continuous_action():
    run = learn(
        Bandit,
        steps=1500,
        learning_starts=400,
        horizon=1,
        batch_size=32,
        vector_weight=0,
        actor_learning_rate=0.002,
        learning_rate=0.005,
    )
    assert reverie.evaluate(run).mean_return > -0.15  # a random action gets -1.2


def test_demonstrations_teach_the_model_and_survive_a_resume():
    pytest.importorskip("minari")
    reverie.record(lambda state: 1, env=Chain, episodes=5, out="demos", quiet=True)
    run = reverie.resume(learn(Chain, demos="demos", steps=120, demo_buffer_size=100), steps=500, quiet=True)
    assert reverie.load(run).inspect(2).value == pytest.approx(1, abs=0.1)

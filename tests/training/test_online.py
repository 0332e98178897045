import runpy
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import CONTINUOUS, SMALL, cli, flat_weights, suited, train, weights
from toy_envs import Constant, Habits, Sampled, Toy

import reverie

every_agent = pytest.mark.parametrize("agent", SMALL)
BLANK = np.zeros(2, np.float32)


def settings_for(agent):
    return SMALL[agent] | {"preset": "vector", "seed": 3} | ({} if agent == "storm" else {"frame_stack": 2})


def new_learner(agent, env, **settings):
    return reverie.online(
        agent,
        env.observation_space,
        env.action_space,
        **settings_for(agent) | {"steps": 240, "compiled": False} | settings,
    )


def drive(learner, env, steps, observation=None):
    diagnostics = []
    for _ in range(steps):
        if observation is None:
            observation, _ = env.reset(seed=learner.episode_seed())
        action = learner.act(observation)
        observation, reward, terminated, truncated, _ = env.step(action)
        learner.inspect(observation)  # which must change nothing, like naming the action that it chose
        diagnostics.append(learner.observe(reward, observation, terminated, truncated, action=action))
        observation = None if terminated or truncated else observation
    return observation, diagnostics


@pytest.mark.slow
@every_agent
def test_it_ends_with_the_weights_of_train_even_if_saved_and_loaded_in_mid_episode(agent):
    env = gym.make(suited(agent)[0])
    compiled = agent in ("ppo", "rainbow")
    settings = settings_for(agent) | ({"scout": "off"} if agent not in ("cqn", "flow") else {})  # as online
    run = train(suited(agent)[0], "trained", agent, steps=240, num_envs=1, compiled=compiled, **settings)
    learner = new_learner(agent, env, compiled=compiled)
    observation, diagnostics = drive(learner, env, 131)
    assert 0 < sum(map(bool, diagnostics)) < 131
    assert any("loss" in name for name in next(filter(None, diagnostics)))
    learner = reverie.Learner.load(learner.save("stepped"))
    drive(learner, env, 109, observation)
    assert weights(learner.save("stepped")) == weights(run)
    assert reverie.Learner.load("stepped").steps == 240


@pytest.mark.parametrize(
    ("settings", "n_steps"), [({"steps": 10**6}, 2048), ({"steps": 11_000}, 512), ({"n_steps": 128}, 128)]
)
def test_one_environment_collects_the_rollout_of_the_presets_eight_if_the_run_has_room(settings, n_steps):
    env = Toy()
    learner = reverie.online("ppo", env.observation_space, env.action_space, **settings)
    assert learner._agent.config.n_steps == n_steps


def test_it_takes_the_fast_path():
    assert reverie.online("ppo", Toy.observation_space, Toy.action_space)._agent.setup.backend.name == "tape"


@pytest.mark.slow
@every_agent
def test_a_frozen_learner_acts_like_its_loaded_policy_and_learns_nothing(agent):
    env = Toy(**suited(agent)[1])
    learner = new_learner(agent, env)
    drive(learner, env, 70)
    learner.freeze()
    learner.reset()
    policy = reverie.load(learner.save("before"))
    for observation in np.random.default_rng(0).uniform(-1, 1, (50, 2)):
        assert np.array_equal(learner.act(observation), policy(observation))
        assert learner.observe(1.0, observation, False, False) == {}
    assert weights(learner.save("after")) == weights("before")
    assert reverie.Learner.load("after").frozen
    learner.unfreeze()
    learner.reset()
    assert any(drive(learner, env, 40)[1])


@pytest.mark.slow
@pytest.mark.parametrize("after_act", [False, True])
@every_agent
def test_a_reset_counts_as_a_truncation(agent, after_act):
    learners = [new_learner(agent, Toy(**suited(agent)[1])) for _ in range(2)]
    frames = np.random.default_rng(0).uniform(-1, 1, (21, 6, 2))
    for is_told, learner in enumerate(learners):
        for episode in frames[: 3 if after_act else 21]:
            for t in range(5):
                learner.act(episode[t])
                learner.observe(1.0, episode[t + 1], False, bool(is_told) and t == 4)
            if not is_told:
                if after_act:
                    learner.act(episode[5])
                learner.reset()
    cut, told = (learner._agent for learner in learners)
    if agent == "ppo":
        ends = told.rollout.truncated
        assert np.array_equal(cut.rollout.truncated, ends)
        np.testing.assert_allclose(cut.rollout.finals["value"][ends], told.rollout.finals["value"][ends], atol=1e-6)
    else:
        assert np.array_equal(cut.replay.memory.arrays["endings"], told.replay.memory.arrays["endings"])
        assert np.array_equal(cut.replay.memory.tree > 0, told.replay.memory.tree > 0)


@pytest.mark.parametrize("agent", ["rainbow", "cqn", "sac", "storm"])
def test_the_executed_action_is_the_one_stored(agent):
    env = Toy(**suited(agent)[1])
    learner, (executed, stored) = new_learner(agent, env), (([1.5], 0.5) if agent in CONTINUOUS else (1, 1))
    for _ in range(30):
        learner.act(BLANK)
        learner.observe(0.0, BLANK, False, False, action=executed)
    assert learner._agent.replay.memory.arrays["actions"][:30, 0].tolist() == [stored] * 30


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_ppo_learns_from_forced_trials_alone(continuous):
    learner = new_learner(
        "ppo", Toy(continuous), learning_rate=0.01, steps=640, **{"distribution": "tanh"} if continuous else {}
    )
    options = ([-3.0], [3.0]) if continuous else (0, 1)
    for trial in range(640):
        learner.act(BLANK)
        learner.observe(float(trial % 2), BLANK, True, False, action=options[trial % 2])
    learner.freeze()
    assert learner.act(BLANK) > 2 if continuous else learner.inspect(BLANK).probabilities[1] > 0.9


def test_wrong_calls_are_refused_and_change_nothing():
    learner = new_learner("ppo", Toy())
    with pytest.raises(reverie.InputError, match=r"Call act\(observation\) first"):
        learner.observe(0.0, BLANK, False, False)
    with pytest.raises(reverie.InputError, match="has shape"):
        learner.act([0.0])
    learner.act(BLANK)
    for call, message in [
        (lambda: learner.act(BLANK), "between act"),
        (lambda: learner.save("saved"), "between act"),
        (learner.freeze, "between act"),
        (lambda: learner.observe(BLANK, 0.0, False, False), "must be one number"),
        (lambda: learner.observe(0.0, [0, np.nan], False, False), "NaN"),
        (lambda: learner.observe(0.0, BLANK, False, False, action=2), "action space"),
        (lambda: new_learner("ppo", Toy(), num_envs=4), "only train has"),
        (lambda: new_learner("cqn", Toy()), "continuous"),
    ]:
        with pytest.raises(reverie.InputError, match=message):
            call()
    learner.observe(0.0, BLANK, False, False)
    assert learner.steps == 1


def test_a_saved_learner_and_a_run_are_told_apart(capsys):
    learner = new_learner("ppo", gym.make("CartPole-v1"))
    learner.save("learner")
    assert "Learner.load" in cli(capsys, "resume", "learner")[2]
    assert cli(capsys, "evaluate", "learner", "--env", "CartPole-v1")[0] == 0
    run = train(Constant, "run")
    for call, message in [(learner.save, "already holds a run"), (reverie.Learner.load, "reverie.resume")]:
        with pytest.raises(reverie.InputError, match=message):
            call(run)


@pytest.mark.slow
@every_agent
def test_inspecting_a_batch_equals_inspecting_each(agent):
    env = Sampled(Habits.observation_space, Toy(**suited(agent)[1]).action_space)
    learner = new_learner(agent, env)
    drive(learner, env, 100)
    rows = [env.reset(seed=seed)[0] for seed in range(300)]
    nest = {"arm.joint/angles": np.stack([row["arm.joint/angles"] for row in rows])}
    nest["arm"] = {"joint/angles": [row["arm"]["joint/angles"] for row in rows]}
    for seen in (learner.inspect(rows), learner.inspect(nest)):
        for name, value in vars(learner.inspect(rows[299])).items():
            if value is not None:
                np.testing.assert_allclose(
                    value, getattr(seen, name) if name == "support" else getattr(seen, name)[299], rtol=1e-3, atol=1e-4
                )
    if seen.q_values is not None:
        np.testing.assert_allclose(seen.return_probabilities @ seen.support, seen.q_values, rtol=1e-3, atol=1e-3)
    assert (seen.return_probabilities is None) == (agent in ("ppo", "flow"))


def test_a_tuple_is_not_mistaken_for_a_batch():
    learner = reverie.online("ppo", spaces.Tuple([spaces.Discrete(3), spaces.Discrete(3)]), spaces.Discrete(2))
    assert isinstance(learner.inspect((1, 2)).value, float)
    assert np.allclose(learner.inspect([(1, 2), (0, 0)]).hidden[0], learner.inspect((1, 2)).hidden, atol=1e-6)


@pytest.mark.slow
def test_the_maze_example_draws_its_picture(monkeypatch):
    pytest.importorskip("minigrid"), pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys, "argv", ["maze.py", "--steps", "600"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/maze.py"), run_name="__main__")
    assert Path("maze.png").stat().st_size > 10_000


@pytest.mark.slow
@every_agent
def test_fed_steps_teach_what_the_same_steps_teach_after_act(agent):
    env = gym.make(suited(agent)[0])
    fed, acting = (new_learner(agent, env) for _ in range(2))
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    updates = 0
    for _ in range(80):
        action = env.action_space.sample()
        reached, reward, terminated, truncated, _ = env.step(action)
        acting.act(observation)
        expected = acting.observe(reward, reached, terminated, truncated, action=action)
        assert fed.feed(observation, action, reward, reached, terminated, truncated) == expected
        updates += bool(expected)
        observation = env.reset()[0] if terminated or truncated else reached
    assert updates


def test_fed_steps_need_not_follow_each_other_and_a_bad_one_changes_nothing():
    learner = reverie.online("rainbow", spaces.Box(0, 9, (1,)), spaces.Discrete(2), n_steps=3, gamma=0.5)
    with pytest.raises(reverie.InputError, match="reward"):
        learner.feed([0], 0, float("nan"), [1])
    for start in (1, 2, 7):
        learner.feed([start], 1, 1.0, [start + 1])
    learner.reset()
    rows = learner._agent.replay.memory.sample(np.full(3, 0.5), 0)
    steps = zip(rows.observations["vector"][:, 0], rows.next_observations["vector"][:, 0], rows.returns, strict=True)
    assert list(steps) == [(1, 3, 1.5), (2, 3, 1), (7, 8, 1)]


@pytest.mark.slow
@every_agent
def test_it_goes_on_learning_past_the_end_of_its_schedules(agent):
    env = Toy(continuous=agent in CONTINUOUS)
    learner = new_learner(agent, env, steps=64, compiled=False)
    observation, _ = drive(learner, env, 130)
    learner.save("before")
    drive(learner, env, 130, observation)
    learner.save("after")
    before, after = (flat_weights(reverie.load(name).module) for name in ("before", "after"))
    assert (before != after).float().mean() > 0.3

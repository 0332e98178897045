"""What a run folder holds, and what may not change a result."""

import json
import random
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, assert_same_run, suited, table, toy, train, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Constant, Endless, Habits, Toy

import reverie
from reverie.agents.registry import AGENTS

every_agent = pytest.mark.parametrize("agent", SMALL)


def test_a_run_folder_holds_its_config_record_metrics_and_events():
    run = train(Constant, "run", eval_every=128, gamma=0.9)
    assert (run.path, run.steps, run.episode_return) == (Path("run"), 256, 5)
    assert tomllib.loads(Path("run/config.toml").read_text())["gamma"] == 0.9
    record = json.loads(Path("run/run.json").read_text())
    assert (record["format_version"], record["world_size"], record["versions"]["torch"]) == (5, 1, torch.__version__)
    rows = table(run)
    assert [int(row["step"]) for row in rows] == list(range(32, 257, 32))
    diagnostics = "policy_loss value_loss entropy_loss gradient_norm value_error approx_kl clip_fraction"
    assert np.isfinite([float(rows[-1][name]) for name in [*diagnostics.split(), "explained_variance"]]).all()
    assert [(row["step"], row["mean_return"]) for row in table(run, "evaluations.csv")] == [
        ("128", "5.0"),
        ("256", "5.0"),
    ]
    events = EventAccumulator("run").Reload()
    assert [(event.step, event.value) for event in events.Scalars("episode_return")] == [
        (n, 5) for n in range(32, 257, 32)
    ]


@pytest.mark.slow
@every_agent
def test_the_saved_config_trains_the_same_run_again(agent):
    changed = {"act_on": "prior"} if agent == "storm" else {"frame_stack": 2}
    first = train(suited(agent)[0], "first", agent, seed=5, env_args={"max_episode_steps": 9}, **changed)
    assert_same_run(first, reverie.train(config="first/config.toml", out="second", quiet=True))
    assert weights(first) != weights(reverie.train(config="first/config.toml", out="third", seed=6, quiet=True))


@pytest.mark.slow
@every_agent
def test_workers_evaluation_logging_and_checkpoints_change_nothing(agent):
    plain = train(suited(agent)[0], "plain", agent, num_envs=3)
    periods = {"eval_every": 200, "eval_episodes": 2, "eval_max_steps": 20, "log_every": 7, "checkpoint_every": 50}
    busy = train(suited(agent)[0], "busy", agent, num_envs=3, workers=2 * (agent in ("ppo", "sac")), **periods)
    assert weights(plain) == weights(busy)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_the_habits_of_real_environments_change_nothing(workers):
    tidy = train(Habits, "tidy")
    assert_same_run(tidy, train(lambda: Habits(untidy=True), "untidy", workers=workers))
    assert table(tidy)[-1]["success_rate"] == "1.0"
    assert reverie.evaluate("untidy", episodes=2).success_rate == 1


@pytest.mark.slow
@every_agent
def test_the_users_global_state_is_left_alone(agent):
    def snapshot():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    before = snapshot()
    reverie.load(train(Toy, "run", agent, steps=96, eval_every=64, threads=2))(np.zeros(2))
    assert snapshot() == before


def test_no_two_episodes_or_seeds_share_an_environment_seed():
    seeds = []

    class Spy(Toy):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    for seed in (0, 1):
        train(Spy, f"run{seed}", seed=seed, eval_every=256)
    assert len(set(seeds)) == len(seeds) == 2 * (2 * 7 + 5)


@pytest.mark.slow
def test_evaluation_caps_endless_episodes():
    run = train(Endless, "run", eval_every=256, eval_episodes=1)
    assert table(run, "evaluations.csv")[0]["mean_length"] == "10000.0"
    assert reverie.evaluate(run, episodes=3, max_episode_steps=17).lengths == [17] * 3


def test_the_best_policy_is_the_one_that_evaluated_best():
    run = train("CartPole-v1", "run", steps=1024, eval_every=64, learning_rate=0.05)
    returns = [float(row["mean_return"]) for row in table(run, "evaluations.csv")]
    assert max(returns) > returns[-1]
    assert reverie.evaluate(run, episodes=5).mean_return == returns[-1]
    shutil.copy("run/best.safetensors", "run/policy.safetensors")  # as the latest, it gets the run's own episodes
    assert reverie.evaluate(run, episodes=5).mean_return == max(returns)


@pytest.mark.slow
@every_agent
def test_a_moved_run_loads_and_resumes_and_its_policy_needs_nothing_else(agent):
    train(toy("Toy"), "here", agent)
    shutil.move("here", "there")
    assert reverie.resume("there", steps=512, quiet=True).steps == 512
    observation, _ = reverie.make_env("there").reset(seed=0)
    shutil.copy("there/policy.safetensors", "alone.safetensors")
    assert (
        reverie.load("alone.safetensors").inspect(observation).value == reverie.load("there").inspect(observation).value
    )


def test_a_policy_refuses_a_wrong_observation_and_a_damaged_file():
    policy = reverie.load(train(Toy, "run"))
    with pytest.raises(reverie.InputError, match=r"has shape \(1,\)"):
        policy(np.zeros(1))
    whole = weights("run")
    for damaged in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:100], b""):
        Path("run/policy.safetensors").write_bytes(damaged)
        with pytest.raises(reverie.InputError, match=r"is damaged.*reverie resume"):
            reverie.load("run")
    reverie.resume("run", quiet=True)
    assert weights("run") == whole


def test_a_run_from_a_newer_release_is_refused():
    train(Toy, "run")
    Path("run/run.json").write_text('{"format_version": 99}')
    with pytest.raises(reverie.InputError, match="Upgrade reverie"):
        reverie.resume("run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "preset"), [(name, preset) for name, kind in AGENTS.items() for preset in kind.presets()]
)
def test_every_preset_trains(agent, preset):
    run = train(suited(agent)[0], "run", agent, preset=preset, **{"n_atoms": ...} if preset == "plain" else {})
    assert table(run)[-1]["world_gradient_norm" if agent == "storm" else "gradient_norm"]

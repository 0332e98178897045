"""Habits of real environments that would make a result wrong are handled, or named."""

import random
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, assert_same_run, cli, drop_checkpoints_after, table, toy, train, weights
from toy_envs import Aliased, Careless, Toy

import reverie
from reverie.agents.policy import PolicyModule
from reverie.agents.registry import AGENTS


@pytest.mark.slow
@pytest.mark.parametrize("agent", SMALL)
def test_global_generators_give_one_run_for_a_seed_and_an_exact_resume(agent, capsys):
    settings = {"steps": 100, "checkpoint_every": 50, "compiled": False}
    first = train(Careless, "first", agent, eval_every=40, eval_episodes=1, **settings)
    np.random.random(), random.random()
    assert weights(first) == weights(train(Careless, "second", agent, **settings))
    drop_checkpoints_after(shutil.copytree(first, "broken"), 50)
    assert_same_run(first, reverie.resume("broken", quiet=True))
    assert "differ" not in capsys.readouterr().err


def test_global_generators_give_the_same_run_in_a_worker():
    assert_same_run(train(toy("Careless"), "here", steps=64), train(toy("Careless"), "there", steps=64, workers=1))


def test_the_callers_generators_come_back_and_a_rare_draw_is_seeded_too():
    class Rarely(Toy):
        def outcome(self, action):
            return (
                float(torch.rand(())) + np.random.normal() + random.random() if self.t == 15 else 0,
                False,
                self.t > 19,
            )

    def draws(work):
        np.random.seed(7), random.seed(7), torch.manual_seed(7)
        np.random.normal()  # leaves a spare draw behind
        work()
        return np.random.normal(), np.random.random(), random.random(), float(torch.rand(()))

    assert draws(lambda: reverie.evaluate(train(Careless, "careless", steps=64), episodes=1)) == draws(lambda: None)
    assert draws(lambda: train(Rarely, "first", steps=64)) == draws(lambda: None)
    assert_same_run("first", train(Rarely, "second", steps=64))


class OwnMaze(Toy):
    def __init__(self):
        generator = np.random.default_rng()
        self.walls, self.start, self.name = generator.random(3), generator.random(), str(generator.random())

    def observe(self):
        self.start = self.np_random.random()
        return super().observe()


def test_copies_that_differ_all_the_same_are_named(capsys):
    assert "differ in OwnMaze.walls. " in cli(capsys, "check", f"{__file__}:OwnMaze", "--steps", 5)[1]


def test_a_policy_that_needs_its_randomness_gets_a_hint_and_scores_with_sample(capsys):
    settings = {"steps": 128, "eval_every": 64}
    greedy = train(Aliased, "greedy", quiet=False, **settings)
    assert capsys.readouterr().out.count("--sample") == 1
    status, printed, error = cli(capsys, "evaluate", greedy.path)
    assert (status, "Mean return 0 " in printed, "--sample" in error) == (0, True, True)
    sampled = reverie.evaluate(greedy, sample=True)
    assert 7 < sampled.mean_return < 12  # a fair coin changes 9.5 times in 20 throws
    run = train(Aliased, "sampled", sample=True, **settings)
    assert weights(run) == weights(greedy)
    assert float(table(run, "evaluations.csv")[-1]["mean_return"]) > 7
    assert reverie.evaluate(run) == sampled
    assert reverie.evaluate(run, sample=False).mean_return == 0


def test_sample_is_refused_at_the_start_for_a_policy_that_cannot(monkeypatch):
    monkeypatch.setattr(AGENTS["ppo"].policy_class(), "sample", PolicyModule.sample)
    with pytest.raises(reverie.InputError, match="Leave out --sample"):
        train(Toy, "run", sample=True)
    assert not Path("run").exists()


def test_the_best_policy_is_judged_on_episodes_that_did_not_pick_it():
    seeds = []

    class Spy(Toy):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    run = train(Spy, "run", steps=32, eval_every=32)
    count = len(seeds)
    reverie.evaluate(run, best=True)
    assert len(seeds) == count + 10
    assert not set(seeds[:count]) & set(seeds[count:])


def test_only_the_runs_own_environment_inherits_its_arguments(capsys):
    Path("here.py").write_text("from toy_envs import Constant  # the run's own")
    Path("other.py").write_text("from toy_envs import Constant")
    run = train("here.py:Constant", "run", steps=8, env_args={"length": 3})
    assert reverie.evaluate(run, env="other.py:Constant", episodes=1).lengths == [5]
    assert "without the run's length" in capsys.readouterr().err
    assert reverie.evaluate(run, env=toy("Toy"), episodes=1).lengths == [20]
    Path("here.py").rename("moved.py")
    assert reverie.evaluate(run, env="moved.py:Constant", episodes=1).lengths == [3]


def test_no_environment_is_made_only_to_pick_a_preset():
    def factory():
        with Path("made").open("a") as file:
            file.write("x")
        return Toy()

    train(factory, "here", steps=8, num_envs=1)
    assert Path("made").read_text() == "x"
    train(factory, "there", steps=8, num_envs=2, workers=1)
    assert Path("made").read_text() == "xxx"


def test_a_callback_that_cannot_reach_the_workers_is_named(capsys):
    level = {"size": 1}
    train(lambda: Toy(level["size"] < 0), "run", steps=32, workers=1, on_metrics=lambda row: level.update(size=2))
    assert "own copy of level" in capsys.readouterr().err


def test_a_wandb_run_that_the_caller_has_open_stays_open(monkeypatch):
    finished = []

    def new_run(name):
        ignore = lambda *words, **named: None  # noqa: E731
        return types.SimpleNamespace(finish=lambda: finished.append(name), log=ignore, define_metric=ignore)

    wandb = types.SimpleNamespace(run=new_run("the caller's"), Settings=dict)
    wandb.init = lambda settings, **_: new_run("ours") if settings.get("reinit") == "create_new" else wandb.run
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    train(Toy, "run", steps=8, wandb="project")
    assert finished == ["ours"]

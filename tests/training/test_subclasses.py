"""A user's subclass of a stock agent works wherever the stock agent does."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from forks import forked
from helpers import SMALL, assert_same_run, cli, drop_checkpoints_after, flags, process, suited, table, toy, train
from safetensors import safe_open
from toy_envs import Toy

import reverie
from reverie.agents.registry import AGENTS, find_agent
from reverie.extend import register_agent
from reverie.tools.sweeps.file import Sweep
from reverie.tools.sweeps.search import Search

PPO = AGENTS["ppo"].agent_class()
QUICK = SMALL["ppo"] | {"steps": 256, "num_envs": 2, "eval_every": 0}
OBSERVATION = np.array([0.3, -0.2])
MINE = '''
from dataclasses import dataclass

import torch

from reverie.agents.registry import AGENTS
from reverie.extend import setting

PPO = AGENTS["ppo"].agent_class()


@dataclass(frozen=True, kw_only=True)
class DecayedConfig(AGENTS["ppo"].config_class):
    decay: float = setting(0.01, "How much the weights shrink.", low=0)


class Decayed(PPO):
    """PPO whose weights shrink after each update."""

    config_class = DecayedConfig

    def update(self):
        before = self.updates
        super().update()
        if self.updates > before:
            with torch.no_grad():
                for weight in self.policy.parameters():
                    weight *= 1 - self.config.decay

    def take_metrics(self):
        return super().take_metrics() | ({"loss_decay": self.config.decay} if self.updates > 4 else {})


class LastAction(AGENTS["ppo"].policy_class()):
    def forward(self, observations):
        return torch.ones_like(super().forward(observations))


class Stubborn(Decayed):
    policy_class = LastAction
'''


def write_agent(path="mine.py", extra=""):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(MINE + extra)
    return Path(path).resolve()


def train_quickly(agent, out, env=None, **settings):
    return reverie.train(agent, env or toy("Toy"), out=out, quiet=True, **QUICK | settings)


def config_of(run):
    return tomllib.loads(Path(run, "config.toml").read_text())


def header_of(run):
    with safe_open(Path(run, "policy.safetensors"), "np") as file:
        return json.loads(file.metadata()["reverie"])


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_subclass_trains_by_its_file_and_resumes_exactly_in_a_fresh_process(capsys):
    file = write_agent()
    words = [*flags(QUICK), "--checkpoint-every", 128, "--decay", 0.1]
    status, printed, errors = cli(capsys, "train", "mine.py:Decayed", toy("Toy"), *words)
    assert status == 0, errors
    assert "Training Decayed on" in printed
    run = Path("runs/Decayed-Toy-1")
    assert (config_of(run)["agent"], config_of(run)["decay"]) == (f"{file}:Decayed", 0.1)
    assert [row["loss_decay"] for row in table(run)] == [""] * 4 + ["0.1"] * 4
    drop_checkpoints_after(shutil.copytree(run, "broken"), 128)
    done = process("resume", "../broken", cwd="runs")
    assert done.returncode == 0, done.stderr
    assert_same_run(run, "broken")
    assert cli(capsys, "train", *words, "mine.py:Decayed", toy("Toy"), "--out", "flags-first")[0] == 0
    assert_same_run(run, "flags-first")
    assert cli(capsys, "train", "--config", run / "config.toml", "--decay", 0.1, "--out", "again")[0] == 0
    assert_same_run(run, "again")


@pytest.mark.slow
@pytest.mark.parametrize("agent", SMALL)
def test_every_agents_subclass_resumes_exactly_with_its_own_state_and_column(agent):
    class Counting(AGENTS[agent].agent_class()):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.calls = 0

        def update(self):
            self.calls += 1
            super().update()

        def take_metrics(self):
            return super().take_metrics() | ({"calls": self.calls} if self.calls > 30 else {})

    settings = SMALL[agent] | {"steps": 80, "num_envs": 2, "eval_every": 0, "log_every": 20, "checkpoint_every": 40}
    run = reverie.train(Counting, suited(agent)[0], out="whole", quiet=True, **settings)
    drop_checkpoints_after(shutil.copytree(run, "broken"), 40)
    assert_same_run(run, reverie.resume("broken", quiet=True))
    assert [row["calls"] for row in table(run)] == ["", "", "", "40"]
    assert config_of(run)["agent"] == f"<python>:{Counting.__qualname__}"
    assert header_of(run)["agent"] == agent


def test_with_the_stock_policy_a_run_is_usable_without_the_users_file(capsys):
    file = write_agent()
    run = train_quickly("mine.py:Decayed", "run")
    file.unlink()
    config = run.path / "config.toml"
    config.write_text(config.read_text().replace(":Decayed", ":NeverLoaded"))
    assert (header_of(run)["agent"], "decay" in header_of(run)["config"]) == ("ppo", False)
    assert reverie.load(run)(OBSERVATION) == reverie.load(run.path / "policy.safetensors")(OBSERVATION)
    assert len(reverie.evaluate(run, episodes=2).returns) == 2
    assert train(Toy, "next", init_from=run, steps=32).finished
    status, _, errors = cli(capsys, "resume", run.path)
    assert (status, "NeverLoaded" in errors, "--plugin" in errors) == (2, True, True)


@pytest.mark.slow
def test_an_own_policy_class_is_imported_for_a_run_folder_but_never_for_a_policy_file():
    file = write_agent(extra='\nprint("imported")\n')
    assert header_of(train_quickly("mine.py:Stubborn", "run"))["agent"] == f"{file}:Stubborn"
    Path("use.py").write_text(
        "import reverie\n"
        "try:\n"
        "    reverie.load('run/policy.safetensors')\n"
        "except reverie.InputError as error:\n"
        "    print('--plugin' in str(error))\n"
        "for path in ('run', 'run/policy.safetensors'):\n"
        "    print(type(reverie.load(path)._module).__name__)\n"
    )
    done = python("use.py")
    assert done.stdout.split() == ["True", "imported", "LastAction", "LastAction"], done.stderr
    assert train_quickly("mine.py:Stubborn", "next", init_from="run", steps=32).finished


def test_a_moved_file_is_found_again_through_a_plugin():
    file = write_agent(extra="\n\nclass Wanderer(Decayed):\n    pass\n")
    train_quickly("mine.py:Wanderer", "run", steps=32)
    moved = file.rename(file.with_name("moved.py"))
    done = forked("resume", "run", "--steps", 64, "--plugin", moved)
    assert done.returncode == 0, done.stderr
    assert config_of("run")["agent"] == f"{moved}:Wanderer"


@pytest.mark.slow
def test_a_script_without_a_guard_is_never_imported_but_can_resume_its_own_run(capsys):
    script = """
class Scripted(Decayed):
    pass


def main():
    run = reverie.train(Scripted, "CartPole-v1", out="run", steps=8, eval_every=0, quiet=True)
    print(reverie.resume(run, steps=16, quiet=True).steps)


import reverie
open("starts", "a").write("x")
main()
"""
    write_agent("script.py", script)
    done = python("script.py")
    assert done.stdout.split() == ["16"], done.stderr
    assert config_of("run")["agent"] == "<python>:Scripted"
    for words in (["resume", "run"], ["train", "script.py:Scripted", "X"]):
        status, _, errors = cli(capsys, *words)
        assert (status, "__main__" in errors) == (2, True)
    assert Path("starts").read_text() == "x"


def test_of_two_classes_with_one_name_a_resume_takes_the_latest():
    def define(value):
        class Twice(PPO):
            def take_metrics(self):
                return {"which": value}

        return Twice

    run = train_quickly(define(1), "run", steps=32)
    _kept = define(2)
    reverie.resume(run, steps=64, quiet=True)
    assert [row["which"] for row in table(run)] == ["1", "2"]


def test_a_subclass_learns_step_by_step_and_loads_again():
    write_agent()
    env = Toy()
    learner = reverie.online("mine.py:Decayed", env.observation_space, env.action_space, decay=0.2, **SMALL["ppo"])
    for _ in range(80):
        learner = reverie.Learner.load(learner.save("saved")) if learner.steps == 40 else learner
        learner.act(OBSERVATION)
        metrics = learner.observe(1.0, OBSERVATION)
    assert metrics["loss_decay"] == 0.2


def test_a_subclass_has_help_and_presets(capsys, monkeypatch):
    write_agent("by_module.py")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(SystemExit):
        cli(capsys, "train", "by_module:Decayed", "--help")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("weights shrink after", "--decay", "--clip-range"))
    assert cli(capsys, "presets", "by_module:Decayed")[1] == cli(capsys, "presets", "ppo")[1].replace(
        "ppo", "Decayed", 1
    )


@pytest.mark.slow
def test_a_sweep_runs_a_subclass_and_a_report_tells_namesakes_apart():
    write_agent("a/mine.py")
    write_agent("b/mine.py")
    write_agent("other.py")
    shared = f"env = {json.dumps(toy('Toy'))}\nout = 'all'\nsteps = 256\nnum_envs = 2\nn_steps = 16\neval_every = 0\n"
    Path("grid.toml").write_text(f"{shared}[grid]\nagent = ['a/mine.py:Decayed']\ndecay = [0.5]")
    (swept,) = reverie.sweep("grid.toml", quiet=True).finished
    assert table(swept)[-1]["loss_decay"] == "0.5"
    for number, agent in enumerate(["b/mine.py:Decayed", "other.py:Decayed", "other.py:Stubborn", "ppo"]):
        train_quickly(agent, f"all/{number}")
    labels = {line.split()[0] for line in reverie.report("all", quiet=True).split("\n\n")[0].splitlines()[1:]}
    paths = {f"{Path(folder).resolve()}/mine.py:Decayed" for folder in "ab"}
    assert labels == {*paths, "other.py:Decayed", "Stubborn", "ppo"}


def test_a_search_knows_the_type_of_a_subclasss_field():
    pytest.importorskip("optuna")
    write_agent()
    text = "agent = 'mine.py:Decayed'\nenv = 'CartPole-v1'\n[search]\ndecay = { low = 0, high = 1 }"
    Path("search.toml").write_text(text)
    assert type(Search(Sweep.read(Path("search.toml"))).distributions["decay"]).__name__ == "FloatDistribution"


def test_a_stock_or_registered_class_is_the_same_as_its_name():
    class Registered(PPO):
        pass

    assert find_agent(PPO) is find_agent(f"{PPO.__module__}:PPO") is AGENTS["ppo"]
    register_agent("registered", AGENTS["ppo"].config_class, Registered, AGENTS["ppo"].policy_class())
    try:
        assert config_of(train_quickly(Registered, "run", steps=32))["agent"] == "registered"
    finally:
        del AGENTS["registered"]


@pytest.mark.parametrize(
    ("agent", "extra", "message"),
    [
        ("mine.py", "", "mine.py:MyAgent"),
        ("mine.py:Decayd", "", "Did you mean 'Decayed'"),
        ("mien.py:Decayed", "", "There is no file"),
        ("mine.py:setting", "", "is not a class"),
        ("mine.py:LastAction", "", "is not a known agent"),
        ("mine.py:Bad", "class Bad(PPO):\n    config_class = dict", "must be a subclass of PPOConfig"),
        ("mine.py:Bad", "class C(DecayedConfig):\n    x: int = 1\nclass Bad(PPO):\n    config_class = C", "@dataclass"),
        (
            "mine.py:Bad",
            "@dataclass(frozen=True)\nclass C(DecayedConfig):\n    seed: int = 1\n"
            "class Bad(PPO):\n    config_class = C",
            "seed, but that name is taken",
        ),
    ],
)
def test_what_is_no_usable_subclass_is_refused(agent, extra, message, capsys):
    write_agent(extra=extra)
    status, _, errors = cli(capsys, "train", agent, "CartPole-v1")
    assert (status, message in errors) == (2, True), errors
    assert not Path("runs").exists()


def test_an_object_is_not_an_agent():
    with pytest.raises(reverie.InputError, match="class itself"):
        reverie.train(object(), "CartPole-v1")

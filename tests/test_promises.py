"""What earlier releases promised: their stored files open, and their names and flags stay.

The files in `fixtures/` are never written again. A new format version adds a folder, and a new name is added to
`public_surface.json` by hand.
"""

import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from forks import forked
from helpers import cli, kept_optimisers, moments_of, table
from safetensors.numpy import load_file

import reverie
import reverie.extend
from reverie.agents.registry import AGENTS, BUILT_IN
from reverie.cli.commands import COMMANDS
from reverie.cli.main import main
from reverie.config.fields import fields_of
from reverie.storage.config import RunConfig
from reverie.storage.files import FORMAT_VERSION
from reverie.storage.plan import plan_new_run, read_plan
from reverie.training.trainer import Trainer

HERE = Path(__file__).parent
STORED = HERE / "fixtures/format-1"
FIRST_FORMAT = {"sac": 3, "flow": 5}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def public_surface(help_of):
    found = {"reverie": list(reverie.__all__), "reverie.extend": list(reverie.extend.__all__)}
    for module in (reverie, reverie.extend):
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isfunction(thing):
                found[name] = [signature(thing)]
            elif name in ("Policy", "Learner"):
                members = {key: getattr(thing, key) for key in vars(thing) if key == "__call__" or key[0] != "_"}
                found[name] = [key + (signature(member) if callable(member) else "") for key, member in members.items()]
    for command in COMMANDS:
        found[f"reverie {command}"] = re.findall(r"(?m)(?:^  |, )(--[a-z-]+)", help_of(command))
    found["run settings"] = list(fields_of(RunConfig))
    for agent in BUILT_IN:
        found[f"{agent} settings"] = list(fields_of(AGENTS[agent].config_class))
        found[f"{agent} presets"] = list(AGENTS[agent].presets())
    return {name: " ".join(sorted(set(items))) for name, items in found.items()}


def test_the_public_surface_is_the_pinned_one(capsys):
    def help_of(command):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        return capsys.readouterr().out

    assert public_surface(help_of) == json.loads((HERE / "public_surface.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "version"),
    [(agent, version) for agent in BUILT_IN for version in range(FIRST_FORMAT.get(agent, 1), FORMAT_VERSION + 1)],
)
def test_a_run_of_each_version_loads_reports_and_resumes(agent, version, capsys):
    stored = HERE / f"fixtures/format-{version}"
    run, expected = shutil.copytree(stored / agent, "run"), json.loads((stored / "expected.json").read_text())[agent]
    policy, rows = reverie.load(run), table(run)
    for observation, action, value in zip(*expected.values(), strict=True):
        assert policy.inspect(observation).value == pytest.approx(value, rel=1e-3, abs=1e-5)
        assert policy(observation) == pytest.approx(action, abs=1e-4)
    assert cli(capsys, "report", run)[0] == 0
    status, printed, errors = cli(capsys, "resume", run, "--steps", 320, *["--no-compiled"] * (version != 4))
    assert (status, "Resuming from step 220\n" in printed, "damaged" in errors) == (0, True, False)
    assert table(run)[: len(rows)] == rows
    assert reverie.load(run).inspect(expected["observations"][0]).value != pytest.approx(
        expected["values"][0], rel=1e-6
    )


@pytest.mark.parametrize("name", ["ppo", "rainbow", "cqn", "storm"])
def test_a_stored_config_trains_with_the_settings_that_it_resumes_with(name, monkeypatch):
    """Whatever its preset has gained since."""
    monkeypatch.chdir(STORED)
    config = STORED / name / "config.toml"
    assert plan_new_run(None, None, config, {})[0].agent == read_plan(config).agent


def test_version_1_moments_and_extras_come_back_under_their_names(monkeypatch):
    """Cloning, GAIL, RND, a CNN and a frame stack. `extras.npz` has the arrays as that release held them."""
    run, expected, agents = shutil.copytree(STORED / "extras", "run"), np.load(STORED / "extras.npz"), []
    train_on = Trainer.run

    def check_first(trainer):
        agent = trainer.agent
        optimisers = kept_optimisers(agent) | {"rnd": agent.reward_pipeline.models["rnd"].kept_optimiser}
        found = {f"{key}/{name}": each for key, o in optimisers.items() for name, each in moments_of(o).items()}
        found["stack/image0"] = agent.acting.carried.peek(trainer.pool.observations)["image0"]
        assert all(np.array_equal(found[name], expected[name]) for name in expected if expected[name].size)
        agents.append(agent)
        train_on(trainer)

    monkeypatch.setattr(Trainer, "run", check_first)
    assert reverie.resume(run, steps=100, quiet=True).steps == 100
    assert agents[0].imitation.cloning.epoch
    assert not agents[0].needs_pretraining


def test_a_version_1_plugins_run_resumes_as_if_unbroken():
    plugin = ("--plugin", STORED / "own_parts.py")
    assert forked("resume", shutil.copytree(STORED / "plugin", "run"), "--steps", 400, *plugin).returncode == 0
    assert forked("train", "--config", "run/config.toml", "--out", "whole", *plugin).returncode == 0
    resumed, whole = (load_file(f"{name}/policy.safetensors")["weights"] for name in ("run", "whole"))
    np.testing.assert_allclose(resumed, whole, rtol=1e-4, atol=1e-6)


def test_an_offline_run_of_version_4_resumes():
    run = shutil.copytree(HERE / "fixtures/format-4/offline", "run")
    first = table(run, "cloning.csv")
    assert reverie.resume(run, time_limit=None, quiet=True).finished
    assert table(run, "cloning.csv")[:-1] == first
    assert 10 < reverie.load(run)({"observation.state": [1]})[0] <= 30


def test_version_1_learners_and_demonstrations_load():
    learner = reverie.Learner.load(STORED / "learner")
    assert learner.steps == 15
    learner.act(np.zeros(4))
    assert "policy_loss" in learner.observe(1.0, np.zeros(4))
    pytest.importorskip("h5py")
    assert reverie.train("ppo", "CartPole-v1", demos=STORED / "demos", steps=0, bc_epochs=1, quiet=True).finished


@pytest.mark.parametrize(
    ("extra", "module", "words"),
    [
        ("video", "av", "evaluate run --video a.mp4"),
        ("video", "PIL.Image", "dream storm --out a.gif"),
        ("export", "onnxruntime", "export run --out a.onnx"),
        ("report", "matplotlib", "report run --out a.html"),
        ("search", "optuna", "sweep search.toml"),
        ("slurm", "submitit", "sweep search.toml --engine slurm"),
        ("wandb", "wandb", "train ppo CartPole-v1 --wandb project"),
        ("demos", "h5py", "train ppo CartPole-v1 --demos demos"),
    ],
)
def test_a_feature_without_its_extra_names_it(extra, module, words, monkeypatch, capsys):
    for name, source in {"run": "ppo", "storm": "storm", "demos": "demos"}.items():
        shutil.copytree(STORED / source, name)
    Path("search.toml").write_text('agent = "ppo"\nenv = "CartPole-v1"\n[search]\ngamma = [0.9]')
    monkeypatch.setitem(sys.modules, module, None)
    status, _, errors = cli(capsys, *words.split())
    assert (status, f"reverie[{extra}]" in errors) == (2, True)


@pytest.mark.slow
def test_mangled_files_load_or_are_refused_clearly():
    pytest.importorskip("minari")
    done = subprocess.run(
        [sys.executable, HERE.parent / "benchmarks/faults/fuzz.py", "--cases", "3"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("refused") >= 4

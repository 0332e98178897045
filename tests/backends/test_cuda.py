"""Every agent on a real GPU."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from helpers import COMMAND, SMALL, assert_same_run, collect, flags, needs_gpu, table, toy, train
from test_graphs import build
from test_ranks import outcomes, ranks
from test_resume import EVERYTHING, broken_copy
from toy_envs import Match

import reverie
from reverie.core.state import capture_module
from reverie.nn.encoders import to_tensors
from reverie.nn.graphs import Graphed
from reverie.runners.process import fixed_arithmetic

pytestmark = needs_gpu
every_agent = pytest.mark.parametrize("name", SMALL)
CAMERA = {"image": [40, 40, 3]}


@every_agent
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_graphs_give_the_very_weights_of_eager_calls(name, precision):
    weights = []
    for records in (True, False):
        agent, pool, graphed = build(name, device="cuda", precision=precision, warn=pytest.fail)
        parts = (graphed, getattr(agent, "compute", agent).acting)
        for part in parts:
            part.records = records
        with fixed_arithmetic(1):
            collect(agent, pool, 66, learn=True)
        assert [any(recording.graph for recording in part._recordings.values()) for part in parts] == [records] * 2
        weights.append(capture_module(agent.policy))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@every_agent
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_an_updates_gradients_agree_with_the_cpus(name, precision, tolerance, monkeypatch):
    """From the same trained state, batch and random numbers. The CPU is in float32."""
    for draw in (torch.rand, torch.randn):
        monkeypatch.setattr(torch, draw.__name__, lambda *shape, device="cpu", draw=draw: draw(*shape).to(device))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = {"storm": {"dropout": 0.0}, "ppo": {"rescore_crops": False}}.get(name)
    (source, pool, on_cpu), calls = build(name, settings), []
    update, on_cpu.function = on_cpu.function, lambda *call: calls.append(call) or update(*call)
    collect(source, pool, 34, learn=True)
    agent, _, on_gpu = build(name, settings, device="cuda", precision=precision)
    agent.set_state(source.get_state())
    if name == "ppo":
        agent.compute.batch = to_tensors(source.compute.batch, "cuda")
    inputs, *options = calls[-1]
    for function, device in ((update, "cpu"), (on_gpu.function, "cuda")):
        torch.manual_seed(0)
        function(to_tensors(inputs, device), *options)
    for optimiser in {"optimiser", "world_optimiser"} & vars(agent).keys():
        expected, found = (getattr(owner, optimiser).gradients.cpu() for owner in (source, agent))
        assert (found - expected).norm() < tolerance * expected.norm()


@every_agent
@pytest.mark.parametrize("env_args", [{}, CAMERA])
def test_resume_is_exact(name, env_args, capsys):
    settings = EVERYTHING[name] | {"device": "cuda", "env_args": env_args}
    if name == "rainbow" and env_args:
        settings |= {"image_encoder": "impala", "impala_width": 1, "impala_pooling": 3}
    run = broken_copy(toy("Match" if env_args else "Toy"), name, **settings)
    assert_same_run(run, reverie.resume("broken"))
    assert "CUDA graph" not in capsys.readouterr().err


@every_agent
def test_a_checkpoint_moves_between_devices(name):
    run = train(Match, "run", name, env_args=CAMERA)
    assert torch.cuda.get_device_name() in (run.path / "run.json").read_text()
    assert reverie.resume(shutil.copytree(run, "moved"), steps=400, device="cpu", quiet=True).finished
    assert reverie.resume("moved", steps=600, device="cuda", quiet=True).finished


@every_agent
def test_demonstrations_are_learned_from(name):
    pytest.importorskip("minari")
    env_args = CAMERA | {"continuous": name == "cqn"}
    expert = (lambda _: np.zeros(1, np.float32)) if name == "cqn" else (lambda _: 1)
    demos = reverie.record(expert, env=Match, env_args=env_args, episodes=20, out="demos", quiet=True)
    settings = {"gail": True, "bc_epochs": 2} if name == "ppo" else {}
    run = broken_copy(toy("Match"), name, demos=demos, device="cuda", env_args=env_args, **settings)
    assert_same_run(run, reverie.resume("broken"))


def test_what_cannot_be_recorded_runs_eagerly_after_one_warning():
    total, warnings = torch.zeros((), device="cuda"), []
    graphed = Graphed(
        lambda inputs: total.add_(torch.rand_like(total) * 0 + inputs["step"].item()),
        total.device,
        record=True,
        warn=warnings.append,
    )
    assert [graphed({"step": np.array(2.0)}).item() for _ in range(6)] == [2, 4, 6, 8, 10, 12]
    assert len(warnings) == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.parametrize("name", ["ppo", "storm"])
def test_two_ranks_train_on_the_gpus_that_there_are(name):
    settings = SMALL[name] | {"steps": 256, "num_envs": 2, "eval_every": 0, "device": "cuda"}
    for error, status in outcomes(ranks(*COMMAND, "train", name, "CartPole-v1", *flags(settings), "--out", "run")):
        assert status == 0, error
    assert table("run")[-1]["step"] == "256"


@pytest.mark.parametrize("name", ["cqn", "storm"])
def test_torch_compile_changes_only_rounding_and_keeps_resume_exact(name, capsys):
    settings = {
        "device": "cuda",
        "env_args": CAMERA,
        "precision": "float32",
        "eval_every": 0,
        "log_every": 50,
    }
    fused, plain = (
        broken_copy(toy("Match"), name, torch_compile=True, **settings),
        train(toy("Match"), "plain", name, steps=260, **settings),
    )
    loss = "loss" if name == "cqn" else "world_loss"
    assert float(table(fused)[2][loss]) == pytest.approx(float(table(plain)[2][loss]), rel=0.01)
    assert subprocess.run([*COMMAND, "resume", "broken"], timeout=400).returncode == 0
    assert_same_run(fused, "broken")
    assert "without" not in capsys.readouterr().err

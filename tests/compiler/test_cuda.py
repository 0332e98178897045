"""Every agent on a real GPU."""

import functools
import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import COMMAND, CONTINUOUS, SMALL, assert_same_run, collect, flags, needs_gpu, table, toy, train, weights
from test_devices import build, functions_of, trained_with_calls
from test_resume import EVERYTHING, broken_copy
from toy_envs import Match, Sampled

import reverie
from reverie.compiler import cuda_graphs
from reverie.compiler.backend import Backend
from reverie.compiler.inputs import as_tensors
from reverie.core.state import capture_module
from reverie.distributed.process import fixed_arithmetic

pytestmark = needs_gpu
every_agent = pytest.mark.parametrize("name", SMALL)
CAMERA = {"image": [40, 40, 3]}


@every_agent
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_devices_give_the_weights_of_eager_calls(name, precision):
    states = []
    for compiled in (True, False):
        agent, pool = build(name, device="cuda", precision=precision, compiled=compiled, warn=pytest.fail)
        with fixed_arithmetic(1):
            collect(agent, pool, 66, learn=True)
        assert agent.setup.backend.name == ("cuda-graphs" if compiled else "eager")
        states.append(capture_module(agent.policy))
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)  # a graph has its learning rate in float32


@every_agent
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_an_updates_gradients_agree_with_the_cpus(name, precision, tolerance, monkeypatch):
    """From the same trained state, batch and random numbers. The CPU is in float32."""
    for draw in (torch.rand, torch.randn):
        monkeypatch.setattr(torch, draw.__name__, lambda *shape, device="cpu", draw=draw: draw(*shape).to(device))
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.randn(like.shape, device=like.device))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = {"storm": {"dropout": 0.0}, "ppo": {"rescore_crops": False}}.get(name, {})
    trained, calls = trained_with_calls(name, **settings)
    (inputs, *options), gradients = calls["The update"], []
    for facts in ({"device": "cpu"}, {"device": "cuda", "precision": precision}):
        agent, _ = build(name, settings, **facts)
        agent.set_state(trained.get_state())
        update, _ = functions_of(agent, trained)
        torch.manual_seed(0)
        update.__wrapped__(as_tensors(inputs, facts["device"]), *options)
        gradients.append(
            [torch.cat([each.grad.cpu().flatten() for each in agent.policy.parameters() if each.grad is not None])]
        )
    for expected, found in zip(*gradients, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


@every_agent
@pytest.mark.parametrize("env_args", [{}, CAMERA])
def test_resume_is_exact(name, env_args, capsys):
    settings = EVERYTHING[name] | {"device": "cuda", "compiled": True, "env_args": env_args}
    if name == "rainbow" and env_args:
        settings |= {"image_encoder": "impala", "impala_width": 1, "impala_pooling": 3}
    run = broken_copy(toy("Match" if env_args else "Toy"), name, **settings)
    assert_same_run(run, reverie.resume("broken"))
    assert "CUDA graph" not in capsys.readouterr().err


@every_agent
def test_a_checkpoint_moves_between_devices(name):
    run = train(Match, "run", name, env_args=CAMERA, compiled=True)
    assert torch.cuda.get_device_name() in (run.path / "run.json").read_text()
    assert reverie.resume(shutil.copytree(run, "moved"), steps=400, device="cpu", quiet=True).finished
    assert reverie.resume("moved", steps=600, device="cuda", quiet=True).finished


@every_agent
def test_demonstrations_are_learned_from(name):
    pytest.importorskip("minari")
    env_args = CAMERA | {"continuous": name in CONTINUOUS}
    expert = (lambda _: np.zeros(1, np.float32)) if name in CONTINUOUS else (lambda _: 1)
    demos = reverie.record(expert, env=Match, env_args=env_args, episodes=20, out="demos", quiet=True)
    settings = {"gail": True, "bc_epochs": 2} if name == "ppo" else {}
    run = broken_copy(toy("Match"), name, demos=demos, device="cuda", compiled=True, env_args=env_args, **settings)
    assert_same_run(run, reverie.resume("broken"))


def test_storm_with_two_cameras_has_the_weights_of_eager_calls():
    camera = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    env = functools.partial(Sampled, spaces.Dict(front=camera, wrist=camera), spaces.Box(-1, 1, (2,)))
    graphed, eager = (train(env, f"{choice}", "storm", device="cuda", compiled=choice) for choice in (True, False))
    assert json.loads((graphed.path / "run.json").read_text())["backend"] == "cuda-graphs"
    assert weights(graphed) == weights(eager)


def test_a_capture_that_fails_half_way_leaves_the_gpu_usable():
    """Only CUDA itself refuses to wait for the GPU. PyTorch's generator takes part."""

    def draw_and_wait():
        torch.rand(3, device="cuda")
        torch.cuda.current_stream().synchronize()

    with pytest.raises(RuntimeError):
        cuda_graphs.capture([draw_and_wait], int)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    draw = reverie.compile(lambda start: start + torch.rand(3, device="cuda"))
    assert not torch.equal(draw(torch.zeros(3, device="cuda")), draw(torch.zeros(3, device="cuda")))
    assert draw.backend == "cuda-graphs"


@pytest.mark.parametrize("optimiser", ["Adam", "RAdam", "RMSprop", "SGD"])
def test_a_scripts_update_runs_as_a_graph_and_outlives_another(optimiser):
    weights = []
    for decorate in (reverie.compile, lambda function: function):
        torch.manual_seed(0)
        model = torch.nn.Linear(64, 64).cuda()
        stepper = getattr(torch.optim, optimiser)(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.9)

        @decorate
        def update(x, model=model, stepper=stepper):
            stepper.zero_grad()
            (loss := model(torch.as_tensor(x, device="cuda")).square().mean()).backward()
            stepper.step()
            return loss.item()

        for step in range(10):
            update(np.full((8, 64), step, np.float32))
            schedule.step()
            reverie.compile(lambda x: x @ x)(torch.ones(64, 64, device="cuda"))  # a graph that is dropped
        assert getattr(update, "backend", "cuda-graphs") == "cuda-graphs"
        weights.append(model.weight)
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


def test_what_cannot_be_recorded_runs_eagerly_after_one_warning():
    total, warnings = torch.zeros((), device="cuda"), []
    backend = Backend(total.device, compiled=True, warn=warnings.append)
    add = backend.function(lambda inputs: {"total": total.add_(float(inputs["step"]))}, "It")
    assert [add({"step": np.array(2.0)})["total"] for _ in range(6)] == [2, 4, 6, 8, 10, 12]
    assert len(warnings) == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.parametrize("name", ["ppo", "storm"])
def test_two_ranks_train_on_the_gpus_that_there_are(name):
    from test_ranks import outcomes, ranks

    settings = SMALL[name] | {"steps": 256, "num_envs": 2, "eval_every": 0, "device": "cuda"}
    for error, status in outcomes(ranks(*COMMAND, "train", name, "CartPole-v1", *flags(settings), "--out", "run")):
        assert status == 0, error
    assert table("run")[-1]["step"] == "256"


@pytest.mark.parametrize("name", ["cqn", "storm"])
def test_torch_compile_changes_only_rounding_and_keeps_resume_exact(name, capsys):
    settings = {
        "device": "cuda",
        "compiled": True,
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

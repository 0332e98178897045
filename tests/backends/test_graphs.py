"""What a CUDA graph needs of an update, checked without a GPU. `test_cuda.py` runs the graphs themselves."""

import contextlib
import copy
import functools
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, assert_same_run, collect, drop_checkpoints_after, make_agent, train
from torch.fx.experimental.proxy_tensor import make_fx
from toy_envs import Aim, Match, Sampled

import reverie
from reverie.agents.registry import AGENTS
from reverie.backends.compile import Fused
from reverie.maths.categorical import project, spread_densely
from reverie.memory import device_frames
from reverie.nn import encoders
from reverie.nn.encoders import to_tensors
from reverie.nn.graphs import Graphed, Slots
from reverie.nn.layers import seeded_torch

SEEN = spaces.Dict(camera=spaces.Box(0, 255, (24, 24, 3), np.uint8), joints=spaces.Box(-1, 1, (3,)))
ACTIONS = {"rainbow": spaces.Discrete(3), "cqn": spaces.Box(-1, 1, (2,))}
SETTINGS = {
    "ppo": {"crop_size": 20, "lr_schedule": "linear", "clip_schedule": "linear", "clip_range_vf": 0.1},
    "rainbow": {"exploration": "mirl", "lr_schedule": "linear", "train_freq": 8},
    "cqn": {"weight_decay": 0.1, "lr_schedule": "linear"},
    "storm": {"dropout": 0.1, "lr_schedule": "linear"},
}
every_agent = pytest.mark.parametrize("name", SMALL)


def build(name, settings=None, **facts):
    kind = AGENTS[name]
    config = kind.config_class(**SMALL[name] | SETTINGS[name] | (settings or {}))
    env = lambda: Sampled(SEEN, ACTIONS.get(name, Aim.action_space))  # noqa: E731
    agent, pool = make_agent(
        kind.agent_class(), config, env, total_steps=200, compiled=name != "rainbow" or "device" in facts, **facts
    )
    return agent, pool, getattr(agent, "compute", agent).graphed


def trained_with_calls(name, monkeypatch):
    calls, call = [], Graphed.__call__

    def record(self, inputs, *options):
        if self is graphed:
            calls.append(({key: tensor.clone() for key, tensor in to_tensors(inputs, "cpu").items()}, options))
        return call(self, inputs, *options)

    monkeypatch.setattr(Graphed, "__call__", record)
    agent, pool, graphed = build(name)
    collect(agent, pool, 34, learn=True)
    return agent, graphed.function, calls[0], calls[-1]


@every_agent
def test_an_update_traced_on_one_batch_is_right_for_another(name, monkeypatch):
    agent, update, (first, options), (last, _) = trained_with_calls(name, monkeypatch)
    start, results = copy.deepcopy(agent.policy.state_dict()), []
    optimisers = [part for part in vars(agent).values() if hasattr(part, "first_moments")]
    saved = copy.deepcopy([part.get_state() for part in optimisers])
    extras = {key: getattr(agent, key).clone() for key in ("percentiles", "slow_weights") if hasattr(agent, key)}
    with seeded_torch(0):
        graph = make_fx(lambda inputs: update(inputs, *options))(first)  # which refuses to read a value on the host
    assert not [node for node in graph.graph.nodes if "lift_fresh" in str(node.target)]  # nor is one sent from it
    for function in (graph, lambda inputs: update(inputs, *options)):
        agent.policy.load_state_dict(start)
        for part, state in zip(optimisers, saved, strict=True):
            part.set_state(state)
        for key, tensor in extras.items():
            getattr(agent, key).copy_(tensor)
        with seeded_torch(1), torch.set_grad_enabled(function is not graph):
            results.append([function(last), copy.deepcopy(agent.policy.state_dict())])
    torch.testing.assert_close(*results)
    assert any(not torch.equal(start[key], weight) for key, weight in results[0][1].items())


@every_agent
def test_an_update_keeps_to_its_device(name, monkeypatch):
    """The meta device holds no values, and refuses to meet a tensor from the CPU."""
    source, _, (inputs, options), _ = trained_with_calls(name, monkeypatch)
    monkeypatch.setattr("reverie.agents.off_policy.OffPolicyAgent._support_ends", lambda _: (0, 1))
    agent, _, graphed = build(name, device="meta")
    monkeypatch.setattr(
        "reverie.nn.flat.adam", lambda *parts, lr, **_: [lr + tensor for part in parts for tensor in part]
    )
    monkeypatch.setattr("reverie.agents.storm.agent.autocast", lambda *_: torch.enable_grad())
    if name == "ppo":
        agent.compute.batch = to_tensors(source.compute.batch, "meta")
    assert graphed.function(to_tensors(inputs, "meta"), *options).is_meta


@pytest.mark.parametrize("name", ["rainbow", "cqn", "storm"])
def test_frames_on_the_device_give_the_same_run_also_after_a_resume(name, monkeypatch):
    settings = {"env_args": {"image": [8, 8, 2]}, "compiled": False, "checkpoint_every": 100}
    settings |= {} if name == "storm" else {"frame_stack": 2, "train_freq": 8}
    plain = train(Match, "plain", name, **settings)
    asked = []
    monkeypatch.setattr(device_frames, "fits", lambda *facts: asked.append(facts) or True)
    copied = train(Match, "copied", name, **settings)
    assert asked
    assert_same_run(plain, copied)
    drop_checkpoints_after(copied, 200)
    assert_same_run(plain, reverie.resume(copied, quiet=True))


def test_convolving_a_batch_in_parts_or_in_bfloat16_changes_little():
    agent, pool, _ = build("ppo")
    (encoder,), images = (
        agent.policy.torso.encoder.encoders.values(),
        torch.from_numpy(pool.observations["image0"])[..., :20, :20],
    )
    whole, encoder.rows_at_once = encoder(images), 2
    torch.testing.assert_close(encoder(images), whole)
    encoders.convolve_in_bfloat16(agent.policy)
    assert 0 < (encoder(images) - whole).abs().max() < 0.03


@every_agent
def test_acting_traced_on_one_step_is_right_for_another(name):
    agent, pool, _ = build(name)
    acting, calls = getattr(agent, "compute", agent).acting, []
    function, acting.function = acting.function, lambda inputs: calls.append(copy.deepcopy(inputs)) or function(inputs)
    collect(agent, pool, 20, learn=True)
    graph = make_fx(lambda inputs: function(inputs))(calls[-2])
    assert not [node for node in graph.graph.nodes if "lift_fresh" in str(node.target)]
    with torch.no_grad():
        torch.testing.assert_close(graph(calls[-1]), function(calls[-1]))
    assert not torch.equal(function(calls[-2]), function(calls[-1]))


def test_slots_stay_in_place_and_hold_any_input():
    def inputs(n):
        arrays = {"scalar": np.array(n / 3), "none": np.zeros((3, 0), np.float32), "flags": np.arange(5) < n}
        return arrays | {"strided": (n * np.arange(600).reshape(20, 30))[::2].T, "tensor": torch.full((2,), n)}

    slots = Slots(inputs(1), torch.device("cpu"))
    held = dict(slots.tensors)
    slots.fill(inputs(2))
    torch.testing.assert_close(held, to_tensors(inputs(2), "cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("can_record", [True, False])
def test_each_call_runs_once_before_during_and_after_recording(can_record, monkeypatch):
    """With stand-ins for CUDA's streams and graphs."""
    total, warnings, replays = torch.zeros(()), [], []

    class Graph:
        def replay(self):
            replays.append(self)
            self.output.copy_(add(*self.arguments))

    @contextlib.contextmanager
    def capture(graph, **_):
        if not can_record:
            raise RuntimeError("not permitted when stream is capturing")
        graphed.function = lambda *arguments: vars(graph).update(arguments=arguments) or graph.output
        graph.output = torch.zeros(())
        yield
        graphed.function = add

    def add(inputs, sign):
        return total.add_(sign * inputs["steps"].sum()).clone()

    for name, stand_in in {"CUDAGraph": Graph, "graph": capture}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name in ("stream", "current_stream", "current_device"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    monkeypatch.setattr("reverie.nn.graphs._side_stream", mock.Mock())
    graphed = Graphed(add, total.device, record=True, warn=warnings.append)
    graphed.records = True
    calls = [(np.full(size, n, np.float32), sign) for n in range(5) for size, sign in ((1, 1), (3, 1), (1, -1))]
    found = [graphed({"steps": steps}, sign) for steps, sign in calls]
    assert torch.stack(found).tolist() == np.cumsum([sign * steps.sum() for steps, sign in calls]).tolist()
    assert (len(replays), len(set(replays)), len(warnings)) == ((6, 3, 0) if can_record else (0, 0, 1))


def test_a_gpus_projection_equals_the_cpus():
    with seeded_torch(0):
        probabilities, returns = torch.rand(2, 9, 3, 11).softmax(-1), 4 * torch.randn(9, 1)
    support = torch.arange(11.0) - 5
    place = (returns[..., None] + 0.9 * support + 5).clamp(0, 10)
    expected = project(probabilities, returns, torch.full((9, 1), 0.9), support)
    torch.testing.assert_close(spread_densely(probabilities, place), expected)


@pytest.mark.parametrize("name", ["cqn", "storm"])
def test_the_parts_given_to_torch_compile_are_whole_graphs_with_the_same_result(name, monkeypatch):
    """With a backend that generates no code, which would take a minute; `test_cuda.py` has the real one."""
    graphs, weights, compile_ = [], [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, backend=backend, fullgraph=True, **options)
    )
    monkeypatch.setattr("reverie.agents.cqn.loss.WORTH_GROUPING", 0)
    for choice in (False, True):
        agent, pool, _ = build(name, torch_compile=choice, warn=pytest.fail)
        collect(agent, pool, 34, learn=True)
        weights.append(agent.optimiser.weights)
        assert len(graphs) == choice * {"cqn": 3, "storm": 2}[name]
    torch.testing.assert_close(*weights)


def test_without_a_compiler_the_function_runs_as_it_is_after_one_warning(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=lambda *_: 1 / 0))
    warnings = []
    fused = Fused(lambda values: values + 1, warnings.append)
    assert [fused(torch.tensor(n)).item() for n in (1, 2)] == [2, 3]
    assert len(warnings) == 1
    assert "--no-torch-compile" in warnings[0]

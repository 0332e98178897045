"""What a GPU needs of an update, checked without one. `test_cuda.py` runs the graphs themselves."""

import contextlib
import copy
import functools
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, assert_same_run, collect, drop_checkpoints_after, flat_weights, layout_of, make_agent, train
from toy_envs import Aim, Match, Sampled

import reverie
from reverie.agents.registry import AGENTS
from reverie.compiler import cuda_graphs
from reverie.compiler.function import BACKENDS
from reverie.compiler.inductor import Inductor
from reverie.compiler.inputs import DeviceSlots, as_tensors
from reverie.compiler.tracing import recorder
from reverie.compiler.tracing.recorder import Recorder
from reverie.compiler.tracing.rehearsal import rehearse
from reverie.core.generators import seeded_globals
from reverie.distributed.process import pick_device
from reverie.maths.categorical import project, spread_densely
from reverie.memory import device_frames
from reverie.nn import encoders

SEEN = spaces.Dict(camera=spaces.Box(0, 255, (24, 24, 3), np.uint8), joints=spaces.Box(-1, 1, (3,)))
ACTIONS = {"rainbow": spaces.Discrete(3), "cqn": spaces.Box(-1, 1, (2,)), "sac": spaces.Box(-1, 1, (2,))}
ACTIONS["flow"] = ACTIONS["sac"]
SETTINGS = {
    "ppo": {"crop_size": 20, "lr_schedule": "linear", "clip_schedule": "linear", "clip_range_vf": 0.1},
    "rainbow": {"exploration": "mirl", "lr_schedule": "linear", "train_freq": 8},
    "cqn": {"weight_decay": 0.1, "lr_schedule": "linear"},
    "sac": {"actor_update_every": 1, "lr_schedule": "linear"},
    "storm": {"dropout": 0.1, "lr_schedule": "linear"},
    "flow": {},
}
every_agent = pytest.mark.parametrize("name", SMALL)


def build(name, settings=None, **facts):
    kind = AGENTS[name]
    config = kind.config_class(**SMALL[name] | SETTINGS[name] | (settings or {}))
    env = lambda: Sampled(SEEN, ACTIONS.get(name, Aim.action_space))  # noqa: E731
    return make_agent(kind.agent_class(), config, env, total_steps=200, **facts)


@functools.cache
def trained_with_calls(name, **settings):
    """An eager agent, and the latest arguments of its update and of its acting."""
    (agent, pool), calls = build(name, settings, compiled=False), {}
    collect(agent, pool, 21, learn=True)
    for function in agent.setup.backend.functions:

        def note(*arguments, function=function, call=function.__wrapped__):
            calls[function.label] = copy.deepcopy(arguments)
            return call(*arguments)

        function.__wrapped__ = note
    collect(agent, pool, 13, learn=True)
    return agent, calls


def functions_of(agent, trained):
    """The update and the acting of an agent that has not run, ready for the arguments that the trained one had."""
    gather = dict
    if hasattr(agent, "rollout"):
        agent.rollout._rows = as_tensors(trained.rollout._rows, agent.setup.device)
        gather = agent.rollout._gather
    agent.acting.noise.set_state(trained.acting.noise.get_state())
    return agent._traces._add("update", agent.gradient_step, gather, eager=False), agent.acting.function


@pytest.mark.slow
@every_agent
def test_acting_and_updates_read_nothing_on_the_host_and_send_nothing_from_it(name):
    source, calls = trained_with_calls(name)
    for function in functions_of(build(name)[0], source):
        (inputs, *options), roots = calls[function.label], {"it": function.__wrapped__}
        call = functools.partial(function._invoke, dict(inputs), *options)
        trace = rehearse(
            call, roots, {id(each): (each, None) for each in inputs.values()}, (), lambda: Recorder(None)
        ).trace
        assert trace.nodes
        assert not trace.constants


@pytest.mark.slow
@every_agent
def test_acting_and_updates_keep_to_their_device(name, monkeypatch):
    """The meta device holds no values, and refuses to meet a tensor from the CPU."""
    source, calls = trained_with_calls(name)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype))
    agent, _ = build(name, device="meta", is_new=False)
    monkeypatch.setattr(torch.Tensor, "item", lambda _: 0.001)  # the learning rate
    monkeypatch.setattr(
        torch, "_fused_adamw_", lambda *parts, **_: [sum(each) for each in zip(*parts[:4], strict=True)]
    )
    monkeypatch.setattr("reverie.agents.storm.algorithm.autocast", lambda *_: torch.enable_grad())
    for function in functions_of(agent, source):
        inputs, *options = calls[function.label]
        results = function.__wrapped__(as_tensors(inputs, "meta"), *options)
        assert {result.device.type for result in results.values()} == {"meta"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rainbow", "cqn", "storm"])
def test_frames_on_the_device_give_the_same_run_also_after_a_resume(name, monkeypatch):
    settings = {"env_args": {"image": [8, 8, 2]}, "checkpoint_every": 100, "train_freq": 20}
    settings |= {} if name == "storm" else {"frame_stack": 2}
    plain = train(Match, "plain", name, **settings)
    asked = []
    monkeypatch.setattr(device_frames, "fits", lambda *facts: asked.append(facts) or True)
    copied = train(Match, "copied", name, **settings)
    assert asked
    assert_same_run(plain, copied)
    drop_checkpoints_after(copied, 200)
    assert_same_run(plain, reverie.resume(copied, quiet=True))


def test_convolving_a_batch_in_parts_or_in_bfloat16_changes_little():
    agent, pool = build("ppo")
    (encoder,), images = (
        agent.policy.torso.encoder.encoders.values(),
        torch.from_numpy(pool.observations["image0"])[..., :20, :20],
    )
    whole, encoder.rows_at_once = encoder(images), 2
    torch.testing.assert_close(encoder(images), whole)
    encoders.convolve_in_bfloat16(agent.policy)
    assert 0 < (encoder(images) - whole).abs().max() < 0.03


def test_slots_stay_in_place_and_hold_any_input():
    def inputs(n):
        arrays = {"scalar": np.array(n / 3), "none": np.zeros((3, 0), np.float32), "flags": np.arange(5) < n}
        return arrays | {"strided": (n * np.arange(600).reshape(20, 30))[::2].T, "tensor": torch.full((2,), n)}

    slots = DeviceSlots(inputs(1), torch.device("cpu"))
    held = dict(slots.tensors)
    for given in (inputs(2), as_tensors(inputs(3), "cpu"), inputs(4) | {"tensor": np.full(2, 4)}):
        slots.fill(given)
        torch.testing.assert_close((held, slots.copy().tensors), [as_tensors(given, "cpu")] * 2, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_a_trace_that_is_replayed_as_graphs_are_gives_the_very_weights_of_eager_calls(name, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "capture", lambda calls, warm_up: list(calls))
    monkeypatch.setattr(cuda_graphs, "is_for_a_graph", lambda node: "sum" not in node.name)
    monkeypatch.setitem(BACKENDS, "cpu", "cuda-graphs")
    weights = []
    for compiled in (True, False):
        agent, pool = build(name, compiled=compiled, warn=pytest.fail)
        collect(agent, pool, 34, learn=True)
        weights.append(flat_weights(agent.policy))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


def test_cudnns_batch_norm_is_known_to_write_its_statistics_and_attention_draws_only_with_dropout():
    for operation in (torch.ops.aten.cudnn_batch_norm, torch.ops.aten.miopen_batch_norm):
        written = recorder._facts_of(operation.default).written
        assert [operation.default._schema.arguments[index].name for index, _ in written] == [
            "running_mean",
            "running_var",
        ]
    for dropout in (0.0, 0.5):
        x = torch.ones(1, 2, 4, 8)
        call = functools.partial(torch.nn.functional.scaled_dot_product_attention, x, x, x, dropout_p=dropout)
        assert bool(rehearse(call, {"x": x}, {}, (), lambda: Recorder(None)).trace.generators) == bool(dropout)


def test_cublas_workspaces_are_cleared_around_a_capture(monkeypatch):
    events = []
    for name in ("current_stream", "current_device", "Stream", "stream", "CUDAGraph", "graph_pool_handle", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(cuda_graphs, "_side_stream", mock.MagicMock())
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: events.append("clear"), raising=False)
    cuda_graphs.capture([lambda: events.append("capture")], lambda: events.append("warm up"))
    assert events[-4:] == ["warm up", "clear", "capture", "clear"]


@pytest.mark.parametrize(("capability", "works"), [((6, 1), False), ((7, 0), False), ((8, 9), True), ((13, 0), True)])
def test_a_gpu_that_pytorch_has_no_kernels_for_is_passed_over_or_refused(capability, works, monkeypatch):
    facts = {"is_available": True, "get_device_capability": capability, "get_device_name": "old card"}
    for name, fact in (facts | {"get_arch_list": ["sm_75", "sm_86", "sm_90a", "sm_120", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda fact=fact: fact)
    camera = layout_of(spaces.Box(0, 255, (64, 64, 3), np.uint8))
    assert pick_device("auto", camera).type == ("cuda" if works else "cpu")
    with contextlib.nullcontext() if works else pytest.raises(reverie.InputError, match="no kernels for the old card"):
        pick_device("cuda", camera)


def test_a_gpus_projection_equals_the_cpus():
    with seeded_globals(0):
        probabilities, returns = torch.rand(2, 9, 3, 11).softmax(-1), 4 * torch.randn(9, 1)
    support = torch.arange(11.0) - 5
    place = (returns[..., None] + 0.9 * support + 5).clamp(0, 10)
    expected = project(probabilities, returns, torch.full((9, 1), 0.9), support)
    torch.testing.assert_close(spread_densely(probabilities, place), expected)


@pytest.mark.slow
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
    monkeypatch.setattr("reverie.agents.cqn.networks.WORTH_GROUPING", 0)
    monkeypatch.setattr("reverie.compiler.function.LARGEST_TRACE", 1000)  # as for the updates that it is meant for
    for choice in (False, True):
        agent, pool = build(name, torch_compile=choice, warn=pytest.fail)
        collect(agent, pool, 34, learn=True)
        weights.append(flat_weights(agent.policy))
        assert len(graphs) == choice * {"cqn": 3, "storm": 2}[name]
    torch.testing.assert_close(*weights)


def test_without_a_compiler_the_function_runs_as_it_is_after_one_warning(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=lambda *_: 1 / 0))
    warnings = []
    fused = Inductor(lambda values: values + 1, warnings.append)
    assert [fused(torch.tensor(n)).item() for n in (1, 2)] == [2, 3]
    assert len(warnings) == 1
    assert "--no-torch-compile" in warnings[0]

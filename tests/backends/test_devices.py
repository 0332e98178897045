"""What a GPU needs of an update, checked without one. `test_cuda.py` runs the graphs themselves."""

import copy
import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, assert_same_run, collect, drop_checkpoints_after, flat_weights, make_agent, train
from toy_envs import Aim, Match, Sampled

import reverie
from reverie.agents.registry import AGENTS
from reverie.backends.compile import Compiled
from reverie.backends.cuda_graphs import Slots
from reverie.backends.inputs import as_tensors
from reverie.backends.recorder import Recorder
from reverie.backends.rehearsal import Rehearsal
from reverie.maths.categorical import project, spread_densely
from reverie.memory import device_frames
from reverie.nn import encoders
from reverie.nn.layers import seeded_torch

SEEN = spaces.Dict(camera=spaces.Box(0, 255, (24, 24, 3), np.uint8), joints=spaces.Box(-1, 1, (3,)))
ACTIONS = {"rainbow": spaces.Discrete(3), "cqn": spaces.Box(-1, 1, (2,)), "sac": spaces.Box(-1, 1, (2,))}
SETTINGS = {
    "ppo": {"crop_size": 20, "lr_schedule": "linear", "clip_schedule": "linear", "clip_range_vf": 0.1},
    "rainbow": {"exploration": "mirl", "lr_schedule": "linear", "train_freq": 8},
    "cqn": {"weight_decay": 0.1, "lr_schedule": "linear"},
    "sac": {"actor_update_every": 1, "lr_schedule": "linear"},
    "storm": {"dropout": 0.1, "lr_schedule": "linear"},
}
every_agent = pytest.mark.parametrize("name", SMALL)


def build(name, settings=None, **facts):
    kind = AGENTS[name]
    config = kind.config_class(**SMALL[name] | SETTINGS[name] | (settings or {}))
    env = lambda: Sampled(SEEN, ACTIONS.get(name, Aim.action_space))  # noqa: E731
    return make_agent(kind.agent_class(), config, env, total_steps=200, **facts)


def trained_with_calls(name, settings=None):
    """An eager agent, and the latest arguments of its update and of its acting."""
    (agent, pool), calls = build(name, settings, compiled=False), {}
    for function in (agent.minimise, agent.actor.choose):

        def note(*arguments, function=function, call=function.function):
            calls[function.label] = copy.deepcopy(arguments)
            return call(*arguments)

        function.function = note
    collect(agent, pool, 34, learn=True)
    return agent, calls


@every_agent
def test_acting_and_updates_read_nothing_on_the_host_and_send_nothing_from_it(name):
    source, calls = trained_with_calls(name)
    agent, _ = build(name)
    agent.rows = getattr(source, "rows", {})
    for function in (agent.minimise, agent.actor.choose):
        trace, _ = Rehearsal(function.function, (), torch.device("cpu")).run(Recorder(None), *calls[function.label])
        assert trace.nodes
        assert not trace.constants


@every_agent
def test_an_update_keeps_to_its_device(name, monkeypatch):
    """The meta device holds no values, and refuses to meet a tensor from the CPU."""
    source, calls = trained_with_calls(name)
    monkeypatch.setattr("reverie.agents.q_learning.QLearningAgent.support_ends", lambda _: (0, 1))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype))
    agent, _ = build(name, device="meta")
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *parts, lr, **_: [lr + each for part in parts for each in part])
    monkeypatch.setattr("reverie.agents.storm.algorithm.autocast", lambda *_: torch.enable_grad())
    agent.rows = as_tensors(getattr(source, "rows", {}), "meta")
    inputs, *options = calls["The update"]
    assert all(result.is_meta for result in agent.minimise.function(as_tensors(inputs, "meta"), *options).values())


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

    slots = Slots(inputs(1), torch.device("cpu"))
    held = dict(slots.tensors)
    slots.fill(inputs(2))
    torch.testing.assert_close(held, as_tensors(inputs(2), "cpu"), rtol=0, atol=0)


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
    monkeypatch.setattr("reverie.agents.cqn.networks.WORTH_GROUPING", 0)
    monkeypatch.setattr("reverie.backends.tape.program.LARGEST_TRACE", 1000)  # as for the updates that it is meant for
    for choice in (False, True):
        agent, pool = build(name, torch_compile=choice, warn=pytest.fail)
        collect(agent, pool, 34, learn=True)
        weights.append(flat_weights(agent.policy))
        assert len(graphs) == choice * {"cqn": 3, "storm": 2}[name]
    torch.testing.assert_close(*weights)


def test_without_a_compiler_the_function_runs_as_it_is_after_one_warning(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=lambda *_: 1 / 0))
    warnings = []
    fused = Compiled(lambda values: values + 1, warnings.append)
    assert [fused(torch.tensor(n)).item() for n in (1, 2)] == [2, 3]
    assert len(warnings) == 1
    assert "--no-torch-compile" in warnings[0]

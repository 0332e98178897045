import copy
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, cli, suited, train
from toy_envs import Aim, Sampled, Toy

import reverie
from reverie.core.actions import ActionLayout
from reverie.core.spaces import Leaf
from reverie.nn.raw import RawActions
from reverie.tools.export import onnx_file
from reverie.tools.export.agreement import _is_a_tie
from reverie.tools.export.graph import DeployedPolicy

pytestmark = pytest.mark.slow

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
runtime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
EXAMPLE = Path(__file__).parents[2] / "examples/run_onnx.py"
EVERY_KIND = spaces.Dict(
    camera=spaces.Box(0, 255, (40, 44, 3), np.uint8),
    grid=spaces.MultiBinary((2, 6, 6)),
    arm=spaces.Dict(joints=spaces.Box(-1, 1, (3,), np.float64), mode=spaces.Discrete(3, start=-1)),
    pair=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Text(4)]),
)
ACTIONS = {
    "ppo": Aim.action_space,
    "rainbow": spaces.MultiDiscrete([2, 3], start=[5, -1]),
    "cqn": spaces.Box(np.array([0.1, -3]), np.array([0.7, 5]), dtype=np.float64),
    "sac": spaces.Box(np.array([0.1, -3]), np.array([0.7, 5]), dtype=np.float64),
    "storm": Aim.action_space,
    "flow": spaces.Box(np.array([0.1, -3]), np.array([0.7, 5]), dtype=np.float64),
}
SETTINGS = {
    "ppo": {"frame_stack": 2, "distribution": "tanh"},
    "rainbow": {"frame_stack": 3, "image_encoder": "impala", "impala_width": 1, "impala_pooling": 3},
    "cqn": {"frame_stack": 2, "image_encoder": "motion"},
    "sac": {"norm": "batch"},
    "storm": {},
    "flow": {"chunk": 4},
}


def assert_only_the_row_with_a_bad_input_is_invalid(session, one_row):
    names = [each.name for each in session.get_outputs()]
    given = {name: rows.repeat(4, 0) for name, rows in one_row.items()}
    clean = dict(zip(names, session.run(names, given), strict=True))
    given["observation.arm.joints"][1:, 1] = [np.nan, np.inf, -np.inf]
    outputs = dict(zip(names, session.run(names, given), strict=True))
    is_choice = [rows.dtype.kind != "f" for name, rows in outputs.items() if name.startswith("action")]
    assert ("valid" in outputs) == any(is_choice)
    for name, rows in outputs.items():
        assert np.array_equal(rows[0], clean[name][0])
        if name == "valid":
            assert rows.tolist() == [True, False, False, False]
        elif name.startswith("next_"):
            assert np.array_equal(rows[1:], given[name.removeprefix("next_")][1:])
        elif rows.dtype.kind == "f":
            assert np.isnan(rows[1:]).all()


def passes_its_check_file(model):
    session, recorded = runtime.InferenceSession(model.SerializeToString()), np.load("policy.check.npz")
    names = [each.name for each in session.get_outputs() if each.name.startswith("action")]
    outputs = session.run(names, {each.name: recorded[each.name] for each in session.get_inputs()})
    return all(np.allclose(rows, recorded[name], 0, 1e-5) for name, rows in zip(names, outputs, strict=True))


def assert_a_damaged_model_fails_its_check_file():
    model = onnx.load("policy.onnx")
    assert passes_its_check_file(model)
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and len(weight.dims) >= 2:
            weight.CopyFrom(onnx.numpy_helper.from_array(np.zeros(weight.dims, np.float32), weight.name))
    assert not passes_its_check_file(model)


@pytest.mark.parametrize("agent", SMALL)
def test_an_export_acts_like_its_policy_on_every_kind_of_space(agent):
    env = Sampled(EVERY_KIND, ACTIONS[agent])
    run = train(lambda: Sampled(EVERY_KIND, ACTIONS[agent]), "run", agent, steps=96, **SETTINGS[agent])
    controller = runpy.run_path(str(EXAMPLE))["Controller"](str(reverie.export(run, out="policy.onnx", quiet=True)))
    policy = reverie.load(run)
    for seed in range(6):
        seen, _ = env.reset(seed=seed)
        given = {
            "observation.camera": seen["camera"][None],
            "observation.grid": seen["grid"][None],
            "observation.arm.joints": seen["arm"]["joints"][None].astype(np.float32),
            "observation.arm.mode": np.array([seen["arm"]["mode"]]),
            "observation.pair.0": seen["pair"][0][None],
        }
        outputs = controller(given)
        action = policy(seen)
        expected = (
            {f"action.{key}": part for key, part in action.items()} if isinstance(action, dict) else {"action": action}
        )
        assert outputs.keys() == expected.keys()
        for name, part in expected.items():
            np.testing.assert_allclose(outputs[name][0], part, atol=1e-4)
    assert_only_the_row_with_a_bad_input_is_invalid(controller.session, given | controller.memory)
    assert_a_damaged_model_fails_its_check_file()
    about = controller.session.get_modelmeta().custom_metadata_map
    assert (about["agent"], about["step"]) == (agent, "96")
    assert about["run_id"] == json.loads(Path("run/run.json").read_text())["id"]
    assert json.loads(about["observation_space"])["observation.arm.mode"].items() >= {"low": -1, "high": 1}.items()
    assert os.fsencode(Path(reverie.__file__).parent) not in Path("policy.onnx").read_bytes()


def test_a_long_chunks_first_and_later_plans_are_checked_and_recorded():
    demos = [{"observations": np.zeros((25, 1)), "actions": np.tile(np.eye(2), (12, 1))}]
    sizes = {"chunk": 24, "play": 24, "width": 8, "depth": 1, "flow_steps": 1, "hidden_sizes": [8], "batch_size": 4}
    run = reverie.offline("flow", demos, updates=1, compiled=False, quiet=True, **sizes)
    reverie.export(run, out="policy.onnx", quiet=True)
    recorded = np.load("policy.check.npz")
    phases = set(zip(recorded["memory.left"] == 0, recorded["memory.plans"], strict=True))
    assert phases >= {(True, 0), (False, 1), (True, 1)}
    assert_a_damaged_model_fails_its_check_file()


def test_a_plain_policy_has_one_input_and_one_output_for_any_batch(capsys):
    run = train(suited("cqn")[0], "run", "ppo")
    status, printed, errors = cli(capsys, "export", run.path, "--out", "models/policy.onnx")
    assert (status, errors) == (0, "")
    assert "input observation: float [batch, 3]\n  output action: float [batch, 1]" in printed
    observations = np.random.default_rng(0).normal(size=(37, 3)).astype(np.float32)
    (actions,) = runtime.InferenceSession("models/policy.onnx").run(["action"], {"observation": observations})
    np.testing.assert_allclose(actions, list(map(reverie.load(run), observations)), atol=1e-5)
    assert all(map(gym.make("Pendulum-v1").action_space.contains, actions))
    example, sent = runpy.run_path(str(EXAMPLE)), []
    controller = example["Controller"]("models/policy.onnx")
    about = json.loads(controller.session.get_modelmeta().custom_metadata_map["action_space"])
    assert about == {"action": {"kind": "Box", "shape": [1], "dtype": "float32", "low": -2, "high": 2}}
    readings = ({"observation": np.float32([[0, value, 0]])} for value in (1, np.nan, 1))
    with pytest.raises(FloatingPointError):
        example["control"](controller, readings.__next__, sent.append, lambda: sent.append("halt"), hertz=1e3, steps=3)
    assert sent[1:] == ["halt"]
    alone = "import runpy, sys; sys.modules.update(torch=None, reverie=None); "
    alone += "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    assert (
        subprocess.check_output([sys.executable, "-c", alone, EXAMPLE, "models/policy.onnx"], text=True).count("action")
        == 3
    )


def test_an_export_that_differs_is_not_written(monkeypatch, capsys):
    run = train(Toy, "run")
    monkeypatch.setattr(RawActions, "__call__", lambda self, rows: {(): 1 - rows[:, 0].long()})
    status, _, errors = cli(capsys, "export", run.path, "--out", "policy.onnx")
    assert (status, Path("policy.onnx").exists()) == (1, False)
    assert "differs from the policy in 220 of 220 actions. The largest difference is 1, in the output action." in errors
    assert cli(capsys, "export", run.path, "--out", run.path / "policy.safetensors")[0] == 2


def test_one_wrong_action_where_only_the_run_has_been_is_found(monkeypatch, capsys):
    class Far(Toy):
        observation_space = spaces.Box(-np.inf, np.inf, (2,))

        def observe(self):
            return super().observe() + (1000 if self.t == 3 else 0)

    run, forward = train(Far, "run", "rainbow"), DeployedPolicy.forward

    def wrong_far_out(self, given):
        (action, *others) = forward(self, given)
        return [action.where(given[0][:, 0] < 900, 1 - action), *others]

    monkeypatch.setattr(DeployedPolicy, "forward", wrong_far_out)
    status, _, errors = cli(capsys, "export", run.path, "--out", "policy.onnx")
    assert (status, "differs from the policy" in errors) == (1, True)


def test_a_true_tie_may_fall_either_way_and_a_runtime_can_check_itself(monkeypatch):
    policy = reverie.load(train(Toy, "run")).module
    for parameter in policy.actor_head.parameters():
        parameter.data.fill_(0.1)
    convert = onnx_file._convert

    def with_other_rounding(deployed, metadata):
        other = copy.deepcopy(deployed)
        for parameter in other.policy.actor_head.parameters():
            parameter.data[1] *= 1 + 2e-7
        return convert(other, metadata)

    monkeypatch.setattr(onnx_file, "_convert", with_other_rounding)
    assert "are ties" in onnx_file.export_policy(policy, Path("policy.onnx"), {})
    recorded = np.load("policy.check.npz")
    (actions,) = runtime.InferenceSession("policy.onnx").run(["action"], {"observation": recorded["observation"]})
    assert np.array_equal(actions, recorded["action"])


@pytest.mark.parametrize(("gap", "is_tie"), [(8e-6, True), (1e-3, False)])
def test_a_sum_that_no_weight_is_part_of_may_tie_too(gap, is_tie):
    class Values(torch.nn.Module):
        policy = SimpleNamespace(
            action_layout=ActionLayout(Leaf("Discrete", (), np.dtype(int), np.array(0), np.array(1)))
        )

        def forward(self, given):
            return [(given[0] @ torch.tensor([-40.0, -40 - gap])).argmax(-1)]

    assert _is_a_tie(Values(), [np.eye(2, dtype=np.float32)[None]], [np.array(0)], [np.array(1)]) == is_tie

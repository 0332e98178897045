"""A fast back end is never silently wrong. CUDA graphs are tested here with a stand-in that replays a CPU trace."""

import collections
import dataclasses
import math
import random
import threading
import types

import numpy as np
import pytest
import torch
from tape_helpers import function_on
from torch import nn

from reverie.compiler import cuda_graphs
from reverie.compiler.backend import Backend
from reverie.compiler.tape.kernels.pointwise import Map
from reverie.compiler.tape.rules import registry

X = {"x": np.float32([0.3, -1.7, 2.1])}
SCALE = 2.0


def capture_on_the_cpu(calls, warm_up):
    warm_up()
    return list(calls)


@pytest.fixture(params=["tape", "cuda-graphs"])
def fast(request, monkeypatch):
    """Makes a function of `x` on that back end, and the list of its warnings."""
    monkeypatch.setattr(cuda_graphs, "capture", capture_on_the_cpu)
    monkeypatch.setattr(cuda_graphs, "is_for_a_graph", lambda node: "add" not in node.name)  # several stretches

    def make(function):
        warnings = []
        backend = Backend(torch.device("cpu"), compiled=True, warn=warnings.append)
        backend.wanted = request.param
        return backend.function(lambda inputs: {"y": function(inputs["x"])}, "It"), warnings

    return make


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 2.0


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: float = 2.0


class Owner:
    on_class = 2.0
    shadowed = 2.0

    def __init__(self):
        self.number = 2.0
        self.table = {"rates": [1.0, 2.0]}
        self.space = types.SimpleNamespace(value=2.0)
        self.slotted = Slotted()
        self.frozen = Frozen()
        self.tensor = torch.tensor(2.0)
        self.array = np.float32([2.0])
        self.layer = nn.Linear(3, 3)
        self.recent = collections.deque([2.0], 1)

    @property
    def derived(self):
        return self.number / 3


def set_scale(_, value):
    global SCALE
    SCALE = value


# How a function reads a value, how that is changed, and whether it can become an input.
READS = {
    "attribute": (lambda o, x: o.number * x, lambda o, v: setattr(o, "number", v), True),
    "arithmetic": (lambda o, x: (1 - o.number**2) / x + x / o.number, lambda o, v: setattr(o, "number", v), True),
    "property": (lambda o, x: x - o.derived, lambda o, v: setattr(o, "number", v), True),
    "by name": (lambda o, x: x * getattr(o, "num" + "ber"[:]), lambda o, v: setattr(o, "number", v), True),
    "warm-up": (lambda o, x: min(1.0, o.number / 3.5) * x, lambda o, v: setattr(o, "number", v), True),
    "branch": (lambda o, x: x.exp() if o.number > 3.3 else -x, lambda o, v: setattr(o, "number", v), True),
    "class": (lambda o, x: x * Owner.on_class, lambda o, v: setattr(Owner, "on_class", v), True),
    "shadowed": (lambda o, x: x * o.shadowed, lambda o, v: setattr(o, "shadowed", v), True),
    "new": (lambda o, x: x * getattr(o, "later", 1.0), lambda o, v: setattr(o, "later", v), True),
    "item": (lambda o, x: x * o.table["rates"][1], lambda o, v: o.table["rates"].__setitem__(1, v), True),
    "namespace": (lambda o, x: x * o.space.value, lambda o, v: setattr(o.space, "value", v), True),
    "slot": (lambda o, x: x * o.slotted.value, lambda o, v: setattr(o.slotted, "value", v), True),
    "global": (lambda o, x: x * SCALE, set_scale, True),
    "frozen": (lambda o, x: x * o.frozen.value, lambda o, v: object.__setattr__(o.frozen, "value", v), True),
    "type": (
        lambda o, x: x * (o.number if isinstance(o.number, float) else 0),
        lambda o, v: setattr(o, "number", v),
        True,
    ),
    "literal": (lambda o, x: x * torch.tensor(o.number), lambda o, v: setattr(o, "number", v), True),
    "in place": (lambda o, x: x * o.tensor, lambda o, v: o.tensor.fill_(v), True),
    "math": (lambda o, x: x * math.exp(-o.number), lambda o, v: setattr(o, "number", v), True),
    "bound": (lambda o, x: x.clamp(max=o.number / 9), lambda o, v: setattr(o, "number", v), True),
    "exponent": (lambda o, x: x.abs() ** o.number, lambda o, v: setattr(o, "number", v), False),
    "exact type": (lambda o, x: x * (type(o.number) is float) * o.number, lambda o, v: setattr(o, "number", v), False),
    "tensor": (lambda o, x: x * o.tensor, lambda o, v: setattr(o, "tensor", torch.tensor(v)), True),
    "data": (lambda o, x: o.layer(x), lambda o, v: setattr(o.layer.bias, "data", torch.full((3,), v)), True),
    "layer": (lambda o, x: o.layer(x), lambda o, v: setattr(o, "layer", nn.Linear(3, 3)), False),
    "hook": (lambda o, x: o.layer(x), lambda o, v: o.layer.register_forward_hook(lambda *io: io[2] + 1), False),
    "array": (lambda o, x: x * float(o.array[0]), lambda o, v: o.array.fill(v), False),
    "deque": (lambda o, x: x * o.recent[0], lambda o, v: o.recent.append(v), False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READS)
def test_a_python_value_that_changes_takes_effect_at_once(name, fast):
    (read, change, is_input), owner = READS[name], Owner()
    function, warnings = fast(lambda x: read(owner, x))
    for value in np.linspace(2, 4, 14).tolist():
        for _ in range(3):
            np.testing.assert_allclose(
                function(X)["y"], read(owner, torch.tensor(X["x"])).detach(), rtol=1e-5, atol=1e-6
            )
        change(owner, value)
    # A new layer does the same work as the old, so such changes are judged together, after 32 calls.
    reason = "keeps being replaced" if name == "layer" else "keeps changing"
    assert [(reason in line, "\n" in line) for line in warnings] == ([] if is_input else [(True, False)])


def test_a_closures_value_takes_effect(fast):
    rate = 1.0
    function, warnings = fast(lambda x: x * rate)
    for rate in range(2, 20):
        assert function(X)["y"] == pytest.approx(X["x"] * rate)
    assert not warnings


def test_a_number_rounds_the_same_as_a_constant_and_as_an_input(fast):
    """A resumed run starts with a constant where the unbroken one has an input."""
    owner = Owner()

    def compute(x):
        return (owner.number * x + x / owner.number - owner.number / x) * (owner.number - x.sum()) + owner.number

    running, _ = fast(compute)
    for owner.number in np.geomspace(0.001, 7, 12).tolist():
        assert np.array_equal(running(X)["y"], fast(compute)[0](X)["y"])


def test_a_branch_that_goes_back_and_forth_is_traced_once_each_way(fast):
    owner = Owner()
    function, warnings = fast(lambda x: x * owner.number if owner.number % 2 else -x)
    for owner.number in range(40):
        assert function(X)["y"] == pytest.approx(X["x"] * (owner.number if owner.number % 2 else -1))
    assert (warnings, sum(map(len, function._programs.values()))) == ([], 2)


OBSTACLES = {
    "reads a tensor's value": lambda o, x: x if x.sum() > 0 else -x,
    "with tolist": lambda o, x: x * x.tolist()[0],
    "in NumPy": lambda o, x: torch.from_numpy(x.numpy() * 2),
    "uses nonzero": lambda o, x: x.nonzero().float(),
    "uses index,": lambda o, x: x[x > 0],
    "sets Owner.kept": lambda o, x: setattr(o, "kept", torch.distributions.Normal(x, 1)) or o.kept.mean,
    "the length of Owner.table": lambda o, x: o.table["rates"].append(1.0) or x * len(o.table["rates"]),
    "numpy.random.rand": lambda o, x: x * np.random.rand(),
    "random.random": lambda o, x: x * random.random(),
    "Owner.generator": lambda o, x: x * o.generator.random(),
    "prints": lambda o, x: print("here") or x,
    ".data": lambda o, x: setattr(o.tensor, "data", o.tensor + x.sum()) or x * o.tensor,
}


@pytest.mark.parametrize("words", OBSTACLES)
def test_what_no_replay_could_do_falls_back_with_one_line_and_happens_once_a_call(words, fast, capsys):
    results, warnings = [], []
    for is_fast in (True, False):
        owner = Owner()
        owner.generator = np.random.default_rng(0)
        np.random.seed(0), random.seed(0)

        def compute(x, owner=owner):
            return OBSTACLES[words](owner, x)

        function, warnings = fast(compute) if is_fast else (lambda i: {"y": compute(torch.tensor(i["x"]))}, warnings)
        results.append([[function({"x": sign * X["x"]})["y"].tolist() for sign in (1, -1, 1)], capsys.readouterr().out])
    assert results[0] == results[1]
    assert [words in line and "plain PyTorch" in line for line in warnings] == [True]


def test_an_error_in_the_function_is_its_own_and_leaves_no_mark(fast):
    owner = Owner()

    def compute(x):
        owner.tensor.add_(1)
        if owner.number > 5:
            raise KeyError("mine")
        return x

    function, warnings = fast(compute)
    for owner.number in range(6):
        function(X)
    assert owner.tensor == 2 + 6
    owner.number = 6
    with pytest.raises(KeyError, match="mine"):
        function(X)
    assert not warnings


def test_tracing_leaves_every_generator_alone_and_draws_are_eagers():
    def noisy(inputs):
        return {"y": inputs["x"] + torch.randn(3) + nn.functional.dropout(inputs["x"])}

    drawn, states = [], []
    for function in (function_on(name, noisy) for name in ("tape", "eager")):
        torch.manual_seed(0)
        drawn.append([function(X)["y"].copy() for _ in range(3)])
        states.append(torch.get_rng_state())
    np.testing.assert_allclose(*drawn, rtol=1e-6)
    assert not np.allclose(drawn[0][0], drawn[0][1])
    assert torch.equal(*states)


def test_a_literal_that_is_added_to_starts_afresh_at_each_call():
    function = function_on("tape", lambda inputs: {"y": torch.tensor([1.0, 2, 3]).add_(inputs["x"])})
    assert all(np.allclose(function(X)["y"], X["x"] + [1, 2, 3]) for _ in range(3))


def test_an_operation_that_the_tape_lacks_is_named_and_left_to_pytorch():
    warnings = []
    function = function_on("tape", lambda inputs: {"y": (inputs["x"] * 2).digamma() + 1}, warnings)
    for sign in (1, -1, 1):
        np.testing.assert_allclose(function({"x": sign * X["x"]})["y"], torch.tensor(sign * 2 * X["x"]).digamma() + 1)
    assert ["uses digamma, which the tape lacks" in line for line in warnings] == [True]


def test_a_wrong_kernel_is_found_and_named_before_it_is_used(monkeypatch):
    wrong = registry._RULES["tanh"]._replace(lower=lambda table, out, x: table.write(out, Map.SIGMOID, x))
    monkeypatch.setitem(registry._RULES, "tanh", wrong)
    warnings = []
    function = function_on("tape", lambda inputs: {"y": inputs["x"].tanh()}, warnings)
    assert function(X)["y"] == pytest.approx(np.tanh(X["x"]))
    assert ["another result from the tape's tanh" in line for line in warnings] == [True]


def test_a_graph_that_cannot_be_captured_or_is_wrong_falls_back(monkeypatch):
    def refusing(calls, warm_up):
        raise RuntimeError("not permitted when stream is capturing")

    for capture, words in [(refusing, "not permitted"), (lambda *_: [int], "another result")]:
        monkeypatch.setattr(cuda_graphs, "is_for_a_graph", lambda _: True)
        monkeypatch.setattr(cuda_graphs, "capture", capture)
        warnings = []
        backend = Backend(torch.device("cpu"), compiled=True, warn=warnings.append)
        backend.wanted = "cuda-graphs"
        assert backend.function(lambda inputs: {"y": inputs["x"] + 1}, "It")(X)["y"] == pytest.approx(X["x"] + 1)
        assert ([words in line for line in warnings], backend.name) == ([True], "eager")


def test_a_large_function_runs_eagerly_without_a_warning(monkeypatch):
    monkeypatch.setattr("reverie.compiler.function.LARGEST_TRACE", 20)
    function = function_on("tape", lambda inputs: {"y": inputs["x"] * 2 + 1})
    assert function(X)["y"] == pytest.approx(X["x"] * 2 + 1)
    assert function.backend == "eager"


def test_a_run_of_calls_equals_single_ones(fast):
    total = torch.zeros(3)
    function, _ = fast(lambda x: total.add_(x) * 2)
    rows = np.float32([[1, 2, 3], [10, 20, 30]])
    assert function.repeat({"x": rows})[0]["y"].tolist() == [[2, 4, 6], [22, 44, 66]]
    assert function({"x": rows[0]})["y"].tolist() == [24, 48, 72]


def test_another_threads_work_is_no_part_of_a_trace():
    owner, ones, has_begun, is_done = Owner(), torch.ones(2), threading.Lock(), threading.Lock()

    def elsewhere():
        with has_begun:
            owner.number += 1
            ones.add_(1)
        is_done.release()

    def compute(inputs):
        if owner.on_class and ones[0].numel():
            has_begun.release()
            is_done.acquire()
        return {"y": inputs["x"] * 2}

    has_begun.acquire(), is_done.acquire()
    threading.Thread(target=elsewhere).start()
    assert function_on("tape", compute)(X)["y"] == pytest.approx(X["x"] * 2)
    assert (owner.number, ones[0]) == (3, 2)

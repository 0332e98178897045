"""Each operation on the tape against PyTorch, forwards and backwards. A warning of a fall-back fails a test."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tape_helpers import assert_agrees, function_on
from torch import distributions as dist
from torch import nn
from torch.nn import functional as fn

from reverie.agents.components.descent import Descent
from reverie.compiler.tape.rules.products import LARGE_BLOCKS, SMALL_BLOCKS
from reverie.core.errors import RunError
from reverie.core.generators import seeded_globals
from reverie.maths.categorical import project
from reverie.nn.chosen import chosen_linear
from reverie.nn.noisy import NoisyLinear
from reverie.nn.optimisers import AdamW

UNARY = {
    **{
        name: getattr(torch, name)
        for name in ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "erf", "sqrt", "rsqrt", "abs"]
    },
    **{
        name: getattr(torch, name)
        for name in ["neg", "reciprocal", "square", "sign", "floor", "ceil", "round", "trunc", "relu", "atan"]
    },
    **{name: getattr(torch, name) for name in ["sinh", "cosh", "atanh", "asin", "acos", "log2", "log10", "nan_to_num"]},
    **{
        name: getattr(fn, name)
        for name in ["elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "softsign", "leaky_relu"]
    },
    **{name: getattr(fn, name) for name in ["hardtanh", "relu6", "hardswish", "hardsigmoid", "logsigmoid"]},
    "gelu tanh": lambda x: fn.gelu(x, approximate="tanh"),
    "powers": lambda x: x**3 + x.abs() ** 0.5 + x**-2 + x.abs() ** 1.7 + 2**x,
    "clamp": lambda x: x.clamp(-0.5, 0.7) + x.clamp(min=0.1) + x.clamp(max=0.2),
    "float64": lambda x: (x.double().tanh().exp() / 3).float(),
}
BINARY = {
    **{name: getattr(torch, name) for name in ["add", "sub", "mul", "div", "maximum", "minimum", "atan2", "logaddexp"]},
    "where": lambda x, y: torch.where(x > y, x * 2, y),
    "lerp": lambda x, y: torch.lerp(x, y, 0.3) + torch.lerp(x, y, 0.9),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5).add(y, alpha=2),
    "flags": lambda x, y: x * ((x > 0) & ~(y >= 0.5) | (x != x) ^ (y == 0)),
    "masked": lambda x, y: (x + y).masked_fill(y < 0, 2.0),
    "xlogy": lambda x, y: torch.xlogy(x.relu(), y.abs()),
}
ALONG = {
    **{name: getattr(torch, name) for name in ["sum", "mean", "amax", "amin", "logsumexp"]},
    "var": lambda x, dim, keep: x.var(dim, keepdim=keep, correction=0),
    "max": lambda x, dim, keep: x.max(dim, keep).values,
    "argmin": lambda x, dim, keep: x.argmin(dim, keep).float(),
    "norm": lambda x, dim, keep: torch.linalg.vector_norm(x, dim=dim, keepdim=keep),
    "any": lambda x, dim, keep: (x > 0).any(dim, keep).float() + (x > 0).sum(dim, keep),
    **{name: lambda x, dim, _, name=name: getattr(x, name)(dim) for name in ("softmax", "log_softmax", "cumsum")},
    "flip": lambda x, dim, _: x.flip(dim).roll(1, dim),
    "cat": lambda x, dim, _: torch.cat([x, x.narrow(dim, 0, 1) * 2], dim),
    "transpose": lambda x, dim, _: x.transpose(0, dim),
    "every other": lambda x, dim, _: x.movedim(dim, 0)[::2],
}
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 1e-30, 1e-6, 30, -30, 100, -100, 88.5])


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_gradients(compute, module=None):
    """The result, and the gradients of a weighted sum of it."""

    def function(inputs):
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if x.is_floating_point()}
        result = compute(*(inputs | leaves).values())
        leaves |= dict(module.named_parameters()) if module else {}
        if not result.requires_grad:
            return {"result": result}
        total = (result * torch.linspace(0.5, 1.5, result.numel()).view(result.shape)).sum()
        gradients = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
        return {"result": result} | {name: g for name, g in zip(leaves, gradients, strict=True) if g is not None}

    return function


@pytest.mark.slow
@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_tensor(name):
    assert_agrees(with_gradients(UNARY[name]), {"x": normal(0, 3, 21)}, {"x": 3 * normal(1, 3, 21)})
    tape = function_on("tape", lambda inputs: {"y": UNARY[name](inputs["x"])})
    tape({"x": normal(0, len(SPECIAL))})
    expected = UNARY[name](torch.from_numpy(SPECIAL)).numpy()
    kept = ~np.isinf(SPECIAL) if name == "gelu" else slice(None)  # PyTorch's own kernels differ there
    np.testing.assert_allclose(tape({"x": SPECIAL})["y"][kept], expected[kept], rtol=3e-6, atol=2e-7)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "erf"])
def test_a_polynomial_is_within_a_few_roundings_over_its_whole_range(name):
    sizes = np.geomspace(1e-30, 85 if "exp" in name or name == "sigmoid" else 1e6, 4000)
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    found = function_on("tape", lambda inputs: {"y": getattr(torch, name)(inputs["x"])})({"x": x})["y"]
    np.testing.assert_allclose(found, getattr(torch, name)(torch.from_numpy(x).double()), rtol=8e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_tensors_broadcasts(name):
    for first, second in [((5, 19), (5, 19)), ((4, 1, 3), (18, 1)), ((), (2,))]:
        calls = [{"x": normal(seed, *first), "y": normal(seed + 9, *second)} for seed in (0, 1)]
        assert_agrees(with_gradients(BINARY[name]), *calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALONG)
def test_an_operation_along_an_axis(name):
    for dim, keep in [(0, True), (1, False), (-1, False)]:
        compute = with_gradients(lambda x, dim=dim, keep=keep: ALONG[name](x, dim, keep))
        assert_agrees(compute, {"x": normal(0, 5, 3, 18)}, {"x": normal(1, 5, 3, 18)})


@pytest.mark.slow
@settings(max_examples=120)
@given(st.data())
def test_random_graphs_agree_with_pytorch_nan_included(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 7, 17, 33]), min_size=1, max_size=3))
    smooth = st.sampled_from(["tanh", "sigmoid", "silu", "softplus", "elu", "neg", "erf", "atan", "softsign"])
    steps = st.one_of(
        st.tuples(st.just(UNARY), smooth),
        st.tuples(st.just(BINARY), st.sampled_from(["add", "sub", "mul", "lerp", "addcmul"])),
        st.tuples(st.just(ALONG), st.sampled_from(sorted(ALONG.keys() - {"argmin", "any", "max", "amax", "amin"}))),
    )
    program = data.draw(st.lists(st.tuples(steps, st.integers(0, 99)), min_size=2, max_size=7))

    def compute(x):
        values = [x]
        for (table, name), pick in program:
            last = values[-1]
            if table is BINARY:
                fitting = [each for each in values if each.shape == last.shape]
                values.append(table[name](last, fitting[pick % len(fitting)].mean(pick % last.ndim, keepdim=True)))
            else:
                values.append(table[name](last, *((pick % last.ndim, True) if table is ALONG else ())))
        return values[-1]

    spoiled = normal(2, *shape)
    spoiled.flat[data.draw(st.integers(0, spoiled.size - 1))] = np.nan
    tape = assert_agrees(with_gradients(compute), {"x": normal(0, *shape)}, {"x": normal(1, *shape)}, tolerance=2e-3)
    expected = compute(torch.from_numpy(spoiled)).numpy()
    np.testing.assert_array_equal(np.isnan(tape({"x": spoiled})["result"]), np.isnan(expected))


def test_extremes_and_their_places_pass_nan_on():
    def function(inputs):
        x = inputs["x"]
        return {"max": x.amax(1), "min": x.amin(0), "all": x.max(), "at": x.argmax(1), "relu": x.clamp(0, 1).relu()}

    spoiled = normal(1, 20, 20)
    spoiled[[0, 3, 3], [19, 0, 7]] = np.nan
    assert_agrees(function, {"x": normal(0, 20, 20)}, {"x": spoiled}, {"x": np.zeros((20, 20), np.float32)})


def placed(x, i):
    out = x.clone()
    out[i[:2, 0] * 0 + torch.arange(2), 1:] = x[:2, :-1]
    out[2] = 1.5
    return out


INDEXING = {
    "gather": lambda x, i: x.gather(1, i),
    "gather rows": lambda x, i: x.gather(0, i[:, :1].expand(-1, 20)),
    "index": lambda x, i: x[torch.arange(6), i[:, 0]] + x[i - 5].sum((1, 2)),
    "index apart": lambda x, i: x.view(6, 4, 5)[i, :, i],
    "index select": lambda x, i: x.index_select(1, i[:, 0]),
    "embedding": lambda x, i: fn.embedding(i, x),
    "scatter add": lambda x, i: x.scatter_add(1, i, x[:, :3] * 2),
    "scatter": lambda x, i: x.scatter(1, i[:, :1], 3.0),
    "index add": lambda x, i: x.index_add(0, i[:, 0], x),
    "assign": placed,
    "one hot": lambda x, i: fn.one_hot(i[:, 0], 20) * x,
    "cross entropy": lambda x, i: fn.cross_entropy(x, i[:, 0]),
    "whole numbers": lambda x, i: x[:, :3] * ((i * 7 - 9) // 2 % 3),
    "pad and repeat": lambda x, i: fn.pad(x, (1, 2)).repeat(2, 1),
    "search": lambda x, i: torch.searchsorted(x.detach().abs().cumsum(1), i.float(), right=True).float(),
    "losses": lambda x, i: sum(
        loss(x[:, :3], i / 5)
        for loss in (fn.mse_loss, fn.l1_loss, fn.huber_loss, fn.smooth_l1_loss, fn.binary_cross_entropy_with_logits)
    ),
    "categorical": lambda x, i: dist.Categorical(logits=x).log_prob(i[:, 0]) + dist.Categorical(logits=x).entropy(),
    "normal": lambda x, i: dist.Independent(dist.Normal(x[:, :3], x[:, 3:6].exp()), 1).log_prob(i.float()),
    "rsample": lambda x, i: dist.TransformedDistribution(dist.Normal(x, 0.5), dist.TanhTransform()).rsample(),
    "bernoulli": lambda x, i: dist.Bernoulli(logits=x[:, :3]).log_prob((i > 2).float()),
    "kl": lambda x, i: (
        dist.kl_divergence(dist.Categorical(logits=x), dist.Categorical(logits=x.flip(1)))
        + dist.kl_divergence(dist.Normal(x, 1.0), dist.Normal(0.0, x.exp())).sum(1)
    ),
    "cosine": lambda x, i: fn.cosine_similarity(x, x.roll(1, 0)) + fn.normalize(x).sum(1) + x.std(),
    "chosen": lambda x, i: chosen_linear(x[:, :6].view(6, 3, 2), x[:, :4], x.view(3, 5, 2, 4), i),
    "projection": lambda x, i: project(x.detach().softmax(1), i[:, 0] - 2.5, i[:, 1] / 4, torch.linspace(-3, 3, 20)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INDEXING)
def test_indexing_losses_and_distributions(name):
    calls = [{"x": normal(seed, 6, 20), "i": np.random.default_rng(seed).integers(5, size=(6, 3))} for seed in (0, 1)]
    assert_agrees(with_gradients(INDEXING[name]), *calls)


def test_a_chosen_linear_layer_equals_picking_from_the_whole_one():
    start, inputs, weights = (torch.tensor(normal(0, *s)).requires_grad_() for s in [(9, 3, 2), (9, 4), (3, 5, 2, 4)])
    choices = torch.from_numpy(np.random.default_rng(0).integers(5, size=(9, 3)))
    whole = start + torch.einsum("nhow,nw->nho", weights[torch.arange(3), choices], inputs)
    both = [
        (result, *torch.autograd.grad(result.square().sum(), [start, inputs, weights]))
        for result in (whole, chosen_linear(start, inputs, weights, choices))
    ]
    torch.testing.assert_close(*both)


LAYERS = {
    "linear": (lambda: nn.Linear(9, 33), (5, 9), None),
    "linear, one row": (lambda: nn.Linear(37, 3), (1, 37), None),
    "linear, one output": (lambda: nn.Linear(9, 1, bias=False), (2, 5, 9), None),
    "noisy, few rows": (lambda: NoisyLinear(9, 4, 0.5), (2, 9), lambda layer, x: layer(x, x.flatten()[:13])),
    "noisy": (lambda: NoisyLinear(9, 4, 0.5), (20, 9), lambda layer, x: layer(x, x.detach().flatten()[:13])),
    "layer norm": (lambda: nn.LayerNorm((3, 7)), (11, 3, 7), None),
    "bare layer norm": (lambda: nn.LayerNorm(40, elementwise_affine=False), (3, 40), None),
    "rms norm": (lambda: nn.RMSNorm(7), (4, 7), None),
    "batch norm": (lambda: nn.BatchNorm1d(7), (9, 7), None),
    "group norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 5), None),
    "dropout": (lambda: nn.Dropout(0.4), (9, 7), None),
    "convolution": (lambda: nn.Conv2d(3, 5, 3, 2, 1), (2, 3, 8, 9), None),
    "channels last": (
        lambda: nn.Conv2d(4, 5, (2, 3), dilation=2).to(memory_format=torch.channels_last),
        (2, 4, 7, 9),
        None,
    ),
    "convolution in 1d": (lambda: nn.Conv1d(3, 2, 4, 3), (2, 3, 20), None),
    "pooled": (
        lambda: nn.Sequential(nn.ConvTranspose2d(2, 2, 3), nn.MaxPool2d(2), nn.AvgPool2d(2)),
        (1, 2, 6, 6),
        None,
    ),
    "gru cell": (lambda: nn.GRUCell(5, 5), (3, 5), lambda cell, x: cell(x, cell(x))),
    "lstm cell": (lambda: nn.LSTMCell(5, 6), (3, 5), lambda cell, x: cell(x, cell(x))[0]),
    "gru": (lambda: nn.GRU(5, 6), (4, 3, 5), lambda layer, x: layer(x)[0]),
    "lstm": (lambda: nn.LSTM(5, 6), (4, 3, 5), lambda layer, x: layer(x)[0]),
    "attention": (nn.Identity, (2, 2, 5, 8), lambda _, x: fn.scaled_dot_product_attention(x, x, x, is_causal=True)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), (3, 5, 8), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    make, shape, call = LAYERS[name]
    with seeded_globals(0):
        layer = make()
    function = with_gradients(lambda x: call(layer, x) if call else layer(x), layer)
    assert_agrees(
        function, {"x": normal(0, *shape)}, {"x": normal(1, *shape)}, tolerance=2e-3 if "tran" in name else 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [LARGE_BLOCKS, SMALL_BLOCKS, SMALL_BLOCKS._replace(largest=900)])
@settings(max_examples=50)
@given(st.tuples(*[st.sampled_from([1, 2, 5, 8, 13, 16, 17, 35, 50, 70])] * 3), st.tuples(*[st.booleans()] * 5))
def test_a_product_of_any_shape_and_layout(blocks, sizes, choices):
    (rows, depth, columns), (flips_left, flips_right, is_batched, adds, is_gated) = sizes, choices

    def compute(left, right):
        return product(left.relu(), right).relu() if is_gated else product(left, right)

    def product(left, right):
        left, right = (x.mT.contiguous().mT if flips else x for x, flips in ((left, flips_left), (right, flips_right)))
        if adds:
            return (
                torch.baddbmm(left[..., :1], left, right) if is_batched else torch.addmm(right[0, 0], left[0], right[1])
            )
        return left @ right if is_batched else left[1] @ right[0]

    calls = [{"left": normal(n, 2, rows, depth), "right": normal(n + 2, 2, depth, columns)} for n in (0, 1)]
    with mock.patch("reverie.compiler.tape.rules.products.BLOCKS", blocks):
        assert_agrees(with_gradients(compute), *calls, tolerance=1e-4)


@pytest.mark.parametrize("blocks", [LARGE_BLOCKS, SMALL_BLOCKS])
def test_a_weights_gradient_over_a_large_batch_and_a_weight_that_is_used_again_and_again(blocks):
    def compute(rows, weight):
        few = rows[:6]
        for _ in range(4):
            few = (few @ weight.T / 4).tanh()
        return torch.cat([few, rows @ weight.T])

    calls = [{"rows": normal(n, 1100, 17), "weight": normal(n + 2, 17, 17)} for n in (0, 1)]
    with mock.patch("reverie.compiler.tape.rules.products.BLOCKS", blocks):
        assert_agrees(with_gradients(compute), *calls, tolerance=1e-4)


@pytest.mark.parametrize("backend", ["tape", "eager"])
def test_the_stock_optimiser_follows_pytorchs_with_clipping_and_decay(backend):
    networks = []
    for _ in range(2):
        with seeded_globals(0):
            layers = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), nn.Flatten(), nn.Linear(12, 1)
        networks.append(nn.Sequential(*layers))
    ours, theirs = networks
    descend = Descent(AdamW(ours.parameters(), 0.02, eps=1e-5, weight_decay=0.1))
    step = function_on(backend, lambda inputs: {"norm": descend(ours(inputs["x"]).square().sum(), inputs["part"], 0.5)})
    reference = torch.optim.AdamW(theirs.parameters(), 0.01, eps=1e-5, weight_decay=0.1)
    batches = normal(0, 6, 4, 2, 3, 3)
    stretches = step.repeat({"x": batches, "part": np.full(6, 0.5, np.float32)})
    for x, norm in zip(batches, np.concatenate([each["norm"] for each in stretches]), strict=True):
        reference.zero_grad()
        theirs(torch.from_numpy(x)).square().sum().backward()
        assert norm == pytest.approx(float(nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)), rel=1e-5)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("compute", "words"),
    [
        (lambda x: torch.arange(3)[x.long()], "index was given an index out of range"),
        (lambda x: 7 // (x.long() + 9), "divisor of 0"),
        (lambda x: dist.Normal(0.0, x, validate_args=True).entropy(), "outside its range"),
    ],
)
def test_what_pytorch_would_refuse_stops_the_tape_too(compute, words):
    tape = function_on("tape", lambda inputs: {"y": compute(inputs["x"])})
    for _ in range(3):
        tape({"x": np.float32([1, 2])})
    with pytest.raises(RunError, match=words):
        tape({"x": np.float32([1, -9])})


def test_whole_numbers_past_a_floats_precision_stay_exact():
    big = np.array([2**53, 1, 1, 2**53 + 1], np.int64)
    function = lambda inputs: {"sum": inputs["x"].cumsum(0), "best": inputs["x"].argmax()}  # noqa: E731
    tape = assert_agrees(function, {"x": big // 2**50})
    assert {name: each.tolist() for name, each in tape({"x": big}).items()} == {"sum": big.cumsum().tolist(), "best": 3}


def test_the_sine_of_a_huge_number_is_right():
    huge = np.float32([1, 3e8, -7e9, 1e15, 3e38, np.inf])
    assert_agrees(lambda inputs: {"sin": inputs["x"].sin(), "cos": inputs["x"].cos()}, {"x": normal(0, 6)}, {"x": huge})


ON_ONE_TENSOR = [
    *("relu", "relu6", "elu", "selu", "celu", "gelu", "silu", "mish", "leaky_relu", "hardswish", "hardsigmoid"),
    *("hardtanh", "softplus", "softsign", "logsigmoid", "tanhshrink"),
]


@pytest.mark.parametrize("name", [*ON_ONE_TENSOR, "smooth_l1_loss", "huber_loss", "l1_loss", "mse_loss"])
def test_a_nan_that_pytorch_passes_on_to_a_gradient_is_not_lost(name):
    others = {} if name in ON_ONE_TENSOR else {"target": torch.zeros(64), "reduction": "none"}

    def function(inputs):
        x = inputs["x"].clone().requires_grad_()
        y = getattr(fn, name)(x, **others)
        return {"y": y, "slope": torch.autograd.grad(y.sum(), x)[0]}

    with_nan = np.tile(np.float32([np.nan, -4, -3, -1, 0, 0.5, 1, 3]), 8)  # long enough for PyTorch's vectors
    assert_agrees(function, {"x": 3 * normal(0, 64)}, {"x": with_nan})


FUSED = {
    "a product that is also a result": lambda x, w: torch.cat([(y := x @ w).relu(), y]),
    "a sum of two products": lambda x, w: (x @ w + x.tanh() @ w.T).relu(),
    "a sum with itself": lambda x, w: (y := x @ w) + y,
    "a sum with what is made later": lambda x, w: x @ w + x.exp(),
    "a sum with what changes in between": lambda x, w: (y := x.clone(), z := x @ w, y.mul_(2), z + y)[-1],
    "a sum that broadcasts": lambda x, w: x @ w + w[0],
    "a part of a product": lambda x, w: (x @ w)[:3].relu(),
    "short runs of several lengths": lambda x, w: ((x[0, :4].exp() * x[0, 0] + w[0, :4]).sum() * x[1, :9]).tanh() - 1,
    "a short run that changes its input": lambda x, w: (y := x[0, :5] * 2).add_(y[0].clone()).mul_(y.flip(0)) + y,
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("rows", [4, 20])
def test_instructions_that_may_be_fused(name, rows):
    calls = [{"x": normal(n, rows, 16), "w": normal(n + 2, 16, 16)} for n in (0, 1)]
    assert_agrees(with_gradients(FUSED[name]), *calls, tolerance=1e-4)

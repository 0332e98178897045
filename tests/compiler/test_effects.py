"""What a compiled function does besides arithmetic, and what is done to it from outside, is as in plain PyTorch."""

import collections
import dataclasses
import threading
import types
import typing

import pytest
import torch
from torch import nn

import reverie

ONE = torch.ones(())
SCRIPTS = []


def script(backend):
    """The script takes a decorator, and gives the decorated function and what it found."""

    def add(function):
        SCRIPTS.append(pytest.param(function, backend, id=function.__name__))

    return add


@script("tape")
def a_number_is_rebound_to_an_equal_one_before_it_changes(decorate):
    weight, results = 0.5, []
    scale = decorate(lambda x: x * weight)
    for call in range(40):
        weight = (1 + call // 24) * 0.5  # a new float, which may lie where the one before last did
        if call % 2 == 0:
            results.append(scale(ONE))
    return scale, results


@script("tape")
def the_class_of_an_argument_changes(decorate):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        gamma: typing.ClassVar[float] = 1.0

    discount = decorate(lambda batch: batch.x * batch.gamma)
    before = [discount(Batch(ONE)) for _ in range(3)]
    Batch.gamma = 2.0
    return discount, [*before, discount(Batch(ONE))]


@script("tape")
def a_dict_is_reordered(decorate):
    weights = collections.OrderedDict(a=1.0, b=2.0)
    scale = decorate(lambda x: x * next(iter(weights.values())))
    before = [scale(ONE) for _ in range(3)]
    weights.move_to_end("a")
    return scale, [*before, scale(ONE)]


@script("tape")
def a_tensor_shrinks_where_it_lies(decorate):
    weights = torch.ones(4)
    total = decorate(lambda x: weights.sum() * x)
    before = [total(ONE) for _ in range(3)]
    weights.data = weights.data[:2]
    return total, [*before, total(ONE)]


@script("tape")
def a_scheduler_reads_what_the_function_sets_after_its_step(decorate):
    weight, counter = nn.Parameter(torch.ones(())), types.SimpleNamespace(calls=0)
    optimiser = torch.optim.SGD([weight], 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda _: 1 / (1 + counter.calls))

    @decorate
    def update(x):
        optimiser.zero_grad()
        (weight * x).backward()
        optimiser.step()
        scheduler.step()
        counter.calls += 1
        return optimiser.param_groups[0]["lr"]

    return update, ([update(ONE) for _ in range(6)], weight)


@script("tape")
def an_argument_comes_to_be_a_tensor_that_the_function_changes(decorate):
    counts = torch.ones(2)

    @decorate
    def count(x):
        counts.add_(1)
        return x.sum()

    return count, [*(count(torch.ones(2)) for _ in range(3)), count(counts)]


@script("tape")
def a_view_that_is_kept_stays_a_view(decorate):
    totals, kept = torch.zeros(3), types.SimpleNamespace(first=None)

    @decorate
    def add(x):
        totals.add_(x)
        kept.first = totals[0]

    for _ in range(3):
        add(ONE)
    totals.zero_()
    return add, kept.first


@script("tape")
def another_thread_sets_an_attribute_during_the_first_call(decorate):
    shared, started, finished = types.SimpleNamespace(weight=1.0), threading.Lock(), threading.Lock()
    started.acquire()
    finished.acquire()

    def change():
        with started:
            shared.weight = 5.0
        finished.release()

    @decorate
    def scale(x):
        return x * shared.weight

    thread = threading.Thread(target=change)
    thread.start()
    threading.Timer(0.002, started.release).start()
    scale(ONE)
    thread.join()
    return scale, (shared.weight, scale(ONE))


@script("tape")
def a_penalty_differentiates_by_its_argument(decorate):
    critic = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    optimiser = torch.optim.SGD(critic.parameters(), 0.1)

    @decorate
    def update(x):
        (slope,) = torch.autograd.grad(critic(x.requires_grad_()).sum(), x, create_graph=True)
        optimiser.zero_grad()
        slope.square().sum().backward()
        optimiser.step()

    for _ in range(4):
        update(torch.randn(3, 2))
    return update, critic.state_dict()


@script("tape")
def a_frozen_layer_thaws(decorate):
    model = nn.Sequential(nn.Linear(2, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 1))
    optimiser = torch.optim.Adam(model.parameters(), 0.1)

    @decorate
    def update(x):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()

    for call in range(8):
        model[0].requires_grad_(call >= 4)
        update(torch.randn(3, 2))
    return update, model.state_dict()


@script("tape")
def one_call_raises_and_the_next_ones_go_on(decorate):
    model, refused = nn.Linear(2, 3), []
    optimiser = torch.optim.Adam(model.parameters(), 0.1)

    @decorate
    def update(x):
        optimiser.zero_grad()
        torch.distributions.Categorical(logits=model(x), validate_args=True).entropy().mean().backward()
        optimiser.step()

    for call in range(6):
        try:
            update(torch.randn(3, 2) * (torch.nan if call == 3 else 1))
        except ValueError:
            refused.append(call)
    return update, (refused, model.state_dict())


@script("eager")
def an_argument_is_reshaped_in_place(decorate):
    double = decorate(lambda x: x.unsqueeze_(0) * 2)
    arguments = [torch.ones(3) for _ in range(3)]
    return double, ([double(each) for each in arguments], arguments)


@script("eager")
def a_result_with_its_graph_is_written_into_an_argument(decorate):
    model, rows = nn.Linear(2, 1), torch.zeros(3, 4, 1)

    @decorate
    def act(x, row):
        row.copy_(model(x))

    for step in range(3):
        act(torch.randn(4, 2), rows[step])
    rows.sum().backward()
    return act, model.weight.grad


@pytest.mark.parametrize(("run", "backend"), SCRIPTS)
def test_a_script_finds_the_same_with_the_decorator(run, backend):
    found = []
    for decorate in (lambda function: function, reverie.compile):
        torch.manual_seed(0)
        function, results = run(decorate)
        found.append(results)
    assert function.backend == backend
    function.verify()
    torch.testing.assert_close(found[1], found[0])

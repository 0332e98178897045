"""`reverie.compile` does what the plain function would."""

import collections
import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import reverie


def network():
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))


def both(build, calls=12, backend="tape", tolerance=2e-5):
    """`build(decorate)` gives a function of the call's number, the decorated one, and a function of all the state."""
    outcomes = []
    for decorate in (lambda function: function, reverie.compile):
        torch.manual_seed(0)
        step, function, state = build(decorate)
        results = [step(number) for number in range(calls)]
        outcomes.append((results, state(), torch.get_rng_state()))
    assert function.backend == backend
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=tolerance, atol=tolerance)
    return function


def numbers_in(state):
    if isinstance(state, dict):
        return {key: numbers_in(value) for key, value in state.items() if not isinstance(value, str | type(None))}
    return [numbers_in(value) for value in state] if isinstance(state, list | tuple) else state


def training(make_optimiser, make_scheduler=None, where="outside", matrices=False):
    def build(decorate):
        model = network()
        parameters = [each for each in model.parameters() if each.ndim == 2 or not matrices]
        optimiser = make_optimiser(parameters)
        scheduler = make_scheduler and make_scheduler(optimiser)
        is_told = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)

        @decorate
        def update(x):
            loss = (model(x) - x[:, :2]).square().mean()
            model.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 0.5)
            optimiser.step()
            if where != "outside":
                scheduler.step(*[loss.detach()] * is_told)
            return loss.detach(), scheduler.get_last_lr()[0] if where == "read" else 0

        def step(_):
            results = update(torch.randn(8, 3))
            if scheduler and where == "outside":
                scheduler.step(*[results[0]] * is_told)
            return results

        def state():
            grads = [each.grad for each in model.parameters()]
            return model.state_dict(), grads, numbers_in(optimiser.state_dict())

        return step, update, state

    return build


OPTIMISERS = {
    "Adadelta": lambda p: optim.Adadelta(p),
    "Adafactor": lambda p: optim.Adafactor(p),
    "Adagrad": lambda p: optim.Adagrad(p, lr_decay=0.1),
    "Adam": lambda p: optim.Adam(p, 0.01),
    "Adam, L2": lambda p: optim.Adam(p, 0.01, weight_decay=0.1),
    "Adam, amsgrad": lambda p: optim.Adam(p, 0.01, amsgrad=True),
    "Adam, foreach": lambda p: optim.Adam(p, 0.01, maximize=True, foreach=True),
    "Adam, fused": lambda p: optim.Adam(p, 0.01, fused=True),
    "Adam, tensor rate": lambda p: optim.Adam(p, torch.tensor(0.01)),
    "AdamW, groups": lambda p: optim.AdamW([{"params": p[:2], "lr": 0.03}, {"params": p[2:]}]),
    "Adamax": lambda p: optim.Adamax(p),
    "ASGD": lambda p: optim.ASGD(p, t0=4),
    "NAdam": lambda p: optim.NAdam(p),
    "NAdam, foreach": lambda p: optim.NAdam(p, foreach=True),
    "RAdam": lambda p: optim.RAdam(p),
    "RMSprop": lambda p: optim.RMSprop(p, momentum=0.5, centered=True),
    "RMSprop, foreach": lambda p: optim.RMSprop(p, foreach=True),
    "Rprop": lambda p: optim.Rprop(p),
    "SGD": lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.5, weight_decay=0.01),
    "SGD, foreach": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, foreach=True),
    "SGD, tensor rate": lambda p: optim.SGD(p, torch.tensor(0.1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMISERS)
def test_every_optimiser_gives_eagers_weights_gradients_and_state_on_a_schedule(name, capsys):
    both(training(OPTIMISERS[name], lambda o: lr_scheduler.ExponentialLR(o, 0.9)), calls=14)
    assert not capsys.readouterr().err


def test_muon_stays_on_the_tape(capsys):
    schedule = lambda o: lr_scheduler.ExponentialLR(o, 0.9)  # noqa: E731
    both(training(lambda p: optim.Muon(p, 0.01), schedule, matrices=True), tolerance=3e-3)  # it works in bfloat16
    assert not capsys.readouterr().err


SCHEDULERS = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=30),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 30),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [3, 7]),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(1, (step + 1) / 5)),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["outside", "inside"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_steps_inside_or_outside(name, where, capsys):
    both(training(lambda p: optim.Adam(p, 0.01), SCHEDULERS[name], where), calls=16)
    assert not capsys.readouterr().err


def test_a_function_may_read_the_rate_that_its_scheduler_has_just_set():
    both(training(lambda p: optim.SGD(p, 0.1), SCHEDULERS["cosine"], "read"), calls=16)


def test_td3_as_scripts_write_it():
    def build(decorate):
        actor, critic = network(), nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1))
        target = copy.deepcopy(critic)
        actor_optimiser, critic_optimiser = optim.Adam(actor.parameters()), optim.Adam(critic.parameters())

        @decorate
        def update(state, action, reward, with_actor):
            with torch.no_grad():
                noisy = actor(state) + (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)
                wanted = reward + 0.9 * target(torch.cat([state, noisy], 1))
            losses = {"critic": nn.functional.mse_loss(critic(torch.cat([state, action], 1)), wanted)}
            critic_optimiser.zero_grad()
            losses["critic"].backward()
            critic_optimiser.step()
            if with_actor:
                losses["actor"] = -critic(torch.cat([state, actor(state)], 1)).mean()
                actor_optimiser.zero_grad()
                losses["actor"].backward()
                actor_optimiser.step()
                for own, delayed in zip(critic.parameters(), target.parameters(), strict=True):
                    delayed.data.copy_(0.05 * own.data + 0.95 * delayed.data)
            return losses

        weights = [*actor.parameters(), *critic.parameters()]
        step = lambda n: update(torch.randn(8, 3), torch.randn(8, 2), torch.randn(8, 1), n % 2 == 1)  # noqa: E731
        return step, update, lambda: (weights, [each.grad for each in weights], target.state_dict())

    both(build)


@pytest.mark.parametrize("clearing", ["at the end", "outside", "every third", "in place", "backward outside"])
def test_gradients_add_up_and_are_cleared_as_in_pytorch(clearing):
    def build(decorate):
        model, unused = network(), nn.Linear(1, 1)
        weights = [*model.parameters(), *unused.parameters()]
        optimiser = optim.AdamW(weights, 0.01)

        @decorate
        def update(x):
            if clearing == "in place":
                optimiser.zero_grad(set_to_none=False)
            if clearing != "backward outside":
                model(x).square().mean().backward()
            optimiser.step()
            if clearing == "at the end":
                optimiser.zero_grad()

        def step(number):
            if clearing in ("outside", "backward outside") or (clearing == "every third" and number % 3 == 0):
                optimiser.zero_grad()
            if clearing == "backward outside":
                model(torch.randn(4, 3)).square().mean().backward()
            update(torch.randn(4, 3))
            return [each.grad is None or each.grad.clone() for each in weights]

        return step, update, lambda: weights

    both(build, calls=20)


@pytest.mark.parametrize("hold", [lambda grad: grad, lambda grad: grad[0], lambda grad: grad.numpy()])
def test_results_and_gradients_that_the_caller_keeps_are_left_alone(hold):
    def build(decorate):
        model = network()

        @decorate
        def update(x):
            model.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        return lambda n: (update(torch.randn(4, 3)), n % 4 == 0 and hold(model[0].weight.grad)), update, list

    both(build)


def test_a_result_of_an_update_refuses_a_second_backward_pass_and_a_forward_pass_keeps_its_graph(capsys):
    model = network()

    @reverie.compile
    def update(x):
        model(x).sum().backward()
        return model(x).sum()

    with pytest.raises(RuntimeError, match="keeps no graph"):
        update(torch.ones(3)).backward()
    forward = reverie.compile(lambda x: model(x))
    model.zero_grad()
    forward(torch.ones(3)).sum().backward()
    assert (model[2].bias.grad.tolist(), forward.backend) == ([1, 1], "eager")
    assert "torch.no_grad()" in capsys.readouterr().err


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Sample:
    rows: torch.Tensor
    weight: float


ARGUMENTS = {
    "numbers": (lambda x, rate, n=0: x * rate + n, lambda i, x: ((x, 0.5**i), {"n": i})),
    "a bound": (lambda x, limit: x.clamp(-limit, limit), lambda i, x: ((x, 1 / (1 + i)), {})),
    "maths": (lambda x, t: x * math.exp(-t) * max(t, 3), lambda i, x: ((x, i), {})),
    "switches": (lambda x, kind: -x if kind is None else x * len(kind), lambda i, x: ((x, [None, "ab"][i % 2]), {})),
    "trees": (lambda t: Pair(t["a"].left, [t["a"].right * 2]), lambda i, x: (({"a": Pair(x, x + i)},), {})),
    "a dataclass": (lambda sample: sample.rows * sample.weight, lambda i, x: ((Sample(x, i / 3),), {})),
    "shapes": (lambda x: x.sum(), lambda i, x: ((x[: 1 + i % 3],), {})),
    "dtypes": (lambda x: x * 3, lambda i, x: ((x.to([torch.float64, torch.int64][i % 2]),), {})),
    "as_tensor": (lambda a: torch.as_tensor(a, dtype=torch.float64) + 1, lambda i, x: ((x.numpy(),), {})),
    "from_numpy": (lambda a: (torch.from_numpy(a[None]) * 2).numpy(), lambda i, x: ((x.numpy()[::-1].copy(),), {})),
    "tensor": (lambda a, n: torch.tensor(a) * torch.tensor([n, 1, 2.0]), lambda i, x: ((x.numpy(), i), {})),
    "item": (lambda x: (x.sum().item() / 2, x * x.max().item()), lambda i, x: ((x,), {})),
    "a fraction": (lambda x, n: (x > 0) * 2 ** (2 - n // 3), lambda i, x: ((x, i), {})),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_and_results_of_every_kind(name, capsys):
    def build(decorate):
        plain, make = ARGUMENTS[name]
        function = decorate(plain)

        def step(number):
            arguments, keywords = make(number, 5 * torch.randn(3))
            return function(*arguments, **keywords)

        return step, function, list

    both(build, calls=14)
    assert not capsys.readouterr().err


def test_an_array_that_is_used_as_a_tensor_is_converted_and_numpys_own_arithmetic_runs_eagerly(capsys):
    model, rows = network(), np.float32([[1, 2, 3], [0, 1, 0]])
    act, spread = reverie.compile(torch.no_grad()(lambda x: model(x))), reverie.compile(lambda x: x.std())
    for each in rows:
        torch.testing.assert_close(act(each), model(torch.tensor(each)).detach())
        assert spread(each) == each.std()
    assert (act.backend, spread.backend) == ("tape", "eager")
    assert "torch.as_tensor" in capsys.readouterr().err


def test_an_argument_that_is_changed_in_place_is_changed_for_the_caller():
    def build(decorate):
        total, function = torch.zeros(3), decorate(lambda total, x: total.add_(x) * 2)
        return lambda n: function(total, total if n == 5 else torch.randn(3)), function, lambda: total

    both(build)


def test_counters_and_rebound_tensors_stay_on_the_tape(capsys):
    def build(decorate):
        class Tracker:
            def __init__(self):
                self.count, self.mean, self.alpha, self.bias = 0, torch.zeros(3), 1.0, nn.Parameter(torch.ones(3))

            @decorate
            @torch.no_grad()
            def update(self, x):
                self.count += 1
                self.mean = self.mean + (x * self.scale + self.bias - self.mean) * self.alpha / self.count
                self.alpha = x.sigmoid().mean().item()
                return self.mean

        def step(number):
            tracker.scale, tracker.bias.data = torch.tensor(float(number)), torch.randn(3)
            return tracker.update(torch.randn(3))

        tracker = Tracker()
        return step, tracker.update, lambda: (tracker.count, tracker.mean, tracker.alpha)

    both(build, calls=30)
    assert not capsys.readouterr().err


def test_a_loaded_state_dict_takes_effect():
    def build(decorate):
        model = network()
        optimiser, saved = optim.Adam(model.parameters(), 0.01), []

        @decorate
        def update(model, optimiser, x):
            optimiser.zero_grad()
            model(x).square().mean().backward()
            optimiser.step()

        def step(number):
            if number == 3:
                saved.extend(copy.deepcopy([model.state_dict(), optimiser.state_dict()]))
            if number == 8:
                model.load_state_dict(saved[0])
                optimiser.load_state_dict(saved[1])
            update(model, optimiser, torch.randn(4, 3))
            return 0

        return step, update, lambda: (model.state_dict(), numbers_in(optimiser.state_dict()))

    both(build)


def test_an_optimiser_that_branches_on_its_loss_runs_eagerly_with_one_line(capsys):
    def build(decorate):
        model = network()
        optimiser = optim.LBFGS(model.parameters(), max_iter=2)

        @decorate
        def update(x):
            def closure():
                optimiser.zero_grad()
                (loss := model(x).square().mean()).backward()
                return loss

            return optimiser.step(closure)

        return lambda _: update(torch.randn(4, 3)), update, model.state_dict

    both(build, calls=4, backend="eager", tolerance=0)
    (line,) = capsys.readouterr().err.splitlines()
    assert "update() reads a tensor's value" in line and "To stay fast" in line


def test_a_module_is_refused_and_a_copy_of_an_object_compiles_its_own_method():
    with pytest.raises(reverie.InputError, match="takes a function"):
        reverie.compile(network())

    class Scaled(nn.Linear):
        @reverie.compile
        @torch.no_grad()
        def act(self, x):
            return self(x)

    first = Scaled(3, 1)
    before = first.act(torch.ones(3))
    second = copy.deepcopy(first)
    second.bias.data += 1
    torch.testing.assert_close((first.act(torch.ones(3)), second.act(torch.ones(3))), (before, before + 1))

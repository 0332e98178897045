"""A trace is never stale: whichever way a function reads a value, a change takes effect at once, or stops it."""

import collections
import contextvars
import ctypes
import dataclasses
import functools
import importlib
import itertools
import json
import math
import operator
import os
import random
import sys
import threading
import time
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import reverie
from reverie.compiler import function as function_module
from reverie.compiler.tracing import places

# Each way takes a value, and gives a function that reads it and a function that changes it. Those in HOLDERS can
# hold any object, so they are composed: a closure that holds a class whose attribute is a dict...


def of_attribute(value, owner=None):
    owner = owner or type("Owner", (), {})()
    owner.held = value
    return lambda: owner.held, lambda new: setattr(owner, "held", new)


def of_class(value, read, changed):
    parent = type("Parent", (), {"held": value})
    child = type("Child", (parent,), {})
    instance = child()
    target = {"parent": parent, "child": child, "instance": instance}[changed]
    return lambda: read(child, instance), lambda new: setattr(target, "held", new)


def of_module(value, read):
    module = sys.modules["held_by_a_module"] = types.ModuleType("held_by_a_module")
    module.held = value
    return functools.partial(read, module), lambda new: setattr(module, "held", new)


def by_import(_):
    from held_by_a_module import held

    return held


def of_global(value):
    names = {"held": value, "__name__": "script"}
    return eval("lambda: held", names), functools.partial(names.__setitem__, "held")


def of_closure(value):
    def change(new):
        nonlocal value
        value = new

    return lambda: value, change


def of_default(value):
    def read(held=value):
        return held

    return read, lambda new: setattr(read, "__defaults__", (new,))


def of_item(container, key, read=operator.getitem):
    return lambda: read(container, key), functools.partial(container.__setitem__, key)


def of_slot(value):
    owner = dataclasses.make_dataclass("Slotted", ["held"], slots=True, frozen=True)(value)
    return lambda: owner.held, lambda new: object.__setattr__(owner, "held", new)


def of_method(value):
    kind = type("Owner", (), {"get": lambda _: value})
    owner = kind()
    return lambda: owner.get(), lambda new: setattr(kind, "get", lambda _: new)


def of_operator(value):
    kind = type("Owner", (), {"__neg__": lambda _: value})
    owner = kind()
    return lambda: -owner, lambda new: setattr(kind, "__neg__", lambda _: new)


def of_cache(value):
    read, change = of_closure(value)
    cached = functools.cache(read)
    return lambda: cached(), lambda new: (change(new), cached.cache_clear())


def of_context(value):
    variable = contextvars.ContextVar("held", default=value)
    return variable.get, variable.set


def of_weak_reference(value):
    owner = type("Owner", (), {})()
    reference, (_, change) = weakref.ref(owner), of_attribute(value, owner)
    HANDLES.append(types.SimpleNamespace(owner=owner, remove=int))
    return lambda: reference().held, change


def of_deque(value):
    recent = collections.deque([value], 1)
    return lambda: recent[-1], recent.append


def of_growing_list(value):
    held = [value]
    return lambda: held[-1], held.append


def of_vars(value, read):
    owner = type("Owner", (), {})()
    return lambda: read(owner), of_attribute(value, owner)[1]


def of_swapped_class(value):
    owner = type("Before", (), {"held": value})()
    return lambda: owner.held, lambda new: setattr(owner, "__class__", type("After", (), {"held": new}))


HOLDERS = {
    "attribute": of_attribute,
    "namespace": lambda v: of_attribute(v, types.SimpleNamespace()),
    "layer's attribute": lambda v: of_attribute(v, nn.Identity()),
    "tensor's attribute": lambda v: of_attribute(v, torch.ones(1)),
    "function's attribute": lambda v: of_attribute(v, lambda: None),
    "thread-local": lambda v: of_attribute(v, threading.local()),
    "class": lambda v: of_class(v, lambda kind, _: kind.held, "parent"),
    "set on the child": lambda v: of_class(v, lambda _, instance: instance.held, "child"),
    "shadowed": lambda v: of_class(v, lambda _, instance: instance.held, "instance"),
    "type()": lambda v: of_class(v, lambda _, instance: type(instance).held, "child"),
    "super()": lambda v: of_class(v, lambda kind, instance: super(kind, instance).held, "parent"),
    "class, by name": lambda v: of_class(v, lambda kind, _: getattr(kind, "".join(["he", "ld"])), "child"),
    "swapped class": of_swapped_class,
    "module": lambda v: of_module(v, lambda module: module.held),
    "import": lambda v: of_module(v, by_import),
    "global": of_global,
    "closure": of_closure,
    "default": of_default,
    "dict": lambda v: of_item({"held": v}, "held"),
    "dict.get": lambda v: of_item({}, "held", lambda table, key: table.get(key, v)),
    "dict's values": lambda v: of_item(collections.OrderedDict(held=v), "held", lambda d, _: next(iter(d.values()))),
    "chain": lambda v: of_item(collections.ChainMap({}, {"held": v}), "held"),
    "list": lambda v: of_item([0, v], 1),
    "growing list": of_growing_list,
    "deque": of_deque,
    "slot": of_slot,
    "vars": lambda v: of_vars(v, lambda owner: vars(owner)["held"]),
    "attrgetter": lambda v: of_vars(v, operator.attrgetter("held")),
    "past the hooks": lambda v: of_vars(v, lambda owner: object.__getattribute__(owner, "held")),
    "method": of_method,
    "operator": of_operator,
    "cache": of_cache,
    "context": of_context,
    "weak reference": of_weak_reference,
}


def of_environment(value):
    os.environ["HELD"] = str(value)
    return lambda: float(os.environ.get("HELD")), lambda new: os.environ.update(HELD=str(new))


def of_file(value):
    (path := Path("held.json")).write_text(str(value))
    return lambda: json.loads(path.read_text()), lambda new: path.write_text(str(new))


def of_array(value):
    array = np.array([value])
    return lambda: float(array[0]), array.fill


def of_tensor(value, change):
    tensor = torch.tensor(value)
    return lambda: tensor, functools.partial(change, tensor)


def of_c(value):
    number = ctypes.c_double(value)
    return lambda: number.value, functools.partial(setattr, number, "value")


def of_hook(value, register):
    layer, handles = nn.Identity(), []

    def change(new):
        handles.append(register(layer, lambda hooked, _, output: output * 0 + new if hooked is layer else None))
        HANDLES.append(handles[-1])

    return lambda: layer(torch.tensor(value)), change


def of_patched_torch(value):
    def change(new):
        HANDLES.append(types.SimpleNamespace(remove=functools.partial(setattr, torch, "positive", torch.positive)))
        torch.positive = lambda tensor: tensor * 0 + new

    return lambda: torch.positive(torch.tensor(value)), change


def of_code(value):
    read = eval(f"lambda: {value}", {"__name__": "script"})
    return read, lambda new: setattr(read, "__code__", eval(f"lambda: {new}").__code__)


HANDLES = []
NUMBERS = {
    "environment": of_environment,
    "file": of_file,
    "array": of_array,
    "tensor": lambda v: of_tensor(v, torch.Tensor.fill_),
    "tensor's data": lambda v: of_tensor(v, lambda tensor, new: setattr(tensor, "data", torch.tensor(new))),
    "C": of_c,
    "layer's hook": lambda v: of_hook(v, nn.Module.register_forward_hook),
    "every layer's hook": lambda v: of_hook(v, lambda _, hook: nn.modules.module.register_module_forward_hook(hook)),
    "patched torch": of_patched_torch,
    "code": of_code,
}
USES = [
    lambda loss, value: loss * value,
    lambda loss, value: loss * (value if value > 2.5 else 0.1),
    lambda loss, value: loss * math.log(1 + value),
    lambda loss, value: loss / torch.as_tensor(value),
]


@pytest.fixture(autouse=True)
def no_traces_left(monkeypatch):
    monkeypatch.setenv("HELD", "")
    yield
    sys.modules.pop("held_by_a_module", None)


def trained(decorate, names, use, changed_level):
    """The weights after six steps, before two of which the value changes, or one of the holders around it does."""

    def chain(value, names):
        read, change = (HOLDERS | NUMBERS)[names[0]](value)
        changes = [change]
        for depth, name in enumerate(names[1:], 1):
            get, put = HOLDERS[name](functools.partial(read))  # which no class binds
            changes.append(lambda new, put=put, depth=depth: put(functools.partial(chain(new, names[:depth])[0])))
            read = lambda get=get: get()()  # noqa: E731
        return read, changes

    torch.manual_seed(0)
    layer, (read, changes) = nn.Linear(2, 1), chain(2.0, names)
    optimiser = torch.optim.SGD(layer.parameters(), 0.05)

    @decorate
    def update(x):
        optimiser.zero_grad()
        use(layer(x).square().mean(), read()).backward()
        optimiser.step()

    try:
        for step in range(6):
            if step in (3, 5):
                changes[changed_level](float(step))
            update(torch.randn(4, 2))
        getattr(update, "verify", int)()
    finally:
        while HANDLES:
            HANDLES.pop().remove()
    return layer.weight.detach(), getattr(update, "backend", "")


def outcome(*case):
    expected, _ = contextvars.copy_context().run(trained, lambda function: function, *case)
    try:
        found, backend = contextvars.copy_context().run(trained, reverie.compile, *case)
    except reverie.RunError:
        return "stopped"
    torch.testing.assert_close(found, expected, msg=f"late in silence: {case}")
    return backend


@pytest.mark.slow
@pytest.mark.parametrize("name", [*HOLDERS, *NUMBERS])
def test_each_way_of_reading_a_value_gives_eagers_weights(name):
    assert outcome([name], USES[0], 0) == ("eager" if name in ("file", "C") else "tape")


@pytest.mark.slow
def test_ways_that_are_composed_at_random_give_eagers_weights_or_stop():
    generator, outcomes = random.Random(0), collections.Counter()
    for _ in range(int(os.environ.get("COMPOSITIONS", 30))):
        names = [generator.choice([*HOLDERS, *NUMBERS]), *generator.sample(sorted(HOLDERS), generator.randint(1, 2))]
        if sum(name in ("module", "import") for name in names) < 2:  # they share one name
            outcomes[outcome(names, generator.choice(USES), generator.randrange(len(names)))] += 1
    print(outcomes)
    assert outcomes["stopped"] <= outcomes.total() / 10 < outcomes["tape"]


@pytest.mark.slow
def test_the_guards_hold_where_dicts_have_no_versions(monkeypatch):
    monkeypatch.setattr(places, "_DICTS_HAVE_VERSIONS", False)
    assert {outcome([name], USES[0], 0) for name in ("attribute", "closure", "slot", "set on the child")} == {"tape"}


def test_an_attribute_that_hot_code_sets_is_noticed():
    """Python rewrites such code to store straight into the dict."""
    owner = type("Owner", (), {})()
    owner.held = "a"
    function = reverie.compile(lambda x: x * len(owner.held))

    def change(new):
        owner.held = new

    for text in ("a", "bb", "ccc"):
        for _ in range(200):
            change(owner.held)
        function(torch.ones(()))
        change(text)
        assert function(torch.ones(())) == len(text)


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (lambda: time.time(), "calls time.time"),
        (lambda ticks=itertools.count(): next(ticks), "itertools.count"),  # noqa: B008
        (lambda: np.random.rand(), "draws from"),
        (lambda: random.gauss(), "draws from"),
        (lambda: torch.manual_seed(0) and 1, "seed generators outside"),
        (lambda: importlib.import_module("os").getpid(), "plain PyTorch"),
    ],
)
def test_what_cannot_be_accounted_for_keeps_a_function_eager(read, words, capsys):
    function = reverie.compile(lambda x: x * read())
    function(torch.ones(()))
    (line,) = capsys.readouterr().err.splitlines()
    assert (function.backend, words in line, "To stay fast" in line) == ("eager", True, True)


def unseen():
    """No guard notices that an object has been given a whole new dict."""
    owner = type("Owner", (), {})()
    owner.held, owner.other = 1.0, "a"
    return owner, lambda: setattr(owner, "__dict__", vars(owner) | {"held": 2.0})


@pytest.mark.parametrize("when", ["asked", "in time"])
def test_the_backstop_names_the_calls_that_may_be_wrong_and_goes_on_eagerly(when, monkeypatch):
    (owner, change), x = unseen(), torch.ones(())
    function = reverie.compile(lambda x: x * owner.held)
    for _ in range(4):
        function(x)
    function.verify()
    change()
    assert [function(x), function(x)] == [1, 1]
    monkeypatch.setattr(function_module.time, "monotonic", lambda: math.inf)
    with pytest.raises(reverie.RunError, match=r"changes unseen .* mul.* Calls 5 to [67] may be wrong"):
        function.verify() if when == "asked" else function(x)
    assert (function(x), function.backend) == (2, "eager")


def test_a_stale_trace_is_found_even_when_another_change_replaces_it():
    (owner, change), (read, other_change), x = unseen(), of_closure("a"), torch.ones(())
    function = reverie.compile(lambda x: x * owner.held * len(read()))
    for step in range(4):
        function(x)
        if step == 2:
            change()
    other_change("bb")
    with pytest.raises(reverie.RunError, match="may be wrong"):
        function(x)

"""What a subclass changes in mid-run takes effect, and a run that is resumed after that goes on exactly."""

import copy
import dataclasses

import pytest
import torch
from helpers import assert_same_run, collect, flat_weights, table
from subclasses import HEADS, STOCK, assert_resumes_exactly, backend, built, every_agent, run
from torch import nn, optim

import reverie
from reverie.core.state import capture_module
from reverie.extend import PPO


def head_of(policy):
    return policy.get_submodule(policy.head_name)


def changing(name, change, prepare=lambda agent: None):
    """Its head has dropout, a gain and a frozen bias. It calls `change` after its second update."""

    class Policy(STOCK[name].policy_class):
        head_name = HEADS[name]

        def __init__(self, *facts):
            super().__init__(*facts)
            head = head_of(self)
            head.dropout, head.gain = nn.Dropout(0.5), 1.0
            head.bias.requires_grad_(False)
            head.register_forward_pre_hook(lambda own, given: (own.gain * own.dropout(given[0]), *given[1:]))

    class Changing(STOCK[name]):
        policy_class = Policy

        def __init__(self, config, setup):
            super().__init__(config, setup)
            prepare(self)

        def learn(self):
            super().learn()
            if hasattr(self, "scheduler"):
                self.scheduler.step()
            if self.updates == 1:
                change(self)

    return Changing


def trained_by(agent):
    return [each for group in agent.optimiser.param_groups for each in group["params"]]


def replace_optimiser(make):
    return lambda agent: setattr(agent, "optimiser", make(trained_by(agent)))


def replace_config(agent):
    agent.config = dataclasses.replace(agent.config, learning_rate=0.02)


def replace_both_configs(agent):
    replace_config(agent)
    agent.policy.config = agent.config


def leave_out_the_bias(agent):
    (group,) = agent.optimiser.param_groups
    group["params"] = [each for each in group["params"] if each is not head_of(agent.policy).bias]


def thaw_into_a_group(agent):
    agent.optimiser.add_param_group({"params": [head_of(agent.policy).bias.requires_grad_()], "lr": 0.05})


def schedule(agent):
    agent.scheduler = optim.lr_scheduler.ExponentialLR(agent.optimiser, 0.5)


def replace_optimiser_and_scheduler(agent):
    agent.optimiser = optim.SGD(trained_by(agent), 0.1)
    schedule(agent)


class Signed(optim.Optimizer):
    """Its constructor is unlike those of `torch.optim`."""

    def __init__(self, *, groups):
        super().__init__(groups, {"lr": 0.001})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad.sign()


def two_groups(parameters):
    return [{"params": parameters[::2], "lr": 0.01}, {"params": parameters[1::2]}]


CHANGES = {
    "freeze": lambda agent: head_of(agent.policy).weight.requires_grad_(False),
    "thaw": lambda agent: head_of(agent.policy).bias.requires_grad_(),
    "eval": lambda agent: head_of(agent.policy).dropout.eval(),
    "attribute": lambda agent: setattr(head_of(agent.policy).dropout, "p", 0.1),
    "config": replace_config,
    "class": replace_optimiser(lambda parameters: optim.SGD(parameters, 0.01, momentum=0.9)),
    "groups": replace_optimiser(lambda parameters: optim.AdamW(two_groups(parameters), 0.001)),
}
# With what each needs in `__init__`.
RARER_CHANGES = {
    "both configs": (replace_both_configs,),
    "its like": (replace_optimiser(lambda parameters: optim.AdamW(parameters, 0.01)),),
    "a list": (replace_optimiser(lambda parameters: [optim.Adam(parameters[::2]), optim.RMSprop(parameters[1::2])]),),
    "added group": (thaw_into_a_group, leave_out_the_bias),
    "scheduler": (replace_optimiser_and_scheduler, schedule),
    "own class": (
        replace_optimiser(lambda parameters: Signed(groups=two_groups(parameters))),
        replace_optimiser(lambda parameters: Signed(groups=parameters)),
    ),
}


def assert_takes_effect_and_goes_on_exactly(name, change, *prepare):
    facts = {"settings": {"train_freq": 12} if name != "ppo" else {"n_steps": 8, "n_epochs": 1}, "warn": pytest.fail}
    (agent, pool), (restored, _) = (built(name, changing(name, change, *prepare), **facts) for _ in range(2))
    collect(agent, pool, 26, learn=True)
    assert agent.updates == 3
    restored.set_state(copy.deepcopy(agent.get_state()))
    restored.setup.surroundings.set_state(copy.deepcopy(agent.setup.surroundings.get_state()))
    environments = copy.deepcopy(pool.get_state())
    collect(agent, pool, 14, learn=True)
    pool.restore(environments, replay=True)
    collect(restored, pool, 14, learn=True)
    torch.testing.assert_close(capture_module(restored.policy), capture_module(agent.policy), rtol=0, atol=0)
    unchanged, pool = built(name, changing(name, lambda _: None, *prepare), **facts)
    collect(unchanged, pool, 40, learn=True)
    assert not torch.equal(flat_weights(unchanged.policy), flat_weights(agent.policy))


@pytest.mark.slow
@every_agent
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_and_is_part_of_the_state(name, change):
    assert_takes_effect_and_goes_on_exactly(name, CHANGES[change])


@pytest.mark.parametrize("change", RARER_CHANGES)
def test_a_rarer_change_does_too(change):
    assert_takes_effect_and_goes_on_exactly("ppo", *RARER_CHANGES[change])


@pytest.mark.slow
@every_agent
def test_a_run_with_many_changes_stays_on_the_tape_resumes_exactly_and_saves_the_changed_policy(name):
    def change(agent):
        for each in ("freeze", "thaw", "eval", "config", "class"):
            CHANGES[each](agent)
        head_of(agent.policy).gain = 0.5

    whole = assert_resumes_exactly(changing(name, change), name, compiled=True)
    assert backend(whole) == "tape"
    assert head_of(reverie.load(whole.path / "policy.safetensors")._module).gain == 0.5


def test_a_change_is_still_there_after_a_second_resume():
    def change(agent):
        for each in ("freeze", "config", "groups"):
            CHANGES[each](agent)

    mine = changing("ppo", change)
    whole = run(mine, "ppo", "whole", lr_schedule="constant")
    run(mine, "ppo", "broken", steps=64, lr_schedule="constant")
    for steps in (96, 160):
        reverie.resume("broken", steps=steps, quiet=True)
    assert_same_run(whole, "broken")


def with_a_loose_tensor(parameters):
    return optim.SGD([*parameters, torch.zeros(1, requires_grad=True)], 0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replace_optimiser(lambda parameters: Signed(groups=parameters)), "replaced by a Signed"),
        (replace_optimiser(with_a_loose_tensor), "has a tensor that a resumed run could not find"),
        (lambda agent: agent.optimiser.add_param_group({"params": nn.Linear(1, 1).parameters()}), "could not find"),
    ],
)
def test_an_optimiser_that_could_not_be_made_again_is_refused_before_its_first_step(change, message):
    agent, pool = built("ppo", changing("ppo", change))
    collect(agent, pool, 32, learn=True)
    before = flat_weights(agent.policy)
    with pytest.raises(reverie.InputError, match=message):
        collect(agent, pool, 16, learn=True)
    assert torch.equal(flat_weights(agent.policy), before)


@pytest.mark.parametrize("hold", [lambda optimisers: dict(enumerate(optimisers)), list], ids=["dict", "list"])
def test_optimisers_in_a_container_alone_train_their_layers_and_resume_exactly(hold):
    class Holding(PPO):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.still, self.moving = nn.Linear(2, 1), nn.Linear(2, 1)
            self.own = hold([optim.SGD(self.still.parameters(), 0.0), optim.Adam(self.moving.parameters(), 0.1)])

        def loss(self, batch):
            errors = {name: getattr(self, name)(torch.ones(2)) - 5 for name in ("still", "moving")}
            return super().loss(batch) | {name: error.square() for name, error in errors.items()}

        def learn(self):
            super().learn()
            for key in (0, 1):
                self.own[key].step()
                self.own[key].zero_grad()

    rows = table(assert_resumes_exactly(Holding, "ppo"))
    assert len({row["loss_still"] for row in rows}) == 1
    assert float(rows[-1]["loss_moving"]) < 0.8 * float(rows[0]["loss_moving"])

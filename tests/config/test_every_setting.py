"""Every setting takes effect or is refused by name. The cases come from the fields' own declarations."""

import itertools

import pytest
from helpers import cli
from planning import FIXTURES, Camera, episodes_of, plan_in, suited, with_defaults

import reverie
from reverie.agents.registry import AGENTS, BUILT_IN
from reverie.config.conditions import ACTS, names_in, needs_of
from reverie.config.fields import coerce, fields_of
from reverie.storage.config import all_fields

# Where a value cannot be made up from the field's type and range.
VALUES = {
    "wrappers": ["gymnasium.wrappers:RecordEpisodeStatistics"],
    "train_wrappers": ["gymnasium.wrappers:RecordEpisodeStatistics"],
    "env_args": {"continuous": True},
    "demo_keys": {"action": "actions"},
    "eval_env": "CartPole-v1",
    "precision": "bfloat16",
    "image_size": 8,
    "crop_size": 32,
    "heads": 2,
    "sequence_length": 64,
    "horizon": 2,
    "play": 1,
    "n_steps": 7,
    "imagination_context": 1,
    "acting_context": 2,
    "v_min": -3.0,
    "softmax_prior": [1, 9],
}


def other_value(agent, field, usual):
    """A valid one that is not the usual one, and is not off if that can be helped."""
    if field.name == "init_from":
        return str(FIXTURES / "format-4" / agent / "policy.safetensors")
    if field.name in VALUES:
        return VALUES[field.name]
    if field.kind is bool:
        return not usual
    if field.choices:
        return next(word for word in field.choices if word != usual)
    if field.is_table:
        return {"key": "value"}
    if str in (field.kind, field.item):
        return "name"
    if field.is_list:
        return [*(usual or ()), 3]
    usual = usual or 0
    tried = [usual * 2, usual + 2, usual - 1] if field.kind is int else [usual / 2, usual + 0.3, usual + 2, usual - 0.1]
    return next(number for number in tried if number and number != usual and field.rule.allows(number))


def switch_settings(agent, field, env):
    """Each combination of the values that its conditions tell apart."""
    fields = all_fields(AGENTS[agent])
    conditions = list(needs_of(field, fields))
    options = {}
    for name in (name for each in conditions for name in names_in(each) if name in fields):
        switch = fields[name]
        on = episodes_of(env()) if name == "demos" else other_value(agent, switch, switch.off)
        options[name] = list(switch.choices) or [
            switch.default,
            on,
            *[switch.off] * (switch.is_list or switch.rule.allows(0)),
        ]
    if any(map(callable, conditions)):
        options["noise_std_start"] = [0.5, 0.1]
    return (dict(zip(options, values, strict=True)) for values in itertools.product(*options.values()))


def outcomes(agent, field):
    """Whether it is taken, in every command, kind of environment and position of its switches."""
    envs = [suited(agent, Camera), suited(agent), suited(agent, continuous=False)]
    commands = ["train", "online", *["offline"] * AGENTS[agent].config_class.learns_offline]
    for command, env in itertools.product(commands, envs):
        for switches in switch_settings(agent, field, env):
            given = {
                name: switches.pop(name)
                for name in ("demos", "init_from", field.rule.replaced_by)
                if switches.get(name)
            }
            kind = with_defaults(agent, **switches)
            try:
                before = plan_in(command, kind, env, **given).to_dict()
            except reverie.InputError:
                continue  # these switches do not go together
            value = episodes_of(env()) if field.name == "demos" else other_value(agent, field, before.get(field.name))
            try:
                after = plan_in(command, kind, env, **given | {field.name: value})
            except reverie.InputError as error:
                assert field.name in str(error)
                yield "unused" if str(error).startswith(f"{field.name} needs") else "invalid"
            else:
                taken = (vars(after.run) | vars(after.agent))[field.name]
                assert taken if field.name == "demos" else taken == coerce(field, value)
                yield "taken"


def shown_flags(capsys, *words):
    with pytest.raises(SystemExit):
        cli(capsys, *words, "--help")
    return {line.split()[0].rstrip(",") for line in capsys.readouterr().out.splitlines() if line.startswith("  --")}


@pytest.mark.slow
@pytest.mark.parametrize("agent", BUILT_IN)
def test_each_is_taken_where_its_needs_are_met_and_refused_where_they_are_not(agent, capsys):
    shown = shown_flags(capsys, "train", agent)
    fields = all_fields(AGENTS[agent]) if agent == "cqn" else fields_of(AGENTS[agent].config_class)
    for field in fields.values():
        can_be_unused = bool(field.rule.needs or field.rule.replaced_by)
        can_be_unused &= field.rule.needs != ACTS or AGENTS[agent].config_class.learns_offline
        missing = {*["taken"] * (field.flag in shown), *["unused"] * can_be_unused}
        for outcome in outcomes(agent, field):
            missing -= {outcome}
            if not missing:
                break
        assert not missing, field.name


@pytest.mark.parametrize("agent", BUILT_IN)
def test_every_number_has_a_lower_bound(agent):
    fields = all_fields(AGENTS[agent]).values()
    numbers = [field for field in fields if (field.item or field.kind) in (int, float)]
    assert [field.name for field in numbers if field.rule.low is None and field.rule.above is None] == []

"""A stored config means what it meant, and flags on top of it take effect."""

import dataclasses
import re
import tomllib
from pathlib import Path

import pytest
from planning import FIXTURES, episodes_of, plan
from toy_envs import Toy

import reverie
from reverie.agents.registry import AGENTS, BUILT_IN, AgentKind
from reverie.storage.config import all_fields
from reverie.storage.config_migrations import migrated_config
from reverie.storage.plan import read_plan

RELEASED = sorted(path for agent in BUILT_IN for path in FIXTURES.glob(f"*/{agent}/config.toml"))
every_release = pytest.mark.parametrize("path", RELEASED, ids=lambda path: "/".join(path.parts[-3:-1]))


def stored(agent, env="CartPole-v1", **given):
    Path("config.toml").write_text(plan(agent, env, **given).to_toml())
    return Path("config.toml")


@every_release
def test_no_default_reaches_a_released_run(path):
    """This fails for a new setting, or one that is no longer None by default, until the migration has it."""
    agent = path.parent.name
    values = migrated_config(tomllib.loads(path.read_text()), agent, path)
    assert not [
        name for name, field in all_fields(AGENTS[agent]).items() if name not in values and field.default is not None
    ]


@every_release
def test_a_released_config_trains_again_as_it_resumes(path, monkeypatch, capsys):
    monkeypatch.chdir(FIXTURES / "format-1")  # where their demonstrations are
    resumed, again = read_plan(path), plan(None, None, path)
    assert (again.agent, again.preset) == (resumed.agent, resumed.preset)
    assert dataclasses.replace(again.run, demos=resumed.run.demos) == resumed.run
    assert all(f"{name} =" in path.read_text() for name in re.findall(r"Warning: (\w+) in ", capsys.readouterr().err))


def test_an_old_run_keeps_its_meaning_where_the_default_has_changed():
    assert AGENTS["cqn"].config_class().relative_margin
    assert not read_plan(FIXTURES / "format-1/cqn/config.toml").agent.relative_margin


@pytest.mark.parametrize("change", [{"v_min": -5, "stop_at_return": 1, "family_env_args": {"classic": {"a": 1}}}, None])
def test_a_preset_may_change_or_go(change, monkeypatch):
    path = stored("rainbow")
    presets = AGENTS["rainbow"].presets()
    classic = presets.pop("classic")
    presets |= {"classic": dataclasses.replace(classic, values=change)} if change else {}
    monkeypatch.setattr(AgentKind, "presets", lambda _: presets)
    assert plan(None, None, path) == read_plan(path)


def test_a_newer_config_is_refused():
    with pytest.raises(reverie.InputError, match=r"format version 99.*Upgrade"):
        plan("ppo", config="format_version = 99")


@pytest.mark.parametrize(
    ("agent", "first", "flags", "expected"),
    [
        ("ppo", {"n_minibatches": 2}, {"batch_size": 32}, {"n_minibatches": 0, "batch_size": 32}),
        ("ppo", {}, {"n_minibatches": 2}, {"n_minibatches": 2}),
        ("rainbow", {}, {"target_update_interval": 9}, {"tau": 0, "target_update_interval": 9}),
        ("ppo", {"hardware": True}, {"eval_env": "CartPole-v0"}, {"eval_every": None}),
        ("ppo", {"num_envs": 2}, {"steps": 5000, "preset": "Classic"}, {"n_steps": 256}),
        ("ppo", {"rnd": True, "rnd_coef": 2}, {"rnd": False}, {"rnd": False}),
    ],
)
def test_a_flag_takes_effect(agent, first, flags, expected):
    found = plan(None, None, stored(agent, **first), **flags)
    assert (vars(found.run) | vars(found.agent)).items() >= expected.items()


@pytest.mark.parametrize("flags", [{"preset": "sb3"}, {"rnd_coef": 2}])
def test_or_is_refused(flags):
    with pytest.raises(reverie.InputError, match=f"^{next(iter(flags))} "):
        plan(None, None, stored("ppo"), **flags)


def test_demonstrations_that_are_new_to_a_hardware_run_end_its_random_warm_up():
    demos = episodes_of(Toy())
    found = plan(None, None, stored("rainbow", hardware=True), demos=demos).agent
    assert (found.learning_starts, found.pretrain_updates) == (0, 1000)
    path = stored("rainbow", hardware=True, demos=FIXTURES / "format-1/demos", learning_starts=7)
    assert plan(None, None, path).agent.learning_starts == 7


def test_only_an_edit_that_has_no_effect_is_warned_of(capsys):
    path = stored("rainbow", init_from=FIXTURES / "format-4/rainbow")
    plan(None, None, path)
    assert not capsys.readouterr().err
    path.write_text(path.read_text().replace("rnd_coef = 1.0", "rnd_coef = 2.0"))
    plan(None, None, path)
    assert "rnd_coef in config.toml needs rnd" in capsys.readouterr().err


def test_a_config_from_before_relative_actions_looks_for_no_pose():
    assert plan(None, None, FIXTURES / "format-4/sac/config.toml").run.relative_to == "none"


def test_a_flag_that_implies_one_machine_overrides_its_number_of_environments():
    stored = plan("ppo").to_toml()
    assert (plan(None, None, stored).run.num_envs, plan(None, None, stored, hardware=True).run.num_envs) == (8, 1)

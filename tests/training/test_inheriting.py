"""Starting a run from another, with or without its critic and its optimiser."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, assert_same_run, drop_checkpoints_after, suited, table, train

import reverie
from reverie.core.state import rebuilt
from reverie.storage.checkpoints import CheckpointStore

every_agent = pytest.mark.parametrize("agent", SMALL)
CRITICS = {"ppo": ("critic_", "value_scale"), "sac": ("critics", "reward_scale"), "storm": ("critic",)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {agent: train(suited(agent)[0], folder / agent, agent, compiled=False) for agent in SMALL}


def started(agent, sources, **settings):
    """The state of a run that has not yet learned anything of its own."""
    run = train(suited(agent)[0], "new", agent, init_from=sources[agent], steps=2, seed=7, compiled=False, **settings)
    return state_of(run)


def state_of(run):
    return CheckpointStore(Path(run) / "checkpoints").load_latest(pytest.fail)["agent"]


def steps_of(state, key="optimiser"):
    (saved,) = state["_networks"]["optimisers"][key]["optimisers"]
    return {name: int(rebuilt(own)["step"]) for name, own in saved["state"].items()}


def differing(first, second):
    return {name for name in first if not np.array_equal(first[name], second.get(name))}


@pytest.mark.slow
@every_agent
def test_everything_can_be_taken_over_with_other_settings(agent, sources):
    old = state_of(sources[agent])
    new = started(agent, sources, init_critic=True, init_optimiser=True, gamma=0.5, batch_size=4)
    assert not differing(old["policy"], new["policy"])
    for key in old["_networks"]["optimisers"]:
        assert any(steps_of(new, key).values())
        np.testing.assert_equal(
            *(each["_networks"]["optimisers"][key]["optimisers"][0]["state"] for each in (new, old))
        )
    assert not new["acting"]["is_warming_up"]


@pytest.mark.parametrize("agent", CRITICS)
def test_the_critic_can_be_left_behind_with_its_moments(agent, sources):
    other_critic = {"ppo": {"shared_network": True}, "sac": {"hidden_sizes": (6,)}, "storm": {}}[agent]
    old = state_of(sources[agent])
    new = started(agent, sources, init_critic=False, init_optimiser=True, **other_critic)
    changed = differing(old["policy"], new["policy"])
    assert changed
    assert all(name.startswith(CRITICS[agent]) for name in changed)
    trained = {name for name, steps in steps_of(new).items() if steps}
    assert trained == {name for name, steps in steps_of(old).items() if steps and not name.startswith(CRITICS[agent])}


@every_agent
def test_by_default_the_optimiser_is_new_and_only_ppo_leaves_its_critic(agent, sources):
    new = started(agent, sources)
    assert bool(differing(state_of(sources[agent])["policy"], new["policy"])) == (agent == "ppo")
    assert not any(steps_of(new).values())


@pytest.mark.parametrize("agent", ["rainbow", "storm"])
def test_an_inherited_run_learns_on_its_old_support_and_resumes_exactly(agent, sources):
    settings = {"init_from": sources[agent], "init_optimiser": True, "checkpoint_every": 50, "compiled": False}
    run = train("CartPole-v1", "whole", agent, steps=100, **settings)
    drop_checkpoints_after(shutil.copytree(run, "broken"), 50)
    assert_same_run(run, reverie.resume("broken", quiet=True))
    old, new = (reverie.load(each).inspect(np.zeros(4)) for each in (sources[agent], run))
    assert not np.array_equal(new.hidden, old.hidden)
    np.testing.assert_array_equal(new.support, old.support)


def test_ppos_inherited_critic_keeps_its_units(sources):
    run = train("CartPole-v1", "new", init_from=sources["ppo"], init_critic=True, steps=32, learning_rate=1e-9)
    old, new = (reverie.load(each)._module.value_scale for each in (sources["ppo"], run))
    torch.testing.assert_close(new.offset, old.offset, rtol=0.1, atol=0)
    assert float(table(run)[0]["predicted_value"]) == pytest.approx(float(old.offset), rel=0.5)


@pytest.mark.parametrize("agent", ["ppo", "rainbow"])
def test_the_first_formats_optimiser_can_be_taken_over(agent):
    source = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1" / agent, "old")
    settings = {"init_from": source, "init_critic": True, "init_optimiser": True, "steps": 2, "quiet": True}
    settings |= {"demos": (), "gail": False, "bc_epochs": 0} if agent == "ppo" else {}
    run = reverie.train(config="old/config.toml", **settings)
    steps = steps_of(state_of(run))
    assert (len(steps), all(steps.values())) == (len(list(reverie.load(run)._module.parameters())), True)


def test_what_cannot_be_taken_over_is_refused(sources):
    for agent, settings, message in [
        ("rainbow", {"init_critic": False}, "no critic that it could start without"),
        ("rainbow", {"dueling": False}, "dueling is False, but"),
        ("sac", {"hidden_sizes": (4,)}, "or pass --no-init-critic"),
        ("storm", {"init_from": sources["ppo"]}, "its own kind"),
        ("ppo", {"init_from": "", "init_optimiser": True}, "needs a run to start from"),
        (
            "ppo",
            {"init_from": shutil.copy(sources["ppo"].path / "policy.safetensors", "."), "init_optimiser": True},
            "needs the checkpoint",
        ),
    ]:
        with pytest.raises(reverie.InputError, match=message):
            train(suited(agent)[0], "new", agent, **{"init_from": sources[agent]} | settings)
        assert not Path("new").exists()

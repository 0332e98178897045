"""What is decided for a machine before it moves."""

import shutil

import gymnasium as gym
import pytest
from arm import CALLS, Arm
from planning import episodes_of, plan, suited
from toy_envs import Toy

import reverie
from reverie.agents.registry import AGENTS, BUILT_IN

ARM = {"env": "arm:Arm", "env_args": {"continuous": True, "declares": False}}
TINY = {"steps": 2, "compiled": False, "quiet": True}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """CQN with demonstrations, on a machine that does not say that it is one."""
    folder, demos = tmp_path_factory.mktemp("parent"), episodes_of(Arm(continuous=True, length=20))
    settings = {"hardware": True, "control_period": 0.001, "demos": demos, "pretrain_updates": 1, "n_atoms": 5}
    run = reverie.train("cqn", out=folder / "run", **ARM | TINY | settings).path
    shutil.copy(run / "policy.safetensors", folder / "alone.safetensors")
    return run


@pytest.fixture(autouse=True)
def no_calls_yet():
    CALLS.clear()


@pytest.mark.parametrize("source", [".", "policy.safetensors", "../alone.safetensors"])
def test_a_child_goes_on_with_its_parents_machine_period_and_preset(parent, source):
    found = plan("cqn", **ARM, init_from=parent / source)
    run = found.run
    assert (run.hardware, run.control_period, run.num_envs, run.eval_every) == (True, 0.001, 1, 0)
    assert (found.preset, found.agent.noise_std_start) == ("demos", 0.01)
    assert CALLS == ["connect", "close"]


def test_a_child_connects_once(parent):
    reverie.train("cqn", **ARM | TINY, init_from=parent)
    assert CALLS == ["connect", "reset", "step", "step", "close"]


def test_hardware_is_not_opened_in_a_worker_to_plan(parent):
    assert plan("cqn", **ARM, init_from=parent, workers=1, control_period=0.5).run.control_period == 0.5
    assert CALLS == ["connect", "close"]


@pytest.mark.parametrize(
    "given",
    [
        ARM | {"hardware": False},
        {"env": "Pendulum-v1"},
        {"env": lambda: gym.make("Pendulum-v1")},
        {"env": lambda: gym.vector.SyncVectorEnv([suited("cqn")] * 2)},
    ],
    ids=["flag", "family", "made by hand", "batch"],
)
def test_a_simulator_is_no_hardware(parent, given):
    run = plan("cqn", **given, init_from=parent).run
    assert (run.hardware, run.control_period, run.restore_env) == (False, None, "replay")


def test_the_stored_config_of_a_simulated_child_stays_so(parent):
    assert not plan(None, None, plan("cqn", **ARM, init_from=parent, hardware=False).to_toml()).run.hardware


def test_a_named_preset_outranks_the_parents(parent):
    assert plan("cqn", **ARM, init_from=parent, preset="vector").agent.noise_std_start == 0.5


def test_a_large_batch_keeps_its_own_preset():
    run = reverie.train("ppo", "CartPole-v1", preset="sb3", eval_every=0, **TINY)
    assert plan("ppo", init_from=run).preset == "sb3"
    assert plan("ppo", gym.make_vec("CartPole-v1", 256), init_from=run).preset == "batched"


@pytest.mark.parametrize("told_by", ["flag", "parent", "metadata"])
def test_arguments_for_an_evaluation_alone_are_refused(parent, told_by):
    given = {"flag": {"hardware": True}, "parent": {"init_from": parent}, "metadata": {"env_args": {}}}[told_by]
    with pytest.raises(reverie.InputError, match="eval_env_args needs a simulator as eval_env"):
        plan("cqn", **ARM | given, eval_env_args={"length": 3})
    assert ["connect", "close"] * (told_by == "metadata") == CALLS


@pytest.mark.parametrize("agent", [name for name in BUILT_IN if name != "ppo"])
def test_with_demonstrations_no_preset_has_a_random_warm_up(agent):
    demos = episodes_of(Toy())
    for preset in AGENTS[agent].presets():
        config = plan(agent, "arm:Arm", preset=preset, demos=demos).agent
        assert (config.learning_starts, getattr(config, "warm_up_rewards", 0)) == (0, 0)
        assert config.pretrain_updates == (30_000 if agent == "flow" else 1000)

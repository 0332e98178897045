"""The order of the layers, and what fields declare of each other."""

from dataclasses import dataclass

import gymnasium as gym
import pytest
from planning import episodes_of, plan, plan_in, suited, with_defaults
from toy_envs import Toy

import reverie
from reverie.extend import PPO, setting

DEMOS = episodes_of(Toy(continuous=True))


def test_each_layer_overrides_the_one_before():
    agent = with_defaults("ppo", n_epochs=3, gamma=0.3, ent_coef=0.3, num_envs=3)
    found = plan(agent, config="gamma = 0.5\nent_coef = 0.5", ent_coef=0.7, real_time=True)
    config = found.agent
    assert (config.clip_range, config.lr_schedule, config.n_epochs) == (0.2, "linear", 3)
    assert (found.run.num_envs, config.gamma, config.ent_coef) == (1, 0.5, 0.7)


def test_tables_are_merged_by_key():
    agent = with_defaults("ppo", env_args={"length": 1, "reward": 1})
    found = plan(agent, "toy_envs:Constant", "env-arg = { length = 2, ending = 'x' }", env_args={"ending": "y"})
    assert found.run.env_args == {"length": 2, "reward": 1, "ending": "y"}


@pytest.mark.parametrize(
    ("agent", "config", "given", "message"),
    [
        ("ppo", "rnd_coef = 2", {}, "^rnd_coef in mine.toml needs rnd to be on"),
        (
            "ppo",
            None,
            {"desired_kl": 0.5},
            "to be adaptive, but lr_schedule is linear in the preset classic-continuous",
        ),
        ("ppo", None, {"recurrent_size": 8}, "needs recurrent to be on, but recurrent is none by default"),
        ("ppo", None, {"n_minibatches": 2, "batch_size": 8}, "batch_size needs n_minibatches to be off"),
        ("ppo", None, {"critic_keys": "a", "shared_network": True}, "exclude each other"),
        ("ppo", None, {"eval_every": 0, "eval_episodes": 2}, "eval_episodes needs evaluations, but eval_every is 0"),
        ("ppo", None, {"observation_keys": {"a": "b"}}, "observation_keys needs a run to start from"),
        ("ppo", None, {"torch_compile": True}, "such as cqn or storm"),
        ("ppo", "log_std_init = -1", {"demos": DEMOS}, "log_std_init in mine.toml needs.*bc_log_std"),
        ("rainbow", None, {"exploration_fraction": 0.5}, "needs exploration to be epsilon, or noisy to be off"),
        ("cqn", None, {"demo_batch_size": 4}, "demo_batch_size needs demonstrations"),
        ("sac", None, {"demos": DEMOS, "pretrain_updates": 5, "learning_starts": 5}, "exclude each other"),
        (with_defaults("ppo", gama=1), None, {}, "Unknown setting 'gama' in the defaults of Mine. Did you mean"),
        (with_defaults("ppo", gamma=2), None, {}, r"gamma must be in \[0, 1\].*in the defaults of Mine"),
    ],
)
def test_a_refusal_names_the_setting_the_cause_and_their_origins(agent, config, given, message):
    with pytest.raises(reverie.InputError, match=message):
        plan(agent, "Pendulum-v1", config, **given)


@pytest.mark.parametrize(
    ("agent", "preset", "given", "expected"),
    [
        ("ppo", "batched", {"batch_size": 128}, {"n_minibatches": 0}),
        ("ppo", "grid", {"critic_keys": "a"}, {"shared_network": False}),
        ("rainbow", "grid", {}, {"tau": 0.02, "noisy": False, "warm_up_rewards": 20}),
        ("rainbow", "grid", {"target_update_interval": 50}, {"tau": 0}),
        ("rainbow", "grid", {"noisy_sigma": 0.3}, {"noisy": True}),
        ("rainbow", "grid", {"exploration": "noisy"}, {"noisy": True}),
        ("rainbow", "grid", {"learning_starts": 5}, {"warm_up_rewards": 0}),
        ("rainbow", "grid", {"rnd": True}, {"warm_up_rewards": 0}),
        ("rainbow", "classic", {"demos": DEMOS, "learning_starts": 0}, {"pretrain_updates": 1000}),
        ("sac", "vector", {"demos": DEMOS, "pretrain_updates": 5}, {"learning_starts": 0}),
        ("cqn", "manipulation", {"demos": DEMOS}, {"pretrain_updates": 0}),
        ("ppo", "vector", {"demos": DEMOS, "steps": 400}, {"bc_critic_steps": 100, "least_spread": 0.02}),
        ("ppo", "vector", {"demos": DEMOS}, {"bc_critic_steps": 25_000}),
        ("ppo", "vector", {"demos": DEMOS, "gail": True}, {"bc_critic_steps": 0}),
        ("ppo", "robot", {"demos": DEMOS}, {"bc_critic_steps": 0, "least_spread": 0.1}),
        ("ppo", "classic", {"num_envs": 2}, {"n_steps": 64}),
        ("ppo", "classic", {"real_time": True}, {"n_steps": 512}),
    ],
)
def test_a_preset_gives_way_to_what_a_setting_implies(agent, preset, given, expected):
    assert vars(plan(agent, preset=preset, **given).agent).items() >= expected.items()


def test_what_changes_nothing_is_not_refused():
    assert plan("ppo", rnd_coef=1.0, crop_size=0, bc_epochs=0, precision="float32").agent.rnd_coef == 1
    assert plan_in("online", "ppo", Toy, num_envs=1, eval_every=0).run.num_envs == 1


def test_a_flag_may_turn_off_a_files_switch_with_a_warning(capsys):
    assert not plan("ppo", config="rnd = true\nrnd_coef = 2", rnd=False).agent.rnd
    assert "Warning: rnd_coef in mine.toml needs rnd to be on, but rnd is False" in capsys.readouterr().err


def test_offline_the_data_sizes_the_memories_and_a_presets_steps_do_not_count():
    found = plan_in("offline", "cqn", suited("cqn"), preset="manipulation", updates=7)
    agent = found.agent
    assert (agent.buffer_size, agent.demo_buffer_size, agent.pretrain_updates) == (2542, 2542, 7)
    assert (found.run.steps, found.run.eval_every) == (0, None)


def test_a_resume_refuses_what_it_would_ignore_and_evaluates_once_it_can():
    saved = plan("ppo", gym.make("CartPole-v1"))
    with pytest.raises(reverie.InputError, match="eval_episodes needs evaluations, but eval_every is 0 in this run"):
        saved.resumed_with({"eval_episodes": "2"})
    run = saved.resumed_with({"eval_env": "CartPole-v1", "eval_episodes": "2"}).run
    assert (run.eval_every, run.eval_episodes) == (None, 2)
    assert saved.resumed_with({"eval_env": "CartPole-v1", "eval_every": 0}).run.eval_every == 0


@dataclass(frozen=True, kw_only=True)
class OwnConfig(PPO.config_class):
    bonus: bool = setting(False, "A switch.", implies={"gamma": 0.5}, excludes="normalize_values")
    bonus_coef: float = setting(1.0, "Its weight.", needs="bonus", when={"hardware": 0.1})
    desired_kl: float = setting(0.02, needs=())


class Own(PPO):
    config_class = OwnConfig


def test_a_users_fields_declare_the_same():
    config = plan(Own, bonus=True, hardware=True, desired_kl=0.5).agent
    assert (config.gamma, config.normalize_values, config.bonus_coef, config.desired_kl) == (0.5, False, 0.1, 0.5)
    with pytest.raises(reverie.InputError, match="bonus_coef needs bonus to be on"):
        plan(Own, bonus_coef=2)
    with pytest.raises(reverie.InputError, match="desired_kl must be greater than 0"):
        plan(Own, desired_kl=0)


def test_a_misspelled_condition_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Misspelled(OwnConfig):
        width: int = setting(1, "Of the bonus.", needs="not bonsu")

    with pytest.raises(reverie.InputError, match=r"depends on 'bonsu', which is no setting. Did you mean 'bonus'"):
        plan(type("Mine", (PPO,), {"config_class": Misspelled}))


def test_a_subclasss_defaults_lie_on_its_parents():
    parent = with_defaults("sac", batch_size=7, n_steps=2)
    config = plan(type("Child", (parent,), {"defaults": {"n_steps": 5}}), "Pendulum-v1").agent
    assert (config.batch_size, config.n_steps) == (7, 5)


@pytest.mark.parametrize(
    ("settings", "contexts"),
    [({}, (20, 26)), ({"sequence_length": 64}, (52, 58)), ({"horizon": 4}, (28, 30)), ({"acting_context": 3}, (20, 3))],
)
def test_one_length_sets_how_far_back_storms_rollouts_and_policy_see(settings, contexts):
    config = plan("storm", Toy, **settings).agent
    assert (config.imagination_context, config.acting_context) == contexts

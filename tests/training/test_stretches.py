"""A stretch of steps in the kernel leaves a run exactly as single steps would."""

import contextlib
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import SMALL, TAXI, assert_same_run, drop_checkpoints_after, given, table, toy
from toy_envs import Toy

import reverie
from reverie import extend
from reverie.agents.components.stretch import Stretch
from reverie.core.errors import RunError
from reverie.storage.checkpoints import CheckpointStore
from reverie.training.collectors import simulators, stretches

EXAMPLES = Path(__file__).parents[2] / "examples"
CARTPOLE = f"{EXAMPLES / 'compiled_cartpole.py'}:CartPole"
TD3 = f"{EXAMPLES / 'td3.py'}:TD3"
OFF_POLICY = {"learning_starts": 40, "batch_size": 8, "buffer_size": 150, "hidden_sizes": (16,)}
SHARED = {"bias": 0.0, "other": 0}


class Drift(reverie.CompiledEnv):
    """Its episodes end in both ways."""

    observation_space = gym.spaces.Box(-9, 9, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    max_episode_steps = 9
    info_keys = ("cost",)

    def __init__(self, fails_at=-1):
        self.place, self.cost, self.count, self.fails_at = 0.0, 0.0, 0, fails_at

    def start(self, rng):
        self.place = rng.uniform(-1.0, 1.0)

    def advance(self, action, rng):
        self.count += 1
        assert self.count != self.fails_at
        self.place += 0.3 * action[0] + 0.2 * rng.normal()
        self.cost = abs(action[0])
        return -abs(self.place), abs(self.place) > 1.2

    def observe(self, out):
        out[0], out[1] = self.place, self.cost


class Inflates(Drift):
    action_space = gym.spaces.Discrete(2)

    def advance(self, action, rng):
        self.count += 1
        return 1.03**self.count * action, rng.random() < 0.1


class Rare(Drift):
    """A scout goes out, and comes back in once the policy too gets there."""

    action_space = gym.spaces.Discrete(2)

    def advance(self, action, rng):
        self.count += 1
        has_arrived = self.count > 500 and rng.random() < 0.1
        return float(has_arrived), has_arrived


class Corrected(Toy):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"intervene_action": 1} if self.t == 7 else {}


class Meddles(Toy):
    def __init__(self, key):
        self.key = key

    def step(self, action):
        if self.key == "other":
            SHARED["other"] += 1
        elif self.t == 2 and self.np_random.random() < 0.05:
            SHARED["bias"] = 1.0
        return super().step(action)

    def outcome(self, action):
        return float(action), False, self.t >= 3


def train(agent, env, out, **settings):
    small = SMALL.get(agent) or (SMALL["ppo"] if "Lagr" in str(agent) or hasattr(agent, "estimate") else OFF_POLICY)
    usual = {"steps": 400, "num_envs": 2, "eval_every": 0, "threads": 1, "quiet": True, "log_every": 128}
    return reverie.train(agent, env, out=out, **given(usual | small | settings))


@contextlib.contextmanager
def counted():
    """The steps of each environment that went through a stretch."""
    counts, end = [], Stretch.end

    def counting(self, count, **options):
        counts.append(count)
        end(self, count, **options)

    with mock.patch.object(Stretch, "end", counting):
        yield counts


@contextlib.contextmanager
def unhurried():
    """No clock cuts a stretch short, or has the collector look again."""
    with mock.patch.object(simulators, "TICK_SECONDS", 1e3), mock.patch.object(stretches, "_SECONDS_IN_A_KERNEL", 1e3):
        yield


def singly():
    return mock.patch.object(stretches, "can_take_stretches", lambda *_, **__: False)


def flat(state, path=""):
    if hasattr(state, "read"):
        state = state.read()
    if isinstance(state, dict | list):
        items = state.items() if isinstance(state, dict) else enumerate(state)
        return {name: value for key, part in items for name, value in flat(part, f"{path}/{key}").items()}
    return {path: state.tobytes() if isinstance(state, np.ndarray) else state}


def stored(run):
    state = CheckpointStore(Path(run) / "checkpoints").load_latest(pytest.fail)
    return {name: value for name, value in flat(state).items() if "time" not in name and not name.startswith("/logs")}


def assert_as_single_steps(agent, env, tmp_path, least=100, **settings):
    SHARED.update(bias=0.0, other=0)
    with counted() as counts, unhurried():
        train(agent, env, tmp_path / "stretches", **settings)
    assert sum(counts) >= least
    SHARED.update(bias=0.0, other=0)
    with singly():
        train(agent, env, tmp_path / "single", **settings)
    assert_same_run(tmp_path / "stretches", tmp_path / "single")
    ours, theirs = stored(tmp_path / "stretches"), stored(tmp_path / "single")
    assert ours.keys() == theirs.keys()
    assert {name: (ours[name], theirs[name]) for name in ours if ours[name] != theirs[name]} == {}
    return counts


CASES = {
    "ppo": ("ppo", Drift, {"clip_rewards": True}),
    "ppo in Python": ("ppo", toy("Toy"), {}),
    "sac": ("sac", Drift, {"train_freq": 1}),
    "rainbow": ("rainbow", CARTPOLE, {"train_freq": 1, "steps": 1200, "hidden_sizes": (128,)}),
    "dqn": ("rainbow", CARTPOLE, {"preset": "dqn", "num_envs": 3, "train_freq": 2, "steps": 600}),
    "a cell": ("ppo", Drift, {"recurrent": "lstm", "recurrent_size": 8, "batch_size": 16}),
    "stacked frames in Python": ("ppo", "CartPole-v1", {"frame_stack": 3}),
    "masks": ("ppo", TAXI, {"action_mask": True, "steps": 500}),
    "corrections": ("ppo", Corrected, {"frame_stack": 2}),
    "faults that are survived": (
        "ppo",
        toy("Faulty"),
        {"env_args": {"fault": "raise"}, "max_faults": 9, "steps": 1500},
    ),
    "many rows": ("ppo", CARTPOLE, {"num_envs": 70, "steps": 9000, "batch_size": 560, "log_every": ...}),
    "a user's on-policy agent": (f"{EXAMPLES / 'ppo_lagrangian.py'}:Lagrangian", Drift, {"log_info": ["cost"]}),
    "a user's off-policy agent": (TD3, Drift, {"n_steps": 3, "frame_stack": 2, "train_freq": 3}),
    "a scout": ("ppo", Rare, {"steps": 6000, "least": 1000}),
    "plain sac": ("sac", Drift, {"preset": "plain", "n_atoms": ..., "num_envs": 1, "steps": 200, "gradient_steps": 2}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (n > 2)) for n, name in enumerate(CASES)]
)
def test_stretches_store_what_single_steps_do(name, tmp_path):
    agent, env, settings = CASES[name]
    counts = assert_as_single_steps(agent, env, tmp_path, **settings)
    assert max(counts) > 4


@pytest.mark.slow
def test_a_support_is_widened_at_the_update_that_passed_it(tmp_path):
    settings = {"train_freq": 1, "steps": 900, "log_every": 100, "warm_up_rewards": 0}
    assert_as_single_steps("rainbow", Inflates, tmp_path, **settings)
    assert len({row["v_max"] for row in table(tmp_path / "single")}) > 2


@pytest.mark.slow
def test_a_support_is_widened_between_two_updates_of_one_step(tmp_path):
    settings = {"train_freq": 1, "gradient_steps": 2, "frame_stack": 3, "v_min": 0.0, "log_every": 50}
    assert_as_single_steps("rainbow", Inflates, tmp_path, **settings)
    assert len({row["v_max"] for row in table(tmp_path / "single")}) > 2


@pytest.mark.slow
def test_a_stretch_that_its_environments_cut_short_takes_back_its_draws(tmp_path):
    with mock.patch("reverie.envs.compiled.native._ENDED_ROOM", 2):
        counts = assert_as_single_steps("sac", Drift, tmp_path, train_freq=1)
    assert max(counts) <= 2 * Drift.max_episode_steps


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "sac"])
def test_a_resume_in_mid_episode_is_exact(agent, tmp_path):
    for name in ("whole", "broken"):
        train(agent, Drift, tmp_path / name, checkpoint_every=150, num_envs=3)
    drop_checkpoints_after(tmp_path / "broken", 300)
    reverie.resume(tmp_path / "broken", quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "sac"])
def test_a_fault_in_a_stretch_leaves_what_single_steps_do(agent, tmp_path):
    messages = []
    for name, loop in (("stretches", contextlib.nullcontext()), ("single", singly())):
        with loop, pytest.raises(RunError, match="AssertionError") as error:
            train(agent, Drift, tmp_path / name, env_args={"fails_at": 91}, restore_env="reset")
        messages.append(str(error.value).partition("AssertionError")[0])
    assert messages[0] == messages[1]
    assert stored(tmp_path / "stretches")["/tally/step"] == 180
    assert stored(tmp_path / "stretches") == stored(tmp_path / "single")


@pytest.mark.slow
def test_a_runs_evaluation_on_the_tape_gives_what_evaluate_does(tmp_path):
    train("ppo", Drift, tmp_path / "run", eval_every=200, eval_episodes=5, frame_stack=2)
    found = [float(row["mean_return"]) for row in table(tmp_path / "run", "evaluations.csv")]
    assert found[0] != found[1]
    assert found[1] == pytest.approx(reverie.evaluate(tmp_path / "run", episodes=5).mean_return, rel=1e-4)


class Biased(extend.PPO):
    def choose(self, observation, noise):
        return super().choose({"vector": observation["vector"] + SHARED["bias"]}, noise)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["bias", "other"])
def test_an_environment_may_change_what_acting_reads(key, tmp_path):
    assert_as_single_steps(Biased, Meddles, tmp_path, least=5, env_args={"key": key})
    assert SHARED["bias"] == (key == "bias")


def test_an_environment_that_changes_nothing_never_has_the_guards_asked_between_steps(tmp_path):
    with counted() as counts, mock.patch.object(stretches, "Stretch", wraps=Stretch) as made:
        train("ppo", "CartPole-v1", tmp_path / "run")
    assert sum(counts) >= 190
    assert all(sentinel for *_, sentinel in (call.args for call in made.call_args_list))


def hooked(base, name):
    calls = []

    def hook(self, *arguments):
        calls.append(self.steps)
        return getattr(base, name)(self, *arguments)

    return type("Hooked", (base,), {name: hook}), calls


@pytest.mark.slow
@pytest.mark.parametrize("name", ["act", "observe", "store", "update"])
def test_a_subclass_that_hooks_each_step_sees_each(name, tmp_path):
    agent, calls = hooked(extend.PPO, name)
    train(agent, Drift, tmp_path / "run", steps=30)
    assert len(calls) == 15


@pytest.mark.slow
def test_so_does_a_patched_class_a_reward_model_and_a_component(tmp_path):
    seen = []

    class Counts(extend.RewardModel):
        def rewards(self, transition, rewards):
            seen.append("model")
            return rewards

    class Watches(extend.Component):
        def store(self, step):
            seen.append("component")

    class Child(Watches):
        def store(self, step):
            super().store(step)

        def store_stretch(self, steps):
            pass

    class WithModel(extend.PPO):
        def reward_models(self):
            return {"counts": Counts()}

    class WithComponent(extend.PPO):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.watches = Child(self)

    store = extend.Rollout.store
    with mock.patch.object(extend.Rollout, "store", lambda *given: (seen.append("patch"), store(*given))):
        train("ppo", Drift, tmp_path / "patch", steps=30)
    train(WithModel, Drift, tmp_path / "model", steps=30)
    train(WithComponent, Drift, tmp_path / "component", steps=30)
    assert seen == ["patch"] * 15 + ["model"] * 15 + ["component"] * 15


class Reads(extend.SAC):
    def learn(self):
        with_actor = self.metrics.latest.get("q_value", 0) < 0
        self.traced(self.gradient_step, self.reward_scale.add_to(self.replay.sample()), with_actor)


class Branches(extend.SAC):
    def learn(self):
        rows = self.reward_scale.add_to(self.replay.sample())
        if self.traced(self.gradient_step, rows, False)["q_value"] < 0:
            self.traced(self.gradient_step, rows, True)


class Shrinks(extend.SAC):
    def learn(self):
        self.traced(self.gradient_step, self.reward_scale.add_to(self.replay.sample()), True)
        if self.updates % 7 == 0:
            self.policy.log_temperature.data.mul_(0.9)


class Counts(extend.SAC):
    def loss(self, batch):
        return {"td": super().loss(batch)["td"] / (1 + self.updates)}


class Twice(extend.SAC):
    def learn(self):
        rows = self.reward_scale.add_to(self.replay.sample())
        for with_actor in (False, self.steps > 100):
            self.traced(self.gradient_step, rows, with_actor)


class Overlaps(extend.SAC):
    def learn(self):
        first = self.reward_scale.add_to(self.replay.sample(8))
        self.replay.sample(4)
        self.reward_scale.add_to(self.replay.sample(8))
        self.traced(self.gradient_step, first, True)


class Doubles(extend.SAC):
    def loss(self, batch):
        return {"td": super().loss(batch)["td"].double()}


class Bonus(extend.Component):
    def store(self, step):
        step.reward = step.reward + 1

    def store_stretch(self, steps):
        steps.reward = steps.reward + 1


class PaysEarly(extend.SAC):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.bonus = Bonus(self)
        self.components.insert(self.components.index(self.replay), self.components.pop())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "least"),
    [(Overlaps, 0), (Doubles, 50), (PaysEarly, 0), (Reads, 0), (Branches, 0), (Shrinks, 20), (Counts, 0), (Twice, 50)],
)
def test_an_update_that_needs_python_gets_it(agent, least, tmp_path):
    assert_as_single_steps(agent, Drift, tmp_path, least=least, steps=240, actor_sizes=(8,), n_atoms=11, train_freq=2)


class Pays(extend.PPO):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.bonus = Bonus(self)
        self.components.insert(self.components.index(self.rollout), self.components.pop())

    def choose(self, observation, noise):
        action, notes = super().choose(observation, noise)
        return action, notes | {"wide": action.double().sum(1)}


@pytest.mark.slow
def test_a_users_component_and_a_float64_note_join_a_stretch(tmp_path):
    assert_as_single_steps(Pays, Drift, tmp_path)


class Blows(extend.SAC):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.fuse = torch.tensor(60.0)

    def loss(self, batch):
        return {"td": super().loss(batch)["td"] / self.fuse.sub_(1)}


class Strays(Blows):
    def loss(self, batch):
        return {"td": extend.SAC.loss(self, batch)["td"] * torch.ones(61)[60 - self.fuse.sub_(1).long()[None]].sum()}


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "cause"), [(Blows, "the loss or its gradient"), (Strays, "index out of range")])
def test_an_update_that_fails_stops_a_stretch(agent, cause, tmp_path):
    with counted() as counts, pytest.raises(RunError, match=cause):
        train(agent, Drift, tmp_path / "run", actor_sizes=(8,), n_atoms=11, train_freq=2)
    assert sum(counts) > 30

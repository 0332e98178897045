"""Where rewards are rare a scout finds them, and where they are not it changes nothing."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_run, collect, make_agent, table

import reverie
from reverie import extend
from reverie.agents.components.acting import Acting
from reverie.agents.components.scouting.cells import SURVEYED_CELLS, Cells
from reverie.agents.components.scouting.chart import NOVELTY, PRIZE, UNCHARTED, Chart
from reverie.agents.components.scouting.prizes import Prizes
from reverie.agents.components.scouting.scout import OUT
from reverie.agents.components.scouting.survey import SURVEYED_STEPS, Survey
from reverie.agents.ppo.config import PPOConfig
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout
from reverie.envs.spaces import describe_env

CODE = np.random.default_rng(5).integers(3, size=14)
TAKEN = []


class Lock(gym.Env):
    """Only one sequence of moves pays, and any other move ends the episode."""

    observation_space = spaces.Discrete(len(CODE) + 1)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, self.info()

    def info(self):
        return {}

    def step(self, action):
        is_right = action == CODE[self.place]
        self.place += is_right
        is_open = self.place == len(CODE)
        return self.place, float(is_open), is_open or not is_right, False, self.info()


class MaskedLock(Lock):
    def info(self):
        return {"action_mask": np.arange(3) != (CODE[self.place % len(CODE)] + 1) % 3}

    def step(self, action):
        assert self.info()["action_mask"][action]
        return super().step(action)


class Far(gym.Env):
    """Effort costs, and the goal is too far for a random walk."""

    observation_space = spaces.Box(-60, 60, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = self.np_random.normal(size=1).astype(np.float32), 0
        TAKEN.append(None)
        return self.place.copy(), {}

    def step(self, action):
        TAKEN.append(float(action[0]))
        self.place, self.t = (self.place + action).clip(-10, 60), self.t + 1
        has_arrived = bool(self.place[0] > 40)
        return self.place.copy(), 10 * has_arrived - 0.01 * float(action[0]) ** 2, has_arrived, self.t == 100, {}


class Serve(gym.Env):
    """Nothing moves until the ball is served, which is punished."""

    observation_space = spaces.Box(0, 1, (5, 5, 1))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros((5, 5, 1), np.float32), {}

    def step(self, action):
        TAKEN.append(int(action))
        return np.zeros((5, 5, 1), np.float32), -float(action), False, False, {}


class Paid(Serve):
    """A still screen, on which one step in ten pays something."""

    t = 0

    def step(self, action):
        self.t += 1
        return super().step(action)[0], -self.np_random.random() * (self.t % 10 == 0), False, False, {}


SETTINGS = {
    "ppo": {"n_steps": 32, "batch_size": 128, "n_epochs": 4},
    "rainbow": {"hidden_sizes": (32,), "batch_size": 16},
    "sac": {"hidden_sizes": (16,), "actor_sizes": (16,), "batch_size": 8, "train_freq": 50},
    "storm": {"width": 8, "hidden_sizes": (8,), "batch_size": 2, "imagination_batch_size": 2, "train_freq": 500},
}


def train(agent, env, out, steps, **settings):
    usual = {"eval_every": 0, "threads": 1, "quiet": True, "seed": 0, "log_every": 256}
    own = SETTINGS[agent if isinstance(agent, str) else "ppo"]
    return reverie.train(agent, env, out=out, steps=steps, **(usual | own | settings))


def scouted(run):
    return max(float(row.get("scouted_steps") or 0) for row in table(run))


def opens(run):
    policy, env = reverie.load(run), Lock()
    observation, is_over = env.reset()[0], False
    while not is_over:
        observation, reward, is_over, _, _ = env.step(policy(observation))
    return reward == 1


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "rainbow"])
def test_one_long_sequence_is_found_and_learned(agent, tmp_path):
    train(agent, Lock, tmp_path / "on", 20_000)
    train(agent, Lock, tmp_path / "off", 20_000, scout="off")
    assert opens(tmp_path / "on")
    assert not opens(tmp_path / "off")


def test_the_log_holds_only_the_policys_own_episodes(tmp_path):
    prizes = []

    class Counted(Lock):
        def step(self, action):
            found = super().step(action)
            prizes.append(found[1])
            return found

    train("ppo", Counted, tmp_path, 5000, learning_rate=1e-9)
    assert sum(prizes) > 5
    assert {float(row["episode_return"]) for row in table(tmp_path)} == {0}


class FiveLives(gym.Env):
    """Each lasts ten steps, and nothing pays."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.t += 1
        return self.np_random.random(2, np.float32), 0.0, self.t == 50, False, {"life_lost": self.t % 10 == 0}


def test_a_turn_outlasts_a_lost_life_so_that_the_policy_has_whole_games(tmp_path):
    lives = {"life_loss_ends_episode": True, "life_loss_keeps_memory": True}
    train("rainbow", FiveLives, tmp_path, 4000, num_envs=1, train_freq=100, **lives)
    assert scouted(tmp_path) >= 500
    assert 50 * int(table(tmp_path)[-1]["episodes"]) >= 4000 - scouted(tmp_path) - 50


def test_a_far_goal_is_found_despite_the_cost_of_effort(tmp_path):
    TAKEN.clear()
    train("sac", Far, tmp_path, 6000, max_change=[0.5])
    episodes = np.split(np.array(TAKEN, float), np.flatnonzero([each is None for each in TAKEN]))
    assert sum(np.nansum(each) > 37 for each in episodes) >= 3
    assert np.nanmax(np.abs(np.diff(np.array(TAKEN, float)))) <= 0.5 + 1e-6


@pytest.mark.parametrize("agent", ["ppo", pytest.param("storm", marks=pytest.mark.slow)])
def test_it_keeps_to_masks(agent, tmp_path):
    train(agent, MaskedLock, tmp_path, 3000, action_mask=True)
    assert scouted(tmp_path) > 100


@pytest.mark.parametrize(("agent", "env"), [("ppo", "CartPole-v1"), ("sac", "Pendulum-v1"), ("rainbow", Paid)])
def test_frequent_rewards_leave_a_run_as_it_was(agent, env, tmp_path):
    for scout in ("auto", "off"):
        train(agent, env, tmp_path / scout, 2600, scout=scout, **({"train_freq": 50} if agent != "ppo" else {}))
    assert not scouted(tmp_path / "auto")
    ours, theirs = (reverie.load(tmp_path / scout).module.state_dict() for scout in ("auto", "off"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("step", [512, pytest.param(1536, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("agent", "env"), [("ppo", Lock), *(pytest.param(name, Far, marks=pytest.mark.slow) for name in ("sac", "storm"))]
)
def test_a_resumed_run_scouts_as_an_unbroken_one(agent, env, step, tmp_path):
    train(agent, env, tmp_path / "whole", 4096)
    assert not train(agent, env, tmp_path / "broken", 4096, on_metrics=lambda row: row["step"] >= step).finished
    reverie.resume(tmp_path / "broken", quiet=True)
    assert scouted(tmp_path / "whole")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_run_that_is_made_longer_gets_its_scout_back(tmp_path):
    train("ppo", Lock, tmp_path, 1536)
    assert not scouted(tmp_path)
    reverie.resume(tmp_path, steps=4096, quiet=True)
    assert scouted(tmp_path) > 100


@pytest.mark.slow
def test_it_goes_out_again_when_the_policy_loses_the_prize(tmp_path):
    class Forgetful(extend.PPO):
        def learn(self):
            super().learn()
            if self.steps > 10_000:
                for parameter in self.policy.actor_head.parameters():
                    parameter.data.zero_()

    train(Forgetful, Lock, tmp_path, 24_000, scout="on")
    by_step = {int(row["step"]): float(row.get("scouted_steps") or 0) for row in table(tmp_path)}
    assert 0 < by_step[9216] == by_step[10_240] < by_step[20_480] - 1000


class SlowPole(Far):
    def step(self, action):
        observation, *_ = super().step(action)
        return observation, 1.0, self.t == 170, False, {}


def test_survival_pays_even_if_no_episode_ends_in_the_first_steps(tmp_path):
    train("ppo", SlowPole, tmp_path / "auto", 4096)
    assert not scouted(tmp_path / "auto")


def test_it_goes_out_when_told_to_despite_noisy_rewards(tmp_path):
    def noisy():
        return gym.wrappers.TransformReward(env := Lock(), lambda reward: reward + env.np_random.normal(0, 1e-3))

    for scout in ("auto", "on"):
        train("ppo", noisy, tmp_path / scout, 3072, scout=scout)
    assert not scouted(tmp_path / "auto")
    assert scouted(tmp_path / "on") > 200


def test_ppo_clones_the_scouts_rows_by_their_merit_whatever_their_advantage(tmp_path):
    seen = []

    class Watched(extend.PPO):
        def loss(self, batch):
            if (is_scouted := batch.rows.get("scouted")) is not None:
                seen.append([each.detach().clone() for each in (is_scouted, batch.rows.merit, batch.advantage)])
                assert torch.equal(batch.old_log_prob[is_scouted], batch.log_prob[is_scouted])
            return super().loss(batch)

    train(Watched, Lock, tmp_path, 4096, compiled=False)
    assert max(merit.max() for _, merit, _ in seen) == 1
    for is_scouted, merit, advantage in seen:
        assert torch.equal(advantage[is_scouted], merit[is_scouted])
        assert advantage[~is_scouted].sum() == pytest.approx(0, abs=1e-2)


def test_cells_leave_out_noise_and_jitter():
    generator, info = np.random.default_rng(0), describe_env(gym.make("CartPole-v1"))
    survey = Survey(ObservationLayout(info.observation_space), ActionLayout(info.action_space), 1)
    switch, smooth = generator.integers(2, size=SURVEYED_STEPS), np.linspace(0, 1, SURVEYED_STEPS)
    survey.vectors[:, 0] = np.column_stack([switch + 0.01 * NOISE, EFFORT, smooth, np.ones(SURVEYED_STEPS)])
    survey.fingerprints[:, 0] = np.arange(SURVEYED_STEPS)
    cells = Cells(4)
    cells.fit(survey)
    names = {cells.name_of({"vector": survey.vectors[:-1, 0]}, row) for row in range(SURVEYED_STEPS - 1)}
    assert len(names) == 2 * SURVEYED_CELLS


def surveyed(env):
    """The scout of a PPO that has just watched its first steps."""
    agent, pool = make_agent(extend.PPO, PPOConfig(n_steps=2000), env, num_envs=1, compiled=False)
    collect(agent, pool, SURVEYED_STEPS)
    return agent.scout


class Room(gym.Env):
    """Next to its corner is an exit, which pays a little and can be entered from four sides."""

    observation_space = spaces.Box(0, 11, (2,))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = np.zeros(2, np.float32), 0
        return self.observe(), {}

    def observe(self):
        return self.place.copy()

    def step(self, action):
        self.place[action % 2] = np.clip(self.place[action % 2] + (1 if action < 2 else -1), 0, 11)
        self.t += 1
        has_left = self.place.tolist() == [1, 1]
        return self.observe(), 0.01 * has_left, has_left, self.t == 200, {}


class TimedRoom(Room):
    observation_space = spaces.Box(0, 11, (3,))

    def observe(self):
        return np.float32([*self.place, self.t / 200])

    def step(self, action):
        return super().step(action)[0], 0.0, False, self.t == 200, {}


def test_a_lure_is_one_place_from_whichever_side_it_is_entered():
    assert surveyed(Room).phase == OUT


def test_cells_leave_out_a_clock_until_they_shrink():
    turns = surveyed(TimedRoom).turns
    cells, early_late_and_elsewhere = (
        turns.walker.cells,
        {"vector": np.float32([[2, 3, 0.1], [2, 3, 0.9], [3, 3, 0.1]])},
    )
    early, late, elsewhere = (cells.name_of(early_late_and_elsewhere, row) for row in range(3))
    assert turns.world_is_small
    assert early == late != elsewhere
    cells.shrink()
    assert len({cells.name_of(early_late_and_elsewhere, row) for row in range(3)}) == 3


def test_a_count_of_steps_stays_in_the_cells_of_a_world_that_is_small_with_it():
    class Corridor(Room):
        def step(self, action):
            self.place += 1
            return self.observe(), 0.0, False, self.place[0] == 11, {}

    assert not surveyed(Corridor).turns.walker.cells.can_shrink


@pytest.mark.parametrize(("idle", "is_rare"), [(0, True), (-1, True), (1, False)])
def test_fuel_is_a_usual_cost_of_a_choice(idle, is_rare):
    class Boat(Room):
        def step(self, action):
            return self.np_random.random(2, np.float32), idle - 0.001 * action, False, False, {}

    scout = surveyed(Boat)
    assert (scout.phase == OUT) == is_rare
    if is_rare:
        found = scout.turns.prizes.surprises(np.float32([[3], [3]]), idle - 0.003 + np.arange(2), np.zeros(2, bool))
        assert found == pytest.approx([0, 0.997])


def test_being_spared_a_cost_is_no_prize():
    class Locked(Room):
        def step(self, action):
            return self.observe(), -10.0 * (action == 3), False, False, {}

    prizes = surveyed(Locked).turns.prizes
    found = prizes.surprises(np.float32([[3], [3], [3], [0]]), np.float64([-10, 0, -11, 1]), np.zeros(4, bool))
    assert found.tolist() == [0, 0, -1, 1]


def test_fuel_does_not_make_a_lure_look_like_frequent_prizes():
    class Fountain(Room):
        def step(self, action):
            observation, reward, *_, info = super().step(action)
            return observation, reward - 0.001 * (action < 2), False, self.t == 20, info

    scout = surveyed(Fountain)
    assert scout.phase == OUT
    assert scout.turns.prizes.costs == pytest.approx([0.001, 0.001, 0, 0])


def test_a_blank_final_observation_does_not_make_the_world_small():
    class Bandit(Room):
        def observe(self):
            return self.np_random.random(2, np.float32)

        def step(self, action):
            return np.zeros(2, np.float32), float(action == 0), True, False, {}

    assert surveyed(Bandit).phase != OUT


def test_a_blank_final_observation_does_not_widen_the_cells():
    class Far(Room):
        observation_space = spaces.Box(0, 200, (2,))

        def observe(self):
            return 100 + self.place

        def step(self, action):
            self.place[action % 2] += (1 if action < 2 else -1) * self.np_random.random()
            self.t += 1
            return self.observe() * (self.t < 100), 0.0, self.t == 100, False, {}

    assert surveyed(Far).turns.walker.cells.widths.max() < 10


class Hurried(Room):
    def step(self, action):
        self.place[action % 2] = np.clip(self.place[action % 2] + (1 if action < 2 else -1), 0, 3)
        return self.observe(), -1.0, bool(self.place.min() == 3), False, {}


class TimedMarsh(TimedRoom):
    def step(self, action):
        _, _, *rest = super().step(action)
        np.minimum(self.place, 3, out=self.place)
        return self.observe(), -float(self.place[0] < 2), *rest


@pytest.mark.parametrize("env", [Hurried, TimedMarsh])
def test_it_goes_in_from_a_small_world_whose_costs_show_the_way(env, tmp_path):
    train("ppo", env, tmp_path, 10_000)
    assert scouted(tmp_path) < 1500


def test_it_has_its_share_of_many_environments_and_the_progress_says_so(tmp_path, capsys):
    train("ppo", Lock, tmp_path, 24_000, num_envs=64, batch_size=2048, n_epochs=1, quiet=False)
    assert scouted(tmp_path) > 3000
    assert f"{scouted(tmp_path):,.0f} steps scouted" in capsys.readouterr().out


@pytest.mark.parametrize(("penalty", "goes_on"), [(0, True), (1, False)])
def test_it_gives_up_on_an_explored_world_only_if_there_is_something_else_to_learn(penalty, goes_on, tmp_path):
    class Bare(Lock):
        def step(self, action):
            return int(action), -float(penalty * (self.np_random.random() < 0.5)), False, True, {}

    train("ppo", Bare, tmp_path, 4096)
    assert (scouted(tmp_path) > 500) == goes_on


class Shielded(extend.PPO):
    def choose(self, observation, noise):
        action, notes = super().choose(observation, noise)
        return torch.zeros_like(action), notes


class Shy(extend.PPO):
    def estimate(self, steps):
        super().estimate(steps)
        steps.advantage = steps.advantage - 1


@pytest.mark.parametrize("agent", [Shielded, Shy])
def test_an_agents_own_actions_or_advantages_are_passed_over_only_if_asked(agent, tmp_path):
    train(agent, Lock, tmp_path / "auto", 2600)
    train(agent, Lock, tmp_path / "on", 2600, scout="on")
    assert not scouted(tmp_path / "auto")
    assert scouted(tmp_path / "on")


@pytest.mark.parametrize("machine", [{"hardware": True}, {"control_period": 0.001}])
def test_it_never_drives_a_machine(machine, tmp_path):
    with pytest.raises(InputError, match="scout"):
        train("sac", Far, tmp_path / "refused", 4, scout="on", **machine)
    train("sac", Far, tmp_path / "run", 4, learning_starts=2, **machine)
    assert 'scout = "off"' in (tmp_path / "run" / "config.toml").read_text()


@pytest.mark.parametrize(("agent", "env"), [("sac", Far), ("rainbow", Serve)])
def test_a_simulators_run_leaves_its_scout_behind_on_a_machine(agent, env, tmp_path):
    with mock.patch.object(Acting, "replace", autospec=True, side_effect=Acting.replace) as replace:
        settings = {"num_envs": 1, "train_freq": 50, "learning_starts": 100}
        train(agent, env, tmp_path, 2600, on_metrics=lambda row: row["step"] >= 1024, **settings)
        assert replace.called
        replace.reset_mock()
        reverie.resume(tmp_path, hardware=True, quiet=True, on_metrics=lambda row: row["step"] >= 1280)
    assert not replace.called


def test_a_policy_that_stalls_is_moved_on(tmp_path):
    serves = {}
    for scout in ("auto", "off"):
        TAKEN.clear()
        greedy = {"learning_starts": 50, "exploration_fraction": 0.01, "num_envs": 1}
        train("rainbow", Serve, tmp_path / scout, 600, scout=scout, **greedy)
        serves[scout] = sum(TAKEN[300:])
    assert serves["off"] < 5
    assert serves["auto"] >= 8


def every(period, value=1.0):
    return value * (np.arange(SURVEYED_STEPS) % period == period - 1)


NEVER = every(2000)
NOISE = np.random.default_rng(0).normal(size=SURVEYED_STEPS)
EFFORT = np.random.default_rng(1).uniform(-1, 1, SURVEYED_STEPS).astype(np.float32)
# The rewards, the terminations, how many observations there are, and whether that gives enough to go by.
SURVEYS = {
    "nothing": (NEVER, every(50), 1000, False),
    "a cost of time": (NEVER - 1, NEVER, 1000, False),
    "a cost of effort, and one goal": (every(900, 100) - 0.1 * EFFORT**2, every(900), 1000, False),
    "a cost of force": (-0.1 * np.abs(EFFORT), NEVER, 1000, False),
    "a constant wage": (NEVER + 7, NEVER, 1000, False),
    "small costs in a small world": (-0.001 * (NOISE > 0), every(20), 100, False),
    "a lure in one place": (every(10, 0.01), NEVER, 10, False),
    "survival": (NEVER + 1, every(20), 1000, True),
    "a goal that is often met": (NEVER - 1, every(20), 1000, True),
    "frequent crashes": (-every(20), every(20), 1000, True),
    "a dense cost": (-np.abs(NOISE), NEVER, 1000, True),
    "a dense cost in a small world": (-np.abs(NOISE), NEVER, 30, True),
    "points in many places": (every(20), NEVER, 31, True),
}


@pytest.mark.parametrize("scale", [1e-4, 300])
@pytest.mark.parametrize("name", SURVEYS)
def test_a_survey_tells_rare_rewards_from_frequent_ones(name, scale):
    rewards, terminated, places, is_enough = SURVEYS[name]
    info = describe_env(Far())
    survey = Survey(ObservationLayout(info.observation_space), actions := ActionLayout(info.action_space), 1)
    survey.rewards[:, 0], survey.terminated[:, 0], survey.actions[:, 0, 0] = scale * rewards, terminated, EFFORT
    survey.fingerprints[:, 0] = survey.next_fingerprints[:, 0] = np.arange(SURVEYED_STEPS) % places
    assert Prizes(actions).fit(survey) == is_enough


def test_routes_lead_to_the_least_tried_option_and_to_the_best_prize():
    chart = Chart(2)
    first, second, third = (chart.cell_for(name, None) for name in (7, 8, 9))
    chart.add(first, 0, 0.1, UNCHARTED)
    chart.add(first, 1, 0, second)
    chart.add(second, 0, 0, first)
    chart.add(second, 1, 0, third)
    chart.add(third, 0, 2, UNCHARTED)
    assert chart.worth(NOVELTY, first) == pytest.approx([0.25, 0.99**2])
    assert chart.worth(PRIZE, first) == pytest.approx([0.1, 2 * 0.99**2])

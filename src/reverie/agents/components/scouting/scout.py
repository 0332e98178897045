"""Decides when a run needs its scout, which episodes the scout plays, and when it is done."""

import math
from typing import TYPE_CHECKING

import numpy as np

from reverie.agents.components.component import Component, Step
from reverie.agents.components.rollout import Rollout, Steps
from reverie.agents.components.scouting.cells import Cells
from reverie.agents.components.scouting.chart import NOVELTY, PRIZE, UNCHARTED
from reverie.agents.components.scouting.prizes import Prizes
from reverie.agents.components.scouting.survey import SURVEYED_STEPS, Survey
from reverie.agents.components.scouting.trail import Trail
from reverie.agents.components.scouting.walker import Walker
from reverie.core.errors import InputError
from reverie.core.observations import Observations
from reverie.core.state import State, keys
from reverie.core.transition import Transition

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

MOST_ENVS = 8  # that it watches and plays in
LONGEST_TURN = 1000  # steps, where an episode lasts longer
LATEST_SHARE = 0.5  # of the run
LATEST_SHARE_AS_A_GUIDE = 0.9  # while it gets the best prize more often than the policy
LEAST_DROUGHT = 2000  # steps without that prize, after which the policy has lost it
MOST_STEPS = 200_000
ENOUGH_FINDS = 10  # turns in which the policy itself got the best prize
CAUGHT_UP = 0.95  # of the scout's own rate of getting it
_SHARE_IN_A_DROUGHT, _SHARE = 0.8, 0.5  # of the steps, before and after a first prize
_STALE_IN_A_DROUGHT, _STALE = 1e-4, 0.05  # the novelty within reach, below which the world counts as explored
_FORGETTING = 0.1
_POLICY = -1  # in place of an aim
# It is returning while its last episodes end, and resting if it may yet go out again.
SURVEYING, OUT, RETURNING, RESTING, DONE = range(5)


def _acts_as(agent: "Algorithm", kind: "type[Algorithm]") -> bool:
    names = ("policy_class", "act", "choose", "choose_at_random", "notes_for", "reward_models")
    return all(getattr(type(agent), name) is getattr(kind, name) for name in names)


class Scout(Component):
    """Watches a run's first steps. If their rewards give nothing to go by, it takes turns with the policy.

    In its turns it seeks what it has tried least, and once it has found a prize, it shows the way there. The agent
    learns from those steps as from its own.
    """

    stored_keys = keys(
        *("phase", "steps", "survey", "prizes", "walker", "trail", "world_is_small", "rests", "is_explored"),
        *("best_prize", "finds", "reliability", "policy_reliability", "owed_steps", "latest_aim"),
        *("policy_turn_length", "watch_left", "has_seen_prize"),
        *("aims", "turn_lengths", "has_found", "has_aided"),
    )
    metric_names = ("scouted_steps",)

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        setup = agent.setup
        self.envs = envs = min(setup.num_envs, MOST_ENVS)
        self.phase = SURVEYING
        self.survey = Survey(setup.observations, setup.actions, envs)
        self.prizes = Prizes(setup.actions)
        self.walker = Walker(setup.actions, Cells(self.survey.vectors.shape[2]), envs, setup.generator("scouting"))
        rollout = next((each for each in agent.components if isinstance(each, Rollout)), None)
        self.trail = Trail(rollout, envs) if rollout else None
        self.reliability = 0.0  # the share of its latest turns at showing the way that got there
        self.policy_reliability = self.policy_turn_length = 0.0
        self.watch_left = 0  # steps of each environment
        self.has_seen_prize = False  # in this watch
        self.world_is_small = False
        self.rests = False  # the environments spend a step on each reset
        self.is_explored = False
        self.best_prize = 0.0
        self.finds = 0
        self.steps = 0
        self.owed_steps = 0.0  # to the scout, by its share
        self.latest_aim = PRIZE
        # Of each environment's turn:
        self.aims = np.full(envs, _POLICY)
        self.turn_lengths = np.zeros(envs, int)
        self.has_found = np.zeros(envs, bool)
        self.has_aided = np.zeros(envs, bool)  # of its episode, which may have several turns

    @classmethod
    def of(cls, agent: "Algorithm", kind: "type[Algorithm]") -> "Scout | None":
        """One for an agent with a `ScoutConfig`, if its setting says so. `kind` is the class that asks.

        With auto, a subclass that acts in its own way gets none, as it may be there to rule some actions out.
        """
        setting, setup = agent.config.scout, agent.setup
        if setting != "on":
            return cls(agent) if setting == "auto" and _acts_as(agent, kind) and not setup.keeps_tensors else None
        if setup.is_new and setup.drives_a_machine:
            raise InputError("A scout pushes towards the unknown, so it may not drive a machine. Pass --scout off.")
        if setup.keeps_tensors:
            raise InputError("A scout cannot play in a simulator that keeps its tensors on a GPU. Pass --scout off.")
        if LATEST_SHARE * setup.total_steps <= SURVEYED_STEPS:
            setup.warn(f"The scout first watches {SURVEYED_STEPS:,} steps, so it will not go out in so short a run.")
        return cls(agent)

    def add_to(self, steps: Steps) -> None:
        """For an agent with a `Rollout`, which must call this on each. One that it played in gets two columns.

        They are `scouted`, and `merit`: how much such a row's action deserves to be imitated, from 0 to 1.
        """
        assert self.trail
        self.trail.move_to(steps)

    # Acting

    def _steer(self, step: Step, observations: Observations) -> None:
        """Puts its own actions into the rows whose turn it has."""
        if self.phase != OUT:
            return
        for env in np.flatnonzero(self.turn_lengths == 0).tolist():
            self.aims[env] = self._next_aim(observations, env)
        if envs := np.flatnonzero(self.aims != _POLICY).tolist():
            rows = [self.walker.choose(observations, env, self.aims[env]) for env in envs]
            self.agent.acting.replace(step, envs, np.stack(rows))

    def _next_aim(self, observations: Observations, env: int) -> int:
        # Turns that are under way count too, or all environments would change sides together.
        playing = np.count_nonzero(self.aims != _POLICY)
        if self.owed_steps < 0 or playing >= self._share * self.envs:
            return _POLICY
        if (cell := self.walker.cell_at(observations, env)) != UNCHARTED:
            novelty = self.walker.chart.worth(NOVELTY, cell).max()
            self.is_explored = bool(novelty < (_STALE if self.best_prize else _STALE_IN_A_DROUGHT))
        if self.is_explored and not (self.best_prize or self.walker.cells.are_exact):
            self.is_explored = False
            self.walker.look_closer()
        shows_the_way = self.best_prize and not (self._may_hide_more and self.latest_aim == PRIZE)
        self.latest_aim = PRIZE if shows_the_way else NOVELTY
        return self.latest_aim

    @property
    def _share(self) -> float:
        return _SHARE if self.best_prize else _SHARE_IN_A_DROUGHT

    @property
    def _may_hide_more(self) -> bool:
        """A small world can be explored whole, and its first prize may be a lure."""
        return self.world_is_small and not (self.is_explored or self.walker.chart.is_full)

    def _take_aid(self, env: int) -> bool:
        """Whether it played any of the episode that has just ended there."""
        if env >= self.envs:
            return False
        has_aided, self.has_aided[env] = bool(self.has_aided[env]), False
        return has_aided

    # Watching

    def store(self, step: Step) -> None:
        """Surveys the step, or follows the turns."""
        if self.phase == DONE or self.agent.setup.drives_a_machine:
            self.phase = DONE
        elif self.phase == SURVEYING:
            self.survey.add(step.transition)
            self.rests |= step.transition.idle is not None
            self._judge_the_survey()
        elif self.phase == OUT:
            self._follow(step)
            if not self._is_needed():
                self._go_in()
        elif self.phase == RETURNING and not (self.has_aided.any() or (self.trail and self.trail.scouted.any())):
            self.phase = DONE if self._is_spent() else RESTING
            self._begin_watch()
        elif self.phase == RESTING:
            self._watch(step.transition, np.s_[None, : self.envs])

    def begin_stretch(self) -> int:
        """While it is out, steps are taken singly."""
        if self.phase == SURVEYING:
            return self.survey.steps_left
        if self.phase == RESTING:
            return self.watch_left
        return super().begin_stretch() if self.phase == DONE else 0

    def store_stretch(self, steps: Step) -> None:
        """Surveys or watches them."""
        if self.phase == SURVEYING:
            self.survey.add(steps.transition, is_stretch=True)
            self._judge_the_survey()
        elif self.phase == RESTING:
            self._watch(steps.transition, np.s_[:, : self.envs])

    def _judge_the_survey(self) -> None:
        if self.survey.steps_left:
            return
        if self.prizes.fit(self.survey):
            if self.agent.config.scout != "on":
                self.phase = DONE
                return
            self.prizes.discount(self.survey)
        self.phase = RESTING if self._is_late() else OUT
        self._begin_watch()
        self.world_is_small = self.survey.world_is_small
        self.walker.cells.fit(self.survey)
        self.turn_lengths[:] = self.survey.steps  # the policy's go on, as how they end may be all that it needs

    def _follow(self, step: Step) -> None:
        transition, envs = step.transition, self.envs
        self.rests |= transition.idle is not None
        terminated, ended = transition.terminated[:envs], (transition.terminated | transition.truncated)[:envs]
        surprises = self.prizes.surprises(transition.action[:envs], transition.reward[:envs], terminated)
        for env, surprise in enumerate(surprises.tolist()):
            if any(rows is not None and rows[env] for rows in (transition.idle, transition.lost)):
                self._drop_turn(env)
                continue
            self.prizes.note(surprise, is_terminal=terminated[env])
            self.turn_lengths[env] += 1
            self.owed_steps += self._share
            if self.aims[env] != _POLICY:
                self.steps += 1
                self.owed_steps -= 1
                self.has_aided[env] = True
                self.walker.follow(transition, env, max(surprise, 0))
                if self.trail:
                    self.trail.mark(env, self.reliability * (self.aims[env] == PRIZE))
            if surprise > 0:
                self._note_prize(surprise, env)
            if ended[env] or self.turn_lengths[env] >= LONGEST_TURN:
                self._end_turn(env)
            if ended[env] and self.rests:
                self.turn_lengths[env] = -1  # no turn begins on the row that only resets

    def _note_prize(self, prize: float, env: int) -> None:
        if prize > 2 * self.best_prize:
            self.finds, self.policy_reliability = 0, 0.0
        self.best_prize = max(self.best_prize, prize)
        if 2 * prize < self.best_prize or self.has_found[env]:
            return
        self.has_found[env] = True
        if self.aims[env] == _POLICY:
            self.finds += 1
        elif self.trail:
            self.trail.mark(env, 1, self.turn_lengths[env])

    def _end_turn(self, env: int) -> None:
        has_found = float(self.has_found[env])
        if self.aims[env] == PRIZE:
            self.reliability += _FORGETTING * (has_found - self.reliability)
        elif self.aims[env] == _POLICY:
            self.policy_reliability += _FORGETTING * (has_found - self.policy_reliability)
            self.policy_turn_length += _FORGETTING * float(self.turn_lengths[env] - self.policy_turn_length)
        self._drop_turn(env)

    def _drop_turn(self, env: int) -> None:
        self.walker.stop(env)
        self.aims[env], self.turn_lengths[env], self.has_found[env] = _POLICY, 0, False

    def _go_in(self) -> None:
        self.phase = RETURNING
        for env in range(self.envs):
            self._drop_turn(env)

    def _begin_watch(self) -> None:
        """It lasts for about ten of the policy's finds."""
        usual_wait = self.policy_turn_length / max(self.policy_reliability, _FORGETTING)
        self.watch_left = math.ceil(max(ENOUGH_FINDS * usual_wait, LEAST_DROUGHT) / self.envs)
        self.has_seen_prize = False

    def _watch(self, transition: Transition, rows: tuple[slice | None, slice]) -> None:
        """Goes out again if the policy has stopped finding the best prize. `rows` gives [steps, envs]."""
        rewards, actions = transition.reward[rows], transition.action[rows]
        if self.best_prize and not self.has_seen_prize:
            flat = actions.reshape(rewards.size, -1), rewards.ravel(), transition.terminated[rows].ravel()
            is_best = 2 * self.prizes.surprises(*flat).reshape(rewards.shape) >= self.best_prize
            for no_step in (transition.idle, transition.lost):
                is_best &= True if no_step is None else ~no_step[rows]
            self.has_seen_prize = bool(is_best.any())
        self.watch_left -= len(rewards)
        if self.watch_left:
            return
        if not self.has_seen_prize:
            self.finds, self.policy_reliability = 0, 0.0
        self._begin_watch()
        if self._is_needed():
            self.phase = OUT

    def _is_late(self) -> bool:
        latest = LATEST_SHARE_AS_A_GUIDE if self.reliability > self.policy_reliability else LATEST_SHARE
        return bool(self.agent.setup.share_of_run(self.agent.steps) >= latest)

    def _is_spent(self) -> bool:
        return self.steps >= MOST_STEPS or self.prizes.do_guide or (self.is_explored and not self.best_prize)

    def _is_needed(self) -> bool:
        has_caught_up = self.finds >= ENOUGH_FINDS and self.policy_reliability >= CAUGHT_UP * self.reliability
        return not (self._is_late() or self._is_spent() or (has_caught_up and not self._may_hide_more))

    def abandon(self, env: int, observations: Observations) -> None:
        """Its turn ends too."""
        if env < self.envs:
            self._drop_turn(env)
            self.has_aided[env] = False

    def take_metrics(self) -> dict[str, float]:
        """How many steps it has played."""
        return {"scouted_steps": self.steps} if self.steps else {}

    def get_state(self) -> State:
        """Only what its phase needs."""
        state = super().get_state()
        needed = state.keys() - {"survey"}
        if self.phase == SURVEYING:
            needed = {"phase", "survey", "rests"}
        elif self.phase == DONE:
            needed = {"phase", "steps"}
        return {key: value for key, value in state.items() if key in needed}

    def set_state(self, state: State) -> None:
        """It goes out again in a run that has been made longer."""
        super().set_state(super().get_state() | state)
        if self.phase in (RETURNING, RESTING) and self._is_needed():
            self.phase = OUT

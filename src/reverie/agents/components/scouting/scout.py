"""Decides whether a run has a scout, and when that goes out and comes back in."""

import math
from typing import TYPE_CHECKING

import numpy as np

from reverie.agents.components.component import Component, Step
from reverie.agents.components.rollout import Rollout, Steps
from reverie.agents.components.scouting.cells import Cells
from reverie.agents.components.scouting.prizes import Prizes
from reverie.agents.components.scouting.survey import SURVEYED_STEPS, Survey
from reverie.agents.components.scouting.trail import Trail
from reverie.agents.components.scouting.turns import ENOUGH_FINDS, Turns
from reverie.agents.components.scouting.walker import Walker
from reverie.core.errors import InputError
from reverie.core.observations import Observations
from reverie.core.state import State, keys
from reverie.core.transition import Transition
from reverie.core.user_code import overrides

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

MOST_ENVS = 128  # that it plays in
MOST_SURVEYED_ENVS = 8  # with more, it would see only the starts of episodes
LATEST_SHARE = 0.5  # of the run
LATEST_SHARE_AS_A_GUIDE = 0.9  # while it gets the best prize more often than the policy
LEAST_DROUGHT = 2000  # steps without that prize, after which the policy has lost it
MOST_STEPS = 200_000
# It is returning while its last episodes end, and resting if it may yet go out again.
SURVEYING, OUT, RETURNING, RESTING, DONE = range(5)
_WAYS_TO_ACT = ("policy_class", "act", "choose", "choose_at_random", "notes_for", "reward_models")


class Scout(Component):
    """Watches a run's first steps. If their rewards give nothing to go by, it takes turns with the policy.

    In its turns it seeks what it has tried least, and once it has found a prize, it shows the way there.
    """

    stored_keys = keys("phase", "steps", "survey", "turns", "watch_left", "has_seen_prize")
    metric_names = ("scouted_steps",)

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        setup = agent.setup
        self.envs = envs = min(setup.num_envs, MOST_ENVS)
        self.phase = SURVEYING
        self.steps = 0
        self.survey = Survey(setup.observations, setup.actions, min(envs, MOST_SURVEYED_ENVS))
        walker = Walker(setup.actions, Cells(self.survey.vectors.shape[2]), envs, setup.generator("scouting"))
        rollout = next((each for each in agent.components if isinstance(each, Rollout)), None)
        self.turns = Turns(Prizes(setup.actions), walker, Trail(rollout, envs) if rollout else None, envs)
        self.watch_left = 0  # steps of each environment
        self.has_seen_prize = False  # in this watch

    @classmethod
    def of(cls, agent: "Algorithm", kind: "type[Algorithm]", *methods: str) -> "Scout | None":
        """One for an agent with a `ScoutConfig`, if its setting says so. `kind` is the class that asks.

        With auto, a subclass that acts in its own way gets none, as it may be there to rule some actions out.
        Nor does one that overrides any of the other `methods`, whose work a scout would undo.
        """
        setting, setup = agent.config.scout, agent.setup
        if setting != "on":
            is_stock = not overrides(agent, kind, *_WAYS_TO_ACT, *methods)
            return cls(agent) if setting == "auto" and is_stock and not setup.keeps_tensors else None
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
        assert self.turns.trail
        self.turns.trail.move_to(steps)

    def _steer(self, step: Step, observations: Observations) -> None:
        if self.phase == OUT and (rows := self.turns.choose(observations)):
            self.agent.acting.replace(step, [*rows], np.stack([*rows.values()]))

    def _take_aid(self, env: int) -> bool:
        if env >= self.envs:
            return False
        has_aided, self.turns.has_aided[env] = bool(self.turns.has_aided[env]), False
        return has_aided

    def store(self, step: Step) -> None:
        """Surveys the step, follows the turns, or watches the policy."""
        if self.phase == DONE or self.agent.setup.drives_a_machine:
            self.phase = DONE
        elif self.phase == SURVEYING:
            self.survey.add(step.transition)
            self._judge_the_survey()
        elif self.phase == OUT:
            self.steps += self.turns.follow(step.transition)
            if not self._is_needed():
                self._go_in()
        elif self.phase == RESTING:
            self._watch(step.transition, np.s_[None, : self.envs])
        elif not (self.turns.has_aided.any() or (self.turns.trail and self.turns.trail.scouted.any())):
            self.phase = DONE if self._is_spent() else RESTING
            self._begin_watch()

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
        survey, turns = self.survey, self.turns
        if survey.steps_left:
            return
        if turns.prizes.fit(survey):
            if self.agent.config.scout != "on":
                self.phase = DONE
                return
            turns.prizes.discount(survey)
        self.phase = RESTING if self._is_late() else OUT
        self._begin_watch()
        turns.world_is_small = survey.world_is_small
        turns.walker.cells.fit(survey)
        turns.lengths[:] = survey.steps  # the policy's go on, as how they end may be all that it needs

    def _go_in(self) -> None:
        self.phase = RETURNING
        for env in range(self.envs):
            self.turns.drop(env)

    def _begin_watch(self) -> None:
        drought = max(ENOUGH_FINDS * self.turns.usual_wait, LEAST_DROUGHT)
        self.watch_left = math.ceil(drought / min(self.envs, MOST_SURVEYED_ENVS))
        self.has_seen_prize = False

    def _watch(self, transition: Transition, rows: tuple[slice | None, slice]) -> None:
        """Goes out again if the policy has stopped finding the best prize. `rows` gives [steps, envs]."""
        turns, rewards = self.turns, transition.reward[rows]
        if turns.best_prize and not self.has_seen_prize:
            actions, terminated = transition.action[rows].reshape(rewards.size, -1), transition.terminated[rows].ravel()
            is_best = 2 * turns.prizes.surprises(actions, rewards.ravel(), terminated) >= turns.best_prize
            self.has_seen_prize = bool((is_best & ~transition.void[rows].ravel()).any())
        self.watch_left -= len(rewards)
        if self.watch_left:
            return
        if not self.has_seen_prize:
            turns.forget_finds()
        self._begin_watch()
        if self._is_needed():
            self.phase = OUT

    def _is_late(self) -> bool:
        is_ahead = self.turns.reliability > self.turns.policy_reliability
        share = self.agent.setup.share_of_run(self.agent.steps)
        return bool(share >= (LATEST_SHARE_AS_A_GUIDE if is_ahead else LATEST_SHARE))

    def _is_spent(self) -> bool:
        """With nothing at all to learn from, it goes on in an explored world, as a prize may depend on the time."""
        turns = self.turns
        has_only_penalties = turns.is_explored and not turns.best_prize and turns.prizes.has_penalties
        return self.steps >= MOST_STEPS or turns.prizes.do_guide or has_only_penalties

    def _is_needed(self) -> bool:
        return not (self._is_late() or self._is_spent() or self.turns.policy_has_caught_up)

    def abandon(self, env: int, observations: Observations) -> None:
        """Its turn ends too."""
        if env < self.envs:
            self.turns.drop(env)
            self.turns.has_aided[env] = False

    def take_metrics(self) -> dict[str, float]:
        """How many steps it has played."""
        return {"scouted_steps": self.steps} if self.steps else {}

    def get_state(self) -> State:
        """Only what its phase needs."""
        state = super().get_state()
        if self.phase != SURVEYING:
            del state["survey"]
        if self.phase in (SURVEYING, DONE):
            del state["turns"]
        return state

    def set_state(self, state: State) -> None:
        """It goes out again in a run that has been made longer."""
        super().set_state(super().get_state() | state)
        if self.phase in (RETURNING, RESTING) and self._is_needed():
            self.phase = OUT

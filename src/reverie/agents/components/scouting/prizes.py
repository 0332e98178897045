"""Tells a reward that is worth finding from what every step pays, such as a cost of time or of effort."""

import math

import numpy as np

from reverie.agents.components.scouting.survey import Survey
from reverie.core.actions import ActionLayout, scaling
from reverie.core.state import Stateful, keys

FREQUENT = 5  # steps of the survey
MANY_PLACES = 3  # a prize that is paid in fewer may be a lure
MOST_GRADES = 8  # more sizes of penalty than this say how near the goal is
_MOST_COSTED_CHOICES = 64  # combinations of them; the survey meets each of more too seldom
_ROUNDING = 1e-5  # of the usual reward's size


def _are_common(places: np.ndarray) -> bool:
    """Whether steps that arrived at these came often, and in more places than a lure has."""
    return len(places) >= FREQUENT and len(np.unique(places)) >= MANY_PLACES


class Prizes(Stateful):
    """A prize is what a step pays beyond the usual reward. So is a rare termination, where every step costs."""

    stored_keys = keys("weights", "costs", "tolerance", "ending_prize", "grades", "pays_survival")

    def __init__(self, actions: ActionLayout) -> None:
        self._continuous = slice(len(actions.choices), None)
        self._still = np.zeros(actions.size)  # the row that stands for an action of 0
        for path, leaf in actions.declared_parts:
            centre, scale, _ = scaling(leaf)
            self._still[actions.starts[path] :][: leaf.size] = -centre / np.where(scale > 0, scale, 1)
        self.pays_survival = False
        self.weights = np.zeros(2 + 2 * actions.continuous_size)  # the usual reward, and the cost of ‖a‖, |a| and a²
        self._choices = actions.choices if math.prod(actions.choices) <= _MOST_COSTED_CHOICES else []
        self.costs = np.zeros(math.prod(self._choices))  # of each combination of choices, beyond the cheapest one's
        self.tolerance = 0.0
        self.ending_prize = 0.0
        self.grades = np.zeros(MOST_GRADES + 1)  # the penalties that were met, and then zeros

    def fit(self, survey: Survey) -> bool:
        """Finds the usual reward. Returns whether those of the survey already give a learner something to go by."""
        actions, rewards = survey.actions[survey.is_step], survey.rewards[survey.is_step]
        terminated = survey.terminated[survey.is_step]
        # In a larger world, each step counts as arriving somewhere new.
        places = survey.arrivals if survey.world_is_small else np.arange(len(rewards))
        self._fit_costs(self._combinations(actions)[~terminated], rewards[~terminated], places[~terminated])
        self._fit_usual(actions, self._before_costs(actions, rewards), has_endings=bool(terminated.any()))
        step_cost = -float(self.weights[0]) if self.weights[0] < -self.tolerance else 0.0
        endings = np.count_nonzero(terminated) if step_cost else 0
        self.ending_prize = step_cost if endings < FREQUENT else 0.0
        surprises = self.surprises(actions, rewards, terminated)
        if not survey.world_is_small:
            return bool(max(np.count_nonzero(surprises), endings) >= FREQUENT)
        for penalty in np.unique(surprises[surprises < 0]).tolist():
            self.note(penalty, is_terminal=False)
        return self.do_guide or _are_common(places[surprises > 0])

    def discount(self, survey: Survey) -> None:
        """From now on, only what lies far beyond the survey's rewards counts."""
        self.tolerance = max(self.tolerance, 2 * float(np.ptp(survey.rewards[survey.is_step])))
        self.grades[:] = 0

    def _fit_costs(self, combinations: np.ndarray, rewards: np.ndarray, places: np.ndarray) -> None:
        """Choices have costs, such as fuel, if all but rare rewards follow from them, and none is a gain."""
        taken, which = np.unique(combinations, return_inverse=True)
        usual = np.array([np.quantile(rewards[combinations == each], 0.5, method="lower") for each in taken])
        is_unusual = ~np.isclose(rewards, usual[which], rtol=_ROUNDING, atol=0)
        if len(taken) and usual.max() <= 0 and not _are_common(places[is_unusual]):
            self.costs[taken] = usual.max() - usual

    def _combinations(self, actions: np.ndarray) -> np.ndarray:
        strides = [math.prod(self._choices[:index]) for index in range(len(self._choices))]
        return np.asarray(actions[:, : len(strides)] @ strides, int)

    def _before_costs(self, actions: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        return rewards + self.costs[self._combinations(actions)] if self.costs.any() else rewards

    def _fit_usual(self, actions: np.ndarray, rewards: np.ndarray, *, has_endings: bool) -> None:
        low, upper_quartile, high = np.quantile(rewards, [0.1, 0.75, 0.9], method="lower")
        self.tolerance = _ROUNDING * float(max(abs(low), abs(high), self.costs.max()))
        if low < high and len(self.weights) > 2:
            is_middling, features = (low <= rewards) & (rewards <= high), self._features(actions)
            weights = np.linalg.lstsq(features[is_middling], rewards[is_middling])[0]
            if np.abs(features @ weights - rewards)[is_middling].max() <= self.tolerance:
                self.weights[:] = weights
                return
        # Where an episode can end, being paid for every step is a reason to survive.
        self.weights[0] = min(upper_quartile, 0 if has_endings else max(rewards.min(), 0))

    def _features(self, actions: np.ndarray) -> np.ndarray:
        efforts = np.abs(actions - self._still)[:, self._continuous]
        return np.column_stack([np.ones(len(actions)), np.linalg.norm(efforts, axis=1), efforts, efforts**2])

    def surprises(self, actions: np.ndarray, rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        """For each row a prize, a penalty as a negative number, or 0."""
        usual = self._features(actions) @ self.weights if self.weights[1:].any() else self.weights[0]
        # A choice's cost explains a shortfall, but being spared it is no prize.
        net = np.maximum(rewards - usual, np.minimum(self._before_costs(actions, rewards) - usual, 0))
        net[np.abs(net) <= self.tolerance] = 0
        return np.where(terminated & (net >= 0), np.maximum(net, self.ending_prize), net)

    def note(self, surprise: float, *, is_terminal: bool) -> None:
        """A step, which counts towards `do_guide`."""
        if is_terminal and surprise <= 0 and self.weights[0] > self.tolerance:
            self.pays_survival = True
        if surprise < 0 and not (self.grades[-1] or np.isclose(self.grades, surprise, atol=self.tolerance).any()):
            self.grades[np.count_nonzero(self.grades)] = surprise

    @property
    def has_penalties(self) -> bool:
        """Whether any step has paid less than another could have, as where steps cost and episodes often end."""
        hurry_pays = self.weights[0] < -self.tolerance and not self.ending_prize
        return bool(hurry_pays or self.grades[0] or self.costs.any() or self.weights[1:].any())

    @property
    def do_guide(self) -> bool:
        """Whether surviving pays, or penalties come in many sizes, as when an end pays the distance that was left."""
        return bool(self.pays_survival or self.grades[-1])

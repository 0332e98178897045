"""The turns that the scout and the policy take, and how well each of them does in its own."""

import numpy as np

from reverie.agents.components.scouting.chart import NOVELTY, PRIZE, UNCHARTED
from reverie.agents.components.scouting.prizes import Prizes
from reverie.agents.components.scouting.trail import Trail
from reverie.agents.components.scouting.walker import Walker
from reverie.core.observations import Observations
from reverie.core.state import Stateful, keys
from reverie.core.transition import Transition

LONGEST_TURN = 1000  # steps, where an episode lasts longer
ENOUGH_FINDS = 10  # turns in which the policy itself got the best prize
CAUGHT_UP = 0.95  # of the scout's own rate of getting it
_SHARE_IN_A_DROUGHT, _SHARE = 0.8, 0.5  # of the steps, before and after a first prize
_STALE_IN_A_DROUGHT, _STALE = 1e-4, 0.05  # the novelty within reach, below which the world counts as explored
_FORGETTING = 0.1
_POLICY = -1  # in place of an aim


class Turns(Stateful):
    """A turn lasts to the end of an episode. In its own, the scout seeks what is new, or shows the way to a prize."""

    stored_keys = keys(
        *("prizes", "walker", "trail", "world_is_small", "has_idle_rows", "is_explored", "best_prize"),
        *("finds", "reliability", "policy_reliability", "policy_turn_length", "owed_steps", "latest_aim"),
        *("aims", "lengths", "has_found", "has_aided"),
    )

    def __init__(self, prizes: Prizes, walker: Walker, trail: Trail | None, envs: int) -> None:
        self.prizes = prizes
        self.walker = walker
        self.trail = trail
        self.envs = envs
        self.world_is_small = False
        self.has_idle_rows = False  # the environments spend a step on each reset
        self.is_explored = False
        self.best_prize = 0.0
        self.finds = 0
        self.reliability = 0.0  # the share of its latest turns at showing the way that got there
        self.policy_reliability = 0.0
        self.policy_turn_length = 0.0
        self.owed_steps = 0.0  # to the scout, by its share
        self.latest_aim = PRIZE
        # Of each environment's turn:
        self.aims = np.full(envs, _POLICY)
        self.lengths = np.zeros(envs, int)
        self.has_found = np.zeros(envs, bool)
        self.has_aided = np.zeros(envs, bool)  # of its episode, which may have several turns

    @property
    def policy_has_caught_up(self) -> bool:
        """Whether it gets the best prize about as often as the scout, and no better one is left to find."""
        is_as_good = self.finds >= ENOUGH_FINDS and self.policy_reliability >= CAUGHT_UP * self.reliability
        return is_as_good and not self._may_hide_more

    @property
    def usual_wait(self) -> float:
        """The policy's steps from one find to the next."""
        return self.policy_turn_length / max(self.policy_reliability, _FORGETTING)

    @property
    def _share(self) -> float:
        return _SHARE if self.best_prize else _SHARE_IN_A_DROUGHT

    @property
    def _may_hide_more(self) -> bool:
        """A small world can be explored whole, and its first prize may be a lure."""
        return self.world_is_small and not (self.is_explored or self.walker.chart.is_full)

    @property
    def _should_look_closer(self) -> bool:
        """A clock multiplies the world, so it is told only where there is nothing else to learn."""
        cells = self.walker.cells
        return cells.can_shrink and not (cells.are_exact and self.prizes.has_penalties)

    def choose(self, observations: Observations) -> dict[int, np.ndarray]:
        """The scout's action, for each environment in which it has the turn."""
        for env in np.flatnonzero(self.lengths == 0).tolist():
            self.aims[env] = self._next_aim(observations, env)
        envs = np.flatnonzero(self.aims != _POLICY).tolist()
        return {env: self.walker.choose(observations, env, self.aims[env]) for env in envs}

    def _next_aim(self, observations: Observations, env: int) -> int:
        # Turns that are under way count too, or all environments would change sides together.
        playing = np.count_nonzero(self.aims != _POLICY)
        if self.owed_steps < 0 or playing >= self._share * self.envs:
            return _POLICY
        if (cell := self.walker.cell_at(observations, env)) != UNCHARTED:
            novelty = self.walker.chart.worth(NOVELTY, cell).max()
            self.is_explored = bool(novelty < (_STALE if self.best_prize else _STALE_IN_A_DROUGHT))
        if self.is_explored and not self.best_prize and self._should_look_closer:
            self.is_explored = False
            self.walker.look_closer()
        shows_the_way = self.best_prize and not (self._may_hide_more and self.latest_aim == PRIZE)
        self.latest_aim = PRIZE if shows_the_way else NOVELTY
        return self.latest_aim

    def follow(self, transition: Transition) -> int:
        """Takes in a step. Returns how many of its rows the scout played."""
        envs, void, played = self.envs, transition.void, 0
        self.has_idle_rows |= transition.idle is not None
        terminated = transition.terminated[:envs]
        ended = transition.restarts[:envs]  # not at a lost life, or no game would be the policy's alone
        surprises = self.prizes.surprises(transition.action[:envs], transition.reward[:envs], terminated)
        for env, surprise in enumerate(surprises.tolist()):
            if void[env]:
                self.drop(env)
                continue
            self.prizes.note(surprise, is_terminal=terminated[env])
            self.lengths[env] += 1
            self.owed_steps += self._share
            if self.aims[env] != _POLICY:
                played += 1
                self._follow_the_scout(transition, env, max(surprise, 0))
            if surprise > 0:
                self._note_prize(surprise, env)
            if ended[env] or self.lengths[env] >= LONGEST_TURN:
                self._end(env)
            if ended[env] and self.has_idle_rows:
                self.lengths[env] = -1  # no turn begins on the row that only resets
        return played

    def _follow_the_scout(self, transition: Transition, env: int, prize: float) -> None:
        self.owed_steps -= 1
        self.has_aided[env] = True
        self.walker.follow(transition, env, prize)
        if self.trail:
            self.trail.mark(env, self.reliability * (self.aims[env] == PRIZE))

    def _note_prize(self, prize: float, env: int) -> None:
        if prize > 2 * self.best_prize:
            self.forget_finds()
        self.best_prize = max(self.best_prize, prize)
        if 2 * prize < self.best_prize or self.has_found[env]:
            return
        self.has_found[env] = True
        if self.aims[env] == _POLICY:
            self.finds += 1
        elif self.trail:
            self.trail.mark(env, 1, self.lengths[env])

    def forget_finds(self) -> None:
        """The policy has yet to show that it can get the best prize."""
        self.finds, self.policy_reliability = 0, 0.0

    def _end(self, env: int) -> None:
        has_found = float(self.has_found[env])
        if self.aims[env] == PRIZE:
            self.reliability += _FORGETTING * (has_found - self.reliability)
        elif self.aims[env] == _POLICY:
            self.policy_reliability += _FORGETTING * (has_found - self.policy_reliability)
            self.policy_turn_length += _FORGETTING * float(self.lengths[env] - self.policy_turn_length)
        self.drop(env)

    def drop(self, env: int) -> None:
        """Ends that turn, and counts it for neither."""
        self.walker.stop(env)
        self.aims[env], self.lengths[env], self.has_found[env] = _POLICY, 0, False

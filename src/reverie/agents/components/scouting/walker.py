"""The scout's moves: along the chart's routes where it has any, and otherwise at random, held for some steps."""

import itertools
import math

import numpy as np

from reverie.agents.components.scouting.cells import Cells
from reverie.agents.components.scouting.chart import NOVELTY, UNCHARTED, Chart
from reverie.core.actions import ActionLayout
from reverie.core.masks import MASK
from reverie.core.observations import Observations
from reverie.core.state import Stateful, keys
from reverie.core.transition import Transition

MOST_OPTIONS = 64
LONGEST_MOVE = 16  # steps within one cell
_LEVELS = (-0.9, 0.0, 0.9)  # of a continuous action; a squashed policy could never draw a bound itself
_NO_MOVE = -1


class Walker(Stateful):
    """A move is one option, held until the cell changes. With too many options to list, nothing is charted."""

    stored_keys = keys("generator", "cells", "chart", "rows", "runs", "starts", "moves", "lengths", "paid")

    def __init__(self, actions: ActionLayout, cells: Cells, envs: int, generator: np.random.Generator) -> None:
        self.actions = actions
        self.cells = cells
        self.generator = generator
        levels = [*map(range, actions.choices), *[_LEVELS] * actions.continuous_size]
        is_listed = math.prod(map(len, levels)) <= MOST_OPTIONS
        self.options = np.array([*itertools.product(*levels)] if is_listed else [], np.float32).reshape(
            -1, actions.size
        )
        self._mask_starts = np.cumsum([0, *actions.choices], dtype=int)[:-1]
        self.chart = Chart(len(self.options))
        self.rows = np.zeros((envs, actions.size), np.float32)  # each environment's latest action
        self.runs = np.zeros(envs, int)  # how often in a row it was chosen
        # Each one's open move:
        self.starts = np.zeros(envs, int)
        self.moves = np.full(envs, _NO_MOVE)
        self.lengths = np.zeros(envs, int)
        self.paid = np.zeros(envs)

    def _allowed(self, rows: np.ndarray, observations: Observations, env: int) -> np.ndarray | None:
        if MASK not in observations:
            return None
        return np.asarray(
            observations[MASK][env][self._mask_starts + rows[:, : len(self._mask_starts)].astype(int)].all(1)
        )

    def cell_at(self, observations: Observations, env: int) -> int:
        """The chart's, of that row."""
        if not len(self.options):
            return UNCHARTED
        return self.chart.cell_for(
            self.cells.name_of(observations, env), self._allowed(self.options, observations, env)
        )

    def choose(self, observations: Observations, env: int, aim: int) -> np.ndarray:
        """That environment's next action. With no route to its `aim`, it seeks what is new."""
        if self.moves[env] != _NO_MOVE:
            return self.rows[env]  # type: ignore[no-any-return]
        cell = self.cell_at(observations, env)
        # So an action lasts n choices with a chance of about 1/n, as in εz-greedy (Dabney et al., 2021).
        goes_on = self.generator.random() * (self.runs[env] + 1) < self.runs[env]
        if cell == UNCHARTED:
            row = self._at_random(observations, env, goes_on=goes_on)
        else:
            row = self.options[self._begin_move(env, cell, aim, goes_on=goes_on)]
        self.runs[env] = self.runs[env] + 1 if (row == self.rows[env]).all() else 1
        self.rows[env] = row
        return row

    def _at_random(self, observations: Observations, env: int, *, goes_on: bool) -> np.ndarray:
        allowed = self._allowed(self.rows[env, None], observations, env)
        if goes_on and (allowed is None or allowed.all()):
            return self.rows[env]  # type: ignore[no-any-return]
        return self.actions.random(self.generator, 1, observations[MASK][env, None] if allowed is not None else None)[0]  # type: ignore[no-any-return]

    def _begin_move(self, env: int, cell: int, aim: int, *, goes_on: bool) -> int:
        worth = self.chart.worth(aim, cell)
        if not worth.any():
            worth = self.chart.worth(NOVELTY, cell)
        best = np.flatnonzero((worth == worth.max()) & (self.chart.tries[cell] >= 0))
        same = best[(self.options[best] == self.rows[env]).all(1)]
        option = int(same[0] if goes_on and len(same) else self.generator.choice(best))
        self.starts[env], self.moves[env], self.lengths[env], self.paid[env] = cell, option, 0, 0
        return option

    def follow(self, transition: Transition, env: int, prize: float) -> None:
        """Takes in a step of its own, which may complete a move."""
        if env in transition.corrected:
            self.stop(env)
        if self.moves[env] == _NO_MOVE:
            return
        self.lengths[env] += 1
        self.paid[env] = max(self.paid[env], prize)
        if transition.terminated[env]:
            cell = UNCHARTED
        elif transition.truncated[env]:  # a cell that is only reached too late would stay new for good
            cell = self.chart.cells.get(self.cells.name_of(transition.next_observation, env), UNCHARTED)
        else:
            cell = self.cell_at(transition.next_observation, env)
        if cell != self.starts[env] or prize or self.cells.are_exact or self.lengths[env] == LONGEST_MOVE:
            self.chart.add(self.starts[env], self.moves[env], self.paid[env], cell)
            self.moves[env] = _NO_MOVE

    def look_closer(self) -> None:
        """Starts again, with smaller cells."""
        self.cells.shrink()
        self.chart = Chart(len(self.options))
        self.moves[:] = _NO_MOVE

    def stop(self, env: int) -> None:
        """Drops any open move."""
        self.moves[env], self.runs[env] = _NO_MOVE, 0

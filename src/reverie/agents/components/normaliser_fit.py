"""Fits the normaliser of an off-policy agent's policy as the run goes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from reverie.agents.components.component import Component, Step
from reverie.core.arrays import stand_ins
from reverie.core.demonstration import Demonstration
from reverie.core.observations import VECTOR
from reverie.core.state import keys

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

NORMALISER_STEPS = 1000


class NormaliserFit(Component):
    """Observations wait here, as the normaliser is too slow to update at every step."""

    stored_keys = keys("waiting", "waiting_count", "fitted_rows")

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        setup, policy = agent.setup, agent.policy
        is_on = getattr(getattr(policy, "normalizer", None), "enabled", False)
        is_kept = getattr(policy, "keeps_normaliser", False)
        self._fits_demos = is_on and setup.observations.vector_size and not (is_kept and setup.inherits)
        is_on = is_on and not (is_kept and (setup.inherits or setup.has_demos))
        width = setup.observations.vector_size * policy.frame_stack * is_on
        steps = math.ceil(NORMALISER_STEPS / setup.num_envs) if width else 0
        self.waiting = np.zeros((steps, setup.num_envs, width), np.float32)
        self.waiting_count = 0
        self.fitted_rows = 0

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """Every rank has the same episodes, so nothing is shared."""
        policy = self.agent.policy
        for episode in episodes if self._fits_demos else ():
            vectors = torch.from_numpy(episode.observations[VECTOR])
            policy.normalizer.update(vectors.repeat(1, policy.frame_stack))
            self.fitted_rows += len(vectors)

    def store(self, step: Step) -> None:
        """After a short warm-up the statistics are poor, so they are also refitted whenever the data has doubled."""
        if not len(self.waiting):
            return
        setup, idle = self.agent.setup, step.transition.idle
        if 0 < self.fitted_rows <= self.waiting_count * setup.num_envs or self.waiting_count == len(self.waiting):
            self._fit()
        counted: Any = slice(None) if idle is None else stand_ins(idle, ~idle, self.agent.generator)
        vectors = self.waiting[self.waiting_count]
        vectors[...] = step.inputs[VECTOR][counted]
        if setup.goals and self.waiting_count % 2:  # it must span hindsight's goals, which may lie far from the task's
            frames = vectors.reshape(len(vectors), self.agent.policy.frame_stack, -1)
            frames[..., setup.goals.desired] = frames[..., setup.goals.achieved]
        self.waiting_count += 1

    def begin_stretch(self) -> int:
        """The steps until the next fit."""
        setup = self.agent.setup
        if not len(self.waiting):
            return super().begin_stretch()
        doubling = math.ceil(self.fitted_rows / setup.num_envs) or len(self.waiting)
        return 0 if setup.goals else min(doubling, len(self.waiting)) - self.waiting_count

    def store_stretch(self, steps: Step) -> None:
        """They wait."""
        if len(self.waiting):
            self.waiting[self.waiting_count :][: len(steps.reward)] = steps.inputs[VECTOR]
            self.waiting_count += len(steps.reward)

    def start_learning(self) -> None:
        """Fits it to the warm-up."""
        self._fit()

    def _fit(self) -> None:
        if self.waiting_count:
            rows = torch.from_numpy(self.waiting[: self.waiting_count]).flatten(0, 1)
            self.agent.policy.normalizer.update(rows, self.agent.setup.ranks.stack)
            self.fitted_rows += len(rows)
            self.waiting_count = 0

"""Hindsight experience replay: Andrychowicz et al. (2017), arXiv:1707.01495, with its `future` goals."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from reverie.agents.components.component import Component, Step
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.goals import Goals
from reverie.core.observations import VECTOR
from reverie.core.sensed import SensedTransition
from reverie.core.state import keys
from reverie.memory.replay import Drawn, ReplayMemory
from reverie.memory.replay_kernels import TERMINATED, count_steps_left

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

FURTHEST_GOAL = 1000  # in steps; it bounds the cost of an episode that never ends
_KEPT_ENDINGS = 32
_TELLING_MISJUDGEMENTS = 3  # rounding a goal to float32 may explain one
_TELLING_SHARE = 0.01


class Hindsight(Component):
    """Relabels drawn rows. The real steps show whether reaching a goal ends an episode: it does so at a reward that
    has ended one, and that is higher than any with which one has gone on. Every other ending is kept.
    """

    stored_keys = keys("highest_going_on", "ending_rewards", "achieved", "judged", "misjudged")

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        if agent.setup.goals is None:
            raise InputError("hindsight needs the environment's compute_reward(), so it works only with train.")
        self.goals: Goals = agent.setup.goals
        self.highest_going_on = np.full(1, -np.inf)
        self.ending_rewards = np.full(_KEPT_ENDINGS, np.inf)  # sorted
        self.judged = 0
        self.misjudged = 0
        self.achieved = np.zeros((1, self.goals.achieved.stop - self.goals.achieved.start), np.float32)  # any goal

    def finish_building(self) -> None:
        """Refuses what would change the real steps' rewards and endings, but not the relabelled ones'."""
        switches = [name for name in ("clip_rewards", "always_bootstrap") if getattr(self.agent.config, name, False)]
        if lost := [*self.agent.reward_pipeline.models, *switches]:
            raise InputError(f"hindsight computes rewards and endings anew, without {lost[0]}. Turn one of them off.")

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """Their endings show nothing, as a recording may stop wherever its maker was content."""
        self.achieved[...] = episodes[0].observations[VECTOR][:1, self.goals.achieved]

    def store(self, step: Step) -> None:
        """Compares the environment's judgement of the step with what happened."""
        transition, goals = step.transition.on_host(), self.goals
        is_real = ~transition.void
        reached = transition.paid_for if isinstance(transition, SensedTransition) else transition.next_observation
        achieved = reached[VECTOR][:, goals.achieved]
        self.achieved[...] = achieved[:1]
        judged = goals.rewards(achieved, transition.observation[VECTOR][:, goals.desired])[is_real]
        agrees = np.isclose(judged, transition.reward[is_real], rtol=1e-3, atol=1e-4)
        # One step that only rounding brings within its goal would otherwise rule such endings out for good.
        self._learn_endings(judged[agrees], transition.terminated[is_real][agrees])
        self.judged += len(judged)
        self.misjudged += int((~agrees).sum())
        if self.misjudged >= _TELLING_MISJUDGEMENTS + _TELLING_SHARE * self.judged:
            raise InputError(
                "step() pays other rewards than compute_reward() gives, so hindsight would mix two tasks. Make them "
                "agree: a wrapper that changes rewards needs a compute_reward() of its own."
            )

    def _learn_endings(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        self.highest_going_on[0] = rewards[~terminated].max(initial=self.highest_going_on[0])
        if terminated.any() or self.ending_rewards[0] <= self.highest_going_on[0]:
            found = np.unique([*self.ending_rewards, *rewards[terminated]])
            found = found[(found > self.highest_going_on[0]) & (found < np.inf)]
            if len(found) > _KEPT_ENDINGS:
                found = found[np.linspace(0, len(found) - 1, _KEPT_ENDINGS).astype(int)]
            self.ending_rewards[:] = np.pad(found, (0, _KEPT_ENDINGS - len(found)), constant_values=np.inf)

    def _ends(self, achieved: np.ndarray, desired: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """Whether these steps end by reaching their goals. Until a real one has, the environment may be asked."""
        if math.isfinite(self.ending_rewards[0]):
            return rewards >= self.ending_rewards[0]
        ends = rewards > self.highest_going_on[0]
        ends[ends] = self.goals.terminations(achieved[ends], desired[ends])
        return ends

    def at_a_goal(self) -> tuple[float, bool]:
        """What reaching a goal pays, and whether that terminates. Real steps may never show it."""
        achieved = self.achieved
        rewards = self.goals.rewards(achieved, achieved)
        return float(rewards[0]), bool(self._ends(achieved, achieved, rewards)[0])

    def relabel(self, drawn: Drawn, memory: ReplayMemory) -> None:
        """In place, gives some rows goals that their episodes achieved later, with new rewards and endings."""
        goals, generator = self.goals, self.agent.generator
        chosen = np.flatnonzero(generator.random(len(drawn.rows)) < self.agent.config.hindsight_share)
        if not len(chosen):
            return
        endings, vectors, rows = memory.arrays["endings"], memory.frames[VECTOR], drawn.rows[chosen]
        steps_left = np.zeros(len(rows), np.int64)
        count_steps_left(endings, memory.heads, rows, FURTHEST_GOAL, steps_left)

        def ahead(steps: np.ndarray) -> np.ndarray:
            return (rows[:, None] + memory.envs * steps) % len(endings)

        later = 1 + (generator.random(len(rows)) * steps_left).astype(np.int64)
        desired = vectors[ahead(later[:, None])[:, 0], goals.achieved]
        offsets = np.arange(memory.n_steps)
        in_window = offsets < steps_left[:, None]  # [rows, n]
        steps, achieved = ahead(offsets)[in_window], vectors[ahead(offsets + 1)[in_window], goals.achieved]
        wanted = desired.repeat(in_window.sum(1), axis=0)
        rewards, terminated = np.zeros(in_window.shape), np.zeros(in_window.shape, bool)
        rewards[in_window] = goals.rewards(achieved, wanted)
        otherwise = endings[steps] == TERMINATED
        if otherwise.any():
            real = achieved[otherwise], vectors[steps[otherwise], goals.desired]
            otherwise[otherwise] = ~self._ends(*real, goals.rewards(*real))
        terminated[in_window] = otherwise | self._ends(achieved, wanted, rewards[in_window])
        counts = terminated.cumsum(1) == terminated  # up to the first termination, and with it
        drawn.returns[chosen] = (rewards * counts) @ memory.gamma**offsets
        drawn.discounts[chosen] = np.where(terminated.any(1), 0, memory.gamma ** in_window.sum(1))
        for observations in (drawn.observations, drawn.next_observations):
            _set_goal(observations[VECTOR], memory.stack, chosen, goals.desired, desired)


def _set_goal(vectors: Any, stack: int, chosen: np.ndarray, span: slice, desired: np.ndarray) -> None:
    """In every frame of the stack. `vectors` are a tensor where the frames are on a GPU."""
    frames = vectors.reshape(len(vectors), stack, -1)
    goal = desired[:, None]
    frames[chosen, :, span] = torch.from_numpy(goal).to(frames.device) if isinstance(frames, torch.Tensor) else goal

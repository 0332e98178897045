"""What the agents that learn from single transitions share: n-step replay, and a normaliser fitted as they go."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from reverie.agents.actor import Decision
from reverie.agents.off_policy import ReplayAgent
from reverie.agents.off_policy_config import TransitionConfig
from reverie.agents.parts.protocol import Parts
from reverie.agents.policy import PolicyModule
from reverie.agents.setup import Setup
from reverie.compiler.inputs import prefixed
from reverie.core.actions import ActionLayout
from reverie.core.arrays import stand_ins
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.goals import Goals
from reverie.core.observations import VECTOR, ObservationLayout
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.memory.hindsight import relabel
from reverie.memory.replay import Batch, Replay
from reverie.memory.rollout import merge_steps
from reverie.nn.encoders import Tensors, join_batches
from reverie.nn.normalizers import ObservationNormalizer

NORMALISER_STEPS = 1000
_TELLING_MISJUDGEMENTS = 3  # rounding a goal to float32 may explain one


class NormalisingPolicy(PolicyModule):
    """A policy with an observation normaliser."""

    def __init__(self, config: TransitionConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        self.normalizer = ObservationNormalizer(
            observations.vector_size * config.frame_stack,
            enabled=config.normalize_observations,
            least_spread=config.least_spread,
        )

    def prepare(self, observations: Tensors) -> Tensors:
        """Normalises the vector."""
        if VECTOR not in observations:
            return observations
        return observations | {VECTOR: self.normalizer(observations[VECTOR])}


class TransitionAgent(ReplayAgent):
    """Rainbow, CQN and SAC."""

    stored_keys = keys("unfitted", "unfitted_count", "fitted_rows")
    transient: ClassVar[tuple[str, ...]] = ("misjudged",)
    config: TransitionConfig
    policy: NormalisingPolicy

    def __init__(self, config: TransitionConfig, setup: Setup, stream: str) -> None:
        super().__init__(config, setup, stream)
        # Observations wait here for the normaliser, which is too slow to update at every step.
        width = setup.observations.vector_size * config.frame_stack * config.normalize_observations
        waiting = math.ceil(NORMALISER_STEPS / setup.num_envs) if width else 0
        self.unfitted = np.zeros((waiting, setup.num_envs, width), np.float32)
        self.unfitted_count = 0
        self.fitted_rows = 0
        self.misjudged = 0  # rewards that compute_reward() disagreed with; only a warning depends on it
        if config.hindsight and setup.goals is None:
            raise InputError("hindsight needs the environment's compute_reward(), so it works only with train.")

    def finish_building(self, parts: Parts) -> None:
        """See `StockAgent`."""
        super().finish_building(parts)
        switches = [name for name in ("clip_rewards", "always_bootstrap") if getattr(self.config, name, False)]
        if self.config.hindsight and (lost := [*parts.reward_models, *switches]):
            raise InputError(f"hindsight computes rewards and endings anew, without {lost[0]}. Turn one of them off.")

    def draw_from(self, memory: Replay, rows: int, beta: float = 0.0) -> Batch:
        """Rows from one of its memories, with hindsight's goals if the run has those."""
        batch = memory.sample(self.generator.random(rows), beta)
        if goals := self.setup.goals:
            chosen = np.flatnonzero(self.generator.random(rows) < self.config.hindsight_share)
            relabel(batch, memory, goals, chosen, self.generator.random(len(chosen)))
        return batch

    def new_replay(self, action_size: int, capacity: int, envs: int, alpha: float = 0.0) -> Replay:
        """A memory with this agent's stacks and n-step returns."""
        config = self.config
        return Replay(
            self.setup.observations,
            action_size=action_size,
            capacity=capacity,
            envs=envs,
            stack=config.frame_stack,
            n_steps=config.n_steps,
            gamma=config.gamma,
            alpha=alpha,
            device=self.setup.device,
        )

    def fit_normaliser_to(self, demonstrations: Sequence[Demonstration]) -> None:
        """Every rank has the same episodes, so nothing is shared."""
        for episode in demonstrations:
            if VECTOR in episode.observations:
                vectors = torch.from_numpy(episode.observations[VECTOR])
                self.policy.normalizer.update(vectors.repeat(1, self.config.frame_stack))
                self.fitted_rows += len(vectors)

    def add_step(self, transition: Transition, decision: Decision, rewards: np.ndarray) -> None:
        """Stores the decision's `stored` action, with the rewards that are to be learned from."""
        self.replay.add(transition, decision.notes["stored"], rewards)
        if len(self.unfitted):
            # After a short warm-up the statistics are poor, so they are refitted whenever the data has doubled.
            has_doubled = 0 < self.fitted_rows <= self.unfitted_count * self.setup.num_envs
            if has_doubled or self.unfitted_count == len(self.unfitted):
                self._fit_normaliser()
            idle = transition.idle
            counted: Any = slice(None) if idle is None else stand_ins(idle, ~idle, self.generator)
            self.unfitted[self.unfitted_count] = decision.inputs[VECTOR][counted]
            if self.setup.goals and self.unfitted_count % 2:
                self._as_if_relabelled(self.unfitted[self.unfitted_count], self.setup.goals)
            self.unfitted_count += 1
        if self.setup.goals:
            self._check_rewards(transition.on_host(), self.setup.goals)
        self.steps += self.setup.num_envs - transition.uncounted

    def _as_if_relabelled(self, vectors: np.ndarray, goals: Goals) -> None:
        """The normaliser must span the goals that updates see, which may lie far from the task's own."""
        frames = vectors.reshape(len(vectors), self.config.frame_stack, -1)
        frames[..., goals.desired] = frames[..., goals.achieved]

    def _check_rewards(self, transition: Transition, goals: Goals) -> None:
        reached = transition.next_observation[VECTOR]
        judged = goals.rewards(reached[:, goals.achieved], transition.observation[VECTOR][:, goals.desired])
        differs = ~np.isclose(judged, transition.reward, rtol=1e-3, atol=1e-4)
        for unstored in (transition.idle, transition.lost):
            differs &= True if unstored is None else ~unstored
        self.misjudged += int(differs.sum())
        if self.misjudged >= _TELLING_MISJUDGEMENTS:
            self.setup.warn(
                "step() pays other rewards than compute_reward() gives, so hindsight mixes two tasks. Make them agree: "
                "a wrapper that changes rewards needs a compute_reward() of its own."
            )

    def reward_at_a_goal(self) -> tuple[float, bool] | None:
        """With hindsight, what reaching a goal pays, and whether that terminates. Real steps may never show it."""
        if not (goals := self.setup.goals):
            return None
        achieved = self.replay.frames[VECTOR][self.replay.heads[:1], goals.achieved]
        return float(goals.rewards(achieved, achieved)[0]), bool(goals.terminations(achieved, achieved)[0])

    def _fit_normaliser(self) -> None:
        if self.unfitted_count:
            rows = torch.from_numpy(merge_steps(self.unfitted[: self.unfitted_count]))
            self.policy.normalizer.update(rows, self.setup.ranks.stack)
            self.fitted_rows += len(rows)
            self.unfitted_count = 0

    def start_learning(self) -> None:
        """Fits the normaliser to the warm-up."""
        super().start_learning()
        self._fit_normaliser()


def transition_inputs(batches: Sequence[Batch], device: torch.device) -> dict[str, Any]:
    """Drawn rows, one batch after the other, as an update's inputs."""
    parts = [
        prefixed("now", batch.observations)
        | prefixed("next", batch.next_observations)
        | {"actions": batch.actions, "returns": batch.returns, "discounts": batch.discounts}
        for batch in batches
    ]
    return join_batches(parts, device)

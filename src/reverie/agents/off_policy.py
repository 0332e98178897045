"""What the agents that learn from replay share: the memory, the warm-up, and when updates come."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.actor import Decision
from reverie.agents.off_policy_config import OffPolicyConfig
from reverie.agents.policy import PolicyModule
from reverie.agents.setup import Setup
from reverie.agents.stock import StockAgent
from reverie.agents.support import EdgeWatch, RewardSurvey
from reverie.backends.inputs import Outputs
from reverie.core.actions import ActionLayout
from reverie.core.arrays import stand_ins
from reverie.core.demonstration import Demonstration
from reverie.core.errors import diverged
from reverie.core.observations import VECTOR, ObservationLayout, Observations
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.maths.schedules import schedule_factor
from reverie.memory.replay import Replay, warm_up_replay
from reverie.memory.rollout import merge_steps
from reverie.nn.encoders import Tensors
from reverie.nn.normalizers import ObservationNormalizer

NORMALISER_STEPS = 1000


class ReplayAgent(StockAgent):
    """Acts at random for `learning_starts` steps, and then makes `gradient_steps` updates every `train_freq` steps."""

    stored_keys = keys("replay", "steps", "learning_since")
    replay: Replay

    def __init__(self, config: Any, setup: Setup, stream: str) -> None:
        super().__init__(config, setup, stream)
        self.steps = 0
        self.learning_since: int | None = None
        if setup.total_steps <= config.learning_starts:
            setup.warn(
                f"steps is {setup.total_steps:,}, but learning_starts is {config.learning_starts:,}, "
                "so nothing will be learned."
            )

    @property
    def progress(self) -> float:
        """The share of the run that has been stored."""
        return self.steps / self.setup.total_steps

    @property
    def rate_factor(self) -> float:
        """What `lr_schedule` makes of the learning rate now."""
        return schedule_factor(self.config.lr_schedule, self.progress)

    def warm_up(self) -> None:
        """See `Agent`."""
        super().warm_up()
        warm_up_replay(self.setup.observations)

    def abandon(self, env: int, observations: Observations) -> None:
        """See `Agent`."""
        self.replay.abandon(env)
        self.actor.carried.restart(env)

    def update(self) -> None:
        """Makes the updates that the steps so far have earned."""
        config, ranks = self.config, self.setup.ranks
        if self.learning_since is None:
            if self.steps < config.learning_starts or not all(ranks.gather(self.replay.can_sample)):
                return
            self.start_learning()
        if ranks.size == 1 and not self.replay.can_sample:  # after damage; a rank cannot sit one out
            return
        assert self.learning_since is not None
        while self.updates < (self.steps - self.learning_since) * config.gradient_steps // config.train_freq:
            self.learn()
            self.updates += 1

    def start_learning(self) -> None:
        """Ends the warm-up."""
        self.learning_since = self.steps
        self.actor.is_warming_up = False

    @abstractmethod
    def learn(self) -> None:
        """One update, from the memory alone."""

    def log(self, results: Outputs, *must_be_finite: str) -> None:
        """Adds one update's diagnostics to the log, or stops a run that has diverged."""
        if not math.isfinite(sum([float(results[name]) for name in must_be_finite])):
            raise diverged("the loss or its gradient")
        self.metrics.add(results)


class SupportedPolicy(PolicyModule):
    """A policy with a value support and an observation normaliser."""

    support: Tensor

    def __init__(self, config: OffPolicyConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        self.register_buffer("support", torch.linspace(-1, 1, config.n_atoms))
        self.normalizer = ObservationNormalizer(
            observations.vector_size * config.frame_stack, enabled=config.normalize_observations
        )

    def prepare(self, observations: Tensors) -> Tensors:
        """Normalises the vector."""
        if VECTOR not in observations:
            return observations
        return observations | {VECTOR: self.normalizer(observations[VECTOR])}


class QLearningAgent(ReplayAgent):
    """Rainbow and CQN. They fit a value support to the warm-up's rewards, and a normaliser as they go."""

    stored_keys = keys("survey", "edge_watch", "unfitted", "unfitted_count", "fitted_rows")
    config: OffPolicyConfig
    policy: SupportedPolicy

    def __init__(self, config: OffPolicyConfig, setup: Setup, stream: str) -> None:
        super().__init__(config, setup, stream)
        self.survey = RewardSurvey()
        self.edge_watch = EdgeWatch()
        # Observations wait here for the normaliser, which is too slow to update at every step.
        width = setup.observations.vector_size * config.frame_stack * config.normalize_observations
        waiting = math.ceil(NORMALISER_STEPS / setup.num_envs) if width else 0
        self.unfitted = np.zeros((waiting, setup.num_envs, width), np.float32)
        self.unfitted_count = 0
        self.fitted_rows = 0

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

    def preload(self, demonstrations: Sequence[Demonstration]) -> None:
        """Puts episodes, with actions and rewards as they are stored, into the replay memory and the statistics."""
        self.replay.preload(demonstrations, "buffer_size")
        for episode in demonstrations:
            is_terminal = np.arange(len(episode.rewards)) == len(episode.rewards) - 1 if episode.terminated else False
            self.survey.add(episode.rewards, episode.rewards, np.broadcast_to(is_terminal, episode.rewards.shape))
            if VECTOR in episode.observations:
                vectors = torch.from_numpy(episode.observations[VECTOR])
                self.policy.normalizer.update(vectors.repeat(1, self.config.frame_stack))
                self.fitted_rows += len(vectors)
        self.parts.begin()

    def add_step(
        self, transition: Transition, decision: Decision, rewards: np.ndarray, task_rewards: np.ndarray
    ) -> None:
        """Stores the decision's `stored` action. `rewards` are learned from; `task_rewards` are without any bonus."""
        self.replay.add(transition, decision.notes["stored"], rewards)
        is_step: Any = slice(None) if transition.idle is None else ~transition.idle
        if self.learning_since is None and len(rewards[is_step]):
            self.survey.add(rewards[is_step], task_rewards[is_step], transition.terminated[is_step])
        if len(self.unfitted):
            # After a short warm-up the statistics are poor, so they are refitted whenever the data has doubled.
            has_doubled = 0 < self.fitted_rows <= self.unfitted_count * self.setup.num_envs
            if has_doubled or self.unfitted_count == len(self.unfitted):
                self._fit_normaliser()
            counted = is_step if transition.idle is None else stand_ins(transition.idle, is_step, self.generator)
            self.unfitted[self.unfitted_count] = decision.inputs[VECTOR][counted]
            self.unfitted_count += 1
        self.steps += self.setup.num_envs - transition.uncounted

    def _fit_normaliser(self) -> None:
        if self.unfitted_count:
            rows = torch.from_numpy(merge_steps(self.unfitted[: self.unfitted_count]))
            self.policy.normalizer.update(rows, self.setup.ranks.stack)
            self.fitted_rows += len(rows)
            self.unfitted_count = 0

    def start_learning(self) -> None:
        """Fixes the support, from all ranks' rewards."""
        super().start_learning()
        config, survey = self.config, RewardSurvey()
        for part in self.setup.ranks.gather(self.survey):
            survey.merge(part)
        low, high = survey.support(config.gamma, config.v_min, config.v_max)
        self.policy.support.copy_(torch.linspace(low, high, config.n_atoms))
        self._fit_normaliser()

    def log(self, results: Outputs, *must_be_finite: str) -> None:
        """Also warns if targets pile up at the support's edge."""
        super().log(results, *must_be_finite)
        self.edge_watch.add(float(results.get("edge_share", 0)), self.support_ends, self.setup.warn)

    def support_ends(self) -> tuple[float, float]:
        """The lowest and the highest atom."""
        return float(self.policy.support[0]), float(self.policy.support[-1])

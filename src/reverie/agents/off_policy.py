"""What Rainbow and CQN share: replay, the warm-up, the value support, and when updates fall due."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reverie.agents.off_policy_config import OffPolicyConfig
from reverie.agents.protocol import Agent, PolicyModule, Setup, updates_in, warn_if_too_short
from reverie.agents.support import EdgeWatch, RewardSurvey
from reverie.core.actions import ActionLayout
from reverie.core.demonstration import Demonstration
from reverie.core.observations import VECTOR, ObservationLayout, Observations
from reverie.core.transition import Transition
from reverie.maths.schedules import schedule_factor
from reverie.memory.frames import FrameStack
from reverie.memory.replay import Replay
from reverie.memory.rollout import merge_steps
from reverie.nn.encoders import Tensors
from reverie.nn.normalizers import ObservationNormalizer

NORMALISER_STEPS = 1000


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
        if VECTOR not in observations:
            return observations
        return observations | {VECTOR: self.normalizer(observations[VECTOR])}


class OffPolicyAgent(Agent):
    config: OffPolicyConfig
    policy: SupportedPolicy

    def __init__(self, config: OffPolicyConfig, setup: Setup, *, action_size: int, alpha: float = 0.0) -> None:
        self.config, self.setup = config, setup
        self.replay = self._new_replay(action_size, config.buffer_size, setup.num_envs, alpha)
        self.frames = FrameStack(setup.observations, setup.num_envs, config.frame_stack)
        self.survey, self.edge_watch = RewardSurvey(), EdgeWatch()
        self.steps = 0
        self.learning_since: int | None = None
        self.updates = 0
        # Observations wait here for the normaliser, which is too slow to update at every step.
        width = setup.observations.vector_size * config.frame_stack * config.normalize_observations
        waiting = math.ceil(NORMALISER_STEPS / setup.num_envs) if width else 0
        self.unfitted = np.zeros((waiting, setup.num_envs, width), np.float32)
        self.unfitted_count = self.fitted_rows = 0
        warn_if_too_short(setup, config.learning_starts)

    def _new_replay(self, action_size: int, capacity: int, envs: int, alpha: float = 0.0) -> Replay:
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

    @property
    def progress(self) -> float:
        return self.steps / self.setup.total_steps

    def _preload(self, demonstrations: Sequence[Demonstration]) -> None:
        """Puts episodes, with actions and rewards as they are stored, into the replay memory and the statistics."""
        self.replay.preload(demonstrations, "buffer_size")
        for episode in demonstrations:
            is_terminal = np.arange(len(episode.rewards)) == len(episode.rewards) - 1 if episode.terminated else False
            self.survey.add(episode.rewards, episode.rewards, np.broadcast_to(is_terminal, episode.rewards.shape))
            if VECTOR in episode.observations:
                vectors = torch.from_numpy(episode.observations[VECTOR])
                self.policy.normalizer.update(vectors.repeat(1, self.config.frame_stack))
                self.fitted_rows += len(vectors)

    def _stack(self, observations: Observations) -> Observations:
        """The policy's input for this step."""
        stacked = self.frames.push(observations)
        if len(self.unfitted):
            # After a short warm-up the statistics are poor, so they are refitted whenever the data has doubled.
            has_doubled = 0 < self.fitted_rows <= self.unfitted_count * self.setup.num_envs
            if has_doubled or self.unfitted_count == len(self.unfitted):
                self._fit_normaliser()
            self.unfitted[self.unfitted_count] = stacked[VECTOR]
            self.unfitted_count += 1
        return stacked

    def _fit_normaliser(self) -> None:
        if self.unfitted_count:
            self.policy.normalizer.update(
                torch.from_numpy(merge_steps(self.unfitted[: self.unfitted_count])), self.setup.ranks
            )
            self.fitted_rows += self.unfitted_count * self.setup.num_envs
            self.unfitted_count = 0

    def _store(
        self, transition: Transition, actions: np.ndarray, rewards: np.ndarray, task_rewards: np.ndarray
    ) -> None:
        self.replay.add(transition, actions, rewards)
        if self.learning_since is None:
            self.survey.add(rewards, task_rewards, transition.terminated)
        if transition.any_ended:
            self.frames.restart(transition.terminated | transition.truncated)
        self.steps += self.setup.num_envs

    def abandon(self, env: int, observations: Observations) -> None:
        self.replay.abandon(env)
        self.frames.restart(env)

    def update(self) -> None:
        config = self.config
        if self.learning_since is None:
            if self.steps < config.learning_starts or not all(self.setup.ranks.gather(self.replay.can_sample)):
                return
            self.learning_since, survey = self.steps, RewardSurvey()
            for part in self.setup.ranks.gather(self.survey):
                survey.merge(part)
            low, high = survey.support(config.gamma, config.v_min, config.v_max)
            self.policy.support.copy_(torch.linspace(low, high, config.n_atoms))
            self._fit_normaliser()
        if self.setup.ranks.size == 1 and not self.replay.can_sample:  # after damage; a rank cannot sit one out
            return
        while self.updates < updates_in(self.steps - self.learning_since, config):
            self._learn()
            self.updates += 1

    @abstractmethod
    def _learn(self) -> None:
        """One update."""

    def _watch_edges(self, share: float) -> None:
        self.edge_watch.add(share, self._support_ends, self.setup.warn)

    def _support_ends(self) -> tuple[float, float]:
        return float(self.policy.support[0]), float(self.policy.support[-1])

    def _learning_rate(self) -> float:
        return self.config.learning_rate * schedule_factor(self.config.lr_schedule, self.progress)

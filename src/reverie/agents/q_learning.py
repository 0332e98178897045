"""What Rainbow and CQN share: a value support in units of return, fitted to the warm-up's rewards."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.off_policy_config import OffPolicyConfig
from reverie.agents.setup import Setup
from reverie.agents.support import EdgeWatch, RewardSurvey
from reverie.agents.transitions import NormalisingPolicy, TransitionAgent
from reverie.backends.inputs import Outputs
from reverie.core.actions import ActionLayout
from reverie.core.demonstration import Demonstration
from reverie.core.observations import ObservationLayout
from reverie.core.state import keys
from reverie.core.transition import Transition


class SupportedPolicy(NormalisingPolicy):
    """A policy with a value support."""

    support: Tensor

    def __init__(self, config: OffPolicyConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        self.register_buffer("support", torch.linspace(-1, 1, config.n_atoms))


class QLearningAgent(TransitionAgent):
    """Surveys the rewards until learning starts, and then watches the support's edges."""

    stored_keys = keys("survey", "edge_watch")
    config: OffPolicyConfig
    policy: SupportedPolicy

    def __init__(self, config: OffPolicyConfig, setup: Setup, stream: str) -> None:
        super().__init__(config, setup, stream)
        self.survey = RewardSurvey()
        self.edge_watch = EdgeWatch()

    def preload(self, demonstrations: Sequence[Demonstration]) -> None:
        """Puts episodes, with actions and rewards as they are stored, into the replay memory and the statistics."""
        self.replay.preload(demonstrations, "buffer_size")
        for episode in demonstrations:
            is_terminal = np.arange(len(episode.rewards)) == len(episode.rewards) - 1 if episode.terminated else False
            self.survey.add(episode.rewards, episode.rewards, np.broadcast_to(is_terminal, episode.rewards.shape))
        self.fit_normaliser_to(demonstrations)
        self.parts.begin()

    def survey_step(self, transition: Transition, rewards: np.ndarray, task_rewards: np.ndarray) -> None:
        """`rewards` are learned from; `task_rewards` are without any bonus."""
        if self.learning_since is not None:
            return
        is_step: Any = slice(None) if transition.idle is None else ~transition.idle
        if len(rewards[is_step]):
            self.survey.add(rewards[is_step], task_rewards[is_step], transition.terminated[is_step])

    def start_learning(self) -> None:
        """Fixes the support, from all ranks' rewards."""
        super().start_learning()
        if found := self.reward_at_a_goal():
            # As common as the real steps' rewards, since most rows are relabelled.
            rewards, terminated = (np.full(max(self.survey.count, 1), each) for each in found)
            self.survey.add(rewards, rewards, terminated)
        config, survey = self.config, RewardSurvey()
        for part in self.setup.ranks.gather(self.survey):
            survey.merge(part)
        low, high = survey.support(config.gamma, config.v_min, config.v_max)
        self.policy.support.copy_(torch.linspace(low, high, config.n_atoms))

    def log(self, results: Outputs, *must_be_finite: str) -> None:
        """Also warns if targets pile up at the support's edge."""
        super().log(results, *must_be_finite)
        self.edge_watch.add(float(results.get("edge_share", 0)), self.support_ends, self.setup.warn)

    def support_ends(self) -> tuple[float, float]:
        """The lowest and the highest atom."""
        return float(self.policy.support[0]), float(self.policy.support[-1])

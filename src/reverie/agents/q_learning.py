"""What Rainbow and CQN share: a value support in units of return, fitted to the rewards that are met."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.off_policy_config import OffPolicyConfig
from reverie.agents.setup import Setup
from reverie.agents.support import AtomMap, EdgeWatch, RewardSurvey, widened
from reverie.agents.transitions import NormalisingPolicy, TransitionAgent
from reverie.compiler.inputs import Outputs
from reverie.core.actions import ActionLayout
from reverie.core.demonstration import Demonstration
from reverie.core.observations import ObservationLayout
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.maths.categorical import overshoot
from reverie.nn.encoders import Tensors

_NO_OVERSHOOT = np.zeros(2)


class SupportedPolicy(NormalisingPolicy):
    """A policy with a value support."""

    support: Tensor

    def __init__(self, config: OffPolicyConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        self.register_buffer("support", torch.linspace(-1, 1, config.n_atoms))


class QLearningAgent(TransitionAgent):
    """Surveys the rewards until learning starts, and then widens the support whenever a target passes it."""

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
        """Derives the support, from all ranks' rewards. An inherited critic keeps the one that it has learned on."""
        super().start_learning()
        if self.setup.inherits:
            return
        if found := self.reward_at_a_goal():
            # As common as the real steps' rewards, since most rows are relabelled.
            rewards, terminated = (np.full(max(self.survey.count, 1), each) for each in found)
            self.survey.add(rewards, rewards, terminated)
        config, survey = self.config, RewardSurvey()
        for part in self.setup.ranks.gather(self.survey):
            survey.merge(part)
        low, high = survey.support(config.gamma, config.v_min, config.v_max)
        self.policy.support.copy_(torch.linspace(low, high, config.n_atoms))

    def overshoot_of(self, mean_targets: Tensor | None) -> Tensors:
        """For an update's results: how far any rank's targets pass each end of the support."""
        config = self.config
        if mean_targets is None or (config.v_min is not None and config.v_max is not None):
            return {}
        everyone = self.setup.ranks.stack(overshoot(mean_targets, self.policy.support))
        return {"overshoot": functools.reduce(torch.maximum, everyone)}

    def log(self, results: Outputs, *must_be_finite: str) -> None:
        """Also widens the support if targets passed it, or warns if they pile up at an end that was given."""
        results, config = dict(results), self.config
        below, above = results.pop("overshoot", _NO_OVERSHOOT).tolist()
        super().log(results, *must_be_finite)
        below, above = below * (config.v_min is None), above * (config.v_max is None)
        if below or above:
            self.widen_support(*widened(*self.support_ends(), below, above))
        else:
            self.edge_watch.add(float(results.get("edge_share", 0)), self.support_ends, self.setup.warn)

    @abstractmethod
    def critics(self) -> tuple[nn.Module, ...]:
        """The networks whose outputs are logits over the support, target copies included."""

    def logit_layers(self) -> list[list[nn.Linear]]:
        """Each critic's last layers, one for each stream. Empty if a subclass has replaced them."""
        critics: Any = self.critics()
        found = [critic.logit_layers() for critic in critics if hasattr(critic, "logit_layers")]
        atoms = len(self.policy.support)
        are_known = all(
            isinstance(layer, nn.Linear) and layer.out_features % atoms == 0 for layers in found for layer in layers
        )
        return found if are_known else []

    def widen_support(self, low: float, high: float) -> None:
        """Moves the logit layers' weights with the atoms, so that predicted returns stay near where they were.

        Where a subclass has replaced those layers, its returns are stretched with the support. That keeps its policy.
        """
        support = self.policy.support
        wider = torch.linspace(low, high, len(support)).to(support)
        atom_map = AtomMap(support, wider)
        support.copy_(wider)
        layers = itertools.chain.from_iterable(self.logit_layers())
        for name, parameter in (each for layer in layers for each in layer.named_parameters()):
            atom_map.apply(parameter, is_bias=name == "bias")
            for history in self.descend.histories_of(parameter):
                atom_map.apply(history)

    def support_ends(self) -> tuple[float, float]:
        """The lowest and the highest atom."""
        return float(self.policy.support[0]), float(self.policy.support[-1])

"""What an agent knows of its parts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from reverie.core.errors import InputError
from reverie.core.observations import Observations
from reverie.core.state import Stateful, keys
from reverie.core.transition import Transition
from reverie.memory.demonstrations import DemonstratedSteps


@dataclass(frozen=True)
class RolloutSteps:
    """A whole rollout of PPO's, with a row for each step of each environment."""

    observation: Observations  # with stacked frames, neither scaled nor normalised
    action: np.ndarray  # as executed
    progress: float  # the share of the run that was done when it began


class Part(Stateful):
    """A part is checkpointed with its agent."""

    metric_names: tuple[str, ...] = ()

    def begin(self) -> None:
        """Called before the first step of a new run with demonstrations, once they have been read."""

    def take_metrics(self) -> dict[str, float]:
        """Diagnostics since the last call, for the log."""
        return {}


class RewardModel(Part):
    """Changes the rewards that an agent learns from. The logged returns stay the environment's."""

    def rewards(self, transition: Transition, rewards: np.ndarray) -> np.ndarray:
        """New rewards, [envs], for one step. `rewards` are those so far; do not change them in place."""
        return rewards

    def rollout_rewards(self, steps: RolloutSteps, rewards: np.ndarray) -> np.ndarray:
        """The same for a whole rollout at once, just before PPO learns from it."""
        return rewards


class Phase(Part, ABC):
    """Trains the policy before the first step."""

    @property
    @abstractmethod
    def is_over(self) -> bool:
        """Whether it has had all its epochs."""

    @abstractmethod
    def train_epoch(self) -> dict[str, float]:
        """Returns its diagnostics."""


class Parts(Stateful):
    """All that one agent was handed."""

    stored_keys = keys("demos", "phase", "reward_models")

    def __init__(self) -> None:
        self.demos: DemonstratedSteps | None = None  # shared by the parts that imitate
        self.phase: Phase | None = None
        self.reward_models: dict[str, RewardModel] = {}

    def add(self, models: Mapping[str, RewardModel], agent: object) -> None:
        """Refuses a model that this agent would not use."""
        if not isinstance(models, Mapping):
            raise InputError("reward_models must return a dict, as in {'mine': MyBonus()}.")
        for name, model in models.items():
            if not isinstance(model, RewardModel) or name in self.reward_models:
                raise InputError(f"The reward model '{name}' must be a reverie.extend.RewardModel with a new name.")
            if type(model).rollout_rewards is not RewardModel.rollout_rewards and not hasattr(agent, "rollout"):
                raise InputError(
                    f"The reward model '{name}' has rollout_rewards, but only PPO has rollouts. Use rewards instead."
                )
            self.reward_models[name] = model

    def _all(self) -> list[Part]:
        return [*([self.phase] if self.phase else []), *self.reward_models.values()]

    @property
    def metric_names(self) -> tuple[str, ...]:
        """Of all parts."""
        return tuple(name for part in self._all() for name in part.metric_names)

    def begin(self) -> None:
        """See `Part`."""
        for part in self._all():
            part.begin()

    def rewards(self, transition: Transition, rewards: np.ndarray) -> np.ndarray:
        """Through every reward model in turn."""
        transition = transition.on_host()
        for name, model in self.reward_models.items():
            rewards = _checked(name, model.rewards(transition, rewards), rewards)
        return rewards

    def rollout_rewards(self, steps: RolloutSteps, rewards: np.ndarray) -> np.ndarray:
        """Likewise."""
        for name, model in self.reward_models.items():
            rewards = _checked(name, model.rollout_rewards(steps, rewards), rewards)
        return rewards

    def take_metrics(self) -> dict[str, float]:
        """Of all parts."""
        return {name: value for part in self._all() for name, value in part.take_metrics().items()}


def _checked(name: str, given: object, before: np.ndarray) -> np.ndarray:
    rewards = np.asarray(given, np.float64)
    if rewards.shape != before.shape or not np.isfinite(rewards).all():
        raise InputError(f"The reward model '{name}' must return {len(before)} finite rewards, but gave {given!r:.60}.")
    return rewards

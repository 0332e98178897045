"""The rewards that an agent learns from: the environment's, perhaps clipped, through its reward models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from reverie.agents.components.component import Component, Step
from reverie.core.errors import InputError
from reverie.core.observations import Observations
from reverie.core.state import Stateful, keys
from reverie.core.transition import Transition

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm

PENALTY = "reward_penalty"  # a note of `choose` under this name is taken off the step's reward


@dataclass(frozen=True)
class RolloutSteps:
    """A whole rollout, with a row for each step of each environment."""

    observation: Observations  # with stacked frames, neither scaled nor normalised
    action: np.ndarray  # as executed
    progress: float  # the share of the run that was done when it began


class RewardModel(Stateful):
    """Changes the rewards that an agent learns from. The logged returns stay the environment's."""

    metric_names: tuple[str, ...] = ()

    def begin(self) -> None:
        """Called before the first step of a new run with demonstrations, once they have been read."""

    def rewards(self, transition: Transition, rewards: np.ndarray) -> np.ndarray:
        """New rewards, [envs], for one step. `rewards` are those so far; do not change them in place."""
        return rewards

    def rollout_rewards(self, steps: RolloutSteps, rewards: np.ndarray) -> np.ndarray:
        """The same for a whole rollout at once, just before the agent learns from it."""
        return rewards

    def take_metrics(self) -> dict[str, float]:
        """Diagnostics since the last call, for the log."""
        return {}


class Rewards(Component):
    """The first of an agent's components to see a step. It gives the step its `reward` and its `task_reward`."""

    stored_keys = keys("models")

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        self.models: dict[str, RewardModel] = {}
        self.clips = getattr(agent.config, "clip_rewards", False)

    def finish_building(self) -> None:
        """Gathers the components' models, and then the subclass's."""
        for owner in (*self.agent.components, self.agent):
            self.add(owner.reward_models())
        self.metric_names = tuple(name for model in self.models.values() for name in model.metric_names)
        has_rollouts = any(each.has_rollouts for each in self.agent.components)
        for name, model in self.models.items():
            if type(model).rollout_rewards is not RewardModel.rollout_rewards and not has_rollouts:
                raise InputError(
                    f"The reward model '{name}' has rollout_rewards, but only PPO has rollouts. Use rewards instead."
                )

    def add(self, models: Mapping[str, RewardModel]) -> None:
        """They come after those that it has."""
        if not isinstance(models, Mapping):
            raise InputError("reward_models must return a dict, as in {'mine': MyBonus()}.")
        for name, model in models.items():
            if not isinstance(model, RewardModel) or name in self.models:
                raise InputError(f"The reward model '{name}' must be a reverie.extend.RewardModel with a new name.")
            self.models[name] = model

    def begin(self) -> None:
        """Tells each model that the demonstrations have been read."""
        for model in self.models.values():
            model.begin()

    def clipped(self, rewards: np.ndarray) -> np.ndarray:
        """To ±1, if the config says so."""
        return rewards.clip(-1, 1) if self.clips else rewards

    def store(self, step: Step) -> None:
        """Through every model in turn."""
        self._clip_and_penalise(step)
        if self.models:
            transition = step.transition.on_host()
            for name, model in self.models.items():
                step.reward = _checked(name, model.rewards(transition, step.reward), step.reward)

    def store_stretch(self, steps: Step) -> None:
        """Where no model has `rewards`, which sees each step alone."""
        self._clip_and_penalise(steps)

    def _clip_and_penalise(self, step: Step) -> None:
        reward = step.transition.reward
        step.reward = step.task_reward = self.clipped(reward) if self.clips else reward
        if PENALTY in step.notes:
            step.reward = step.reward - step.notes[PENALTY]

    def of_rollout(self, steps: RolloutSteps, rewards: np.ndarray) -> np.ndarray:
        """Likewise, for a whole rollout."""
        for name, model in self.models.items():
            rewards = _checked(name, model.rollout_rewards(steps, rewards), rewards)
        return rewards

    def take_metrics(self) -> dict[str, float]:
        """Of all models."""
        return {name: value for model in self.models.values() for name, value in model.take_metrics().items()}


def _checked(name: str, given: object, before: np.ndarray) -> np.ndarray:
    rewards = np.asarray(given, np.float64)
    if rewards.shape != before.shape or not np.isfinite(rewards).all():
        raise InputError(f"The reward model '{name}' must return {len(before)} finite rewards, but gave {given!r:.60}.")
    return rewards

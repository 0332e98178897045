"""The divisor that brings returns to the size of the critics' support."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from reverie.agents.components.batch import Batch
from reverie.agents.components.component import Component, Step
from reverie.agents.components.plans import PlannedBatch
from reverie.agents.components.support_range import LONGEST_HORIZON
from reverie.agents.sac.networks import SUPPORT_END
from reverie.core.demonstration import Demonstration
from reverie.core.state import keys
from reverie.maths.bound import Call, bind
from reverie.maths.jit import kernel

if TYPE_CHECKING:
    from reverie.agents.sac.algorithm import SAC


_COUNT, _MEAN, _SQUARES, _PEAK = range(4)  # `squares` are the summed squared distances from the mean
_KINDS = ("none", "std", "peak")


@kernel
def _count(moments: np.ndarray, returns: np.ndarray) -> None:
    """Welford's update, for each in turn."""
    for each in returns:
        gap = each - moments[_MEAN]
        moments[_COUNT] += 1
        moments[_MEAN] += gap / moments[_COUNT]
        moments[_SQUARES] += gap * (each - moments[_MEAN])
        moments[_PEAK] = max(moments[_PEAK], abs(each))


@kernel
def _follow(
    moments: np.ndarray,
    returns: np.ndarray,
    gamma: float,
    kind: int,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    idle: np.ndarray,
) -> None:
    for env in range(len(returns)):
        if not idle[env]:
            returns[env] = gamma * returns[env] + rewards[env]
            _count(moments, returns[env : env + 1])
        # Values bootstrap through a time limit, so the peak that is to bound them must build up through it too.
        if terminated[env] or (truncated[env] and kind == 1):
            returns[env] = 0


@kernel
def _divisor(moments: np.ndarray, kind: int, end: float, out: np.ndarray) -> float:
    spread = math.sqrt(moments[_SQUARES] / max(moments[_COUNT], 1.0))
    divisor = 0.0 if kind == 0 else spread if kind == 1 else max(spread, moments[_PEAK] / end)
    out[0] = divisor if divisor else 1.0
    return divisor if divisor else 1.0


def _moment(place: int, kind: type = float) -> Any:
    return property(lambda self: kind(self._moments[place]), lambda self, value: self._moments.put(place, value))


class RewardScale(Component):
    """Follows G ← γ G + r in each environment: its variance, and its largest size."""

    stored_keys = keys("returns", "count", "mean", "squares", "peak")
    count, mean, squares, peak = _moment(_COUNT, int), _moment(_MEAN), _moment(_SQUARES), _moment(_PEAK)

    def __init__(self, agent: "SAC") -> None:
        super().__init__(agent)
        config, setup = agent.config, agent.setup
        self.gamma = float(config.gamma)
        self.returns = np.zeros(setup.num_envs)
        self._kind = _KINDS.index(config.reward_scaling)
        self._moments = np.zeros(4)
        self._none_idle = np.zeros(setup.num_envs, bool)
        self._column = np.zeros(1, np.float32)
        if setup.parent and setup.keeps_critic:  # new critics find a scale of their own
            self.expect(SUPPORT_END * float(agent.policy.reward_scale))

    @property
    def divisor(self) -> float:
        """It is 1 while every return has been the same, as then there is nothing to go by."""
        return _divisor(self._moments, self._kind, float(SUPPORT_END), self._column)

    def warm_up(self) -> None:
        """Its kernels."""
        _follow(np.zeros(4), np.zeros(0), 1.0, 0, np.zeros(0), *[self._none_idle] * 3)
        _divisor(np.zeros(4), 0, 1.0, self._column)

    def _arguments_for(self, step: Step) -> tuple[Any, ...]:
        transition = step.transition
        flags = (
            transition.terminated,
            transition.truncated,
            self._none_idle if transition.idle is None else transition.idle,
        )
        return self._moments, self.returns, self.gamma, self._kind, step.reward, *flags

    def store(self, step: Step) -> None:
        """Rewards are stored as they are, and scaled when they are drawn."""
        _follow(*self._arguments_for(step))

    def _calls_to_store(self, step: Step) -> list[Call]:
        return [bind(_follow, *self._arguments_for(step))]

    def store_stretch(self, steps: Step) -> None:
        """The kernel has followed them."""

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """A sparse task has no other reward to go by."""
        for episode in episodes:
            returns = np.zeros(len(episode.rewards) + 1)
            for t, reward in enumerate(episode.rewards):
                returns[t + 1] = self.gamma * returns[t] + reward
            _count(self._moments, returns[1:])

    def start_learning(self) -> None:
        """With hindsight, the scale must leave room for staying at a goal."""
        if hindsight := self.agent.replay.hindsight:
            reward, terminates = hindsight.at_a_goal()
            self.expect(reward if terminates else reward / max(1 - self.gamma, 1 / LONGEST_HORIZON))

    def add_to(self, rows: Batch) -> Batch:
        """With the column that `returns_of` reads."""
        rows.reward_scale = np.float32(self.divisor)
        return rows

    def _plan_add_to(self, rows: PlannedBatch) -> PlannedBatch:
        dividing = bind(_divisor, self._moments, self._kind, float(SUPPORT_END), self._column)
        columns = rows.columns | {"reward_scale": self._column.reshape(())}
        return dataclasses.replace(rows, columns=columns, calls=[*rows.calls, dividing])

    def returns_of(self, rows: Batch) -> Tensor:
        """The rows' scaled returns. The policy keeps the divisor, to give its values in units of return."""
        divisor = self.agent.policy.reward_scale.copy_(rows.reward_scale)
        self.agent.setup.average(divisor)
        return rows.returns / divisor

    def take_metrics(self) -> dict[str, float]:
        """The divisor, once learning has started."""
        return {"reward_scale": self.divisor} if self.agent.replay.clock.has_started else {}

    def expect(self, value: float) -> None:
        """Makes room for a return that has not been seen."""
        self.peak = max(self.peak, abs(value))

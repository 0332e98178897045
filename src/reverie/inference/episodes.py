"""Plays whole episodes, for evaluations, videos and recordings alike."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from reverie.agents.policy import PolicyModule
from reverie.core.pairing import Pairing
from reverie.core.transition import Transition
from reverie.envs.episode import Episode
from reverie.envs.source import EnvSource
from reverie.envs.spaces import EnvInfo
from reverie.envs.vector import VectorEnv
from reverie.inference.players import Player, PolicyPlayer
from reverie.robot.pace import Pace
from reverie.robot.units import require_known_start
from reverie.storage.config import DEFAULT_STEP_CAP

OnFrame = Callable[[Transition | None], None]  # called after a reset with None, and after each step


class Period(NamedTuple):
    """Seconds between commands."""

    given: float | None = None
    on_hardware: float | None = None  # the one that the policy was made for, which a simulator need not keep


class PlayingStopped(Exception):
    """Raised when `should_stop` cuts an episode short."""


def step_cap(asked: int | None, info: EnvInfo) -> int:
    """The most steps that an episode may take: as asked, or else the environment's time limit, or a default."""
    return asked or info.time_limit or DEFAULT_STEP_CAP


def paired(source: EnvSource, policy: PolicyModule, keys: Mapping[str, Any] | None = None) -> EnvSource:
    """With its observation's parts in the order that this policy reads them."""
    return dataclasses.replace(source, pairing=Pairing.of(policy.observation_layout, keys))


class EpisodePlayer:
    """With a `period`, or on hardware, it keeps a control loop's pace, and the pool must hold one environment."""

    def __init__(
        self,
        player: Player,
        pool: VectorEnv,
        *,
        max_steps: int | None,
        period: Period,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self._player = player
        self._pool = pool
        self._cap = step_cap(max_steps, pool.info)
        self._should_stop = should_stop
        self.period = period.given or (period.on_hardware if pool.is_hardware else None)
        policy = player.policy if isinstance(player, PolicyPlayer) else None
        self._unchecked = policy  # until its first episode has started
        self._pace = Pace(pool, self.period, should_stop, policy) if self.period or pool.is_hardware else None
        if isinstance(player, PolicyPlayer):
            player.memory.is_paced = self._pace is not None

    def play(self, seeds: Sequence[int], on_frame: OnFrame = lambda _: None) -> list[Episode]:
        """An episode for each seed, side by side. Each is played to its end, so short ones are not favoured."""
        pool, player = self._pool, self._player
        self._require_no_stop()
        pool.reset_all(seeds)
        if self._unchecked:
            require_known_start(self._unchecked, pool.observation_layout, pool.action_layout, pool.observations)
            self._unchecked = None
        player.restart()
        if self._pace:
            self._pace.begin_episode()
        on_frame(None)
        ended: dict[int, Episode] = {}
        for length in range(1, self._cap + 1):
            if not (running := [index for index in range(len(seeds)) if index not in ended]):
                break
            transition = self._step(running)
            player.record(transition.action)
            on_frame(transition)
            ended |= {index: pool.episode(index) for index in running if length == self._cap or index in pool.finished}
            if pool.info.count:  # a batch steps its other rows too, and they need actions that fit
                pool.reset_finished()
        return [ended[index] for index in range(len(seeds))]

    def _step(self, running: list[int]) -> Transition:
        self._require_no_stop()
        if not self._pace:
            return self._pool.step(self._player.act(), running)
        if command := self._pace.step(lambda _: self._player.act()):
            return command.transition
        raise PlayingStopped

    def _require_no_stop(self) -> None:
        if self._should_stop():
            raise PlayingStopped

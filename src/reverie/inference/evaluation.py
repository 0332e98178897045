"""Episodes on environments of their own. Nothing here touches training's state."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from reverie.agents.components.carried import CarriedState
from reverie.agents.policy import PolicyModule
from reverie.core.errors import InputError
from reverie.core.masks import MASK
from reverie.core.seeds import derive_generator, derive_seed
from reverie.envs.episode import Episode
from reverie.envs.spaces import EnvInfo
from reverie.envs.vector import VectorEnv
from reverie.inference.fitting import require_fit
from reverie.inference.players import FunctionPlayer, Player, PolicyPlayer
from reverie.nn.encoders import to_tensors
from reverie.nn.modes import evaluating
from reverie.storage.config import DEFAULT_STEP_CAP


class EvaluationStopped(Exception):
    """Raised when `should_stop` cuts an evaluation short."""

    pass


@dataclass(frozen=True)
class Evaluation:
    """The return and the length of each evaluation episode."""

    returns: list[float]
    lengths: list[int]
    success_rate: float | None  # None where the environment reports no success
    final_success_rate: float | None = None  # by each episode's last report
    unaided_success_rate: float | None = None  # None unless an operator took over

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))


def step_cap(asked: int | None, info: EnvInfo) -> int:
    """The most steps that an episode may take: as asked, or else the environment's time limit, or a default."""
    return asked or info.time_limit or DEFAULT_STEP_CAP


def can_sample(policy: PolicyModule) -> bool:
    """Whether the policy draws actions from a distribution when asked, rather than refusing."""
    blank = policy.observation_layout.zeros(1)
    if MASK in blank:
        blank[MASK].fill(True)
    inputs = CarriedState(policy, 1).push(blank)
    try:
        with torch.inference_mode(), evaluating(policy):
            policy.sample(to_tensors(inputs, policy.device), np.random.default_rng(0))
    except InputError:
        return False
    return True


def require_sampling(policy: PolicyModule) -> None:
    """Refuses `sample` for a policy that has only greedy actions."""
    if not can_sample(policy):
        raise InputError("This agent's policy has no distribution to sample from. Leave out --sample.")


@contextlib.contextmanager
def _player_for(
    policy: PolicyModule | Callable[..., Any], pool: VectorEnv, seed: int, sample: bool
) -> Iterator[Player]:
    if not isinstance(policy, PolicyModule):
        yield FunctionPlayer(policy, pool)
        return
    require_fit(policy, pool.observation_layout, pool.action_layout, pool.source.name)
    if sample:
        require_sampling(policy)
    with evaluating(policy):
        yield PolicyPlayer(policy, pool, derive_generator(seed, "evaluation") if sample else None)


def play_episodes(
    policy: PolicyModule | Callable[..., Any],
    pool: VectorEnv,
    *,
    episodes: int,
    seed: int,
    max_steps: int | None,
    sample: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
    on_frame: Callable[[], None] = lambda: None,  # called after each reset and each step
) -> Evaluation:
    """Plays episodes on a pool of environments, with greedy actions or with `sample`d ones.

    Episode k always has the same seed. They are played in rounds, each to its end, so short ones are not favoured.
    """
    cap = step_cap(max_steps, pool.info)
    played: list[Episode] = []

    def play_round(player: Player, count: int) -> list[Episode]:
        if should_stop():
            raise EvaluationStopped
        pool.reset_all([derive_seed(seed, "evaluation", len(played) + index) for index in range(count)])
        player.restart()
        on_frame()
        ended: dict[int, Episode] = {}
        for length in range(1, cap + 1):
            if not (running := [index for index in range(count) if index not in ended]):
                break
            if should_stop():
                raise EvaluationStopped
            player.record(pool.step(player.act(), running).action)
            on_frame()
            ended |= {index: pool.episode(index) for index in running if length == cap or index in pool.finished}
            if pool.info.count:  # a batch steps its other rows too, and they need actions that fit
                pool.reset_finished()
        return [ended[index] for index in range(count)]

    with _player_for(policy, pool, seed, sample) as player:
        while len(played) < episodes:
            played += play_round(player, min(pool.count, episodes - len(played)))
    reports_success = any(episode.success is not None for episode in played)
    has_operator = any(episode.corrections for episode in played)

    def share(counts: Callable[[Episode], bool | None]) -> float | None:
        return sum(bool(counts(episode)) for episode in played) / episodes if reports_success else None

    return Evaluation(
        returns=[float(episode.total_reward) for episode in played],
        lengths=[episode.length for episode in played],
        success_rate=share(lambda episode: episode.success),
        final_success_rate=share(lambda episode: episode.final_success),
        unaided_success_rate=share(lambda each: each.success and not each.corrections) if has_operator else None,
    )

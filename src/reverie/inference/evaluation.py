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
from reverie.envs.vector import VectorEnv
from reverie.inference.episodes import EpisodePlayer, OnFrame, Period
from reverie.inference.fitting import require_fit
from reverie.inference.greedy import GreedyTape, TapePlayer
from reverie.inference.players import FunctionPlayer, Player, PolicyPlayer
from reverie.nn.encoders import to_tensors
from reverie.nn.modes import evaluating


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
def player_for(
    policy: PolicyModule | Callable[..., Any],
    pool: VectorEnv,
    seed: int,
    sample: bool = False,
    tape: GreedyTape | None = None,
) -> Iterator[Player]:
    """Refuses a policy that does not fit the pool."""
    if not isinstance(policy, PolicyModule):
        yield FunctionPlayer(policy, pool)
        return
    require_fit(policy, pool.observation_layout, pool.action_layout, pool.source.name)
    if sample:
        require_sampling(policy)
    with policy.commands.on_a_machine() if pool.is_hardware else contextlib.nullcontext(), evaluating(policy):
        if tape and tape.suits(pool) and not sample:
            yield TapePlayer(tape, pool)
        else:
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
    period: Period | None = None,
    on_frame: OnFrame = lambda _: None,
    tape: GreedyTape | None = None,
) -> Evaluation:
    """Plays episodes on a pool of environments, with greedy actions or with `sample`d ones.

    Episode k always has the same seed.
    """
    played: list[Episode] = []
    with player_for(policy, pool, seed, sample, tape) as player:
        playing = EpisodePlayer(player, pool, max_steps=max_steps, period=period or Period(), should_stop=should_stop)
        for first in range(0, episodes, pool.count):
            numbers = range(first, min(first + pool.count, episodes))
            played += playing.play([derive_seed(seed, "evaluation", number) for number in numbers], on_frame)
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

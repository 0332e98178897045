"""Episodes on environments of their own. Nothing here touches training's state."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from reverie.agents.carried import CarriedState
from reverie.agents.policy import PolicyModule
from reverie.core.errors import InputError
from reverie.core.seeds import derive_generator, derive_seed
from reverie.envs.episode import Episode
from reverie.envs.pool import EnvPool
from reverie.envs.source import EnvSource
from reverie.envs.spaces import EnvInfo
from reverie.nn.encoders import to_tensors
from reverie.runs.config import DEFAULT_STEP_CAP


class EvaluationStopped(Exception):
    """Raised when `should_stop` cuts an evaluation short."""

    pass


@dataclass(frozen=True)
class Evaluation:
    """The return and the length of each evaluation episode."""

    returns: list[float]
    lengths: list[int]
    success_rate: float | None  # None where the environment reports no success

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))


def step_cap(asked: int | None, info: EnvInfo, source: EnvSource) -> int:
    """The most steps that an episode may take: as asked, or else the environment's time limit, or a default."""
    return asked or info.time_limit or (source.family and source.family.time_limit) or DEFAULT_STEP_CAP


def can_sample(policy: PolicyModule) -> bool:
    """Whether the policy draws actions from a distribution when asked, rather than refusing."""
    inputs = CarriedState(policy, 1).push(policy.observation_layout.zeros(1))
    was_training = policy.training
    try:
        with torch.inference_mode():
            policy.eval().sample(to_tensors(inputs, policy.device), np.random.default_rng(0))
    except InputError:
        return False
    finally:
        policy.train(was_training)
    return True


def require_sampling(policy: PolicyModule) -> None:
    """Refuses `sample` for a policy that has only greedy actions."""
    if not can_sample(policy):
        raise InputError("This agent's policy has no distribution to sample from. Leave out --sample.")


def play_episodes(
    policy: PolicyModule,
    pool: EnvPool,
    *,
    episodes: int,
    seed: int,
    max_steps: int | None,
    sample: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
    on_frame: Callable[[], None] = lambda: None,  # called after each reset and each step
) -> Evaluation:
    """Plays episodes on a pool of environments, with greedy actions or with `sample`d ones.

    Episode k always has the same seed, and every episode is played out, so short ones are not favoured.
    """
    _require_fit(policy, pool)
    if sample:
        require_sampling(policy)
    generator = derive_generator(seed, "evaluation")
    cap = step_cap(max_steps, pool.info, pool.source)
    memory = CarriedState(policy, pool.count)
    played: list[Episode] = []
    running: list[int] = []
    idle = list(range(pool.count))
    was_training = policy.training
    policy.eval()
    try:
        while True:
            while idle and len(played) < episodes:
                index = idle.pop()
                pool.reset(index, derive_seed(seed, "evaluation", len(played)))
                memory.restart(index)
                played.append(pool.episodes[index])
                running = sorted([*running, index])
                on_frame()
            if not running:
                break
            if should_stop():
                raise EvaluationStopped
            with torch.inference_mode():
                inputs = to_tensors(memory.push(pool.observations), policy.device)
                actions = (policy.sample(inputs, generator) if sample else policy(inputs)).cpu().numpy()
            memory.record(actions)
            pool.step(actions, running)
            on_frame()
            idle = [index for index in running if index in pool.finished or pool.episodes[index].length >= cap]
            running = [index for index in running if index not in idle]
    finally:
        policy.train(was_training)
    reports_success = any(episode.success is not None for episode in played)
    return Evaluation(
        returns=[float(episode.total_reward) for episode in played],
        lengths=[episode.length for episode in played],
        success_rate=sum(bool(episode.success) for episode in played) / episodes if reports_success else None,
    )


def spaces_of(owner: PolicyModule | EnvPool) -> str:
    """The observation and action spaces as text, for comparing them and for messages."""
    shapes = {key: shape for key, (shape, _) in owner.observation_layout.arrays.items()}
    return f"observations {shapes} and {owner.action_layout}"


def _require_fit(policy: PolicyModule, pool: EnvPool) -> None:
    if spaces_of(policy) != spaces_of(pool):
        raise InputError(
            f"The policy was trained on {spaces_of(policy)}, but {pool.source.name} has {spaces_of(pool)}. "
            "Use an environment with the same spaces."
        )

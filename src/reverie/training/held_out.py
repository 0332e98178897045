"""The demonstrated steps that an offline run of CQN or SAC does not learn from, and its error on them."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from reverie.agents.policy import PolicyModule
from reverie.core.demonstration import Demonstration
from reverie.memory.demonstrations import DemonstratedSteps
from reverie.nn.encoders import to_tensors

MOST_MEASURED_STEPS = 1000
_BATCH = 128


def hold_out(
    episodes: Sequence[Demonstration], share: float, stack: int, generator: np.random.Generator
) -> tuple[list[Demonstration], DemonstratedSteps | None]:
    """The episodes to learn from, and that share of the steps. At most one episode is on both sides."""
    wanted = math.floor(share * sum(len(episode.rewards) for episode in episodes))
    kept, held = [], []
    for episode in (episodes[index] for index in generator.permutation(len(episodes))):
        steps = len(episode.rewards)
        cut = min(wanted, steps)
        wanted -= cut
        # The end of an episode is kept, as it may hold the only reward.
        held += [_stretch(episode, 0, cut)] if cut else []
        kept += [_stretch(episode, cut, steps)] if cut < steps else []
    if not held:
        return kept, None
    memory = DemonstratedSteps(stack)
    every = math.ceil(sum(len(episode.rewards) for episode in held) / MOST_MEASURED_STEPS)
    memory.fill(held, every=every, window=(0, 1), generator=generator)
    return kept, memory


def _stretch(episode: Demonstration, start: int, stop: int) -> Demonstration:
    return Demonstration(
        observations={key: frames[start : stop + 1] for key, frames in episode.observations.items()},
        actions=episode.actions[start:stop],
        rewards=episode.rewards[start:stop],
        terminated=episode.terminated and stop == len(episode.rewards),
    )


@torch.no_grad()
def action_error(policy: PolicyModule, steps: DemonstratedSteps) -> float:
    """The mean squared distance of the greedy action from the demonstrated one, as cloning measures it."""
    total = 0.0
    for start in range(0, len(steps.rows), _BATCH):
        observations, actions = steps.take(steps.rows[start : start + _BATCH])
        total += float(np.square(policy(to_tensors(observations, policy.device)).cpu().numpy() - actions).sum())
    return total / len(steps.rows)

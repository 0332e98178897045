"""The demonstrated steps that an offline run does not learn from, and its policy's error on them."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from reverie.agents.chunk_policy import ChunkPolicy
from reverie.agents.policy import PolicyModule
from reverie.agents.protocol import Agent
from reverie.core.demonstration import Demonstration
from reverie.core.seeds import derive_generator
from reverie.core.state import State
from reverie.memory.demonstrations import DemonstratedSteps
from reverie.nn.encoders import to_tensors
from reverie.nn.modes import evaluating

MOST_MEASURED_STEPS = 1000
_MOST_PLANS = 256
_BATCH = 128


class HeldOut:
    """It holds nothing in a run with an environment, or for an agent that holds out steps by itself."""

    def __init__(self) -> None:
        self.steps: DemonstratedSteps | None = None

    def split_off(self, episodes: list[Demonstration], share: float, agent: Agent) -> list[Demonstration]:
        """Keeps that share of the steps, and returns the rest."""
        if not share or hasattr(agent.policy.config, "bc_held_out"):
            return episodes
        generator = derive_generator(agent.setup.seed, "held out")
        episodes, self.steps = _hold_out(episodes, share, agent.policy.frame_stack, generator)
        return episodes

    def losses(self, policy: PolicyModule) -> dict[str, float]:
        """A column for the log, if it holds any steps."""
        return {"held_out_loss": _action_error(policy, self.steps)} if self.steps else {}

    def get_state(self) -> State | None:
        """For a checkpoint."""
        return self.steps.get_state() if self.steps else None

    def restore(self, state: State | None, agent: Agent) -> None:
        """The reverse of `get_state`."""
        if state:
            self.steps = DemonstratedSteps(agent.policy.frame_stack)
            self.steps.set_state(state)


def _hold_out(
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
def _action_error(policy: PolicyModule, steps: DemonstratedSteps) -> float:
    """The mean squared distance of the greedy action from the demonstrated one, as cloning measures it."""
    total, act, rows = 0.0, policy.__call__, steps.rows
    if isinstance(policy, ChunkPolicy):  # a plan costs as much as several updates' rows
        act, rows = policy.first_action, rows[:: math.ceil(len(rows) / _MOST_PLANS)]
    for start in range(0, len(rows), _BATCH):
        observations, actions = steps.take(rows[start : start + _BATCH])
        inputs = to_tensors(observations, policy.device)
        with evaluating(policy):
            greedy = policy.commands.unlimited(act(inputs), inputs)
        total += float(np.square(greedy.cpu().numpy() - actions).sum())
    return total / len(rows)

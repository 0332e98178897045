"""The record of an episode in progress, and how an environment is brought back to it."""

import hashlib
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from reverie.core.observations import Observations
from reverie.envs.checked import Misbehaviour, StepResult
from reverie.envs.snapshot import Snapshot
from reverie.envs.spaces import EnvInfo

# An endless episode's log would grow, and take longer to replay, for ever. This is a million
# steps of a single action, or 250,000 steps of four.
MAX_LOG_BYTES = 4_000_000
MIN_LOG_STEPS = 30_000
_PROBE_STEPS = 20


class Env(Protocol):
    """What a pool needs of an environment, whether it runs in this process or in a worker."""

    info: EnvInfo

    def reset(self, seed: int, out: Observations) -> None:
        """Starts an episode, and writes its first observation into `out`."""

    def step(self, action: np.ndarray, out: Observations) -> StepResult:
        """Takes an agent's action row, and writes the next observation into `out`."""

    def snapshot(self) -> Snapshot:
        """Captures the environment's plain attributes."""

    def apply_snapshot(self, snapshot: Snapshot) -> bool:
        """Restores a snapshot, and returns whether that brought back the whole state."""

    def close(self) -> None:
        """Frees the environment."""


@dataclass(slots=True)
class Episode:
    """An episode's seed, totals and actions so far, from which it can be replayed."""

    seed: int
    length: int = 0
    total_reward: float = 0.0
    success: bool | None = None  # whether any step reported it; None if the environment never does
    log: bytearray = field(default_factory=bytearray)  # the action rows, up to the cap

    def actions(self, action_size: int) -> np.ndarray:
        """The logged action rows, as [steps, action size]."""
        return np.frombuffer(bytes(self.log), np.float32).reshape(-1, action_size)


def log_capacity(action_size: int) -> int:
    """How many of an episode's steps are logged."""
    return max(MAX_LOG_BYTES // (4 * action_size), MIN_LOG_STEPS)


def bring_back(env: Env, episode: Episode, snapshot: Snapshot, observation: Observations, action_size: int) -> bool:
    """Puts a fresh environment where the episode stood. Returns whether that worked.

    Replaying the seed and actions rebuilds a simulator's insides; the snapshot then adds what no
    seed determines, such as a count of episodes. The snapshot alone is trusted only if it is complete
    and the environment does the same thing from it twice.
    """
    scratch = {key: np.zeros_like(array) for key, array in observation.items()}
    actions = episode.actions(action_size)
    try:
        replayed = _replays(env, episode, actions, scratch) and all(
            np.array_equal(scratch[key], array) for key, array in observation.items()
        )
        complete = env.apply_snapshot(snapshot)
        if replayed or not complete:
            return replayed
        action = actions[-1] if len(actions) else np.zeros(action_size, np.float32)
        first, second = (_probe(env, snapshot, episode.seed, action, scratch) for _ in range(2))
    except Misbehaviour:
        return False
    return first == second


def _replays(env: Env, episode: Episode, actions: np.ndarray, out: Observations) -> bool:
    env.reset(episode.seed, out)
    if len(actions) < episode.length:
        return False
    total_reward = 0.0
    for action in actions:
        reward, terminated, truncated, _, _ = env.step(action, out)
        total_reward += reward
        if terminated or truncated:
            return False
    return total_reward == episode.total_reward


def _probe(env: Env, snapshot: Snapshot, seed: int, action: np.ndarray, out: Observations) -> bytes:
    """A digest of the next few steps and a reset. Leaves the environment at the snapshot."""
    digest = hashlib.sha256()
    for _ in range(_PROBE_STEPS):
        result = env.step(action, out)
        digest.update(repr(result).encode() + b"".join(array.tobytes() for array in out.values()))
        if result[1] or result[2]:
            break
    env.reset(seed, out)
    digest.update(b"".join(array.tobytes() for array in out.values()))
    env.reset(seed ^ 1, out)  # state that the snapshot misses, such as a module's, now differs for the next probe
    env.apply_snapshot(snapshot)
    return digest.digest()

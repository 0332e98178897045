"""The record of an episode in progress, and how an environment is brought back to it."""

import collections
import hashlib
import time
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from reverie.core.masks import MASK
from reverie.core.observations import Observations
from reverie.envs.calls import MethodCall
from reverie.envs.checked import CheckedEnv, Misbehaviour, StepResult
from reverie.envs.snapshot import Snapshot
from reverie.envs.spaces import EnvInfo
from reverie.envs.watchdog import REPLAY_SECONDS

# An endless episode's log would grow, and take longer to replay, for ever. This is a million
# steps of a single action, or 250,000 steps of four.
MAX_LOG_BYTES = 4_000_000
MIN_LOG_STEPS = 30_000
_PROBE_STEPS = 20
_TimedCalls = collections.deque[tuple[int, MethodCall]]  # each with the episode's length at which it came


class Env(Protocol):
    """What a pool needs of an environment, whether it runs in this process or in a worker."""

    info: EnvInfo

    def reset(self, seed: int, out: Observations) -> None:
        """Starts an episode, and writes its first observation into `out`."""

    def step(self, action: np.ndarray, out: Observations) -> StepResult:
        """Takes an agent's action row, and writes the next observation into `out`."""

    def can_sense(self) -> bool:
        """Whether the environment offers `sense()`."""

    def sense(self, out: Observations) -> None:
        """Writes a fresh observation into `out`."""

    def call(self, call: MethodCall) -> Any:
        """Calls a method of the environment or of a wrapper, and returns its answer."""

    def mask_convention(self) -> str:
        """Where the environment offers an action mask, as far as is known, or nothing."""

    def snapshot(self) -> Snapshot:
        """Captures the environment's plain attributes."""

    def constants(self) -> dict[str, str]:
        """A digest of each numeric attribute that still has the value that the constructor gave it."""


_STORED = ("seed", "length", "total_reward", "success", "final_success", "corrections")


@dataclass(slots=True)
class Episode:
    """An episode's seed, totals and actions so far, from which it can be replayed."""

    seed: int
    length: int = 0
    total_reward: float = 0.0
    success: bool | None = None  # whether any step reported it; None if the environment never does
    log: bytearray = field(default_factory=bytearray)  # the action rows, up to the cap
    earlier_reward: float = 0.0  # the total before the latest step
    call_steps: tuple[int, ...] = ()  # its length at each of a curriculum's calls that came during it
    final_success: bool | None = None  # the latest report
    corrections: int = 0  # steps in which an operator took over
    has_failed: bool = False  # a fault cut it short

    def actions(self, action_size: int) -> np.ndarray:
        """The logged action rows, as [steps, action size]."""
        return np.frombuffer(bytes(self.log), np.float32).reshape(-1, action_size)

    def get_state(self, action_size: int) -> dict[str, Any]:
        """What a checkpoint holds of it."""
        totals = {name: getattr(self, name) for name in _STORED} | {"total_reward": float(self.total_reward)}
        return totals | {"actions": self.actions(action_size), "call_steps": list(self.call_steps)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Episode":
        """The reverse of `get_state`."""
        log = bytearray(state["actions"].tobytes())
        return cls(**{name: state[name] for name in _STORED}, log=log, call_steps=tuple(state["call_steps"]))

    def before_its_last_step(self, action_size: int) -> "Episode":
        """A copy without the latest step."""
        length = self.length - 1
        log = self.log[: 4 * action_size * length]
        return replace(self, length=length, total_reward=self.earlier_reward, log=log)


def log_capacity(action_size: int) -> int:
    """How many of an episode's steps are logged."""
    return max(MAX_LOG_BYTES // (4 * action_size), MIN_LOG_STEPS)


class SavedEnv(NamedTuple):
    """What a checkpoint holds of one environment."""

    episode: Episode
    observation: Observations
    snapshot: Snapshot | None
    snapshot_is_older: bool  # it is from an earlier checkpoint, because a call hung
    calls: list[MethodCall]  # all that a curriculum has made in the run


class Progress(NamedTuple):
    """How far a replay has got."""

    steps: int
    is_restored: bool | None  # None until it has ended


class Replay:
    """Puts a fresh environment where a saved episode stood, a stretch at a time.

    Replaying the seed and actions rebuilds a simulator's insides; the snapshot then adds what no
    seed determines, such as a count of episodes. The snapshot alone is trusted only if it is complete
    and the environment does the same thing from it twice.
    """

    def __init__(self, env: CheckedEnv, saved: SavedEnv) -> None:
        self._work = _bring_back(env, saved)
        self._steps = 0

    def advance(self) -> Progress:
        """Works for a moment."""
        deadline = time.monotonic() + REPLAY_SECONDS
        try:
            while time.monotonic() < deadline:
                next(self._work)
                self._steps += 1
        except StopIteration as end:
            return Progress(self._steps, end.value)
        except Misbehaviour:
            return Progress(self._steps, False)
        return Progress(self._steps, None)


def _bring_back(env: CheckedEnv, saved: SavedEnv) -> Generator[None, None, bool]:
    """Yields after each step, and returns whether the environment came back."""
    episode, observation, snapshot, snapshot_is_older, calls = saved
    scratch = env.observation_layout.zeros()
    actions = episode.actions(env.action_layout.size)
    earlier = len(calls) - len(episode.call_steps)
    before_snapshot = min(snapshot.get("calls", 0), earlier) if snapshot and snapshot_is_older else earlier
    if earlier or (snapshot and snapshot_is_older):
        env.reset(episode.seed, scratch)
    for call in calls[:before_snapshot]:
        env.call(call)
    if snapshot and snapshot_is_older:  # it still holds what outlasts an episode
        env.apply_snapshot(snapshot)
    elif snapshot:
        env.generators.set_state(snapshot.get("generators"))
    for call in calls[before_snapshot:earlier]:
        env.call(call)
    later = collections.deque(zip(episode.call_steps, calls[earlier:], strict=True))
    try:
        replayed = yield from _replays(env, episode, actions, later, scratch)
    except Misbehaviour:
        _make_calls(env, later, episode.length)
        raise
    _make_calls(env, later, episode.length)  # also where the episode is lost, as the next one needs them
    replayed = replayed and all(np.array_equal(scratch[key], array) for key, array in observation.items())
    if snapshot is None or snapshot_is_older:
        return replayed
    complete = env.apply_snapshot(snapshot)
    if replayed or not complete:
        return replayed
    action = actions[-1] if len(actions) else np.zeros(env.action_layout.size, np.float32)
    mask = observation.get(MASK)
    first = yield from _probe(env, snapshot, episode.seed, action, mask, scratch)
    second = yield from _probe(env, snapshot, episode.seed, action, mask, scratch)
    return first == second


def _make_calls(env: CheckedEnv, calls: _TimedCalls, length: int) -> None:
    while calls and calls[0][0] <= length:
        env.call(calls.popleft()[1])


def _replays(
    env: CheckedEnv, episode: Episode, actions: np.ndarray, calls: _TimedCalls, out: Observations
) -> Generator[None, None, bool]:
    env.reset(episode.seed, out)
    if len(actions) < episode.length or env.native:  # whose seed is not its generator, even if the screens agree
        return False
    total_reward = 0.0
    for length, action in enumerate(actions):
        yield
        _make_calls(env, calls, length)
        reward, terminated, truncated, _ = env.step(action, out)
        total_reward += reward
        if terminated or truncated:
            return False
    return total_reward == episode.total_reward


def _probe(
    env: CheckedEnv, snapshot: Snapshot, seed: int, action: np.ndarray, mask: np.ndarray | None, out: Observations
) -> Generator[None, None, bytes]:
    """A digest of the next few steps and a reset. Leaves the environment at the snapshot."""
    digest = hashlib.sha256()
    generator = np.random.default_rng(0)
    for _ in range(_PROBE_STEPS):
        yield
        result = env.step(action if mask is None else env.action_layout.random(generator, 1, mask[None])[0], out)
        mask = out.get(MASK)
        digest.update(repr(result).encode() + b"".join(array.tobytes() for array in out.values()))
        if result[1] or result[2]:
            break
    yield
    env.reset(seed, out)
    digest.update(b"".join(array.tobytes() for array in out.values()))
    yield
    env.reset(seed ^ 1, out)  # state that the snapshot misses, such as a module's, now differs for the next probe
    env.apply_snapshot(snapshot)
    return digest.digest()

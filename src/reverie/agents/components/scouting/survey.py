"""A run's first steps, which show whether its rewards are rare."""

import hashlib
import math

import numpy as np

from reverie.core.actions import ActionLayout
from reverie.core.observations import VECTOR, ObservationLayout, Observations
from reverie.core.state import State, Stateful
from reverie.core.transition import Transition

SURVEYED_STEPS = 1000
WIDEST_VECTOR = 256  # a wider one is only ever compared whole, as a picture is
_STEADY_SHARE = 0.8  # of the steps, in which a clock ticks alike; it starts again in the others
_COLUMNS = (
    *("vectors", "fingerprints", "next_vectors", "next_fingerprints"),
    *("actions", "rewards", "terminated", "is_step"),
)


def fingerprint(observations: Observations, row: int | tuple[int, ...], more: bytes = b"") -> int:
    """A number that only equal observations share."""
    parts = b"".join([more, *(observations[key][row].tobytes() for key in sorted(observations))])
    return int.from_bytes(hashlib.blake2b(parts, digest_size=8).digest(), signed=True)


class Survey(Stateful):
    """Keeps the steps of the first `envs` environments, a row for each, while it has `steps_left`.

    Of the observations before and after a step, it keeps the vector, and a fingerprint of all else.
    """

    def __init__(self, observations: ObservationLayout, actions: ActionLayout, envs: int) -> None:
        shape = (math.ceil(SURVEYED_STEPS / envs), envs)
        width = observations.vector_size * (observations.vector_size <= WIDEST_VECTOR)
        self.steps = 0
        self.vectors = np.zeros((*shape, width), np.float32)
        self.fingerprints = np.zeros(shape, np.int64)
        self.next_vectors = np.zeros_like(self.vectors)
        self.next_fingerprints = np.zeros_like(self.fingerprints)
        self.actions = np.zeros((*shape, actions.size), np.float32)
        self.rewards = np.zeros(shape)
        self.terminated = np.zeros(shape, bool)
        self.is_step = np.ones(shape, bool)

    @property
    def steps_left(self) -> int:
        """Of each environment."""
        return len(self.rewards) - self.steps

    def add(self, transition: Transition, *, is_stretch: bool = False) -> None:
        """One step of every environment, or a stretch of them."""
        count, envs = len(transition.reward) if is_stretch else 1, self.rewards.shape[1]
        rows = slice(self.steps, self.steps + count)
        given = np.s_[:, :envs] if is_stretch else np.s_[None, :envs]
        for whole, vectors, fingerprints in (
            (transition.observation, self.vectors, self.fingerprints),
            (transition.next_observation, self.next_vectors, self.next_fingerprints),
        ):
            observations = {key: array[given] for key, array in whole.items()}
            if vectors.size:
                vectors[rows] = observations.pop(VECTOR)
            fingerprints[rows] = [[fingerprint(observations, (t, env)) for env in range(envs)] for t in range(count)]
        self.actions[rows] = transition.action[given]
        self.rewards[rows] = transition.reward[given]
        self.terminated[rows] = transition.terminated[given]
        self.is_step[rows] = ~transition.void[given]
        self.steps += count

    @property
    def clocks(self) -> np.ndarray:
        """The features that count the steps, if they alone keep the world from being small."""
        ticks = np.diff(self.vectors, axis=0)[self.is_step[1:]]
        tick = np.median(ticks, axis=0)
        is_clock = np.mean(np.abs(ticks - tick) < 0.05 * np.abs(tick), axis=0) >= _STEADY_SHARE
        return np.asarray(is_clock & self._is_small_by(~is_clock) & (not self._is_small_by(slice(None))))

    @property
    def world_is_small(self) -> bool:
        """Whether most steps began at a place that had come before. A final observation may be anything."""
        return self._is_small_by(~self.clocks)

    @property
    def arrivals(self) -> np.ndarray:
        """For each step, a number that it shares with those that led to the same observation, but for `clocks`."""
        return self._places(self.next_fingerprints, self.next_vectors[..., ~self.clocks])

    def _is_small_by(self, features: np.ndarray | slice) -> bool:
        places = self._places(self.fingerprints, self.vectors[..., features])
        return 2 * len(np.unique(places)) <= len(places)

    def _places(self, fingerprints: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        rows = np.column_stack([fingerprints[self.is_step], vectors[self.is_step]])
        return np.unique(rows, axis=0, return_inverse=True)[1].ravel()

    def get_state(self) -> State:
        """Only the rows that are filled."""
        return {name: getattr(self, name)[: self.steps] for name in _COLUMNS}

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`."""
        self.steps = len(state["rewards"])
        for name in _COLUMNS:
            getattr(self, name)[: self.steps] = state[name]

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
_COLUMNS = ("vectors", "fingerprints", "actions", "rewards", "terminated", "is_step")


def fingerprint(observations: Observations, row: int | tuple[int, ...], more: bytes = b"") -> int:
    """A number that only equal observations share."""
    parts = b"".join([more, *(observations[key][row].tobytes() for key in sorted(observations))])
    return int.from_bytes(hashlib.blake2b(parts, digest_size=8).digest(), signed=True)


def _mostly_repeat(places: np.ndarray) -> bool:
    return 2 * len(np.unique(places)) <= len(places)


class Survey(Stateful):
    """Keeps the steps of the first `envs` environments, a row for each, while it has `steps_left`.

    Of the observation that a step led to, it keeps the vector, and a fingerprint of all else.
    """

    def __init__(self, observations: ObservationLayout, actions: ActionLayout, envs: int) -> None:
        shape = (math.ceil(SURVEYED_STEPS / envs), envs)
        width = observations.vector_size * (observations.vector_size <= WIDEST_VECTOR)
        self.steps = 0
        self.vectors = np.zeros((*shape, width), np.float32)
        self.fingerprints = np.zeros(shape, np.int64)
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
        observations = {key: array[given] for key, array in transition.next_observation.items()}
        if self.vectors.size:
            self.vectors[rows] = observations.pop(VECTOR)
        self.fingerprints[rows] = [[fingerprint(observations, (t, env)) for env in range(envs)] for t in range(count)]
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
        do_matter = _mostly_repeat(self._places_by(~is_clock)) and not _mostly_repeat(self._places_by(slice(None)))
        return np.asarray(is_clock & do_matter)

    @property
    def places(self) -> np.ndarray:
        """For each step, a number that it shares with those that led to the same observation, but for `clocks`."""
        return self._places_by(~self.clocks)

    def _places_by(self, features: np.ndarray | slice) -> np.ndarray:
        rows = np.column_stack([self.fingerprints[self.is_step], self.vectors[self.is_step][:, features]])
        return np.unique(rows, axis=0, return_inverse=True)[1].ravel()

    @property
    def world_is_small(self) -> bool:
        """Whether most steps led to a place that had come before."""
        return _mostly_repeat(self.places)

    def get_state(self) -> State:
        """Only the rows that are filled."""
        return {name: getattr(self, name)[: self.steps] for name in _COLUMNS}

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`."""
        self.steps = len(state["rewards"])
        for name in _COLUMNS:
            getattr(self, name)[: self.steps] = state[name]

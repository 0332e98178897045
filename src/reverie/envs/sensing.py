"""An environment may offer `sense()`, which gives a fresh observation without taking a step."""

import itertools
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from reverie.core.errors import InputError
from reverie.envs.calls import layers_of

SENSE = "sense"


def find_sensing(env: Any) -> Callable[[], Any] | None:
    """A function that senses through the environment's wrappers, or None if it offers none."""
    layers = list(layers_of(env))
    depth = next((index for index, layer in enumerate(layers) if callable(getattr(layer, SENSE, None))), None)
    if depth is None:
        return None
    changes = []
    for wrapper, inner in reversed(list(itertools.pairwise(layers[: depth + 1]))):
        if isinstance(wrapper, gym.ObservationWrapper):
            changes.append(wrapper.observation)
        elif not _leaves_observations_alone(wrapper, inner):
            raise InputError(
                f"The environment has {SENSE}(), but its wrapper {type(wrapper).__name__} may change observations. "
                f"Give the wrapper a {SENSE}() of its own, such as: return self.env.get_wrapper_attr('{SENSE}')()"
            )

    def sense() -> Any:
        observation = getattr(layers[depth], SENSE)()
        for change in changes:
            observation = change(observation)
        return observation

    return sense


def _leaves_observations_alone(wrapper: Any, inner: Any) -> bool:
    is_known = isinstance(wrapper, gym.ActionWrapper | gym.RewardWrapper) or type(wrapper).__module__.startswith(
        "gymnasium."
    )
    return (is_known or type(wrapper).step is gym.Wrapper.step) and wrapper.observation_space == inner.observation_space

"""Finds the wrappers that keep running statistics, which each new copy of an environment starts without."""

from typing import Any

import gymnasium as gym

from reverie.envs.snapshot import layers_of

_SPREADS = ("var", "variance", "std", "m2")
_COUNTS = ("count", "n", "num_steps", "steps")


def statistics_keepers(env: Any) -> dict[str, str]:
    """The name of each such wrapper, with what it rescales: "rewards" or "observations"."""
    found = {}
    for layer in layers_of(env):
        attributes = getattr(layer, "__dict__", {})
        holders = [name for name, value in attributes.items() if name != "env" and _are_running_moments(value)]
        is_wrapper = isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper)
        if not (holders or (is_wrapper and _are_running_moments(layer))):
            continue
        words = " ".join([type(layer).__name__, *holders]).lower()
        if isinstance(layer, gym.RewardWrapper) or "rew" in words or "ret" in words:
            found[type(layer).__name__] = "rewards"
        elif getattr(layer, "update_running_mean", True):  # Gymnasium's switch that freezes them
            found[type(layer).__name__] = "observations"
    return found


def _are_running_moments(thing: Any) -> bool:
    names = [str(name).lower() for name in getattr(thing, "__dict__", {})]

    def has(*words: str) -> bool:
        return any(name == word or name.endswith(f"_{word}") for name in names for word in words)

    return not isinstance(thing, type) and has("mean") and has(*_SPREADS) and has(*_COUNTS)

"""Finds and refuses the wrappers that keep running statistics, which each new copy of an environment starts without."""

from typing import Any

import gymnasium as gym

from reverie.core.errors import InputError
from reverie.envs.snapshot import layers_of

_SPREADS = ("var", "variance", "std", "m2")
_COUNTS = ("count", "n", "num_steps", "steps")
_SWITCH = "update_running_mean"  # Gymnasium's, which freezes them
_IN_GYMNASIUM = {"obs_rms": ("NormalizeObservation", "observations"), "return_rms": ("NormalizeReward", "rewards")}
_REFUSALS = {
    "observations": (
        "They would start afresh in each evaluation, and be missing from the saved policy and its export. Remove it, "
        "and use --normalize-observations, which is on by default and is saved with the policy."
    ),
    "rewards": (
        "Logged and evaluated returns would be rescaled, each differently. Remove it, and with ppo use "
        "--normalize-rewards, which leaves returns true; with another agent, scale the rewards by a constant."
    ),
}


def refuse_statistics(keepers: dict[str, str]) -> None:
    """Raises an `InputError` that names each of `statistics_keepers`, if there are any."""
    sentences = [f"{name} keeps running statistics of {what}. {_REFUSALS[what]}" for name, what in keepers.items()]
    if sentences:
        raise InputError(f"{' '.join(sentences)} If they are fixed, or rescale nothing, set its {_SWITCH} to False.")


def statistics_keepers(env: Any) -> dict[str, str]:
    """The name of each such wrapper that is not frozen, with what it rescales: "rewards" or "observations"."""
    found = {}
    layers = layers_of(env)
    for layer in layers:
        attributes = getattr(layer, "__dict__", {})
        holders = [name for name, value in attributes.items() if name != "env" and _are_running_moments(value)]
        is_wrapper = isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper)
        if (holders or (is_wrapper and _are_running_moments(layer))) and getattr(layer, _SWITCH, True):
            words = " ".join([type(layer).__name__, *holders]).lower()
            is_of_rewards = isinstance(layer, gym.RewardWrapper) or "rew" in words or "ret" in words
            found[type(layer).__name__] = "rewards" if is_of_rewards else "observations"
    return found | _within_a_batch(layers[-1])


def _within_a_batch(batch: Any) -> dict[str, str]:
    """Environments in other processes can only be asked for an attribute by its name."""
    if isinstance(batch, gym.vector.SyncVectorEnv):
        return {name: what for env in batch.envs for name, what in statistics_keepers(env).items()}
    if not isinstance(batch, gym.vector.AsyncVectorEnv):
        return {}
    found = dict(named for holder, named in _IN_GYMNASIUM.items() if any(batch.call("has_wrapper_attr", holder)))
    is_frozen = found and all(batch.call("has_wrapper_attr", _SWITCH)) and not any(batch.get_attr(_SWITCH))
    return {} if is_frozen else found


def _are_running_moments(thing: Any) -> bool:
    names = [str(name).lower() for name in getattr(thing, "__dict__", {})]

    def has(*words: str) -> bool:
        return any(name == word or name.endswith(f"_{word}") for name in names for word in words)

    return not isinstance(thing, type) and has("mean") and has(*_SPREADS) and has(*_COUNTS)

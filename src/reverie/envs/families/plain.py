"""A registered environment, without any family's adapter."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


def make_plain(spec: EnvSpec, args: dict[str, Any]) -> gym.Env:
    """Makes a registered environment with Gymnasium's checker off."""
    # Gymnasium's checker would only repeat what `CheckedEnv` does at every step.
    return gym.make(spec, **{"disable_env_checker": True, **args})

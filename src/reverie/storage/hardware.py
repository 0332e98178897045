"""What follows for a run's settings when it controls one machine."""

from collections.abc import Mapping
from typing import Any

from reverie.core.errors import InputError
from reverie.envs.spaces import EnvInfo

_SWITCHES = ("hardware", "real_time", "control_period")


def settings_of_one_machine(settings: Mapping[str, Any], asked: Mapping[str, Any], info: EnvInfo) -> dict[str, Any]:
    """The values that `hardware`, `real_time` or `control_period` imply, or none if the run has none of those.

    `asked` are the settings that the user has just given. One that contradicts those values is refused.
    """
    settings = {**settings, "hardware": settings.get("hardware") or info.is_hardware}
    for name in (*_SWITCHES, "max_faults"):
        if settings.get(name) and info.count:
            raise InputError(f"{name} needs a single environment, but this is a batch, which resets by itself.")
    if not (switch := next((name for name in _SWITCHES if settings.get(name)), "")):
        return {}
    implied: dict[str, Any] = {"num_envs": 1, "restore_env": "reset"}
    reasons = {"num_envs": "one machine is controlled", "restore_env": "no command is ever replayed"}
    if settings["hardware"]:
        implied["hardware"] = True
        reasons["hardware"] = "the environment's metadata cannot be overruled"
        if not (settings.get("eval_env") or settings.get("eval_env_args")):
            implied["eval_every"] = 0
            reasons["eval_every"] = "there is no second copy to evaluate on, unless eval_env names a simulator"
    for name, value in implied.items():
        if asked.get(name, value) != value:
            raise InputError(f"{name} is {asked[name]}, but with {switch}, {reasons[name]}. Leave {name} out.")
    return implied

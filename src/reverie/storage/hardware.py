"""What follows for a run's settings from what it steps: one machine, an object or a batch."""

from collections.abc import Mapping
from typing import Any

from reverie.config.layers import Layer, Level, Settings
from reverie.core.errors import InputError
from reverie.envs.source import EnvSource
from reverie.envs.spaces import EnvInfo
from reverie.storage.config import RUN_FIELDS

SWITCHES = ("hardware", "real_time", "control_period")


def machine_layer(settings: Mapping[str, Any], info: EnvInfo) -> Layer:
    """What `hardware`, `real_time` or `control_period` imply. It is empty if the run has none of those."""
    settings = {**settings, "hardware": settings.get("hardware") or info.is_hardware}
    for name in (*SWITCHES, "max_faults"):
        if settings.get(name) and info.count:
            raise InputError(f"{name} needs a single environment, but this is a batch, which resets by itself.")
    implied: dict[str, tuple[Any, str]] = {}
    if switch := next((name for name in SWITCHES if settings.get(name)), ""):
        implied["num_envs"] = 1, "one machine is controlled"
        implied["restore_env"] = "reset", "no command is ever replayed"
    if settings["hardware"]:
        implied["hardware"] = True, "the environment's metadata cannot be overruled"
        if not settings.get("eval_env"):
            implied["eval_every"] = 0, "there is no second copy to evaluate on, unless eval_env names a simulator"
    values = {name: value for name, (value, _) in implied.items()}
    reasons = {name: f"with {switch}, {reason}. Leave {name} out" for name, (_, reason) in implied.items()}
    return Layer(Level.IMPLIED, " for this machine", values, reasons)


def settings_of_one_machine(settings: Mapping[str, Any], asked: Mapping[str, Any], info: EnvInfo) -> dict[str, Any]:
    """The values of that layer. A setting that the user has just `asked` for is refused if it contradicts them."""
    layer = machine_layer(settings, info)
    Settings(
        RUN_FIELDS, {}, [layer, Layer(Level.GIVEN, "", {name: settings.get(name) for name in asked})]
    ).require_consistent()
    return dict(layer.values)


def ready_made_layer(settings: Settings, source: EnvSource, info: EnvInfo) -> Layer:
    """What an object or a batch settles by itself."""
    count = info.count or 1
    fix = "size the batch where it is made, as by --env-arg" if info.count else "give a function that makes one"
    # An object cannot be made again, and a simulator of tensors often cannot be made twice in a process.
    is_alone = (source.is_object or info.device) and not (settings["eval_env"] or settings["eval_env_args"])
    values = {"num_envs": count} | ({"eval_every": 0} if is_alone else {})
    reasons = {"num_envs": f"the environment has {count}. Leave that out, or {fix}"}
    return Layer(Level.IMPLIED, " for an environment that cannot be made again", values, reasons)

"""The seed and actions of an episode that went wrong, as a file that `reverie check` can replay."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.errors import Halted, InputError, RunError, describe
from reverie.envs.calls import MethodCall
from reverie.envs.source import EnvSource
from reverie.envs.vector import EnvFault, EnvHang
from reverie.storage.config_file import decode_text
from reverie.storage.files import FORMAT_VERSION, check_version, write_atomically

MAX_BYTES = 200_000_000


@dataclass(frozen=True)
class SavedFault:
    """What a fault file holds: enough to replay the episode."""

    env_args: dict[str, Any]
    cause: str
    seed: int
    episode_step: int
    actions: np.ndarray
    step_timeout: float | None  # if that is what it exceeded
    calls: list[tuple[int, MethodCall]]  # a curriculum's, each with the episode's length then, or -1 if it came earlier
    is_of_hardware: bool


def report_fault(fault: EnvFault, source: EnvSource, folder: Path, step: int, role: str) -> RunError:
    """Saves the episode, and returns the error that tells the user of it."""
    where = f"At step {step}, {role} {fault.index} failed on step {fault.episode.length} of its episode"
    kind = Halted if fault.is_halt else RunError
    if fault.calls is None:
        return kind(f"{where}: {fault.cause}.")
    earlier = (-1,) * (len(fault.calls) - len(fault.episode.call_steps))
    path = folder / f"step-{step}-env-{fault.index}.json"
    contents = {
        "format_version": FORMAT_VERSION,
        "env": source.name,
        "env_args": source.args,
        "step": step,
        "env_index": fault.index,
        "cause": fault.cause,
        "seed": fault.episode.seed,
        "episode_step": fault.episode.length,
        "actions": fault.actions.tolist(),
        "calls": list(zip(earlier + fault.episode.call_steps, fault.calls, strict=True)),
    }
    if isinstance(fault, EnvHang) and fault.timeout:
        contents["step_timeout"] = fault.timeout
    if fault.is_of_hardware:
        contents["hardware"] = True
    try:
        write_atomically(path, json.dumps(contents, default=str).encode())
        words = shlex.join([source.name, *_flags(source), "--replay", str(path)])
        advice = f"To replay the episode: reverie check {words}"
        replay = f"Its actions are in {path}." if fault.is_of_hardware else advice
    except RunError as error:
        replay = f"The episode was not saved. {error}"
    return kind(f"{where} (seed {fault.episode.seed}): {fault.cause}.\n{replay}")


def _flags(source: EnvSource) -> list[str]:
    """The command names the wrappers, so that a fault file alone never causes an import."""
    names = [wrapper if isinstance(wrapper, str) else "FILE.py:NAME" for wrapper in source.wrappers]
    return [word for name in names for word in ("--wrapper", name)] + (["--action-mask"] if source.action_mask else [])


def read_fault(path: Path) -> SavedFault:
    """Reads a file that `report_fault` wrote."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
        saved = json.loads(decode_text(path.read_bytes()))
        check_version(saved, path)
        return SavedFault(
            dict(saved["env_args"]),
            str(saved["cause"]),
            int(saved["seed"]),
            int(saved["episode_step"]),
            np.array(saved["actions"], np.float32),
            float(saved["step_timeout"]) if "step_timeout" in saved else None,
            [
                (int(length), MethodCall(str(name), list(arguments), dict(keywords)))
                for length, (name, arguments, keywords) in saved.get("calls", [])
            ],
            bool(saved.get("hardware")),
        )
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"Cannot read {path} as a fault ({describe(error)}). Give a file from a run's faults folder."
        ) from error

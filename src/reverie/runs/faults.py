"""The seed and actions of an episode that went wrong, as a file that `reverie check` can replay."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.errors import InputError, RunError, describe
from reverie.envs.pool import EnvFault, EnvHang
from reverie.envs.source import EnvSource
from reverie.runs.config_file import decode_text
from reverie.runs.files import FORMAT_VERSION, check_version, write_atomically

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


def report_fault(fault: EnvFault, source: EnvSource, folder: Path, step: int, role: str) -> RunError:
    """Saves the episode, and returns the error that tells the user of it."""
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
    }
    if isinstance(fault, EnvHang) and fault.timeout:
        contents["step_timeout"] = fault.timeout
    try:
        write_atomically(path, json.dumps(contents, default=str).encode())
        replay = f"To replay the episode: reverie check {shlex.quote(source.name)} --replay {shlex.quote(str(path))}"
    except RunError as error:
        replay = f"The episode was not saved. {error}"
    return RunError(
        f"At step {step}, {role} {fault.index} failed on step {fault.episode.length} of its episode "
        f"(seed {fault.episode.seed}): {fault.cause}.\n{replay}"
    )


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
        )
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"Cannot read {path} as a fault ({describe(error)}). Give a file from a run's faults folder."
        ) from error

"""A policy as one safetensors file that describes itself, and so needs no environment to load."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from reverie.agents.protocol import PolicyModule
from reverie.agents.registry import find_agent
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError, describe
from reverie.core.observations import ObservationLayout
from reverie.core.spaces import space_from_json, space_to_json
from reverie.core.state import capture_module, restore_module
from reverie.nn.layers import seeded_torch
from reverie.runs.checkpoints import contiguous
from reverie.runs.files import FORMAT_VERSION, check_version, write_atomically

POLICY_NAME = "policy.safetensors"
# All in one entry: safetensors writes several in no fixed order, and equal policies should be equal files.
_HEADER_KEY = "reverie"


def save_policy(path: Path, agent: str, policy: PolicyModule, step: int) -> None:
    arrays = contiguous(capture_module(policy))
    header = {
        "format_version": FORMAT_VERSION,
        "agent": agent,
        "step": step,
        "config": policy.config.to_dict(),
        "observation_space": space_to_json(policy.observation_layout.space),
        "action_space": space_to_json(policy.action_layout.space),
    }
    header["sha256"] = _checksum(header, arrays)
    write_atomically(path, safetensors.numpy.save(arrays, {_HEADER_KEY: json.dumps(header)}))


def load_policy(path: Path) -> PolicyModule:
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            check_version(header, path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  It is no dict.
        if header.pop("sha256") != _checksum(header, arrays):
            raise ValueError("it does not match its checksum")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is damaged, or is not a reverie policy ({describe(error)}). "
            f"To write the latest policy again from its checkpoint, run: reverie resume {path.parent}"
        ) from error
    kind = find_agent(header["agent"])
    observations = ObservationLayout(space_from_json(header["observation_space"]))
    actions = ActionLayout(space_from_json(header["action_space"]))
    with seeded_torch(0):
        policy: PolicyModule = kind.policy_class()(kind.config_class(**header["config"]), observations, actions)
    restore_module(policy, arrays)
    return policy.eval().requires_grad_(False)


def _checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()

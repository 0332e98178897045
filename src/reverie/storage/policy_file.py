"""A policy as one safetensors file that describes itself, and so needs no environment to load."""

import contextlib
import dataclasses
import hashlib
import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from reverie.agents.policy import PolicyModule, make_policy
from reverie.agents.registry import BUILT_IN, AgentKind, find_agent, find_loaded_agent, find_stored_agent
from reverie.config.fields import Config, fields_of
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError, describe
from reverie.core.observations import ObservationLayout
from reverie.core.spaces import space_from_json, space_to_json
from reverie.core.state import StateMismatch, capture_module, restore_module
from reverie.core.user_code import short_name
from reverie.nn.attributes import changed_attributes, set_attributes
from reverie.storage.checkpoints import contiguous
from reverie.storage.config_migrations import migrated_agent_settings
from reverie.storage.files import FORMAT_VERSION, check_version, write_atomically
from reverie.storage.migrations import migrated_policy

POLICY_NAME = "policy.safetensors"
# All in one entry: safetensors writes several in no fixed order, and equal policies should be equal files.
_HEADER_KEY = "reverie"


def save_policy(path: Path, kind: AgentKind, policy: PolicyModule, step: int) -> None:
    """Writes a policy file, atomically."""
    arrays = contiguous(capture_module(policy))
    agent, config = _description(kind, policy.config)
    header = {
        "format_version": FORMAT_VERSION,
        "agent": agent,
        "step": step,
        "config": config,
        "observation_space": space_to_json(policy.observation_layout.space),
        "action_space": space_to_json(policy.action_layout.space),
        "observation_order": policy.observation_layout.order,
        "commands": policy.commands.to_dict(),
        "attributes": changed_attributes(policy, with_modes=False),
        "machine": dataclasses.asdict(policy.machine),
    }
    header |= {"action_mask": True} if policy.observation_layout.mask else {}
    header["sha256"] = _checksum(header, arrays)
    write_atomically(path, safetensors.numpy.save(arrays, {_HEADER_KEY: json.dumps(header)}), make_folders=False)


def _description(kind: AgentKind, config: Config) -> tuple[str, dict[str, Any]]:
    """The agent's name and settings. A subclass with the stock policy is stored as the stock agent."""
    base = kind.base
    settings = config.to_dict()
    if base is not kind and base.name in BUILT_IN and kind.policy_class() is base.policy_class():
        stock = {name: value for name, value in settings.items() if name in fields_of(base.config_class)}
        with contextlib.suppress(InputError):  # the subclass may allow a value that the stock agent refuses
            base.config_class(**stock)
            return base.name, stock
    return kind.name, settings


def load_policy(path: Path, run_agent: str = "") -> PolicyModule:
    """The policy in a file, on the CPU and ready to act. Nothing that the file names is ever imported.

    `run_agent` is the agent that the config of the file's run folder names. If that is a subclass, it is imported
    where the policy needs its code: for its own policy class, or for an encoder that its file registers.
    """
    header, arrays = _read(path)
    name = header["agent"]
    if ":" not in name:
        try:
            return _build(find_agent(name), header, arrays, path)
        except InputError:
            if ":" not in run_agent:
                raise
        find_stored_agent(run_agent)
        return _build(find_agent(name), header, arrays, path)
    if ":" in run_agent:
        return _build(find_stored_agent(run_agent, header["config"]), header, arrays, path)
    if kind := find_loaded_agent(name, header["config"]):
        return _build(kind, header, arrays, path)
    raise InputError(
        f"{path} holds a policy of your own agent, {name}, and a policy file never imports code. "
        "Import the file that defines that class first, pass it with --plugin FILE.py, or give the run's folder."
    )


def origin_of_policy(path: Path) -> dict[str, Any]:
    """The agent that a policy file is of, and the step at which it was written."""
    header = _read(path)[0]
    return {"agent": short_name(header["agent"]), "step": header["step"]}


def settings_in_policy(path: Path) -> dict[str, Any]:
    """The agent's settings that a policy file was trained with, or none if it cannot be read."""
    try:
        return dict(_read(path)[0]["config"])
    except InputError:
        return {}


def step_of_policy(path: Path) -> int:
    """How many environment steps its run had taken."""
    return int(_read(path)[0]["step"])


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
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
            f"To write the latest policy again from its checkpoint, run: reverie resume {shlex.quote(str(path.parent))}"
        ) from error
    return header, arrays


def _build(kind: AgentKind, header: dict[str, Any], arrays: dict[str, np.ndarray], path: Path) -> PolicyModule:
    """Constructs a stored policy and fills in its weights."""
    if unknown := sorted(header["config"].keys() - fields_of(kind.config_class).keys()):
        raise InputError(
            f"{path} has the setting {unknown[0]}, which {kind.label} lacks. Load it with the code that trained it."
        )
    actions = ActionLayout(space_from_json(header["action_space"]))
    masked = actions if header.get("action_mask") else None
    observations = ObservationLayout(
        space_from_json(header["observation_space"]), masked, header.get("observation_order", ())
    )
    config = kind.config_class(**migrated_agent_settings(header["config"], kind.base.name))
    policy: PolicyModule = make_policy(kind.policy_class(), config, observations, actions, 0)
    header, arrays = migrated_policy(header, arrays, policy)
    try:
        restore_module(policy, arrays)
        set_attributes(policy, header["attributes"])
    except StateMismatch as error:
        raise InputError(
            f"The weights in {path} do not fit {type(policy).__name__}: {error}. Load it with the code that trained "
            "it. A subclass that changes the policy's networks must do so in a policy_class of its own."
        ) from error
    policy.commands.load(header["commands"])
    policy.describe_machine(**header["machine"])
    return policy.eval().requires_grad_(False)


def _checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()

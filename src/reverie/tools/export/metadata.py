"""What an exported model says about itself."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from reverie.agents.chunk_policy import ChunkPolicy
from reverie.agents.components.command_limits import limits_in_units
from reverie.core.conversion import scaling_of
from reverie.core.spaces import Leaf, Path, leaves
from reverie.tools.export.graph import DeployedPolicy, tensor_name


def metadata_of(deployed: DeployedPolicy, origin: dict[str, Any]) -> dict[str, str]:
    """ONNX metadata. `origin` has the agent, the step and the run's id, as far as they are known."""
    policy = deployed.policy
    machine = policy.machine
    facts = origin | {"control_period": machine.control_period, "observation_delay": machine.observation_delay}
    if names := machine.action_names:
        columns = policy.action_layout.declared_columns  # the order of the limits
        facts["action_names"] = json.dumps(
            [names[each] for each in columns] if sorted(columns) == list(range(len(names))) else names
        )
    if policy.commands.is_limited:
        layout = policy.action_layout
        outputs = [tensor_name("action", path) for path, leaf in layout.declared_parts for _ in range(leaf.size)]
        facts["command_limits"] = json.dumps({**limits_in_units(policy.commands, layout), "outputs": outputs})
        if policy.commands.remembers:
            columns = layout.declared_columns
            centre, scale = (each[columns].tolist() for each in scaling_of(layout))
            facts["command_memory"] = json.dumps({"columns": columns, "centre": centre, "scale": scale})
    if isinstance(policy, ChunkPolicy):
        facts["chunk"] = json.dumps({"planned": policy.config.chunk, "played": policy.config.play})
    return {name: str(value) for name, value in facts.items() if value is not None} | {
        "reverie_format_version": "2",  # of the inputs and outputs
        "observation_space": _described("observation", deployed.leaves.items()),
        "action_space": _described("action", leaves(deployed.policy.action_layout.space)),
    }


def _described(root: str, parts: Iterable[tuple[Path, Leaf]]) -> str:
    """Strict JSON, by tensor name."""
    tensors = {
        tensor_name(root, path): {
            "kind": leaf.kind,
            "shape": leaf.shape,
            "dtype": leaf.dtype.name,
            "low": _bound(leaf.low),
            "high": _bound(leaf.high),
        }
        for path, leaf in parts
    }
    return json.dumps(tensors, allow_nan=False)


def _bound(bounds: np.ndarray) -> Any:
    """One value if it is the same everywhere. JSON has no infinity, so an open end is null."""
    values = np.where(np.isfinite(bounds), bounds.astype(object), np.array(None))
    return values.flat[0] if (bounds == bounds.flat[0]).all() else values.tolist()

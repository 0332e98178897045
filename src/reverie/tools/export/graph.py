"""A policy from raw observations to valid actions as one module: the layouts' work, in tensor operations."""

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.policy import PolicyModule
from reverie.core.actions import is_discrete, scaling
from reverie.core.errors import InputError
from reverie.core.observations import VECTOR
from reverie.core.spaces import Leaf, Path, leaves
from reverie.nn.encoders import Tensors


def tensor_name(root: str, path: Path) -> str:
    """The name of a model's input or output, such as `observation.arm.0`."""
    return ".".join(map(str, (root, *path)))


def input_dtype(leaf: Leaf) -> np.dtype:
    """The type that the model takes a leaf in. onnxruntime has few kernels for the other integer types."""
    if leaf.dtype.kind == "f":
        return np.dtype(np.float32)
    return leaf.dtype if leaf.dtype in (np.bool_, np.uint8, np.int8, np.int32) else np.dtype(np.int64)


class DeployedPolicy(nn.Module):
    """Takes each leaf of the observation, then the memory. Gives each leaf of the action, then the next memory."""

    def __init__(self, policy: PolicyModule) -> None:
        super().__init__()
        self.policy = policy
        self.leaves = {path: leaf for path, leaf in leaves(policy.observation_layout.space) if leaf.size}
        self.memory_names = list(policy.blank_memory(1))
        self.input_names = [tensor_name("observation", path) for path in self.leaves] + [
            f"memory.{name}" for name in self.memory_names
        ]
        self.output_names = [tensor_name("action", path) for path, _ in leaves(policy.action_layout.space)]
        self.output_names += [f"next_memory.{name}" for name in self.memory_names]
        for names in (self.input_names, self.output_names):
            if repeated := next((name for name in names if names.count(name) > 1), None):
                raise InputError(f"Two parts of a space would both be named {repeated}. Rename the key that has a dot.")

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        """Maps the tensors of `input_names` to those of `output_names`."""
        raw = dict(zip(self.leaves, tensors, strict=False))
        memory = dict(zip(self.memory_names, tensors[len(raw) :], strict=True))
        inputs = self.policy.recall(self._observations(raw), memory)
        rows = self.policy(inputs)
        remembered = self.policy.remember(inputs, rows) if memory else {}
        return *self._actions(rows), *(remembered[name] for name in memory)

    def _observations(self, raw: dict[Path, Tensor]) -> Tensors:
        layout = self.policy.observation_layout
        columns = []
        observations = {}
        for part in layout.vectors:
            values = raw[part.path].reshape(-1, part.leaf.size)
            if part.one_hot_starts is not None:
                counts = part.leaf.counts
                lows = part.leaf.low.reshape(-1).tolist()
                codes = np.concatenate([np.arange(low, low + count) for low, count in zip(lows, counts, strict=True)])
                values = values.long().index_select(
                    1, torch.tensor(np.repeat(np.arange(len(counts)), counts))
                ) == torch.tensor(codes)
            columns.append(values.float())
        if columns:
            observations[VECTOR] = torch.cat(columns, 1)
        for image in layout.images:
            values = raw[image.path].to(torch.uint8 if image.dtype == np.uint8 else torch.float32)
            observations[image.key] = (values.movedim(-1, -3) if image.channels_last else values).reshape(
                -1, *image.shape
            )
        return observations

    def _actions(self, rows: Tensor) -> list[Tensor]:
        layout = self.policy.action_layout
        actions = []
        for path, leaf in leaves(layout.space):
            values = rows[:, layout.starts[path] : layout.starts[path] + leaf.size]
            if is_discrete(leaf):
                values = values.long() + torch.tensor(leaf.low.reshape(-1).astype(np.int64))
            else:
                centre, scale = (torch.tensor(array.astype(np.float32)) for array in scaling(leaf)[:2])
                low, high = _inner_bounds(leaf)
                values = (values * scale + centre).maximum(torch.tensor(low)).minimum(torch.tensor(high))
                values = values if leaf.dtype.kind == "f" else values.round().long()
            actions.append(values.reshape(-1, *leaf.shape))
        return actions


def _inner_bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """The nearest float32 bounds that do not lie outside the true ones."""
    low, high = (bound.reshape(-1).astype(np.float64).clip(-3e38, 3e38) for bound in (leaf.low, leaf.high))
    near_low = low.astype(np.float32)
    near_high = high.astype(np.float32)
    return (
        np.where(near_low < low, np.nextafter(near_low, near_high), near_low),
        np.where(near_high > high, np.nextafter(near_high, near_low), near_high),
    )

"""A policy from raw observations to valid actions as one module: the layouts' work, in tensor operations."""

import math
import re

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.policy import PolicyModule
from reverie.core.errors import InputError
from reverie.core.masks import MASK
from reverie.core.spaces import Leaf, Path, leaves
from reverie.nn.raw import RawActions, RawObservations

VALID = "valid"


def tensor_name(root: str, path: Path) -> str:
    """The name of a model's input or output, such as `observation.arm.0`. A key's own root is not repeated."""
    key = re.sub(rf"^{root}s?\.", "", ".".join(map(str, path)))
    return f"{root}.{key}".rstrip(".")


def input_dtype(leaf: Leaf) -> np.dtype:
    """The type that the model takes a leaf in. onnxruntime has few kernels for the other integer types."""
    if leaf.dtype.kind == "f":
        return np.dtype(np.float32)
    return leaf.dtype if leaf.dtype in (np.bool_, np.uint8, np.int8, np.int32) else np.dtype(np.int64)


class DeployedPolicy(nn.Module):
    """Takes each leaf of the observation, any mask, then the memory. Gives the action's, then the next memory."""

    def __init__(self, policy: PolicyModule) -> None:
        super().__init__()
        self.policy = policy
        layout = policy.observation_layout
        self.read = RawObservations(layout)
        self.decode = RawActions(policy.commands.layout_for(policy.action_layout))
        every_leaf = {path: leaf for path, leaf in leaves(layout.space) if leaf.size}
        self.leaves = {path: leaf for path, leaf in every_leaf.items() if path not in policy.critic_paths}
        self.critic_leaves = {path: every_leaf[path] for path in every_leaf.keys() - self.leaves.keys()}
        self.takes_mask = layout.mask is not None and not layout.mask.is_in_observation
        self.mask_columns = layout.mask.columns().tolist() if layout.mask else []
        self.memory_names = [name for name in policy.whole_memory(1) if name not in policy.critic_memory]
        self.input_names = [tensor_name("observation", path) for path in self.leaves]
        self.input_names += [MASK] if self.takes_mask else []
        self.input_names += [f"memory.{name}" for name in self.memory_names]
        self.output_names = [tensor_name("action", path) for path, _ in leaves(policy.action_layout.space)]
        self.output_names += [f"next_memory.{name}" for name in self.memory_names]
        # A whole number cannot be NaN, so such actions come with a flag.
        self.has_flag = any(leaf.dtype.kind != "f" for _, leaf in leaves(policy.action_layout.space))
        self.output_names += [VALID] if self.has_flag else []
        for names in (self.input_names, self.output_names):
            if repeated := next((name for name in names if names.count(name) > 1), None):
                raise InputError(f"Two parts of a space would both be named {repeated}. Rename the key that has a dot.")

    def blank_memory(self, count: int) -> list[Tensor]:
        """The memory's tensors at an episode's start."""
        blank = self.policy.whole_memory(count)
        return [blank[name] for name in self.memory_names]

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        """Maps the tensors of `input_names` to those of `output_names`.

        A row with an input that is not finite gets NaN for its real actions, is not `valid`, and keeps its memory.
        """
        is_valid = _is_finite(tensors)
        # Clipping and arg max would turn NaN into an ordinary command, or into an index that does not exist.
        rows, remembered = self._step(
            [_where(is_valid, each, 0.0) if each.is_floating_point() else each for each in tensors]
        )
        is_valid = is_valid & _is_finite([rows])
        actions = [
            _where(is_valid, each, math.nan) if each.is_floating_point() else each
            for each in self.decode(_where(is_valid, rows, 0.0)).values()
        ]
        before = tensors[len(tensors) - len(remembered) :]
        memory = [_where(is_valid, new, old) for new, old in zip(remembered, before, strict=True)]
        return *actions, *memory, *([is_valid] if self.has_flag else [])

    def _step(self, tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The action rows, and the next memory."""
        raw = dict(zip(self.leaves, tensors, strict=False))
        masks = [tensors[len(raw)]] if self.takes_mask else [raw[path] for path in raw if path[:1] == (MASK,)]
        memory = dict(zip(self.memory_names, tensors[len(raw) + self.takes_mask :], strict=True))
        unseen = {path: torch.zeros(tensors[0].shape[0], *leaf.shape) for path, leaf in self.critic_leaves.items()}
        observations = self.read(raw | unseen)
        if self.mask_columns:
            observations[MASK] = torch.cat([mask.flatten(1).float() for mask in masks], 1)[:, self.mask_columns] > 0
        inputs = self.policy.inputs_at(observations, memory)
        rows, planned = self.policy.decide(inputs)
        remembered = self.policy.memory_after(inputs | planned, rows) if memory else {}
        return rows, [remembered[name] for name in memory]


def _is_finite(tensors: list[Tensor]) -> Tensor:
    """[batch]: whether all of a row's numbers are."""
    verdict = torch.ones(tensors[0].shape[0], dtype=torch.bool)
    for tensor in (tensor for tensor in tensors if tensor.is_floating_point()):
        verdict = verdict & tensor.isfinite().unsqueeze(-1).flatten(1).all(1)
    return verdict


def _where(rows: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
    return torch.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, otherwise)

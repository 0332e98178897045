"""A trained policy, for use on raw observations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reverie.agents.components.carried import CarriedState
from reverie.agents.policy import PolicyModule
from reverie.core.actions import ActionLayout, BadAction
from reverie.core.arrays import device_of, to_device, to_host
from reverie.core.errors import InputError
from reverie.core.observations import Observations
from reverie.inference.reading import Reader
from reverie.nn.encoders import to_tensors
from reverie.nn.modes import evaluating

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Inspection:
    """What a policy makes of one observation. A field that the agent does not have is None.

    For a batch, every field but `support` has one more axis in front.
    """

    value: Any  # a float, in units of return
    hidden: np.ndarray  # the activations of the last hidden layer
    probabilities: np.ndarray | None = None  # [options], or [choices, most options] padded with zeros
    q_values: np.ndarray | None = None  # [options], or for CQN [levels, dimensions, bins] on the greedy path
    return_probabilities: np.ndarray | None = None  # over `support`: for each Q-value, or for STORM's value
    support: np.ndarray | None = None  # [atoms], in units of return


class Policy:
    """A loaded policy, made by `reverie.load`. Call it with one observation to get one action."""

    def __init__(self, module: PolicyModule, seed: int | None = None, origin: tuple[Path, bool] | None = None) -> None:
        self._origin = origin  # where it was loaded from, and whether as the best one
        self._module = module
        self._actions = module.commands.layout_for(module.action_layout)
        self._generator = np.random.default_rng(seed)
        self._reader = Reader(module.observation_layout, "The policy", optional=module.critic_paths)
        self._memory = CarriedState(module, 1)
        self._batch_memory: CarriedState | None = None
        self._batch_size = 0

    @property
    def module(self) -> PolicyModule:
        """Its networks, as a `torch.nn.Module`."""
        return self._module

    def __call__(self, observation: Any, *, greedy: bool = True, action_mask: Any = None) -> Any:
        """The action for one observation: the greedy one, or with `greedy=False` a sampled one.

        A policy that was trained with masks needs `action_mask`, unless that is part of the observation.
        """
        rows = self._act(self._reader.one(observation, action_mask), self._memory, greedy)
        return self._actions.decode(rows[0])

    def batch(self, observations: Any, *, greedy: bool = True, action_mask: Any = None) -> Any:
        """A vector environment's actions for its observations: as tensors, if those are.

        Each row has a memory of its own, which `reset` clears.
        """
        batch = self._reader.many(observations, action_mask)
        count = len(next(iter(batch.values())))
        if self._batch_memory is None or not self._batch_memory.arrays:
            self._batch_memory = CarriedState(self._module, count)
            self._batch_size = count
        if count != self._batch_size:
            raise InputError(f"The policy remembers {self._batch_size} rows, but got {count}. Call reset() first.")
        rows = self._act(batch, self._batch_memory, greedy)
        return to_device(self._actions.decode_batch(rows), device_of(observations))

    def _act(self, observations: Observations, memory: CarriedState, greedy: bool) -> np.ndarray:
        memory.push(observations)
        with torch.no_grad():
            rows = memory.command(None if greedy else self._generator)
        rows = self._actions.clipped(rows)
        memory.record(rows)
        return rows

    def executed(self, action: Any) -> None:
        """Tells it that this action was executed in place of its latest, as when an operator takes over.

        Its next command keeps within the limits from this one. If the two differ, it drops any pending actions.
        """
        if self._batch_memory and not self._memory.inputs:
            raise InputError("executed follows a call with one observation, and not batch. Load a policy for each row.")
        layout, commands = self._actions, self._module.commands
        if commands.has_data_bounds:  # an operator may leave a dataset's range
            layout = ActionLayout(layout.space, unclipped=np.arange(layout.size) >= len(layout.choices))
        try:
            rows = layout.encode_one(action, is_lenient=not commands.has_data_bounds)
        except BadAction as error:
            raise InputError(f"The executed action {error}.") from None
        if commands.is_limited:  # then the limits lead it back step by step, where clipping would jump
            self._actions = layout
        self._memory.amend(rows)

    def reset(self, rows: Any = None) -> None:
        """Forgets the steps seen so far. Call it only at an episode's start, as it also forgets the command before.

        For `batch`, `rows` picks those whose episodes start, as flags or as indices.
        """
        if rows is None:
            self._memory.begin_anew()
            self._batch_memory = None
        elif self._batch_memory and np.size(rows := to_host(rows)):
            try:
                self._batch_memory.restart(np.arange(self._batch_size)[np.asarray(rows)])
            except IndexError as error:
                raise InputError(f"rows must be {self._batch_size} flags, or indices below that: {error}.") from None

    def inspect(self, observation: Any, *, action_mask: Any = None) -> Inspection:
        """Looks at one observation, or at each of a batch, as if it came next. Changes nothing."""
        return inspect(self._module, self._memory.arrays, observation, action_mask)


def inspect(module: PolicyModule, memory: Observations, observation: Any, action_mask: Any = None) -> Inspection:
    """What a policy with this memory makes of one raw observation, or of each in a batch."""
    reader = Reader(module.observation_layout, "The policy", needs_mask=False)
    is_single = not reader.is_batch(observation)
    batch = reader.one(observation, action_mask) if is_single else reader.many(observation, action_mask)
    parts = []
    for start in range(0, len(next(iter(batch.values()))), _ROWS_AT_ONCE):
        some = to_tensors({key: array[start : start + _ROWS_AT_ONCE] for key, array in batch.items()}, module.device)
        count = len(next(iter(some.values())))
        shared = {
            name: tensor.expand(count, *tensor.shape[1:]) for name, tensor in to_tensors(memory, module.device).items()
        }
        with torch.inference_mode(), evaluating(module):
            found = module.inspect(module.inputs_at(some, shared))
        parts.append({name: tensor.cpu().numpy() for name, tensor in found.items()})
    support = parts[0].pop("support", None)
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    if is_single:
        arrays = {name: float(array[0]) if name == "value" else array[0] for name, array in arrays.items()}  # type: ignore[misc]
    return Inspection(**arrays, support=None if support is None else support.copy())

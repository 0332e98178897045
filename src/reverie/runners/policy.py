"""A trained policy, for use on raw observations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from reverie.agents.carried import CarriedState
from reverie.agents.policy import PolicyModule
from reverie.core.errors import InputError
from reverie.core.observations import BadObservation, ObservationLayout, Observations, rows_of, unbatch
from reverie.nn.encoders import to_tensors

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

    def __init__(self, module: PolicyModule, seed: int | None = None) -> None:
        self._module = module
        self._generator = np.random.default_rng(seed)
        self._memory = CarriedState(module, 1)

    def __call__(self, observation: Any, *, greedy: bool = True) -> Any:
        """The action for one observation: the greedy one, or with `greedy=False` a sampled one."""
        seen = self._memory.push(as_batch(self._module.observation_layout, [observation]))
        inputs = to_tensors(seen, self._module.device)
        with torch.inference_mode():
            rows = (self._module(inputs) if greedy else self._module.sample(inputs, self._generator)).cpu().numpy()
        self._memory.record(rows)
        return self._module.action_layout.decode(rows[0])

    def reset(self) -> None:
        """Forgets the steps seen so far. Call it at an episode's start."""
        self._memory.restart(0)

    def inspect(self, observation: Any) -> Inspection:
        """Looks at one observation, or at each of a batch, as if it came next. Changes nothing."""
        return inspect(self._module, self._memory.arrays, observation)


def inspect(module: PolicyModule, memory: Observations, observation: Any) -> Inspection:
    """What a policy with this memory makes of one raw observation, or of each in a batch."""
    layout = module.observation_layout
    try:
        batch = as_batch(layout, [observation])
        is_single = True
    except InputError:
        if not (rows := unbatch(layout.space, observation)):
            raise
        batch = as_batch(layout, rows)
        is_single = False
    parts = []
    for start in range(0, len(next(iter(batch.values()))), _ROWS_AT_ONCE):
        some = to_tensors({key: array[start : start + _ROWS_AT_ONCE] for key, array in batch.items()}, module.device)
        count = len(next(iter(some.values())))
        shared = {
            name: tensor.expand(count, *tensor.shape[1:]) for name, tensor in to_tensors(memory, module.device).items()
        }
        with torch.inference_mode():
            found = module.inspect(module.recall(some, shared))
        parts.append({name: tensor.cpu().numpy() for name, tensor in found.items()})
    support = parts[0].pop("support", None)
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    if is_single:
        arrays = {name: float(array[0]) if name == "value" else array[0] for name, array in arrays.items()}  # type: ignore[misc]
    return Inspection(**arrays, support=None if support is None else support.copy())


def as_batch(layout: ObservationLayout, observations: list[Any]) -> Observations:
    """Checks raw observations and converts them to the batch that policies take."""
    batch = layout.zeros(len(observations))
    try:
        for observation, row in zip(observations, rows_of(batch, len(observations)), strict=True):
            layout.write(observation, row)
    except BadObservation as error:
        raise InputError(
            f"The policy cannot use this: {error}. Pass one observation, as reverie.make_env(run) gives them."
        ) from None
    return batch

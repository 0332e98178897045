"""The on-policy steps between two updates."""

from typing import Any

import numpy as np
import torch

from reverie.core.arrays import to_host
from reverie.core.limits import require_memory
from reverie.core.state import Stateful, keys


class Rollout(Stateful):
    """Arrays of [steps, envs, ...], of which the first `filled` steps are in use."""

    stored_keys = keys(
        *("filled", "observations", "actions", "log_probs", "distributions", "values", "final_values"),
        *("rewards", "terminated", "truncated", "idle", "uncounted"),
    )

    def __init__(
        self,
        inputs: dict[str, np.ndarray],
        *,
        action_size: int,
        distribution_size: int,
        steps: int,
        envs: int,
        device: torch.device | None = None,
    ) -> None:
        """`inputs` are one row of the policy's. With a `device`, what the networks take and give is kept there."""
        row_bytes = 2 * sum(array.nbytes for array in inputs.values()) + 8 * (action_size + distribution_size) + 64
        what = f"A rollout of {steps:,} steps in {envs:,} environments"
        require_memory(what, steps * envs * row_bytes, "Lower n_steps or num_envs.")

        def zeros(*shape: int, dtype: Any = np.float32) -> Any:
            array = np.zeros((steps, envs, *shape), dtype)
            return array if device is None else torch.as_tensor(array, device=device)

        self.size = steps * envs
        self.filled = 0
        self.observations = {key: zeros(*array.shape, dtype=array.dtype) for key, array in inputs.items()}
        self.actions = zeros(action_size)  # raw: before any tanh or clip
        self.log_probs = zeros()
        self.distributions = zeros(distribution_size)  # their parameters, if an exact KL is needed
        self.values = zeros()  # the critic's outputs
        self.final_values = zeros()  # of s', where the next row does not hold it
        self.rewards = np.zeros((steps, envs))
        self.terminated = np.zeros((steps, envs), bool)
        self.truncated = np.zeros((steps, envs), bool)
        self.idle = np.zeros((steps, envs), bool)  # rows that are no step; each comes right after an episode's end
        self.uncounted = 0  # how many of those the run's step count leaves out

    def next_values(self) -> np.ndarray:
        """The critic's output for the state that each step reached."""
        final_values = to_host(self.final_values)
        following = np.concatenate([to_host(self.values)[1:], final_values[-1:]])
        return np.where(self.truncated, final_values, following)

    def clear(self) -> None:
        """Makes room for the next rollout."""
        self.filled = 0
        self.terminated.fill(False)
        self.truncated.fill(False)
        self.idle.fill(False)
        self.uncounted = 0


def merge_steps(array: np.ndarray) -> np.ndarray:
    """[steps, envs, ...] as [steps × envs, ...]."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])

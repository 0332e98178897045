"""The on-policy steps between two updates."""

import numpy as np

from reverie.core.limits import require_memory
from reverie.core.observations import ObservationLayout
from reverie.core.state import Stateful, keys


class Rollout(Stateful):
    """Arrays of [steps, envs, ...], of which the first `filled` steps are in use."""

    stored_keys = keys(
        "filled", "observations", "actions", "log_probs", "values", "final_values", "rewards", "terminated", "truncated"
    )

    def __init__(self, layout: ObservationLayout, action_size: int, steps: int, envs: int, stack: int) -> None:
        require_memory(
            f"A rollout of {steps:,} steps in {envs:,} environments",
            steps * envs * (2 * stack * layout.nbytes + 8 * action_size + 64),
            "Lower n_steps or num_envs.",
        )
        self.filled = 0
        self.observations = layout.zeros(steps, envs, stack=stack)
        self.actions = np.zeros((steps, envs, action_size), np.float32)  # raw: before any tanh or clip
        self.log_probs = np.zeros((steps, envs), np.float32)
        self.values = np.zeros((steps, envs), np.float32)  # the critic's outputs
        self.final_values = np.zeros((steps, envs), np.float32)  # of s', where the next row does not hold it
        self.rewards = np.zeros((steps, envs))
        self.terminated = np.zeros((steps, envs), bool)
        self.truncated = np.zeros((steps, envs), bool)

    def next_values(self) -> np.ndarray:
        """The critic's output for the state that each step reached."""
        following = np.concatenate([self.values[1:], self.final_values[-1:]])
        return np.where(self.truncated, self.final_values, following)

    def clear(self) -> None:
        """Makes room for the next rollout."""
        self.filled = 0
        self.terminated.fill(False)
        self.truncated.fill(False)


def merge_steps(array: np.ndarray) -> np.ndarray:
    """[steps, envs, ...] as [steps × envs, ...]."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
